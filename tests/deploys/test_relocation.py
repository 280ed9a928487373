"""Live moves, by ``relocate()`` or by a stop."""

import math

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import Note, open_world, pushed, timed
from zlink_trio.connector import ConnectorState

both = pytest.mark.parametrize("durable", [False, True], ids=["memory", "durable"])


def relocate(node, **options):
    return node.get(zl.FrameworkRuntime).relocate(**options)


def state_of(node):
    return node.get(zl.FrameworkRuntime).state


@both
async def test_a_room_moves_with_members_timers_and_sessions(durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        before = await world.room("r", 1)
        clients = [await world.client(name, "r") for name in ("ann", "bob")]
        await clients[0].request(Note(7))
        await world.run("r", lambda room: room.context.start_timer("beat", room.ring, period=2))
        await world.run("r", lambda room: room.context.start_timer("once", room.ring, delay=7))
        began = trio.current_time()
        await world.host("new", durable=durable)
        await trio.sleep(3)
        mark = len(world.events)

        assert await relocate(old) == zl.RelocationResult(moved=1)
        assert state_of(old) == "relocated"
        assert not (await old.stop()).forced
        assert [event[:2] + event[3:] for event in world.events[mark:]] == [
            ("initialize", "new"),
            ("closing", "old", "relocated"),
            ("lobby closing", "old"),
        ]

        await world.spots.request("r", Note(2))
        assert await clients[0].request(Note(8)) == 2
        assert await world.items("r") == [1, 2]
        assert await world.run("r", lambda room: list(room.context.members)) == ["ann", "bob"]
        assert await world.place_of("bob") == ("new", "r")
        assert [await pushed(client) for client in clients] == [[7, 2, 8], [2]]
        assert (await world.rooms.find("r")).generation == before.generation
        await trio.sleep_until(began + 8.5)
        ticks = [(*event[:3], round(event[3] - began)) for event in world.heard("beat", "once")]
        assert ticks == [
            ("beat", "old", 1, 2),
            ("beat", "new", 2, 4),
            ("beat", "new", 3, 6),
            ("once", "new", 1, 7),
            ("beat", "new", 4, 8),
        ]


@both
async def test_the_queue_moves_and_keeps_its_order(durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("r")
        await world.player("ann", room="r")
        await world.host("new", durable=durable)
        await world.spots.send("r", world.letter(lambda room: trio.sleep(1)))
        for item in range(200):
            await world.spots.send("r", Note(item))
            await world.actors.send("ann", Note(item))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(old.stop)
            assert await world.node("r") == "new"
        assert await world.items("r") == await world.items_of("ann") == list(range(200))


@both
async def test_order_holds_through_moves_over_slow_links(durable, autojump_clock):
    async with open_world() as world:
        node = await world.host("n0", durable=durable)
        await world.room("r")
        client = await world.client("ann", "r")
        sent = []

        async def stream():
            while True:
                await world.spots.send("r", Note(len(sent)))
                sent.append(len(sent))
                await trio.sleep(0.004)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream)
            for number in range(1, 4):
                successor = await world.host(f"n{number}", durable=durable)
                world.cluster.delay(node, seconds=0.05)
                successor.store.delay(0.01, 0.01)
                await trio.sleep(0.1)
                assert not (await node.stop()).forced
                node = successor
            nursery.cancel_scope.cancel()
        assert len(sent) > 100
        assert await world.items("r") == sent
        assert await pushed(client) == sent
        assert client.state is ConnectorState.CONNECTED


@both
async def test_a_lone_actor_moves_with_its_session(durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        client = await world.client("ann")
        await client.request(Note(1))
        await world.host("new", durable=durable)
        assert not (await old.stop()).forced
        assert await client.request(Note(2)) == 2
        assert await pushed(client) == [1, 2]
        assert await world.place_of("ann") == ("new", None)
        assert world.heard("joined", "left", "disconnected") == []


async def test_the_grace_period_runs_on_through_a_move(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await (await world.client("ann", "r")).aclose()
        await world.host("new")
        await trio.sleep(40)
        await old.stop()
        await trio.sleep(19)
        assert await world.players.find("ann") is not None
        await trio.sleep(2)
        assert await world.players.find("ann") is None
        assert world.heard("left")[-1] == ("left", "new", "r", "ann")


async def test_without_state_an_object_is_closed_unless_it_is_recreated(autojump_clock):
    recreate = {"relocation": zl.Relocation.RECREATE}
    async with open_world() as world:
        old = await world.host("old", bare=recreate, ghost=recreate)
        await world.room("moved", spot_type="bare")
        await world.player("ann", 1, room="moved")
        await world.player("casper", actor_type="ghost")
        await world.run("moved", lambda spot: setattr(spot, "scratch", 1))
        await world.run("closed", lambda spot: None, activate="cache")
        await world.host("new", bare=recreate, ghost=recreate)

        assert await relocate(old) == zl.RelocationResult(moved=2, remaining=1)
        assert await world.node("closed") == "old"
        assert not (await old.stop()).forced
        assert not await world.run("moved", lambda spot: hasattr(spot, "scratch"))
        assert await world.place_of("ann") == ("new", "moved")
        assert await world.place_of("casper") == ("new", None)
        assert await world.rooms.find("closed") is None
        assert ("closing", "old", "closed", "shutdown") in world.events


async def test_the_members_of_a_closed_room_keep_their_state(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", spot_type="bare")
        await world.player("ann", 1, room="r")
        await world.host("new")
        assert not (await old.stop()).forced
        assert await world.place_of("ann") == ("new", None)
        assert await world.items_of("ann") == [1]


async def test_a_move_waits_for_a_released_turn(autojump_clock):
    async def slow(room):
        async with room.context.release_turn():
            await trio.sleep(3)
        room.state.items.append(1)

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.host("new")
        await world.spots.send("r", world.letter(slow))
        await trio.sleep(0.1)
        assert not (await old.stop()).forced
        assert await world.items("r") == [1]


async def test_the_newest_peer_goes_first_and_a_full_one_is_passed_over(autojump_clock):
    async with open_world() as world:
        old = await world.host("old", version=1)
        for number in range(5):
            await world.room(f"r{number}")
        await world.host("next", version=2)
        await world.host("newest", version=2, placement={"max_spots": 3})
        await world.host("behind", version=1)
        await old.stop()
        nodes = sorted([await world.node(f"r{number}") for number in range(5)])
        assert nodes == ["newest"] * 3 + ["next"] * 2


async def test_a_rolling_update_waits_for_its_version(autojump_clock):
    async with open_world() as world:
        old = await world.host("old", version=1)
        await world.room("r", 1)
        await world.host("peer", version=1)
        await world.host("ahead", version=3)

        result, seconds = await timed(relocate(old, version=2, timeout=4))
        assert result == zl.RelocationResult(0, 1, zl.BlockedReason.TARGET_UNAVAILABLE)
        assert seconds == pytest.approx(4, abs=0.3)
        assert (state_of(old), await world.node("r")) == ("serving", "old")

        async def start_later():
            await trio.sleep(2)
            assert await world.items("r") == [1]
            await world.host("wanted", version=2)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(start_later)
            assert await relocate(old, version=2) == zl.RelocationResult(moved=1)
        assert await world.node("r") == "wanted"


async def test_an_empty_host_relocates_without_a_peer_and_takes_nothing_new(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        assert await relocate(old) == zl.RelocationResult()
        assert not old.get(zl.FrameworkRuntime).status().ready
        await world.host("new")
        assert {(await world.room(f"r{number}")).node for number in range(8)} == {"new"}


async def test_concurrent_calls_share_one_result(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.host("new")
        await world.spots.send("r", world.letter(lambda room: trio.sleep(2)))
        await trio.sleep(0.1)
        results = []

        async def call(work):
            results.append(await work())

        async with trio.open_nursery() as nursery:
            with trio.move_on_after(0.5):  # Giving up the wait does not end the move.
                await relocate(old)
            for _ in range(2):
                nursery.start_soon(call, lambda: relocate(old))
            other = await relocate(old, version=9)
        assert other.reason is zl.BlockedReason.OPERATION_IN_PROGRESS
        assert results[0] is results[1]
        assert results[0] == zl.RelocationResult(moved=1)

        runtime = old.get(zl.FrameworkRuntime)
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(call, runtime.shutdown)
        assert results[2] is results[3] is await runtime.shutdown()
        assert (await runtime.relocate()).reason is zl.BlockedReason.SHUTDOWN_REQUESTED


async def test_a_stop_takes_over_from_a_waiting_relocation(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)

        async def stop_later():
            await trio.sleep(1)
            assert not (await old.stop()).forced

        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_later)
            assert (await relocate(old)).reason is zl.BlockedReason.SHUTDOWN_REQUESTED
        assert (await world.stored("spot/r"))["items"] == [1]


async def test_a_stuck_turn_blocks_only_its_own_move(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("stuck")
        await world.room("free")
        await world.host("new")
        await world.spots.send("stuck", world.letter(lambda room: trio.sleep(8)))
        await trio.sleep(0.1)
        result = await relocate(old, timeout=5)
        assert result == zl.RelocationResult(1, 1, zl.BlockedReason.DEADLINE_EXCEEDED)
        assert (await world.node("stuck"), await world.node("free")) == ("old", "new")


async def test_a_room_moves_right_after_its_safe_point(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.run("r", lambda room: room.context.hold_relocation())
        await world.host("new")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(old.stop)
            await trio.sleep(5)
            assert await world.node("r") == "old"
            await world.spots.send("r", world.letter(lambda room: room.context.allow_relocation()))
            assert await world.node("r") == "new"


async def test_a_hold_outlasts_relocate_but_not_a_stop(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.run("r", lambda room: room.context.hold_relocation())
        await world.host("new")
        result = await relocate(old, timeout=3)
        assert result == zl.RelocationResult(0, 1, zl.BlockedReason.DEADLINE_EXCEEDED)
        assert await world.node("r") == "old"
        result, seconds = await timed(old.stop(timeout=10))
        assert not result.forced
        assert 5 < seconds <= 7
        assert ("closing", "old", "r", "relocated") in world.events
        assert await world.items("r") == [1]


async def test_a_target_that_fails_to_build_the_room_leaves_it_whole(autojump_clock):
    def refuse(room):
        if room.context.ref.node == "broken":
            raise KeyError("a bug in the new release")

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        client = await world.client("ann", "r")
        await world.host("broken")
        world.hooks["initialize"] = refuse
        with world.cluster.expect_error(KeyError):
            result = await relocate(old)
        assert result == zl.RelocationResult(0, 1, zl.BlockedReason.STATE_INCOMPATIBLE)
        assert await world.spots.request("r", Note(2)) == 2
        assert await pushed(client) == [2]
        assert await world.place_of("ann") == ("old", "r")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda room: setattr(room.state, "ratio", math.nan),
        lambda room: setattr(room.state, "blob", "x" * 2000),
        lambda room: setattr(room.state, "blob", None),
        lambda room: room.state.items.append(room.state.items),
    ],
    ids=["nan", "too large", "wrong type", "cyclic"],
)
async def test_state_that_would_not_read_back_is_not_moved(spoil, autojump_clock):
    small = {"max_state_bytes": 1000}
    async with open_world() as world:
        old = await world.host("old", room=small)
        await world.room("bad", 1)
        await world.player("ann", 2, room="bad")
        await world.room("good", 3)
        await world.run("bad", spoil)
        await world.host("new", room=small)
        assert await relocate(old) == zl.RelocationResult(1, 1, zl.BlockedReason.STATE_INCOMPATIBLE)
        assert await world.node("bad") == "old"

        result, seconds = await timed(old.stop())
        assert (result.reason, result.exit_code) == (zl.ForceReason.STATE_NOT_SAVED, 1)
        assert seconds < 1
        assert await world.items("good") == [3]
        assert await world.items_of("ann") == [2]
        assert await world.rooms.find("bad") is None


@both
async def test_state_larger_than_a_mesh_message_moves(durable, autojump_clock):
    large = {"max_state_bytes": 2**25}
    blob = "0123456789" * 1_800_000

    async with open_world() as world:
        old = await world.host("old", room=large, durable=durable)
        await world.room("r")
        await world.player("ann", 1, room="r")
        await world.run("r", lambda room: setattr(room.state, "blob", blob))
        await world.host("new", room=large, durable=durable)
        assert await relocate(old) == zl.RelocationResult(moved=1)
        assert await world.run("r", lambda room: room.state.blob == blob)
        assert await world.items_of("ann") == [1]


@both
@pytest.mark.parametrize("when", ["before", "after", "late"])
async def test_a_switch_whose_write_fails_leaves_one_owner(when, durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("r", 1)
        client = await world.client("ann", "r")
        new = await world.host("new", durable=durable)
        new.store.fail_commits(when, prefix="object/")
        result = await relocate(old)
        await trio.sleep(3)
        assert await world.place_of("ann") == ("old" if result.blocked else "new", "r")
        assert await world.spots.request("r", Note(2)) == 2
        assert await pushed(client) == [2]


@both
async def test_a_move_whose_answer_is_lost_still_counts(durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("r", 1)
        client = await world.client("ann", "r")
        new = await world.host("new", durable=durable)
        world.hooks["initialize"] = lambda room: world.cluster.cut(new, old, one_way=True)
        assert await relocate(old) == zl.RelocationResult(moved=1)
        world.cluster.heal()
        assert await world.spots.request("r", Note(2)) == 2
        assert await world.place_of("ann") == ("new", "r")
        assert await pushed(client) == [2]


async def test_relocation_says_when_the_store_is_in_the_way(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        new = await world.host("new")
        old.store.cut()
        new.store.cut()
        await trio.sleep(2)
        result = await relocate(old, timeout=5)
        assert result == zl.RelocationResult(0, 1, zl.BlockedReason.STORE_UNAVAILABLE)
        assert await world.items("r") == [1]


@both
@pytest.mark.parametrize("far", [False, True], ids=["same node", "other node"])
async def test_what_a_room_gives_a_leaving_actor_goes_with_it(far, durable, autojump_clock):
    def cash_out(spot, actor):
        if spot.context.id == "table":
            actor.state.items.append(spot.state.items.pop())

    async with open_world() as world:
        limit = {"max_spots": 1 if far else 2}
        await world.host("a", durable=durable, placement=limit)
        await world.room("table", 100)
        await world.player("ann", room="table")
        if far:
            await world.host("b", durable=durable)
        await world.room("bar")
        world.hooks["left"] = cash_out
        await world.players.join("ann", "bar")
        assert (await world.items("table"), await world.items_of("ann")) == ([], [100])
