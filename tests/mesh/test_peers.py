"""What Spots and actors build on: a node's peers, its facts, and the objects' lane."""

from math import inf

import pytest
import trio

import zlink_trio as zl
from tests.mesh.kit import NO_PROBES, Proxy, member, tune
from tests.support.hosts import until
from zlink_trio.mesh import peer as peers
from zlink_trio.mesh.waiter import Waiter
from zlink_trio.mesh.wire import BATCH_BYTES, HEAD_ROOM

OP = 120  # One that Spots and actors leave free.


@pytest.fixture
def linked(start, nursery):
    """Gives the node "a", its peer "b" behind a proxy, the node "b", and the proxy."""

    async def link(*configurers):
        declared = []
        b = await start("b", member(node_id="b"), declared.append, *configurers)
        proxy = await nursery.start(Proxy(b.endpoint).run)
        await start("a", member(node_id="a", peers=[proxy]), declared.append, *configurers)
        far, near = (options._nodes["m"] for options in declared)
        return near, await until(lambda: near.peers.get("b")), far, proxy

    return link


async def ask(node, peer, body=b"", seconds=inf, op=OP):
    waiter = Waiter(node.alarms, inf)
    peer.ask(op, b"head", body, trio.current_time() + seconds, waiter)
    return await waiter.wait()


async def test_posts_facts_and_requests_arrive_in_order(linked):
    a, peer, b, _ = await linked()
    seen = []

    def receive(inbound):
        seen.append((inbound.body, inbound.peer.facts.get("step"), inbound.is_request))
        inbound.reply(inbound.head, b"done")

    b.serve(OP, receive)
    peer.post(OP, b"", b"first")
    a.announce("step", 1)
    peer.post(OP, b"", bytes(100_000))
    a.announce("step", 2)
    assert await ask(a, peer, b"last") == (b"head", b"done")
    assert seen == [(b"first", None, False), (bytes(100_000), 1, False), (b"last", 2, True)]


async def test_a_request_always_ends_once(linked):
    a, peer, b, proxy = await linked(tune(max_message_bytes=1000), NO_PROBES)
    kept = []
    b.serve(OP, kept.append)
    b.serve(OP + 1, lambda inbound: 1 / 0)
    b.serve(OP + 2, lambda inbound: inbound.reply(b"", bytes(2**21)))
    for op, error in (
        (OP + 1, zl.InternalFailure),
        (OP + 2, zl.CapacityExceeded),
        (OP + 3, zl.NotConfigured),
    ):
        with pytest.raises(error):
            await ask(a, peer, op=op)
    with pytest.raises(zl.DeadlineExceeded):
        await ask(a, peer, seconds=0.01)
    assert not peer.pending

    b.serve(OP, lambda inbound: proxy.cut())
    with pytest.raises(zl.Unavailable) as caught:
        await ask(a, peer)
    assert caught.value.may_have_run
    with pytest.raises(zl.Unavailable) as caught:
        peer.post(OP, b"", b"")
    assert caught.value.is_retriable
    assert await until(lambda: a.peers.get("b")) is not peer


async def test_head_and_body_may_pass_the_size_limit_by_the_head_room(linked):
    a, peer, b, _ = await linked(tune(max_message_bytes=1000))
    b.serve(OP, lambda inbound: inbound.reply(inbound.body, inbound.head))
    b.serve(OP + 1, lambda inbound: None)
    most = bytes(1000 + HEAD_ROOM - len(b"head"))
    peer.post(OP + 1, b"", bytes(BATCH_BYTES - 100))
    peer.post(OP + 1, most + b"head", b"")
    assert await ask(a, peer, most) == (most, b"head")
    with pytest.raises(zl.CapacityExceeded):
        await ask(a, peer, most + b"!")


async def test_a_goodbye_says_which_requests_were_never_read(linked):
    a, peer, b, proxy = await linked()
    kept = []
    b.serve(OP, kept.append)
    read, unread = Waiter(a.alarms, inf), Waiter(a.alarms, inf)
    peer.ask(OP, b"", b"", inf, read)
    await until(lambda: kept)
    proxy.mute_up = True
    peer.ask(OP, b"", b"never read", inf, unread)
    await until(lambda: b"never read" in proxy.seen)
    kept[0].peer.link.end("stopped", "the test says so")
    for waiter, ran in ((read, True), (unread, False)):
        with pytest.raises(zl.Unavailable) as caught:
            await waiter.wait()
        assert caught.value.may_have_run is ran


async def test_the_objects_lane_is_a_gate_with_a_hard_limit_behind_it(linked, monkeypatch):
    _, peer, b, proxy = await linked(tune(credit_bytes=1000))
    kept = []
    b.serve(OP, kept.append)
    for _ in range(5):
        peer.post(OP, b"", bytes(600))
    assert not peer.writable
    await peer.wait_writable(inf)
    await until(lambda: len(kept) == 5)

    monkeypatch.setattr(peers, "MAX_OBJECT_BACKLOG", 2**21)
    proxy.mute_up = True
    peer.post(OP, b"", bytes(2**20))
    with pytest.raises(zl.DeadlineExceeded):
        await peer.wait_writable(trio.current_time() + 0.01)
    await trio.sleep(0.01)
    assert peer.ready
    peer.post(OP, b"", bytes(2**22))
    with pytest.raises(zl.Unavailable, match="too far behind"):
        await peer.wait_writable(inf)
