"""The sizes, counts and times that the server allows."""

from __future__ import annotations

import attrs


@attrs.define
class Limits:
    max_header_bytes: int = 64 * 1024
    max_body_bytes: int = 1024 * 1024
    max_upload_bytes: int = 256 * 1024 * 1024  # Of all the bodies that are still arriving.
    max_unsent_bytes: int = 256 * 1024 * 1024  # Of all the replies that wait for slow clients.
    max_connections: int = 10_000
    head_timeout: float = 10.0
    body_timeout: float = 30.0
    write_timeout: float = 30.0
    handshake_timeout: float = 10.0
    handler_timeout: float = 30.0
    idle_timeout: float = 75.0  # Outlasts the 60 s of common load balancers.
