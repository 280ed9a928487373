"""Builds an instance without calling a generated ``__init__`` that would only store its arguments.

A frozen class stores each field through ``object.__setattr__``, which costs more than parsing and
checking it. Any class with code of its own in the way is built by calling it.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any, Generic

import attrs

from zlink_trio.codecs.shapes import Record
from zlink_trio.codecs.source import Generator

_HOOKS = ("__attrs_pre_init__", "__attrs_post_init__", "__post_init__")


def can_assemble(record: Record) -> bool:
    """Whether ``assemble`` gives what the constructor would, validators aside."""
    return _only_stores(record) and (
        _is_writable(record.cls) or _uses_dict(record) or _draft_class(record.cls) is not None
    )


def assemble(code: Generator, record: Record, values: Mapping[str, str]) -> str:
    """Emit the building of an instance from the variables in ``values``."""
    cls = record.cls
    if not _is_writable(cls) and not _uses_dict(record):
        result = code.assign(f"{code.constant(_draft_class(cls))}()")
        for name, value in (*values.items(), ("__class__", code.constant(cls))):
            code.line(f"{result}.{name} = {value}")
        return result
    result = code.assign(f"{code.constant(object.__new__)}({code.constant(cls)})")
    space = None if _is_writable(cls) else code.assign(f"{result}.__dict__")
    for name, value in values.items():
        code.line(f"{space}[{name!r}] = {value}" if space else f"{result}.{name} = {value}")
    return result


def _only_stores(record: Record) -> bool:
    cls: Any = record.cls
    if cls.__new__ is not object.__new__ or type(cls) is not type:
        return False
    if any(hasattr(cls, name) for name in _HOOKS):
        return False
    init = getattr(vars(cls).get("__init__"), "__code__", None)
    if init is None or "_attrs_cached_hash" in (*init.co_names, *init.co_consts):
        return False
    if attrs.has(cls):
        generated = init.co_filename.startswith("<attrs generated") and not any(
            a.converter or getattr(a.default, "takes_self", False) for a in attrs.fields(cls)
        )
    else:
        generated = init.co_filename == "<string>"
    return generated and all(
        field.parameter and (_is_slot(cls, field.name) or not _is_descriptor(cls, field.name))
        for field, _ in record.fields
    )


def _is_slot(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name, None), types.MemberDescriptorType)


def _is_descriptor(cls: type, name: str) -> bool:
    return inspect.isdatadescriptor(inspect.getattr_static(cls, name, None))


def _is_writable(cls: Any) -> bool:
    return cls.__setattr__ is object.__setattr__


def _sets_directly(cls: Any) -> bool:
    """Whether the generated ``__init__`` goes around the class's ``__setattr__``."""
    if attrs.has(cls):
        return "_cached_setattr_get" in cls.__init__.__code__.co_names
    return bool(cls.__dataclass_params__.frozen)


def _uses_dict(record: Record) -> bool:
    cls = record.cls
    in_slots = any(_is_slot(cls, field.name) for field, _ in record.fields)
    return cls.__dictoffset__ != 0 and not in_slots and _sets_directly(cls)


@functools.cache
def _draft_class(cls: type) -> type | None:
    """A subclass without the guard against writing, whose instances can become ``cls``."""
    # Not where anyone may be counting subclasses.
    watched = any("__init_subclass__" in vars(b) for b in cls.__mro__ if b not in (object, Generic))
    if watched or cls.__subclasses__() or not _sets_directly(cls):
        return None
    unguarded = {name: vars(object)[name] for name in ("__init__", "__setattr__", "__delattr__")}
    return type(f"_{cls.__name__}Draft", (cls,), {"__slots__": (), **unguarded})
