"""Builds the Python functions that read and write one type.

A generated function checks and converts in straight-line code. It knows the path of every value
it touches, and computes that path only inside a ``raise``, so naming the field costs a valid
message nothing. Names from users' classes enter the source only as identifiers or through ``repr``.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zlink_trio.codecs import checks
from zlink_trio.codecs.base import Invalid, Key
from zlink_trio.codecs.fields import Field
from zlink_trio.codecs.shapes import Converted, Entries, Items, Record, Row, Shape

Path = tuple[str, ...]
"""The source of one expression for each step from the function's argument to a value."""

_MAX_INDENT = 9  # CPython compiles at most 20 nested blocks.
_MAX_INLINED_LINES = 400


class Generator(abc.ABC):
    """One direction of conversion. ``exclusive``: the result may share parts with the input."""

    def __init__(self, *, exclusive: bool) -> None:
        self.exclusive = exclusive
        self._globals: dict[str, Any] = {"Invalid": Invalid, "Key": Key, "position": _position}
        self._numbers = itertools.count()
        self._functions: dict[Shape, str] = {}
        self._pending: list[Shape] = []
        self._open: list[Shape] = []
        self._lines: list[str] = []
        self._indent = 0

    @abc.abstractmethod
    def inline(self, shape: Shape, value: str, path: Path) -> str:
        """Emit the code for the variable ``value``, and return the variable with the result."""

    def build(self, shape: Shape) -> Callable[[Any], Any]:
        """Compile the function for ``shape``."""
        entry = self._function(shape)
        while self._pending:
            current = self._pending.pop()
            self._lines, self._open = [], [current]
            with self.block(f"def {self._functions[current]}(value)"):
                self.line(f"return {self.inline(current, 'value', ())}")
            exec(compile("\n".join(self._lines), "<zlink_trio codec>", "exec"), self._globals)
        function: Callable[[Any], Any] = self._globals[entry]
        return function

    def emit(self, shape: Shape, value: str, path: Path) -> str:
        """Like ``inline``, but through a call where inlining would not end or not compile."""
        if isinstance(shape, Record | Items | Row | Entries) and (
            shape in self._open
            or self._indent > _MAX_INDENT
            or len(self._lines) > _MAX_INLINED_LINES
        ):
            return self.call(self._function(shape), value, path)
        self._open.append(shape)
        result = self.inline(shape, value, path)
        self._open.pop()
        return result

    def _function(self, shape: Shape) -> str:
        if shape not in self._functions:
            self._functions[shape] = self.variable()
            self._pending.append(shape)
        return self._functions[shape]

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, value: object) -> str:
        name = f"c{next(self._numbers)}"
        self._globals[name] = value
        return name

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    def assign(self, expression: str) -> str:
        name = self.variable()
        self.line(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._indent += 1
        start = len(self._lines)
        yield
        if len(self._lines) == start:
            self.line("pass")
        self._indent -= 1

    def refusal(self, reason: str, path: Path) -> str:
        return f"raise Invalid({', '.join((repr(reason), *path))}) from None"

    def refuse_if(self, condition: str, reason: str, path: Path) -> None:
        self.line(f"if {condition}: {self.refusal(reason, path)}")

    def attempt(self, expression: str, errors: str, reason: str, path: Path) -> str:
        """Evaluate ``expression``, and refuse the value if that raises ``errors``."""
        result = self.variable()
        self.line(f"try: {result} = {expression}")
        self.line(f"except {errors}: {self.refusal(reason, path)}")
        return result

    def call(self, function: str, arguments: str, path: Path) -> str:
        """Call a function that raises ``Invalid`` itself."""
        result = self.variable()
        self.line(f"try: {result} = {function}({arguments})")
        self.line(f"except Invalid as error: error.within({', '.join(path)}); raise")
        return result

    def convert(self, shape: Converted, function: object, value: str, path: Path) -> str:
        call = f"{self.constant(function)}({value})"
        return self.attempt(call, "Exception", f"expected {shape.expected}", path)

    def finite(self, value: str, path: Path, *, known_finite: bool) -> str:
        """A float from a float or an int. ``x - x`` is NaN, so true, for NaN and infinity."""
        result = self.assign(value)
        unusual = f"type({value}) is not float" + ("" if known_finite else f" or {value} - {value}")
        with self.block(f"if {unusual}"):
            self.line(f"{result} = {self.call(self.constant(checks.as_float), value, path)}")
        return result

    def users_code(self, statement: str, shape: Record, values: str, path: Path) -> None:
        """Run a statement in which a class may refuse the ``values`` of its fields."""
        arguments = ", ".join(("error", self.constant(shape), values, *path))
        self.line(f"try: {statement}")
        self.line(f"except Exception as error: raise {self.constant(checks.refused)}({arguments})")

    def validate(self, shape: Record, field: Field, owner: str, item: str, path: Path) -> None:
        if field.attribute and field.attribute.validator:
            validator, attribute = map(self.constant, (field.attribute.validator, field.attribute))
            self.users_code(f"{validator}({owner}, {attribute}, {item})", shape, "{}", path)

    def each_item(self, shape: Items, value: str, path: Path) -> str:
        """Convert every item into a list, or return ``value`` if the items stay as they are."""
        result, item = self.assign("[]"), self.variable()
        start = len(self._lines) - 1
        with self.block(f"for {item} in {value}"):
            converted = self.emit(shape.item, item, (*path, f"position({value}, {item})"))
            if converted != item:
                self.line(f"{result}.append({converted})")
        return result if converted != item else self._unchanged(value, start)

    def each_entry(self, shape: Entries, value: str, path: Path) -> str:
        """Convert every entry into a dict, or return ``value`` if they stay as they are."""
        result, key, item = self.assign("{}"), self.variable(), self.variable()
        start = len(self._lines) - 1
        with self.block(f"for {key}, {item} in {value}.items()"):
            inside = (*path, f"Key({key})")
            new_key, new_item = (
                self.emit(shape.key, key, inside),
                self.emit(shape.value, item, inside),
            )
            if changes := (new_key, new_item) != (key, item):
                self.line(f"{result}[{new_key}] = {new_item}")
        if new_key != key:
            self.refuse_if(f"len({result}) != len({value})", "two keys mean the same", path)
        return result if changes else self._unchanged(value, start)

    def _unchanged(self, value: str, start: int) -> str:
        """Drop the unused result at line ``start``, and its loop too if that checks nothing."""
        is_idle = self._lines[start + 2].strip() == "pass"
        del self._lines[start : None if is_idle else start + 1]
        return value

    def each_place(self, shape: Row, value: str, path: Path) -> str:
        """Convert the places of a row, and return the results with a comma after each."""
        results = [
            self.emit(item, self.assign(f"{value}[{index}]"), (*path, str(index)))
            for index, item in enumerate(shape.items)
        ]
        return "".join(f"{result}, " for result in results)


def _position(items: Iterable[object], item: object) -> int:
    return next((index for index, other in enumerate(items) if other is item), 0)
