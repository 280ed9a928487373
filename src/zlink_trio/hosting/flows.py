"""Follows one piece of work across handlers and nodes, as flow-log lines and OpenTelemetry spans.

A carrier is a W3C ``traceparent``, then optionally a flow id, its origin and a ``tracestate``, with
spaces between. A flow that begins here with no SDK uses its own id as the trace id.
"""

from __future__ import annotations

import contextvars
import enum
import logging
import os
import random
import re
import time
import zlib
from collections.abc import Mapping
from typing import Any, Final, Self

import attrs
from opentelemetry import context as otel_context
from opentelemetry import trace as otel

from zlink_trio.contracts import FrameworkError
from zlink_trio.contracts.errors import sole_cause

flow_log = logging.getLogger("zlink.message_flow")
error_log = logging.getLogger("zlink.dispatch_error")

MAX_ERRORS_PER_SECOND: Final = 100
ORIGINS: Final = ("inbound", "timer", "application", "lifecycle")  # 1 to 4 on the stream wire.

_CARRIER = re.compile(
    r"(?:00-(?!0{32})(?P<trace>[0-9a-f]{32})-(?!0{16})(?P<span>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})|-)"
    r"(?: (?:(?P<flow>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})|-)"
    rf" (?P<origin>{'|'.join(ORIGINS)})(?: (?P<state>[ -~]{{1,512}}))?)?"
)
_PLAIN = re.compile(r"[\w.:/@{}$\[\]-]+", re.ASCII)
_OUTCOMES = {"CapacityExceeded": "backpressured", "ShuttingDown": "shutdown"}
_random = random.Random()  # Our own, so that an application's random.seed() repeats no ids.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


class FlowLevel(enum.IntEnum):
    OFF = 0
    ERRORS = 1
    NORMAL = 2
    DETAILED = 3


@attrs.define
class Flow:
    """Where a task stands in a flow."""

    id: str
    origin: str
    span: otel.SpanContext

    @property
    def carrier(self) -> str:
        span = self.span
        parent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
        return f"{parent} {self.id} {self.origin} {span.trace_state.to_header()[:512]}".rstrip()


current_flow: contextvars.ContextVar[Flow | None] = contextvars.ContextVar("flow", default=None)
correlation_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("corr", default=None)


def carrier_of(
    *,
    traceparent: str | None = None,
    tracestate: str | None = None,
    flow_id: str | None = None,
    origin: str = "inbound",
) -> str:
    """A carrier from what a client sent: W3C headers, or a stream packet's flow."""
    state = f" {tracestate}" if tracestate and len(tracestate) <= 512 else ""
    return f"{traceparent or '-'} {flow_id or '-'} {origin}{state}"


def flow_of(carrier: str) -> tuple[str, str] | None:
    """The flow id and origin in a carrier."""
    found = _CARRIER.fullmatch(carrier)
    return (found["flow"], found["origin"]) if found and found["flow"] else None


def pairs(fields: Mapping[str, object]) -> str:
    """``key=value`` text in which no value can pass for another field or line."""
    texts = ((key, str(value)) for key, value in fields.items() if value is not None)
    return " ".join(
        f"{key}={text if _PLAIN.fullmatch(text) else repr(text)}" for key, text in texts
    )


def _new_flow_id() -> str:
    """A UUIDv7 (RFC 9562): milliseconds, version, random bits, variant, random bits."""
    high = (time.time_ns() // 1_000_000) << 16 | 0x7000 | _random.getrandbits(12)
    digits = (high << 64 | 0b10 << 62 | _random.getrandbits(62)).to_bytes(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


class Flows:
    """The tracing half of ``Telemetry``, whose docstring shows its use.

    ``fields`` are the keys of the flow log, such as ``mesh``, ``channel``, ``spot`` and ``actor``.
    """

    def __init__(self) -> None:
        self.tracing = self.logging = False
        self.level = FlowLevel.ERRORS
        self.sampling = 1.0
        self.tracer: otel.Tracer | None = None
        self._allowance = self._skipped = 0
        self._allowance_ends = 0.0

    def retune(self) -> None:
        """Call after a change of ``level`` or ``tracer``."""
        self.logging = self.level >= FlowLevel.NORMAL
        self.tracing = self.logging or (self.level >= FlowLevel.ERRORS and self.tracer is not None)

    def receive(
        self,
        surface: str,
        packet: str,
        carrier: str | None,
        /,
        origin: str = "inbound",
        **fields: object,
    ) -> Span:
        """A handler starts. Its flow is this task's until the span ends, in this same task."""
        found = _CARRIER.fullmatch(carrier or "")
        parent = otel.INVALID_SPAN_CONTEXT
        if found and found["trace"]:
            parent = otel.SpanContext(
                int(found["trace"], 16),
                int(found["span"], 16),
                is_remote=True,
                trace_flags=otel.TraceFlags(int(found["flags"], 16)),
                trace_state=otel.TraceState.from_header([found["state"]] if found["state"] else []),
            )
        flow_id, origin = (
            (found["flow"], found["origin"]) if found and found["flow"] else (None, origin)
        )
        flow = Flow(flow_id or _new_flow_id(), origin, parent)
        span = Span(self, flow, otel.SpanKind.SERVER, surface, packet, fields)
        span._enter()
        span.log("received")
        return span

    def call(self, surface: str, packet: str, /, **fields: object) -> Span:
        """A request leaves. The span may end in any task."""
        return self._outbound(otel.SpanKind.CLIENT, surface, packet, fields)

    def send(self, surface: str, packet: str, /, **fields: object) -> str:
        """A one-way message or a push leaves. Gives its carrier."""
        span = self._outbound(otel.SpanKind.PRODUCER, surface, packet, fields)
        span._span.end()
        return span.carrier

    def dispatch_error(self, surface: str, reason: str, action: str, /, **fields: object) -> None:
        """A message was refused or dropped before its handler could answer."""
        if self.level < FlowLevel.ERRORS:
            return
        # Any client can cause these as fast as it can send, and must not fill the disk that way.
        if (now := time.monotonic()) >= self._allowance_ends:
            self._allowance, self._allowance_ends = MAX_ERRORS_PER_SECOND, now + 1
        if not self._allowance:
            self._skipped += 1
            return
        self._allowance -= 1
        head = {"event": "dispatch_error", "surface": surface, "reason": reason, "action": action}
        _log(error_log, {**head, **fields, "skipped": self._skipped or None}, current_flow.get())
        self._skipped = 0

    def _outbound(
        self, kind: otel.SpanKind, surface: str, packet: str, fields: dict[str, object]
    ) -> Span:
        flow = current_flow.get() or Flow(_new_flow_id(), "application", otel.INVALID_SPAN_CONTEXT)
        innermost = otel.get_current_span().get_span_context()  # It may be the application's own.
        if innermost.is_valid:
            flow = Flow(flow.id, flow.origin, innermost)
        span = Span(self, flow, kind, surface, packet, fields)
        span.log("sent")
        return span


class Span:
    """One handler's run, or one call's wait."""

    def __init__(
        self,
        flows: Flows,
        parent: Flow,
        kind: otel.SpanKind,
        surface: str,
        packet: str,
        fields: dict[str, object],
    ) -> None:
        self._flows = flows
        self._fields = {"surface": surface, "packet": packet} | fields
        self._began = time.perf_counter()
        self._tokens: tuple[Any, Any] | None = None
        self._span: otel.Span = otel.INVALID_SPAN
        position = parent.span
        if flows.tracer is not None:
            above = otel.set_span_in_context(otel.NonRecordingSpan(parent.span))
            attributes = {f"zlink.{k}": str(v) for k, v in self._fields.items() if v is not None}
            attributes["zlink.flow"] = parent.id
            self._span = flows.tracer.start_span(f"{surface} {packet}", above, kind, attributes)
            position = self._span.get_span_context()
        if not position.is_valid:
            trace_id, span_id = int(parent.id.replace("-", ""), 16), _random.getrandbits(63) + 1
            position = otel.SpanContext(trace_id, span_id, False, otel.TraceFlags(1))
        self.flow = Flow(parent.id, parent.origin, position)

    @property
    def carrier(self) -> str:
        return self.flow.carrier

    def set(self, attribute: str, value: str | float) -> None:
        """Add an OpenTelemetry attribute, such as ``http.response.status_code``."""
        self._span.set_attribute(attribute, value)

    def log(self, phase: str, /, **fields: object) -> None:
        """Write a phase to the flow log, if the level and the sampling let it through."""
        flows = self._flows
        if flows.logging and zlib.crc32(self.flow.id.encode()) < flows.sampling * 2**32:
            self._write(phase, fields)

    def end(self, error: BaseException | None = None) -> None:
        phase = "reply_received" if self._tokens is None else "completed"
        fields: dict[str, object] = {"outcome": "succeeded"}
        if self._flows.level >= FlowLevel.DETAILED:
            fields["duration"] = f"{time.perf_counter() - self._began:.6f}"
        if error is None:
            self.log(phase, **fields)
        else:
            cause = sole_cause(error)
            reason = cause.kind.name if isinstance(cause, FrameworkError) else type(cause).__name__
            outcome = _OUTCOMES.get(
                reason, "failed" if isinstance(cause, Exception) else "cancelled"
            )
            self._span.set_status(otel.StatusCode.ERROR, reason)
            self._span.set_attribute("error.type", reason)
            if self._flows.level >= FlowLevel.ERRORS:
                self._write(phase, fields | {"outcome": outcome, "reason": reason})
        self._span.end()
        if self._tokens is not None:
            flow_token, otel_token = self._tokens
            current_flow.reset(flow_token)
            otel_context.detach(otel_token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def _enter(self) -> None:
        # Even with no SDK, so that HTTP clients pass the trace on.
        recorded = self._span.get_span_context().is_valid
        current = self._span if recorded else otel.NonRecordingSpan(self.flow.span)
        self._tokens = (
            current_flow.set(self.flow),
            otel_context.attach(otel.set_span_in_context(current)),
        )

    def _write(self, phase: str, fields: Mapping[str, object]) -> None:
        _log(
            flow_log, {"event": "message_flow", "phase": phase, **self._fields, **fields}, self.flow
        )


def _log(log: logging.Logger, fields: Mapping[str, object], flow: Flow | None) -> None:
    if log.isEnabledFor(logging.INFO):
        fields = {**fields, "corr": fields.get("corr") or correlation_id.get()}
        if flow is not None:
            fields |= {"flow": flow.id, "origin": flow.origin}
        log.info("zlink flow: %s", pairs(fields), extra={"zlink_fields": fields})
