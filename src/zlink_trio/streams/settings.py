"""The limits of one stream node."""

from __future__ import annotations

from collections.abc import Iterator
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

    def faults(self) -> Iterator[str]:
        sound = True
        for name, value in attrs.asdict(self).items():
            optional = name in ("bind_timeout", "heartbeat_timeout")
            whole = name.startswith("max_")
            numeric = type(value) is int or (isinstance(value, float) and not whole)
            if not ((numeric and 0 < value < inf) or (optional and value is None)):
                sound = False
                wanted = (
                    f"a {'whole' if whole else 'finite'} number above 0{', or None' * optional}"
                )
                yield f"{name} must be {wanted}, not {value!r}"
        if not sound:
            return
        if self.heartbeat_timeout is not None and self.heartbeat_timeout <= self.heartbeat_interval:
            yield "heartbeat_timeout must be longer than heartbeat_interval"
        if self.max_payload_bytes > _LARGEST_PAYLOAD:
            yield f"max_payload_bytes can be at most {_LARGEST_PAYLOAD}"
        if self.max_unsent_bytes < 2 * self.max_payload_bytes:
            yield (
                "max_unsent_bytes must be at least twice max_payload_bytes, or one large packet "
                "would close its session; raise max_unsent_bytes"
            )
