"""Every way to declare a class gives the instance that its constructor would."""

import collections
import copy
import dataclasses
import datetime as dt
import functools
import gc
import weakref
from collections.abc import Callable
from typing import Annotated, ClassVar

import attrs
import pytest

import zlink_trio as zl
from zlink_trio.codecs.construction import can_assemble
from zlink_trio.codecs.describe import describe
from zlink_trio.codecs.fields import fields_of
from zlink_trio.codecs.text import text_parser

DECORATORS = [
    attrs.define,
    attrs.frozen,
    attrs.define(slots=False),
    attrs.frozen(slots=False),
    attrs.frozen(kw_only=True),
    attrs.frozen(cache_hash=True),
    attrs.frozen(cache_hash=True, slots=False),
    dataclasses.dataclass,
    dataclasses.dataclass(frozen=True),
    dataclasses.dataclass(slots=True),
    dataclasses.dataclass(frozen=True, slots=True, kw_only=True),
]


def decode(tp, text):
    return zl.Codecs().json(tp).decode(text.encode())


@pytest.mark.parametrize("base", [object, zl.Request[int]])
@pytest.mark.parametrize("decorate", DECORATORS)
def test_a_decoded_instance_is_like_a_constructed_one(decorate, base):
    @decorate
    class Parent(base):
        a: int

    @decorate
    class Child(Parent):
        b: str = "default"

    for cls in (Parent, Child):
        built, read = cls(a=1), decode(cls, '{"a":1}')
        assert type(read) is cls
        assert read == built == copy.deepcopy(read)
        assert getattr(read, "__dict__", None) == getattr(built, "__dict__", None)
        if cls.__hash__:
            assert hash(read) == hash(built)
            with pytest.raises(AttributeError):
                read.a = 2
    assert all(sub.__name__ == "Child" for sub in Parent.__subclasses__())


@pytest.mark.parametrize("decorate", DECORATORS)
def test_ordinary_classes_take_the_shortcut_with_this_attrs_and_python(decorate):
    @decorate
    class Simple:
        a: int
        b: str = "default"

    assert can_assemble(describe(Simple)) != ("_attrs_cached_hash" in dir(Simple(a=1)))


def test_factories_and_validators_take_the_shortcut_too():
    for decorate in (attrs.define, attrs.frozen):

        @decorate
        class Checked:
            _a: int = attrs.field(validator=attrs.validators.ge(0))
            b: list[int] = attrs.Factory(list)

        assert can_assemble(describe(Checked))


def test_a_constructor_written_by_hand_runs_even_under_python_dash_c():
    space = {"dataclass": dataclasses.dataclass, "__name__": __name__}
    source = "@dataclass(init=False)\nclass C:\n n: int\n def __init__(self, n): self.n = n * 2"
    exec(source, space)
    assert decode(space["C"], '{"n":2}').n == 4


def test_a_step_that_a_later_attrs_may_generate_is_not_skipped():
    @attrs.define
    class Event:
        n: int

    def __init__(self, n):
        self.n = abs(n)

    __init__.__code__ = __init__.__code__.replace(co_filename=Event.__init__.__code__.co_filename)
    Event.__init__ = __init__
    assert decode(Event, '{"n":-2}').n == 2


def test_a_base_that_registers_its_subclasses_sees_no_others():
    seen = []

    class Registered:
        __slots__ = ()

        def __init_subclass__(cls):
            seen.append(cls.__name__)

    @attrs.frozen
    class Event(Registered):
        n: int

    assert decode(Event, '{"n":1}') == Event(1)
    assert set(seen) == {"Event"}


@pytest.mark.parametrize("enabled", [True, False])
def test_a_large_message_leaves_the_collector_as_it_was(enabled):
    thresholds = gc.get_threshold()
    (gc.enable if enabled else gc.disable)()
    try:
        assert decode(list[int], str([1] * 50_000)) == [1] * 50_000
        with pytest.raises(zl.ProtocolError, match=r"\[50000\]: expected int"):
            decode(list[int], str([1] * 50_000 + [1.5]))
        assert (gc.isenabled(), gc.get_threshold()) == (enabled, thresholds)
    finally:
        gc.enable()


def test_the_collector_is_held_back_for_a_type_while_its_messages_are_large():
    usual, held = gc.get_threshold(), []

    def as_text(size):
        held.append(gc.get_threshold() != usual)
        return "x" * len(size)

    codec = zl.Codecs().add_type(range, str, encode=as_text, decode=range).json(range)
    for size in (50_000, 50_000, 1, 1):
        codec.encode(range(size))
    assert (held, gc.get_threshold()) == ([False, True, True, False], usual)


def test_what_the_application_does_to_the_collector_during_a_decode_stands():
    def decode_while(action):
        @attrs.frozen
        class Large:
            text: str = attrs.field(validator=lambda *_: action())

        decode(Large, f'{{"text":"{"x" * 50_000}"}}')

    thresholds, saved = gc.get_threshold(), []
    try:
        decode_while(lambda: saved.extend((gc.isenabled(), gc.get_threshold()[0])))
        assert saved[0]
        gc.set_threshold(saved[1])
        decode_while(gc.disable)
        assert (gc.isenabled(), gc.get_threshold()) == (False, thresholds)
        decode_while(lambda: gc.set_threshold(12_345))
        assert gc.get_threshold()[0] == 12_345
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()


@pytest.mark.parametrize("content_type", ["application/json", "application/x-msgpack"])
def test_a_client_cannot_set_a_field_that_the_constructor_does_not_take(content_type):
    @attrs.define
    class User:
        name: str
        admin: bool = attrs.field(init=False, default=False)

    codecs, user = zl.Codecs().add_msgpack(), User("eve")
    user.admin = True
    payload = codecs.for_content(list[User], content_type).encode([user])
    assert codecs.for_content(list[User], content_type).decode(payload) == [user]
    assert codecs.from_clients.for_content(list[User], content_type).decode(payload) == [
        User("eve")
    ]


def test_text_in_another_encoding_is_named_as_such():
    with pytest.raises(zl.ProtocolError, match="the text is not UTF-8"):
        zl.Codecs().json(str).decode('"café"'.encode("latin-1"))


def test_a_frozen_instance_keeps_weak_references_and_cached_properties():
    @attrs.frozen
    class Square:
        side: int

        @functools.cached_property
        def area(self):
            return self.side**2

    square = decode(Square, '{"side":3}')
    assert (square.area, weakref.ref(square)()) == (9, square)


def test_factories_give_each_instance_its_own_default():
    @attrs.frozen
    class Own:
        items: list[int] = attrs.Factory(list)

    @attrs.frozen
    class Derived:
        a: int = 2
        b: int = attrs.Factory(lambda self: self.a * 2, takes_self=True)

    own = zl.Codecs().json(Own)
    assert own.decode(b"{}").items is not own.decode(b"{}").items
    assert decode(Derived, "{}") == Derived(2, 4)


def test_a_class_s_own_code_runs():
    @dataclasses.dataclass
    class Span:
        start: int
        end: int

        def __post_init__(self):
            if self.end < self.start:
                raise ValueError("it ends before it starts")

    @attrs.define(init=False)
    class Doubled:
        n: int

        def __init__(self, n):
            self.__attrs_init__(n * 2)

    @dataclasses.dataclass
    class Watched:
        n: int

        def __setattr__(self, name, value):
            super().__setattr__(name, abs(value))

    with pytest.raises(zl.ProtocolError, match=r"^\[0\]: it ends before it starts$"):
        decode(list[Span], '[{"start":2,"end":1}]')
    assert decode(Doubled, '{"n":1}').n == 2
    assert decode(Watched, '{"n":-1}').n == 1


def test_converters_and_validators_name_their_field():
    def code(text):
        return f"{int(text):03}"

    @zl.packet(naming="camel")
    @attrs.define
    class Form:
        area_code: str = attrs.field(default="1", converter=code)
        user_name: str = attrs.field(default="a")

        @user_name.validator
        def _check(self, attribute, value):
            if value == "root":
                raise zl.Rejected("taken")
            if not value:
                raise KeyError("/etc/secret")

    assert decode(Form, '{"areaCode":"7"}').area_code == "007"
    with pytest.raises(zl.ProtocolError, match=r"^areaCode: invalid literal"):
        decode(Form, '{"areaCode":"x"}')
    with pytest.raises(zl.ProtocolError, match=r"^userName: is not valid$"):
        decode(Form, '{"userName":""}')
    with pytest.raises(zl.Rejected, match="taken"):
        decode(Form, '{"userName":"root"}')


def test_private_and_init_false_fields_travel():
    @attrs.define
    class State:
        _secret: int
        log: list[str] = attrs.field(init=False, factory=list)

    state = State(1)
    state.log.append("a")
    own = zl.Codecs().json(State)
    assert own.encode(state) == b'{"secret":1,"log":["a"]}'
    assert own.decode(own.encode(state)) == state
    assert own.decode(b'{"secret":1}') == State(1)
    described = [(f.name, f.wire_name, f.type, f.required) for f in fields_of(State)]
    assert described == [("_secret", "secret", int, True), ("log", "log", list[str], False)]


def test_a_bounded_deque_is_not_written_without_its_bound():
    own = zl.Codecs().json(collections.deque[int])
    with pytest.raises(zl.ProtocolError, match="maxlen"):
        own.encode(collections.deque([1], maxlen=3))


def test_a_field_s_default_factory_gives_a_deque_its_bound():
    @attrs.define
    class Chat:
        lines: collections.deque[int] = attrs.Factory(lambda: collections.deque(maxlen=2))

    own = zl.Codecs().json(Chat)
    chat = own.decode(own.encode(Chat(collections.deque([1, 2], maxlen=2))))
    chat.lines.append(3)
    assert list(chat.lines) == [2, 3]
    with pytest.raises(zl.ProtocolError, match="lines: expected at most 2 items"):
        own.decode(b'{"lines":[1,2,3]}')


def test_a_local_class_may_name_itself():
    @attrs.frozen
    class Link:
        next: "Link | None" = None
        registry: "ClassVar[OnlyForTypeCheckers]"  # noqa: F821
        note: Annotated[str, ["unhashable"]] = ""

    assert decode(Link, '{"next":{}}') == Link(Link())


@attrs.define
class Left:
    n: int = 0


@attrs.define
class Right:
    n: int = 0


@pytest.mark.parametrize(
    ("tp", "advice"),
    [
        (complex, "add_type"),
        (Callable[[], None], "add_type"),
        (Left | Right, "cannot tell Left and Right apart"),
        (str | dt.date, "several members travel as str"),
        (list[int] | list[str], "several members travel as array"),
        (dict[float, int], "a key must be"),
        (set[Left], "must be hashable"),
    ],
)
def test_a_type_that_cannot_travel_is_named_with_its_class_and_field(tp, advice):
    holder = attrs.make_class("Holder", {"held": attrs.field(type=list[tp])})
    with pytest.raises(zl.ConfigurationError, match=rf"^Holder\.held: .*{advice}"):
        zl.Codecs().for_type(holder)


def test_other_mistakes_in_a_class():
    @attrs.define
    class Unresolved:
        a: "Missing"  # noqa: F821

    @dataclasses.dataclass
    class NeedsMore:
        seed: dataclasses.InitVar[int]

    @zl.packet(naming="camel")
    @dataclasses.dataclass
    class Clash:
        a_b: int
        aB: int

    for cls, words in [
        (Unresolved, "Unresolved.*Missing"),
        (NeedsMore, "'seed'"),
        (Clash, "both spelled 'aB'"),
        (attrs.make_class("Bare", ["a"]), "Bare.a has no type"),
    ]:
        with pytest.raises(zl.ConfigurationError, match=words):
            zl.Codecs().for_type(cls)


@pytest.mark.parametrize(
    ("tp", "texts", "data"),
    [
        (int, ["1", "-02"], -2),
        (float, ["1e3"], 1000.0),
        (bool, ["TRUE"], True),
        (bool, ["0"], False),
        (int | None, [""], None),
        (str | None, ["null"], "null"),
        (dt.date | None, [""], None),
        (int | str, ["x"], "x"),
        (zl.Int64, ["5"], "5"),
        (set[int] | None, ["1", "2"], [1, 2]),
        (tuple[int, str], ["1", "2"], [1, "2"]),
    ],
)
def test_text_becomes_the_data_of_its_type(tp, texts, data):
    assert repr(text_parser(describe(tp))(texts)) == repr(data)


@pytest.mark.parametrize(
    ("tp", "text"),
    [(int, "1.0"), (int, "1_0"), (int, "9" * 30), (float, "nan"), (float, "1e999"), (bool, "2")],
)
def test_bad_text_is_refused(tp, text):
    with pytest.raises(zl.ProtocolError, match=f"expected {tp.__name__}"):
        text_parser(describe(tp))([text])


def test_text_that_is_too_long_for_an_int_is_not_rounded_to_a_float():
    parse = text_parser(describe(int | float))
    assert parse(["1e30"]) == 1e30
    with pytest.raises(zl.ProtocolError, match="expected int or float"):
        parse([str(2**64 + 1)])


def test_a_class_has_no_text_form():
    assert text_parser(describe(Left)) is None


def test_a_mapping_keeps_the_behaviour_of_its_field_s_default():
    @attrs.define
    class Tally:
        seen: dict[str, list[int]] = attrs.Factory(lambda: collections.defaultdict(list))
        votes: collections.Counter[str] = attrs.Factory(collections.Counter)

    tally = decode(Tally, '{"seen":{"a":[1]},"votes":{"a":2}}')
    assert (tally.seen["a"], tally.seen["b"]) == ([1], [])
    assert (tally.votes["a"], tally.votes["b"]) == (2, 0)
    with pytest.raises(zl.ConfigurationError, match="with a factory"):
        zl.Codecs().json(collections.defaultdict[str, int])
