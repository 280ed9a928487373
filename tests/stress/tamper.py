"""Two nodes play, deposit and stop, while one value in one frame between them is replaced.

A peer's frame that is well-formed JSON of the wrong shape gets far deeper than random bytes do.
"""

import contextlib
import itertools
import logging
from unittest import mock

import orjson
import trio
import trio.testing

import zlink_trio as zl
from tests.stress import game
from zlink_trio.mesh.peer import Peer
from zlink_trio.testing import cluster

GONE = object()
VALUES = [GONE, None, True, -1, 1.5, 1 << 62, "", "x", [], [None], {}, {"x": None}, *range(21)]


def places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key])


def altered(text, place, value):
    try:
        root = [orjson.loads(text)]
    except ValueError:
        root = [None]
    found = list(places(root))
    holder, key = found[place % len(found)]
    if (value := VALUES[value % len(VALUES)]) is GONE:
        del holder[key]
    else:
        holder[key] = value
    return b"".join(map(orjson.dumps, root))


def tampering(data):
    """Three bytes pick the frame, the place in it and the new value. No host may fail."""
    frame, place, value = data[:3].ljust(3, b"\0")
    count, receive = itertools.count(), Peer.receive

    def tamper(peer, op, number, seconds, head, body):
        if (head or body) and next(count) == frame:
            if head and place < 192:
                head = altered(head, place, value)
            else:
                body = altered(body, place, value)
        receive(peer, op, number, seconds, head, body)

    logging.disable()
    try:
        with mock.patch.object(Peer, "receive", tamper):
            trio.run(play, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        logging.disable(logging.NOTSET)
    return next(count)


def configure(*, hosts):
    def declare(options):
        options.messaging().request_timeout = 1
        options.shutdown_timeout = 5
        game.declare(options, port=80).set_placement(weight=100 * hosts)

    return declare


async def play():
    async def attempt(call, *arguments, **options):
        with contextlib.suppress(zl.FrameworkError), trio.move_on_after(3):
            return await call(*arguments, **options)

    async with cluster(configure(hosts=True), nodes=1) as nodes:
        gateway = await nodes.add_node(configure(hosts=False))
        spots = gateway.get(zl.SpotClient)
        clients = [await gateway.connect(), await gateway.connect()]
        for name, client in zip("ab", clients, strict=True):
            await attempt(client.request, game.Login(name))
            await attempt(spots.request, "wallet/a", game.Deposit("a"), activate="wallet")
            await attempt(client.request, game.Play())
            if name == "a":
                await nodes.add_node()
        await attempt(gateway.http.post, "/relay", game.Echo("a"))
        await attempt(gateway.get(zl.BoundSessions).push, "a", game.Tick(0))
        await trio.sleep(0.6)
        await nodes.nodes[0].stop()
        for client in clients:
            await attempt(client.request, game.Move())
            await client.aclose()
        await attempt(spots.request, "wallet/a", game.Deposit("a"), activate="wallet")
        await attempt(gateway.get(zl.SpotManager).delete, "wallet/a")
        await trio.sleep(game.LINGER + 1)
        assert len(nodes.alive) == 2
