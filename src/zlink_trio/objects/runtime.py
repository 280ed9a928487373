"""The parts of the object system on one host, and the hosted service that runs them."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from zlink_trio.contracts import (
    ConfigurationError,
    FrameworkError,
)
from zlink_trio.hosting.handlers import failure_of
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.signatures import name_of
from zlink_trio.locations.runtime import Locations
from zlink_trio.mesh.node import MeshNode
from zlink_trio.net.alarms import Alarm
from zlink_trio.objects import activation, janitor, retirement
from zlink_trio.objects.blueprints import ACTOR_KIND, ENTRY, Blueprint
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.census import Census
from zlink_trio.objects.claims import Claims
from zlink_trio.objects.collector import fewer_collections
from zlink_trio.objects.edge import Push
from zlink_trio.objects.evacuation import Evacuation
from zlink_trio.objects.fence import Fence
from zlink_trio.objects.gateway import SessionGateway
from zlink_trio.objects.joins import Encoded
from zlink_trio.objects.links import Links
from zlink_trio.objects.meters import Meters
from zlink_trio.objects.moves import Moves
from zlink_trio.objects.multicast import Multicast
from zlink_trio.objects.packets import Packet
from zlink_trio.objects.placement import Capacity, Placement
from zlink_trio.objects.pools import Pools
from zlink_trio.objects.records import OWNER_PREFIX
from zlink_trio.objects.relocation import Relocator
from zlink_trio.objects.resolver import Resolver
from zlink_trio.objects.router import Router
from zlink_trio.objects.saver import Saver
from zlink_trio.objects.scheduler import Scheduler
from zlink_trio.objects.sessions import Sessions
from zlink_trio.objects.shuffling import shuffle
from zlink_trio.objects.spot_cell import SpotCell
from zlink_trio.objects.timers import Ticker

log = logging.getLogger("zlink.objects")


class _Later(Alarm):
    __slots__ = ("action",)
    action: Callable[[], None]

    def ring(self) -> None:
        self.action()


async def _contained(work: Callable[..., Awaitable[object]], arguments: tuple[Any, ...]) -> None:
    """A fault in the work for one object must not cost the host all its others."""
    try:
        await work(*arguments)
    except Exception as error:
        failure_of(error, log, name_of(work))


class Objects:
    """Holds the parts, which reach each other through it. It decides nothing itself."""

    def __init__(
        self,
        host: Host,
        locations: Locations,
        meshes: Mapping[str, MeshNode],
        blueprints: list[Blueprint],
        *,
        capacities: Mapping[str, Capacity],
        request_timeouts: Mapping[str, float],
        send_timeout: float,
        version: int,
        move_between_turns: bool,
    ) -> None:
        self.host_id = host.id
        self.alarms = host.alarms
        self.codecs = host.codecs
        self.container = host.container
        self.lifecycle = host.lifecycle
        self.telemetry = host.telemetry
        self.locations = locations
        self.request_timeouts = request_timeouts
        self.request_timeout = min(request_timeouts.values())
        self.send_timeout = send_timeout
        self.max_message_bytes = min(mesh.max_message_bytes for mesh in meshes.values())
        self.after_turn = shuffle if move_between_turns else None
        self.blueprints = {b.namespace + b.type: b for b in blueprints if b.kind != ENTRY}
        self.entry_blueprints = [b for b in blueprints if b.kind == ENTRY]
        self.cells: dict[str, Cell] = {}
        self.entries: dict[str, SpotCell] = {}
        self.running = False
        self.packets: dict[type, Packet] = {}
        self._nursery: trio.Nursery | None = None

        self.links = Links(self, meshes)
        self.meters = Meters(self)
        self.claims = Claims(self)
        self.fence = Fence(self)
        self.saver = Saver(self)
        self.scheduler = Scheduler(self)
        self.ticker = Ticker()
        self.placement = Placement(self, capacities, version)
        self.resolver = Resolver(self)
        self.router = Router(self)
        self.pools = Pools(self)
        self.sessions = Sessions(self)
        self.gateway = SessionGateway(self)
        self.multicast = Multicast(self)
        self.moves = Moves(self)
        self.relocator = Relocator(self)
        self.census = Census(self)

    def compile(self, host: Host) -> None:
        everything = [*self.blueprints.values(), *self.entry_blueprints]
        actors = [blueprint for blueprint in everything if blueprint.kind == ACTOR_KIND]
        for blueprint in sorted(everything, key=lambda blueprint: blueprint not in actors):
            with host.problems.collect():
                blueprint.compile(actors)
            self.multicast.subscribe(blueprint)
            for channel, _, _ in blueprint.subscriptions:
                if channel not in self.links.local[blueprint.mesh].mesh.weights:
                    host.problems.add(
                        f"{blueprint.factory.cls.__name__} subscribes to the channel {channel!r}: "
                        f"add mesh.channel({channel!r}).server()"
                    )

    def spawn(self, work: Callable[..., Awaitable[object]], *arguments: Any) -> None:
        """Start a task that inherits nothing from the request that happened to cause it."""
        if self._nursery is not None:
            contextvars.Context().run(self._nursery.start_soon, _contained, work, arguments)

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        alarm = _Later(self.alarms)
        alarm.action = action
        alarm.set(self.alarms.now() + seconds)

    def packet(self, cls: type) -> Packet:
        if cls not in self.packets:
            self.packets[cls] = Packet(cls, self.codecs, self.max_message_bytes)
        return self.packets[cls]

    def encode(self, message: object) -> Encoded:
        packet = self.packets.get(type(message)) or self.packet(type(message))
        return packet.name, packet.content_type, packet.encode(message)

    def encode_optional(self, message: object) -> Encoded:
        return ("", "", b"") if message is None else self.encode(message)

    def encode_push(self, message: object, latest: bool, compress: bool) -> Push:
        push = Push(*self.encode(message), latest, compress)
        if self.telemetry.tracing:
            push.trace = self.telemetry.send("stream", push.name)
        return push

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        await self._check_store()
        try:
            async with contextlib.AsyncExitStack() as stack:
                if self.blueprints:
                    stack.enter_context(fewer_collections())
                nursery = await stack.enter_async_context(trio.open_nursery())
                self._nursery = nursery
                try:
                    await self._start()
                    task_status.started()
                    await trio.sleep_forever()
                finally:
                    self._nursery, self.running = None, False
                    self.fence.close()
                    self.scheduler.stop()
        finally:
            await self._tear_down()

    async def drain(self) -> None:
        await Evacuation(self).run()

    async def _check_store(self) -> None:
        durable = [b.factory.cls.__name__ for b in self.blueprints.values() if b.factory.durable]
        if durable and (problem := await self.locations.store.durability_problem()):
            raise ConfigurationError(f"{', '.join(durable)} cannot be durable: {problem}")

    async def _start(self) -> None:
        await self.fence.start()
        self.running = True
        self.meters.start()
        self.placement.announce()
        self.spawn(self.ticker.run)
        if self.blueprints:
            self.spawn(janitor.keep_tidy, self)
        for blueprint in self.entry_blueprints:
            await activation.open_entry(self, blueprint)

    async def _tear_down(self) -> None:
        cells = list(self.cells.values())
        with trio.move_on_after(2, shield=True):
            for cell in cells:
                await retirement.dispose(cell)
            if not cells and (self.blueprints or self.entry_blueprints):
                with contextlib.suppress(FrameworkError):
                    await self.locations.store.commit({}, deletes=[OWNER_PREFIX + self.host_id])
