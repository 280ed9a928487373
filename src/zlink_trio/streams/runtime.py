"""What the application may know about its running stream nodes."""

from __future__ import annotations

from typing import final

from zlink_trio.contracts import InvalidOperation, NotFound
from zlink_trio.streams.node import StreamNode


@final
class StreamRuntime:
    """Injectable, or ``app.get(zl.StreamRuntime)``. With one node, its name may be left out."""

    __zlink_needs__ = "a stream node: call options.add_stream_node()"

    def __init__(self, nodes: dict[str, StreamNode]) -> None:
        self._nodes = nodes

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._nodes)

    def urls(self, node: str | None = None) -> tuple[str, ...]:
        """One for each ``listen``, with the port really bound. ``map_stream`` uses HTTP's."""
        listeners = self._node(node).listeners
        if not all(listener.endpoint.port for listener in listeners):
            raise InvalidOperation("the stream node has no port yet: it starts after the others")
        return tuple(str(listener.endpoint) for listener in listeners)

    def url(self, node: str | None = None) -> str:
        """The first of ``urls``."""
        if not (urls := self.urls(node)):
            raise InvalidOperation("the stream node only shares the HTTP port; ask zl.HttpRuntime")
        return urls[0]

    def session_count(self, node: str | None = None) -> int:
        return len(self._node(node).clients)

    def _node(self, name: str | None) -> StreamNode:
        if name is None and len(self._nodes) == 1:
            return next(iter(self._nodes.values()))
        if name is None:
            raise InvalidOperation(f"name one of the stream nodes {self.names}")
        if name not in self._nodes:
            raise NotFound(f"there is no stream node {name!r}, only {self.names}")
        return self._nodes[name]
