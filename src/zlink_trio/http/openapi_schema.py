"""JSON Schema for the shapes that the codec reads and writes."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from zlink_trio.codecs.fields import Field, type_name
from zlink_trio.codecs.json import JsonTypeCodec
from zlink_trio.codecs.shapes import (
    Anything,
    Choice,
    Converted,
    Entries,
    Items,
    NoneType,
    OneOf,
    Plain,
    Record,
    Row,
    Shape,
    kinds,
    present,
)
from zlink_trio.contracts.errors import ProtocolError

Schema = dict[str, Any]

_TYPES = {NoneType: "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_BOUNDS = {">=": "minimum", ">": "exclusiveMinimum", "<=": "maximum", "<": "exclusiveMaximum"}
_LENGTHS = {str: "Length", list: "Items", dict: "Properties"}


class Schemas:
    """Gives the schema of a shape, and collects each class once in ``components``."""

    def __init__(self) -> None:
        self.components: dict[str, Schema] = {}
        self._names: dict[Any, str] = {}

    def of(self, shape: Shape) -> Schema:
        match shape:
            case Anything():
                return {}
            case Plain():
                return {"type": _TYPES[shape.cls]}
            case Converted():
                return self.of(shape.wire) | dict(shape.schema)
            case Choice():
                types = [_TYPES[kind] for kind in kinds(shape)]
                values = [wire for wire, _ in shape.options]
                return {"type": types[0] if len(types) == 1 else types, "enum": values}
            case Items():
                return {"type": "array", "items": self.of(shape.item)}
            case Row():
                places = [self.of(item) for item in shape.items]
                schema = {"type": "array", "minItems": len(places), "maxItems": len(places)}
                return schema | ({"prefixItems": places} if places else {})
            case Entries():
                keys = self.of(shape.key)
                schema = {"type": "object", "additionalProperties": self.of(shape.value)}
                return schema | ({"propertyNames": keys} if keys != {"type": "string"} else {})
            case OneOf():
                return {"anyOf": [self.of(member) for member in shape.members]}
            case Record():
                return self._reference(shape)

    def of_field(self, field: Field, shape: Shape) -> Schema:
        """With the field's default, and what its attrs validators demand."""
        schema = self.of(shape)
        if field.attribute:
            schema |= dict(_constraints(field.attribute.validator, present(shape)))
        # A factory is not called: its value, such as a new id, is no constant.
        if field.parameter and not field.required and not field.factory:
            try:
                schema["default"] = JsonTypeCodec[Any](shape).unstructure(field.parameter.default)
            except ProtocolError:
                return schema
        return schema

    def of_fields(self, fields: list[tuple[Field, Shape]]) -> Schema:
        properties = {field.wire_name: self.of_field(field, shape) for field, shape in fields}
        required = [field.wire_name for field, _ in fields if field.required]
        return {"type": "object", "properties": properties} | (
            {"required": required} if required else {}
        )

    def _reference(self, record: Record) -> Schema:
        if record.tp not in self._names:
            short = re.sub(r"[\w.<>]+\.", "", type_name(record.tp))
            stem = re.sub(r"[^A-Za-z0-9_]+", "_", short).strip("_") or "Message"
            name = self._names[record.tp] = unused_name(stem, self.components)
            schema = self.components[name] = {"title": short}
            if text := own_docstring(record.cls):
                schema["description"] = text
            schema |= self.of_fields(record.fields)
        return {"$ref": f"#/components/schemas/{self._names[record.tp]}"}


def unused_name(stem: str, taken: Any) -> str:
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def own_docstring(thing: Any) -> str:
    text = getattr(thing, "__doc__", None) or ""
    # A dataclass without one is given its signature.
    generated = isinstance(thing, type) and text.startswith(f"{thing.__name__}(")
    return "" if generated else inspect.cleandoc(text)


def _constraints(validator: Any, shape: Shape) -> Iterator[tuple[str, Any]]:
    """Read attrs' own validators. Others are still enforced, but cannot be described."""
    if not type(validator).__module__.startswith("attr."):
        return
    for inner in getattr(validator, "_validators", ()):
        yield from _constraints(inner, shape)
    if type(validator).__name__ == "_OptionalValidator":
        yield from _constraints(validator.validator, shape)
    if isinstance(shape, Converted) or len(kinds(shape)) != 1:
        return
    (kind,) = kinds(shape)
    if getattr(validator, "compare_op", None) in _BOUNDS and type(validator.bound) in (int, float):
        yield _BOUNDS[validator.compare_op], validator.bound
    for end in ("min", "max"):
        if hasattr(validator, f"{end}_length") and kind in _LENGTHS:
            yield end + _LENGTHS[kind], getattr(validator, f"{end}_length")
    if isinstance(shape, Plain) and type(validator).__name__ == "_InValidator":
        options = validator.options
        if isinstance(options, list | tuple) and all(type(o) in _TYPES for o in options):
            yield "enum", list(options)
    if hasattr(validator, "match_func") and validator.pattern.flags == re.UNICODE:
        form = {"fullmatch": "^(?:{})$", "match": "^(?:{})"}.get(validator.match_func.__name__)
        yield "pattern", (form or "{}").format(validator.pattern.pattern)
