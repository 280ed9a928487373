"""Filters: code that runs around every channel, node-direct and fanout handler."""

from __future__ import annotations

import operator
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, final

from zlink_trio.contracts import ConfigurationError, InvalidOperation, Rejected
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.handlers import Getter, Handler
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.scopes import Scope
from zlink_trio.hosting.signatures import is_async, name_of
from zlink_trio.mesh.context import MessageContext


@final
class Next:
    """``await next()`` runs the remaining filters and the handler, and raises what they raise.

    A filter that returns without calling it rejects a request and drops any other message.
    """

    __slots__ = ("_chain", "_position", "_used")

    def __init__(self, chain: Chain, position: int) -> None:
        self._chain = chain
        self._position = position
        self._used = False

    async def __call__(self) -> None:
        if self._used:
            raise InvalidOperation("a filter called next() twice")
        self._used = True
        await self._chain.step(self._position)


_GIVEN: dict[Any, Getter] = {
    MessageContext: operator.attrgetter("_chain.context"),
    Next: lambda following: following,
}


def compile_filter(host: Host, target: Any) -> Handler:
    compiled = host.invoker.node_handler(target, _GIVEN)
    if Next not in compiled.takes or not is_async(compiled.function):
        raise ConfigurationError(
            f"filter {compiled.name} must be async, and have a parameter of type zl.Next"
        )
    if compiled.message_type is not UNDECLARED:
        raise ConfigurationError(
            f"filter {compiled.name} needs {name_of(compiled.message_type)}, which is not "
            "registered; add it with options.services()"
        )
    return compiled


class Chain:
    """One message's way through the filters. They share a DI scope with the handler."""

    __slots__ = ("_error", "_filters", "_handle", "_result", "_scope", "context", "started")

    def __init__(
        self,
        filters: Sequence[Handler],
        context: MessageContext,
        scope: Scope,
        handle: Callable[[Scope], Awaitable[Any]],
    ) -> None:
        self.context = context
        self.started = False
        self._filters = filters
        self._scope = scope
        self._handle = handle
        self._result: Any = UNDECLARED
        self._error: Exception | None = None

    async def run(self) -> Any:
        """The handler's result. A filter can replace its error, but cannot swallow it."""
        try:
            await self.step(0)
            if self._result is UNDECLARED:
                raise self._error or Rejected("a filter refused the message")
        except BaseException as error:
            await self._scope.aclose(error)
            raise
        await self._scope.aclose()
        return self._result

    async def step(self, position: int) -> None:
        if position < len(self._filters):
            await self._filters[position].invoke(None, Next(self, position + 1), self._scope)
            return
        self.started = True
        try:
            self._result = await self._handle(self._scope)
        except Exception as error:
            self._error = error
            raise
