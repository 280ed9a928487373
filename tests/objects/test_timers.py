"""Periodic and one-shot timers."""

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Add, Room, game, node, stuck


async def start(world, name="t", **options):
    await world.room()
    await world.in_spot("r", lambda spot: spot.context.start_timer(name, spot.tick, **options))


def summary(world):
    return [(tick.index, tick.slot, tick.skipped) for tick in world.ticks]


class Ticking(Room):
    @zl.timer(1)
    async def beat(self, tick: zl.Tick):
        await self.tick(tick)


async def test_a_declared_timer_ticks_without_drift_until_the_spot_closes(autojump_clock):
    async with game(node(room_class=Ticking)) as world:
        world.hooks["tick"] = lambda *_: trio.sleep(0.3)
        ref = await world.room()
        await trio.sleep(5.5)
        await world.spot_manager.close(ref)
        await trio.sleep(5)
        assert summary(world) == [(n, n, 0) for n in range(1, 6)]
        assert {(tick.name, tick.lateness < 0.02) for tick in world.ticks} == {("beat", True)}


@pytest.mark.parametrize(
    ("options", "expected", "lateness"),
    [
        ({}, [(1, 1, 0), (2, 5, 3), (3, 6, 0), (4, 7, 0)], 0.5),
        (
            {"overrun": zl.Overrun.CATCH_UP_BOUNDED, "max_catch_up": 2},
            [(1, 1, 0), (2, 4, 2), (3, 5, 0), (4, 6, 0), (5, 7, 0)],
            1.5,
        ),
        ({"overrun": zl.Overrun.DELAY_NEXT_TICK}, [(1, 1, 0), (2, 2, 0)], 0),
    ],
)
async def test_each_policy_after_a_late_handler(autojump_clock, options, expected, lateness):
    async with game() as world:
        world.hooks["tick"] = lambda spot, tick: trio.sleep(4.5 if tick.index == 1 else 0)
        await start(world, period=1, **options)
        await trio.sleep(7.2)
        assert summary(world) == expected
        assert world.ticks[1].lateness == pytest.approx(lateness, abs=0.02)


async def test_a_timer_never_overlaps_itself(autojump_clock):
    async def slow(spot, tick):
        async with spot.context.release_turn():
            await trio.sleep(2.5 if tick.index == 1 else 0)

    async with game() as world:
        world.hooks["tick"] = slow
        await start(world, period=1)
        await trio.sleep(3.7)
        assert summary(world) == [(1, 1, 0), (2, 3, 1)]


async def test_a_one_shot_fires_once_and_a_delay_can_precede_a_period(autojump_clock):
    async with game() as world:
        await start(world, "once", delay=2)
        await start(world, "later", delay=3, period=1)
        await trio.sleep(5.5)
        assert [tick.name for tick in world.ticks] == ["once", "later", "later", "later"]
        assert not await world.in_spot("r", lambda spot: spot.context.cancel_timer("once"))


async def test_cancelling_or_reusing_a_name_voids_a_tick_that_is_waiting(autojump_clock):
    async def change(spot):
        await trio.sleep(2)
        spot.context.start_timer("reused", spot.tick, delay=5)
        return spot.context.cancel_timer("cancelled")

    async with game() as world:
        await start(world, "cancelled", period=1)
        await start(world, "reused", period=1)
        assert await world.in_spot("r", change)
        await trio.sleep(4)
        assert world.ticks == []
        await trio.sleep(10)
        assert [tick.name for tick in world.ticks] == ["reused"]


@pytest.mark.parametrize(("stop_on_error", "ticks"), [(False, 3), (True, 1)])
async def test_a_failing_tick_is_logged(autojump_clock, stop_on_error, ticks):
    async with game() as world:
        world.hooks["tick"] = lambda *_: 1 / 0
        with world.cluster.expect_error(ZeroDivisionError) as errors:
            await start(world, period=1, stop_on_error=stop_on_error)
            await trio.sleep(3.5)
        world.hooks.clear()
        assert len(errors) == ticks
        assert await world.spots.request("r", Add()) == 1


async def test_a_tick_waits_for_the_turn(autojump_clock):
    async with game() as world:
        await start(world, delay=1)
        async with stuck(world, "r"):
            await trio.sleep(3)
            assert world.ticks == []
        await trio.sleep(0.1)
        assert world.ticks[0].lateness == pytest.approx(2, abs=0.05)


async def test_timers_carry_on_across_a_move(autojump_clock):
    async with game(node(room_class=Ticking)) as world:
        fired = {}
        world.hooks["tick"] = lambda spot, tick: fired.setdefault(tick.name, trio.current_time())
        began = trio.current_time()
        await start(world, "once", delay=4.25)
        await world.cluster.add_node()
        await trio.sleep(2.5)
        await world.nodes[0].stop()
        await trio.sleep_until(began + 5.5)
        assert "r closing relocated" in world.seen()
        assert [(t.index, t.slot) for t in world.ticks if t.name == "beat"] == [
            (n, n) for n in range(1, 6)
        ]
        assert fired["once"] - began == pytest.approx(4.25, abs=0.05)
        assert len(world.ticks) == 6


async def test_timers_pause_while_parked_and_a_cancelled_one_stays_so(autojump_clock):
    async with game(node(room_class=Ticking, room={"idle_timeout": 2.5})) as world:
        await start(world, period=1)
        await world.in_spot("r", lambda spot: spot.context.cancel_timer("beat"))
        await trio.sleep(20)
        assert [tick.name for tick in world.ticks] == ["t"] * 2
        await world.spots.request("r", Add())
        await trio.sleep(1.5)
        assert [tick.name for tick in world.ticks] == ["t"] * 3


async def test_mistakes_in_starting_a_timer_are_named(autojump_clock):
    def attempts(spot):
        start_timer = spot.context.start_timer
        with pytest.raises(ValueError, match="needs period="):
            start_timer("t", spot.tick)
        with pytest.raises(ValueError, match="period must be above 0"):
            start_timer("t", spot.tick, period=0)
        with pytest.raises(TypeError, match="method of its Spot"):
            start_timer("t", lambda: None, delay=1)

    async with game() as world:
        await world.room()
        await world.in_spot("r", attempts)
