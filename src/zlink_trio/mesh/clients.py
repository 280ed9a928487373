"""The injectable ways to call channels and nodes, and to publish."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, overload

from zlink_trio.contracts import NotConfigured, NotFound, Request
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.mesh.channel import Channel, Direct
from zlink_trio.mesh.fanout import Publisher

Reply = TypeVar("Reply")


class ChannelClient:
    """Calls a mesh or ClientServer channel by name. One of its ready servers takes each call.

    A call that surely did not run is offered to another server within its time. One that may have
    run is never sent again: its error has ``may_have_run``. Giving up, by timeout or cancellation,
    does not stop a handler that has started.
    """

    def __init__(self, channels: Mapping[str, Channel]) -> None:
        self._channels = channels

    @overload
    async def request(
        self,
        channel: str,
        message: Request[Reply],
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Reply: ...
    @overload
    async def request(
        self,
        channel: str,
        message: object,
        *,
        reply: type[Reply],
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Reply: ...
    @overload
    async def request(
        self,
        channel: str,
        message: object,
        *,
        reply: Any,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Any: ...
    async def request(
        self,
        channel: str,
        message: object,
        *,
        reply: Any = UNDECLARED,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Any:
        """Send a request and return its reply. ``reply=`` names the type if ``message`` cannot."""
        caller = self._channels.get(channel) or self._unknown(channel)
        return await caller.request("", message, reply, timeout, metadata)

    async def send(
        self,
        channel: str,
        message: object,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Send one-way. Returns once the message is queued, and waits while there is no room.

        After an error or a cancellation the message never goes out.
        """
        caller = self._channels.get(channel) or self._unknown(channel)
        await caller.send("", message, timeout, metadata)

    def _unknown(self, channel: str) -> Channel:
        raise NotFound(
            "no such channel",
            detail=f"{channel!r}; this host has declared {sorted(self._channels)}",
        )


class RouteClient:
    """Calls one node of a mesh by its id. The call never goes to another node."""

    def __init__(self, meshes: Mapping[str, Direct]) -> None:
        self._meshes = meshes

    @overload
    async def request(
        self,
        mesh: str,
        node_id: str,
        message: Request[Reply],
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Reply: ...
    @overload
    async def request(
        self,
        mesh: str,
        node_id: str,
        message: object,
        *,
        reply: type[Reply],
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Reply: ...
    @overload
    async def request(
        self,
        mesh: str,
        node_id: str,
        message: object,
        *,
        reply: Any,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Any: ...
    async def request(
        self,
        mesh: str,
        node_id: str,
        message: object,
        *,
        reply: Any = UNDECLARED,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Any:
        """As ``ChannelClient.request``. An id that nobody has heard of is ``NotFound``."""
        caller = self._meshes.get(mesh) or self._unknown(mesh)
        return await caller.request(node_id, message, reply, timeout, metadata)

    async def send(
        self,
        mesh: str,
        node_id: str,
        message: object,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """As ``ChannelClient.send``."""
        caller = self._meshes.get(mesh) or self._unknown(mesh)
        await caller.send(node_id, message, timeout, metadata)

    def _unknown(self, mesh: str) -> Direct:
        raise NotFound(
            "no such mesh", detail=f"{mesh!r}; this host has joined {sorted(self._meshes)}"
        )


class FanoutClient:
    """Publishes events. Nothing is stored, acknowledged or replayed."""

    def __init__(self, publishers: Mapping[str, Publisher]) -> None:
        self._publishers = publishers

    async def publish(
        self,
        channel: str,
        event: object,
        *,
        topic: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Offer ``event`` to each subscriber of ``topic``, which defaults to the packet name."""
        publisher = self._publishers.get(channel)
        if publisher is None:
            raise NotConfigured(
                "this host does not publish there",
                detail=f"call options.add_fanout_channel({channel!r}).enable_publisher()",
            )
        await publisher.publish(event, topic, metadata)
