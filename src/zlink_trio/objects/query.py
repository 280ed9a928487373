"""Lists the objects of a cluster from its store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, final

import attrs

from zlink_trio.objects.records import ACTOR, OBJECT_PREFIX, SPOT, ObjectRecord
from zlink_trio.objects.refs import ActorRef, Ref, SpotRef
from zlink_trio.objects.runtime import Objects

MAX_PAGE = 1000


@attrs.frozen
class Page(Generic[Ref]):
    """Pass ``next`` as ``after`` for the following page; it is ``None`` on the last."""

    items: list[Ref]
    next: str | None


@final
class LocationQuery:
    """Listings in the order of ids. An object that is only stored has the node ``""``."""

    __zlink_needs__ = "a mesh: call options.add_route_mesh()"

    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    async def spots(
        self,
        *,
        type: str | None = None,
        node: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Page[SpotRef]:
        return await self._list(SPOT, SpotRef, type, node, after, limit)

    async def actors(
        self,
        *,
        type: str | None = None,
        node: str | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Page[ActorRef]:
        return await self._list(ACTOR, ActorRef, type, node, after, limit)

    async def _list(
        self,
        namespace: str,
        make_ref: Callable[..., Ref],
        object_type: str | None,
        node: str | None,
        after: str | None,
        limit: int,
    ) -> Page[Ref]:
        if not 1 <= limit <= MAX_PAGE:
            raise ValueError(f"limit must be from 1 to {MAX_PAGE}, not {limit!r}")
        objects = self._objects
        prefix = OBJECT_PREFIX + namespace
        alive: dict[str | None, bool] = {}
        items: list[Ref] = []
        cursor = prefix + after if after else ""
        while page := await objects.locations.store.scan(prefix, after=cursor, limit=limit + 100):
            cursor = page[-1].key
            for stored in page:
                record = ObjectRecord.decode(stored)
                if record.kind == "entry" or object_type not in (None, record.type):
                    continue
                if record.host not in alive:
                    alive[record.host] = await objects.claims.is_alive(record)
                owner = record.node if alive[record.host] else ""
                if not (owner or record.stored) or node not in (None, owner):
                    continue
                if len(items) == limit:
                    return Page(items, items[-1].id)
                object_id = stored.key.removeprefix(prefix)
                items.append(
                    make_ref(object_id, record.type, record.generation, record.mesh, owner)
                )
        return Page(items, None)
