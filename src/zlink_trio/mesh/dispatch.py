"""The receiving side of channels: from a frame to the handlers that take it.

A message holds its sender's credit until its handler has ended, which bounds queued and running
work alike.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from zlink_trio.contracts import (
    FrameworkError,
    NotFound,
    ProtocolError,
    ShuttingDown,
)
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.mesh import wire
from zlink_trio.mesh.complaints import Complaints
from zlink_trio.mesh.context import DispatchKind
from zlink_trio.mesh.handlers import UnknownPacket
from zlink_trio.mesh.handling import Call, Owed
from zlink_trio.mesh.intake import Intake
from zlink_trio.mesh.meters import dropped
from zlink_trio.mesh.node import MeshNode, Role
from zlink_trio.mesh.peer import Inbound
from zlink_trio.mesh.table import Entry, HandlerTable

log = logging.getLogger("zlink.mesh")

_MAX_ROUTES = 4096


class Dispatcher:
    """Receives one node's channel messages."""

    def __init__(self, node: MeshNode, intake: Intake) -> None:
        self.node = node
        self.intake = intake
        self.telemetry = intake.host.telemetry
        self.now = node.alarms.now
        self.complaints = Complaints(node.label, self.now)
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
        if intake.runner.closed or (inbound.is_request and not intake.open and not local):
            route.refuse_late(inbound)
        elif route.error is not None:
            route.refuse(inbound, "decode_error", route.error)
        elif not route.targets:
            route.refuse_unknown(inbound)
        else:
            # A late one-way message cannot be refused, so the drain waits for it too. It does not
            # wait for the host's own background loops, which could keep it busy for ever.
            awaited = intake.open or not (inbound.is_request or (local and route.depth == 0))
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

    def refuse_late(self, inbound: Inbound) -> None:
        self.refuse(inbound, "shutdown", ShuttingDown("the server is stopping"))

    def cut_short(self) -> None:
        """Note a one-way message whose handler the stop has cancelled. No caller will."""
        self._count("shutdown", answered=False)
        self._log(f"the stop came before {self.packet!r} had been handled")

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

    def handler_failed(self, inbound: Inbound, handler: str, error: BaseException) -> None:
        if not isinstance(error, FrameworkError):  # Its traceback is in the log already.
            self._trace("handler_exception", answered=inbound.is_request)
        elif not inbound.is_request:
            self._log(f"{handler} ended with {error.kind.name}: {str(error)!r}")

    @property
    def _place(self) -> str:
        return f"channel {self.channel!r}" if self.channel else "node-direct"

    def _log(self, text: str) -> None:
        self.dispatcher.complaints.say(f"{self._place}: {text}")

    def _trace(self, reason: str, *, answered: bool) -> None:
        action = "reply_error" if answered else "drop"
        self.dispatcher.telemetry.dispatch_error(
            self.surface, reason, action, mesh=self.mesh, channel=self.channel, packet=self.packet
        )

    def _count(self, reason: str, *, answered: bool) -> None:
        self._trace(reason, answered=answered)
        if not answered:
            telemetry, mesh = self.dispatcher.telemetry, self.dispatcher.node.name
            dropped(telemetry, mesh, self.surface, self.kind.value, reason).value += 1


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


class _SharedDebt:
    """Pays for a message when the last of its handlers has ended."""

    def __init__(self, debt: Owed, handlers: int) -> None:
        self._debt = debt
        self._handlers = handlers

    def finish(self, size: int) -> None:
        self._handlers -= 1
        if not self._handlers:
            self._debt.finish(size)
