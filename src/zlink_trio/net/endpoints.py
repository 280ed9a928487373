"""Addresses written as ``scheme://host:port``."""

from __future__ import annotations

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

import attrs

from zlink_trio.contracts import ConfigurationError

_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_SECURE = frozenset({"https", "wss", "tls"})


@attrs.frozen
class Endpoint:
    scheme: str
    host: str  # An IPv6 address has no brackets here.
    port: int
    path: str = ""  # With its query, if it has one.

    @property
    def secure(self) -> bool:
        return self.scheme in _SECURE

    @property
    def authority(self) -> str:
        return format_address(self.host, self.port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_endpoint(text: str, schemes: Collection[str]) -> Endpoint:
    """Read an endpoint that has one of ``schemes``, or raise ``ConfigurationError``."""

    def wrong(what: str) -> ConfigurationError:
        forms = " or ".join(f"{scheme}://host:port" for scheme in schemes)
        return ConfigurationError(f"endpoint {text!r} {what}; write {forms}")

    if not isinstance(text, str):
        raise wrong("is not a string")
    try:
        parts = urlsplit(text.strip())
    except ValueError:
        raise wrong("has a malformed host") from None
    if parts.scheme not in schemes:
        raise wrong("has the wrong scheme" if "://" in text else "has no scheme")
    if parts.username is not None:
        raise wrong("cannot hold a user name")
    if parts.netloc.count(":") > 1 and "[" not in parts.netloc:
        raise wrong("needs brackets around its IPv6 address")
    if not parts.hostname:
        raise wrong("has no host")
    try:
        port = _DEFAULT_PORTS.get(parts.scheme) if parts.port is None else parts.port
    except ValueError:
        raise wrong("needs a port from 0 to 65535") from None
    if port is None:
        raise wrong("has no port")
    path = f"{parts.path or '/'}?{parts.query}" if parts.query else parts.path
    return Endpoint(parts.scheme, parts.hostname, port, "" if path == "/" else path)
