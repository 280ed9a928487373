"""A small application with rooms and players, and the hosts that run it."""

import contextlib

import attrs

import zlink_trio as zl
from tests.streams.probe import Echo, Text
from tests.streams.rig import Journal, serving
from tests.support.hosts import make_app, until


@attrs.frozen
class Login(zl.Request[None]):
    name: str
    on_conflict: str = "replace"


@attrs.frozen
class Enter(zl.Request[list[str]]):
    room: str


@attrs.frozen
class Say:
    text: str
    others: bool = False
    latest: bool = False
    compress: bool = False
    pad: int = 0
    times: int = 1


@attrs.frozen
class Step:
    number: int


@attrs.define
class Progress:
    steps: list[int] = attrs.Factory(list)


class Player(zl.Actor):
    state: Progress


class Anywhere:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    @zl.actor_handler(client=True)
    def enter(self, player: Player, request: Enter) -> zl.Join[list[str]]:
        return zl.Join(request.room, request)

    @zl.actor_handler(client=True)
    def echo(self, player: Player, request: Echo) -> Text:
        return Text(f"{player.context.id}: {request.text}")

    @zl.actor_handler(client=True, name="Mirror")
    def mirror(self, player: Player, message: Text) -> None:
        player.context.push(message)

    @zl.actor_handler(client=True)
    def step(self, player: Player, message: Step) -> None:
        player.state.steps.append(message.number)

    @zl.actor_handler(client=True, name="Steps")
    def steps(self, player: Player, request: Text) -> list[int]:
        return player.state.steps

    @zl.actor_handler(client=True, name="Hold")
    async def hold(self, player: Player, request: Text) -> str:
        self.journal.append("holding")
        await self.journal.gate.wait()
        return "done"

    @zl.actor_handler(client=True, name="Crash")
    def crash(self, player: Player, request: Text) -> None:
        raise KeyError("the password is hunter2")

    @zl.actor_handler(client=True, name="Quit")
    def quit(self, player: Player, request: Text) -> str:
        player.context.disconnect(request.text)
        return "bye"

    @zl.actor_handler(name="Ban")
    def ban(self, player: Player, request: Text) -> str:
        return "banned"


class Lobby(Anywhere, zl.EntrySpot):
    pass


class Room(Anywhere, zl.Spot):
    state: Progress

    def on_actor_join(self, actor_id: str, request: Enter) -> list[str]:
        return sorted({actor_id, *self.context.actors})

    @zl.actor_handler(client=True)
    def say(self, player: Player, say: Say) -> None:
        for _ in range(say.times):
            self.context.broadcast(
                Text(say.text + "." * say.pad),
                exclude=player if say.others else None,
                latest=say.latest,
                compress=say.compress,
            )

    def on_actor_disconnected(self, player: Player) -> None:
        self.journal.append(f"{player.context.id} disconnected")
        if player.context.id == "clumsy":
            raise RuntimeError

    def on_actor_reconnected(self, player: Player) -> None:
        self.journal.append(f"{player.context.id} reconnected")
        player.context.push(Text("welcome back"))
        self.context.broadcast(Text(f"{player.context.id} is back"))

    def on_actor_left(self, actor_id: str) -> None:
        self.journal.append(f"{actor_id} left")


class Door(zl.Session):
    def __init__(self, actors: zl.ActorManager, journal: Journal) -> None:
        self.actors = actors
        self.journal = journal

    @zl.handler
    async def login(self, request: Login) -> None:
        self.journal.context = self.context
        player = await self.actors.get_or_create("player", request.name)
        await self.context.bind(player.ref, on_conflict=request.on_conflict)


class PickingDoor(Door):
    def on_packet(self, packet):
        self.context.relay(packet, packet.metadata.get("actor"))

    def on_disconnected(self):
        self.journal.append(self.context.actors)


def node(store, journal, *, hosts=True, grace=60):
    def configure(options):
        journal(options)
        if store:
            options.add_location_store(store)
        mesh = options.add_route_mesh("game").listen()
        if hosts:
            mesh.add_entry_spot(Lobby)
            mesh.add_spot_factory("room", Room)
            mesh.add_actor_factory("player", Player, disconnect_grace=grace)

    return configure


@contextlib.asynccontextmanager
async def playing(store, session=Door, *, grace=60, **settings):
    """With a store, the gateway and the rooms are two hosts. The room ``r`` is open."""
    journal = Journal()
    async with contextlib.AsyncExitStack() as stack:
        apps = [make_app(node(store, journal, grace=grace))] if store else []
        for app in apps:
            await stack.enter_async_context(app.running())
        gateway = node(store, journal, hosts=not store, grace=grace)
        edge = await stack.enter_async_context(serving(session, gateway, **settings))
        await edge.app.get(zl.SpotManager).get_or_create("room", "r")
        edge.journal, edge.apps = journal, [*apps, edge.app]
        try:
            yield edge
        finally:
            journal.gate.set()


async def player(edge, name, room=None, transport="tcp", **options):
    peer = await edge.dial(transport, **options)
    await peer.call("Login", {"name": name})
    if room:
        await peer.call("Enter", {"room": room})
    return peer


async def noted(edge, entry):
    await until(lambda: entry in edge.journal)
