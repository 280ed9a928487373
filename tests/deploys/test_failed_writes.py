"""A durable write that fails, and a room that is parted from its members by a takeover."""

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import LEASE, Note, open_world
from zlink_trio.testing import Fault

each_failure = pytest.mark.parametrize("when", ["before", "after", "late"])


def pay(room, player):
    player.state.items.append(room.state.items.pop())


@each_failure
async def test_one_way_messages_outlast_failed_writes(when, autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        node.store.fail_commits(when, times=3, prefix="state/")
        for item in range(5):
            await world.spots.send("r", Note(item))
            await trio.sleep(0.03)
        await trio.sleep(5)
        assert (await world.stored("spot/r"))["items"] == [0, 1, 2, 3, 4]


async def test_a_one_way_message_outlasts_an_outage_longer_than_the_lease(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        node.store.cut()
        await world.spots.send("r", Note(1))
        await trio.sleep(4 * LEASE)
        node.store.heal()
        await trio.sleep(2)
        assert (await world.stored("spot/r"))["items"] == [1]


async def test_a_write_that_the_store_keeps_refusing_is_given_up(caplog, autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r", 1)
        node.store.fail_commits(times=1000, prefix="state/")
        await world.spots.send("r", Note(2))
        await trio.sleep(LEASE + 1)
        assert "failed, and its turns with it" in caplog.text
        assert await world.items("r") == [1]


async def test_join_callbacks_outlast_a_failed_write(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", room={"durable": True})
        await world.room("r")
        await world.player("ann")
        world.hooks["joined"] = lambda room, actor: room.state.items.append(1)
        node.store.fail_commits(prefix="state/")
        await world.players.join("ann", "r")
        assert (await world.stored("spot/r"))["items"] == [1]


@pytest.mark.parametrize("apart", [False, True], ids=["one node", "two nodes"])
async def test_a_join_is_answered_once_on_actor_joined_is_saved(apart, autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True, player={"limit": 1})
        await world.player("ann")
        if apart:
            await node.stop(relocate=False)
            await world.host("b", durable=True, room={"limit": 1})
            await world.room("other")
            await world.items_of("ann")
            node = await world.host("c", durable=True)
        await world.room("r", 1)
        world.hooks["joined"] = pay
        node.store.delay(before=0.5)
        await world.players.join("ann", "r")
        assert (await world.stored("actor/ann"))["items"] == [1]


async def test_a_one_shot_outlasts_a_failed_write_at_its_call(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        await world.room("bank")
        world.hooks["chime"] = lambda room: room.spots.request("bank", Note(1))
        await world.run("r", lambda room: room.context.start_timer("t", room.chime, delay=1))
        node.store.fail_commits(prefix="state/")
        await trio.sleep(5)
        assert await world.items("bank") == [1]


async def test_what_on_closing_changes_outlasts_a_failed_write(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        world.hooks["closing"] = lambda room: room.state.items.append(1)
        node.store.fail_commits(prefix="state/")
        assert not (await node.stop()).forced
        assert (await world.stored("spot/r"))["items"] == [1]


async def test_a_turn_is_not_half_undone_in_a_room_that_is_not_durable(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", player={"durable": True})
        await world.room("r", 1)
        await world.player("ann", room="r")
        node.store.fail_commits(prefix="state/")
        await world.run_as("ann", pay)
        assert (await world.items("r"), await world.items_of("ann")) == ([], [1])


@pytest.mark.parametrize("leaving", [False, True], ids=["handler", "on_actor_left"])
async def test_a_member_keeps_nothing_of_a_lost_room_s_turn(leaving, autojump_clock):
    async def pay_late(room, player):
        await trio.sleep(3 * LEASE)
        pay(room, player)

    async with open_world() as world:
        old = await world.host("old", durable=True)
        await world.room("r", 1)
        await world.player("ann", room="r")
        await world.host("new", durable=True)
        if leaving:
            world.hooks["left"] = pay_late
        script = (lambda room, player: room.context.leave(player)) if leaving else pay_late
        await world.actors.send("ann", world.letter(script))
        await trio.sleep(1)
        old.store.cut()
        await trio.sleep(2 * LEASE)
        assert await world.node("r") == "new"
        old.store.heal()
        await trio.sleep(2 * LEASE)
        assert (await world.items("r"), await world.items_of("ann")) == ([1], [])


@pytest.mark.parametrize("taken", ["room", "member"])
async def test_a_write_in_doubt_counts_for_both_when_one_is_taken_over(taken, autojump_clock):
    def land_and_cut(call):
        if call.operation == "commit" and "state/spot/r" in call.keys:
            old.store.cut()
            return Fault(fails="after")
        return None

    async with open_world() as world:
        old = await world.host("old", durable=True)
        await world.room("r", 1)
        await world.player("ann", room="r")
        await world.host("new", durable=True)
        old.store.inject(land_and_cut)
        with pytest.raises(zl.Unavailable):
            await world.run_as("ann", pay)
        await trio.sleep(2 * LEASE)
        await (world.items("r") if taken == "room" else world.items_of("ann"))
        old.store.heal()
        await trio.sleep(5)
        assert (await world.items("r"), await world.items_of("ann")) == ([], [1])


async def test_a_dropped_owner_calls_nobody_from_a_released_turn(autojump_clock):
    async def call_late(room):
        async with room.context.release_turn():
            await trio.sleep(3 * LEASE)
            await room.spots.request("bank", Note(1))

    async with open_world() as world:
        old = await world.host("old", durable=True)
        await world.room("r")
        await world.host("new", durable=True)
        await world.spots.send("r", world.letter(call_late))
        await trio.sleep(1)
        old.store.cut()
        await trio.sleep(2 * LEASE)
        assert await world.node("r") == "new"
        await world.room("bank")
        old.store.heal()
        await trio.sleep(2 * LEASE)
        assert await world.items("bank") == []


async def test_a_refused_write_takes_no_other_room_s_with_it(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        for name in ("bad", "good"):
            await world.room(name)
        node.store.fail_commits(times=1000, prefix="state/spot/bad")
        for name in ("bad", "good"):
            await world.spots.send(name, Note(1))
        await trio.sleep(LEASE / 2)
        assert (await world.stored("spot/good"))["items"] == [1]


async def test_a_one_way_message_that_found_its_work_done_is_not_undone(autojump_clock):
    def ban(room):
        room.state.items = [7]

    async with open_world() as world, trio.open_nursery() as nursery:
        node = await world.host("a", durable=True)
        await world.room("r")
        node.store.inject(lambda call: Fault(before=1, fails="before"))
        nursery.start_soon(world.run, "r", ban)
        await trio.sleep(0.5)
        node.store.heal()
        await world.spots.send("r", world.letter(ban))
        assert await world.items("r") == [7]


async def test_a_stop_names_the_durable_room_that_it_could_not_save(caplog, autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        node.store.cut()
        await world.spots.send("r", Note(1))
        await trio.sleep(0.1)
        assert (await node.stop()).reason is zl.ForceReason.STATE_NOT_SAVED
        assert "the state of spot 'r' was not saved" in caplog.text


async def test_a_failed_delete_leaves_the_grace_period_in_force(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        client = await world.client("ann", "r")
        node.store.fail_commits(prefix="state/")
        with pytest.raises(zl.Unavailable):
            await world.players.delete("ann")
        await client.aclose()
        await trio.sleep(61)
        assert await world.run("r", lambda room: list(room.context.actors)) == []


async def test_an_idle_tick_does_not_keep_a_request_from_failing_at_once(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        await world.run("r", lambda room: room.context.start_timer("t", room.ring, period=0.1))
        node.store.inject(lambda call: Fault(before=0.5, fails="before"))
        with pytest.raises(zl.Unavailable, match="could not be saved"):
            await world.spots.request("r", Note(1))


async def test_rooms_repeat_their_writes_together_in_an_outage(autojump_clock):
    calls = []

    async with open_world() as world:
        node = await world.host("a", durable=True)
        for number in range(30):
            await world.room(str(number))
        node.store.inject(lambda call: calls.append(call) or Fault(fails="before"))
        for number in range(30):
            await world.spots.send(str(number), Note(1))
        await trio.sleep(3)
        assert sum(call.operation == "commit" for call in calls) < 100


async def test_a_running_tick_is_not_lost_to_a_request_s_write(autojump_clock):
    async def pay_out(room):
        room.state.items.append(100)
        await trio.sleep(1)

    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        world.hooks["chime"] = pay_out
        await world.run("r", lambda room: room.context.start_timer("t", room.chime, period=10))
        await trio.sleep(9.9)
        faults = [Fault(before=0.5, fails="before")]
        node.store.inject(
            lambda call: faults.pop() if faults and "state/spot/r" in call.keys else None
        )
        await world.spots.request("r", Note(1))
        assert await world.items("r") == [1, 100]


@pytest.mark.parametrize("kind", ["spot", "actor"])
async def test_a_delete_that_a_takeover_overtook_is_not_acknowledged(kind, autojump_clock):
    def cut_at_the_delete(call):
        if call.operation == "commit" and f"object/{kind}/x" in call.keys:
            old.store.cut()
            return Fault(fails="before")
        return None

    async def take_over():
        await trio.sleep(2 * LEASE)
        await (world.items if kind == "spot" else world.items_of)("x")
        old.store.heal()

    async with open_world() as world, trio.open_nursery() as nursery:
        old = await world.host("old", durable=True)
        await (world.room if kind == "spot" else world.player)("x", 1)
        await world.host("new", durable=True)
        old.store.inject(cut_at_the_delete)
        nursery.start_soon(take_over)
        if kind == "spot":
            assert await world.rooms.delete("x", timeout=60)
            assert await world.stored("spot/x") is None
        else:
            with pytest.raises(zl.Unavailable, match="taken actor 'x' over"):
                await world.players.delete("x", timeout=60)
