"""The limits and defaults that all of a host's links share, and where one listener stands."""

from __future__ import annotations

import ipaddress

import attrs

from zlink_trio.contracts import ConfigurationError
from zlink_trio.hosting.problems import Problems
from zlink_trio.net.endpoints import Endpoint, format_address, parse_endpoint

MAX_WEIGHT = 10_000
_LARGEST_MESSAGE = 1024**3


@attrs.define
class MessagingOptions:
    """``options.messaging()``. A listener may override the last four."""

    request_timeout: float = 10.0
    send_timeout: float = 1.0
    server_wait: float = 5.0
    probe_interval: float = 1.0
    peer_timeout: float = 5.0
    max_message_bytes: int = 16 * 1024 * 1024
    credit_messages: int = 4096
    credit_bytes: int = 32 * 1024 * 1024  # So that one large, slow request holds up no others.
    bind_host: str = "127.0.0.1"
    advertise_host: str | None = None
    secret: str | None = attrs.field(default=None, repr=False)
    insecure: bool = False

    def _validated(self, problems: Problems) -> MessagingOptions:
        """A copy that later changes cannot reach."""
        times = ("request_timeout", "send_timeout", "server_wait", "probe_interval", "peer_timeout")
        sizes = ("max_message_bytes", "credit_messages", "credit_bytes")
        copy = attrs.evolve(self)
        for name in sizes:
            value = getattr(self, name)
            if type(value) is not int or not 0 < value <= _LARGEST_MESSAGE:
                problems.add(f"options.messaging().{name} must be 1 to 2**30, not {value!r}")
                setattr(copy, name, 1)  # So that the rest of the set-up can still be checked.
        with problems.collect("options.messaging()"):
            for name in times:
                checked_seconds(name, getattr(self, name))
            if self.peer_timeout < 2 * self.probe_interval:
                raise ConfigurationError("peer_timeout must be at least twice probe_interval")
        return copy


@attrs.frozen
class Listener:
    """Where a node listens, and what it tells others to dial. Port 0 is the bound port."""

    bind: Endpoint
    advertise: Endpoint


def plan_listener(
    where: int | str,
    advertise: str | None,
    defaults: MessagingOptions,
    *,
    protected: bool,
) -> Listener:
    if isinstance(where, int):
        where = f"tcp://{format_address(defaults.bind_host, where)}"
    bind = _tcp_endpoint(where)
    if bind.host == "*":
        bind = attrs.evolve(bind, host="0.0.0.0")
    problems = Problems()
    if not bind.is_loopback and not protected:
        problems.add(
            f"{bind} can be reached from other machines; pass secret=, or insecure=True if the "
            "network is trusted"
        )
    advertise = advertise or defaults.advertise_host
    with problems.collect():
        if advertise is None:
            if _is_wildcard(bind.host):
                raise ConfigurationError(f"peers cannot dial {bind}; pass advertise='this host'")
            public = attrs.evolve(bind, port=0)
        elif "://" in advertise:
            public = peer_endpoint(advertise)
        else:
            host = advertise.strip().strip("[]")
            public = attrs.evolve(peer_endpoint(f"tcp://{format_address(host, 1)}"), port=0)
    problems.raise_all()
    return Listener(bind, public)


def peer_endpoint(text: str) -> Endpoint:
    endpoint = _tcp_endpoint(text)
    if _is_wildcard(endpoint.host) or endpoint.port == 0:
        raise ConfigurationError(f"{text!r} cannot be dialled; give a real host and port")
    return endpoint


def checked_seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ConfigurationError(f"{name} must be seconds above 0, not {value!r}")
    return value


def checked_weight(weight: int) -> int:
    if type(weight) is not int or not 0 <= weight <= MAX_WEIGHT:
        raise ConfigurationError(f"a weight is an integer from 0 to {MAX_WEIGHT}, not {weight!r}")
    return weight


def checked_name(what: str, name: str) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise ConfigurationError(f"{what} must be printable text and not blank, not {name!r}")
    if len(name.encode()) > 255:
        raise ConfigurationError(f"{what} {name[:20]!r}... is over 255 bytes")
    return name


def _tcp_endpoint(text: str) -> Endpoint:
    endpoint = parse_endpoint(text, ("tcp",))
    if endpoint.path:
        raise ConfigurationError(f"endpoint {text!r} cannot have a path; write tcp://host:port")
    return endpoint


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return host == "*"
