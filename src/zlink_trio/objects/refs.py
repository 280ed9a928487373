"""Snapshots of where an object lives."""

from __future__ import annotations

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
