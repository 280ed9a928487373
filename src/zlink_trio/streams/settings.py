"""The limits of one stream node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf

import attrs

# What the wire's 32-bit length allows is far past what a node can relay to another.
_LARGEST_PAYLOAD = 16 * 1024 * 1024


@attrs.frozen
class Settings:
    """``StreamOptions.add_stream_node`` describes the fields."""

    bind_timeout: float | None
    heartbeat_interval: float
    heartbeat_timeout: float | None
    handshake_timeout: float
    max_payload_bytes: int
    max_unsent_bytes: int
    max_outstanding: int
    max_connections: int
    max_buffered_bytes: int

    def checked(self, report: Callable[[str], None]) -> Settings:
        """Report each mistake. What is no number becomes 1, so that the start can look for more."""
        stand_ins = {}
        for name, value in attrs.asdict(self).items():
            optional = name in ("bind_timeout", "heartbeat_timeout")
            whole = name.startswith("max_")
            numeric = type(value) is int or (isinstance(value, float) and not whole)
            if not ((numeric and 0 < value < inf) or (optional and value is None)):
                stand_ins[name] = 1
                wanted = "a whole number" if whole else "a finite number"
                report(f"{name} must be {wanted} above 0{', or None' * optional}, not {value!r}")
        for conflict in () if stand_ins else self._conflicts():
            report(conflict)
        return attrs.evolve(self, **stand_ins)

    def _conflicts(self) -> Iterator[str]:
        if self.heartbeat_timeout is not None and self.heartbeat_timeout <= self.heartbeat_interval:
            yield "heartbeat_timeout must be longer than heartbeat_interval"
        if self.max_payload_bytes > _LARGEST_PAYLOAD:
            yield f"max_payload_bytes can be at most {_LARGEST_PAYLOAD}"
        if self.max_unsent_bytes < 2 * self.max_payload_bytes:
            yield (
                "max_unsent_bytes must be at least twice max_payload_bytes, or one large packet "
                "would close its session; raise max_unsent_bytes"
            )
