"""Attributes that an instance has before its constructor runs, such as ``context``."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Self

from zlink_trio.hosting.container import Provider
from zlink_trio.hosting.scopes import Scope

_building: ContextVar[tuple[type, dict[str, Any]] | None] = ContextVar("zlink_preset", default=None)


class Preset:
    """The base of the classes that ``build`` makes."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if (building := _building.get()) is not None and building[0] is cls:
            for name, value in building[1].items():
                setattr(self, name, value)
        return self


async def build(cls: type, constructor: Provider, scope: Scope, attributes: dict[str, Any]) -> Any:
    """Make a ``cls`` whose constructor can already use ``attributes``."""
    outer = _building.set((cls, attributes))
    try:
        return await constructor.build(scope)
    finally:
        _building.reset(outer)
