from __future__ import annotations

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import json
import pathlib
import sys
import uuid
from collections.abc import Mapping, Sequence
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zlink_trio as zl

T = TypeVar("T")
UserId = NewType("UserId", int)
ID = uuid.UUID(int=7)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Rank(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


@attrs.frozen
class Player:
    name: str
    level: int = attrs.field(default=1, validator=attrs.validators.ge(0))


@attrs.define
class Team:
    players: list[Player] = attrs.field(factory=list, validator=attrs.validators.max_len(3))


@dataclasses.dataclass
class Tree:
    value: int
    children: list[Tree] = dataclasses.field(default_factory=list)


@attrs.frozen
class Page(Generic[T]):
    items: list[T]
    first: T | None = None


@attrs.frozen
class Roster(Page[Player]):
    title: str = ""


@zl.packet(naming="camel")
@attrs.frozen
class Camel:
    game_id: str
    inner_tree: Tree


class Point(NamedTuple):
    x: float
    y: float


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Song(TypedDict):
    artist: str


@attrs.frozen
class Cat:
    kind: Literal["cat"] = "cat"
    lives: int = 9


@attrs.frozen
class Dog:
    kind: Literal["dog"] = "dog"


@attrs.frozen
class Empty:
    pass


def codec(tp):
    return zl.Codecs().json(tp)


WIRE = [
    (None, None, "null"),
    (bool, True, "true"),
    (int, 2**64 - 1, "18446744073709551615"),
    (int, -(2**63), "-9223372036854775808"),
    (zl.Int64, 2**53 + 1, '"9007199254740993"'),
    (zl.Int64 | None, -1, '"-1"'),
    (float, 1.5, "1.5"),
    (str, "é\n", '"é\\n"'),
    (bytes, b"\xfb\xff", '"+/8="'),
    (dt.datetime, dt.datetime(2030, 1, 2, 3, tzinfo=dt.UTC), '"2030-01-02T03:00:00+00:00"'),
    (dt.date, dt.date(2030, 1, 2), '"2030-01-02"'),
    (dt.time, dt.time(3, 4), '"03:04:00"'),
    (dt.timedelta, dt.timedelta(seconds=1.5), "1.5"),
    (uuid.UUID, ID, f'"{ID}"'),
    (decimal.Decimal, decimal.Decimal("1.10"), '"1.10"'),
    (pathlib.Path, pathlib.Path("a"), '"a"'),
    (Colour, Colour.RED, '"red"'),
    (Rank, Rank.HIGH, "2"),
    (Rights, Rights.READ | Rights.WRITE, "3"),
    (Literal["a", 1, Colour.RED], Colour.RED, '"red"'),
    (UserId, 3, "3"),
    (Any, {"a": [1, 2.5, None]}, '{"a":[1,2.5,null]}'),
    (list, [1, "a"], '[1,"a"]'),
    (Sequence[int], [1], "[1]"),
    (tuple[int, ...], (1, 2), "[1,2]"),
    (tuple[int, str], (1, "a"), '[1,"a"]'),
    (tuple[()], (), "[]"),
    (collections.deque[int], collections.deque([1]), "[1]"),
    (set[str], {"c", "a", "b"}, '["a","b","c"]'),
    (frozenset[int | None], frozenset({None, 1}), "[1,null]"),
    (set[Player], {Player("b"), Player("a")}, '[{"name":"a","level":1},{"name":"b","level":1}]'),
    (Mapping[str, int], {"b": 1, "a": 2}, '{"b":1,"a":2}'),
    (dict[int, Colour], {-1: Colour.RED}, '{"-1":"red"}'),
    (dict[Rank, int], {Rank.LOW: 1}, '{"1":1}'),
    (dict[Colour, int], {Colour.RED: 1}, '{"red":1}'),
    (dict[uuid.UUID, int], {ID: 1}, f'{{"{ID}":1}}'),
    (int | float | str, 1, "1"),
    (zl.Int64 | bool, True, "true"),
    (float | Rank, Rank.LOW, "1"),
    (Literal["auto"] | int, "auto", '"auto"'),
    (list[int] | Player, [1], "[1]"),
    (Cat | Dog, Dog(), '{"kind":"dog"}'),
    (Empty | Player | Tree, Empty(), "{}"),
    (Empty | Player | Tree, Tree(1), '{"value":1,"children":[]}'),
    (Movie | Song, {"artist": "a"}, '{"artist":"a"}'),
    (Point, Point(1.0, 2.0), "[1.0,2.0]"),
    (Movie, {"title": "t"}, '{"title":"t"}'),
    (Page[Colour], Page([Colour.RED]), '{"items":["red"],"first":null}'),
    (Roster, Roster([], Player("a")), '{"items":[],"first":{"name":"a","level":1},"title":""}'),
    (Camel, Camel("g", Tree(1)), '{"gameId":"g","innerTree":{"value":1,"children":[]}}'),
]


@pytest.mark.parametrize(("tp", "value", "wire"), WIRE, ids=[row[2] for row in WIRE])
def test_each_type_has_its_wire_form(tp, value, wire):
    own = codec(tp)
    assert own.encode(value).decode() == wire
    assert own.unstructure(value) == json.loads(wire)
    packed = zl.Codecs().add_msgpack().for_content(tp, "application/x-msgpack")
    for back in (
        own.decode(wire.encode()),
        own.structure(json.loads(wire)),
        packed.decode(packed.encode(value)),
    ):
        assert (type(back), back) == (type(value), value)


@pytest.mark.parametrize(
    ("tp", "wire", "error"),
    [
        (bool, '"false"', "expected bool"),
        (bool, "1", "expected bool"),
        (int, "1.5", "expected int"),
        (int, "true", "expected int"),
        (int, str(2**64), "expected int that fits 64 bits"),
        (tuple[Any, int], f"[{2**64},{2**64}]", "[1]: expected int that fits 64 bits"),
        (list[int | float], f"[1e30, {2**64 + 1}]", "[1]: expected int that fits 64 bits"),
        (Any, f"[{2**64},NaN]", "invalid JSON"),
        (int, "9" * 5000, "invalid JSON"),
        (str, "null", "expected str"),
        (str, '"\\ud800"', "invalid JSON"),
        (float, '"nan"', "expected float"),
        (float, "true", "expected float"),
        (float, "NaN", "invalid JSON at line 1, column 1"),
        (float, "1e999", "invalid JSON"),
        (list[str], '"abc"', "expected array"),
        (Empty, "[]", "expected object"),
        (Empty, "", "invalid JSON"),
        (zl.Int64, "1", "expected a 64-bit integer as a decimal string"),
        (zl.Int64, '"1_0"', "expected a 64-bit"),
        (zl.Int64, f'"{2**64}"', "expected a 64-bit"),
        (bytes, '"a b!"', "expected base64"),
        (decimal.Decimal, '"NaN"', "expected a finite decimal"),
        (dt.date, '"2030-02-30"', "expected an ISO 8601 date"),
        (dt.timedelta, "1e300", "expected a number of seconds"),
        (uuid.UUID, "5", "expected a UUID"),
        (Colour, '"RED"', "expected one of 'red', 'blue'"),
        (Colour, "[]", "expected one of"),
        (Rank, "true", "expected one of 1, 2"),
        (Rights, "4", "expected flag bits"),
        (tuple[int, str], "[1]", "expected array of 2"),
        (tuple[int, str], "[1,2]", "[1]: expected str"),
        (set[Any], "[[]]", "expected items that a set can hold"),
        (dict[int, int], '{"x":1}', "['x']: expected a 64-bit"),
        (dict[int, int], '{"1":1,"01":2}', "two keys mean the same"),
        (dict[str, int], '{"a\\nb":null}', "['a\\nb']: expected int"),
        (int | None, '"1"', "expected int or null"),
        (Cat | Dog, '{"kind":[]}', "kind: expected one of 'cat', 'dog'"),
        (Cat | Dog, '{"kind":"cat","lives":""}', "lives: expected int"),
        (Movie, '{"year":1}', "title: is required"),
        (
            Team,
            '{"players":[{"name":""},{"name":"","level":""}]}',
            "players[1].level: expected int",
        ),
        (Team, '{"players":[{"name":"","level":-1}]}', "players[0].level: must be >= 0"),
        (Camel, '{"game_id":"g"}', "gameId: is required"),
        (Tree, '{"value":1,"children":[{"value":1,"children":[{}]}]}', "children[0].children[0]."),
        (Any, "[" * 2000 + "]" * 2000, "invalid JSON"),
    ],
    ids=lambda argument: str(argument)[:30],
)
def test_decoding_is_strict_and_names_the_field(tp, wire, error):
    with pytest.raises(zl.ProtocolError) as caught:
        codec(tp).decode(wire.encode())
    assert caught.value.message.startswith(error)


@attrs.frozen
class Captain(Player):
    ship: str = ""


def overfull():
    team = Team()
    team.players.extend([Player("a")] * 4)
    return team


def cyclic():
    tree = Tree(1)
    tree.children.append(tree)
    return tree


@pytest.mark.parametrize(
    ("tp", "value", "error"),
    [
        (Point, Point(0, float("nan")), "[1]: expected a finite number"),
        (list[float], [float("-inf")], "[0]: expected a finite number"),
        (float, 10**400, "expected a finite number"),
        (Any, {"a": [float("inf")]}, "['a'][0]: expected a finite number"),
        (tuple[Any, int], (2**64, 2**64), "[1]: expected int that fits 64 bits"),
        (Any, {"a": [10**400]}, "a[0]: expected int that fits"),
        (dt.timedelta, dt.timedelta.max, "expected a number of seconds"),
        (dt.timedelta, dt.timedelta(days=10**6, microseconds=1), "expected a number of seconds"),
        (Any, [ID], "[0]: expected plain JSON data"),
        (Any, {1: 1}, "expected keys that are str"),
        (Team, Team([Player(None)]), "players[0].name: expected str"),
        (Team, Team([Player("\ud800")]), "players[0].name: expected text without lone surrogates"),
        (Team, Team([Player("a", 2**64)]), "players[0].level: expected int that fits 64 bits"),
        (Team, Team([Player("a", True)]), "players[0].level: expected int"),
        (Team, Team([Captain("a")]), "players[0]: expected Player"),
        (Team, overfull(), "players: Length of 'players' must be <= 3"),
        (list[str], "abc", "expected list"),
        (Colour, "red", "expected Colour"),
        (dt.date, dt.datetime(2030, 1, 1), "expected an ISO 8601 date"),
        (decimal.Decimal, decimal.Decimal("nan"), "expected a finite decimal"),
        (dict[str, int], {1: 1}, "['1']: expected str"),
        (Movie, {"title": "t", "other": 1}, "has a key that is not declared"),
        (Cat | Dog, None, "expected Cat or Dog"),
        (Tree, cyclic(), "nested too deeply, or contains itself"),
    ],
    ids=lambda argument: ascii(argument)[:30] if isinstance(argument, str) else "",
)
def test_what_would_not_read_back_is_not_written(tp, value, error):
    with pytest.raises(zl.ProtocolError) as caught:
        codec(tp).encode(value)
    assert caught.value.message.startswith(error)


@pytest.mark.parametrize("long", [2**64, -(2**63) - 1, 10**307 + 1], ids=["high", "low", "longest"])
def test_untyped_data_carries_a_long_integer_as_json_and_refuses_it_as_msgpack(long):
    value, tp = {"a": [0.5, {"b": long}]}, dict[str, Any]
    assert repr(json.loads(codec(tp).encode(value))) == repr(value)
    assert repr(codec(tp).decode(json.dumps(value).encode())) == repr(value)
    with pytest.raises(zl.ProtocolError, match=r"a\[1\]\.b: expected int that fits 64 bits"):
        zl.Codecs().add_msgpack(default=True).for_type(tp).encode(value)


@pytest.mark.parametrize("lead", ["", "\ufeff", " ", "\r\n\t"])
def test_a_long_integer_is_exact_where_untyped_and_a_float_where_declared_so(lead):
    long = 10**20 + 1
    assert codec(Any).decode(f"{lead}{long}".encode()) == long
    read = codec(tuple[Any, Any, float | None]).decode(f"{lead}[{long},1e20,{long}]".encode())
    assert repr(read) == repr((long, 1e20, 1e20))


def test_lenient_where_nothing_is_lost():
    assert codec(Player).decode(b'\xef\xbb\xbf{"name":"a","new":[1]}\r\n') == Player("a")
    assert repr(codec(float).decode(b"1")) == "1.0"
    assert codec(float).encode(1) == codec(float).encode(1.0)
    assert codec(list[int]).encode((Rank.LOW,)) == b"[1]"
    word = enum.StrEnum("Word", "hi").hi
    for tp in (dict[str, str], Any):
        assert codec(tp).encode({word: word}) == b'{"hi":"hi"}'
        assert repr(codec(tp).unstructure({word: word})) == "{'hi': 'hi'}"
    assert codec(None).decode(b"") is None
    assert codec(dt.datetime).decode(b'"2030-01-01T00:00:00.000Z"').tzinfo == dt.UTC


def test_plain_data_is_never_shared():
    own = codec(dict[str, list[Any]])
    original = {"a": [[1]]}
    for copy in (own.structure(original), own.unstructure(original)):
        copy["a"][0].append(2)
    assert original == {"a": [[1]]}
    with pytest.raises(zl.ProtocolError, match="finite"):
        own.structure({"a": [float("nan")]})


def test_a_deep_value_gives_a_short_error():
    data = {}
    for _ in range(400):
        data = {"value": 1, "children": [data]}
    with pytest.raises(zl.ProtocolError, match="is required") as caught:
        codec(Tree).structure(data)
    assert len(caught.value.message) < 200


def test_the_depth_that_can_be_written():
    data = 1
    for _ in range(254):
        data = [data]
    assert codec(Any).decode(codec(Any).encode(data)) == data
    with pytest.raises(zl.ProtocolError, match="nested too deeply"):
        codec(Any).encode([data])


def test_a_deeply_nested_type_compiles():
    tp, value = int, 1
    for _ in range(30):
        tp, value = dict[str, list[tp] | None], {"k": [value]}
    assert codec(tp).decode(codec(tp).encode(value)) == value


@attrs.frozen
class Everything:
    number: float
    big: zl.Int64
    blob: bytes
    when: dt.datetime
    amount: decimal.Decimal
    pets: list[Cat | Dog]
    seen: dict[uuid.UUID, frozenset[str]]
    extra: Any


INTEGERS = st.integers(-(2**63), 2**64 - 1)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
DATA = st.recursive(
    st.none() | st.booleans() | INTEGERS | FLOATS | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
EVERYTHING = st.builds(
    Everything,
    FLOATS,
    INTEGERS,
    st.binary(),
    st.datetimes(timezones=st.none() | st.just(dt.UTC)),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.lists(st.builds(Cat, lives=INTEGERS) | st.just(Dog()), max_size=3),
    st.dictionaries(st.uuids(), st.frozensets(st.text(), max_size=3), max_size=2),
    DATA,
)
FORMATS = [codec(Everything), zl.Codecs().add_msgpack(default=True).for_type(Everything)]
ALL_CODECS = [codec(tp) for tp, _, _ in WIRE]


@settings(max_examples=60)
@given(EVERYTHING)
def test_what_is_written_reads_back_and_is_written_the_same_again(value):
    for own in FORMATS:
        payload = own.encode(value)
        assert own.decode(payload) == value
        assert own.encode(own.decode(payload)) == payload


@settings(max_examples=150)
@given(DATA)
def test_any_data_is_refused_or_can_be_written_again(data):
    payload = json.dumps(data).encode()
    for own in ALL_CODECS:
        try:
            value = own.decode(payload)
        except zl.ProtocolError:
            continue
        assert own.decode(own.encode(value)) == value


@settings(max_examples=100)
@given(EVERYTHING, st.integers(0, 10_000), st.binary(max_size=3))
def test_a_damaged_message_is_read_or_refused(value, place, damage):
    for own in FORMATS:
        payload = own.encode(value)
        cut = place % len(payload)
        try:
            read = own.decode(payload[:cut] + damage + payload[cut + 1 :])
        except zl.ProtocolError:
            continue
        assert type(read) is Everything


def test_keys_with_one_hash_are_refused_before_they_cost_quadratic_time():
    alike = [str(uuid.UUID(int=n * sys.hash_info.modulus)) for n in range(200)]
    usual = [str(uuid.UUID(int=n)) for n in range(200)]
    for tp, wrap in ((set[uuid.UUID], list), (dict[uuid.UUID, None], dict.fromkeys)):
        assert len(codec(tp).structure(wrap(usual))) == 200
        with pytest.raises(zl.ProtocolError, match="same hash"):
            codec(tp).structure(wrap(alike))
