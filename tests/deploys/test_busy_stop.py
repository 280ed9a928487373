"""A stop loses no state to work that does not end in time."""

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import Login, Note, gateway, open_world, timed

alone_or_not = pytest.mark.parametrize("peer", [False, True], ids=["alone", "with a peer"])


def released_for(seconds):
    async def script(room):
        async with room.context.release_turn():
            await trio.sleep(seconds)

    return script


async def test_releases_that_always_overlap_let_a_room_move(autojump_clock):
    async def keep_releasing():
        while True:
            await world.spots.send("r", world.letter(released_for(1.5)))
            await trio.sleep(0.5)

    async with open_world() as world, trio.open_nursery() as nursery:
        old = await world.host("old")
        await world.room("r", 1)
        await world.host("new")
        nursery.start_soon(keep_releasing)
        await trio.sleep(3)
        assert not (await old.stop()).forced
        nursery.cancel_scope.cancel()
        assert world.heard("closing") == [("closing", "old", "r", "relocated")]


@alone_or_not
async def test_a_release_that_outlasts_the_stop_is_cut_off(peer, autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.player("ann", 2, room="r")
        await world.spots.send("r", world.letter(released_for(100)))
        if peer:
            await world.host("new")
        await trio.sleep(1)
        assert (await old.stop()).reason is zl.ForceReason.DEADLINE_EXCEEDED
        if not peer:
            await world.host("new")
        assert (await world.items("r"), await world.items_of("ann")) == ([1], [2])
        assert await world.place_of("ann") == ("new", "r" if peer else None)


async def test_a_relocation_that_gave_up_holds_no_queue(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.host("new")
        await world.spots.send("r", world.letter(released_for(10)))
        await trio.sleep(0.1)
        assert (await old.get(zl.FrameworkRuntime).relocate(timeout=3)).blocked
        await trio.sleep(0.1)
        assert await timed(world.items("r")) == ([1], 0)


async def test_a_relocation_that_is_stuck_does_not_use_up_the_stop(autojump_clock):
    async with open_world() as world, trio.open_nursery() as nursery:
        old = await world.host("old")
        await world.room("r", 1)
        await world.host("new")
        await world.spots.send("r", world.letter(lambda room: trio.sleep_forever()))
        await trio.sleep(0.1)
        nursery.start_soon(lambda: old.get(zl.FrameworkRuntime).relocate(timeout=100))
        await trio.sleep(1)
        await old.stop()
        assert await world.items("r") == [1]


@alone_or_not
async def test_a_backlog_does_not_keep_a_room_from_being_parked(peer, autojump_clock):
    async def slow_note(room):
        await trio.sleep(0.5)
        room.state.items.append(0)

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        for _ in range(60):
            await world.spots.send("r", world.letter(slow_note))
        if peer:
            await world.host("new")
        result = await old.stop(relocate=False)
        if peer:
            assert not result.forced
            assert len(await world.run("r", lambda room: room.state.items, timeout=30)) == 60
        else:
            assert result.reason is zl.ForceReason.DEADLINE_EXCEEDED
            assert 30 < len((await world.stored("spot/r"))["items"]) < 60


@pytest.mark.parametrize("durable", [False, True], ids=["memory", "durable"])
async def test_a_stuck_turn_leaves_what_raising_there_would(durable, autojump_clock):
    async def stuck(room, player):
        room.state.items.append(8)
        player.state.items.append(9)
        await trio.sleep_forever()

    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("r", 1)
        await world.player("ann", 2, room="r")
        await world.actors.send("ann", world.letter(stuck))
        await trio.sleep(0.1)
        assert (await old.stop()).reason is zl.ForceReason.DEADLINE_EXCEEDED
        await world.host("new", durable=durable)
        expected = ([1], [2]) if durable else ([1, 8], [2, 9])
        assert (await world.items("r"), await world.items_of("ann")) == expected


async def test_a_resume_that_is_stuck_puts_its_state_back(autojump_clock):
    async with open_world() as world:
        old = await world.host("old", room={"idle_timeout": 1})
        await world.room("r", 1)
        await trio.sleep(2)
        world.hooks["initialize"] = lambda room: trio.sleep_forever()
        await world.spots.send("r", Note(2))
        await trio.sleep(0.1)
        assert (await old.stop()).forced
        assert (await world.stored("spot/r"))["items"] == [1]


@pytest.mark.parametrize("after", [0, 0.01, 1])
async def test_on_closing_reaches_a_spot_that_the_last_node_has_parked(after, autojump_clock):
    async def report(room):
        if room.context.id == "r":
            await trio.sleep(after)
            await room.spots.send("total", Note(1), activate="counter")

    async with open_world() as world:
        old = await world.host("old")
        await world.spots.request("total", Note(0), activate="counter")
        await world.room("r")
        world.hooks["closing"] = report
        old.store.delay(before=0.02)
        assert not (await old.stop()).forced
        assert (await world.stored("spot/total"))["items"] == [0, 1]


async def test_spots_that_call_each_other_as_they_close_come_to_an_end(autojump_clock):
    async def call_the_other(room):
        await room.spots.send("b" if room.context.id == "a" else "a", Note(1))

    async with open_world() as world:
        old = await world.host("old")
        await world.room("a")
        await world.room("b")
        world.hooks["closing"] = call_the_other
        result, seconds = await timed(old.stop())
        assert result.forced
        assert seconds < 5
        assert await world.keys("state/") == ["state/spot/a", "state/spot/b"]


async def test_a_long_poll_does_not_starve_a_room_that_waits_to_move(autojump_clock):
    async with open_world() as world, trio.open_nursery() as nursery:
        old = await world.host("old")
        await world.room("r")
        await world.host("new")
        await world.spots.send("r", world.letter(released_for(20)))
        await trio.sleep(0.1)
        nursery.start_soon(old.get(zl.FrameworkRuntime).relocate)
        for _ in range(50):
            assert (await timed(world.items("r")))[1] < 0.2
            await trio.sleep(0.5)
        assert await world.node("r") == "new"


async def test_a_safe_point_waits_for_a_released_turn(autojump_clock):
    async with open_world() as world, trio.open_nursery() as nursery:
        old = await world.host("old")
        await world.room("r")
        await world.run("r", lambda room: room.context.hold_relocation())
        await world.host("new")
        nursery.start_soon(old.get(zl.FrameworkRuntime).relocate)
        await trio.sleep(1)
        await world.spots.send("r", world.letter(released_for(0.3)))
        await world.run("r", lambda room: room.context.allow_relocation())
        node, seconds = await timed(world.node("r"))
        assert (node, seconds < 1) == ("new", True)


@pytest.mark.parametrize("released", [False, True], ids=["holding", "released"])
async def test_an_actor_whose_leaving_is_stuck_is_parked(released, autojump_clock):
    async def stuck(room, actor):
        await (released_for(100)(room) if released else trio.sleep_forever())

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.player("ann", 2, room="r")
        world.hooks["left"] = stuck
        await world.run("r", lambda room: room.context.leave("ann"))
        await trio.sleep(0.1)
        assert (await old.stop()).reason is zl.ForceReason.DEADLINE_EXCEEDED
        assert (await world.stored("actor/ann"))["items"] == [2]


async def test_a_slow_reporter_and_an_entry_spot_reach_a_parked_spot(autojump_clock):
    async def report(spot, seconds=2):
        await trio.sleep(seconds)
        await spot.spots.send("total", Note(1), activate="counter")

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        for _ in range(7):
            await world.spots.send("r", world.letter(report))
        world.hooks["lobby closing"] = lambda lobby: report(lobby, 0)
        assert not (await old.stop()).forced
        assert (await world.stored("spot/total"))["items"] == [1] * 8


async def test_a_room_moves_though_a_member_s_gateway_has_just_fallen_silent(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        other = await world.cluster.add_node(lambda options: gateway(options, "other"))
        await (await other.connect()).request(Login("ann"))
        await world.players.join("ann", "r")
        await other.crash(silent=True)
        await world.host("new")
        await old.stop()
        assert world.heard("closing") == [("closing", "old", "r", "relocated")]


async def test_reports_that_outlast_the_stop_do_not_cost_their_spot_its_state(autojump_clock):
    async def count_slowly(spot):
        await trio.sleep(1)
        spot.state.items.append(1)

    async def report(room):
        if room.context.id != "total":
            await room.spots.send("total", world.letter(count_slowly), activate="counter")

    async with open_world() as world:
        old = await world.host("old")
        for number in range(40):
            await world.room(str(number))
        world.hooks["closing"] = report
        assert (await old.stop()).reason is zl.ForceReason.DEADLINE_EXCEEDED
        assert len((await world.stored("spot/total"))["items"]) > 10
