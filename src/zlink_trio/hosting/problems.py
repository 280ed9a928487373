"""Collects the mistakes of a set-up, so that one failed start reports them all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from zlink_trio.contracts import ConfigurationError


class Problems:
    def __init__(self) -> None:
        self._found: dict[str, None] = {}

    def add(self, problem: str) -> None:
        """Note a mistake. The text names the class or setting, and the remedy."""
        self._found[problem] = None

    @contextlib.contextmanager
    def collect(self, where: str = "") -> Iterator[None]:
        """Note a ``ConfigurationError`` that ends the block, and carry on after it."""
        try:
            yield
        except ConfigurationError as error:
            for problem in error.problems:
                self.add(f"{where}: {problem}" if where else problem)

    def raise_all(self) -> None:
        if self._found:
            raise ConfigurationError(*self._found)
