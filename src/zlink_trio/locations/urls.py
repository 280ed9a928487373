"""Picks a store by its URL, and imports only that provider."""

from __future__ import annotations

from zlink_trio.contracts import ConfigurationError
from zlink_trio.locations.memory import MemoryStore
from zlink_trio.locations.store import LocationStore


def store_from_url(url: str, *, trust_persistence: bool = False) -> LocationStore:
    """The store that ``url`` names, not yet opened. Raises ``ConfigurationError``."""
    scheme, _, rest = url.strip().partition("://")
    match scheme.lower():
        case "memory" if not rest:
            return MemoryStore(trust_persistence=trust_persistence)
    # The text is not repeated: it may hold a password.
    raise ConfigurationError(
        "a store URL is sqlite:///file, redis://host:port, rediss://host:port or memory://"
    )
