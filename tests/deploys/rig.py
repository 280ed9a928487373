"""A small game on the test cluster: one gateway, and the hosts that a test adds.

``world.run(id, script)`` runs ``script(spot)`` as a turn of that Spot, wherever it is, so each test
shows its own handler. ``world.hooks[name]`` runs inside the callback of that name.
"""

import contextlib
import inspect
import json

import attrs
import trio

import zlink_trio as zl
from zlink_trio.connector import Disconnected
from zlink_trio.testing import cluster

LEASE = 15


@attrs.define
class Notes:
    items: list[int] = attrs.Factory(list)
    ratio: float = 0.0
    blob: str = ""


@attrs.frozen
class Run(zl.Request[None]):
    script: int


@attrs.frozen
class Note(zl.Request[int]):
    item: int


@attrs.frozen
class Noted:
    item: int


@attrs.frozen
class Login(zl.Request[None]):
    name: str


async def _call(function, *arguments):
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result


class World:
    def __init__(self):
        self.cluster = self.gateway = None
        self.events = []
        self.hooks = {}
        self.scripts = []
        self.results = {}

    async def host(self, name, *, version=0, settings=None, **factories):
        """Start a node. ``room=``, ``player=`` and ``durable=`` adjust its factories."""
        durable = factories.get("durable", False)

        def configure(options):
            options.application_version = version
            mesh = options.add_route_mesh("m").listen().set_routing_id(name)
            room = {"cls": Room, "durable": durable} | factories.get("room", {})
            player = {"cls": Player, "durable": durable} | factories.get("player", {})
            mesh.channel("news").client()
            options.http().listen("http://127.0.0.1:0").map_post("/run", _run_route)
            mesh.add_entry_spot(Lobby)
            mesh.add_spot_factory("room", **room)
            mesh.add_actor_factory("player", **player)
            mesh.add_instance_spot_factory("counter", Counter, durable=durable)
            mesh.add_spot_factory("bare", Bare, **factories.get("bare", {}))
            mesh.add_instance_spot_factory("cache", Cache)
            mesh.add_actor_factory("ghost", Ghost, **factories.get("ghost", {}))
            mesh.set_placement(**factories.get("placement", {}))
            for setting, value in (settings or {}).items():
                setattr(options, setting, value)

        return await self.cluster.add_node(configure)

    @property
    def spots(self):
        return self.gateway.get(zl.SpotClient)

    @property
    def rooms(self):
        return self.gateway.get(zl.SpotManager)

    @property
    def actors(self):
        return self.gateway.get(zl.ActorClient)

    @property
    def players(self):
        return self.gateway.get(zl.ActorManager)

    async def room(self, room_id, *items, spot_type="room"):
        ref = (await self.rooms.create(spot_type, spot_id=room_id)).ref
        for item in items:
            await self.spots.request(room_id, Note(item))
        return ref

    async def player(self, name, *items, room=None, actor_type="player"):
        ref = (await self.players.create(actor_type, name)).ref
        for item in items:
            await self.actors.request(name, Note(item))
        if room is not None:
            await self.players.join(name, room)
        return ref

    async def client(self, name, room=None):
        client = await self.gateway.connect()
        await client.request(Login(name))
        if room is not None:
            await self.players.join(name, room)
        return client

    def letter(self, script):
        self.scripts.append(script)
        return Run(len(self.scripts) - 1)

    async def run(self, spot_id, script, **options):
        await self.spots.request(spot_id, letter := self.letter(script), **options)
        return self.results[letter.script]

    async def run_as(self, actor_id, script, **options):
        """Run ``script(spot, actor)`` as a turn of an actor."""
        await self.actors.request(actor_id, letter := self.letter(script), **options)
        return self.results[letter.script]

    async def items(self, spot_id):
        return await self.run(spot_id, lambda spot: list(spot.state.items))

    async def items_of(self, actor_id):
        return await self.run_as(actor_id, lambda spot, actor: list(actor.state.items))

    async def node(self, spot_id):
        return await self.run(spot_id, lambda spot: spot.context.ref.node)

    async def place_of(self, actor_id):
        """The actor's node and room."""
        return await self.run_as(
            actor_id, lambda spot, actor: (actor.context.ref.node, actor.context.spot_id)
        )

    async def raw(self, key):
        (record,) = await self.cluster.store.read([key])
        return record

    async def stored(self, key):
        """The state that the store holds for ``spot/<id>`` or ``actor/<id>``, or ``None``."""
        record = await self.raw(f"state/{key}")
        return record and json.loads(record.value.partition(b"\n")[2])

    async def keys(self, *prefixes):
        return [r.key for prefix in prefixes for r in await self.cluster.store.scan(prefix)]

    def heard(self, *names):
        return [event for event in self.events if event[0] in names]

    async def happen(self, name, spot, *details, given=()):
        self.events.append((name, spot.context.ref.node, spot.context.id, *details))
        if name in self.hooks:
            await _call(self.hooks[name], spot, *given)


class Scripted:
    def __init__(self, world: World, spots: zl.SpotClient, channels: zl.ChannelClient):
        self.world = world
        self.channels = channels
        self.spots = spots

    @zl.handler
    async def run(self, request: Run) -> None:
        self.world.results[request.script] = await _call(self.world.scripts[request.script], self)

    async def on_initialize(self):
        await self.world.happen("initialize", self)

    async def on_closing(self, closing: zl.Closing):
        await self.world.happen("closing", self, closing.reason)


class Player(zl.Actor):
    state: Notes


class Ghost(zl.Actor):
    pass


class Hosting(Scripted):
    @zl.actor_handler
    async def run_as(self, actor: zl.Actor, request: Run) -> None:
        script = self.world.scripts[request.script]
        self.world.results[request.script] = await _call(script, self, actor)

    @zl.actor_handler(client=True)
    def note_own(self, actor: Player, request: Note) -> int:
        actor.state.items.append(request.item)
        actor.context.push(Noted(request.item))
        return len(actor.state.items)

    async def on_actor_joined(self, actor: zl.Actor):
        await self.world.happen("joined", self, actor.context.id, given=[actor])

    async def on_actor_left(self, actor: zl.Actor):
        await self.world.happen("left", self, actor.context.id, given=[actor])

    async def on_actor_disconnected(self, actor: zl.Actor):
        await self.world.happen("disconnected", self, actor.context.id, given=[actor])


class Lobby(Hosting, zl.EntrySpot):
    async def on_initialize(self):
        pass

    async def on_closing(self):
        await self.world.happen("lobby closing", self)


class Bare(Hosting, zl.Spot):
    """A Spot without state."""


class Cache(Scripted, zl.Spot):
    """An Instance Spot without state."""


class Counter(Scripted, zl.Spot):
    state: Notes

    @zl.handler
    def note(self, request: Note) -> int:
        self.state.items.append(request.item)
        self.context.broadcast(Noted(request.item))
        return len(self.state.items)


class Room(Hosting, Counter):
    async def on_create(self):
        await self.world.happen("create", self)

    async def chime(self):
        await self.world.happen("chime", self)

    def ring(self, tick: zl.Tick):
        self.world.events.append(
            (tick.name, self.context.ref.node, tick.index, trio.current_time())
        )


class Door(zl.Session):
    def __init__(self, actors: zl.ActorManager):
        self._actors = actors

    @zl.handler
    async def login(self, request: Login) -> None:
        await self.context.bind((await self._actors.get_or_create("player", request.name)).ref)


async def _run_route(request: Run, world: World, spots: zl.SpotClient) -> None:
    await _call(world.scripts[request.script], spots)


async def _hear_news(news: Noted, world: World) -> None:
    world.events.append(("news", news.item))


def gateway(options, name="gateway"):
    mesh = options.add_route_mesh("m").listen().set_routing_id(name)
    mesh.channel("news").server().add_handler(_hear_news)
    options.add_stream_node("edge").listen("tcp://127.0.0.1:0").session(Door)


@contextlib.asynccontextmanager
async def open_world(store=None):
    world = World()
    async with cluster(gateway, nodes=1, overrides={World: world}, store=store) as running:
        world.cluster, world.gateway = running, running.nodes[0]
        yield world


async def pushed(client):
    """The items that have reached ``client`` once all is quiet."""
    items = []
    with trio.move_on_after(0.001), contextlib.suppress(Disconnected):
        async for push in client.pushes(Noted):
            items.append(push.item)
    return items


async def timed(work):
    began = trio.current_time()
    return await work, trio.current_time() - began
