"""Reads the annotations of handlers, constructors and factories."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

import attrs

from zlink_trio.contracts import ConfigurationError
from zlink_trio.contracts.messages import UNDECLARED


@attrs.frozen
class Parameter:
    name: str
    annotation: Any
    type: Any  # The annotation without its "| None".
    optional: bool
    default: Any
    keyword_only: bool


@attrs.frozen
class Signature:
    parameters: tuple[Parameter, ...]
    returns: Any


def name_of(thing: Any) -> str:
    """How error messages refer to a class, function or type."""
    if typing.get_origin(thing) is not None:
        return repr(thing)
    return str(getattr(thing, "__qualname__", None) or repr(thing)).rpartition("<locals>.")[2]


def is_async(function: Any) -> bool:
    """Whether calling ``function`` gives a coroutine, seen through decorators and partials."""
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, candidates))


def read_signature(target: Callable[..., Any], *, skip_self: bool = False) -> Signature:
    """Resolve the annotations of a function or of a class's constructor."""
    described = target
    if isinstance(target, type) and inspect.isfunction(target.__init__):  # type: ignore[misc]
        # Left to itself, inspect may describe a base class's __new__ instead.
        described, skip_self = target.__init__, True  # type: ignore[misc]
    try:
        declared = list(inspect.signature(described).parameters.values())[skip_self:]
    except ValueError:  # Built-in classes such as dict have no signature and need no arguments.
        return Signature((), UNDECLARED)
    hints = _hints(target)
    parameters = []
    for parameter in declared:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default = UNDECLARED if parameter.default is parameter.empty else parameter.default
        annotation = hints.get(parameter.name, UNDECLARED)
        if annotation is UNDECLARED and default is UNDECLARED:
            raise ConfigurationError(
                f"{name_of(target)}: parameter {parameter.name!r} needs a type annotation"
            )
        inner = _without_none(annotation)
        keyword_only = parameter.kind is parameter.KEYWORD_ONLY
        parameters.append(
            Parameter(
                parameter.name, annotation, inner, inner is not annotation, default, keyword_only
            )
        )
    return Signature(tuple(parameters), hints.get("return", UNDECLARED))


def _hints(target: Any) -> dict[str, Any]:
    function = target
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        function = function.__init__  # type: ignore[misc]
    elif not inspect.isroutine(function):
        function = type(function).__call__
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise ConfigurationError(
            f"{name_of(target)}: cannot resolve an annotation ({error}); define or import that "
            "type at module level, outside any TYPE_CHECKING block"
        ) from None


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [arm for arm in typing.get_args(annotation) if arm is not types.NoneType]
        if len(others) == 1:
            return others[0]
    return annotation
