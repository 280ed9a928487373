"""An object's ``state`` to and from JSON, across versions of the application's code."""

from __future__ import annotations

import inspect
import logging
import types
import typing
from typing import Any

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.construction import can_assemble
from zlink_trio.codecs.fields import fields_of, has_fields
from zlink_trio.codecs.json import dump_exactly, parse_exactly
from zlink_trio.codecs.shapes import Choice, Entries, Items, OneOf, Plain, Record, Shape, present
from zlink_trio.contracts import (
    CapacityExceeded,
    ConfigurationError,
    DataLost,
    InternalFailure,
    ProtocolError,
)
from zlink_trio.hosting.signatures import name_of
from zlink_trio.objects.records import join_image, label
from zlink_trio.objects.strays import Strays

log = logging.getLogger("zlink.objects")


class StateTooLarge(CapacityExceeded):
    """The state is over its factory's ``max_state_bytes``."""


def state_type(cls: type) -> Any:
    """The type that ``cls`` annotates its ``state`` with, or ``None``."""
    for owner in cls.__mro__:
        annotations = getattr(owner, "__annotations__", {}) if owner is not object else {}
        if "state" in annotations:
            space = {"__annotations__": {"state": annotations["state"]}}
            holder = type("Holder", (), space | {"__module__": owner.__module__})
            try:
                return typing.get_type_hints(holder, None, dict(vars(owner)))["state"]
            except NameError as error:
                raise ConfigurationError(
                    f"{name_of(cls)}.state: {error}; define that class at module level"
                ) from None
    return None


class StateFormat:
    """The state of one class of Spot or actor."""

    def __init__(self, owner: Any, state: Any, codecs: Codecs, max_bytes: int) -> None:
        where = f"{name_of(owner)}.state"
        if not has_fields(state):
            raise ConfigurationError(f"{where} must be an attrs class or a dataclass")
        if required := [field.name for field in fields_of(state) if field.required]:
            raise ConfigurationError(
                f"{where} is built with its defaults: give one to {', '.join(required)}"
            )
        self.version: int = owner.state_version
        if type(self.version) is not int or self.version < 1:
            raise ConfigurationError(f"{name_of(owner)}.state_version must be an int from 1 up")
        _check_declarations(owner, state)
        self.new = state
        self.usual_header = join_image({"version": self.version}, b"")
        self._owner = owner
        self._codecs = codecs
        self._codec = codecs.json(state)
        self._max_bytes = max_bytes
        self._always_reads_back = _is_inert(self._codec.shape, ())

    def read(self, key: str, version: int, text: bytes) -> tuple[Any, Strays | None]:
        """Build state from stored or moved JSON, or raise ``DataLost``."""
        if version > self.version:
            raise DataLost(
                f"the state of {label(key)} has version {version}, and this code knows only "
                f"{self.version}"
            )
        try:
            if version < self.version:
                text = self._migrate(version, text)
            state = self._codec.decode(text)
            if self._codec.encode(state) == text:
                return state, None
            strays = Strays(
                self._codecs, state, parse_exactly(text), self._codec.unstructure(state)
            )
        except ProtocolError as error:
            raise DataLost(f"the state of {label(key)} will not load", detail=str(error)) from error
        except Exception as error:
            log.exception("the state of %s will not load", label(key))
            raise DataLost(f"the state of {label(key)} will not load") from error
        return state, strays or None

    def _migrate(self, version: int, text: bytes) -> bytes:
        data = object.__new__(self._owner).migrate_state(version, parse_exactly(text))
        if data is None:
            raise ProtocolError("migrate_state must return the data")
        return self._codecs.json(Any).encode(data)

    def write(self, key: str, state: Any, strays: Strays | None) -> bytes:
        try:
            text = self._codec.encode(state)
            if strays:
                data = self._codec.unstructure(state)
                strays.graft(state, data)
                text = dump_exactly(data)
        except ProtocolError as error:
            raise _unsavable(key, error) from error
        if len(text) > self._max_bytes:
            raise StateTooLarge(
                f"the state of {label(key)} takes {len(text)} bytes, over its max_state_bytes of "
                f"{self._max_bytes}"
            )
        return text

    def verify(self, key: str, image: bytes) -> None:
        """Make sure that an image reads back, where the application's own code might refuse it."""
        if self._always_reads_back:
            return
        try:
            self._codec.decode(image.partition(b"\n")[2])
        except Exception as error:
            raise _unsavable(key, error) from error


def _check_declarations(owner: Any, state: Any) -> None:
    """Refuse what looks as if it were kept or used, and would not be."""
    name = name_of(owner)
    if inspect.iscoroutinefunction(owner.migrate_state):
        raise ConfigurationError(f"{name}.migrate_state must be a plain def")
    if isinstance(given := getattr(owner, "state", None), state) and given != state():
        raise ConfigurationError(
            f"{name}.state starts from the defaults of {name_of(state)}, not from the value in the "
            "class body: change those, or set it in on_create"
        )
    plain = (bool, int, float, str, bytes, list, dict, set, types.NoneType)
    values = [n for n, value in vars(state).items() if n[0] != "_" and type(value) in plain]
    if values and not fields_of(state):
        raise ConfigurationError(
            f"{name_of(state)} has no fields, so none of {name}.state would be kept: annotate "
            f"{', '.join(values)}"
        )


def _is_inert(shape: Shape, outer: tuple[Shape, ...]) -> bool:
    """Whether reading checks no more than writing did: it runs no user code, at a fixed depth."""
    match shape:
        case Plain() | Choice():
            return True
        case Items():
            return _is_inert(shape.item, outer)
        case Entries():
            return isinstance(shape.key, Plain) and _is_inert(shape.value, outer)
        case OneOf():
            return present(shape) is not shape and _is_inert(present(shape), outer)
        case Record() if shape not in outer and can_assemble(shape):
            return all(
                not (field.attribute and field.attribute.validator)
                and _is_inert(inner, (*outer, shape))
                for field, inner in shape.fields
            )
    return False


def _unsavable(key: str, error: Exception) -> InternalFailure:
    return InternalFailure(f"the state of {label(key)} cannot be saved", detail=str(error))
