"""The one invoker: a handler's signature is compiled at startup into a direct call."""

from __future__ import annotations

import functools
import inspect
import logging
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs

from zlink_trio.contracts import ConfigurationError, FrameworkError, InternalFailure
from zlink_trio.contracts.errors import sole_cause
from zlink_trio.contracts.messages import UNDECLARED, reply_type
from zlink_trio.hosting.container import Container, Provider, is_framework_service, positional
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.scopes import Scope
from zlink_trio.hosting.signatures import Parameter, is_async, name_of, read_signature
from zlink_trio.hosting.workers import Workers

Getter: TypeAlias = Callable[[Any], Any]
"""Takes something from the surface's own record of a call, such as its ``HttpRequest``."""

Invoke: TypeAlias = Callable[[Any, Any, Scope | None], Any]

Choose: TypeAlias = Callable[[str, list[Parameter]], tuple[Parameter | None, Mapping[str, Getter]]]
"""From a handler's name and the parameters that nothing fills: its message, and getters by name."""


def only_message(name: str, left: list[Parameter]) -> tuple[Parameter | None, Mapping[str, Getter]]:
    """The message is the one parameter that cannot do without a value."""
    needed = [p for p in left if not p.optional and p.default is UNDECLARED]
    if len(needed) > 1:
        listed = " and ".join(f"{p.name!r} ({name_of(p.type)})" for p in needed)
        raise ConfigurationError(
            f"{name}: parameters {listed} are not registered services, and only one can be "
            "the message; register the others with options.services(), or drop one that only "
            "another kind of handler is given"
        )
    return (needed[0] if needed else None), {}


@attrs.frozen
class Handler:
    """A compiled handler.

    ``invoke(message, call, scope)`` gives an awaitable if ``awaits``, else the result. With
    ``scope=None`` it opens and closes a scope of its own, if it needs one.
    """

    name: str
    function: Callable[..., Any]
    message_type: Any  # UNDECLARED if it takes no message.
    returns: Any  # UNDECLARED without an annotation, NoneType for None.
    takes: frozenset[Any]  # The surface's types that it has parameters for.
    awaits: bool
    invoke: Invoke

    def reply_type(self, returns: Any = UNDECLARED) -> Any:
        """The type of its replies, checked against what the message declares.

        A surface that unwraps the return annotation passes what is inside as ``returns``.
        """
        returns = self.returns if returns is UNDECLARED else returns
        message = self.message_type
        declared = reply_type(message) if isinstance(message, type) else UNDECLARED
        if declared is UNDECLARED:
            return types.NoneType if returns is UNDECLARED else returns
        narrower = isinstance(returns, type) and declared in (
            *returns.__mro__,
            returns | None,
        )
        if returns is not UNDECLARED and returns != declared and not narrower:
            raise ConfigurationError(
                f"{self.name} returns {name_of(returns)}, but {name_of(message)} is a "
                f"Request[{name_of(declared)}]; make them agree"
            )
        return declared


class Invoker:
    """Compiles handlers. Each method raises ``ConfigurationError`` with all that is wrong."""

    def __init__(self, container: Container, workers: Workers) -> None:
        self._container = container
        self._workers = workers

    def node_handler(
        self, target: Any, given: Mapping[Any, Getter], choose: Choose = only_message
    ) -> Handler:
        """A function, or a class with ``handle`` that is built for each message.

        It always ``awaits``: a plain ``def`` goes to the worker pool.
        """
        if not isinstance(target, type):
            if not callable(target):
                raise ConfigurationError(f"{target!r} is no handler; pass a function or a class")
            return self._compile(name_of(target), target, None, given, choose, inline=False)
        if not inspect.isfunction(inspect.getattr_static(target, "handle", None)):
            raise ConfigurationError(f"{name_of(target)} needs a method handle(self, ...)")
        problems = Problems()
        receiver = Provider()
        with problems.collect():
            receiver = self._container.constructor(target)
        with problems.collect():
            handle = getattr(target, "handle")  # noqa: B009
            handler = self._compile(name_of(target), handle, receiver, given, choose, inline=False)
        problems.raise_all()
        return handler

    def method(
        self, function: Callable[..., Any], receiver: Getter, given: Mapping[Any, Getter]
    ) -> Handler:
        """A method of a long-lived object, found by ``receiver``. A plain ``def`` runs inline.

        A parameter takes from ``given`` if its type is a key or a subclass of one.
        """
        return self._compile(
            name_of(function), function, receiver, given, only_message, inline=True
        )

    def _compile(
        self,
        name: str,
        function: Callable[..., Any],
        receiver: Provider | Getter | None,
        given: Mapping[Any, Getter],
        choose: Choose,
        *,
        inline: bool,
    ) -> Handler:
        if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
            raise ConfigurationError(f"{name} is a generator; a handler returns its whole reply")
        signature = read_signature(function, skip_self=receiver is not None)
        keys = {p.name: _given_key(p.type, given) for p in signature.parameters}
        fixed = function.keywords if isinstance(function, functools.partial) else {}
        left = [
            p
            for p in signature.parameters
            if keys[p.name] is None
            and p.name not in fixed
            and p.type not in self._container
            and not is_framework_service(p.type)
        ]
        message, getters = choose(name, left)
        problems = Problems()
        sources: list[Provider | Getter | None] = [] if receiver is None else [receiver]
        for parameter in signature.parameters:
            with problems.collect():
                if parameter is message:
                    sources.append(None)
                elif parameter.name in getters:
                    sources.append(getters[parameter.name])
                elif keys[parameter.name] is not None:
                    sources.append(given[keys[parameter.name]])
                else:
                    sources.append(self._container.argument(function, parameter))
        problems.raise_all()

        call = positional(function, signature.parameters)
        awaits = is_async(function)
        if not awaits and not inline:
            call, awaits = self._workers.offloaded(call), True
        invoke, awaits = _link(call, sources, awaits, self._container, long_lived=inline)
        return Handler(
            name,
            function,
            UNDECLARED if message is None else message.annotation,
            signature.returns,
            frozenset(key for key in keys.values() if key is not None),
            awaits,
            invoke,
        )


def _given_key(wanted: Any, given: Mapping[Any, Getter]) -> Any:
    bases = wanted.__mro__ if isinstance(wanted, type) else (wanted,)
    return next((base for base in bases if base in given), None)


def _link(
    function: Callable[..., Any],
    sources: list[Provider | Getter | None],
    awaits: bool,
    container: Container,
    *,
    long_lived: bool,
) -> tuple[Invoke, bool]:
    """Write the call out as source, as attrs does for ``__init__``: no loop runs per message."""
    names: dict[str, Any] = {"function": function}
    arguments = []
    for index, source in enumerate(sources):
        name = f"source{index}"
        names[name] = source
        if source is None:
            arguments.append("message")
        elif not isinstance(source, Provider):
            arguments.append(f"{name}(call)")
        elif type(source) is Provider:
            names[name] = source.value
            arguments.append(name)
        elif source.immediate:
            arguments.append(f"{name}.get(scope)")
        else:
            arguments.append(
                f"{name}.get(scope) if {name}.immediate else await {name}.build(scope)"
            )
    providers = [source for source in sources if isinstance(source, Provider)]
    needs_scope = any(map(operator.attrgetter("needs_scope"), providers))
    wrapped = needs_scope or not all(provider.immediate for provider in providers)
    code = (
        f"{'async ' * wrapped}def invoke(message, call, scope):\n"
        f"    return {'await ' * (wrapped and awaits)}function({', '.join(arguments)})"
    )
    exec(compile(code, "<zlink handler>", "exec"), names)
    invoke: Invoke = names["invoke"]
    if not needs_scope:
        return invoke, awaits or wrapped

    async def invoke_in_scope(message: Any, call: Any, scope: Scope | None) -> Any:
        if scope is not None and not long_lived:
            return await invoke(message, call, scope)
        # In a Spot's or a session's own scope, transient services would pile up call after call.
        parent, scope = scope, container.new_scope()
        scope.parent = parent
        try:
            result = await invoke(message, call, scope)
        except BaseException as error:
            await scope.aclose(error)
            raise
        if scope.exits is not None:
            await scope.aclose()
        return result

    return invoke_in_scope, True


def failure_of(error: BaseException, log: logging.Logger, handler: str) -> FrameworkError:
    """What the caller is told when ``error`` escapes a started handler. Surprises are logged."""
    cause = first = sole_cause(error)
    if isinstance(cause, ExceptionGroup) and cause.split(FrameworkError)[1] is None:
        # Calls made side by side tend to fail together, which is no more of a surprise.
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
    if isinstance(first, FrameworkError):
        return first.copy(may_have_run=True)
    log.error("%s failed", handler, exc_info=cause, extra={"zlink_handler_error": True})
    return InternalFailure("internal error", may_have_run=True)
