"""The fields of attrs classes, dataclasses and TypedDicts, in one form."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, NotRequired, Required

import attrs

from zlink_trio.contracts.errors import ConfigurationError
from zlink_trio.contracts.generics import substituted, type_arguments
from zlink_trio.contracts.messages import wire_name


@attrs.frozen
class Field:
    name: str
    wire_name: str
    type: Any
    required: bool
    parameter: inspect.Parameter | None = None
    """The constructor's parameter; ``None`` in a TypedDict and for ``init=False``."""
    attribute: attrs.Attribute[Any] | None = None
    factory: Callable[[], Any] | None = None


def has_fields(tp: Any) -> bool:
    """Whether ``fields_of`` takes ``tp``."""
    cls = typing.get_origin(tp) or tp
    return isinstance(cls, type) and (
        attrs.has(cls) or dataclasses.is_dataclass(cls) or is_typed_dict(cls)
    )


@attrs.frozen
class _Frozen:
    """All frozen attrs classes share one ``__setattr__``."""


def is_frozen_attrs(cls: type) -> bool:
    return inspect.getattr_static(cls, "__setattr__") is vars(_Frozen)["__setattr__"]


def is_typed_dict(cls: type) -> bool:
    return issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def fields_of(tp: Any) -> tuple[Field, ...]:
    """The fields of a class, or of a generic one with its arguments, such as ``Page[Room]``."""
    cls = typing.get_origin(tp) or tp
    if not has_fields(cls):
        raise ConfigurationError(f"{type_name(tp)} is neither an attrs class nor a dataclass")
    hints = hints_of(tp, _field_names(cls))
    fields = tuple(_keys(cls, hints) if is_typed_dict(cls) else _attributes(cls, hints))
    spelled: dict[str, Field] = {}
    for field in fields:
        if (first := spelled.setdefault(field.wire_name, field)) is not field:
            raise ConfigurationError(
                f"{cls.__name__}.{first.name} and {cls.__name__}.{field.name} are both spelled "
                f"{field.wire_name!r} on the wire: rename one"
            )
    return fields


def type_name(tp: Any) -> str:
    return tp.__name__ if isinstance(tp, type) else repr(tp).replace("typing.", "")


def _field_names(cls: Any) -> Collection[str]:
    if attrs.has(cls):
        return attrs.fields_dict(cls)
    if is_typed_dict(cls):
        return inspect.get_annotations(cls)
    return {field.name for field in dataclasses.fields(cls)}


def hints_of(tp: Any, wanted: Collection[str]) -> dict[str, Any]:
    """The ``wanted`` annotations of a class, with quoted names and type variables resolved."""
    hints: dict[str, Any] = {}
    cls = typing.get_origin(tp) or tp
    arguments = dict(type_arguments(tp))
    for owner in reversed(cls.__mro__):
        try:
            if own := {k: v for k, v in inspect.get_annotations(owner).items() if k in wanted}:
                # One class at a time, so that a class defined in a function can name itself.
                space = {"__annotations__": own, "__module__": owner.__module__}
                names = {p.__name__: p for p in (owner, *getattr(owner, "__type_params__", ()))}
                nested = {k: v for k, v in vars(owner).items() if isinstance(v, type)}
                found = typing.get_type_hints(
                    type("Holder", (), space), None, nested | names, include_extras=True
                )
                bound = arguments.get(owner, {})
                hints |= {name: substituted(hint, bound) for name, hint in found.items()}
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise ConfigurationError(
                f"{owner.__name__}: an annotation cannot be resolved ({error}): define or import "
                "the type at the top level of the module"
            ) from error
    return hints


def _keys(cls: Any, hints: dict[str, Any]) -> Iterator[Field]:
    for name, hint in hints.items():
        required = name in cls.__required_keys__
        if (origin := typing.get_origin(hint)) in (Required, NotRequired):
            required, hint = origin is Required, typing.get_args(hint)[0]
        yield Field(name, wire_name(cls, name), hint, required)


def _factory(default: Any) -> Any:
    is_factory = type(default) is attrs.Factory and not default.takes_self
    return default.factory if is_factory else None


def _attributes(cls: Any, hints: dict[str, Any]) -> Iterator[Field]:
    parameters = dict(list(inspect.signature(cls.__init__).parameters.items())[1:])
    declared: list[tuple[str, str, Any, Any]]
    if attrs.has(cls):
        declared = [(a.name, a.alias, a, _factory(a.default)) for a in attrs.fields(cls)]
    else:
        declared = [(f.name, f.name, None, f.default_factory) for f in dataclasses.fields(cls)]
    for name, alias, attribute, factory in declared:
        hint = hints.get(name, attribute and attribute.type)
        if hint is None:
            raise ConfigurationError(f"{cls.__name__}.{name} has no type: annotate it")
        parameter = parameters.pop(alias, None)
        required = parameter is not None and parameter.default is parameter.empty
        factory = factory if callable(factory) else None
        yield Field(name, wire_name(cls, alias), hint, required, parameter, attribute, factory)
    for other in parameters.values():
        if other.default is other.empty and other.kind not in (
            other.VAR_POSITIONAL,
            other.VAR_KEYWORD,
        ):
            raise ConfigurationError(
                f"{cls.__name__} cannot be built from its fields: make the constructor's "
                f"parameter {other.name!r} a field, or give it a default"
            )
