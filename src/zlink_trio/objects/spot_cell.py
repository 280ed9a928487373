"""A Spot as its owner holds it: seats, audience and timers."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING, Any

from zlink_trio.objects import endings
from zlink_trio.objects.blueprints import ENTRY, Blueprint
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.letters import Letter
from zlink_trio.objects.links import Link
from zlink_trio.objects.timers import Timers
from zlink_trio.objects.turns import Turn, Turns

if TYPE_CHECKING:
    from zlink_trio.objects.actor_cell import ActorCell
    from zlink_trio.objects.runtime import Objects
    from zlink_trio.objects.seats import Seat


class SpotCell(Cell):
    __slots__ = (
        "admitting",
        "audience",
        "catching_up",
        "erased",
        "heard",
        "leavers",
        "listed",
        "locked",
        "max_payload",
        "members",
        "pinned",
        "pool",
        "seats",
        "timers",
        "withdrawn",
    )

    def __init__(self, objects: Objects, blueprint: Blueprint, key: str, stay: str) -> None:
        super().__init__(objects, blueprint, key, stay)
        self.members: dict[str, ActorCell] = {}
        self.seats: dict[str, Seat | None] = {}  # Members, and with a Seat those on their way.
        self.admitting = 0
        self.leavers: dict[ActorCell, None] | None = None  # While on_actor_left runs for them.
        self.erased = False  # However it comes to end, nothing of it is kept.
        self.audience: dict[Link, dict[str, int]] = {}  # Each member's binding, by gateway.
        self.max_payload: float = inf
        self.timers: Timers | None = None
        self.pool: str | None = None
        self.listed: bool | None = None
        self.locked = self.withdrawn = False
        self.pinned = False  # The application holds off a move.
        self.catching_up: list[Letter] | None = None
        self.heard: dict[str, int] | None = None

    @property
    def is_entry(self) -> bool:
        return self.blueprint.kind == ENTRY

    @property
    def has_free_seat(self) -> bool:
        limit = self.blueprint.factory.max_actors
        return limit is None or len(self.seats) + self.admitting < limit

    def next_turn(self, turns: Turns) -> Turn | None:
        return None if self.inbox is None else Turn(self, turns, "", True)

    def companions(self) -> Iterable[Cell]:
        return (self,) if self.is_entry else (self, *self.members.values())

    def start_idling(self) -> None:
        if (linger := self.blueprint.factory.linger) is not None and not self.gone:
            self.set(self.objects.alarms.now() + linger)

    def ring(self) -> None:
        if (left := (self.blueprint.factory.linger or 0) - self.idle_for()) > 0:
            self.set(self.objects.alarms.now() + left)
        else:
            self.objects.spawn(endings.end_if_idle, self)

    def clock(self) -> Timers:
        if self.timers is None:
            self.timers = Timers(self)
        return self.timers

    def header(self) -> dict[str, Any]:
        header = self.timers.header() if self.timers else {}
        if self.pool is not None:
            header["pool"] = self.pool
        if self.locked:
            header["locked"] = True
        return header

    def adopt(self, header: dict[str, Any], *, rolling_back: bool = False) -> None:
        self.pool = header.get("pool")
        self.locked = header.get("locked", False)
        if self.timers or "timers" in header:
            self.clock().adopt(header, rolling_back)
        self.objects.pools.update(self)
