"""The location store: where hosts find each other, and who owns which object."""

from zlink_trio.locations.memory import MemoryStore
from zlink_trio.locations.sqlite import SqliteStore
from zlink_trio.locations.status import LocationStatus
from zlink_trio.locations.store import ABSENT, LocationStore, Put, Record
from zlink_trio.locations.urls import store_from_url

__all__ = [
    "ABSENT",
    "LocationStatus",
    "LocationStore",
    "MemoryStore",
    "Put",
    "Record",
    "SqliteStore",
    "store_from_url",
]
