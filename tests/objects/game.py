"""A small application whose objects record what happens to them, and run what a test gives them."""

import contextlib
import inspect
import itertools

import attrs
import trio

import zlink_trio as zl
from zlink_trio.testing import cluster


@attrs.frozen
class Run(zl.Request[None]):
    script: int


@attrs.frozen
class Add(zl.Request[int]):
    amount: int = 1


@attrs.frozen
class Note:
    number: int
    padding: str = ""


@attrs.frozen
class Notes(zl.Request[list[int]]):
    pass


@attrs.frozen
class Hello(zl.Request[str]):
    text: str = ""


@attrs.frozen
class Enter(zl.Request[str]):
    room: str
    text: str = ""


@attrs.frozen
class Match(zl.Request[str]):
    key: str = ""


@attrs.define
class Tally:
    total: int = 0
    notes: list[int] = attrs.Factory(list)


async def _called(function, *arguments):
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


class World:
    """Shared by all nodes. ``hooks[event]`` runs inside that callback, with its arguments."""

    def __init__(self):
        self.events = []
        self.hooks = {}
        self.scripts = []
        self.ticks = []
        self.cluster = None

    async def record(self, event, owner, *arguments):
        words = [a.context.id if isinstance(a, zl.Actor) else a for a in arguments]
        who = "lobby" if isinstance(owner, zl.EntrySpot) else owner.context.id
        self.events.append(" ".join([who, event, *filter(None, words)]))
        if event in self.hooks:
            await _called(self.hooks[event], owner, *arguments)

    def seen(self):
        """The events since the last call."""
        events, self.events = self.events, []
        return events

    @property
    def nodes(self):
        return self.cluster.nodes

    @property
    def spots(self):
        return self.cluster.get(zl.SpotClient)

    @property
    def actors(self):
        return self.cluster.get(zl.ActorClient)

    @property
    def spot_manager(self):
        return self.cluster.get(zl.SpotManager)

    @property
    def actor_manager(self):
        return self.cluster.get(zl.ActorManager)

    def script(self, function):
        self.scripts.append(function)
        return Run(len(self.scripts) - 1)

    async def in_spot(self, spot_id, function, **options):
        """Give what ``function(spot)`` gives in a turn of the Spot."""
        return await self._run(self.spots, spot_id, function, options)

    async def in_actor(self, actor_id, function, **options):
        """Give what ``function(spot, actor)`` gives in a turn of the actor."""
        return await self._run(self.actors, actor_id, function, options)

    async def _run(self, client, object_id, function, options):
        results = []

        async def keep(*arguments):
            results.append(await _called(function, *arguments))

        await client.request(object_id, self.script(keep), **options)
        return results[0]

    async def room(self, spot_id="r", spot_type="room"):
        return (await self.spot_manager.get_or_create(spot_type, spot_id)).ref

    async def player(self, actor_id="ada", actor_type="player", *, room=None):
        made = await self.actor_manager.get_or_create(actor_type, actor_id)
        if room is not None:
            await self.actor_manager.join(actor_id, room)
        return made.ref

    async def seats(self, spot_id="r"):
        return await self.in_spot(spot_id, lambda spot: list(spot.context.actors))

    async def spot_of(self, actor_id):
        return await self.in_actor(actor_id, lambda spot, actor: actor.context.spot_id)


class Counting:
    state: Tally

    @zl.handler
    async def add(self, request: Add) -> int:
        before = self.state.total
        await trio.sleep(0.001)
        self.state.total = before + request.amount
        return self.state.total

    @zl.handler
    def note(self, message: Note) -> None:
        self.state.notes.append(message.number)

    @zl.handler
    def notes(self, request: Notes) -> list[int]:
        return self.state.notes


class Recording:
    def __init__(self, world: World):
        self.world = world

    async def on_initialize(self):
        await self.world.record("initialize", self)


class Scripted(Recording):
    @zl.handler
    async def run(self, request: Run) -> None:
        await _called(self.world.scripts[request.script], self)

    async def on_closing(self, closing: zl.Closing):
        await self.world.record("closing", self, closing.reason.value)

    async def tick(self, tick: zl.Tick):
        self.world.ticks.append(tick)
        if "tick" in self.world.hooks:
            await _called(self.world.hooks["tick"], self, tick)


class Player(Counting, Recording, zl.Actor):
    pass


class Ghost(Recording, zl.Actor):
    """An actor without ``state``."""

    marked = False


class Hosting(Scripted):
    @zl.actor_handler
    async def run_as(self, actor: zl.Actor, request: Run) -> None:
        await _called(self.world.scripts[request.script], self, actor)

    @zl.actor_handler
    async def enter(self, actor: zl.Actor, request: Enter) -> zl.Join[str]:
        if "enter" in self.world.hooks:
            await _called(self.world.hooks["enter"], self, actor)
        return zl.Join(request.room, Hello(request.text))

    @zl.actor_handler
    def match(self, actor: zl.Actor, request: Match) -> zl.Join[str]:
        return zl.Join.any("room", Hello(), key=request.key)

    async def on_actor_joined(self, actor: zl.Actor):
        await self.world.record("joined", self, actor)

    async def on_actor_left(self, actor: zl.Actor):
        await self.world.record("left", self, actor)


class Lobby(Hosting, zl.EntrySpot):
    async def on_create_actor(self, actor: zl.Actor, request: Hello | None) -> str:
        await self.world.record("create_actor", self, actor, request and request.text)
        return f"made {actor.context.id}"


class Hall(Hosting, zl.Spot):
    """A room without ``state``."""

    async def on_create(self, request: Hello | None) -> str:
        await self.world.record("create", self, request and request.text)
        return f"made for {request and request.text}"

    async def on_actor_join(self, actor_id: str, request: Hello | None) -> str:
        await self.world.record("join", self, actor_id, request and request.text)
        return self.context.id


class Room(Counting, Hall):
    pass


class Counter(Counting, Scripted, zl.Spot):
    pass


class Cache(Scripted, zl.Spot):
    """An Instance Spot without ``state``."""


def node(*, room=None, counter=None, player=None, room_class=Room, more=None, **placement):
    """The configuration of a node that hosts every type. Each dict is a factory's options."""

    def configure(options):
        mesh = options.add_route_mesh("game").listen().set_placement(**placement)
        mesh.add_entry_spot(Lobby)
        mesh.add_spot_factory("room", room_class, **(room or {}))
        mesh.add_spot_factory("hall", Hall)
        mesh.add_instance_spot_factory("counter", Counter, **(counter or {}))
        mesh.add_instance_spot_factory("cache", Cache, **(counter or {}))
        mesh.add_actor_factory("player", Player, **(player or {}))
        mesh.add_actor_factory("ghost", Ghost)
        if more is not None:
            more(options, mesh)

    return configure


def caller(options):
    options.add_route_mesh("game").listen()


@contextlib.asynccontextmanager
async def game(*configurations, **options):
    """One node for each configuration. Calls through the ``World`` start at the first."""
    world = World()

    def setup(app):
        app.add_zlink_framework(lambda options: options.services().add_singleton(World, world))

    first, *others = configurations or [node()]
    async with cluster(first, nodes=1, setup=setup, **options) as world.cluster:
        for configure in others:
            await world.cluster.add_node(configure)
        world.seen()
        yield world


@contextlib.asynccontextmanager
async def lobby(remote, players=("ada", "bob", "cyd"), **settings):
    """The room ``r``, the ghost ``boo`` and players in no room; on two nodes if ``remote``."""
    first = node(max_spots=1, **settings) if remote else node(**settings)
    async with game(first) as world:
        for name in players:
            await world.player(name)
        await world.player("boo", "ghost")
        await world.room("near")  # It takes the first node's one place for a Spot.
        if remote:
            await world.cluster.add_node(node(**settings))
        await world.room("r")
        world.seen()
        yield world


async def together(*calls):
    """Start the calls in order and run them side by side. Gives each result or framework error."""
    results = [None] * len(calls)
    order = itertools.count()

    async def run():
        index = next(order)
        try:
            results[index] = await calls[index]
        except zl.FrameworkError as error:
            results[index] = error

    async with trio.open_nursery() as nursery:
        for _ in calls:
            nursery.start_soon(run)
    return results


@contextlib.asynccontextmanager
async def stuck(world, spot_id, **options):
    """Keep a turn of the Spot busy for the length of the block."""
    started, done = trio.Event(), trio.Event()

    async def wait(spot):
        started.set()
        await done.wait()

    await world.spots.send(spot_id, world.script(wait), **options)
    await started.wait()
    try:
        yield
    finally:
        done.set()


def node_id(member, mesh="game"):
    return member.get(zl.RouteMeshRuntime).status(mesh).node_id
