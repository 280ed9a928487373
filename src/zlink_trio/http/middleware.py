"""Runs ``before`` hooks, the handler and ``after`` hooks, in one DI scope."""

from __future__ import annotations

import inspect
import logging
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import trio

from zlink_trio.contracts import ConfigurationError, DeadlineExceeded, FrameworkError
from zlink_trio.contracts.errors import sole_cause
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.container import Provider
from zlink_trio.hosting.handlers import Getter, Handler, failure_of
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.signatures import name_of
from zlink_trio.http.context import HttpContext
from zlink_trio.http.errors import HttpError
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.response import HttpResponse

log = logging.getLogger("zlink.http")

# How long the hooks that are left may take, once the request's own time has run out.
_GRACE_SECONDS = 5.0
_MEANT = (FrameworkError, HttpError)


def fail(context: HttpContext, error: Exception, culprit: str) -> None:
    """Turn the response into the one that ``error`` calls for. Surprises are logged."""
    cause: Any = sole_cause(error)
    meant = isinstance(cause, _MEANT)
    context._fail(cause, cause if meant else failure_of(cause, log, culprit))


def time_out(context: HttpContext, seconds: float) -> None:
    log.warning("%s was cancelled after %g s", context._route.name or "middleware", seconds)
    error = DeadlineExceeded(f"the request took longer than {seconds:g} s", may_have_run=True)
    context._fail(error, error)


class Timer(Protocol):
    overdue: bool  # Whether a cancellation means that the request's own time ran out.


class Middleware:
    """A class, built anew for each request, or an object that all requests share."""

    def __init__(self, target: Any, host: Host) -> None:
        cls = target if isinstance(target, type) else type(target)
        self.name = name_of(cls)
        self.provider = host.container.constructor(cls) if cls is target else Provider(target)
        self.before = self._hook(cls, "before", host)
        self.after = self._hook(cls, "after", host)
        if self.before is None and self.after is None:
            raise ConfigurationError(
                f"{name_of(target)} needs a method before(self, context) or after(self, context)"
            )

    def _hook(self, cls: type, name: str, host: Host) -> Handler | None:
        function = inspect.getattr_static(cls, name, None)
        if function is None:
            return None
        if not inspect.isfunction(function):
            raise ConfigurationError(f"{self.name}.{name} must be an ordinary method")
        given: dict[type, Getter] = {
            HttpContext: operator.itemgetter(1),
            HttpRequest: lambda call: call[1].request,
        }
        hook = host.invoker.method(function, operator.itemgetter(0), given)
        if hook.message_type is not UNDECLARED:
            raise ConfigurationError(
                f"{hook.name} takes {name_of(hook.message_type)}, which is not a registered "
                "service; a hook takes zl.HttpContext, zl.HttpRequest and services"
            )
        return hook


class Pipeline:
    def __init__(self, middleware: Sequence[Middleware], host: Host, timeout: float) -> None:
        self._middleware = middleware
        self._container = host.container
        self._timeout = timeout

    async def run(self, context: HttpContext, timer: Timer) -> None:
        """Leave the response in ``context``. Only cancellation escapes."""
        request, route = context.request, context._route
        scope = self._container.new_scope()
        entered: list[tuple[Handler, tuple[Any, HttpContext]]] = []
        culprit = ""
        try:
            try:
                for middleware in self._middleware:
                    culprit, provider = middleware.name, middleware.provider
                    made = (
                        provider.get(scope) if provider.immediate else await provider.build(scope)
                    )
                    call = (made, context)
                    if hook := middleware.before:
                        answer = hook.invoke(None, call, scope)
                        if hook.awaits:
                            answer = await answer
                        if answer is not None:
                            _take(answer, context)
                    if middleware.after:
                        entered.append((middleware.after, call))
                    if context._body is not None:
                        break
                else:
                    culprit = route.name
                    context._settle(await route.invoke(route.bind(request), request, scope))
            except Exception as error:
                fail(context, error, culprit)
            await _unwind(entered, context, scope)
        except BaseException as error:
            if timer.overdue:
                time_out(context, self._timeout)
                with trio.move_on_after(min(self._timeout, _GRACE_SECONDS), shield=True):
                    await _unwind(entered, context, scope)
            await scope.aclose(error)
            raise
        if scope.exits is not None:
            # The reply waits for this, so that a failed commit is not reported as a success.
            try:
                await scope.aclose(context.error)
            except Exception as error:
                if sole_cause(error) is not context.error:
                    fail(context, error, f"the clean-up after {route.name or 'middleware'}")


async def _unwind(
    entered: list[tuple[Handler, tuple[Any, HttpContext]]], context: HttpContext, scope: Any
) -> None:
    while entered:
        hook, call = entered.pop()
        try:
            answer = hook.invoke(None, call, scope)
            if hook.awaits:
                answer = await answer
            if answer is not None:
                _take(answer, context)
        except Exception as error:
            fail(context, error, hook.name)


def _take(answer: object, context: HttpContext) -> None:
    if type(answer) is HttpResponse:
        context._adopt(answer)
    elif answer is not context:
        # Ignoring False, or an error that was not raised, would let a refused request in.
        raise TypeError(
            f"a hook returned {name_of(type(answer))}; return None or a zl.HttpResponse, or raise"
        )
