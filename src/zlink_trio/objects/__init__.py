"""Spots and actors: state that is addressed by id, runs one turn at a time, and can move."""

from zlink_trio.objects.base import Actor, Closing, ClosingReason, EntrySpot, Join, Relocation, Spot
from zlink_trio.objects.builder import MeshBuilder
from zlink_trio.objects.clients import ActorClient, BoundSessions, SpotClient, SpotPublisher
from zlink_trio.objects.contexts import ActorContext, SpotContext
from zlink_trio.objects.managers import ActorManager, SpotManager
from zlink_trio.objects.marks import Overrun, Tick, actor_handler, subscription, timer
from zlink_trio.objects.query import LocationQuery, Page
from zlink_trio.objects.refs import ActorRef, Creation, SpotRef

__all__ = [
    "Actor",
    "ActorClient",
    "ActorContext",
    "ActorManager",
    "ActorRef",
    "BoundSessions",
    "Closing",
    "ClosingReason",
    "Creation",
    "EntrySpot",
    "Join",
    "LocationQuery",
    "MeshBuilder",
    "Overrun",
    "Page",
    "Relocation",
    "Spot",
    "SpotClient",
    "SpotContext",
    "SpotManager",
    "SpotPublisher",
    "SpotRef",
    "Tick",
    "actor_handler",
    "subscription",
    "timer",
]
