"""Actors entering and leaving rooms, on one node and across two."""

import collections

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import (
    Add,
    Enter,
    Hello,
    Match,
    Note,
    Notes,
    game,
    lobby,
    node,
    together,
)


def of(events, *owners):
    return [event for event in events if event.split()[0] in owners]


def refuse(*_):
    raise zl.Rejected("not you")


async def test_a_join_runs_its_callbacks_in_order(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.player("ada", room="near")
        before = await world.actor_manager.find("ada")
        await world.actors.request("ada", Add(5))
        world.seen()
        assert await world.actor_manager.join("ada", "r", Hello("hi")) == "r"
        events = world.seen()
        built = ["ada initialize"] * remote  # On trial before it leaves, then for good.
        assert events == ["r join ada hi", *built, "near left ada", *built, "r joined ada"]
        after = await world.actor_manager.find("ada")
        assert (after.generation, after.node) == (before.generation, (await world.room()).node)
        assert (after.node != before.node) == remote
        assert await world.actors.request("ada", Add()) == 6
        assert (await world.seats("r"), await world.seats("near")) == (["ada"], [])
        assert await world.in_actor("ada", lambda s, actor: s.context.members["ada"] is actor)


async def test_a_returned_join_answers_with_the_room_s_reply(autojump_clock, remote):
    async with lobby(remote) as world:
        entered, spot = await together(
            world.actors.request("ada", Enter("r")), world.spot_of("ada")
        )
        assert (entered, spot) == ("r", "r")  # The later message waited behind the join.
        await world.actors.send("ada", Enter("near"))
        assert await world.spot_of("ada") == "near"


async def test_a_refused_join_changes_nothing(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.player("ada", room="near")
        world.seen()
        world.hooks["join"] = refuse
        with pytest.raises(zl.Rejected, match="not you"):
            await world.actors.request("ada", Enter("r"))
        world.hooks["join"] = lambda *_: 1 / 0
        with world.cluster.expect_error(ZeroDivisionError), pytest.raises(zl.InternalFailure):
            await world.actor_manager.join("ada", "r")
        assert world.seen() == ["r join ada"] * 2
        world.hooks["enter"] = refuse
        with pytest.raises(zl.Rejected):
            await world.actors.request("ada", Enter("r"))
        for actor, spot in [("ada", "nowhere"), ("nobody", "r")]:
            with pytest.raises(zl.NotFound):
                await world.actor_manager.join(actor, spot)
        assert (world.seen(), await world.spot_of("ada"), await world.seats()) == ([], "near", [])


async def test_joining_the_present_room_runs_only_on_actor_join(autojump_clock, remote):
    async with lobby(remote, room={"max_actors": 1}) as world:
        await world.player("ada", room="r")
        world.seen()
        assert await world.actors.request("ada", Enter("r", "again")) == "r"
        assert world.seen() == ["r join ada again"]


@pytest.mark.parametrize("releases", [False, True])
async def test_many_joins_at_once_fill_exactly_the_seats(autojump_clock, remote, releases):
    async def slow(spot, *_):
        if releases:
            async with spot.context.release_turn():
                await trio.sleep(0.5)
        else:
            await trio.sleep(0.5)

    names = [f"p{n}" for n in range(10)]
    async with lobby(remote, names, room={"max_actors": 2}) as world:
        world.hooks["join"] = slow
        results = await together(*(world.actors.request(name, Enter("r")) for name in names))
        seated = [name for name, result in zip(names, results, strict=True) if result == "r"]
        assert (len(seated), sorted(await world.seats())) == (2, seated)
        assert sum(isinstance(result, zl.CapacityExceeded) for result in results) == 8


async def test_a_seat_accepted_too_late_is_given_up(autojump_clock, remote):
    async with lobby(remote, room={"max_actors": 1}) as world:
        world.hooks["join"] = lambda *_: trio.sleep(2)
        with pytest.raises(zl.DeadlineExceeded):
            await world.actor_manager.join("ada", "r", timeout=1)
        await trio.sleep(2)
        assert of(world.seen(), "r") == ["r join ada", "r left ada"]
        assert (await world.seats(), await world.spot_of("ada")) == ([], None)
        assert await world.actors.request("bob", Enter("r")) == "r"


async def test_an_actor_that_cannot_be_built_there_stays_as_it_was(autojump_clock):
    async with lobby(True) as world:
        await world.player("ada", room="near")
        await world.actors.request("ada", Add(5))
        world.seen()
        world.hooks["initialize"] = lambda actor: 1 / 0
        with world.cluster.expect_error(ZeroDivisionError):
            failed, total = await together(
                world.actors.request("ada", Enter("r")), world.actors.request("ada", Add())
            )
        assert (type(failed), total) == (zl.InternalFailure, 6)
        await trio.sleep(0.1)
        assert await world.seats() == []
        assert of(world.seen(), "r", "near") == ["r join ada", "r left ada"]
        assert await world.spot_of("ada") == "near"


async def test_a_seat_is_freed_when_the_joiner_s_node_dies(autojump_clock):
    async with lobby(True) as world:
        world.hooks["join"] = lambda *_: trio.sleep(1)
        await world.actors.send("ada", Enter("r"))
        await trio.sleep(0.5)
        await world.nodes[0].crash()
        await trio.sleep(11)
        assert await world.seats() == []
        assert of(world.seen(), "r") == ["r join ada", "r left ada"]


async def test_an_actor_without_state_is_built_anew_across_nodes(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.in_actor("boo", lambda spot, actor: setattr(actor, "marked", True))
        await world.actor_manager.join("boo", "r")
        assert await world.in_actor("boo", lambda spot, actor: actor.marked) is not remote


async def test_messages_arrive_once_and_in_order_while_the_actor_moves(autojump_clock):
    async with lobby(True) as world:
        third = await world.cluster.add_node(node(weight=0))
        world.cluster.delay(world.nodes[0], seconds=0.004)
        senders = [member.get(zl.ActorClient) for member in world.nodes]

        async def send(index):
            for number in range(150):
                await senders[index].send("ada", Note(index * 1000 + number))
                await trio.sleep(0.002)
            return await senders[index].request("ada", Notes())

        async def wander():
            for room in ["r", "near"] * 5:
                await third.get(zl.ActorManager).join("ada", room)

        *views, wandered = await together(send(0), send(1), send(2), wander())
        assert wandered is None
        for index, notes in enumerate(views):
            assert [n % 1000 for n in notes if n // 1000 == index] == list(range(150))


async def test_two_actors_can_swap_rooms_at_once(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.player("ada", room="near")
        await world.player("bob", room="r")
        swaps = world.actors.request("ada", Enter("r")), world.actors.request("bob", Enter("near"))
        assert await together(*swaps) == ["r", "near"]
        assert (await world.seats("r"), await world.seats("near")) == (["ada"], ["bob"])


async def test_leave_returns_an_actor_to_the_entry_spot_after_the_turn(autojump_clock, remote):
    def kick(spot):
        spot.context.leave("ada")
        spot.context.leave("ada")
        return list(spot.context.actors)

    async with lobby(remote) as world:
        await world.player("ada", room="r")
        world.seen()
        assert await world.in_spot("r", kick) == ["ada"]
        assert await world.spot_of("ada") is None
        assert world.seen() == ["r left ada", "lobby joined ada"]
        with pytest.raises(zl.InvalidOperation, match="not in spot 'r'"):
            await world.in_spot("r", kick)


@pytest.mark.parametrize("callback", ["joined", "left"])
async def test_a_failing_notice_does_not_undo_the_join(autojump_clock, remote, callback):
    async with lobby(remote) as world:
        world.hooks[callback] = lambda *_: 1 / 0
        with world.cluster.expect_error(ZeroDivisionError):
            assert await world.actors.request("ada", Enter("r")) == "r"
        assert await world.seats() == ["ada"]


async def test_a_node_without_room_for_the_actor_refuses_the_join(autojump_clock):
    async with lobby(True, ["ada", "bob"], player={"limit": 2}) as world:
        await world.player("cyd")
        await world.player("ada", room="r")
        with pytest.raises(zl.CapacityExceeded):
            await world.actor_manager.join("bob", "r")
        await trio.sleep(0.1)  # The room frees the seat in a turn of its own.
        assert await world.seats() == ["ada"]


@pytest.mark.parametrize("nodes", [1, 3])
async def test_join_any_fills_one_room_before_it_makes_the_next(autojump_clock, nodes):
    names = [f"p{n}" for n in range(22)]
    async with game(*[node(room={"max_actors": 4})] * nodes) as world:
        for name in names:
            await world.player(name)
        for member in world.nodes:
            member.store.delay(0.001, 0.001)
        rooms = await together(*(world.actors.request(name, Match()) for name in names))
        assert sorted(collections.Counter(rooms).values()) == [2, 4, 4, 4, 4, 4]
        assert [await world.spot_of(name) for name in names] == rooms


async def test_join_any_keeps_keys_apart_and_finds_a_room_made_with_one(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.spot_manager.get_or_create("room", "europe", key="eu")
        await trio.sleep(0.1)
        assert await world.actor_manager.join("ada", zl.Join.any("room", Hello(), key="eu")) == (
            "europe"
        )
        america = await world.actors.request("bob", Match("us"))
        plain = await world.actors.request("cyd", Match())
        assert len({"europe", america, plain, "r", "near"}) == 5
        assert await world.in_spot(america, lambda spot: spot.context.key) == "us"


async def test_a_freed_seat_is_offered_again_unless_the_room_is_locked(autojump_clock, remote):
    async with lobby(remote, ["ada", "bob", "cyd", "dan"], room={"max_actors": 2}) as world:
        first = await world.actors.request("ada", Match())
        assert await world.actors.request("bob", Match()) == first
        await world.in_spot(first, lambda spot: spot.context.leave("bob"))
        await trio.sleep(0.1)
        assert await world.actors.request("cyd", Match()) == first
        await world.in_spot(first, lambda spot: (spot.context.leave("cyd"), spot.context.lock()))
        second = await world.actors.request("dan", Match())
        assert second != first
        await world.in_spot(second, lambda spot: spot.context.lock())
        assert await world.actors.request("cyd", Enter(second)) == second  # By id, locked or not.
        await world.in_spot(first, lambda spot: spot.context.unlock())
        await trio.sleep(0.1)
        assert await world.actors.request("bob", Match()) == first


async def test_join_any_does_not_return_to_a_closed_room(autojump_clock, remote):
    async with lobby(remote) as world:
        first = await world.actors.request("ada", Match())
        await world.in_spot(first, lambda spot: spot.context.close())
        await trio.sleep(1)
        assert await world.actors.request("ada", Match()) != first


async def test_a_refusal_ends_join_any_without_making_more_rooms(autojump_clock):
    async with lobby(False) as world:
        world.hooks["join"] = refuse
        for name in ("ada", "bob"):
            with pytest.raises(zl.Rejected):
                await world.actors.request(name, Match())
            await trio.sleep(0.1)
        assert sum(" create" in event for event in world.seen()) == 1


async def test_join_any_does_not_pile_up_rooms_that_lock_themselves(autojump_clock):
    async with lobby(False) as world:
        world.nodes[0].store.delay(0.01)
        world.hooks["create"] = lambda spot, _: spot.context.lock()
        room = await world.actors.request("ada", Match())
        assert await world.seats(room) == ["ada"]
        assert sum(" create" in event for event in world.seen()) == 1


async def test_join_any_names_an_unknown_or_unfitting_type(autojump_clock):
    async with lobby(False) as world:
        with pytest.raises(zl.NotFound, match="nope"):
            await world.actor_manager.join("ada", zl.Join.any("nope"))
        with pytest.raises(zl.TypeMismatch):
            await world.actor_manager.join("ada", zl.Join.any("counter"))
        assert await world.cluster.store.scan("state/") == []


async def test_a_full_matchmade_room_moves_and_stays_full(autojump_clock):
    async with lobby(False, room={"max_actors": 2}) as world:
        first = await world.actors.request("ada", Match())
        await world.actors.request("bob", Match())
        await world.cluster.add_node()
        await world.nodes[0].stop()
        assert await world.seats(first) == ["ada", "bob"]
        assert await world.actors.request("cyd", Match()) != first


async def test_join_any_does_not_wait_for_a_room_whose_node_has_died(autojump_clock):
    async with game(node()) as world:
        await world.player("ada")
        old_room = await world.actors.request("ada", Match())
        await world.cluster.add_node(node())
        await world.nodes[0].crash()
        await world.player("bob")
        began = trio.current_time()
        assert await world.actors.request("bob", Match()) != old_room
        assert trio.current_time() - began < 1
