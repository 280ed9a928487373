"""``durable=True``: commit points, gated output, shared writes and rollback."""

import math

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import Cache, Counter, Note, Noted, World, open_world, pushed, timed
from tests.support.hosts import make_app
from tests.support.stores import RedisServer
from zlink_trio.testing import Fault


def state_writes(node, **fault):
    """The keys of each commit of state from now on, which meets ``fault``."""
    writes = []

    def rule(call):
        if call.operation == "commit" and any(key.startswith("state/") for key in call.keys):
            writes.append(sorted(call.keys))
            return Fault(**fault)

    node.store.inject(rule)
    return writes


async def test_nothing_leaves_before_the_commit(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        await world.room("other", spot_type="bare")
        client = await world.client("ann", "r")
        state_writes(node, before=2)

        async def noisy(room):
            room.note(Note(1))
            await room.spots.send("other", world.letter(lambda _: world.events.append(("sent",))))

        async def look():
            await trio.sleep(1.9)
            assert (await pushed(client), world.heard("sent")) == ([], [])

        async with trio.open_nursery() as nursery:
            nursery.start_soon(look)
            _, seconds = await timed(world.run("r", noisy))
        assert seconds >= 2
        assert (await pushed(client), world.heard("sent")) == ([1], [("sent",)])


async def test_a_reader_does_not_see_what_is_not_yet_committed(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        writes = state_writes(node, before=2)
        await world.spots.send("r", Note(1))
        items, seconds = await timed(world.items("r"))
        assert (items, round(seconds)) == ([1], 2)
        items, seconds = await timed(world.items("r"))
        assert (seconds, len(writes)) == (0, 1)


async def test_turns_in_a_row_share_a_write(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        writes = state_writes(node, before=0.01)

        async def note(item):
            count = await world.spots.request("r", Note(item))
            assert len((await world.stored("spot/r"))["items"]) >= count

        async with trio.open_nursery() as nursery:
            for item in range(100):
                nursery.start_soon(note, item)
        assert len(writes) <= 2


async def test_a_room_and_its_members_commit_and_roll_back_together(autojump_clock):
    def pay(room, payer):
        room.context.members["bob"].state.items.append(payer.state.items.pop())
        room.state.items.append(1)

    def pay_and_fail(room, payer):
        pay(room, payer)
        room.context.broadcast(Noted(0))
        raise zl.Rejected("no")

    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        await world.player("ann", 5, 6, room="r")
        client = await world.client("bob", "r")
        await world.player("idle", room="r")
        writes = state_writes(node)
        await world.run_as("ann", pay)
        with pytest.raises(zl.Rejected):
            await world.run_as("ann", pay_and_fail)
        assert await world.items("r") == [1]
        assert (await world.items_of("ann"), await world.items_of("bob")) == ([5], [6])
        assert writes == [["state/actor/ann", "state/actor/bob", "state/spot/r"]]
        assert await pushed(client) == []


async def _commit(room):
    await room.context.commit()


async def _request(room):
    await room.spots.request("other", Note(0))


async def _send(room):
    await room.spots.send("other", Note(0))


async def _send_to_channel(room):
    await room.channels.send("news", Noted(0))


async def _release(room):
    async with room.context.release_turn():
        pass


@pytest.mark.parametrize("point", [_commit, _request, _send, _send_to_channel, _release])
async def test_a_failed_turn_goes_back_to_its_last_commit_point(point, autojump_clock):
    async def turn(room):
        room.note(Note(2))
        await point(room)
        assert (await world.stored("spot/r"))["items"] == [1, 2]
        room.note(Note(3))
        raise zl.Rejected("no")

    async with open_world() as world:
        await world.host("a", durable=True)
        await world.room("r", 1)
        await world.room("other")
        client = await world.client("ann", "r")
        with pytest.raises(zl.Rejected):
            await world.run("r", turn)
        assert await world.items("r") == [1, 2]
        assert await pushed(client) == [2]


async def test_a_creation_commits_once_at_its_end(autojump_clock):
    async def create(room):
        room.state.items.append(1)
        await _request(room)
        if room.context.id == "refused":
            raise zl.Rejected("no")

    async with open_world() as world:
        await world.host("a", durable=True)
        await world.room("other")
        world.hooks["create"] = create
        await world.room("r")
        with pytest.raises(zl.Rejected):
            await world.room("refused")
        assert (await world.stored("spot/r"))["items"] == [1]
        assert await world.keys("object/spot/refused", "state/spot/refused") == []


async def test_a_creation_can_commit_early_and_a_refusal_still_erases_it(autojump_clock):
    stored = []

    async def create(room):
        room.state.items.append(1)
        await room.context.commit()
        stored.append((await world.stored("spot/r"))["items"])
        raise zl.Rejected("no")

    async with open_world() as world:
        await world.host("a", durable=True)
        world.hooks["create"] = create
        with pytest.raises(zl.Rejected):
            await world.room("r")
        assert stored == [[1]]
        assert await world.keys("object/spot/r", "state/spot/r") == []


async def test_a_failed_turn_keeps_the_turns_before_it_that_share_its_write(autojump_clock):
    def fail(room):
        room.note(Note(0))
        raise zl.Rejected("no")

    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r")
        state_writes(node, before=1)
        for letter in (Note(1), Note(2), world.letter(fail), Note(3)):
            await world.spots.send("r", letter)
        assert await world.items("r") == [1, 2, 3]
        assert (await world.stored("spot/r"))["items"] == [1, 2, 3]


async def test_timers_roll_back_with_the_state(autojump_clock):
    def fail(room):
        room.context.cancel_timer("kept")
        room.context.start_timer("undone", room.ring, delay=1)
        raise zl.Rejected("no")

    async with open_world() as world:
        await world.host("a", durable=True)
        await world.room("r")
        await world.run("r", lambda room: room.context.start_timer("kept", room.ring, delay=5))
        with pytest.raises(zl.Rejected):
            await world.run("r", fail)
        await trio.sleep(20)
        assert [event[0] for event in world.heard("kept", "undone")] == ["kept"]


async def test_a_room_that_is_not_durable_keeps_what_a_failed_turn_did(autojump_clock):
    def fail(room, player):
        room.state.items.append(1)
        player.state.items.append(1)
        raise zl.Rejected("no")

    async with open_world() as world:
        await world.host("a", player={"durable": True})
        await world.room("r")
        await world.player("ann", room="r")
        with pytest.raises(zl.Rejected):
            await world.run_as("ann", fail)
        assert (await world.items("r"), await world.items_of("ann")) == ([1], [])


@pytest.mark.parametrize(
    ("field", "value", "error"),
    [
        ("ratio", math.nan, zl.InternalFailure),
        ("ratio", math.inf, zl.InternalFailure),
        ("blob", None, zl.InternalFailure),
        ("blob", "\ud800", zl.InternalFailure),
        ("items", [2**70], zl.InternalFailure),
        ("blob", "x" * 1000, zl.CapacityExceeded),
    ],
    ids=["nan", "inf", "none", "surrogate", "huge int", "too large"],
)
async def test_a_turn_whose_state_would_not_read_back_fails(field, value, error, autojump_clock):
    def spoil(room):
        room.note(Note(2))
        setattr(room.state, field, value)

    async with open_world() as world:
        await world.host("a", durable=True, room={"max_state_bytes": 1000})
        await world.room("r", 1)
        client = await world.client("ann", "r")
        before = await world.raw("state/spot/r")
        with pytest.raises(error):
            await world.run("r", spoil)
        assert (await world.items("r"), await pushed(client)) == ([1], [])
        assert await world.raw("state/spot/r") == before


@pytest.mark.parametrize("when", ["before", "after", "late"])
async def test_a_failed_write_fails_its_turns_and_never_comes_back(when, autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r", 1)
        client = await world.client("ann", "r")
        node.store.fail_commits(when, prefix="state/")
        with pytest.raises(zl.Unavailable) as failure:
            await world.spots.request("r", Note(2))
        assert failure.value.may_have_run
        assert await world.items("r") == [1]
        await trio.sleep(2)
        assert (await world.stored("spot/r"))["items"] == [1]
        assert await world.spots.request("r", Note(3)) == 2
        assert await pushed(client) == [3]


async def test_a_turn_that_built_on_a_failed_write_fails_too(autojump_clock):
    async def slow(room):
        room.note(Note(3))
        await trio.sleep(2)

    async def fails(call):
        with pytest.raises(zl.Unavailable):
            await call

    async with open_world() as world:
        node = await world.host("a", durable=True)
        await world.room("r", 1)
        state_writes(node, before=1, fails="before")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails, world.spots.request("r", Note(2)))
            await trio.sleep(0.5)
            node.store.heal()
            await fails(world.run("r", slow))
        assert await world.items("r") == [1]


async def test_a_creation_that_cannot_be_saved_leaves_nothing(autojump_clock):
    async with open_world() as world:
        node = await world.host("a", durable=True)
        node.store.fail_commits(prefix="state/")
        with pytest.raises(zl.Unavailable):
            await world.room("r")
        assert await world.keys("object/spot/r", "state/") == []
        await world.room("r")


async def test_closing_unloads_and_delete_erases(autojump_clock):
    async with open_world() as world:
        await world.host("a", durable=True)
        room, player = await world.room("r", 1), await world.player("ann", 2)
        assert await world.rooms.close(room)
        assert await world.players.destroy(player)
        assert (await world.rooms.find("r")).node == ""
        with pytest.raises(zl.AlreadyExists):
            await world.room("r")
        assert (await world.items("r"), await world.items_of("ann")) == ([1], [2])

        await world.players.destroy(player)
        assert await world.rooms.delete("r")  # In memory.
        assert await world.players.delete("ann")  # Only stored.
        assert not await world.rooms.delete("r")
        assert await world.keys("object/spot/r", "object/actor/", "state/") == []
        assert (await world.room("r")).generation != room.generation
        assert await world.items("r") == []


async def test_deleting_a_room_keeps_its_members(autojump_clock):
    async with open_world() as world:
        await world.host("a", durable=True)
        await world.room("r", 1)
        await world.player("ann", 2, room="r")
        assert await world.rooms.delete("r")
        assert await world.place_of("ann") == ("a", None)
        assert await world.keys("state/") == ["state/actor/ann"]


@pytest.mark.parametrize("durable", [False, True])
async def test_durability_can_be_switched_in_a_rolling_update(durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=not durable)
        await world.room("r", 1)
        await world.player("ann", 2, room="r")
        await world.host("new", durable=durable)
        assert not (await old.stop()).forced
        assert await world.items("r") == [1]
        assert await world.keys("state/") == ["state/actor/ann", "state/spot/r"] * durable


def durable_app(url, cls=Counter, **store_options):
    def configure(options):
        if url:
            options.add_location_store(url, **store_options)
        options.services().add_singleton(World)
        options.add_route_mesh("m").listen().add_instance_spot_factory("c", cls, durable=True)

    return make_app(configure)


async def start(app):
    async with app.running():
        return await app.get(zl.SpotClient).request("c", Note(1), activate="c")


@pytest.mark.parametrize("url", [None, "memory://"])
async def test_the_memory_store_is_refused(url):
    with pytest.raises(zl.ConfigurationError, match=r"Counter cannot be durable: .*memory"):
        await start(durable_app(url))


async def test_a_class_without_state_cannot_be_durable(sqlite_url):
    with pytest.raises(zl.ConfigurationError, match=r"Cache.*state"):
        await start(durable_app(sqlite_url, Cache))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (["--appendonly", "no"], "appendonly"),
        (["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"], "noeviction"),
    ],
)
async def test_a_forgetful_redis_is_refused_unless_trusted(settings, remedy, tmp_path):
    with RedisServer(tmp_path, *settings) as redis:
        with pytest.raises(zl.ConfigurationError, match=remedy):
            await start(durable_app(redis.url))
        assert await start(durable_app(redis.url, trust_persistence=True)) == 1
