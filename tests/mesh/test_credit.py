"""Back-pressure: senders wait, nothing accepted is dropped, and nested calls never deadlock."""

from pathlib import Path

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.mesh.kit import Desk, Note, Work, caller, member, spawn, tune
from tests.support.hosts import until


async def fill(client, message=lambda number: Note(number, hold=True)):
    """Send until there is no room, and give how many were accepted."""
    for number in range(10_000):
        try:
            await client.tell(message(number), timeout=0.05)
        except zl.DeadlineExceeded as error:
            assert error.is_retriable  # noqa: PT017
            return number
    pytest.fail("the sender was never held back")


@pytest.mark.parametrize("local", [False, True])
async def test_a_stuck_handler_holds_its_sender_back_and_loses_nothing(start, local):
    server = await start("s", member(), tune(credit_bytes=2**20))
    client = server if local else await start("c", caller(server))
    await client.sees_servers(1)
    accepted = await fill(client, lambda number: Note(number, True, "x" * 10_000))
    assert accepted == 105
    with pytest.raises(zl.DeadlineExceeded) as caught:
        await client.ask(Work(-1), timeout=0.02)
    assert not caught.value.may_have_run
    with trio.move_on_after(0.02):
        await client.tell(Note(-2))
    server.desk.release.set()
    await client.ask(Work(accepted))
    assert server.desk.started == list(range(accepted + 1))


async def test_a_full_channel_holds_up_no_other_call_reply_or_probe(start):
    quick = tune(credit_messages=4, probe_interval=0.05, peer_timeout=0.5)
    server = await start("s", member(node_id="s"), quick)
    client = await start("c", caller(server, node_id="c"), quick)
    await client.sees_servers(1)
    assert await fill(client) == 4
    assert (await client.get(zl.RouteClient).request("m", "s", Work())).by == "s"
    assert (await server.get(zl.RouteClient).request("m", "c", Work())).by == "c"


async def test_calls_pass_over_a_server_that_has_no_room(start):
    stuck = await start("stuck", member(), tune(credit_messages=2))
    client = await start("c", caller(stuck))
    await client.sees_servers(1)
    await fill(client)
    await start("free", member(peers=[client]))
    await client.sees_servers(2)
    assert {(await client.ask()).by for _ in range(6)} == {"free"}


async def test_a_call_that_waits_for_room_moves_on_when_its_server_stops(start):
    stuck = await start("stuck", member(), tune(credit_messages=2))
    client = await start("c", caller(stuck))
    await client.sees_servers(1)
    await fill(client)

    async def replace():
        await start("free", member(peers=[client]))
        stuck.app.request_stop()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(replace)
        assert (await client.ask()).by == "free"


@attrs.frozen
class Bounce(zl.Request[int]):
    left: int


@attrs.frozen
class Volley:
    left: int


async def bounce(ball: Bounce, routes: zl.RouteClient, context: zl.MessageContext) -> int:
    if not ball.left:
        return 0
    return 1 + await routes.request("m", context.source_node_id, Bounce(ball.left - 1))


async def volley(ball: Volley, routes: zl.RouteClient, at: zl.MessageContext, desk: Desk) -> None:
    if ball.left:
        await routes.send("m", at.source_node_id, Volley(ball.left - 1), timeout=30)
    else:
        desk.started.append("landed")


async def test_nested_and_mutual_calls_do_not_deadlock_on_credit(start):
    def players(options):
        options.handlers().group("desk").add(bounce).add(volley)
        options.messaging().credit_messages = 2

    a = await start("a", member(node_id="a"), players)
    b = await start("b", member(node_id="b", peers=[a]), players)
    await a.sees_servers(2)

    async def play(node, other):
        routes = node.get(zl.RouteClient)
        await routes.send("m", other, Volley(70), timeout=30)
        assert await routes.request("m", other, Bounce(6)) == 6

    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(play, a, "b")
            nursery.start_soon(play, b, "a")
    await until(lambda: len(a.desk.started + b.desk.started) == 40)


def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096


async def test_flooding_a_stuck_handler_leaves_memory_flat(start, processes):
    server = await spawn(processes, "s")
    client = await start("c", caller(server))
    await client.sees_servers(1)
    message = Note(0, True, "x" * 100_000)
    accepted = await fill(client, lambda number: attrs.evolve(message, number=number))
    await server.wait_for_output(f"holding {accepted - 1}$")
    before = resident("self"), resident(server.pid)

    async def flood():
        for _ in range(40):
            with pytest.raises(zl.DeadlineExceeded):
                await client.tell(message, timeout=0.001)

    async with trio.open_nursery() as nursery:  # 200 MB in all.
        for _ in range(50):
            nursery.start_soon(flood)
    assert resident("self") - before[0] < 30e6
    assert resident(server.pid) - before[1] < 5e6
