"""Which of a handler's parameters take what from a request."""

from __future__ import annotations

import operator
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NewType

import attrs

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.shapes import Record, Row, Shape, kinds, parts, present
from zlink_trio.codecs.text import text_parser
from zlink_trio.contracts import ConfigurationError
from zlink_trio.contracts.messages import UNDECLARED, is_marked_message
from zlink_trio.hosting.handlers import Getter, only_message
from zlink_trio.hosting.signatures import Parameter, name_of

# A default of one of these types is the application's own setting, never a client's.
_SETTINGS = (UNDECLARED, Any, object, pathlib.Path)


@attrs.define
class Inputs:
    """Filled in by ``choose``, which the invoker calls."""

    method: str
    placeholders: Sequence[str]
    codecs: Codecs
    message: Parameter | None = None
    parameters_type: Any = None  # A class with a field for each parameter that the URL fills.

    def choose(
        self, name: str, left: list[Parameter]
    ) -> tuple[Parameter | None, Mapping[str, Getter]]:
        doubtful = [p for p in left if self._may_be_service(p)]
        left = [p for p in left if p not in doubtful]
        texts = [p for p in left if self._is_text(p)]
        in_url = [p for p in texts if self._is_in_url(p)]
        rest = [p for p in left if p not in in_url]
        self.message = (
            only_message(name, [p for p in rest if p not in texts])[0]
            or next(filter(is_required, rest), None)
            or self._optional_message(name, rest)
        )
        if doubtful and self.message is None:
            raise ConfigurationError(
                f"{name}: {doubtful[0].name!r} ({name_of(doubtful[0].type)}) could be an optional "
                "service or the client's input. For input, mark the class with @zl.packet(), or "
                "use a NewType's plain type; for a service, register it, or take it in the "
                "constructor of a handler class"
            )
        if texts and self.message and self._shape(self.message) is None:
            self.message = None  # More likely a service that is missing, as the invoker will say.
        if self.message is not None:
            self._refuse_queries_beside(name, self.message, texts)
        if in_url:
            fields = {p.name: _field(p) for p in in_url}
            self.parameters_type = attrs.make_class("Parameters", fields, kw_only=True)
        return self.message, {p.name: operator.attrgetter(f"_parameters.{p.name}") for p in in_url}

    def _shape(self, parameter: Parameter) -> Shape | None:
        """``None`` if no request can give it a value."""
        named = is_required(parameter) or parameter.name in self.placeholders
        if parameter.type in _SETTINGS and not named:
            return None
        try:
            return present(self.codecs.json(parameter.annotation).shape)
        except ConfigurationError:
            return None

    def _may_be_service(self, parameter: Parameter) -> bool:
        """``user: User | None`` also spells a service that is absent, which no client may set."""
        if is_required(parameter) or (shape := self._shape(parameter)) is None:
            return False
        if isinstance(parameter.type, NewType):
            return not (parameter.name in self.placeholders and self._is_text(parameter))
        classes = (part.cls for part in parts(shape) if isinstance(part, Record | Row))
        outermost = next((cls for cls in classes if cls is not tuple), None)
        return outermost is not None and not is_marked_message(outermost)

    def _is_text(self, parameter: Parameter) -> bool:
        shape = self._shape(parameter)
        return shape is not None and parameter.type is not bytes and text_parser(shape) is not None

    def _is_in_url(self, text: Parameter) -> bool:
        if text.name in self.placeholders or self.method == "GET":
            return True
        return not is_required(text) and list not in kinds(self.codecs.json(text.type).shape)

    def _optional_message(self, name: str, rest: list[Parameter]) -> Parameter | None:
        found = [p for p in rest if self._shape(p) is not None]
        if len(found) > 1:
            raise ConfigurationError(
                f"{name}: {found[0].name!r} and {found[1].name!r} cannot both be the body; make "
                "them fields of one class"
            )
        return found[0] if found else None

    def _refuse_queries_beside(self, name: str, message: Parameter, texts: list[Parameter]) -> None:
        for text in texts:
            if text is not message and text.name not in self.placeholders:
                raise ConfigurationError(
                    f"{name}: beside the message {message.name!r} ({name_of(message.type)}), "
                    f"{text.name!r} would get nothing from the request; make it a field of the "
                    "message class, which the query fills too, or fix it with functools.partial"
                )


def is_required(parameter: Parameter) -> bool:
    return not parameter.optional and parameter.default is UNDECLARED


def default_of(parameter: Parameter) -> Any:
    return None if parameter.default is UNDECLARED else parameter.default


def _field(parameter: Parameter) -> Any:
    default = attrs.NOTHING if is_required(parameter) else default_of(parameter)
    return attrs.field(type=parameter.annotation, default=default, alias=parameter.name)
