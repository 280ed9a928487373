"""What a handler may ask about the message that it was given."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from math import inf
from typing import Self

import attrs

from zlink_trio.contracts.metadata import NO_METADATA


class DispatchKind(enum.StrEnum):
    REQUEST = "request"
    SEND = "send"
    PUBLISH = "publish"


@attrs.frozen(kw_only=True)
class MessageContext:
    """Given to a handler or filter that has a parameter of this type.

    ``channel`` is ``None`` for a node-direct call, and ``mesh`` outside a mesh. ``deadline`` is
    the trio time at which the caller stops waiting.
    """

    packet_name: str
    content_type: str
    metadata: Mapping[str, str] = NO_METADATA
    mesh: str | None = None
    channel: str | None = None
    kind: DispatchKind | None = None
    topic: str | None = None
    source_node_id: str | None = None
    correlation_id: str | None = None
    deadline: float = inf


class MetadataPolicy:
    """Which metadata keys a channel handler's own calls inherit. By default none do."""

    def __init__(self) -> None:
        self._keys: frozenset[str] = frozenset()

    def forward(self, *keys: str) -> Self:
        self._keys |= set(keys)
        return self

    def can_forward(self, key: str) -> bool:
        return key in self._keys

    def forwarded(self, metadata: Mapping[str, str]) -> dict[str, str]:
        """The part of ``metadata`` that may be passed on."""
        return {key: value for key, value in metadata.items() if key in self._keys}
