"""Where channel, node-direct and fanout handlers are declared: groups, filters, unknown packets."""

from __future__ import annotations

import enum
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self, TypeVar

import attrs

from zlink_trio.contracts import ConfigurationError
from zlink_trio.hosting.problems import Problems
from zlink_trio.mesh.context import DispatchKind
from zlink_trio.mesh.settings import checked_name

Target = TypeVar("Target", bound=Callable[..., Any])

_MARK = "__zlink_groups__"


class UnknownPacket(enum.StrEnum):
    """What becomes of a packet that has no handler."""

    REPLY_ERROR = "reply_error"
    """Log it, and answer a request with ``NotFound``."""
    LOG_AND_DROP = "log_and_drop"
    DROP = "drop"
    RAISE = "raise"
    """Treat it as a handler that failed: an error in the log, and ``InternalFailure``."""


@attrs.frozen
class Declared:
    """A handler, and the packet name that it takes if not its message's own."""

    target: Any
    packet_name: str | None = None


def handler_group(group: str, *, packet_name: str | None = None) -> Callable[[Target], Target]:
    """Mark a handler class or function for ``options.handlers().discover``."""
    if not isinstance(group, str):
        raise TypeError("zl.handler_group needs the group's name: @zl.handler_group('api')")

    def mark(target: Target) -> Target:
        setattr(target, _MARK, (*vars(target).get(_MARK, ()), (group, packet_name)))
        return target

    return mark


class HandlerGroup:
    """A named set of handlers, reachable only on the channels that attach it."""

    def __init__(self) -> None:
        self._declared: list[Declared] = []

    def add(self, handler: Callable[..., Any], *, packet_name: str | None = None) -> Self:
        """Add a function, or a class with ``handle``."""
        self._declared.append(Declared(handler, packet_name))
        return self


class HandlerOptions:
    """``options.handlers()``."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._groups: dict[str, HandlerGroup] = {}
        self._filters: list[Any] = []
        self._unknown = dict.fromkeys(DispatchKind, UnknownPacket.REPLY_ERROR)

    def group(self, name: str) -> HandlerGroup:
        with self._problems.collect():
            checked_name("a handler group's name", name)
        return self._groups.setdefault(name, HandlerGroup())

    def discover(self, package: ModuleType | str) -> Self:
        """Add every ``@zl.handler_group`` handler of a module, or of a package and all below it."""
        found = False
        for module in _modules(package):
            for member in list(vars(module).values()):
                if callable(member) and getattr(member, "__module__", None) == module.__name__:
                    for group, packet_name in getattr(member, "__dict__", {}).get(_MARK, ()):
                        found = True
                        if Declared(member, packet_name) not in self.group(group)._declared:
                            self.group(group).add(member, packet_name=packet_name)
        if not found:
            name = getattr(package, "__name__", package)
            self._problems.add(f"discover({name!r}) found no handler; mark them @zl.handler_group")
        return self

    def add_filter(self, handler_filter: Callable[..., Any]) -> Self:
        """Wrap every channel, node-direct and fanout handler. The first added is outermost.

        A filter is an async function, or a class with an async ``handle``. It takes a ``zl.Next``,
        and may take the ``zl.MessageContext`` and any service.
        """
        self._filters.append(handler_filter)
        return self

    def on_unknown_packet(
        self,
        *,
        request: UnknownPacket | None = None,
        send: UnknownPacket | None = None,
        publish: UnknownPacket | None = None,
    ) -> Self:
        for kind, action in zip(DispatchKind, (request, send, publish), strict=True):
            if action in tuple(UnknownPacket):
                self._unknown[kind] = UnknownPacket(action)
            elif action is not None:
                self._problems.add(f"on_unknown_packet: {kind}={action!r} is no zl.UnknownPacket")
        return self

    def _members(self, group: str) -> list[Declared]:
        if group not in self._groups or not self._groups[group]._declared:
            raise ConfigurationError(
                f"handler group {group!r} has no handlers; add them with "
                f"options.handlers().group({group!r}).add(...)"
            )
        return self._groups[group]._declared


def _modules(package: ModuleType | str) -> Iterator[ModuleType]:
    module = importlib.import_module(package) if isinstance(package, str) else package
    yield module
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if child.name != "__main__":
            yield from _modules(f"{module.__name__}.{child.name}")
