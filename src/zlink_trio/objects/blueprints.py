"""A Spot or actor class, compiled at startup: its constructor, handlers, callbacks and state."""

from __future__ import annotations

import logging
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

import attrs

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import JSON
from zlink_trio.codecs.fields import has_fields
from zlink_trio.contracts import ConfigurationError, packet_name
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.container import Transient
from zlink_trio.hosting.handlers import Getter, Handler
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.marks import HandlerMark, marked, warn_of_misspelt_callbacks
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.signatures import name_of, read_signature
from zlink_trio.mesh import DispatchKind, MessageContext
from zlink_trio.objects import base
from zlink_trio.objects.base import Actor, Closing, Join, Relocation
from zlink_trio.objects.letters import CLIENT_REQUEST, EVENT, REQUEST, Letter
from zlink_trio.objects.marks import ActorHandlerMark, SubscriptionMark, Tick, TimerMark
from zlink_trio.objects.packets import is_shareable
from zlink_trio.objects.records import ACTOR, SPOT
from zlink_trio.objects.state import StateFormat, state_type

log = logging.getLogger("zlink.objects")

USER: Final = "user"
INSTANCE: Final = "instance"
ENTRY: Final = "entry"
ACTOR_KIND: Final = "actor"


@attrs.frozen
class Factory:
    """What the application registered."""

    kind: str
    type: str
    cls: Any
    max_actors: int | None = None
    linger: float | None = None  # A Spot's idle timeout, an actor's grace period.
    durable: bool = False
    relocation: Relocation = Relocation.CLOSE
    limit: int | None = None
    max_state_bytes: int = 16 * 2**20
    max_queued: int = 1024
    max_queued_bytes: int = 64 * 2**20


Format: TypeAlias = tuple[Callable[[bytes], Any], Callable[[Any], bytes], bytes, bool]
"""How to decode a message and encode its reply, the reply's type, and whether it is shareable."""


@attrs.frozen
class Endpoint:
    """A message handler. ``invoke`` takes the ``Letter`` as its call."""

    handler: Handler
    reply_type: Any
    client: bool = False
    of_room: bool = False  # A method of the Spot that the addressed actor is in.
    formats: dict[str, Format] = attrs.field(factory=dict, eq=False)

    def format(self, codecs: Codecs, content_type: str) -> Format:
        """Find how to read a message of this content type and write its reply, and keep that."""
        readers = codecs.from_clients if self.client else codecs
        reader = readers.for_content(self.handler.message_type, content_type)
        writer = codecs.for_reply(self.reply_type, content_type)
        found = (reader.decode, writer.encode, writer.content_type.encode(), is_shareable(writer))
        self.formats[reader.content_type] = found
        return found


@attrs.define
class Call:
    """What a callback or timer method may ask for."""

    receiver: Any
    actor: Any = None
    actor_id: str = ""
    request: Any = None
    given: Any = None


@attrs.frozen
class Callback:
    handler: Handler
    request_type: Any = None
    request_optional: bool = False
    actor_class: type = Actor


_KINDS: Final = {
    REQUEST: DispatchKind.REQUEST,
    CLIENT_REQUEST: DispatchKind.REQUEST,
    EVENT: DispatchKind.PUBLISH,
}


def _message_context(letter: Letter) -> MessageContext:
    return MessageContext(
        packet_name=letter.name,
        content_type=letter.content_type,
        metadata=types.MappingProxyType(letter.args.get("metadata", {})),
        mesh=letter.cell.blueprint.mesh,
        channel=letter.args.get("channel"),
        kind=_KINDS.get(letter.verb, DispatchKind.SEND),
        topic=letter.args.get("topic"),
        deadline=letter.deadline,
    )


_OWN: Final = operator.attrgetter("cell.instance")
_ROOM: Final = operator.attrgetter("cell.spot.instance")
_ABOUT_ACTOR: Final = {Actor: operator.attrgetter("actor"), str: operator.attrgetter("actor_id")}

# Each callback: what it is given, and whether it takes a request and gives a reply.
_CALLBACKS: Final[dict[str, tuple[Mapping[Any, Getter], bool]]] = {
    "on_create": ({}, True),
    "on_initialize": ({}, False),
    "on_closing": ({Closing: operator.attrgetter("given")}, False),
    "on_create_actor": (_ABOUT_ACTOR, True),
    "on_actor_join": ({str: _ABOUT_ACTOR[str]}, True),
    "on_actor_joined": (_ABOUT_ACTOR, False),
    "on_actor_left": (_ABOUT_ACTOR, False),
    "on_actor_disconnected": (_ABOUT_ACTOR, False),
    "on_actor_reconnected": (_ABOUT_ACTOR, False),
}
_CALLED_ON: Final = {
    USER: _CALLBACKS.keys() - {"on_create_actor"},
    INSTANCE: {"on_initialize", "on_closing"},
    ENTRY: _CALLBACKS.keys() - {"on_create", "on_actor_join"},
    ACTOR_KIND: {"on_initialize"},
}


class Blueprint:
    """``cells`` holds the objects of this type that are on this host."""

    constructor: Transient

    def __init__(self, factory: Factory, mesh: str, host: Host) -> None:
        self.factory = factory
        self.type = factory.type
        self.kind = factory.kind
        self.mesh = mesh
        self.namespace = ACTOR if factory.kind == ACTOR_KIND else SPOT
        self.state: StateFormat | None = None
        self.handlers: dict[str, Endpoint] = {}
        self.actor_handlers: dict[Blueprint, dict[str, Endpoint]] = {}
        self.subscriptions: dict[tuple[str, str, str], Endpoint] = {}
        self.callbacks: dict[str, Callback] = {}
        self.timers: dict[str, TimerMark] = {}
        self.cells: dict[Any, None] = {}
        self.starting = 0
        self.recent_turns = 0  # Since the last census.
        self._timer_methods: dict[str, Callback] = {}
        self._hints: set[str] = set()
        self._host = host

    @property
    def movable(self) -> bool:
        return self.state is not None or self.factory.relocation is Relocation.RECREATE

    def compile(self, actors: list[Blueprint]) -> None:
        """Read the class. Actor types go first, since Spots take over their own handlers."""
        problems = Problems()
        with problems.collect():
            self.constructor = self._host.container.constructor(self.factory.cls)
        with problems.collect():
            self._compile_state()
        for name in _CALLBACKS:
            with problems.collect():
                self._compile_callback(name)
        warn_of_misspelt_callbacks(self.factory.cls, _CALLED_ON[self.kind])
        self._compile_handlers(problems)
        if self.kind != ACTOR_KIND:
            self._compile_actor_handlers(actors, problems)
        self._compile_background(problems)
        problems.raise_all()

    def hint(self, mistake: str) -> None:
        """Log a likely mistake in the class, once."""
        if mistake not in self._hints:
            self._hints.add(mistake)
            log.warning("%s", mistake)

    def timer_method(self, name: str) -> Callback:
        """The method that a timer calls. Those started at run time are compiled on first use."""
        if name not in self._timer_methods:
            function = getattr(self.factory.cls, name, None)
            if not isinstance(function, types.FunctionType):
                raise ConfigurationError(f"{name_of(self.factory.cls)} has no method {name!r}")
            self._timer_methods[name] = self._callback(
                function, {Tick: operator.attrgetter("given")}, False
            )
        return self._timer_methods[name]

    def _compile_state(self) -> None:
        factory = self.factory
        name = name_of(factory.cls)
        state = state_type(factory.cls)
        if state is None:
            if factory.durable:
                raise ConfigurationError(f"{name} is durable but has no `state:` annotation")
            if has_fields(type(shared := getattr(factory.cls, "state", None))):
                raise ConfigurationError(
                    f"{name}.state is one value that every instance would share and no deploy "
                    f"would keep: write `state: {name_of(type(shared))}`"
                )
        elif self.kind == ENTRY:
            raise ConfigurationError(
                f"{name} is an Entry Spot, which ends with its node: keep its state in a Spot"
            )
        else:
            self.state = StateFormat(factory.cls, state, self._host.codecs, factory.max_state_bytes)

    def _compile_callback(self, name: str) -> None:
        function = getattr(self.factory.cls, name, None)
        if function is None or getattr(function, "__module__", None) == base.__name__:
            return
        if name not in _CALLED_ON[self.kind]:
            raise ConfigurationError(
                f"{name_of(function)} would never run: an object of kind {self.kind!r} has only "
                + ", ".join(sorted(_CALLED_ON[self.kind]))
            )
        self.callbacks[name] = self._callback(function, *_CALLBACKS[name])

    def _callback(
        self, function: Callable[..., Any], given: Mapping[Any, Getter], answers: bool
    ) -> Callback:
        host = self._host
        parameters = read_signature(function, skip_self=True).parameters
        actor_class = _actor_class(function)
        if actor_class is not None and Actor not in given:
            raise ConfigurationError(
                f"{name_of(function)} gets no actor; on_actor_join gets its id, as a str"
            )
        requests = [
            parameter
            for parameter in parameters
            if answers and parameter.type not in host.container and _is_message(parameter.type)
        ]
        if requests:
            host.codecs.for_type(requests[0].type)
            given = {**given, requests[0].type: operator.attrgetter("request")}
        handler = host.invoker.method(function, operator.attrgetter("receiver"), given)
        if handler.message_type is not UNDECLARED:
            raise ConfigurationError(
                f"{handler.name} cannot be given a {name_of(handler.message_type)}; register it "
                "with options.services(), or remove the parameter"
            )
        if answers and handler.returns is not UNDECLARED:
            host.codecs.for_type(handler.returns)
        request_type, optional = (
            (requests[0].type, requests[0].optional) if requests else (None, False)
        )
        return Callback(handler, request_type, optional, actor_class or Actor)

    def _compile_handlers(self, problems: Problems) -> None:
        cls = self.factory.cls
        for function, mark in marked(cls, HandlerMark):
            with problems.collect():
                _add(self.handlers, mark.name, self._endpoint(function, _OWN, {}))
        if self.kind == ACTOR_KIND:
            for function, own in marked(cls, ActorHandlerMark):
                with problems.collect():
                    _add(self.handlers, own.name, self._endpoint(function, _OWN, {}, own.client))

    def _compile_actor_handlers(self, actors: list[Blueprint], problems: Problems) -> None:
        tables: dict[Blueprint, dict[str, Endpoint]] = {actor: {} for actor in actors}
        for function, mark in marked(self.factory.cls, ActorHandlerMark):
            with problems.collect():
                if self.kind == INSTANCE:
                    raise ConfigurationError(
                        f"{name_of(function)}: an Instance Spot has no actors; use add_spot_factory"
                    )
                endpoint = self._endpoint(function, _ROOM, {Actor: _OWN}, mark.client)
                for actor, table in tables.items():
                    if issubclass(actor.factory.cls, _actor_class(function) or Actor):
                        _add(table, mark.name, endpoint)
        self.actor_handlers = {actor: actor.handlers | table for actor, table in tables.items()}

    def _compile_background(self, problems: Problems) -> None:
        cls = self.factory.cls
        for function, timer in marked(cls, TimerMark):
            with problems.collect():
                if self.kind == ACTOR_KIND:
                    raise ConfigurationError(f"{name_of(function)}: only a Spot has timers")
                self.timer_method(function.__name__)
                self.timers[function.__name__] = timer
        for function, mark in marked(cls, SubscriptionMark):
            with problems.collect():
                if self.kind not in (USER, ENTRY):
                    raise ConfigurationError(
                        f"{name_of(function)}: only an Entry Spot or a Spot registered with "
                        "add_spot_factory can subscribe"
                    )
                endpoint = self._endpoint(function, _OWN, {})
                key = (mark.channel, mark.topic, packet_name(endpoint.handler.message_type))
                if self.subscriptions.setdefault(key, endpoint) is not endpoint:
                    raise ConfigurationError(f"{name_of(cls)} subscribes to {key!r} twice")

    def _endpoint(
        self,
        function: Callable[..., Any],
        receiver: Getter,
        given: Mapping[Any, Getter],
        client: bool = False,
    ) -> Endpoint:
        host = self._host
        handler = host.invoker.method(
            function, receiver, {MessageContext: _message_context, **given}
        )
        if not isinstance(handler.message_type, type):
            raise ConfigurationError(
                f"{handler.name} needs a parameter for its message, typed with the message's class"
            )
        returns, joins = _without_join(handler.returns)
        if joins and receiver is _OWN and self.kind != ACTOR_KIND:
            raise ConfigurationError(f"{handler.name}: only an actor handler can return zl.Join")
        if joins and returns is UNDECLARED:
            reply = attrs.evolve(handler, returns=UNDECLARED).reply_type()
        else:
            reply = handler.reply_type(returns)
        try:
            host.codecs.for_type(handler.message_type)
            host.codecs.for_reply(reply, JSON)
        except ConfigurationError as error:
            raise ConfigurationError(f"{handler.name}: {error}") from None
        return Endpoint(handler, reply, client, receiver is _ROOM)


def _add(table: dict[str, Endpoint], name: str | None, endpoint: Endpoint) -> None:
    name = name or packet_name(endpoint.handler.message_type)
    if (first := table.setdefault(name, endpoint)) is not endpoint:
        raise ConfigurationError(
            f"{first.handler.name} and {endpoint.handler.name} both handle {name!r}; keep one"
        )


def _is_message(tp: Any) -> bool:
    return tp is bytes or has_fields(tp) or hasattr(tp, "DESCRIPTOR")


def _actor_class(function: Callable[..., Any]) -> type | None:
    wanted = (parameter.type for parameter in read_signature(function, skip_self=True).parameters)
    return next((tp for tp in wanted if isinstance(tp, type) and issubclass(tp, Actor)), None)


def _without_join(returns: Any) -> tuple[Any, bool]:
    """The reply type in an annotation such as ``Join[T]`` or ``T | Join[T]``."""
    union = typing.get_origin(returns) in (typing.Union, types.UnionType)
    arms = typing.get_args(returns) if union else (returns,)
    joins = [arm for arm in arms if Join in (arm, typing.get_origin(arm))]
    if not joins:
        return returns, False
    inner = [arm for arm in arms if arm not in joins] + [*typing.get_args(joins[0])]
    reply = next((arm for arm in inner if arm is not Any), UNDECLARED)
    return (types.NoneType if reply is None else reply), True
