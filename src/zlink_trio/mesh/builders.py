"""What ``add_route_mesh``, ``add_client_server_channel`` and ``add_fanout_channel`` return.

Builders only record. Their mistakes are reported together when the host starts.
"""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Iterable
from typing import Any, Self

import attrs

from zlink_trio.contracts import ConfigurationError
from zlink_trio.hosting.problems import Problems
from zlink_trio.mesh.fanout import checked_topic
from zlink_trio.mesh.handlers import Declared
from zlink_trio.mesh.settings import checked_name, checked_seconds, checked_weight, peer_endpoint
from zlink_trio.net.endpoints import Endpoint


@attrs.define
class NodeSpec:
    """What was said about one node. ``listen`` is ``None`` for one that only dials."""

    listen: int | str | None
    advertise: str | None = None
    secret: str | None = attrs.field(default=None, repr=False)
    insecure: bool = False
    node_id: str = attrs.Factory(lambda: f"node-{uuid.uuid4()}")
    peers: dict[Endpoint, str | None] = attrs.Factory(dict)


class _Builder:
    def __init__(self, where: str, problems: Problems) -> None:
        self._where = where
        self._problems = problems
        self._done: set[str] = set()

    def _once(self, call: str) -> None:
        if call in self._done:
            self._problems.add(f"{self._where}: {call} is called twice; keep one")
        self._done.add(call)


class _Handles(_Builder):
    def __init__(self, where: str, problems: Problems) -> None:
        super().__init__(where, problems)
        self._groups: list[str] = []
        self._handlers: list[Declared] = []

    def add_handler_group(self, group: str) -> Self:
        """Serve the handlers of ``options.handlers().group(group)`` here."""
        self._groups.append(group)
        return self

    def add_handler(self, handler: Callable[..., Any], *, packet_name: str | None = None) -> Self:
        """Serve one handler here, with no group."""
        self._handlers.append(Declared(handler, packet_name))
        return self


class _Listens(_Builder):
    _spec: NodeSpec

    def listen(
        self,
        endpoint: int | str = 0,
        *,
        advertise: str | None = None,
        secret: str | None = None,
        insecure: bool = False,
    ) -> Self:
        """Listen on a port (0 picks a free one) or on ``tcp://host:port``.

        An address that is not loopback needs ``secret=`` or ``insecure=True``. ``advertise`` is the
        host, or ``tcp://host:port``, that peers should dial; a wildcard address needs one.
        """
        self._once("listen()")
        spec = self._spec
        spec.listen, spec.advertise, spec.secret = endpoint, advertise, secret
        spec.insecure = insecure
        return self

    def set_routing_id(self, node_id: str) -> Self:
        """Fix the node's id. By default it is new at each start."""
        self._once("set_routing_id() or set_routing_id_prefix()")
        with self._problems.collect(self._where):
            self._spec.node_id = checked_name("a node id", node_id)
        return self

    def set_routing_id_prefix(self, prefix: str) -> Self:
        """Make the node's id ``<prefix>-<uuid>``."""
        if not (isinstance(prefix, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", prefix)):
            self._problems.add(
                f"{self._where}: prefix {prefix!r} must be 1-64 of A-Z a-z 0-9 . _ -"
            )
            return self
        return self.set_routing_id(f"{prefix}-{uuid.uuid4()}")


class _Dials(_Builder):
    _spec: NodeSpec

    def connect(self, endpoint: str, *, node_id: str | None = None) -> Self:
        """Keep ``tcp://host:port`` linked. With ``node_id``, any other node there is refused."""
        with self._problems.collect(self._where):
            if node_id is not None:
                checked_name("a node id", node_id)
            self._spec.peers[peer_endpoint(endpoint)] = node_id
        return self


class _Calls(_Builder):
    _request_timeout: float | None = None

    def set_request_timeout(self, seconds: float) -> Self:
        """Override the host's default for calls made here."""
        with self._problems.collect(self._where):
            self._request_timeout = checked_seconds("the request timeout", seconds)
        return self


class ChannelServerBuilder(_Handles):
    _weight = 100

    def set_weight(self, weight: int) -> Self:
        """Set this server's share of the channel's calls, 0 to 10,000."""
        with self._problems.collect(self._where):
            self._weight = checked_weight(weight)
        return self


class MeshChannelBuilder(_Builder):
    """A channel of a mesh. It takes one role, and a server may also call."""

    _server: ChannelServerBuilder | None = None

    def server(self) -> ChannelServerBuilder:
        self._once("server() or client() (a server may also call)")
        self._server = ChannelServerBuilder(self._where, self._problems)
        return self._server

    def client(self) -> Self:
        self._once("server() or client() (a server may also call)")
        return self


class RouteMeshBuilder(_Listens, _Dials, _Calls, _Handles):
    """This host's node in one mesh. Handlers added here take node-direct calls."""

    def __init__(self, name: str, problems: Problems) -> None:
        super().__init__(f"mesh {name!r}", problems)
        self.name = name
        self._spec = NodeSpec(listen=0)
        self._channels: dict[str, MeshChannelBuilder] = {}

    def channel(self, name: str) -> MeshChannelBuilder:
        builder = MeshChannelBuilder(f"channel {name!r}", self._problems)
        return self._channels.setdefault(name, builder)


class ServerBuilder(_Listens, ChannelServerBuilder):
    """The server of a ClientServer channel."""

    def __init__(self, where: str, problems: Problems) -> None:
        super().__init__(where, problems)
        self._spec = NodeSpec(listen=0)


class ClientBuilder(_Dials, _Calls):
    """The client of a ClientServer channel. It links with its endpoints and the store's."""

    def __init__(self, where: str, problems: Problems, secret: str | None) -> None:
        super().__init__(where, problems)
        self._spec = NodeSpec(listen=None, secret=secret)


class ClientServerBuilder(_Builder):
    """A channel with a listener of its own. A host may have both roles."""

    _server: ServerBuilder | None = None
    _client: ClientBuilder | None = None

    def server(self) -> ServerBuilder:
        self._once("server()")
        self._server = ServerBuilder(self._where, self._problems)
        return self._server

    def client(self, *, secret: str | None = None) -> ClientBuilder:
        self._once("client()")
        self._client = ClientBuilder(self._where, self._problems, secret)
        return self._client


class FanoutBuilder(_Handles):
    """A channel of events. A host may have both roles; the handlers are the subscriber's."""

    _publisher: NodeSpec | None = None
    _subscriber: NodeSpec | None = None
    _topics: list[str] | None = None

    def enable_publisher(
        self,
        endpoint: int | str = 0,
        *,
        advertise: str | None = None,
        secret: str | None = None,
        insecure: bool = False,
    ) -> Self:
        """Listen for subscribers. The arguments are those of a mesh's ``listen``."""
        self._once("enable_publisher()")
        self._publisher = NodeSpec(endpoint, advertise, secret, insecure)
        return self

    def enable_subscriber(
        self, *endpoints: str, topics: Iterable[str] | None = None, secret: str | None = None
    ) -> Self:
        """Receive from the publishers at ``endpoints``, or with none from all that are discovered.

        ``topics`` narrows what is sent here. One that ends in ``*`` matches by prefix.
        """
        self._once("enable_subscriber()")
        self._subscriber = NodeSpec(listen=None, secret=secret)
        for endpoint in endpoints:
            with self._problems.collect(self._where):
                self._subscriber.peers[peer_endpoint(endpoint)] = None
        if topics is not None:
            with self._problems.collect(self._where):
                self._topics = _checked_topics([topics] if isinstance(topics, str) else topics)
        return self


def _checked_topics(topics: Iterable[str]) -> list[str]:
    try:
        checked = [checked_topic(topic) for topic in topics]
    except ValueError as error:
        raise ConfigurationError(str(error)) from None
    if not checked:
        raise ConfigurationError("topics= is empty, so nothing would arrive; leave it out for all")
    return checked
