"""Where an application registers its services."""

from __future__ import annotations

import collections.abc
import contextlib
import enum
import functools
import inspect
import typing
from typing import Any, Self

import attrs

from zlink_trio.contracts import ConfigurationError
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.signatures import name_of, read_signature

_WRAPPERS = {
    collections.abc.AsyncGenerator,
    collections.abc.AsyncIterator,
    collections.abc.Awaitable,
    collections.abc.Generator,
    collections.abc.Iterator,
    contextlib.AbstractAsyncContextManager,
    contextlib.AbstractContextManager,
}


class Lifetime(enum.Enum):
    SINGLETON = "singleton"
    SCOPED = "scoped"
    TRANSIENT = "transient"


@attrs.frozen
class Recipe:
    """How to get one service: a ready ``instance``, or a ``factory`` to call."""

    lifetime: Lifetime
    factory: Any = None
    instance: Any = UNDECLARED


class Services:
    """The registry behind ``options.services()``.

    Each ``add_*`` takes a class, a factory whose return annotation names the service, or a type
    followed by the class, factory or (singletons only) instance that provides it. Parameters of
    classes and factories are injected. A factory may be async, and whatever is built is entered if
    it is a context manager and left when its scope ends.
    """

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._added: dict[Any, Recipe] = {}
        self._replaced: dict[Any, Recipe] = {}

    def add_singleton(self, service: Any, provider: Any = UNDECLARED) -> Self:
        """One for the host, built on first use. A lone instance is registered under its class."""
        return self._add(Lifetime.SINGLETON, service, provider)

    def add_scoped(self, service: Any, provider: Any = UNDECLARED) -> Self:
        """One for each message, HTTP request, session, Spot or actor."""
        return self._add(Lifetime.SCOPED, service, provider)

    def add_transient(self, service: Any, provider: Any = UNDECLARED) -> Self:
        """A new one wherever it is injected."""
        return self._add(Lifetime.TRANSIENT, service, provider)

    def replace(self, service: Any, provider: Any) -> Self:
        """Provide ``service`` another way, whether it is registered before or after this call.

        A class or factory takes over the lifetime of what it replaces.
        """
        self._replaced[service] = _recipe(Lifetime.SINGLETON, provider)
        return self

    def _recipes(self) -> dict[Any, Recipe]:
        recipes = dict(self._added)
        for service, recipe in self._replaced.items():
            if recipe.factory and service in recipes:
                recipe = attrs.evolve(recipe, lifetime=recipes[service].lifetime)
            recipes[service] = recipe
        return recipes

    def _add(self, lifetime: Lifetime, service: Any, provider: Any) -> Self:
        with self._problems.collect(f"add_{lifetime.value}"):
            if provider is UNDECLARED:
                service, provider = _provided_type(service), service
            if service in self._added:
                raise ConfigurationError(
                    f"{name_of(service)} is registered twice; keep one, or use replace()"
                )
            self._added[service] = _recipe(lifetime, provider)
        return self


def _is_factory(provider: Any) -> bool:
    return isinstance(provider, type | functools.partial) or inspect.isroutine(provider)


def _recipe(lifetime: Lifetime, provider: Any) -> Recipe:
    if inspect.isasyncgenfunction(provider):
        return Recipe(lifetime, contextlib.asynccontextmanager(provider))
    if inspect.isgeneratorfunction(provider):
        return Recipe(lifetime, contextlib.contextmanager(provider))
    if _is_factory(provider):
        return Recipe(lifetime, provider)
    if lifetime is not Lifetime.SINGLETON:
        raise ConfigurationError(
            f"an instance of {name_of(type(provider))} can only be a singleton; "
            "pass its class or a factory"
        )
    return Recipe(lifetime, instance=provider)


def _provided_type(provider: Any) -> Any:
    if isinstance(provider, type):
        return provider
    if not _is_factory(provider):
        return type(provider)
    returns = read_signature(provider).returns
    if returns is UNDECLARED:
        raise ConfigurationError(
            f"{name_of(provider)} has no return annotation; add one, or pass the type first"
        )
    return typing.get_args(returns)[0] if typing.get_origin(returns) in _WRAPPERS else returns
