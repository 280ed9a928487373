"""Creating, finding and ending Spots and actors."""

from __future__ import annotations

import contextlib
import re
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, Generic, TypedDict, TypeVar, Unpack, final, overload

import orjson

from zlink_trio.contracts import InvalidOperation, NotFound, Request
from zlink_trio.contracts.messages import UNDECLARED, reply_type
from zlink_trio.objects.base import Join
from zlink_trio.objects.calls import Caller
from zlink_trio.objects.letters import CLOSE, CREATE, DELETE, FIND, JOIN, Letter
from zlink_trio.objects.pools import stored_listing
from zlink_trio.objects.records import ACTOR, SPOT, ObjectRecord, checked_name, key_of
from zlink_trio.objects.refs import ActorRef, Creation, Ref, SpotRef

if TYPE_CHECKING:
    from zlink_trio.objects.refs import Answered

T = TypeVar("T")

_ENTRY_ID: Final = re.compile(r".*-entry-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.DOTALL)


class _Call(TypedDict, total=False):
    mesh: str | None
    timeout: float | None


class _SpotCall(_Call, total=False):
    key: str | None


class _NewSpotCall(_SpotCall, total=False):
    spot_id: str | None


class _Manager(Caller, Generic[Ref]):
    _ref: Callable[..., Ref]

    async def find(self, object_id: str, /) -> Ref | None:
        """The object's ref, or ``None``. It neither creates nor wakes anything."""
        found = await self._reach(FIND, self._key(object_id), self._deadline(None))
        if isinstance(found, ObjectRecord):
            return self._ref(object_id, found.type, found.generation, found.mesh, "")
        return None if found is None else self._ref(*orjson.loads(found)["ref"])

    async def delete(self, object_id: str, /, *, timeout: float | None = None) -> bool:
        """End the object and erase what is stored of it. Gives whether there was anything."""
        key = self._key(object_id)
        objects = self._objects
        deadline = self._deadline(timeout)
        while isinstance(found := await self._reach(DELETE, key, deadline), ObjectRecord):
            _, image = await objects.claims.read_with_image(key)
            listing = [
                put.key for put in stored_listing(key, found.type, image.value if image else b"")
            ]
            if key not in objects.cells and await objects.claims.erase_unowned(key, found, listing):
                return True
        return found is not None

    async def _reach(self, verb: int, key: str, deadline: float) -> bytes | ObjectRecord | None:
        """The answer of a live object, or else the record of a stored one."""
        seen = None
        while True:
            with contextlib.suppress(NotFound):
                left = max(0.001, deadline - self._objects.alarms.now())
                return (await self._ask(Letter(verb, key), left))[0]
            record = await self._objects.claims.read(key)
            if record is None or record.host is None or record == seen:
                return record if record is not None and record.stored else None
            seen = record  # It may have been resumed since it was asked.

    async def _create(
        self, object_type: str, object_id: str, request: object, timeout: float | None, **args: Any
    ) -> Creation[Ref]:
        key = self._key(object_id)
        if self._namespace is SPOT and _ENTRY_ID.fullmatch(object_id):
            raise InvalidOperation("ids of that shape are kept for Entry Spots")
        given = {name: value for name, value in args.items() if value is not None}
        encoded = self._objects.encode_optional(request)
        letter = Letter(CREATE, key, *encoded, checked_name("type", object_type), given)
        head, body = await self._ask(letter, timeout)
        answer = orjson.loads(head)
        reply = None
        if answer["created"]:
            creator = "on_create" if self._namespace is SPOT else "on_create_actor"
            reply = self._reply_to(request, UNDECLARED, answer["content"].encode(), body, creator)
        return Creation(self._ref(*answer["ref"]), answer["created"], reply)

    async def _close(self, ref: SpotRef | ActorRef, timeout: float | None) -> bool:
        if not isinstance(ref, SpotRef | ActorRef):
            raise TypeError(
                f"this takes a ref, not a {type(ref).__name__}: use find(id) or a Creation's ref"
            )
        letter = Letter(CLOSE, self._key(ref.id), args={"generation": ref.generation})
        try:
            head, _ = await self._ask(letter, timeout)
        except NotFound:
            return False
        return bool(head)

    def _reply_to(self, request: object, reply: Any, form: bytes, body: bytes, of: str) -> Any:
        if reply is UNDECLARED:
            cls: type = type(request)
            reply = reply_type(cls)
        return None if reply is UNDECLARED else self._decode(reply, form, body, f" of {of}")


@final
class SpotManager(_Manager[SpotRef]):
    """A refused creation raises the ``Rejected`` of ``on_create``.

    ``Creation.reply`` is that callback's result, if the request is a ``Request[T]``. With ``key``,
    ``Join.any`` finds the Spot too.
    """

    _namespace = SPOT
    _ref = SpotRef

    @overload
    async def create(
        self, spot_type: str, request: Request[T], **call: Unpack[_NewSpotCall]
    ) -> Answered[SpotRef, T]: ...
    @overload
    async def create(
        self, spot_type: str, request: object = None, **call: Unpack[_NewSpotCall]
    ) -> Creation[SpotRef]: ...
    async def create(
        self,
        spot_type: str,
        request: object = None,
        *,
        spot_id: str | None = None,
        key: str | None = None,
        mesh: str | None = None,
        timeout: float | None = None,
    ) -> Creation[SpotRef]:
        """Make a Spot under a new UUID, or under ``spot_id`` if that is free."""
        if isinstance(request, str):
            raise TypeError("the second argument is on_create's request; pass an id as spot_id=")
        spot_id = str(uuid.uuid4()) if spot_id is None else spot_id
        return await self._create(
            spot_type, spot_id, request, timeout, only_new=True, pool=key, mesh=mesh
        )

    @overload
    async def get_or_create(
        self, spot_type: str, spot_id: str, request: Request[T], **call: Unpack[_SpotCall]
    ) -> Answered[SpotRef, T | Any]: ...
    @overload
    async def get_or_create(
        self, spot_type: str, spot_id: str, request: object = None, **call: Unpack[_SpotCall]
    ) -> Creation[SpotRef]: ...
    async def get_or_create(
        self,
        spot_type: str,
        spot_id: str,
        request: object = None,
        *,
        key: str | None = None,
        mesh: str | None = None,
        timeout: float | None = None,
    ) -> Creation[SpotRef]:
        return await self._create(spot_type, spot_id, request, timeout, pool=key, mesh=mesh)

    async def close(self, ref: SpotRef, *, timeout: float | None = None) -> bool:
        """Close after the queued messages; a durable Spot is only unloaded.

        Gives false if the Spot is gone or has members.
        """
        return await self._close(ref, timeout)


@final
class ActorManager(_Manager[ActorRef]):
    """A refused creation raises the ``Rejected`` of ``on_create_actor``."""

    _namespace = ACTOR
    _ref = ActorRef

    @overload
    async def create(
        self, actor_type: str, actor_id: str, request: Request[T], **call: Unpack[_Call]
    ) -> Answered[ActorRef, T]: ...
    @overload
    async def create(
        self, actor_type: str, actor_id: str, request: object = None, **call: Unpack[_Call]
    ) -> Creation[ActorRef]: ...
    async def create(
        self,
        actor_type: str,
        actor_id: str,
        request: object = None,
        *,
        mesh: str | None = None,
        timeout: float | None = None,
    ) -> Creation[ActorRef]:
        return await self._create(actor_type, actor_id, request, timeout, only_new=True, mesh=mesh)

    @overload
    async def get_or_create(
        self, actor_type: str, actor_id: str, request: Request[T], **call: Unpack[_Call]
    ) -> Answered[ActorRef, T | Any]: ...
    @overload
    async def get_or_create(
        self, actor_type: str, actor_id: str, request: object = None, **call: Unpack[_Call]
    ) -> Creation[ActorRef]: ...
    async def get_or_create(
        self,
        actor_type: str,
        actor_id: str,
        request: object = None,
        *,
        mesh: str | None = None,
        timeout: float | None = None,
    ) -> Creation[ActorRef]:
        return await self._create(actor_type, actor_id, request, timeout, mesh=mesh)

    async def destroy(self, ref: ActorRef, *, timeout: float | None = None) -> bool:
        """End an actor that is in no room; a durable one is only unloaded. False if it is gone."""
        return await self._close(ref, timeout)

    @overload
    async def join(
        self,
        actor_id: str,
        spot: str | Join[Any],
        request: object = None,
        *,
        reply: type[T],
        timeout: float | None = None,
    ) -> T: ...
    @overload
    async def join(
        self, actor_id: str, spot: str, request: Request[T], *, timeout: float | None = None
    ) -> T: ...
    @overload
    async def join(
        self,
        actor_id: str,
        spot: str | Join[Any],
        request: object = None,
        *,
        timeout: float | None = None,
    ) -> Any: ...
    async def join(
        self,
        actor_id: str,
        spot: str | Join[Any],
        request: object = None,
        *,
        reply: Any = UNDECLARED,
        timeout: float | None = None,
    ) -> Any:
        """Move an actor into a Spot, named by id or by ``Join.any``. Gives the room's reply."""
        wanted = Join(spot, request) if isinstance(spot, str) else spot
        request = wanted.request if request is None else request
        args: dict[str, Any] = {"spot": wanted.spot_id}
        if wanted.spot_type:
            args["any"] = (wanted.spot_type, wanted.key)
        else:
            key_of(SPOT, wanted.spot_id)
        encoded = self._objects.encode_optional(request)
        head, body = await self._ask(
            Letter(JOIN, self._key(actor_id), *encoded, None, args), timeout
        )
        return self._reply_to(request, reply, head, body, "on_actor_join")
