"""Settings from files, the environment and the command line. The last one loaded wins."""

from __future__ import annotations

import decimal
import functools
import os
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from zlink_trio.codecs import Codecs
from zlink_trio.contracts import ConfigurationError
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.config_binding import (
    PARSE_ERRORS,
    Setting,
    Texts,
    bind,
    parse_json,
    settings_at,
)

T = TypeVar("T")
D = TypeVar("D")


class Config:
    """Dotted keys, matched without regard to letter case, ``_`` or ``-``.

    A file that cannot be read, and a value that does not fit, raise ``ConfigurationError``.
    """

    def __init__(self, codecs: Codecs | None = None) -> None:
        self._codecs = codecs or Codecs()
        self._settings: list[Setting] = []
        self._sections: list[tuple[type, Callable[[], Any]]] = []
        self.environment = os.environ.get("ZLINK_ENVIRONMENT", "").strip() or "production"

    def use_environment(self, name: str) -> Self:
        """Name the environment, in place of ``ZLINK_ENVIRONMENT`` or ``production``."""
        self.environment = name
        return self

    def is_environment(self, name: str) -> bool:
        return self.environment.casefold() == name.casefold()

    def load_json(self, path: str | os.PathLike[str], *, optional: bool = False) -> Self:
        """Load a file that holds one JSON object. It may be missing only if ``optional``."""
        return self._load_file(Path(path), "JSON", parse_json, optional)

    def load_toml(self, path: str | os.PathLike[str], *, optional: bool = False) -> Self:
        """Load a TOML file. It may be missing only if ``optional``."""
        return self._load_file(Path(path), "TOML", _parse_toml, optional)

    def load_mapping(self, values: Mapping[str, Any], *, source: str = "code") -> Self:
        """Load plain data, nested or with dotted keys. Errors name it as ``source``."""
        self._settings.append(Setting((), dict(values), source))
        return self

    def load_env(self, prefix: str, environ: Mapping[str, str] | None = None) -> Self:
        """Load the variables that start with ``prefix``, reading ``__`` as a dot."""
        for name, text in sorted((os.environ if environ is None else environ).items()):
            if name.upper().startswith(prefix.upper()):
                path = name[len(prefix) :].lstrip("_").lower().split("__")
                # An env file saved on Windows leaves its CR on each value.
                texts = Texts([text.removesuffix("\r")])
                self._settings.append(Setting(tuple(path), texts, f"environment variable {name}"))
        return self

    def load_cli(self, arguments: Sequence[str] | None = None) -> Self:
        """Load ``--key=value`` and ``--key value``. A bare flag is true; a repeated one, a list."""
        options: dict[str, Texts] = {}
        for key, text in _options(sys.argv[1:] if arguments is None else arguments):
            options.setdefault(key, Texts()).append(text)
        for key, texts in options.items():
            self._settings.append(Setting(tuple(key.split(".")), texts, f"option --{key}"))
        return self

    def __contains__(self, key: str) -> bool:
        return bool(settings_at(self._settings, key))

    @overload
    def get(self, key: str) -> str: ...
    @overload
    def get(self, key: str, tp: type[T]) -> T: ...
    @overload
    def get(self, key: str, *, default: D) -> str | D: ...
    @overload
    def get(self, key: str, tp: type[T], *, default: D) -> T | D: ...
    def get(self, key: str, tp: Any = str, *, default: Any = UNDECLARED) -> Any:
        """The value at ``key`` as a ``tp``. Without a ``default`` it must be there."""
        if default is not UNDECLARED and key not in self:
            return default
        return bind(self._settings, key, self._codecs.json(tp), strict=False)

    def bind(self, section: str, cls: type[T], *, strict: bool = False) -> T:
        """Build ``cls`` from the keys under ``section`` (``""`` for all), reporting every mistake.

        A key that names no field is logged as a warning, or with ``strict`` is a mistake.
        """
        value: T = bind(self._settings, section, self._codecs.json(cls), strict=strict)
        return value

    def add_section(self, section: str, cls: type, *, strict: bool = False) -> Self:
        """Bind ``cls`` when the host starts, and inject it as a singleton."""
        self._sections.append((cls, functools.partial(self.bind, section, cls, strict=strict)))
        return self

    def bindings(self) -> Sequence[tuple[type, Callable[[], Any]]]:
        """Each class given to ``add_section``, with the function that binds it."""
        return tuple(self._sections)

    def _load_file(
        self, path: Path, language: str, parse: Callable[[bytes], Any], optional: bool
    ) -> Self:
        try:
            values = parse(path.read_bytes())
        except OSError as error:
            if optional and isinstance(error, FileNotFoundError):
                return self
            raise ConfigurationError(f"cannot read {path.absolute()}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise ConfigurationError(f"{path} is not UTF-8 text: save it as UTF-8") from error
        except PARSE_ERRORS as error:
            raise ConfigurationError(f"{path} is not valid {language}: {error}") from error
        if not isinstance(values, dict):
            raise ConfigurationError(f"{path} must hold one object, with the settings as its keys")
        return self.load_mapping(values, source=str(path))


def _parse_toml(raw: bytes) -> Any:
    return tomllib.loads(raw.decode("utf-8-sig"), parse_float=decimal.Decimal)


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    for argument, following in zip(arguments, (*arguments[1:], "--"), strict=False):
        if argument == "--":
            return
        if argument.startswith("--"):
            key, equals, text = argument[2:].partition("=")
            if not equals:
                text = "true" if following.startswith("--") else following
            yield key, text
