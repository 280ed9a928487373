"""The receiving side of channels: from a frame to a handler, and back.

A message holds its sender's credit until its handler has ended, which bounds queued and running
work alike.
"""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

from zlink_trio.contracts import (
    DeadlineExceeded,
    FrameworkError,
    NotFound,
    ProtocolError,
    Rejected,
    ShuttingDown,
)
from zlink_trio.contracts.metadata import NO_METADATA, checked_metadata
from zlink_trio.contracts.origin import Origin, current_origin
from zlink_trio.hosting.flows import Span
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.hosting.scopes import Scope
from zlink_trio.mesh import wire
from zlink_trio.mesh.context import DispatchKind, MessageContext
from zlink_trio.mesh.filters import Chain
from zlink_trio.mesh.handlers import UnknownPacket
from zlink_trio.mesh.intake import Intake
from zlink_trio.mesh.node import MeshNode, Role
from zlink_trio.mesh.peer import Inbound, too_large
from zlink_trio.mesh.table import Entry, HandlerTable

log = logging.getLogger("zlink.mesh")

current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)

_MAX_ROUTES = 4096


class Owed(Protocol):
    def finish(self, size: int) -> None: ...


class Dispatcher:
    """Receives one node's channel messages."""

    def __init__(self, node: MeshNode, intake: Intake) -> None:
        self.node = node
        self.intake = intake
        self.telemetry = intake.host.telemetry
        self.now = node.alarms.now
        self.tables: dict[str, HandlerTable] = {}
        self._routes: tuple[dict[bytes, Route], dict[bytes, Route]] = ({}, {})
        node.serve(wire.CHANNEL, self._receive)

    def _receive(self, inbound: Inbound) -> None:
        key, _, extras = inbound.head.partition(b"\n")
        route = self._routes[inbound.is_request].get(key) or self._route(key, inbound.is_request)
        debt = inbound.peer.debt(route.lane)
        debt.incur(inbound.size)
        intake = self.intake
        if route.direct and intake.open and not intake.runner.closed:
            intake.runner.submit(Call(route.direct, inbound, debt, extras, True))
        else:
            self._receive_slowly(route, inbound, debt, extras)

    def _receive_slowly(self, route: Route, inbound: Inbound, debt: Owed, extras: bytes) -> None:
        intake = self.intake
        local = inbound.peer is self.node.local
        if intake.runner.closed or not (intake.open or local):
            route.refuse(inbound, "shutdown", ShuttingDown("the server is stopping"))
        elif route.error is not None:
            route.refuse(inbound, "decode_error", route.error)
        elif not route.targets:
            route.refuse_unknown(inbound)
        else:
            # The drain also waits for what accepted work sends on, but not for other latecomers.
            awaited = intake.open or (route.depth > 0 and not inbound.is_request)
            shared = _SharedDebt(debt, len(route.targets))
            for target in route.targets:
                intake.runner.submit(Call(target, inbound, shared, extras, awaited))
            return
        debt.finish(inbound.size)

    def _route(self, key: bytes, is_request: bool) -> Route:
        channel, packet, content_type, depth = wire.load(key, str, str, str, int)
        if channel not in self.tables or not 0 <= depth < wire.DEPTHS:
            raise wire.WireError("a message names a channel that was never announced")
        route = Route(self, channel, packet[:255], content_type, depth, is_request)
        if route.targets and len(key) < 2048 and len(self._routes[is_request]) < _MAX_ROUTES:
            self._routes[is_request][key] = route
        return route


class Route:
    """All that the fixed part of a head settles, worked out once."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        channel: str,
        packet: str,
        content_type: str,
        depth: int,
        is_request: bool,
    ) -> None:
        table, node = dispatcher.tables[channel], dispatcher.node
        self.dispatcher = dispatcher
        self.channel = channel or None
        self.mesh = node.name if node.plan.role is Role.MESH else None
        self.packet = packet
        self.content_type = content_type
        self.depth = depth
        self.lane = wire.lane_name(channel, depth)
        one_way = DispatchKind.PUBLISH if table.events else DispatchKind.SEND
        self.kind = DispatchKind.REQUEST if is_request else one_way
        self.surface = "classic_fanout" if table.events else "channel" if channel else "node"
        self.error: FrameworkError | None = None
        self.targets: list[Target] = []
        try:
            self.targets = [Target(self, one) for one in table.find(packet, request=is_request)]
        except ProtocolError as error:
            self.error = error.copy()
        self.direct = self.targets[0] if len(self.targets) == 1 else None

    def refuse(self, inbound: Inbound, reason: str, error: FrameworkError) -> None:
        """Turn a message away before its handler has started."""
        inbound.fail(error)
        self._count(reason, answered=inbound.is_request)
        if reason == "decode_error" or not inbound.is_request:
            self._log(f"{self.packet!r} was refused: {str(error)!r}")

    def refuse_unknown(self, inbound: Inbound) -> None:
        action = self.dispatcher.intake.unknown[self.kind]
        text = f"no handler takes {self.packet!r}"
        if action is UnknownPacket.RAISE:
            failure = failure_of(LookupError(text), log, self._place)
            inbound.fail(failure.copy(may_have_run=False))
        elif action is not UnknownPacket.DROP:
            self._log(text)
        if action is UnknownPacket.REPLY_ERROR:
            inbound.fail(NotFound("no handler takes this message", detail=f"{self._place}: {text}"))
        answered = inbound.is_request and action in (UnknownPacket.REPLY_ERROR, UnknownPacket.RAISE)
        self._count("no_handler", answered=answered)

    @property
    def _place(self) -> str:
        return f"channel {self.channel!r}" if self.channel else "node-direct"

    def _log(self, text: str) -> None:
        self.dispatcher.node.complain(logging.WARNING, f"{self._place}: {text}")

    def _count(self, reason: str, *, answered: bool) -> None:
        telemetry = self.dispatcher.telemetry
        action = "reply_error" if answered else "drop"
        telemetry.dispatch_error(
            self.surface, reason, action, mesh=self.mesh, channel=self.channel, packet=self.packet
        )
        if not answered:
            telemetry.counter(
                "mesh_node.messages.dropped",
                "{message}",
                mesh_name=self.dispatcher.node.name,
                surface=self.surface,
                message_kind=self.kind.value,
                reason=reason,
            ).value += 1


class Target:
    """One handler of a route, with its codecs."""

    def __init__(self, route: Route, entry: Entry) -> None:
        intake = route.dispatcher.intake
        codecs = intake.host.codecs
        replies = codecs.for_reply(entry.reply_type, route.content_type)
        self.route = route
        self.dispatcher = route.dispatcher
        self.intake = intake
        self.name = entry.handler.name
        self.invoke = entry.handler.invoke
        self.blocking = entry.blocking
        self.plain = not entry.blocking and not intake.filters
        self.decode = codecs.for_content(entry.handler.message_type, route.content_type).decode
        self.encode: Callable[[Any], bytes] = replies.encode
        self.reply_head = replies.content_type.encode()


class Call:
    """One message on its way through one handler."""

    __slots__ = ("_awaited", "_debt", "_extras", "_topic", "inbound", "metadata", "target")

    def __init__(
        self, target: Target, inbound: Inbound, debt: Owed, extras: bytes, awaited: bool
    ) -> None:
        self.target = target
        self.inbound = inbound
        self.metadata: Mapping[str, str] = NO_METADATA
        self._debt = debt
        self._extras = extras
        self._topic = ""
        self._awaited = awaited
        target.intake.unfinished += awaited

    @property
    def context(self) -> MessageContext:
        route, inbound = self.target.route, self.inbound
        return MessageContext(
            packet_name=route.packet,
            content_type=route.content_type,
            metadata=self.metadata,
            mesh=route.mesh,
            channel=route.channel,
            kind=route.kind,
            topic=(self._topic or route.packet) if route.kind is DispatchKind.PUBLISH else None,
            source_node_id=inbound.peer.node_id,
            correlation_id=inbound.correlation_id,
            deadline=inbound.deadline,
        )

    async def run(self) -> None:
        target, inbound = self.target, self.inbound
        intake, dispatcher = target.intake, target.dispatcher
        span = failure = origin_token = None
        carrier = chain = ""
        token = current_call.set(self)
        intake.active_bytes += inbound.size
        try:
            try:
                if self._extras:
                    carrier, chain = self._read_extras()
                message = target.decode(inbound.body)
            except ProtocolError as error:
                target.route.refuse(inbound, "decode_error", error)
                return
            if chain:
                origin_token = current_origin.set(Origin(chain))
            if dispatcher.telemetry.tracing and target.route.kind is not DispatchKind.PUBLISH:
                span = self._begin_span(carrier)
            if not target.plain:
                result = await self._run_wrapped(message)
            elif inbound.is_request and inbound.deadline < dispatcher.now():
                raise _NotStarted(_expired())
            else:
                result = await target.invoke(message, self, None)
            if inbound.is_request:
                self._reply(result)
        except Exception as error:
            failure = self._fail(error)
        finally:
            if span is not None:
                span.end(failure)
            if origin_token is not None:
                current_origin.reset(origin_token)
            current_call.reset(token)
            self._debt.finish(inbound.size)
            intake.active_bytes -= inbound.size
            intake.unfinished -= self._awaited
            if not intake.open:
                intake.finished.set()

    def _reply(self, result: Any) -> None:
        target, inbound = self.target, self.inbound
        try:
            body = target.encode(result)
        except ProtocolError as error:  # Our fault, and not the caller's.
            raise TypeError(f"the reply cannot be encoded: {error}") from None
        if len(body) > inbound.peer.max_message_bytes:
            raise too_large(len(body), inbound.peer.max_message_bytes)
        inbound.reply(target.reply_head, body)

    def _fail(self, error: Exception) -> FrameworkError:
        target, route = self.target, self.target.route
        refused = isinstance(error, _NotStarted)
        failure = failure_of(error.args[0] if refused else error, log, target.name)
        failure.may_have_run = not refused
        self.inbound.fail(failure)
        if not self.inbound.is_request and not (refused and isinstance(failure, Rejected)):
            route._log(f"{target.name} ended with {failure.kind.name}: {str(failure)!r}")
        return failure

    async def _run_wrapped(self, message: Any) -> Any:
        intake = self.target.intake
        if not intake.filters:
            return await self._invoke(message, None)
        scope = intake.host.container.new_scope()
        chain = Chain(intake.filters, self.context, scope, lambda s: self._invoke(message, s))
        try:
            return await chain.run()
        except Exception as error:
            if chain.started:
                raise
            raise _NotStarted(error) from None

    async def _invoke(self, message: Any, scope: Scope | None) -> Any:
        target = self.target
        if target.blocking:
            await target.intake.threads.acquire()
        try:
            if self.inbound.deadline < target.dispatcher.now():
                raise _NotStarted(_expired())
            return await target.invoke(message, self, scope)
        finally:
            if target.blocking:
                target.intake.threads.release()

    def _read_extras(self) -> tuple[str, str]:
        try:
            metadata, carrier, chain, self._topic = wire.load(self._extras, dict, str, str, str)
        except wire.WireError as error:
            raise ProtocolError(f"the metadata is malformed: {error}") from None
        if metadata:
            self.metadata = MappingProxyType(checked_metadata(metadata))
        return carrier, chain

    def _begin_span(self, carrier: str) -> Span:
        route = self.target.route
        return route.dispatcher.telemetry.receive(
            route.surface,
            route.packet,
            carrier,
            kind=route.kind.value,
            mesh=route.mesh,
            channel=route.channel,
            source_rid=self.inbound.peer.node_id,
            corr=self.inbound.correlation_id,
        )


class _NotStarted(Exception):
    """Carries an error that arose before the handler started."""


class _SharedDebt:
    """Pays for a message when the last of its handlers has ended."""

    def __init__(self, debt: Owed, handlers: int) -> None:
        self._debt = debt
        self._handlers = handlers

    def finish(self, size: int) -> None:
        self._handlers -= 1
        if not self._handlers:
            self._debt.finish(size)


def _expired() -> DeadlineExceeded:
    return DeadlineExceeded("the request expired before its handler could start")
