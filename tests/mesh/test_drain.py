"""Stopping a server loses nothing that it had accepted, and fails nothing that another can do."""

import itertools

import attrs
import httpx
import pytest
import trio

import zlink_trio as zl
from tests.mesh.kit import (
    Desk,
    Done,
    Node,
    Note,
    Work,
    caller,
    member,
    pair_in_memory,
    spawn,
    store,
)
from tests.support.hosts import free_port, until


async def test_a_request_in_progress_finishes_while_new_ones_go_elsewhere(start, sqlite_url):
    old = await start("old", member(), store(sqlite_url))
    client = await start("c", caller(), store(sqlite_url))

    async def held():
        assert await client.ask(Work(1, hold=True)) == Done("old", 1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(held)
        await until(lambda: old.desk.started)
        old_id = old.mesh.node_id
        await start("new", member(), store(sqlite_url))
        old.app.request_stop()
        await until(lambda: zl.PeerState.DRAINING in [peer.state for peer in client.mesh.peers])
        assert {(await client.ask()).by for _ in range(6)} == {"new"}
        with pytest.raises(zl.ShuttingDown) as caught:
            await client.get(zl.RouteClient).request("m", old_id, Work())
        assert caught.value.is_retriable
        assert old.mesh.state is zl.TopologyState.STOPPING
        old.desk.release.set()
    assert not (await old.app.stop()).forced
    await until(lambda: len(client.mesh.peers) == 1)


async def test_stopping_one_of_two_processes_under_load_fails_no_request(start, processes):
    leaving = await spawn(processes, "leaving")
    staying = await start("staying", member())
    client = await start("c", caller(leaving, staying))
    await client.sees_servers(2)
    numbers, served = itertools.count(), {}

    async def keep_asking():
        while leaving.returncode is None:
            done = await client.ask(Work(next(numbers)), timeout=30)
            served[done.number] = done.by

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(keep_asking)
        await until(lambda: len(served) > 1000)
        assert await leaving.stop() == 0
    assert sorted(served) == list(range(next(numbers)))
    assert sorted(staying.desk.started) == sorted(n for n, by in served.items() if by == "staying")
    assert "leaving" in served.values()


async def test_every_accepted_send_runs_once_though_its_server_stops(start):
    leaving, staying = await start("leaving", member()), await start("staying", member())
    client = await start("c", caller(leaving, staying))
    await client.sees_servers(2)
    for sent in itertools.count():
        if leaving.get(zl.FrameworkRuntime).state is zl.HostState.STOPPED:
            break
        if sent == 500:
            leaving.app.request_stop()
        await client.tell(Note(sent), timeout=30)
    await until(lambda: len(leaving.desk.started + staying.desk.started) >= sent)
    assert sorted(leaving.desk.started + staying.desk.started) == list(range(sent))


async def test_what_a_stopping_host_sent_last_still_arrives(start):
    server = await start("s", member())
    client = await start("c", caller(server))
    for number in range(200):
        await client.tell(Note(number, padding="x" * 20_000))
    await client.app.stop()
    await until(lambda: server.desk.started == list(range(200)))
    with pytest.raises(zl.ShuttingDown):
        await client.ask()


async def test_a_node_serves_through_the_drain_delay(start):
    def delayed(options):
        options.drain_delay = 10

    server = await start("s", member(node_id="s"), delayed)
    client = await start("c", caller(server))
    await client.sees_servers(1)
    server.get(zl.FrameworkRuntime).request_shutdown(timeout=2)
    await client.sees_servers(0)
    assert (await client.get(zl.RouteClient).request("m", "s", Work())).by == "s"


@attrs.frozen
class Relay(zl.Request[Done]):
    pass


async def relay(request: Relay, desk: Desk, channels: zl.ChannelClient) -> Done:
    desk.started.append("relay")
    await desk.release.wait()
    done = await channels.request("work", Work(1))
    await channels.send("work", Note(2))
    return done


async def test_accepted_work_may_still_call_the_hosts_own_server(start):
    server = await start("s", member(handlers=[relay]))
    client = await start("c", caller(server))

    async def stop_midway():
        await until(lambda: server.desk.started)
        server.app.request_stop()
        await client.sees_servers(0)
        await trio.sleep(0.05)
        server.desk.release.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_midway)
        assert await client.ask(Relay()) == Done("s", 1)
    assert not (await server.app.stop()).forced
    assert server.desk.started == ["relay", 1, 2]


async def test_a_handler_that_outlasts_the_deadline_forces_the_stop(start):
    server = await start("s", member())
    client = await start("c", caller(server))

    async def force():
        await until(lambda: server.desk.started)
        assert (await server.get(zl.FrameworkRuntime).shutdown(timeout=0.1)).forced

    async with trio.open_nursery() as nursery:
        nursery.start_soon(force)
        with pytest.raises(zl.Unavailable) as caught:
            await client.ask(Work(hold=True))
    assert caught.value.may_have_run


async def test_the_web_example_runs_in_two_processes(processes):
    mesh, http = free_port(), free_port()
    play = processes.example("web.py", "--mesh", mesh)
    api = processes.example("web.py", "--http", http, "--peer", f"tcp://127.0.0.1:{mesh}")
    await play.wait_for_port(mesh)
    await api.wait_for_http(f"http://127.0.0.1:{http}/ready")
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{http}", trust_env=False) as web:
        made = await web.post("/rooms", json={"game_name": "go"})
        assert made.json() == {"game_name": "go", "served_by": play.pid}
        assert (await web.post("/rooms", json={"game_name": ""})).status_code == 403
    assert (await play.stop(), await api.stop()) == (0, 0)


async def test_a_cancelled_server_is_passed_over_while_it_closes(autojump_clock):
    async with pair_in_memory() as (net, client, server):
        other = Node("other", member())
        await net.add_node(other.configure)
        await client.sees_servers(2)
        server.place.store.delay(0.5)  # It releases its lease between its handlers and its links.
        server.place._life.cancel()
        await trio.sleep(0.1)
        for number in range(4):
            await client.tell(Note(number))
            assert (await client.ask(Work(number))).by == "other"
        assert len(other.desk.started) == 8
