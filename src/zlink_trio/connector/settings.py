"""What can be set on a connector. The defaults are those of ZLink's connectors."""

from __future__ import annotations

import inspect
import random
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, final

import attrs

from zlink_trio.codecs import Codecs
from zlink_trio.connector.states import Disconnected
from zlink_trio.contracts import ConfigurationError, FrameworkError
from zlink_trio.net.network import Network, SocketNetwork
from zlink_trio.net.tls import FilePath
from zlink_trio.wire import MAX_PAYLOAD_BYTES

if TYPE_CHECKING:
    from zlink_trio.connector.client import Connector


def _positive(default: float) -> Any:
    def check(owner: object, field: attrs.Attribute[float], value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
            raise ConfigurationError(f"{field.name} must be a number above 0, not {value!r}")

    return attrs.field(default=default, validator=check)


@final
@attrs.frozen(kw_only=True)
class Heartbeat:
    """Ping every ``interval`` seconds, and give up after ``timeout`` seconds of silence."""

    interval: float = _positive(1.0)
    timeout: float = _positive(5.0)

    def __attrs_post_init__(self) -> None:
        if self.timeout <= self.interval:
            raise ConfigurationError("a heartbeat's timeout must be longer than its interval")


@final
@attrs.frozen(kw_only=True)
class Reconnect:
    """Wait ``first`` seconds, doubling to ``longest``, for ``attempts`` in a row (or for ever)."""

    first: float = _positive(0.25)
    longest: float = _positive(5.0)
    attempts: int | None = None

    def delays(self) -> Iterator[float]:
        """Each is cut by up to half at random, so that clients do not all come back at once."""
        delay = min(self.first, self.longest)
        while True:
            yield delay * random.uniform(0.5, 1)
            delay = min(delay * 2, self.longest)


class ConnectorOptions(TypedDict, total=False):
    """The keyword arguments of ``open_connector``; ``docs/connectors.md`` describes each."""

    on_connected: Callable[[Connector], Awaitable[object]] | None
    on_disconnected: Callable[[Disconnected], object] | None
    on_error: Callable[[FrameworkError], object] | None
    reconnect: Reconnect | bool | None
    heartbeat: Heartbeat | bool | None
    headers: Mapping[str, str]
    ca_file: FilePath | None
    ssl_context: ssl.SSLContext | None
    codecs: Codecs
    connect_timeout: float
    request_timeout: float
    wait_timeout: float
    max_payload: int
    max_unread: int
    max_unsent: int
    network: Network


def _plain(owner: object, field: attrs.Attribute[Any], callback: object) -> None:
    if inspect.iscoroutinefunction(callback):
        raise ConfigurationError(f"{field.name} must be a plain function: nothing would await it")


def _reconnect(value: Reconnect | bool | None) -> Reconnect:
    return Reconnect() if value is True else value or Reconnect(attempts=0)


def _heartbeat(value: Heartbeat | bool | None) -> Heartbeat | None:
    return Heartbeat() if value is True else value or None


@attrs.frozen(kw_only=True)
class Settings:
    on_connected: Callable[[Connector], Awaitable[object]] | None = None
    on_disconnected: Callable[[Disconnected], object] | None = attrs.field(
        default=None, validator=_plain
    )
    on_error: Callable[[FrameworkError], object] | None = attrs.field(
        default=None, validator=_plain
    )
    reconnect: Reconnect = attrs.field(factory=Reconnect, converter=_reconnect)
    heartbeat: Heartbeat | None = attrs.field(factory=Heartbeat, converter=_heartbeat)
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    ca_file: FilePath | None = None
    ssl_context: ssl.SSLContext | None = None
    codecs: Codecs = attrs.Factory(Codecs)
    connect_timeout: float = _positive(5.0)
    request_timeout: float = _positive(30.0)
    wait_timeout: float = _positive(5.0)
    max_payload: int = _positive(MAX_PAYLOAD_BYTES)
    max_unread: int = _positive(1024)
    max_unsent: int = _positive(1024 * 1024)
    network: Network = attrs.Factory(SocketNetwork)
