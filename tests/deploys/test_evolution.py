"""State across releases of the application's code."""

import dataclasses
import json
import uuid

import attrs
import pytest

import zlink_trio as zl
from tests.deploys.rig import Hosting, Room, open_world

both = pytest.mark.parametrize("durable", [False, True], ids=["memory", "durable"])


@attrs.frozen
class Sword:
    name: str


@zl.packet("Bag", naming="camel")
@dataclasses.dataclass
class Bag:
    best_sword: Sword | None = None


@attrs.define
class Armoury:
    rack: list[Sword] = attrs.Factory(list)
    bags: dict[str, Bag] = attrs.Factory(dict)
    by_slot: dict[int, tuple[Sword, int]] = attrs.Factory(dict)
    lost: frozenset[Sword] = frozenset()
    visits: int = 0


class OldRoom(Hosting, zl.Spot):
    state: Armoury


def sword(name):
    return {"name": name, "rune": f"of {name}"}


# What a later release stored: each record has a field that the classes above lack.
LATER = {
    "rack": [sword("a"), sword("b")],
    "bags": {"ann": {"bestSword": sword("c"), "coins": [1, {"deep": None}]}},
    "by_slot": {"7": [sword("d"), 1]},
    "lost": [sword("e"), sword("f")],
    "visits": 0,
    "motto": {"text": "keep me", "number": 2**64 + 1},
}


async def plant(world, image, *, durable=False, cls=OldRoom):
    """Park the room "r", replace what is stored of it, and start the node that will resume it."""
    first = await world.host("first", durable=durable)
    await world.room("r")
    await first.stop()
    if not isinstance(image, bytes):
        image = b'{"format":1,"version":1}\n' + json.dumps(image).encode()
    await world.cluster.store.commit({}, [zl.Put("state/spot/r", image)])
    return await world.host("a", durable=durable, room={"cls": cls})


def visit(room):
    room.state.visits += 1


@both
async def test_unknown_fields_survive_turns_a_move_and_a_park(durable, autojump_clock):
    def fail(room):
        room.state.rack.clear()
        raise zl.Rejected("no")

    async with open_world() as world:
        node = await plant(world, LATER, durable=durable)
        await world.run("r", visit)
        if durable:
            with pytest.raises(zl.Rejected):
                await world.run("r", fail)
        successor = await world.host("b", durable=durable, room={"cls": OldRoom})
        await node.stop()
        await world.run("r", visit)
        await successor.stop()
        assert await world.stored("spot/r") == LATER | {"visits": 2}


def rename_first(room):
    room.state.rack[0] = attrs.evolve(room.state.rack[0], name="z")


@both
@pytest.mark.parametrize(
    ("turns", "rack"),
    [
        ([lambda room: room.state.rack.reverse()], [sword("b"), sword("a")]),
        ([lambda room: room.state.rack.pop(0)], [sword("b")]),
        ([lambda room: room.state.rack.insert(0, Sword("z"))], [{"name": "z"}, *LATER["rack"]]),
        ([rename_first], [{"name": "z", "rune": "of a"}, sword("b")]),
        ([lambda room: setattr(room, "state", attrs.evolve(room.state))], LATER["rack"]),
    ],
    ids=["reversed", "removed", "inserted", "evolved", "state evolved"],
)
async def test_unknown_fields_stay_with_their_record(turns, rack, durable, autojump_clock):
    async with open_world() as world:
        node = await plant(world, LATER, durable=durable)
        for turn in turns:
            await world.run("r", turn)
        await node.stop()
        assert await world.stored("spot/r") == LATER | {"rack": rack}


async def test_an_older_neighbour_does_not_inherit_unknown_fields(autojump_clock):
    async with open_world() as world:
        node = await plant(world, LATER | {"rack": [sword("a"), {"name": "plain"}]})
        await world.run("r", lambda room: room.state.rack.pop(0))
        await node.stop()
        assert (await world.stored("spot/r"))["rack"] == [{"name": "plain"}]


async def test_a_field_added_with_a_default_just_works(autojump_clock):
    async with open_world() as world:
        await plant(world, {"visits": 3})
        assert await world.run("r", lambda room: room.state) == Armoury(visits=3)


@attrs.define
class Sum:
    total: int = 0


class NewRoom(Hosting, zl.Spot):
    state: Sum
    state_version = 2

    def migrate_state(self, version, data):
        assert version == 1
        return {"total": sum(data["items"])}


@both
@pytest.mark.parametrize("relocate", [True, False], ids=["moved", "parked"])
async def test_a_new_version_migrates_once(relocate, durable, autojump_clock):
    async with open_world() as world:
        old = await world.host("old", durable=durable)
        await world.room("r", 1, 2)
        new = await world.host("new", durable=durable, room={"cls": NewRoom})
        assert not (await old.stop(relocate=relocate)).forced
        assert await world.run("r", lambda room: room.state) == Sum(3)
        await new.stop()
        assert (await world.raw("state/spot/r")).value == b'{"format":1,"version":2}\n{"total":3}'
        await world.host("again", durable=durable, room={"cls": NewRoom})
        assert await world.run("r", lambda room: room.state) == Sum(3)


@both
async def test_older_code_refuses_a_newer_version(durable, autojump_clock):
    async with open_world() as world:
        new = await world.host("new", durable=durable, room={"cls": NewRoom})
        await world.room("r")
        await world.run("r", lambda room: setattr(room.state, "total", 5))
        old = await world.host("old", durable=durable)
        result = await new.get(zl.FrameworkRuntime).relocate()
        assert result.reason is zl.BlockedReason.STATE_INCOMPATIBLE
        assert not (await new.stop()).forced
        before = await world.raw("state/spot/r")
        with pytest.raises(zl.DataLost, match="has version 2, and this code knows only 1"):
            await world.items("r")
        assert await world.raw("state/spot/r") == before
        await old.stop()
        await world.host("fixed", durable=durable, room={"cls": NewRoom})
        assert await world.run("r", lambda room: room.state) == Sum(5)


async def test_in_a_mixed_cluster_newer_state_resumes_on_a_node_that_can_read_it(autojump_clock):
    async with open_world() as world:
        first = await world.host("first", version=2, room={"cls": NewRoom})
        for number in range(8):
            await world.room(f"r{number}")
        await first.stop()
        await world.host("old", version=1)
        await world.host("new", version=2, room={"cls": NewRoom})
        assert {await world.node(f"r{number}") for number in range(8)} == {"new"}


class Stateless(Hosting, zl.Spot):
    pass


HEAD = b'{"format":1,"version":1}\n'


@both
@pytest.mark.parametrize(
    ("image", "cls"),
    [
        pytest.param(HEAD + b'{"items":"three"}', Room, id="another type"),
        pytest.param(HEAD + b'{"items":[1,', Room, id="cut short"),
        pytest.param(HEAD + b"[]", Room, id="no object"),
        pytest.param(HEAD, Room, id="no state"),
        pytest.param(b"", Room, id="empty"),
        pytest.param(b"\xff\x00", Room, id="binary"),
        pytest.param(b'{"format":2,"version":1}\n{}', Room, id="newer format"),
        pytest.param(b'{"format":1}\n{}', Room, id="no version"),
        pytest.param(b'{"format":1,"version":"1"}\n{}', Room, id="version as text"),
        pytest.param(b'{"format":1,"version":1,"timers":{"t":{}}}\n{}', Room, id="damaged timer"),
        pytest.param(HEAD + b"{}", NewRoom, id="migration raises"),
    ],
)
async def test_state_that_will_not_load_is_an_error_and_stays_as_it_is(
    image, cls, durable, autojump_clock
):
    async with open_world() as world:
        node = await plant(world, image, durable=durable, cls=cls)
        before = [await world.raw(f"{prefix}/spot/r") for prefix in ("object", "state")]
        with pytest.raises(zl.DataLost):
            await world.node("r")
        with pytest.raises(zl.DataLost):
            await world.rooms.get_or_create("room", "r")
        assert [await world.raw(f"{prefix}/spot/r") for prefix in ("object", "state")] == before
        assert node.alive
        assert await world.rooms.delete("r")
        await world.room("r")


async def test_a_class_that_no_longer_has_state_does_not_drop_it(autojump_clock):
    async with open_world() as world:
        await plant(world, {"items": [1]}, cls=Stateless)
        with pytest.raises(zl.DataLost, match="no longer declares"):
            await world.node("r")
        assert await world.stored("spot/r") == {"items": [1]}


@both
async def test_unknown_fields_follow_a_record_that_shifts_and_is_replaced(durable, autojump_clock):
    def change(room):
        _, bob, cyd = room.state.party
        room.state.party = [Hero(hero.name, 0, Sword("new")) for hero in (cyd, bob)]

    def hero(name, health, weapon):
        return {"name": name, "health": health, "weapon": weapon, "gold": f"{name}'s"}

    class PartyRoom(Hosting, zl.Spot):
        state: Party

    async with open_world() as world:
        party = [hero(name, 1, sword(name)) for name in ("ada", "bob", "cyd")]
        node = await plant(world, {"party": party}, durable=durable, cls=PartyRoom)
        await world.run("r", change)
        await node.stop()
        expected = [hero(n, 0, {"name": "new", "rune": f"of {n}"}) for n in ("cyd", "bob")]
        assert (await world.stored("spot/r"))["party"] == expected


@attrs.frozen
class Hero:
    name: str
    health: int
    weapon: Sword


@attrs.define
class Party:
    party: list[Hero] = attrs.Factory(list)


@attrs.frozen
class Tagged:
    name: str
    tag: uuid.UUID = attrs.Factory(uuid.uuid4)


@attrs.define
class Hoard:
    lost: set[Tagged] = attrs.Factory(set)


async def test_a_set_s_records_may_gain_a_field_that_differs_each_time(autojump_clock):
    class HoardRoom(Hosting, zl.Spot):
        state: Hoard

    async with open_world() as world:
        await plant(world, {"lost": [{"name": "a"}]}, cls=HoardRoom)
        assert await world.run("r", lambda room: [item.name for item in room.state.lost]) == ["a"]
