"""Deploys, crashes and store outages with real processes, under load."""

import contextlib
import functools
import signal
import time

import httpx
import pytest
import trio

import zlink_trio as zl
from tests.deploys.checker import open_checker, persist
from tests.support.hosts import free_port, until
from tests.support.processes import PATIENCE
from zlink_trio.connector import ConnectorState

LEASE = 1.5
KINDS = ("memory", "durable")


@pytest.fixture
def checking(processes, tmp_path):
    return functools.partial(open_checker, processes, tmp_path)


async def test_replacing_every_node_in_turn_goes_unnoticed(checking, store_url):
    async with checking(store_url) as checker:
        old = await checker.start(2)
        clients = {}
        for kind in KINDS:
            clients |= await checker.populate(kind, 3)
        for name, client in clients.items():
            room_id = name.replace("player", "room")
            checker.load(name, client.request)
            checker.load(room_id, functools.partial(checker.app.get(zl.SpotClient).send, room_id))
        new = []
        for name in old:
            await checker.progress()
            new += await checker.start()
            assert await checker.nodes[name].stop() == 0
        await checker.progress()

        logs = await checker.verify()
        assert checker.failures == []
        assert {entries[-1].node for entries in logs.values()} <= set(new)
        for name, client in clients.items():
            pushes = checker.pushes[name]
            for log in (name, name.replace("player", "room")):
                await until(lambda: logs[log][-1] in pushes)  # noqa: B023
                assert [entry for entry in pushes if entry.log == log] == logs[log]
            assert client.state is ConnectorState.CONNECTED


async def test_stopping_all_nodes_at_once_loses_no_state(checking, store_url):
    async with checking(store_url) as checker:
        old = await checker.start(3)
        for kind in KINDS:
            await checker.populate(kind, 4)
        await checker.progress()
        for name in old:
            checker.nodes[name].signal()
        assert [await checker.nodes[name].wait() for name in old] == [0, 0, 0]
        (new,) = await checker.start()
        await checker.progress()
        logs = await checker.verify()
        assert {entries[-1].node for entries in logs.values()} == {new}
        assert [error for error in checker.failures if error.may_have_run] == []


async def test_a_killed_or_paused_owner_loses_no_acknowledged_write(checking, store_url):
    async with checking(store_url, lease=LEASE, peer_timeout=2) as checker:
        (killed,) = await checker.start()
        await checker.populate("durable", 3)
        (paused,) = await checker.start()
        await checker.progress()
        await checker.nodes[killed].kill()
        await checker.progress()

        (heir,) = await checker.start()
        await checker.progress()
        checker.nodes[paused].signal(signal.SIGSTOP)
        await checker.progress()
        resumed_at = time.time()
        checker.nodes[paused].signal(signal.SIGCONT)
        await checker.linked(paused)
        await checker.nodes[paused].wait_for_output("was taken over by another node")
        await checker.progress(10)

        for entries in (await checker.verify()).values():
            nodes = [entry.node for entry in entries]
            assert nodes == sorted(nodes, key=[killed, paused, heir].index)
            assert (nodes[0], nodes[-1]) == (killed, heir)
        assert {beat.node for beat in checker.beats if beat.at > resumed_at} == {heir}


# Each step, and the side that reaches it.
MOVE = [
    ("building the room", "target"),
    ("before the switch", "target"),
    ("after the switch", "target"),
    ("closing", "source"),
]
JOIN = [
    ("admitting", "target"),
    ("building the actor", "target"),
    ("left", "source"),
    ("before the switch", "target"),
    ("after the switch", "target"),
    ("joined", "target"),
]


async def owners(checker):
    query = checker.app.get(zl.LocationQuery)
    return {ref.node for page in (await query.spots(), await query.actors()) for ref in page.items}


async def kill_during_moves(checker, victim):
    (source,) = await checker.start()
    await checker.populate("durable", 2)
    for step, side in MOVE:
        (target,) = await checker.start()
        sides = {"source": source, "target": target}
        await checker.progress()
        checker.arm(sides[side], step, sides[victim])
        checker.nodes[source].signal()
        assert await checker.nodes[sides[victim]].wait() == -signal.SIGKILL, step
        if victim == "target":
            successor = checker.launch()
            await checker.nodes[source].wait()
            (target,) = await checker.linked(successor)
        await checker.progress()
        assert await owners(checker) <= {target, ""}, step
        source = target
    await checker.verify()


async def kill_during_joins(checker, victim):
    players = checker.app.get(zl.ActorManager)
    (source,) = await checker.start()
    await checker.populate("durable", 1)
    home, player = "durable-room0", "durable-player0"
    rooms = [home]
    for step, side in JOIN:
        await persist(players.join, player, home)
        (target,) = await checker.start()
        sides = {"source": source, "target": target}
        rooms.append(f"away{len(rooms)}")
        while (await checker.room("durable", rooms[-1])).node != target:
            rooms.append(f"away{len(rooms)}")
        await checker.progress()
        trap = checker.arm(sides[side], step, sides[victim])
        with trio.fail_after(PATIENCE):
            while trap.exists():
                with contextlib.suppress(zl.Unavailable, zl.DeadlineExceeded):
                    await players.join(player, rooms[-1], timeout=2)
                await trio.sleep(0.05)
        assert await checker.nodes[sides[victim]].wait() == -signal.SIGKILL, step
        source = target if victim == "source" else source
        await checker.progress()
        assert (await checker.read(player)).node == source, step
        with trio.fail_after(PATIENCE):  # A seat that was never taken times out.
            while (await checker.read(player)).seats != [
                room for room in (home, rooms[-1]) if (await checker.read(room)).seats
            ]:
                await trio.sleep(0.1)
    await checker.verify()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_a_kill_at_any_step_leaves_one_owner(store, processes, tmp_path, redis_url):
    async def run(scenario, victim):
        name = f"{scenario.__name__}-{victim}"
        (folder := tmp_path / name).mkdir()
        url = f"sqlite:///{folder}/store.db" if store == "sqlite" else redis_url + name
        async with open_checker(processes, folder, url, lease=LEASE) as checker:
            await scenario(checker, victim)

    # Four clusters side by side, since each mostly waits for a lease to end.
    async with trio.open_nursery() as nursery:
        for scenario in (kill_during_moves, kill_during_joins):
            for victim in ("source", "target"):
                nursery.start_soon(run, scenario, victim)


async def test_rooms_keep_their_memory_through_redis_outages(checking, redis_server):
    async def frozen():
        await trio.sleep(5)  # Well past the lease. A turn that ended just then keeps its reply.
        accepted = [len(writer.accepted) for writer in checker.writers]
        await trio.sleep(1)
        assert [len(writer.accepted) for writer in checker.writers] == accepted
        assert any(writer.failures for writer in checker.writers)

    async def instances():
        found = [await checker.read(writer.log) for writer in checker.writers]
        return [(contents.node, contents.instance) for contents in found]

    async with checking(redis_server.url + "?timeout=1", lease=3) as checker:
        await checker.start(2)
        clients = [c for kind in KINDS for c in (await checker.populate(kind, 2)).values()]
        channel = checker.load_channel()
        await checker.progress()
        before = await instances()

        await redis_server.restart()
        await checker.progress()
        redis_server.stop()
        answered = len(channel.accepted)
        await frozen()
        assert len(channel.accepted) > answered
        await redis_server.start()
        await checker.progress()

        await checker.verify()
        assert await instances() == before
        assert channel.failures == {}
        assert {client.state for client in clients} == {ConnectorState.CONNECTED}


async def test_nothing_is_acknowledged_while_the_store_refuses_writes(checking, own_store):
    async def refused(refusal):
        with refusal:
            await all_fail()
            told = len(checker.told)
            await all_fail()
            assert len(checker.told) == told
        await checker.progress()

    async def all_fail():
        counts = [(writer, len(writer.failures) + 2) for writer in checker.writers]
        await until(lambda: all(len(writer.failures) > count for writer, count in counts), PATIENCE)

    @contextlib.contextmanager
    def read_only():
        own_store.command("CONFIG", "SET", "min-replicas-to-write", 1)
        yield
        own_store.command("CONFIG", "SET", "min-replicas-to-write", 0)

    async with checking(own_store.url) as checker:
        await checker.start()
        # With a tick under way, a write would be repeated rather than fail.
        await checker.populate("durable", 2, prefix="silent-")
        await checker.progress()
        await refused(own_store.refusing_writes())
        if own_store.url.startswith("redis"):
            await refused(read_only())
        logs = await checker.verify()
        assert {error.message for error in checker.failures} == {"the state could not be saved"}
        assert sum(map(len, logs.values())) == sum(len(w.accepted) for w in checker.writers)


async def test_the_durable_counter_example_survives_a_kill(processes, store_url):
    ports = [free_port(), free_port()]
    flags = ["--store", store_url, "--durable", "--lease", LEASE]
    nodes = {port: processes.example("counter.py", "--http", port, *flags) for port in ports}
    for port, node in nodes.items():
        await node.wait_for_http(f"http://127.0.0.1:{port}/ready")

    async def add(port, amount):
        reply = await http.post(f"http://127.0.0.1:{port}/counters/visits", json={"amount": amount})
        assert reply.status_code in (200, 503)
        return reply.json() if reply.is_success else None

    async def read(port):
        with trio.fail_after(PATIENCE):
            while (total := await add(port, 0)) is None:
                await trio.sleep(0.05)
        return total

    async with httpx.AsyncClient(trust_env=False, timeout=PATIENCE) as http:
        while not await add(ports[0], 1) or (before := await read(ports[1]))["total"] < 10:
            pass
        (owner,) = [port for port in ports if nodes[port].pid == before["served_by"]]
        await nodes.pop(owner).kill()
        ((port, survivor),) = nodes.items()
        assert await read(port) == {"total": before["total"], "served_by": survivor.pid}
    assert await survivor.stop() == 0
