"""Snapshots of where an object lives. ``node`` is empty for one that is only stored."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, TypeVar

import attrs


@attrs.frozen
class SpotRef:
    """One life of a Spot. Creating the id again gives a new ``generation``; a move keeps it."""

    id: str
    type: str
    generation: str
    mesh: str
    node: str


@attrs.frozen
class ActorRef:
    """One life of an actor. Creating the id again gives a new ``generation``; a move keeps it."""

    id: str
    type: str
    generation: str
    mesh: str
    node: str


Ref = TypeVar("Ref", SpotRef, ActorRef)


@attrs.frozen
class Creation(Generic[Ref]):
    """The result of ``create`` or ``get_or_create``. If not ``created``, no callback ran."""

    ref: Ref
    created: bool
    reply: Any = None


if TYPE_CHECKING:
    Reply = TypeVar("Reply")

    class Answered(Creation[Ref], Generic[Ref, Reply]):
        """To a type checker, the ``Creation`` of a request that declares its reply."""

        reply: Reply
