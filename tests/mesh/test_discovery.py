"""Finding peers through the location store, and living through its outages."""

import signal

import pytest

import zlink_trio as zl
from tests.mesh.kit import Node, Work, caller, member, spawn, store, tune
from tests.support.hosts import until


async def test_a_client_that_knows_only_the_store_finds_both_servers(start, store_url):
    a = await start("a", member(), store(store_url))
    b = await start("b", member(), store(store_url))
    client = await start("c", caller(), store(store_url))
    await client.sees_servers(2)
    for number in range(20):
        await client.ask(Work(number))
    assert sorted(a.desk.started + b.desk.started) == list(range(20))
    assert len(a.desk.started) == 10


@pytest.mark.parametrize("newcomer", ["a", "z"])
async def test_a_newcomer_links_without_waiting_for_anyones_poll(start, newcomer):
    shared = zl.MemoryStore()

    def rarely_polled(options):
        options.add_location_store(shared, lease=3600, poll_interval=1200)

    old = await start("old", caller(node_id="m"), rarely_polled)
    await start("new", member(node_id=newcomer), rarely_polled)
    assert (await old.ask()).by == "new"


async def test_only_the_newest_life_of_a_restarted_server_is_ready(start, sqlite_url):
    client = await start("c", caller(), store(sqlite_url))
    for life in range(5):
        server = await start(f"life {life}", member(), store(sqlite_url))
        assert (await client.ask()).by == f"life {life}"
        newest = [server.mesh.node_id]
        await until(lambda: [peer.node_id for peer in client.mesh.peers] == newest)  # noqa: B023
        await server.app.stop()


async def test_an_id_that_is_live_in_the_store_fails_the_start(start, sqlite_url):
    await start("first", member(node_id="twin"), store(sqlite_url))
    with pytest.raises(zl.ConfigurationError, match=r"a live node at .* has the id 'twin'"):
        await Node("second", member(node_id="twin"), store(sqlite_url)).start_and_stop()


async def test_loopback_cannot_be_advertised_to_another_machine(processes, sqlite_url):
    await spawn(processes, "far", "--store", sqlite_url, "--machine", "elsewhere")
    with pytest.raises(zl.ConfigurationError, match="on the machine 'elsewhere'"):
        await Node("near", member(), store(sqlite_url)).start_and_stop()


async def test_channels_outlive_a_store_outage_and_a_crash_during_it(
    start, processes, redis_server
):
    url, lease = redis_server.url, 0.6
    crasher = await spawn(processes, "b", "--id", "b", "--store", url, "--lease", lease)
    a = await start("a", member(node_id="a"), store(url, lease))
    client = await start("c", caller(), store(url, lease))
    await client.sees_servers(2)

    redis_server.stop()
    await until(lambda: client.mesh.reason is zl.TopologyReason.LOCATION_UNAVAILABLE)
    assert {(await client.ask()).by for _ in range(2)} == {"a", "b"}
    with pytest.raises(zl.Unavailable):
        await Node("early", member(), store(url, lease)).start_and_stop()
    await crasher.kill()
    await client.sees_servers(1)
    await until(lambda: a.mesh.reason is zl.TopologyReason.LOCATION_UNAVAILABLE)
    assert (await client.ask()).by == "a"
    assert a.get(zl.Health).report().readiness is zl.HealthStatus.DEGRADED

    await redis_server.start(keep_data=False)
    await until(lambda: client.mesh.state is a.mesh.state is zl.TopologyState.READY)
    assert [peer.node_id for peer in client.mesh.peers] == ["a"]
    late = await start("late", caller(), store(url, lease))
    assert (await late.ask()).by == "a"


async def test_a_node_that_wakes_after_its_replacement_started_gets_nothing(
    start, processes, redis_url
):
    old = await spawn(processes, "old", "--id", "a", "--store", redis_url, "--lease", 0.6)
    client = await start(
        "c", caller(), store(redis_url), tune(probe_interval=0.05, peer_timeout=0.6)
    )
    assert (await client.ask()).by == "old"
    old.signal(signal.SIGSTOP)
    await until(lambda: not client.mesh.peers)

    await start("new", member(node_id="a"), store(redis_url))
    await client.sees_servers(1)
    old.signal(signal.SIGCONT)
    await old.wait_for_output("it has our id|two live nodes have the id 'a'")
    assert {(await client.ask()).by for _ in range(10)} == {"new"}
