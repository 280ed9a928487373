"""Creating, finding, closing and destroying objects, and what idleness does."""

import uuid

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import (
    Add,
    Hello,
    Note,
    Notes,
    caller,
    game,
    lobby,
    node,
    node_id,
    stuck,
    together,
)


def nothing(*_):
    pass


async def test_a_spot_is_created_then_initialized(autojump_clock):
    async with game(caller, node()) as world:
        made = await world.spot_manager.create("room", Hello("ada"))
        ref = made.ref
        assert (made.created, made.reply) == (True, "made for ada")
        assert (uuid.UUID(ref.id).version, ref.type, ref.mesh) == (4, "room", "game")
        assert ref.node == node_id(world.nodes[1])
        assert world.seen() == [f"{ref.id} create ada", f"{ref.id} initialize"]
        assert await world.spot_manager.find(ref.id) == ref
        assert await world.in_spot(ref.id, lambda spot: spot.context.ref) == ref
        again = await world.spot_manager.get_or_create("room", ref.id, Hello("bob"))
        assert (again, world.seen()) == (zl.Creation(ref, False), [])
        with pytest.raises(zl.AlreadyExists):
            await world.spot_manager.create("room", spot_id=ref.id)


async def test_after_a_rejected_creation_the_next_racer_tries_its_own(autojump_clock):
    async def judge(spot, text):
        await trio.sleep(1)
        if text == "bad":
            raise zl.Rejected("not you")

    async with game(node(), node()) as world:
        first, second = (member.get(zl.SpotManager) for member in world.nodes)
        world.hooks["create"] = judge

        async def later(seconds, call):
            await trio.sleep(seconds)
            return await call

        bad, good, late, early_find, second_find = await together(
            first.get_or_create("room", "r", Hello("bad")),
            later(0.1, second.get_or_create("room", "r", Hello("good"))),
            later(1.2, first.get_or_create("room", "r", Hello("late"))),
            later(0.5, second.find("r")),
            later(1.5, first.find("r")),
        )
        assert isinstance(bad, zl.Rejected)
        assert (good.created, good.reply, late.created) == (True, "made for good", False)
        assert (early_find, second_find) == (None, None)
        assert world.seen() == ["r create bad", "r create good", "r initialize"]


async def test_nodes_that_create_one_room_at_once_get_one(autojump_clock):
    async with game(node(), node(), node()) as world:
        managers = [member.get(zl.SpotManager) for member in world.nodes]
        for member in world.nodes:
            member.store.delay(0.01, 0.01)
        made = await together(*(m.get_or_create("room", "r") for m in managers * 5))
        assert len({creation.ref for creation in made}) == 1
        assert sum(creation.created for creation in made) == 1
        assert world.seen() == ["r create", "r initialize"]


async def test_a_create_that_times_out_on_a_node_that_wakes_leaves_one_room(autojump_clock):
    async with game(caller, node()) as world:
        front, sleeper = world.nodes
        world.cluster.cut(front, sleeper)
        with pytest.raises(zl.DeadlineExceeded):
            await world.spot_manager.get_or_create("room", "r", timeout=1)
        other = await world.cluster.add_node(node(weight=10000))
        ref = (await other.get(zl.SpotManager).get_or_create("room", "r")).ref
        world.cluster.heal()
        await trio.sleep(1)
        assert await world.room() == ref
        assert world.seen().count("r create") == 1


async def test_a_cold_activation_handles_its_trigger_first(autojump_clock):
    async with game(caller, node()) as world:
        world.hooks["initialize"] = lambda spot: trio.sleep(1)
        await world.spots.send("c", Note(0), activate="counter")
        for number in range(1, 5):
            await world.spots.send("c", Note(number))
        assert await world.spots.request("c", Notes()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("callback", ["create", "initialize"])
async def test_a_failed_activation_frees_its_id(autojump_clock, callback):
    async with game(caller, node()) as world:
        world.hooks[callback] = lambda *_: 1 / 0
        with world.cluster.expect_error(ZeroDivisionError), pytest.raises(zl.InternalFailure):
            await world.room()
        assert await world.cluster.store.scan("object/spot/r") == []
        assert "r closing closed" not in world.seen()
        world.hooks.clear()
        assert (await world.spot_manager.create("room", spot_id="r")).created


async def test_close_with_a_member_without_again_and_after_a_new_life(autojump_clock, remote):
    async with lobby(remote) as world:
        manager = world.spot_manager
        ref = await world.room()
        await world.player("ada", room="r")
        assert await manager.close(ref) is False
        await world.in_spot("r", lambda spot: spot.context.leave("ada"))
        await trio.sleep(0.1)
        world.seen()
        assert await manager.close(ref) is True
        assert world.seen() == ["r closing closed"]
        assert await manager.close(ref) is False
        with pytest.raises(zl.NotFound):
            await world.spots.request("r", Add())
        assert (await world.room()).generation != ref.generation
        with pytest.raises(zl.InvalidOperation, match="earlier life"):
            await manager.close(ref)


async def test_close_finishes_accepted_work_and_refuses_later_work(autojump_clock, remote):
    async with lobby(remote) as world:
        ref = await world.room()

        async def late():
            await trio.sleep(0.5)
            return await world.spots.request("r", Add())

        _, added, closed, refused = await together(
            world.in_spot("r", lambda spot: trio.sleep(1)),
            world.spots.request("r", Add()),
            world.spot_manager.close(ref),
            late(),
        )
        assert (added, closed, type(refused)) == (1, True, zl.NotFound)


@pytest.mark.parametrize("calls_back", [False, True])
async def test_close_waits_for_a_released_turn(autojump_clock, calls_back):
    async with lobby(False) as world:

        async def slow(spot):
            async with spot.context.release_turn():
                await trio.sleep(1)
                if calls_back:
                    await world.spots.request("r", Add())
            return "done"

        ref = await world.room()
        results = await together(world.in_spot("r", slow), world.spot_manager.close(ref))
        assert results == ["done", True]


async def test_a_room_that_closes_itself_sends_its_members_home(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.player("ada", room="r")
        await world.player("bob", room="r")
        await trio.sleep(0.1)
        world.seen()
        await world.in_actor("ada", lambda spot, actor: spot.context.close())
        await trio.sleep(1)
        in_room = [event for event in world.seen() if event.startswith("r ")]
        assert in_room == ["r left ada", "r left bob", "r closing closed"]
        assert await world.spot_manager.find("r") is None
        assert [await world.spot_of(name) for name in ("ada", "bob")] == [None, None]


async def test_a_room_can_close_itself_when_its_last_member_leaves(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.player("ada", room="r")
        world.hooks["left"] = lambda spot, _: isinstance(spot, zl.Spot) and spot.context.close()
        await world.actor_manager.join("ada", "near")
        await trio.sleep(1)
        assert await world.spot_manager.find("r") is None
        assert await world.spot_of("ada") == "near"


async def test_a_stuck_or_failing_on_closing_still_frees_the_id(autojump_clock):
    async with game() as world:
        world.hooks["closing"] = lambda *_: trio.sleep_forever()
        assert await world.spot_manager.close(await world.room(), timeout=20)
        world.hooks["closing"] = lambda *_: 1 / 0
        with world.cluster.expect_error(ZeroDivisionError):
            assert await world.spot_manager.close(await world.room())
        world.hooks.clear()
        assert await world.spot_manager.find("r") is None


async def test_an_actor_s_life(autojump_clock):
    async with game(caller, node()) as world:
        manager = world.actor_manager
        made = await manager.create("player", "ada", Hello("hi"))
        assert made.reply == "made ada"
        assert world.seen() == ["ada initialize", "lobby create_actor ada hi"]
        assert await manager.find("ada") == made.ref
        with pytest.raises(zl.AlreadyExists):
            await manager.create("player", "ada")
        await world.room()
        await manager.join("ada", "r")
        with pytest.raises(zl.InvalidOperation, match="in a room"):
            await manager.destroy(made.ref)
        await world.in_actor("ada", lambda spot, actor: spot.context.leave(actor))
        assert await world.spot_of("ada") is None
        world.seen()
        assert [await manager.destroy(made.ref) for _ in range(2)] == [True, False]
        assert (world.seen(), await manager.find("ada")) == ([], None)
        await world.player("ada")
        with pytest.raises(zl.InvalidOperation, match="earlier life"):
            await manager.destroy(made.ref)


async def test_the_entry_spot_can_refuse_an_actor(autojump_clock):
    def refuse(*_):
        raise zl.Rejected("banned")

    async with game() as world:
        world.hooks["create_actor"] = refuse
        with pytest.raises(zl.Rejected, match="banned"):
            await world.player()
        assert await world.actor_manager.find("ada") is None


async def test_delete_ends_a_room_with_members_and_an_actor_in_a_room(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.player("ada", room="r")
        await world.player("bob", room="r")
        assert await world.actor_manager.delete("ada")
        assert await world.seats() == ["bob"]
        assert [await world.spot_manager.delete("r") for _ in range(2)] == [True, False]
        assert world.seen()[-1] == "r closing deleted"
        assert await world.spot_of("bob") is None


async def test_wrong_ids_types_and_kinds_are_named(autojump_clock):
    async with lobby(False) as world:
        spots, manager = world.spots, world.spot_manager
        await spots.request("c", Add(), activate="counter")
        entry = await world.in_actor("ada", lambda spot, actor: spot.context.ref)
        for call, kind, text in [
            (lambda: spots.request("none", Add()), zl.NotFound, "no spot 'none'"),
            (lambda: spots.send("none", Note(1)), zl.NotFound, "no spot 'none'"),
            (lambda: world.actors.request("r", Add()), zl.NotFound, "no actor 'r'"),
            (lambda: manager.create("nope"), zl.NotFound, "type 'nope'"),
            (lambda: spots.request("n", Add(), activate="nope"), zl.NotFound, "type 'nope'"),
            (lambda: manager.get_or_create("hall", "r"), zl.TypeMismatch, "type 'room'"),
            (lambda: spots.request("r", Add(), activate="counter"), zl.TypeMismatch, "'room'"),
            (lambda: spots.request("n", Add(), activate="room"), zl.TypeMismatch, "Instance"),
            (lambda: manager.create("counter"), zl.TypeMismatch, "Instance"),
            (lambda: world.actor_manager.join("ada", "c"), zl.TypeMismatch, "no actors"),
            (lambda: manager.get_or_create("room", entry.id), zl.InvalidOperation, "Entry"),
            (lambda: manager.close(entry), zl.InvalidOperation, "Entry"),
            (lambda: spots.request("", Add()), zl.ProtocolError, "1 to 255 bytes"),
            (lambda: manager.find("\ud800"), zl.ProtocolError, "Unicode"),
        ]:
            with pytest.raises(kind, match=text):
                await call()


async def test_an_idle_instance_spot_without_state_closes(autojump_clock):
    async with game(caller, node(counter={"idle_timeout": 10})) as world:
        first = await world.in_spot("c", lambda spot: spot.context.ref, activate="cache")
        for _ in range(3):
            await trio.sleep(9)
            await world.in_spot("c", nothing)
        await trio.sleep(11)
        assert world.seen() == ["c initialize", "c closing idle"]
        with pytest.raises(zl.NotFound):
            await world.in_spot("c", nothing)
        second = await world.in_spot("c", lambda spot: spot.context.ref, activate="cache")
        assert second.generation != first.generation


async def test_idleness_counts_from_the_end_of_a_turn(autojump_clock):
    async with game(node(counter={"idle_timeout": 2})) as world:
        await world.in_spot("c", lambda spot: trio.sleep(3), activate="cache")
        await trio.sleep(1)
        assert world.seen() == ["c initialize"]
        await trio.sleep(4)
        assert world.seen() == ["c closing idle"]


async def test_an_idle_spot_with_state_is_parked_and_resumed(autojump_clock):
    async with game(caller, node(room={"idle_timeout": 10})) as world:
        ref = await world.room()
        await world.spots.request("r", Add(5))
        await trio.sleep(11)
        parked = await world.spot_manager.find("r")
        assert (parked.node, parked.generation) == ("", ref.generation)
        assert await world.spots.request("r", Add()) == 6
        assert world.seen() == ["r create", "r initialize", "r closing idle", "r initialize"]
        assert await world.cluster.store.scan("state/") == []


async def test_a_parked_spot_can_be_found_while_it_resumes(autojump_clock):
    async with game(node(room={"idle_timeout": 10})) as world:
        ref = await world.room()
        await trio.sleep(11)
        world.hooks["initialize"] = lambda spot: trio.sleep(1)
        await world.spots.send("r", Note(1))
        await trio.sleep(0.5)
        assert await world.spot_manager.find("r") == ref


async def test_a_message_that_meets_the_parking_is_not_lost(autojump_clock):
    async with game(caller, node(room={"idle_timeout": 10})) as world:
        await world.room()
        world.hooks["closing"] = lambda *_: trio.sleep(1)
        await trio.sleep(10.5)
        for number in range(5):
            await world.spots.send("r", Note(number))
        assert await world.spots.request("r", Notes()) == [0, 1, 2, 3, 4]


async def test_what_keeps_a_spot_awake(autojump_clock):
    async with game(node(room={"idle_timeout": 5}, counter={"idle_timeout": None})) as world:
        await world.spots.request("forever", Add(), activate="counter")
        for name in ("member", "one-shot", "busy", "periodic"):
            await world.room(name)
        await world.player("ada", room="member")
        await world.in_spot("one-shot", lambda s: s.context.start_timer("t", s.tick, delay=30))
        await world.in_spot("periodic", lambda s: s.context.start_timer("t", s.tick, period=1))
        world.seen()
        async with stuck(world, "busy"):
            await trio.sleep(25)
            assert world.seen() == ["periodic closing idle"]
        await world.in_spot("member", lambda spot: spot.context.leave("ada"))
        await trio.sleep(20)
        closed = {event.split()[0] for event in world.seen() if "closing idle" in event}
        assert closed == {"member", "one-shot", "busy"}


async def test_an_idle_room_without_state_stays(autojump_clock):
    async with game() as world:
        ref = await world.room("h", "hall")
        await trio.sleep(310)
        assert await world.spot_manager.find("h") == ref


async def test_a_dead_owner_s_id_is_freed_after_its_lease_and_a_live_one_s_never(autojump_clock):
    async with game(caller, node()) as world:
        ref = await world.room()
        await world.cluster.add_node(node())
        await trio.sleep(40)
        assert await world.room() == ref
        await world.nodes[1].crash()
        await trio.sleep(0.1)
        with pytest.raises(zl.Unavailable) as caught:
            await world.spots.request("r", Add())
        assert caught.value.is_retriable
        await trio.sleep(15)
        assert await world.spot_manager.find("r") is None
        assert (await world.room()).generation != ref.generation
