"""Builds an instance without calling a generated ``__init__`` that would only store its arguments.

A frozen class stores each field through ``object.__setattr__``, which costs more than parsing and
checking it. The shortcut is taken only if every name in the ``__init__`` is one that we know. So a
class with a hook, a converter or anything that a later attrs may add is built by calling it.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any, Generic

from zlink_trio.codecs.fields import Field
from zlink_trio.codecs.shapes import Record
from zlink_trio.codecs.source import Generator

# What attrs and dataclasses use to store a field, and attrs to decide on validating.
_PLUMBING = frozenset(
    {"_cached_setattr_get", "__setattr__", "__dict__", "NOTHING", "_config", "_run_validators"}
)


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
    init = getattr(vars(cls).get("__init__"), "__code__", None)
    if init is None or not _is_generated(init):
        return False
    used = {*init.co_names, *(text for text in init.co_consts if isinstance(text, str))}
    return used <= _PLUMBING.union(*(_names_for(field) for field, _ in record.fields)) and all(
        field.parameter and (_is_slot(cls, field.name) or not _is_descriptor(cls, field.name))
        for field, _ in record.fields
    )


def _is_generated(init: types.CodeType) -> bool:
    by_dataclasses = init.co_qualname == "__create_fn__.<locals>.__init__"
    return by_dataclasses or init.co_filename.startswith("<attrs generated")


def _names_for(field: Field) -> Iterator[str]:
    """The names in a generated ``__init__`` for the steps that the reader repeats."""
    yield field.name
    if field.factory:
        yield f"__attr_factory_{field.name}"
    if field.attribute and field.attribute.validator:
        yield from (f"__attr_validator_{field.name}", f"__attr_{field.name}")


def _is_slot(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name, None), types.MemberDescriptorType)


def _is_descriptor(cls: type, name: str) -> bool:
    return inspect.isdatadescriptor(inspect.getattr_static(cls, name, None))


def _is_writable(cls: Any) -> bool:
    return cls.__setattr__ is object.__setattr__


def _sets_directly(cls: Any) -> bool:
    """Whether the generated ``__init__`` goes around the class's ``__setattr__``."""
    return all(step.opname != "STORE_ATTR" for step in dis.get_instructions(cls.__init__))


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
