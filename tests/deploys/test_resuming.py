"""What ``on_initialize`` sees and may change, and what else lasts across a park or a move."""

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import Note, Player, Room, open_world

moved_or_parked = pytest.mark.parametrize("moves", [False, True], ids=["parked", "moved"])


@moved_or_parked
async def test_on_initialize_has_the_last_word_on_timers_and_the_lock(moves, autojump_clock):
    def set_up(room):
        room.context.lock()
        room.context.start_timer("turn", room.ring, delay=5)
        room.context.start_timer("sweep", room.ring, period=100)
        room.context.start_timer("end", room.ring, delay=8)

    def repair(room):
        assert (room.context.key, room.context.locked) == ("eu", True)
        room.context.unlock()
        room.context.cancel_timer("turn")
        room.context.start_timer("sweep", room.ring, period=3)
        room.context.start_timer("end", room.ring, delay=1000)  # The same settings keep its time.

    async with open_world() as world:
        old = await world.host("old")
        await world.rooms.create("room", spot_id="r", key="eu")
        await world.run("r", set_up)
        await world.host("new")
        world.hooks["initialize"] = repair
        await old.stop(relocate=moves)
        assert not await world.run("r", lambda room: room.context.locked)
        await trio.sleep(10)
        heard = [event[0] for event in world.heard("turn", "sweep", "end")]
        assert heard == ["sweep", "sweep", "end", "sweep"]


async def test_members_count_as_connected_in_on_initialize_after_a_move(autojump_clock):
    seen = {}

    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.client("ann", "r")
        await world.player("bot", room="r")
        await world.host("new")
        world.hooks["initialize"] = lambda room: seen.update(
            {name: member.context.connected for name, member in room.context.members.items()}
        )
        await old.stop()
        assert seen == {"ann": True, "bot": False}


async def test_a_commit_in_on_initialize_of_a_resume_stands(autojump_clock):
    async def commit_then_fail(room):
        room.state.items.append(2)
        await room.context.commit()
        room.state.items.append(3)
        raise zl.Rejected("not now")

    async with open_world() as world:
        await world.host("a", durable=True)
        await world.rooms.close(await world.room("r", 1))
        world.hooks["initialize"] = commit_then_fail
        with pytest.raises(zl.Rejected):
            await world.items("r")
        assert (await world.stored("spot/r"))["items"] == [1, 2]


async def test_a_parked_one_shot_follows_the_virtual_clock(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r")
        await world.run("r", lambda room: room.context.start_timer("t", room.ring, delay=100))
        await old.stop()
        await trio.sleep(200)
        await world.host("new")
        await world.items("r")
        await trio.sleep(1)
        assert len(world.heard("t")) == 1


async def test_a_grace_period_runs_on_through_a_park(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await (await world.client("ann")).aclose()
        await trio.sleep(50)
        await old.stop()
        await world.host("new")
        await world.items_of("ann")
        await trio.sleep(11)
        assert await world.players.find("ann") is None


@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
async def test_a_durable_actor_without_a_session_is_unloaded_only_when_idle(
    resumed, autojump_clock
):
    async with open_world() as world:
        await world.host("a", durable=True, player={"disconnect_grace": 0})
        await world.room("r")
        for name in ("seated", "busy", "idle"):
            ref = await world.player(name, 1)
            if resumed:
                await world.players.destroy(ref)
                await world.items_of(name)
        await world.players.join("seated", "r")
        for _ in range(15):
            await trio.sleep(10)
            await world.actors.request("busy", Note(2))
        nodes = [(await world.players.find(name)).node for name in ("seated", "busy", "idle")]
        assert nodes == ["a", "a", ""]
        assert await world.place_of("seated") == ("a", "r")
        assert await world.items_of("idle") == [1]


async def test_matchmaking_passes_over_a_room_that_will_not_load(autojump_clock):
    class Newer(Room):
        state_version = 2

    async with open_world() as world:
        newer = await world.host("newer", room={"cls": Newer})
        await world.rooms.create("room", spot_id="r", key="eu")
        await newer.stop()
        await world.host("rolled back")
        await world.player("ann")
        await world.players.join("ann", zl.Join.any("room", key="eu"))
        assert (await world.place_of("ann"))[1] not in (None, "r")


async def test_matchmaking_passes_over_nodes_too_old_for_the_actor(autojump_clock):
    class Newer(Player):
        state_version = 2

    async with open_world() as world:
        new = await world.host("new", player={"cls": Newer}, room={"max_actors": 1})
        for name in "abcdef":
            await world.player(name, 1)
        await world.host("old", room={"max_actors": 1})
        for name in "abcdef":
            await world.players.join(name, zl.Join.any("room", key="eu"))
            assert (await world.place_of(name))[0] == "new"
        (room, *_) = (await new.get(zl.LocationQuery).spots(node="old")).items
        with pytest.raises(zl.DataLost, match="older code"):
            await world.players.join("a", room.id)


async def test_deleting_a_parked_room_unlists_it(autojump_clock):
    async with open_world() as world:
        await world.host("a", room={"idle_timeout": 1})
        await world.rooms.create("room", spot_id="r", key="party")
        await trio.sleep(2)
        assert await world.keys("seats/")
        assert await world.rooms.delete("r")
        assert await world.keys("seats/", "state/") == []


@pytest.mark.parametrize("deletes", [False, True], ids=["find", "delete"])
async def test_a_manager_does_not_miss_a_room_that_is_resumed_meanwhile(deletes, autojump_clock):
    async with open_world() as world, trio.open_nursery() as nursery:
        node = await world.host("a", room={"idle_timeout": 5})
        await world.room("r", 1)
        await trio.sleep(6)
        world.gateway.store.delay(after=1)

        async def resume():
            await trio.sleep(0.5)
            await node.get(zl.SpotClient).request("r", Note(2))

        nursery.start_soon(resume)
        assert await (world.rooms.delete if deletes else world.rooms.find)("r")
