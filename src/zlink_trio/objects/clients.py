"""Messages to Spots, actors and their sessions, by id, wherever they are."""

from __future__ import annotations

from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar, final, overload

import trio

from zlink_trio.contracts import NotConfigured, NotFound, Request
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.contracts.metadata import checked_metadata
from zlink_trio.objects.calls import Caller
from zlink_trio.objects.letters import DISCONNECT, NO_ARGS, PUSH, Letter
from zlink_trio.objects.records import ACTOR, SPOT
from zlink_trio.objects.runtime import Objects

T = TypeVar("T")


@final
class SpotClient(Caller):
    """Messages from one sender to one Spot arrive in order, even while it moves."""

    _namespace = SPOT

    @overload
    def request(
        self,
        spot_id: str,
        message: object,
        *,
        reply: type[T],
        activate: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        mesh: str | None = None,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def request(
        self,
        spot_id: str,
        message: Request[T],
        *,
        activate: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        mesh: str | None = None,
    ) -> Coroutine[Any, Any, T]: ...
    def request(
        self,
        spot_id: str,
        message: object,
        *,
        reply: Any = UNDECLARED,
        activate: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        mesh: str | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Ask a Spot and await its reply. ``activate`` names the Instance type to start."""
        return self._request(spot_id, message, activate, reply, timeout, metadata, mesh)

    async def send(
        self,
        spot_id: str,
        message: object,
        *,
        activate: str | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
        mesh: str | None = None,
    ) -> None:
        """Return once the message is on its way to the Spot. A full mailbox makes this wait."""
        await self._send(spot_id, message, activate, timeout, metadata, mesh)


@final
class ActorClient(Caller):
    """Reaches every actor handler of the actor's present Spot, ``client=True`` or not."""

    _namespace = ACTOR

    @overload
    def request(
        self,
        actor_id: str,
        message: object,
        *,
        reply: type[T],
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def request(
        self,
        actor_id: str,
        message: Request[T],
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Coroutine[Any, Any, T]: ...
    def request(
        self,
        actor_id: str,
        message: object,
        *,
        reply: Any = UNDECLARED,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Coroutine[Any, Any, Any]:
        return self._request(actor_id, message, None, reply, timeout, metadata, None)

    async def send(
        self,
        actor_id: str,
        message: object,
        *,
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        await self._send(actor_id, message, None, timeout, metadata, None)


@final
class SpotPublisher(Caller):
    """Logical Multicast. It is lossy: a full mailbox or a congested node misses the event."""

    _namespace = SPOT

    async def publish(
        self,
        channel: str,
        topic: str,
        message: object,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        objects = self._objects
        name, content_type, payload = objects.encode(message)
        args: dict[str, Any] = {"channel": channel, "topic": topic}
        if metadata:
            args["metadata"] = checked_metadata(metadata)
        await trio.lowlevel.checkpoint()
        await self._leave_turn(NO_ARGS, waits=False)
        objects.multicast.publish(channel, name, content_type, payload, args)


@final
class BoundSessions:
    """Reaches an actor's client from outside its Spot. Each call gives whether it had one."""

    def __init__(self, objects: Objects | None) -> None:
        self._actors = None if objects is None else ActorClient(objects)

    async def push(
        self, actor_id: str, message: object, *, latest: bool = False, compress: bool = False
    ) -> bool:
        actors = self._caller()
        push = actors._objects.encode_push(message, latest, compress)
        args = {"push": (latest, compress, push.trace)}
        key = actors._key(actor_id)
        return await self._reach(
            Letter(PUSH, key, push.name, push.content_type, push.payload, None, args)
        )

    async def disconnect(self, actor_id: str, text: str = "") -> bool:
        key = self._caller()._key(actor_id)
        return await self._reach(Letter(DISCONNECT, key, args={"text": text}))

    def _caller(self) -> ActorClient:
        if self._actors is None:
            raise NotConfigured("sessions bind to actors, which need options.add_route_mesh()")
        return self._actors

    async def _reach(self, letter: Letter) -> bool:
        try:
            head, _ = await self._caller()._ask(letter, None)
        except NotFound:
            return False
        return bool(head)
