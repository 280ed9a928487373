"""Picks a store by its URL, and imports only that provider.

Errors do not quote the URL: a password with an unescaped ``/`` or ``?`` could be anywhere.
"""

from __future__ import annotations

import ssl
from collections.abc import Collection
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from zlink_trio.contracts import ConfigurationError
from zlink_trio.locations.memory import MemoryStore
from zlink_trio.locations.sqlite import SqliteStore
from zlink_trio.locations.store import LocationStore
from zlink_trio.net.tls import client_context

_TLS_FILES = ("ca_file", "cert_file", "key_file")
_ESCAPE = "percent-encode any / ? # [ ] in a password"


def store_from_url(url: str, *, create: bool = True) -> LocationStore:
    """The store that ``url`` names, not yet opened. Raises ``ConfigurationError``.

    Without ``create``, opening a SQLite file that is missing fails instead of making it.
    """
    url = url.strip()
    scheme, separator, rest = url.partition("://")
    match scheme.lower() + separator:
        case "memory://" if not rest:
            return MemoryStore()
        case "sqlite://":
            return _sqlite(rest, create)
        case "redis://" | "rediss://":
            return _redis(url)
    raise ConfigurationError(
        "a store URL is sqlite:///file, redis://host:port, rediss://host:port or memory://"
    )


def _sqlite(rest: str, create: bool) -> LocationStore:
    path, _, query = rest.partition("?")
    if not path.startswith("/"):
        raise ConfigurationError(
            "a SQLite URL is sqlite:///relative/file or sqlite:////absolute/file"
        )
    return SqliteStore(unquote(path[1:]), create=create, **_settings(query, ["timeout"]))


def _redis(url: str) -> LocationStore:
    try:
        from zlink_trio.locations.redis import RedisStore
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            "a Redis store needs hiredis: pip install 'zlink-trio[redis]'"
        ) from error
    address = _redis_address(url)
    if address is None:
        raise ConfigurationError(
            f"a Redis URL is redis://[[user]:password@]host[:port][/database number]; {_ESCAPE}"
        )
    parts = urlsplit(url)
    secure = parts.scheme == "rediss"
    known = ["prefix", "timeout", "trust_persistence", *(_TLS_FILES if secure else ())]
    settings = _settings(parts.query, known)
    if secure:
        settings["tls"] = _tls(*(settings.pop(name, None) for name in _TLS_FILES))
    return RedisStore(**address, **settings)


def _redis_address(url: str) -> dict[str, Any] | None:
    try:
        parts = urlsplit(url)
        port, database = parts.port or 6379, int(parts.path.strip("/") or 0)
    except ValueError:
        return None
    if not parts.hostname or "#" in url or database < 0:
        return None
    return {
        "host": parts.hostname,
        "port": port,
        "database": database,
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
    }


def _settings(query: str, known: Collection[str]) -> dict[str, Any]:
    settings: dict[str, Any] = dict(parse_qsl(query, keep_blank_values=True))
    if not settings.keys() <= set(known):
        raise ConfigurationError(f"this kind of store URL takes only ?{'=, '.join(known)}=")
    if "timeout" in settings:
        try:
            settings["timeout"] = float(settings["timeout"])
        except ValueError:
            raise ConfigurationError("timeout= in a store URL is a number of seconds") from None
    if "trust_persistence" in settings:
        word = settings["trust_persistence"].lower()
        if word not in ("true", "false"):
            raise ConfigurationError("trust_persistence= in a store URL is true or false")
        settings["trust_persistence"] = word == "true"
    return settings


def _tls(ca_file: str | None, cert_file: str | None, key_file: str | None) -> ssl.SSLContext:
    if key_file and not cert_file:
        raise ConfigurationError("key_file= in a store URL needs cert_file=")
    context = client_context(ca_file)
    if cert_file:
        try:
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise ConfigurationError(
                f"cannot load cert_file= or key_file= of the store URL: {error}"
            ) from None
    return context
