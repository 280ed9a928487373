"""Collects the mistakes of a set-up, so that one failed start reports them all."""

from __future__ import annotations

import contextlib
import math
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

    def check_number(
        self,
        name: str,
        value: object,
        *,
        least: float | None = None,
        most: float = math.inf,
        whole: bool = False,
    ) -> bool:
        """Whether ``value`` is a finite number above 0, or from ``least`` up. Notes it if not."""
        if isinstance(value, int | float) and not isinstance(value, bool):
            in_range = value < math.inf and (value > 0 if least is None else value >= least)
            if in_range and value <= most and (isinstance(value, int) or not whole):
                return True
        bound = "above 0" if least is None else f"of at least {least:g}"
        bound += f" and at most {most:g}" if most < math.inf else ""
        self.add(f"{name} must be a {'whole ' * whole}number {bound}, not {value!r}")
        return False

    def raise_all(self) -> None:
        if self._found:
            raise ConfigurationError(*self._found)
