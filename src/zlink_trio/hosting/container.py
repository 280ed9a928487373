"""Turns the registered recipes into build plans, checked once at startup."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from zlink_trio.contracts import ConfigurationError, InvalidOperation, NotConfigured
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.scopes import Attempt, Keeper, Scope, needs_entering
from zlink_trio.hosting.services import Lifetime, Recipe
from zlink_trio.hosting.signatures import Parameter, is_async, name_of, read_signature

T = TypeVar("T")


class Provider:
    """Gives one value. While ``immediate``, ``get`` may be used instead of ``await build``."""

    immediate = True
    needs_scope = False
    scoped_through = ""  # The chain of names that leads to a scoped service, if there is one.

    def __init__(self, value: Any = UNDECLARED) -> None:
        self.value = value

    def get(self, scope: Any) -> Any:
        return self.value

    async def build(self, scope: Any) -> Any:
        return self.get(scope)

    def build_now(self, scope: Any) -> Any:
        """``build`` for a caller that cannot wait. It raises if waiting proves to be needed."""
        return self.get(scope)


class Transient(Provider):
    """Calls a class or factory with its arguments."""

    def __init__(
        self,
        factory: Callable[..., Any],
        parameters: Sequence[Parameter],
        arguments: Sequence[Provider],
        returns: Any,
    ) -> None:
        super().__init__()
        self._call = positional(factory, parameters)
        self._arguments = arguments
        self._name = name_of(factory)
        inner = inspect.unwrap(factory)
        plain = self._plain = (
            isinstance(returns, type)
            and returns is not Any
            and not needs_entering(returns)
            and not (inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner))
            and (isinstance(factory, type) or not is_async(factory))
        )
        self.immediate = plain and all(argument.immediate for argument in arguments)
        self.needs_scope = not plain or any(argument.needs_scope for argument in arguments)
        self.scoped_through = next((a.scoped_through for a in arguments if a.scoped_through), "")

    def get(self, scope: Any) -> Any:
        values = []
        for argument in self._arguments:  # A comprehension would be a call of its own.
            values.append(argument.get(scope))
        return self._call(*values)

    async def build(self, scope: Any) -> Any:
        values = [a.get(scope) if a.immediate else await a.build(scope) for a in self._arguments]
        made = self._call(*values)
        if self._plain:
            return made
        if inspect.isawaitable(made):
            made = await made
        return await scope.enter(made) if needs_entering(type(made)) else made

    async def build_or_undo(self, scope: Scope) -> Any:
        attempt = Attempt(scope)
        try:
            return await self.build(attempt)
        except BaseException as error:
            await attempt.undo(error)
            raise

    def build_now(self, scope: Any) -> Any:
        made = self._call(*[argument.build_now(scope) for argument in self._arguments])
        if self._plain:
            return made
        entered = needs_entering(type(made))
        if inspect.isawaitable(made) or (entered and isinstance(made, AbstractAsyncContextManager)):
            if inspect.iscoroutine(made):
                made.close()
            raise _needs_waiting(self._name)
        return scope.enter_now(made) if entered else made


class _Scoped(Provider):
    needs_scope = True

    def __init__(self, name: str, maker: Transient) -> None:
        super().__init__()
        self._maker = maker
        self.immediate = maker.immediate
        self.scoped_through = name

    def get(self, scope: Scope) -> Any:
        scope = scope.parent or scope
        if self not in scope.instances:
            scope.instances[self] = self._maker.get(scope)
        return scope.instances[self]

    async def build(self, scope: Scope) -> Any:
        scope = scope.parent or scope
        if self not in scope.instances:
            async with scope.instances.setdefault(self._maker, trio.Lock()):
                if self not in scope.instances:
                    scope.instances[self] = await self._maker.build_or_undo(scope)
        return scope.instances[self]


class _Singleton(Provider):
    def __init__(self, maker: Transient, container: Container) -> None:
        super().__init__()
        self._maker = maker
        self._container = container
        self._building = trio.Lock()
        self.immediate = maker.immediate

    def get(self, scope: Any) -> Any:
        if self.value is UNDECLARED:
            self.value = self._maker.get(None)
        return self.value

    async def build(self, scope: Any) -> Any:
        if self.value is UNDECLARED:
            async with self._building:
                if self.value is UNDECLARED:
                    self.value = await self._maker.build_or_undo(self._container.root)
                    self.immediate = True
        return self.value

    def build_now(self, scope: Any) -> Any:
        if self.value is UNDECLARED:
            if self._building.locked():
                raise _needs_waiting(self._maker._name)
            attempt = Attempt(self._container.root)
            try:
                self.value = self._maker.build_now(attempt)
            except BaseException as error:
                attempt.undo_now(error)
                raise
            self.immediate = True
        return self.value


def _needs_waiting(name: str) -> InvalidOperation:
    return InvalidOperation(f"{name} is built asynchronously; use await app.resolve()")


def positional(function: Callable[..., Any], parameters: Sequence[Parameter]) -> Callable[..., Any]:
    """Adapt ``function`` so that its keyword-only parameters can be given by position."""
    names = [parameter.name for parameter in parameters if parameter.keyword_only]
    if not names:
        return function
    count = len(names)
    return lambda *values: function(
        *values[:-count], **dict(zip(names, values[-count:], strict=True))
    )


class Container:
    """The host's services. Its ``keeper`` is started first, and so outlives all their users."""

    def __init__(self, recipes: dict[Any, Recipe], keeper: Keeper) -> None:
        self.keeper = keeper
        self.root = keeper.root
        self._recipes = recipes
        self._providers: dict[Any, Provider] = {}
        self._planning: list[Any] = []

    def __contains__(self, service: Any) -> bool:
        return service is logging.Logger or service in self._recipes

    def provide(self, service: Any, instance: Any) -> Any:
        """Register an instance, unless the application has its own. Returns the one in force."""
        recipe = self._recipes.setdefault(service, Recipe(Lifetime.SINGLETON, instance=instance))
        return instance if recipe.factory else recipe.instance

    def validate(self, problems: Problems) -> None:
        for service in self._recipes:
            with problems.collect():
                self._provider(service)

    def new_scope(self) -> Scope:
        return Scope(self.keeper)

    def get(self, service: Callable[..., T]) -> T:
        """A service that needs no scope and no waiting."""
        return self._unscoped(service).build_now(self.root)  # type: ignore[no-any-return]

    async def resolve(self, service: Callable[..., T]) -> T:
        """A service that needs no scope. What it holds open is closed with the host."""
        return await self._unscoped(service).build(self.root)  # type: ignore[no-any-return]

    def constructor(self, factory: Callable[..., Any]) -> Transient:
        """Plan how to call a class or factory, registered or not, with injected arguments."""
        if inspect.isabstract(factory) or getattr(factory, "_is_protocol", False):
            raise ConfigurationError(
                f"{name_of(factory)} is abstract; name a class that implements it"
            )
        signature = read_signature(factory)
        problems = Problems()
        arguments = []
        for parameter in signature.parameters:
            with problems.collect():
                arguments.append(self.argument(factory, parameter))
        problems.raise_all()
        returns = factory if isinstance(factory, type) else signature.returns
        return Transient(factory, signature.parameters, arguments, returns)

    def argument(self, owner: Any, parameter: Parameter) -> Provider:
        """Plan the injection of one parameter of ``owner``."""
        if parameter.type in self._recipes:
            return self._provider(parameter.type)
        if parameter.type is logging.Logger:
            return Provider(_logger_of(owner))
        if parameter.default is not UNDECLARED:
            return Provider(parameter.default)
        if parameter.optional:
            return Provider(None)
        raise ConfigurationError(
            f"{name_of(owner)}: parameter {parameter.name!r} needs {name_of(parameter.type)}, "
            f"{_remedy(parameter.type)}"
        )

    def registered_or_built(self, cls: type) -> Provider:
        return self._provider(cls) if cls in self._recipes else self.constructor(cls)

    def _unscoped(self, service: Any) -> Provider:
        if service not in self._recipes:
            raise NotConfigured(f"nothing provides {name_of(service)}, {_remedy(service)}")
        provider = self._provider(service)
        if provider.scoped_through:
            raise InvalidOperation(
                f"{provider.scoped_through} is scoped, so it exists only inside a handler"
            )
        return provider

    def _provider(self, service: Any) -> Provider:
        if service in self._planning:
            cycle = self._planning[self._planning.index(service) :]
            first = min(range(len(cycle)), key=lambda index: name_of(cycle[index]))
            names = " -> ".join(map(name_of, cycle[first:] + cycle[: first + 1]))
            raise ConfigurationError(f"services depend on each other in a cycle: {names}")
        if service not in self._providers:
            self._planning.append(service)
            try:
                self._providers[service] = self._plan(name_of(service), self._recipes[service])
            finally:
                self._planning.pop()
        return self._providers[service]

    def _plan(self, name: str, recipe: Recipe) -> Provider:
        if recipe.factory is None:
            return Provider(recipe.instance)
        maker = self.constructor(recipe.factory)
        if recipe.lifetime is Lifetime.TRANSIENT:
            return maker
        if recipe.lifetime is Lifetime.SCOPED:
            return _Scoped(name, maker)
        if maker.scoped_through:
            raise ConfigurationError(
                f"singleton {name} would keep the scoped service {maker.scoped_through} past its "
                f"scope; make {name} scoped, or {maker.scoped_through} a singleton"
            )
        return _Singleton(maker, self)


def _logger_of(owner: Any) -> logging.Logger:
    while isinstance(owner, functools.partial):
        owner = owner.func
    named = owner if hasattr(owner, "__qualname__") else type(owner)
    return logging.getLogger(f"{named.__module__}.{name_of(named)}")


def is_framework_service(service: Any) -> bool:
    """Whether ``service`` is a class of ours that a role brings, and so never a message."""
    return hasattr(service, "__zlink_needs__")


def _remedy(service: Any) -> str:
    if is_framework_service(service):
        return f"which exists only with {service.__zlink_needs__}"
    return "which is not registered; add it with options.services()"
