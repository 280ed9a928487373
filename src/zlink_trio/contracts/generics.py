"""Follows type variables through the bases of a generic class."""

from __future__ import annotations

import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar


def substituted(hint: Any, bound: Mapping[Any, Any]) -> Any:
    """``hint`` with the type variables in ``bound`` filled in."""
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    if typing.get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(bound.get(variable, variable) for variable in variables)]
    return hint


def type_arguments(tp: Any) -> Iterator[tuple[type, dict[Any, Any]]]:
    """Each class that ``tp`` derives from, with what its type variables stand for."""
    cls = typing.get_origin(tp) or tp
    bound = dict(zip(getattr(cls, "__parameters__", ()), typing.get_args(tp), strict=False))
    yield cls, bound
    for base in vars(cls).get("__orig_bases__", getattr(cls, "__bases__", ())):
        if typing.get_origin(base) not in (typing.Generic, typing.Protocol):
            yield from type_arguments(substituted(base, bound))
