"""The stop sequence, parking and resuming."""

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import LEASE, Note, open_world, pushed, timed

both = pytest.mark.parametrize("durable", [False, True], ids=["memory", "durable"])


def forever(*_):
    return trio.sleep_forever()


@both
async def test_the_last_node_parks_and_the_next_message_resumes(durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        before = await world.room("r", 1)
        await world.player("ann", 2, room="r")
        await world.spots.request("c", Note(3), activate="counter")
        await world.room("b", spot_type="bare")
        await world.player("casper", actor_type="ghost")
        result, seconds = await timed(old.stop())
        assert (result, result.exit_code) == (zl.ShutdownResult(), 0)
        assert seconds < 1
        parked = ["actor/ann", "spot/c", "spot/r"]
        assert await world.keys("object/", "state/", "owner/") == [
            f"{prefix}/{key}" for prefix in ("object", "state") for key in parked
        ]
        assert len(await world.keys("lease/")) == 1

        await world.host("new", durable=durable)
        assert (await world.rooms.find("r")).node == ""
        world.events.clear()
        assert (await world.items("r"), await world.items("c")) == ([1], [3])
        assert world.events == [("initialize", "new", "r"), ("initialize", "new", "c")]
        assert await world.run("r", lambda room: list(room.context.actors)) == []
        assert await world.place_of("ann") == ("new", None)
        assert await world.items_of("ann") == [2]
        assert (await world.rooms.find("r")).generation == before.generation


async def test_a_stop_without_relocation_parks_beside_a_peer(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.host("new")
        assert not (await old.stop(relocate=False)).forced
        assert (await world.stored("spot/r"))["items"] == [1]
        assert not (await world.rooms.get_or_create("room", "r")).created
        assert await world.items("r") == [1]


@both
async def test_queues_run_dry_and_on_closing_is_saved_and_sent(durable, autojump_clock):
    def farewell(room):
        room.note(Note(len(room.context.members)))

    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("r")
        client = await world.client("ann", "r")
        world.hooks["closing"] = farewell
        await world.spots.send("r", world.letter(lambda room: trio.sleep(1)))
        for item in range(10, 60):
            await world.spots.send("r", Note(item))
        for item in range(100, 200):
            await world.actors.send("ann", Note(item))
        assert not (await old.stop()).forced
        assert (await world.stored("spot/r"))["items"] == [*range(10, 60), 1]
        assert (await world.stored("actor/ann"))["items"] == [*range(100, 200)]
        assert sorted(await pushed(client)) == [1, *range(10, 60), *range(100, 200)]
        await client.wait_closed()


async def test_what_a_queued_turn_sends_to_a_neighbour_is_not_lost(autojump_clock):
    async def pass_on(room):
        await trio.sleep(1)
        await room.spots.send("second", Note(2))

    async with open_world() as world:
        old = await world.host("old")
        await world.room("first")
        await world.room("second", 1)
        await world.spots.send("first", world.letter(pass_on))
        await trio.sleep(0.1)
        assert not (await old.stop()).forced
        assert (await world.stored("spot/second"))["items"] == [1, 2]


@both
async def test_messages_that_race_a_park_resume_the_room_on_a_peer(durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("r")
        await world.host("new", durable=durable)
        old.store.delay(0.02, 0.02)
        async with trio.open_nursery() as nursery:
            for item in range(100):
                if item == 20:
                    nursery.start_soon(lambda: old.stop(relocate=False))
                await world.spots.send("r", Note(item))
                await trio.sleep(0.005)
        assert await world.items("r") == list(range(100))


@both
async def test_nodes_that_stop_together_lose_nothing(durable, autojump_clock):
    async with open_world() as world:
        nodes = [await world.host(name, durable=durable) for name in "abc"]
        for number in range(12):
            await world.room(f"r{number}", number)
            await world.player(f"p{number}", number, room=f"r{number}")
        for node in nodes:
            world.cluster.delay(node, seconds=0.01)
            node.store.delay(0.004, 0.004)

        async def stop(node, delay):
            await trio.sleep(delay)
            assert not (await node.stop()).forced

        async with trio.open_nursery() as nursery:
            for place, node in enumerate(nodes):
                nursery.start_soon(stop, node, place * 0.025)
        await world.host("new", durable=durable)
        for number in range(12):
            assert await world.items(f"r{number}") == await world.items_of(f"p{number}") == [number]


async def test_a_node_serves_through_its_drain_delay_but_takes_no_moves(autojump_clock):
    async with open_world() as world:
        other = await world.host("other")
        await world.room("theirs", 1)
        slow = await world.host("slow", settings={"drain_delay": 5}, placement={"weight": 10_000})
        assert (await world.room("r")).node == "slow"
        runtime = slow.get(zl.FrameworkRuntime)
        runtime.request_shutdown()
        await trio.sleep(4)
        assert not runtime.status().ready
        assert await world.node("r") == "slow"
        assert (await world.room("fresh")).node == "other"
        result = await other.get(zl.FrameworkRuntime).relocate(timeout=0.5)
        assert result.reason is zl.BlockedReason.TARGET_UNAVAILABLE
        assert not (await runtime.shutdown()).forced
        assert await world.node("r") == "other"


@pytest.mark.parametrize("seconds", [3, 15])
async def test_http_requests_get_their_share_of_the_stop_before_rooms_move(seconds, autojump_clock):
    async def route(spots):
        old.get(zl.FrameworkRuntime).request_shutdown()
        await trio.sleep(seconds)
        await spots.request("r", Note(1))

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.host("new")
        began, moved = trio.current_time(), []
        world.hooks["initialize"] = lambda room: moved.append(trio.current_time() - began)
        assert (await old.http.post("/run", world.letter(route))).status == 204
        assert not (await old.stop()).forced
        assert moved == [pytest.approx(min(seconds, 0.4 * 25), abs=0.1)]
        assert await world.items("r") == [1]


async def test_a_request_under_way_is_answered(autojump_clock):
    async def slow(room):
        old.get(zl.FrameworkRuntime).request_shutdown()
        await trio.sleep(3)
        room.state.items.append(1)

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.run("r", slow)
        assert not (await old.stop()).forced
        assert (await world.stored("spot/r"))["items"] == [1]
        with pytest.raises(zl.Unavailable) as refusal:
            await world.items("r")
        assert refusal.value.is_retriable


@pytest.mark.parametrize("peer", [False, True], ids=["alone", "with a peer"])
@pytest.mark.parametrize("stuck", ["room", "bare"])
async def test_a_stuck_handler_forces_the_stop_and_holds_up_no_other(stuck, peer, autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("stuck", spot_type=stuck)
        await world.room("free", 1)
        await world.room("shell", spot_type="bare")
        await world.player("ann", 2)
        await world.player("bob", 3, room="shell")
        await world.spots.send("stuck", world.letter(forever))
        world.hooks["lobby closing"] = lambda lobby: lobby.world.happen("lobby closed", lobby)
        if peer:
            await world.host("new")
        await trio.sleep(0.1)
        result, seconds = await timed(old.stop())
        assert (result.reason, result.exit_code) == ("deadline_exceeded", 1)
        assert seconds <= 25
        assert world.heard("lobby closed")
        if not peer:
            await world.host("new")
        assert await world.items("free") == [1]
        assert bool(await world.rooms.find("stuck")) == (stuck == "room")
        assert (await world.items_of("ann"), await world.items_of("bob")) == ([2], [3])


async def test_a_stuck_room_does_not_delay_the_moves_of_others(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        for number in range(150):
            await world.room(f"stuck{number}")
            await world.spots.send(f"stuck{number}", world.letter(lambda room: trio.sleep(9)))
        await world.room("free")
        await world.host("new")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(old.stop)
            await trio.sleep(1)
            assert await world.node("free") == "new"


async def test_a_target_that_never_answers_leaves_time_to_park(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        for name in "abc":
            await world.host(name)
        world.hooks["initialize"] = lambda room: trio.sleep(30)
        result, seconds = await timed(old.stop())
        assert not result.forced
        assert 0.7 * 25 <= seconds < 0.8 * 25
        assert (await world.stored("spot/r"))["items"] == [1]
        del world.hooks["initialize"]
        await trio.sleep(31)
        assert await world.items("r") == [1]


async def test_a_short_stop_still_parks_what_a_silent_target_was_offered(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        world.cluster.cut(old, await world.host("silent"))
        await old.stop(timeout=3)
        assert (await world.stored("spot/r"))["items"] == [1]


@pytest.mark.parametrize("hook", [forever, lambda room: 1 / 0], ids=["hangs", "raises"])
async def test_a_broken_on_closing_forces_the_stop_but_the_state_is_parked(hook, autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        world.hooks["closing"] = hook
        if hook is forever:
            result = await old.stop()
        else:
            with world.cluster.expect_error(ZeroDivisionError):
                result = await old.stop()
        assert result.reason is zl.ForceReason.TEARDOWN_FAILED
        assert (await world.stored("spot/r"))["items"] == [1]


async def test_a_stop_waits_for_a_store_that_is_briefly_away(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.player("ann", 2, room="r")
        old.store.cut()
        old.get(zl.FrameworkRuntime).request_shutdown()
        await trio.sleep(LEASE + 1)
        old.store.heal()
        assert not (await old.stop()).forced
        assert (await world.stored("spot/r"))["items"] == [1]
        assert (await world.stored("actor/ann"))["items"] == [2]


async def test_state_that_the_store_never_takes_makes_the_exit_code_1(caplog, autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        old.store.cut()
        result, seconds = await timed(old.stop())
        assert (result.reason, result.exit_code) == (zl.ForceReason.STATE_NOT_SAVED, 1)
        assert seconds <= 25 + 2
        assert "the state of spot 'r' was not saved" in caplog.text


@both
async def test_an_idle_room_is_parked_with_its_timers(durable, autojump_clock):
    async with open_world() as world:
        await world.host("a", durable=durable, room={"idle_timeout": 10})
        await world.room("r", 1)
        await world.run("r", lambda room: room.context.start_timer("beat", room.ring, period=3))
        await trio.sleep(30)
        assert world.heard("closing") == [("closing", "a", "r", "idle")]
        assert len(world.heard("beat")) == 3
        assert (await world.rooms.find("r")).node == ""
        assert await world.items("r") == [1]
        await trio.sleep(4)
        assert len(world.heard("beat")) == 4


async def test_a_periodic_timer_s_first_delay_outlasts_a_stop(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.run("r", lambda r: r.context.start_timer("beat", r.ring, delay=200, period=1))
        await old.stop()
        await world.host("new")
        assert await world.items("r") == [1]
        await trio.sleep(100)
        assert world.heard("beat") == []
        await trio.sleep(105)
        assert len(world.heard("beat")) >= 4


async def test_members_and_a_pending_one_shot_keep_a_room_awake(autojump_clock):
    async with open_world() as world:
        await world.host("a", room={"idle_timeout": 10})
        await world.room("occupied")
        await world.player("ann", room="occupied")
        await world.room("waiting")
        await world.run("waiting", lambda room: room.context.start_timer("t", room.ring, delay=35))
        await trio.sleep(34)
        assert world.heard("closing") == []
        await trio.sleep(20)
        assert [event[0] for event in world.heard("t", "closing")] == ["t", "closing"]


async def test_an_idle_room_stays_in_memory_if_the_store_refuses_it(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", room={"idle_timeout": 10})
        await world.room("r", 1)
        node.store.fail_commits(prefix="state/")
        await trio.sleep(11)
        assert await world.stored("spot/r") is None
        assert await world.spots.request("r", Note(2)) == 2
        await trio.sleep(11)
        assert (await world.stored("spot/r"))["items"] == [1, 2]


async def test_a_one_shot_is_parked_and_fires_after_the_resume(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.run("r", lambda room: room.context.start_timer("t", room.ring, delay=100))
        await old.stop()
        await world.host("new")
        await world.items("r")
        await trio.sleep(300)
        assert [event[:3] for event in world.heard("t")] == [("t", "new", 1)]


async def test_a_crash_never_brings_back_a_parked_copy(autojump_clock):
    async with open_world() as world:
        first = await world.host("first")
        await world.room("r", 1)
        await first.stop()
        second = await world.host("second")
        await world.spots.request("r", Note(2))
        assert await world.stored("spot/r") is None
        await second.crash()
        await world.host("third")
        await trio.sleep(LEASE + 1)
        with pytest.raises(zl.NotFound):
            await world.items("r")


async def test_a_resume_that_fails_puts_the_parked_copy_back(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await old.stop()
        await world.host("new")
        world.hooks["initialize"] = lambda room: 1 / 0
        with world.cluster.expect_error(ZeroDivisionError), pytest.raises(zl.InternalFailure):
            await world.items("r")
        world.hooks.clear()
        assert await world.items("r") == [1]


async def test_only_the_parked_state_of_a_session_actor_expires(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.player("bot", 1)
        for name in ("back", "away"):
            await (await world.client(name)).request(Note(2))
        await (await world.client("early")).aclose()
        await trio.sleep(40)
        await old.stop()
        await trio.sleep(25)
        assert await world.stored("actor/early") is None
        await world.host("new")
        client = await world.client("back")
        await trio.sleep(36)
        assert await world.keys("state/") == ["state/actor/bot"]
        assert await world.players.find("away") is None
        assert await client.request(Note(3)) == 2


async def test_a_durable_session_actor_is_only_unloaded(autojump_clock):
    async with open_world() as world:
        await world.host("a", durable=True)
        client = await world.client("ann")
        await client.request(Note(1))
        await client.aclose()
        await trio.sleep(200)
        assert (await world.players.find("ann")).node == ""
        assert await (await world.client("ann")).request(Note(2)) == 2
