"""Generates the strict conversion from parsed data to typed values."""

from __future__ import annotations

import inspect

from zlink_trio.codecs import checks
from zlink_trio.codecs.construction import assemble, can_assemble
from zlink_trio.codecs.fields import is_typed_dict
from zlink_trio.codecs.scalars import INT_AS_TEXT
from zlink_trio.codecs.shapes import (
    INT_RANGE,
    MAX_INT,
    MIN_INT,
    Anything,
    Choice,
    Converted,
    Entries,
    Items,
    OneOf,
    Plain,
    Record,
    Row,
    Shape,
    kinds,
    wanted,
)
from zlink_trio.codecs.source import Generator, Path
from zlink_trio.codecs.unions import branches


def _can_collide(shape: Shape) -> bool:
    """Whether a sender could pick many values with one hash, as among UUIDs or tuples."""
    return not (isinstance(shape, Plain | Choice) or shape is INT_AS_TEXT)


class Reader(Generator):
    """``exclusive`` data is fresh from the JSON parser: nobody else holds it, and it has no NaN.

    Only a ``trusting`` reader lets the data set a field that the constructor does not take.
    ``wide`` data may hold integers beyond 64 bits.
    """

    def __init__(self, *, exclusive: bool, trusting: bool = True, wide: bool = False) -> None:
        super().__init__(exclusive=exclusive)
        self._trusting = trusting
        self._wide = wide

    def inline(self, shape: Shape, value: str, path: Path) -> str:
        match shape:
            case Anything():
                if self.exclusive:
                    return value
                return self.call(self.constant(checks.plain_copy), value, path)
            case Plain():
                return self._plain(shape, value, path)
            case Converted():
                if isinstance(shape.wire, Plain) and shape.wire.cls is str:
                    self._expect(shape, value, path)
                else:
                    value = self.emit(shape.wire, value, path)
                return self.convert(shape, shape.read, value, path)
            case Choice():
                return self._choice(shape, value, path)
            case Items():
                self._expect(shape, value, path)
                items = self.each_item(shape, value, path)
                if shape.cls in (set, frozenset) and _can_collide(shape.item):
                    self.call(self.constant(checks.spread), items, path)
                return self._collect(shape, value, items, path)
            case Entries():
                self._expect(shape, value, path)
                if _can_collide(shape.key):
                    with self.block(f"if len({value}) > {checks.MAX_SAME_HASH}"):
                        keys = self.each_item(Items(list, shape.key), value, path)
                        self.call(self.constant(checks.spread), keys, path)
                return self._collect(shape, value, self.each_entry(shape, value, path), path)
            case Row():
                misfit = f"type({value}) is not list or len({value}) != {len(shape.items)}"
                self.refuse_if(misfit, f"expected {wanted(shape)}", path)
                build = "" if shape.cls is tuple else self.constant(shape.cls)
                return self.assign(f"{build}({self.each_place(shape, value, path)})")
            case Record():
                self._expect(shape, value, path)
                if is_typed_dict(shape.cls):
                    return self._typed_dict(shape, value, path)
                return self._instance(shape, value, path)
            case OneOf():
                return self._union(shape, value, path)

    def _expect(self, shape: Shape, value: str, path: Path) -> None:
        (kind,) = kinds(shape)
        misfit = f"type({value}) is not {self.constant(kind)}"
        self.refuse_if(misfit, f"expected {wanted(shape)}", path)

    def _plain(self, shape: Plain, value: str, path: Path) -> str:
        if shape.cls is float:
            return self.finite(value, path, known_finite=self.exclusive)
        if shape.cls is int:
            why = ", ".join((f"{self.constant(checks.not_int)}({value})", *path))
            self.line(f"if type({value}) is not int: raise Invalid({why})")
            if self._wide:
                self.refuse_if(f"not {MIN_INT} <= {value} <= {MAX_INT}", INT_RANGE, path)
        else:
            self._expect(shape, value, path)
        return value

    def _choice(self, shape: Choice, value: str, path: Path) -> str:
        # Keyed by type too, because True == 1 == 1.0.
        tables: dict[type, dict[object, object]] = {}
        for wire, member in shape.options:
            tables.setdefault(type(wire), {})[wire] = member
        if float in tables:
            tables[int] = tables[float] | tables.get(int, {})
        lookup = f"{self.constant(tables)}[type({value})][{value}]"
        return self.attempt(lookup, "KeyError", f"expected {wanted(shape)}", path)

    def _collect(self, shape: Items | Entries, value: str, result: str, path: Path) -> str:
        if shape.cls in (list, dict) and (self.exclusive or result != value):
            return result
        if isinstance(shape, Items) and (maxlen := shape.maxlen) is not None:
            self.refuse_if(f"len({result}) > {maxlen}", f"expected at most {maxlen} items", path)
            result += f", {maxlen}"
        if isinstance(shape, Entries) and shape.default_factory:
            result = f"{self.constant(shape.default_factory)}, {result}"
        build = f"{self.constant(shape.cls)}({result})"
        return self.attempt(build, "TypeError", "expected items that a set can hold", path)

    def _required(self, value: str, key: str, path: Path) -> str:
        return self.attempt(f"{value}[{key!r}]", "KeyError", "is required", (*path, repr(key)))

    def _typed_dict(self, shape: Record, value: str, path: Path) -> str:
        result = self.assign("{}")
        for field, inner in shape.fields:
            key = field.wire_name
            with self.block("if True" if field.required else f"if {key!r} in {value}"):
                item = self.emit(inner, self._required(value, key, path), (*path, repr(key)))
                self.line(f"{result}[{field.name!r}] = {item}")
        return result

    def _instance(self, shape: Record, value: str, path: Path) -> str:
        arguments: dict[str, str] = {}
        direct = can_assemble(shape)
        for field, inner in shape.fields:
            key, inside = field.wire_name, (*path, repr(field.wire_name))
            if field.required:
                arguments[field.name] = self.emit(inner, self._required(value, key, path), inside)
            elif field.parameter:
                with self.block(f"if {key!r} in {value}"):
                    item = self.emit(inner, self.assign(f"{value}[{key!r}]"), inside)
                if direct and field.factory:
                    self.line(f"else: {item} = {self.constant(field.factory)}()")
                else:
                    # The signature's default, be it a value or the mark that calls a factory.
                    self.line(f"else: {item} = {self.constant(field.parameter.default)}")
                arguments[field.name] = item
        if direct:
            result = assemble(self, shape, arguments)
            for field, _ in shape.fields:
                self.validate(shape, field, result, arguments[field.name], path)
            return result
        result = self._construct(shape, arguments, path)
        for field, inner in shape.fields:
            if self._trusting and not field.parameter:
                key = field.wire_name
                with self.block(f"if {key!r} in {value}"):
                    item = self.emit(inner, self.assign(f"{value}[{key!r}]"), (*path, repr(key)))
                    self.line(f"object.__setattr__({result}, {field.name!r}, {item})")
                    self.validate(shape, field, result, item, path)
        return result

    def _construct(self, shape: Record, arguments: dict[str, str], path: Path) -> str:
        by_parameter = {f.parameter.name: arguments[f.name] for f, _ in shape.fields if f.parameter}
        # By position where the code itself allows it, since that is the faster call.
        code = getattr(inspect.getattr_static(shape.cls, "__init__"), "__code__", None)
        passed = []
        for name in code.co_varnames[1 : code.co_argcount] if code else ():
            if name not in by_parameter:
                break
            passed.append(by_parameter.pop(name))
        passed += [f"{name}={argument}" for name, argument in by_parameter.items()]
        result = self.variable()
        values = ", ".join(f"{name!r}: {argument}" for name, argument in arguments.items())
        call = f"{result} = {self.constant(shape.cls)}({', '.join(passed)})"
        self.users_code(call, shape, f"{{{values}}}", path)
        return result

    def _union(self, shape: OneOf, value: str, path: Path) -> str:
        result, keyword = self.variable(), "if"
        choices = branches(shape)
        for branch in choices:
            tests, subject = [f"type({value}) is {self.constant(branch.kind)}"], value
            if branch.key is not None:
                tests.append(f"{branch.key!r} in {value}")
                subject = f"{value}[{branch.key!r}]"
            if branch.values is not None:
                tests.append(f"{subject} in {self.constant(branch.values)}")
            with self.block(f"{keyword} {' and '.join(tests)}"):
                self.line(f"{result} = {self.emit(branch.member, value, path)}")
            keyword = "elif"
        if tagged := [branch for branch in choices if branch.key is not None and branch.values]:
            tags = ", ".join(repr(tag) for branch in tagged for tag in branch.values or ())
            refusal = self.refusal(f"expected one of {tags}", (*path, repr(tagged[0].key)))
            self.line(f"elif type({value}) is dict: {refusal}")
        self.line(f"else: {self.refusal(f'expected {wanted(shape)}', path)}")
        return result
