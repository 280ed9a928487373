"""An actor as its owner holds it: its room, its session and its grace period."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Final

import attrs

from zlink_trio.objects.blueprints import Blueprint
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.letters import EXPIRE, Letter
from zlink_trio.objects.links import Link
from zlink_trio.objects.turns import Turn, Turns

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects
    from zlink_trio.objects.spot_cell import SpotCell


LEAST_IDLE_SECONDS: Final = 60.0


@attrs.frozen
class Attachment:
    """The session that an actor is bound to: its gateway, and its number there."""

    link: Link
    id: int
    max_payload: int


class ActorCell(Cell):
    """An actor asks for one turn at a time, so a join or a released turn holds back its mailbox.

    ``turns`` is its room's, or ``own`` in the Entry Spot and between two Spots (``spot is None``).
    """

    __slots__ = (
        "attachment",
        "had_session",
        "leaving",
        "own",
        "queued_in",
        "rebinding",
        "spot",
        "turn",
    )

    is_actor = True

    def __init__(self, objects: Objects, blueprint: Blueprint, key: str, stay: str) -> None:
        super().__init__(objects, blueprint, key, stay)
        self.own = self.turns
        self.spot: SpotCell | None = None
        self.turn: Turn | None = None
        self.queued_in: Turns | None = None
        self.attachment: Attachment | None = None
        self.had_session = False
        self.rebinding = False  # It is moving here, and has a session to attach.
        self.leaving = 0  # Its room's orders to leave that wait for a write, and its letters too.

    def offer(self) -> None:
        if self.inbox and self.turn is None and self.queued_in is not self.turns:
            self.queued_in = self.turns
            self.turns.push(self)

    def next_turn(self, turns: Turns) -> Turn | None:
        """``None`` if the actor has changed rooms since it asked ``turns``."""
        if self.queued_in is not turns:
            return None
        self.queued_in = None
        if self.inbox is None or self.turn is not None or self.leaving or self.turns is not turns:
            return None
        self.turn = Turn(self, turns, "", True)
        return self.turn

    def refuse_cycle(self, chain: str) -> None:
        super().refuse_cycle(chain)
        if self.turn is not None:
            self.turn.refuse_cycle(chain, self.key)

    def companions(self) -> Iterable[Cell]:
        return (self,) if self.spot is None or self.spot.is_entry else self.spot.companions()

    @property
    def unloads_when_idle(self) -> bool:
        """Without a session to wait for, the grace period is a durable actor's idle timeout."""
        return self.durable and not self.had_session

    @property
    def grace(self) -> float | None:
        seconds = self.blueprint.factory.linger
        if seconds is not None and self.unloads_when_idle:
            return max(seconds, LEAST_IDLE_SECONDS)
        return seconds

    def start_grace(self, seconds: float | None = None) -> None:
        if seconds is None:
            seconds = self.grace
        if seconds is not None:
            self.set(self.objects.alarms.now() + seconds)

    def ring(self) -> None:
        self.home.receive(Letter(EXPIRE, self.key), self.stay)

    def header(self) -> dict[str, Any]:
        return {"session": True} if self.had_session else {}

    def adopt(self, header: dict[str, Any], *, rolling_back: bool = False) -> None:
        if not rolling_back:
            self.had_session = header.get("session", False)
