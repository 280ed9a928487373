"""One message on its way through one handler: decoding, filters, the reply and the credit."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from zlink_trio.contracts import (
    DeadlineExceeded,
    FrameworkError,
    ProtocolError,
)
from zlink_trio.contracts.errors import sole_cause
from zlink_trio.contracts.metadata import NO_METADATA, checked_metadata
from zlink_trio.contracts.origin import Origin, current_origin
from zlink_trio.hosting.flows import Span
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.hosting.scopes import Scope
from zlink_trio.mesh import wire
from zlink_trio.mesh.context import DispatchKind, MessageContext
from zlink_trio.mesh.filters import Chain
from zlink_trio.mesh.peer import Inbound, too_large

if TYPE_CHECKING:
    from zlink_trio.mesh.dispatch import Target

log = logging.getLogger("zlink.mesh")

current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


class Owed(Protocol):
    def finish(self, size: int) -> None: ...


class Call:
    """A job for the runner. ``awaited`` says that a drain must wait for it."""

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
    def size(self) -> int:
        return self.inbound.size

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
            if target.route.direct:  # No other handler needs it, and this one may take long.
                inbound.body = b""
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
        except BaseException:
            if not inbound.is_request:
                target.route.cut_short()
            raise
        finally:
            if span is not None:
                span.end(failure)
            if origin_token is not None:
                current_origin.reset(origin_token)
            current_call.reset(token)
            self.metadata = NO_METADATA  # A task that outlives the handler forwards none.
            self._debt.finish(inbound.size)
            intake.active_bytes -= inbound.size
            intake.unfinished -= self._awaited
            if not intake.open:
                intake.finished.set()

    def abandon(self) -> None:
        self.target.route.refuse_late(self.inbound)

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
        if not refused:
            route.handler_failed(self.inbound, target.name, sole_cause(error))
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


def _expired() -> DeadlineExceeded:
    return DeadlineExceeded("the request expired before its handler could start")
