"""What objects report to the host's telemetry."""

from __future__ import annotations

import logging
from functools import cache, partial
from typing import TYPE_CHECKING, Final

from zlink_trio.hosting.flows import Span
from zlink_trio.mesh.meters import RequestMeters, dropped
from zlink_trio.objects.blueprints import ACTOR_KIND, INSTANCE, Blueprint
from zlink_trio.objects.letters import CLIENT_REQUEST, EVENT, REQUEST, Letter
from zlink_trio.objects.placement import MAX_STARTING
from zlink_trio.objects.records import ACTOR, SPOT, label

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.links import Link
    from zlink_trio.objects.runtime import Objects

_SURFACES: Final = {ACTOR_KIND: "actor", INSTANCE: "instance_spot"}
_OUTCOMES: Final = {
    "ready": "ready",
    "conflict": "conflict",
    "Unavailable": "store_failure",
    "DeadlineExceeded": "timed_out",
    "ShuttingDown": "shutdown",
}
_LONG_PAUSE: Final = 1.0


def _surface(cell: Cell) -> str:
    return _SURFACES.get(cell.blueprint.kind, "spot")


class WatchedCall:
    """One request's span and metrics, made only while somebody listens."""

    __slots__ = ("_began", "_meters", "_now", "_span", "arguments")

    def __init__(
        self, objects: Objects, surface: str, packet: str, object_id: str, link: Link | None
    ) -> None:
        telemetry = objects.telemetry
        mesh = link.mesh.name if link else next(iter(objects.links.local))
        self._meters = objects.meters.of_requests(mesh, surface)
        self._meters.in_flight.value += 1
        self._now = objects.alarms.now
        self._began = self._now()
        self._span = None
        self.arguments: dict[str, str] = {}
        if telemetry.tracing:
            self._span = telemetry.call(surface, packet, **{surface: object_id})
            self.arguments["trace"] = self._span.carrier

    def end(self, error: BaseException | None = None) -> None:
        self._meters.in_flight.value -= 1
        self._meters.record(self._now() - self._began, error)
        if self._span is not None:
            self._span.end(error)


class Meters:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._telemetry = objects.telemetry
        self.of_requests = cache(partial(RequestMeters, objects.telemetry))

    def start(self) -> None:
        objects = self._objects
        gauge = self._telemetry.gauge
        everything = [*objects.blueprints.values(), *objects.entry_blueprints]
        for mesh in {blueprint.mesh for blueprint in everything}:
            hosted = [blueprint for blueprint in everything if blueprint.mesh == mesh]
            for kind in {blueprint.kind for blueprint in hosted}:
                count = partial(_count, [b for b in hosted if b.kind == kind])
                if kind == ACTOR_KIND:
                    gauge("actor.count", "{actor}", count, mesh_name=mesh)
                else:
                    gauge("spot.count", "{spot}", count, mesh_name=mesh, spot_kind=kind)
            gauge(
                "object.activation.active",
                "{activation}",
                partial(_starting, hosted),
                mesh_name=mesh,
            )
            gauge("object.activation.limit", "{activation}", lambda: MAX_STARTING, mesh_name=mesh)
            for namespace in (SPOT, ACTOR):
                labels = {"mesh_name": mesh, "capacity_scope": namespace[:-1]}
                active = partial(objects.placement.counts.__getitem__, (mesh, namespace))
                limit = objects.placement.capacities[mesh].limit(namespace) or 0
                reserved = partial(_starting, [b for b in hosted if b.namespace is namespace])
                gauge("object.capacity.reserved", "{object}", reserved, **labels)
                gauge("object.capacity.active", "{object}", active, **labels)
                gauge("object.capacity.limit", "{object}", partial(int, limit), **labels)
        for blueprint in objects.blueprints.values():
            if blueprint.namespace is SPOT:
                self._watch_type(blueprint)

    def _watch_type(self, blueprint: Blueprint) -> None:
        gauge = self._telemetry.gauge
        cells = blueprint.cells
        labels = {
            "mesh_name": blueprint.mesh,
            "spot_kind": blueprint.kind,
            "stable_type": blueprint.type,
        }
        gauge("spot.type.capacity.active", "{spot}", lambda: len(cells), **labels)
        gauge("spot.type.capacity.reserved", "{spot}", lambda: blueprint.starting, **labels)
        gauge("spot.type.capacity.limit", "{spot}", lambda: blueprint.factory.limit or 0, **labels)
        if blueprint.kind == INSTANCE:
            labels = {"mesh_name": blueprint.mesh, "instance_spot_type": blueprint.type}
            gauge(
                "instance_spot.pending.messages",
                "{message}",
                lambda: sum(len(cell.inbox or ()) for cell in cells),
                **labels,
            )
            gauge(
                "instance_spot.pending.bytes",
                "By",
                lambda: sum(cell.waiting_bytes for cell in cells),
                **labels,
            )

    def carrier(self, surface: str, packet: str) -> dict[str, str]:
        """The arguments that continue this task's trace in the letter's turn."""
        telemetry = self._telemetry
        return {"trace": telemetry.send(surface, packet)} if telemetry.tracing else {}

    def receive(self, letter: Letter) -> Span | None:
        if letter.verb > EVENT and "trace" not in letter.args:
            return None
        cell = letter.cell
        where = {cell.blueprint.namespace[:-1]: cell.id}
        carrier = letter.args.get("trace")
        return self._telemetry.receive(_surface(cell), letter.name, carrier, **where)

    def tick(self, cell: Cell, name: str) -> Span:
        return self._telemetry.receive(_surface(cell), name, None, origin="timer", spot=cell.id)

    def dropped(self, cell: Cell, letter: Letter, reason: str) -> None:
        answered = letter.verb in (REQUEST, CLIENT_REQUEST) or letter.verb > EVENT
        action = "reply_error" if answered else "drop"
        where = {cell.blueprint.namespace[:-1]: cell.id}
        self._telemetry.dispatch_error(_surface(cell), reason, action, packet=letter.name, **where)
        if not answered:
            kind = "publish" if letter.verb == EVENT else "send"
            self.count_drop(cell.blueprint.mesh, _surface(cell), kind, reason)

    def count_drop(self, mesh: str, surface: str, kind: str, reason: str) -> None:
        dropped(self._telemetry, mesh, surface, kind, reason).value += 1

    def activated(self, cell: Cell, result: str, began: float) -> None:
        telemetry = self._telemetry
        if telemetry.metering and cell.blueprint.kind == INSTANCE:
            labels = {
                "mesh_name": cell.blueprint.mesh,
                "instance_spot_type": cell.blueprint.type,
                "outcome": _OUTCOMES.get(result, "rejected"),
            }
            telemetry.counter("instance_spot.activations", "{activation}", **labels).value += 1
            duration = telemetry.histogram("instance_spot.activation.duration", "s", **labels)
            duration.record(self._objects.alarms.now() - began)

    def claimed(self, cell: Cell, *, takeover: bool, won: bool) -> None:
        if cell.blueprint.kind == INSTANCE and (takeover or not won):
            labels = {"mesh_name": cell.blueprint.mesh, "instance_spot_type": cell.blueprint.type}
            count = self._telemetry.counter
            if takeover:
                outcome = "claimed" if won else "lost"
                count("instance_spot.takeovers", "{takeover}", outcome=outcome, **labels).value += 1
            if not won:
                reason = "authority"
                count(
                    "instance_spot.claim.conflicts", "{claim}", reason=reason, **labels
                ).value += 1

    def relocated(self, cell: Cell, outcome: str, began: float, size: int) -> None:
        telemetry = self._telemetry
        pause = self._objects.alarms.now() - began
        level = logging.WARNING if pause > _LONG_PAUSE else logging.DEBUG
        telemetry.event(
            "relocation.changed", level, object=label(cell.key), outcome=outcome, pause=pause
        )
        if telemetry.metering:
            kind = _SURFACES.get(cell.blueprint.kind, "user_spot")
            labels = {
                "mesh_name": cell.blueprint.mesh,
                "object_kind": kind,
                "policy": "snapshot" if cell.blueprint.state else "recreate",
            }
            telemetry.counter("relocation.started", "{relocation}", **labels).value += 1
            telemetry.histogram("relocation.bytes", "By", **labels).record(size)
            telemetry.histogram("relocation.interruption", "s", unit_kind=kind).record(pause)
            labels["outcome"] = outcome
            telemetry.counter("relocation.completed", "{relocation}", **labels).value += 1
            telemetry.histogram("relocation.duration", "s", **labels).record(pause)


def _starting(blueprints: list[Blueprint]) -> int:
    return sum(blueprint.starting for blueprint in blueprints)


def _count(blueprints: list[Blueprint]) -> int:
    return sum(len(blueprint.cells) for blueprint in blueprints)
