"""Messages, handlers and hosts that the messaging tests share.

Run as a program, it is one server of the channel "work": ``kit.py NAME --port N --store URL``.
"""

import argparse
import contextlib
import logging
import os
import socket

import attrs
import trio

import zlink_trio as zl
from tests.support.hosts import make_app, until
from zlink_trio import testing


@attrs.frozen
class Done:
    by: str
    number: int = 0


@attrs.frozen
class Work(zl.Request[Done]):
    number: int = 0
    hold: bool = False
    padding: str = ""


@attrs.frozen
class Note:
    number: int = 0
    hold: bool = False
    padding: str = ""


class Desk:
    """What one server has been given. A message with ``hold`` waits for ``release``."""

    def __init__(self, name):
        self.name = name
        self.started = []
        self.contexts = []
        self.release = trio.Event()

    async def take(self, message, context):
        self.started.append(message.number)
        self.contexts.append(context)
        if message.hold:
            await self.release.wait()


async def work(request: Work, desk: Desk, context: zl.MessageContext) -> Done:
    await desk.take(request, context)
    return Done(desk.name, request.number)


async def note(message: Note, desk: Desk, context: zl.MessageContext) -> None:
    await desk.take(message, context)


def tune(**settings):
    def configure(options):
        for name, value in settings.items():
            setattr(options.messaging(), name, value)

    return configure


NO_PROBES = tune(probe_interval=60, peer_timeout=120)


def store(url, lease=15.0):
    return lambda options: options.add_location_store(url, lease=lease, poll_interval=0.1)


def member(*, serves=True, peers=(), port=0, node_id=None, weight=100, handlers=(), **listen):
    """A node of the mesh "m", with the channel "work"."""

    def configure(options):
        mesh = options.add_route_mesh("m").listen(port, **listen).add_handler_group("desk")
        if node_id:
            mesh.set_routing_id(node_id)
        for peer in peers:
            mesh.connect(getattr(peer, "endpoint", peer))
        if serves:
            server = mesh.channel("work").server().set_weight(weight).add_handler_group("desk")
            for handler in handlers:
                server.add_handler(handler)
        else:
            mesh.channel("work").client()

    return configure


def caller(*peers, **more):
    return member(serves=False, peers=peers, **more)


class Node:
    """A host in this process."""

    def __init__(self, name, *configurers):
        self.desk = Desk(name)
        self._configurers = configurers
        self.app = make_app(self.configure)

    def configure(self, options):
        options.services().add_singleton(self.desk)
        options.handlers().group("desk").add(work).add(note)
        for configure in self._configurers:
            configure(options)

    def get(self, service):
        return self.app.get(service)

    async def start_and_stop(self):
        async with self.app.running():
            pass

    @property
    def mesh(self):
        return self.get(zl.RouteMeshRuntime).status("m")

    @property
    def endpoint(self):
        return self.mesh.endpoint

    @property
    def ready_peers(self):
        return {peer.node_id for peer in self.mesh.peers if peer.state is zl.PeerState.READY}

    async def sees_servers(self, count):
        await until(lambda: self.mesh.channels["work"].ready_servers == count)

    async def ask(self, message=Work(), **options):
        return await self.get(zl.ChannelClient).request("work", message, **options)

    async def tell(self, message, **options):
        await self.get(zl.ChannelClient).send("work", message, **options)


@contextlib.asynccontextmanager
async def cluster():
    """Gives ``await start(name, *configurers)``, and stops what is still running at the end."""
    nodes = []
    finished = trio.Event()

    async def host(node, task_status):
        async with node.app.running():
            task_status.started()
            await finished.wait()

    async def start(name, *configurers, setup=lambda app: None):
        node = Node(name, *configurers)
        setup(node.app)
        await nursery.start(host, node)
        nodes.append(node)
        return node

    async with trio.open_nursery() as nursery:
        yield start
        for node in nodes:
            node.desk.release.set()
        finished.set()


@contextlib.asynccontextmanager
async def pair_in_memory(*configurers, handlers=(), setup=None):
    """Gives the network, a caller and a server, for virtual time. ``place`` is each one's there."""
    async with testing.cluster(lambda options: None, 0, store=zl.MemoryStore(), setup=setup) as net:
        client = Node("c", caller(node_id="c"), *configurers)
        server = Node("s", member(node_id="s", handlers=handlers), *configurers)
        for node in client, server:
            node.place = await net.add_node(node.configure)
            node.app = node.place.app
        yield net, client, server
        server.desk.release.set()


class Meters:
    """``meters.attach`` is a host's set-up, and ``meters(name, **labels)`` reads a total."""

    def __init__(self):
        from opentelemetry.sdk.metrics import MeterProvider, export  # Spawned servers need none.

        self._reader = export.InMemoryMetricReader()
        self._provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def attach(self, app):
        app.metrics().use_meter_provider(self._provider)

    def __call__(self, name, **labels):
        (scope,) = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        metric = next(one for one in scope.metrics if one.name == f"zlink.{name}")
        points = [p for p in metric.data.data_points if labels.items() <= p.attributes.items()]
        return sum(p.count if hasattr(p, "count") else p.value for p in points)


class Proxy:
    """Relays TCP to a local endpoint. A muted direction swallows what is sent."""

    def __init__(self, endpoint):
        self.mute_up = self.mute_down = False
        self.seen = bytearray()
        self._port = port_of(endpoint)
        self._relays = set()

    async def run(self, task_status):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.endpoint = f"tcp://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        task_status.started(self)
        await trio.serve_listeners(self._relay, listeners)

    def cut(self):
        for scope in self._relays:
            scope.cancel()

    async def _relay(self, near):
        async def pump(source, sink, mute):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    self.seen += data
                    if not getattr(self, mute):
                        await sink.send_all(data)
            pumps.cancel_scope.cancel()

        with contextlib.suppress(OSError):
            far = await trio.open_tcp_stream("127.0.0.1", self._port)
            async with far, trio.open_nursery() as pumps:
                self._relays.add(pumps.cancel_scope)
                pumps.start_soon(pump, near, far, "mute_up")
                pumps.start_soon(pump, far, near, "mute_down")


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


async def spawn(processes, name, *arguments):
    """Start this file as a server, and wait until it serves."""
    process = processes.python("-m", "tests.mesh.kit", name, *arguments)
    process.endpoint = (await process.wait_for_output(r"^serving (\S+)"))[1]
    return process


async def _serve():
    cli = argparse.ArgumentParser()
    cli.add_argument("name")
    cli.add_argument("--port", type=int, default=0)
    cli.add_argument("--id")
    cli.add_argument("--store")
    cli.add_argument("--lease", type=float, default=15.0)
    cli.add_argument("--machine")
    cli.add_argument("--secret")
    cli.add_argument("--peer", action="append", default=[])
    cli.add_argument("--peer-timeout", type=float, default=5.0)
    args = cli.parse_args()
    logging.basicConfig(level=logging.WARNING)
    if args.machine:
        socket.gethostname = lambda: args.machine

    async def take(message, context):
        if message.hold:
            os.write(1, f"holding {message.number}\n".encode())
            await trio.sleep_forever()

    configurers = [
        member(port=args.port, node_id=args.id, secret=args.secret, peers=args.peer),
        tune(peer_timeout=args.peer_timeout),
    ]
    if args.store:
        configurers.append(store(args.store, args.lease))
    node = Node(args.name, *configurers)
    node.desk.take = take
    async with trio.open_nursery() as nursery:
        await nursery.start(node.app.run)
        print("serving", node.endpoint)


if __name__ == "__main__":
    trio.run(_serve)
