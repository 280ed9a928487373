"""One-way messages: a stop loses none, and what a broken link loses is counted and logged."""

import attrs
import trio

import zlink_trio as zl
from tests.mesh.kit import Desk, Meters, Note, pair_in_memory
from zlink_trio.testing import cluster


async def tell(client, count, **fields):
    for _ in range(count):
        await client.tell(Note(**fields))


def reports(caplog):
    return [line.partition(": ")[2] for line in caplog.messages if "one-way" in line]


async def test_a_reset_reports_what_no_probe_had_confirmed(autojump_clock, caplog):
    measured = Meters()
    async with pair_in_memory(setup=measured.attach) as (net, client, server):
        await tell(client, 5)
        await trio.sleep(1.5)
        net.cut(client.place)
        await tell(client, 3)
        await trio.sleep(0.1)
        net.drop(client.place)
        net.heal()
        await trio.sleep(0.1)
        assert len(server.desk.started) == 5
        assert measured("mesh_node.messages.dropped", surface="link", reason="unconfirmed") == 3
    assert reports(caplog) == [
        "one-way messages to 's': 0 lost, and 3 that may be, because the connection was reset"
    ]


async def test_what_never_left_is_reported_as_lost(autojump_clock, caplog):
    async with pair_in_memory() as (net, client, _):
        await tell(client, 2)
        net.drop(client.place)
        await trio.sleep(0.1)
    assert "2 lost, and 0 that may be" in reports(caplog)[0]


async def test_a_goodbye_makes_the_count_exact(autojump_clock, caplog):
    async with pair_in_memory() as (net, client, server):
        await tell(client, 5)
        await trio.sleep(0.1)
        net.cut(client.place, one_way=True)
        await tell(client, 3)
        await trio.sleep(8)
        assert len(server.desk.started) == 5
    assert "3 lost, and 0 that may be" in reports(caplog)[0]


async def test_a_stopping_server_waits_for_a_peer_as_long_as_their_link_lasts(
    autojump_clock, caplog
):
    async with pair_in_memory() as (net, client, server):
        net.delay(client.place, seconds=4, one_way=True)
        await tell(client, 5)
        assert not (await server.app.stop()).forced
        assert len(server.desk.started) == 5
    assert not reports(caplog)


@attrs.frozen
class Errand:
    pass


async def errand(message: Errand, desk: Desk, routes: zl.RouteClient) -> None:
    await desk.release.wait()
    await routes.send("m", "c", Note(7))


async def test_a_stopping_host_waits_until_its_last_messages_have_been_read(autojump_clock, caplog):
    async with pair_in_memory(handlers=[errand]) as (net, client, server):
        await client.tell(Errand())
        server.app.request_stop()
        await trio.sleep(1)
        net.delay(server.place, seconds=3, one_way=True)
        server.desk.release.set()
        assert not (await server.app.stop()).forced
        assert client.desk.started == [7]
    assert not reports(caplog)


async def ignore(message: Note) -> None: ...


async def test_a_silent_peer_holds_up_a_stop_for_half_of_its_time_at_most(autojump_clock):
    def configure(options):
        options.messaging().peer_timeout = 100
        channel = options.add_client_server_channel("work")
        channel.client()
        channel.server().add_handler(ignore)

    async with cluster(configure, store=zl.MemoryStore()) as net:
        net.cut(net.nodes[0])
        began = trio.current_time()
        assert not (await net.nodes[0].stop(timeout=10)).forced
        assert 5 <= trio.current_time() - began < 7.5


async def test_a_forced_stop_reports_the_handlers_that_it_cuts_short(autojump_clock, caplog):
    async with pair_in_memory() as (_, client, server):
        await tell(client, 2, hold=True)
        assert (await server.place.stop(timeout=1)).forced
    assert "the stop came before 'Note' had been handled" in caplog.text
