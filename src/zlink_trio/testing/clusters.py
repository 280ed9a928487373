"""A cluster of real hosts that share one process, one clock and one store."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, Unpack, final

import attrs
import trio
import trio.testing

from zlink_trio.app import App, Module, Options, Registration
from zlink_trio.connector import Connector, ConnectorOptions
from zlink_trio.contracts import Unavailable
from zlink_trio.hosting.lifecycle import unwrapped
from zlink_trio.http.runtime import HttpRuntime
from zlink_trio.locations.memory import MemoryStore
from zlink_trio.locations.store import LocationStore
from zlink_trio.streams.runtime import StreamRuntime
from zlink_trio.testing.guards import HandlerErrors, clock_held_while
from zlink_trio.testing.http import Http
from zlink_trio.testing.network import MemoryNetwork
from zlink_trio.testing.nodes import Node
from zlink_trio.testing.transport import Fabric, MemoryTransport

T = TypeVar("T")
Configure: TypeAlias = Callable[[Options], Any] | Module | type[Module]


@attrs.frozen
class _Recipe:
    configure: Configure
    overrides: Mapping[Any, Any]
    setup: Callable[[App], object] | None
    move_between_turns: bool
    store_given: bool

    def apply(self, app: App) -> None:
        app.add_zlink_framework(self.configure)
        if self.setup is not None:
            self.setup(app)
        app.add_zlink_framework(self._finish)

    def _finish(self, options: Options) -> None:
        for service, provider in self.overrides.items():
            options.services().replace(service, provider)
        if self.move_between_turns:
            options._move_between_turns = True


@contextlib.asynccontextmanager
async def cluster(
    configure: Configure,
    nodes: int = 2,
    *,
    overrides: Mapping[Any, Any] | None = None,
    setup: Callable[[App], object] | None = None,
    move_between_turns: bool = False,
    store: LocationStore | None = None,
) -> AsyncIterator[Cluster]:
    """Run ``nodes`` hosts in memory for the length of the block, then stop them.

    A handler's unexpected exception cancels the block and is raised from it.

    Args:
        configure: What the application gives to ``add_zlink_framework``.
        overrides: Services to replace, each by an instance, a class or a factory.
        setup: Called with each node's ``App``, for hosted services, config and the like.
        move_between_turns: Move each object after every turn, so that data kept outside its
            ``state`` is lost at once rather than at the next deploy.
        store: Used in place of the application's own. By default, a new ``MemoryStore``, and
            a ``UserWarning`` if nodes would find each other only thanks to it.
    """
    recipe = _Recipe(configure, overrides or {}, setup, move_between_turns, store is not None)
    store = MemoryStore() if store is None else store
    test = trio.CancelScope()
    errors = HandlerErrors(test)
    try:
        with errors.listening(), test, unwrapped():
            async with store.open(), trio.open_nursery() as nursery:
                running = Cluster(recipe, store, errors, nursery)
                with clock_held_while(running._has_jobs):
                    for _ in range(nodes):
                        await running.add_node()
                    yield running
                    await running._stop()
                nursery.cancel_scope.cancel()
    finally:
        # It takes the place of the test's own failure, which is likely to be its consequence.
        if errors.unexpected:
            raise errors.unexpected[0]


@final
class Cluster:
    """``nodes`` has every node that was started, in order; ``store`` is the store they share.

    ``http`` and ``connect`` take the living nodes in turn, as a load balancer would.
    """

    def __init__(
        self, recipe: _Recipe, store: LocationStore, errors: HandlerErrors, nursery: trio.Nursery
    ) -> None:
        self.nodes: list[Node] = []
        self.store = store
        self.http = Http(lambda: self._next(HttpRuntime)._http_target())
        self._recipe = recipe
        self._errors = errors
        self._nursery = nursery
        self._fabric = Fabric()
        self._made: list[Node] = []
        self._turns = {HttpRuntime: itertools.count(), StreamRuntime: itertools.count()}
        self._balancer = MemoryNetwork(lambda: [n._network for n in self._in_turn(StreamRuntime)])

    @property
    def alive(self) -> list[Node]:
        return [node for node in self.nodes if node.alive]

    def get(self, service: Callable[..., T]) -> T:
        """A service of the first living node."""
        if not self.alive:
            raise Unavailable("no node of the cluster is alive")
        return self.alive[0].get(service)

    async def add_node(
        self, configure: Configure | None = None, *, overrides: Mapping[Any, Any] | None = None
    ) -> Node:
        """Start a node and let it link. Another ``configure`` gives it another role or version."""
        node = Node(f"node-{len(self._made)}", self._fabric, self.store, self._nursery)
        self._made.append(node)
        recipe = self._recipe
        attrs.evolve(
            recipe,
            configure=configure or recipe.configure,
            overrides={**recipe.overrides, **(overrides or {})},
        ).apply(node.app)
        await self._nursery.start(node._pump.run)
        await self._nursery.start(node._run, name=node.name)
        self.nodes.append(node)
        if not recipe.store_given:
            self._warn_of_missing_store(node)
        await trio.testing.wait_all_tasks_blocked()
        for other in self.alive:
            other._options._locations.refresh()
        await trio.testing.wait_all_tasks_blocked()
        return node

    async def connect(
        self, stream: str | None = None, *, path: str = "", **options: Unpack[ConnectorOptions]
    ) -> Connector:
        """Like ``Node.connect``. With ``reconnect=True``, it comes back through a living node."""
        gateway = self._able(StreamRuntime)[0]
        return await gateway._connect(self._balancer, stream, path, options)

    def expect_error(
        self, kind: type[BaseException] = Exception
    ) -> contextlib.AbstractContextManager[list[BaseException]]:
        """A block in which a handler must raise ``kind``. It gives the list of those raised."""
        return self._errors.expecting(kind)

    def cut(self, node: Node, other: Node | None = None, *, one_way: bool = False) -> None:
        """Let nothing pass between two nodes, or between one and all the present others."""
        self._fabric.cuts.update(self._ways(node, other, one_way))

    def delay(
        self, node: Node, other: Node | None = None, *, seconds: float, one_way: bool = False
    ) -> None:
        """Make each message from now on take ``seconds``. Their order holds."""
        self._fabric.delays.update(dict.fromkeys(self._ways(node, other, one_way), seconds))

    def drop(self, node: Node, other: Node | None = None) -> None:
        """Reset the connections, losing what is on its way. The nodes link again by themselves."""
        for source, target in self._ways(node, other, one_way=True):
            source.drop(target)

    def heal(self, node: Node | None = None, other: Node | None = None) -> None:
        """Undo cuts and delays: between two nodes, of one, or all. What was held back arrives."""
        for one in self.nodes if node is None else [node]:
            for way in self._ways(one, other, one_way=False):
                self._fabric.cuts.discard(way)
                self._fabric.delays.pop(way, None)
        self._fabric.wake()

    def _warn_of_missing_store(self, newest: Node) -> None:
        linking = [n for n in self.nodes if (own := n.get(Registration)).meshes or own.channels]
        without = [node.name for node in linking if not node._options._store_added]
        if newest in linking and len(linking) > 1 and without:
            warnings.warn(
                f"options.add_location_store() was not called for {' and '.join(without)}. Here "
                "they share the test kit's store, but real processes would neither find each other "
                "nor share Spots and actors. Add the call; or, if it is left out on purpose, pass "
                "store=zl.MemoryStore() to cluster()",
                stacklevel=3,
            )

    def _ways(
        self, node: Node, other: Node | None, one_way: bool
    ) -> Iterator[tuple[MemoryTransport, MemoryTransport]]:
        for peer in self.nodes if other is None else [other]:
            if peer is not node:
                yield node._transport, peer._transport
                if not one_way:
                    yield peer._transport, node._transport

    def _able(self, service: type) -> list[Node]:
        if able := [node for node in self.alive if node._has(service)]:
            return able
        raise Unavailable(f"no living node has {getattr(service, '__zlink_needs__', service)}")

    def _in_turn(self, service: type) -> list[Node]:
        able = [node for node in self.alive if node._has(service)]
        first = next(self._turns[service]) % max(1, len(able))
        return able[first:] + able[:first]

    def _next(self, service: type) -> Node:
        return (self._in_turn(service) or self._able(service))[0]

    def _has_jobs(self) -> bool:
        return any(node.app._host and node.app._host.pool.jobs for node in self._made)

    async def _stop(self) -> None:
        self.heal()
        for node in self.nodes:
            node.store.heal()
        await trio.testing.wait_all_tasks_blocked()  # What the test's last line set off may finish.
        for node in self.nodes:
            node.app._lifecycle.request_stop(relocate=False)
        for node in self.nodes:
            await node._ended.wait()
