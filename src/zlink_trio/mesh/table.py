"""One channel's handlers, compiled and checked at startup."""

from __future__ import annotations

import operator
import types
from collections.abc import Sequence
from typing import Any

import attrs

from zlink_trio.contracts import ConfigurationError, packet_name
from zlink_trio.contracts.messages import UNDECLARED, reply_type
from zlink_trio.hosting.handlers import Handler
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.signatures import is_async, name_of
from zlink_trio.mesh.context import MessageContext
from zlink_trio.mesh.handlers import Declared
from zlink_trio.mesh.settings import checked_name

_GIVEN = {MessageContext: operator.attrgetter("context")}


@attrs.frozen
class Entry:
    handler: Handler
    reply_type: Any
    for_requests: bool
    blocking: bool


class HandlerTable:
    """A packet has one request handler and one send handler at most; an event, any number."""

    def __init__(self, *, events: bool) -> None:
        self.events = events
        self._entries: dict[str, list[Entry]] = {}

    def compile(self, host: Host, where: str, declared: Sequence[Declared]) -> None:
        for one in declared:
            with host.problems.collect(where):
                self._add(host, one)

    def find(self, packet: str, *, request: bool) -> list[Entry]:
        """The handlers for a packet. Where only the other kind has one, that one serves."""
        entries = self._entries.get(packet, [])
        return [entry for entry in entries if entry.for_requests == request] or entries

    def _add(self, host: Host, declared: Declared) -> None:
        handler = host.invoker.node_handler(declared.target, _GIVEN)
        message = handler.message_type
        if message is UNDECLARED or not isinstance(message, type):
            raise ConfigurationError(
                f"{handler.name} needs one parameter annotated with its message class"
            )
        replies = handler.reply_type()
        with host.problems.collect(handler.name):
            host.codecs.for_type(message)
            host.codecs.for_type(replies)
        for_requests = replies is not types.NoneType or reply_type(message) is not UNDECLARED
        if self.events and for_requests:
            raise ConfigurationError(
                f"{handler.name} answers {name_of(message)}, but nobody hears a subscriber's "
                "reply; take an event and return None"
            )
        packet = packet_name(message) if declared.packet_name is None else declared.packet_name
        entries = self._entries.setdefault(checked_name("a packet name", packet), [])
        for other in entries:
            same = other.handler.function == handler.function and other.handler.name == handler.name
            if other.for_requests == for_requests and (same or not self.events):
                raise ConfigurationError(
                    f"{other.handler.name} and {handler.name} both handle {packet!r}; remove one, "
                    "or give it another packet_name="
                )
        entries.append(Entry(handler, replies, for_requests, not is_async(handler.function)))
