"""Members and timers behave in a durable room as they do in any other."""

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import Room, open_world
from zlink_trio.objects import turns

both = pytest.mark.parametrize("durable", [False, True], ids=["memory", "durable"])


@both
async def test_no_later_message_of_a_dismissed_member_runs_in_the_room(durable, autojump_clock):
    def cash_out(spot, player):
        if player.context.spot_id:
            player.state.items.append(100)
            spot.context.leave(player)

    async with open_world() as world:
        node = await world.host("a", durable=durable)
        await world.room("r")
        await world.player("ann", room="r")
        node.store.delay(before=0.1)
        for _ in range(5):
            await world.actors.send("ann", world.letter(cash_out))
        assert await world.items_of("ann") == [100]


@both
async def test_a_failing_one_shot_keeps_the_successor_that_it_committed(durable, autojump_clock):
    async def again(room):
        room.context.start_timer("t", room.chime, delay=1)
        await room.context.commit()
        raise zl.Rejected("no")

    async with open_world() as world:
        await world.host("a", durable=durable)
        await world.room("r")
        world.hooks["chime"] = again
        await world.run("r", lambda room: room.context.start_timer("t", room.chime, delay=1))
        await trio.sleep(5.5)
        assert len(world.heard("chime")) == 5


@both
@pytest.mark.parametrize(("period", "runs"), [(None, 1), (20, 3)])
async def test_a_failed_first_tick_is_not_repeated(period, runs, durable, autojump_clock):
    def refuse(room):
        raise zl.Rejected("no")

    async with open_world() as world:
        await world.host("a", durable=durable)
        await world.room("r")
        world.hooks["chime"] = refuse
        await world.run("r", lambda r: r.context.start_timer("t", r.chime, delay=1, period=period))
        await trio.sleep(50)
        assert len(world.heard("chime")) == runs


@both
async def test_two_tasks_cannot_both_release_one_turn(durable, autojump_clock):
    async def release(room):
        async with room.context.release_turn():
            await trio.sleep(0.1)

    async def twice(room):
        room.state.items.append(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(release, room)
            nursery.start_soon(release, room)

    async with open_world() as world:
        await world.host("a", durable=durable)
        await world.room("r")
        with pytest.raises(zl.InvalidOperation):
            await world.run("r", twice)
        assert await world.items("r") == [1]


async def test_past_the_limit_of_released_turns_the_queue_waits(monkeypatch, autojump_clock):
    monkeypatch.setattr(turns, "MAX_RELEASED", 3)
    inside, go_on = [], trio.Event()

    async def wait(room):
        async with room.context.release_turn():
            inside.append(1)
            await go_on.wait()

    async with open_world() as world:
        await world.host("a")
        await world.room("r")
        for _ in range(8):
            await world.spots.send("r", world.letter(wait))
        await trio.sleep(1)
        assert len(inside) == 3
        go_on.set()
        await world.items("r")
        assert len(inside) == 8


async def test_a_durable_room_can_erase_itself(autojump_clock):
    async with open_world() as world:
        await world.host("a", room={"durable": True})
        await world.room("r", 1)
        await world.player("ann", room="r")
        await world.run("r", lambda room: room.context.close(delete=True))
        await trio.sleep(1)
        assert world.heard("closing") == [("closing", "a", "r", "deleted")]
        assert await world.keys("object/spot/r", "state/") == []


@pytest.mark.parametrize("cause", ["closed", "idle", "shutdown"])
async def test_a_room_can_erase_itself_as_it_closes(cause, autojump_clock):
    async with open_world() as world:
        node = await world.host("a", room={"durable": True, "idle_timeout": 5})
        ref = (await world.rooms.create("room", key="eu")).ref
        world.hooks["closing"] = lambda room: room.context.close(delete=True)
        if cause != "idle":
            await (node.stop() if cause == "shutdown" else world.rooms.close(ref))
        await trio.sleep(6)
        assert [event[3] for event in world.heard("closing")] == [cause]
        assert await world.keys(f"object/spot/{ref.id}", "state/", "seats/") == []


async def test_a_join_that_its_retry_overtook_takes_no_seat(autojump_clock):
    waits = [12]

    class Slow(Room):
        async def on_actor_join(self):
            async with self.context.release_turn():
                await trio.sleep(waits.pop() if waits else 0)

    async with open_world() as world:
        await world.host("a", room={"cls": Slow})
        await world.room("r")
        await world.player("ann")
        with pytest.raises(zl.DeadlineExceeded):
            await world.players.join("ann", "r")
        await world.players.join("ann", "r")
        await trio.sleep(5)
        assert await world.run("r", lambda room: list(room.context.actors)) == ["ann"]
        waits.append(12)
        await world.player("bob")
        await world.players.join("bob", "r", timeout=20)
        assert not [event for event in world.heard("left") if event[2] == "r"]


async def test_the_last_of_two_that_leave_for_another_node_sees_an_empty_room(autojump_clock):
    seen = []

    async def left(room, actor):
        if room.context.id == "r":
            seen.append(len(room.context.actors))

    async with open_world() as world:
        old = await world.host("a", room={"limit": 1})
        await world.room("r")
        for name in ("ann", "bob"):
            await world.player(name, room="r")
        world.cluster.delay(old, await world.host("b"), seconds=0.01)
        await world.room("elsewhere")
        world.hooks["left"] = left
        async with trio.open_nursery() as nursery:
            for name in ("ann", "bob"):
                nursery.start_soon(world.players.join, name, "elsewhere")
        assert seen == [1, 0]


async def test_a_cycle_through_on_closing_is_named(autojump_clock):
    errors = []

    async def call_back(room):
        if room.context.id == "child":
            with pytest.raises(zl.InvalidOperation) as caught:
                await room.spots.request("r", world.letter(lambda room: None))
            errors.append(str(caught.value))

    async with open_world() as world:
        node = await world.host("a")
        await world.room("r")
        await world.room("child")
        world.hooks["closing"] = call_back
        await world.run("r", lambda room: node.get(zl.SpotManager).delete("child"))
        assert "spot 'r' -> spot 'child' -> spot 'r'" in errors[0]
