"""One owner: crashes, lapsed leases, store outages and the janitor."""

import pytest
import trio

import zlink_trio as zl
from tests.deploys.rig import LEASE, Note, Noted, open_world, pushed
from zlink_trio.connector import ConnectorState
from zlink_trio.testing import Fault

both = pytest.mark.parametrize("durable", [False, True], ids=["memory", "durable"])


def isolate(world, node):
    node.store.cut()
    world.cluster.cut(node)


def reconnect(world, node):
    node.store.heal()
    world.cluster.heal()


@pytest.mark.parametrize("silent", [False, True], ids=["killed", "power cut"])
async def test_a_durable_room_resumes_elsewhere_after_the_lease(silent, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=True)
        before = await world.room("r", 1)
        client = await world.client("ann", "r")
        await client.request(Note(2))
        await world.run("r", lambda room: room.context.start_timer("t", room.ring, delay=60))
        await world.host("new", durable=True)
        await old.crash(silent=silent)
        with pytest.raises(zl.Unavailable):
            await world.spots.request("r", Note(9))
        await trio.sleep(LEASE)
        await client.wait_closed()
        assert await world.items("r") == [1]
        assert await world.run("r", lambda room: list(room.context.actors)) == []
        assert (await world.rooms.find("r")).generation == before.generation
        assert await (await world.client("ann")).request(Note(3)) == 2
        assert await world.place_of("ann") == ("new", None)
        await trio.sleep(120)
        assert [event[:3] for event in world.heard("t")] == [("t", "new", 1)]


async def test_the_id_of_a_room_that_is_not_durable_is_freed_after_the_lease(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        before = await world.room("r", 1)
        await world.host("new")
        await old.crash()
        await trio.sleep(1)
        with pytest.raises(zl.Unavailable) as refusal:
            await world.rooms.get_or_create("room", "r")
        assert refusal.value.is_retriable
        await trio.sleep(LEASE)
        assert await world.rooms.find("r") is None
        assert (await world.room("r")).generation != before.generation
        assert await world.items("r") == []


@both
async def test_rooms_freeze_in_an_outage_and_resume_with_their_memory(durable, autojump_clock):
    async with open_world() as world:
        nodes = [world.gateway, await world.host("a", durable=durable)]
        await world.room("r", 1)
        client = await world.client("ann", "r")
        await world.run("r", lambda room: setattr(room, "scratch", 5))
        await world.run("r", lambda room: room.context.start_timer("beat", room.ring, period=1))
        nodes.append(await world.host("b", durable=durable))
        for node in nodes:
            node.store.cut()
        await trio.sleep(4)
        assert await world.items("r") == [1]
        await trio.sleep(LEASE * 2 / 3 - 4)
        ticks = len(world.heard("beat"))
        with pytest.raises(zl.Unavailable, match="frozen") as refusal:
            await world.items("r")
        assert refusal.value.is_retriable
        await world.spots.send("r", Note(2))
        await trio.sleep(4 * LEASE)
        assert (len(world.heard("beat")), await pushed(client)) == (ticks, [])

        for node in nodes:
            node.store.heal()
        await trio.sleep(2)
        assert await world.run("r", lambda room: (room.scratch, room.state.items)) == (5, [1, 2])
        assert ticks < len(world.heard("beat")) <= ticks + 3
        assert await pushed(client) == [2]
        await trio.sleep(LEASE)
        assert client.state is ConnectorState.CONNECTED


@both
async def test_a_turn_that_outlasts_the_lease_sends_nothing_until_it_is_back(
    durable, autojump_clock
):
    async def slow(room):
        await trio.sleep(LEASE)
        room.context.broadcast(Noted(1))
        await room.spots.send("other", Note(1))

    async with open_world() as world:
        node = await world.host("a", durable=durable, placement={"max_spots": 1})
        await world.room("r")
        client = await world.client("ann", "r")
        await world.host("b")
        await world.room("other")
        await world.spots.send("r", world.letter(slow))
        node.store.cut()
        await trio.sleep(LEASE + 1)
        assert (await pushed(client), await world.items("other")) == ([], [])
        node.store.heal()
        await trio.sleep(5)
        assert await world.items("other") == [1]


@both
async def test_an_owner_that_returns_drops_only_what_was_claimed(durable, autojump_clock):
    async def late(room):
        await trio.sleep(2 * LEASE + 2)
        room.note(Note(9))
        await room.spots.send("kept", Note(9))

    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("taken", 1)
        await world.room("kept", 2)
        await world.player("ann", 3, room="taken")
        await world.run("taken", lambda room: room.context.start_timer("beat", room.ring, period=1))
        await world.spots.send("taken", world.letter(late))
        await trio.sleep(0.1)
        await world.host("new", durable=durable)
        isolate(world, old)
        await trio.sleep(2 * LEASE)
        assert (await world.rooms.get_or_create("room", "taken")).ref.node == "new"
        await world.spots.request("taken", Note(4))

        reconnect(world, old)
        await trio.sleep(10)
        assert await world.items("taken") == ([1, 4] if durable else [4])
        assert (await world.node("kept"), await world.items("kept")) == ("old", [2])
        node, room = await world.place_of("ann")
        assert (room, await world.items_of("ann")) == (None, [3])
        assert durable or node == "old"  # A durable member is loaded again, on any node.
        assert [event for event in world.heard("beat", "closing") if event[1] == "old"] == []


async def test_an_owner_that_lost_only_the_store_is_replaced_and_its_clients_are_told(
    autojump_clock,
):
    async with open_world() as world:
        old = await world.host("old", durable=True)
        await world.room("r", 1)
        client = await world.client("ann", "r")
        await world.host("new", durable=True)
        old.store.cut()
        await trio.sleep(2 * LEASE)
        assert await world.spots.request("r", Note(2)) == 2
        assert {(await world.room(f"r{number}")).node for number in range(8)} == {"new"}
        with trio.fail_after(1):
            await client.wait_closed()
        old.store.heal()
        await trio.sleep(5)
        assert await pushed(client) == []
        assert await world.node("r") == "new"


@pytest.mark.parametrize("outage", [11, 13, 15, 17])
async def test_an_owner_that_is_the_last_to_reach_the_store_again_keeps_its_room(
    outage, autojump_clock
):
    async with open_world() as world:
        await trio.sleep(2.5)  # So that the two leases do not end together.
        node = await world.host("a", durable=True)
        await world.room("r", 1)
        client = await world.client("ann", "r")
        other = await world.host("b", durable=True)
        await trio.sleep(3)
        for each in (world.gateway, node, other):
            each.store.cut()
        await trio.sleep(outage)
        for each in (world.gateway, other):
            each.store.heal()
        await trio.sleep(2)
        with pytest.raises(zl.Unavailable):
            await world.items("r")
        node.store.heal()
        await trio.sleep(LEASE)
        assert await world.node("r") == "a"
        assert client.state is ConnectorState.CONNECTED


async def test_an_owner_does_not_bring_back_what_was_deleted_while_it_was_away(autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=True)
        await world.room("r", 1)
        isolate(world, old)
        await trio.sleep(2 * LEASE)
        assert await world.rooms.delete("r")
        reconnect(world, old)
        await trio.sleep(10)
        assert await world.rooms.find("r") is None
        assert await world.keys("object/spot/r", "state/") == []


async def test_a_write_that_was_under_way_cannot_land_after_a_takeover(autojump_clock):
    def stall(call):
        return Fault(before=3 * LEASE) if "state/spot/r" in call.keys else Fault(fails="before")

    async with open_world() as world:
        old = await world.host("old", durable=True)
        await world.room("r", 1)
        await world.host("new", durable=True)
        old.store.inject(stall)
        await world.spots.send("r", Note(9))
        await trio.sleep(0.1)
        world.cluster.cut(old)
        await trio.sleep(2 * LEASE)
        await world.spots.request("r", Note(2))
        await trio.sleep(2 * LEASE)
        assert (await world.stored("spot/r"))["items"] == [1, 2]


@both
async def test_owners_write_their_records_again_after_a_wipe(durable, autojump_clock):
    async with open_world() as world:
        await world.host("a", durable=durable)
        await world.room("r", 1)
        await world.player("ann", 2, room="r")
        await world.cluster.store.commit({}, deletes=await world.keys(""))
        await trio.sleep(LEASE)
        assert await world.keys("state/") == ["state/actor/ann", "state/spot/r"] * durable
        other = await world.host("b", durable=durable)
        assert await other.get(zl.SpotClient).request("r", Note(3)) == 2
        assert await world.place_of("ann") == ("a", "r")


async def test_the_janitor_clears_what_a_crash_left_but_no_stored_state(autojump_clock):
    async with open_world() as world:
        old = await world.host("old", player={"durable": True})
        await world.room("r", 1)
        await world.player("ann", 2)
        await world.host("new", player={"durable": True})
        await old.crash()
        await trio.sleep(41 * LEASE)
        left = [key for key in await world.keys("object/") if "-entry-" not in key]
        assert left == ["object/actor/ann"]
        assert len(await world.keys("owner/")) == len(await world.keys("object/spot/")) == 1
        assert await world.items_of("ann") == [2]


async def test_a_host_that_returns_after_the_janitor_serves_again(autojump_clock):
    async with open_world() as world:
        old = await world.host("old")
        await world.room("r", 1)
        await world.player("ann", 2)
        new = await world.host("new")
        isolate(world, old)
        await trio.sleep(41 * LEASE)
        reconnect(world, old)
        await trio.sleep(LEASE)
        assert await world.rooms.find("r") is None
        await new.stop()
        await world.player("bob", 3)
        await world.room("fresh")
        await world.players.join("bob", "fresh")
        assert await world.place_of("bob") == ("old", "fresh")
        assert not (await old.stop()).forced
