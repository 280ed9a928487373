"""What a user's type checker must see. It is checked by ``test_typing.py`` and never run.

Each ``type: ignore`` marks a mistake that both checkers must catch: an unused one is an error.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from collections.abc import Mapping
from typing import Protocol, assert_type

import attrs

import zlink_trio as zl
from zlink_trio.connector import Packet, open_connector
from zlink_trio.http_client import HttpClient, HttpReply
from zlink_trio.testing import Node, cluster


@attrs.frozen
class Total:
    value: int


@zl.packet("Add", naming="camel")
@attrs.frozen
class Add(zl.Request[Total]):
    amount: zl.Int64 = 1


@attrs.frozen
class Note:
    text: str = ""


@attrs.define
class Tally:
    total: int = 0


class Mailer(Protocol):
    def mail(self) -> None: ...


class Postman:
    def mail(self) -> None: ...


class Player(zl.Actor):
    state: Tally


class Room(zl.Spot):
    state: Tally

    def on_actor_join(self, actor_id: str, request: Add) -> Total:
        assert_type(self.state, Tally)
        assert_type(self.context.id, str)
        assert_type(self.context.ref, zl.SpotRef)
        self.context.start_timer("step", self.step, delay=1)
        return Total(0)

    @zl.handler
    async def add(self, request: Add) -> Total:
        return Total(request.amount)

    @zl.actor_handler(client=True)
    def move(self, player: Player, request: Add) -> zl.Join[Total]:
        assert_type(player.context.spot_id, str | None)
        return zl.Join("next", request)

    @zl.actor_handler
    def stray(self, player: Player, request: Add) -> zl.Join[Total]:
        return zl.Join.any("room", key="eu")

    @zl.timer(0.05)
    def step(self, tick: zl.Tick) -> None:
        assert_type(tick.skipped, int)


async def marked_methods_keep_their_types(room: Room, player: Player) -> None:
    assert_type(await room.add(Add()), Total)
    assert_type(room.move(player, Add()), zl.Join[Total])
    await room.add(Note())  # type: ignore
    Add("one")  # type: ignore
    _ = zl.Spott  # type: ignore


async def replies(
    channels: zl.ChannelClient, routes: zl.RouteClient, spots: zl.SpotClient, actors: zl.ActorClient
) -> None:
    assert_type(await channels.request("sums", Add()), Total)
    assert_type(await channels.request("sums", Note(), reply=int), int)
    assert_type(await routes.request("mesh", "node", Add()), Total)
    assert_type(await spots.request("a", Add(), activate="counter"), Total)
    assert_type(await spots.request("a", Note(), reply=list[int]), list[int])
    assert_type(await actors.request("ada", Add()), Total)
    await channels.request("sums", Note())  # type: ignore
    await spots.request("a", Note())  # type: ignore
    await spots.request("a", Add)  # type: ignore


async def managers(spots: zl.SpotManager, actors: zl.ActorManager, query: zl.LocationQuery) -> None:
    assert_type((await spots.get_or_create("room", "a")).ref, zl.SpotRef)
    assert_type((await spots.create("room", Add())).reply, Total)
    assert_type((await actors.create("player", "ada")).ref, zl.ActorRef)
    assert_type(await actors.join("ada", "a", Add()), Total)
    assert_type(await spots.find("a"), zl.SpotRef | None)
    assert_type((await query.actors()).items[0], zl.ActorRef)


class Gateway(zl.Session):
    @zl.handler
    async def login(self, request: Note, packet: zl.StreamPacket, actors: zl.ActorManager) -> None:
        assert_type(packet.decode(Note), Note)
        assert_type(packet.metadata, Mapping[str, str])
        await self.context.bind(await actors.create("player", "ada"))  # type: ignore


def configure(options: zl.Options) -> None:
    options.services().add_singleton(Mailer, Postman).add_scoped(Postman)
    mesh = options.add_route_mesh("game").listen().add_spot_factory("room", Room, max_actors=8)
    assert_type(mesh, zl.MeshBuilder)
    mesh.add_spot_factory("player", Player)  # type: ignore
    mesh.add_actor_factory("player", Player, durabel=True)  # type: ignore
    options.add_stream_node("edge", bind_timout=1)  # type: ignore
    options.http().listen(8080).limits(max_body=1)  # type: ignore
    assert_type(options.config().bind("tally", Tally), Tally)
    assert_type(options.config().get("name"), str)
    assert_type(options.config().get("port", int, default=80), int)
    assert_type(options.config().get("port", int, default=None), int | None)
    assert_type(options.codecs().for_type(Note).decode(b"{}"), Note)


async def hosts(app: zl.App, workers: zl.Workers) -> None:
    assert_type(app.get(zl.SpotClient), zl.SpotClient)
    assert_type(app.get(Mailer), Mailer)
    assert_type(await app.resolve(Mailer), Mailer)
    assert_type(await workers.run(len, "abc"), int)
    async for seen in app.get(zl.RouteMeshRuntime).observe("game"):
        assert_type(seen.status, zl.MeshStatus)


async def clients() -> None:
    async with open_connector("ws://127.0.0.1:1") as client:
        assert_type(await client.request(Add()), Total)
        assert_type(await client.wait_for(Note, lambda note: note.text == ""), Note)
        async for note in client.pushes(Note):
            assert_type(note, Note)
        async for either in client.pushes(Note, Total):
            assert_type(either, Note | Total)
        async for packet in client:
            assert_type(packet, Packet)
    async with HttpClient("http://127.0.0.1:1") as http:
        assert_type(await http.post("/add", Add()), Total)
        assert_type(await http.get("/note", reply=Note), Note)
        assert_type(await http.get("/note"), HttpReply)
    async with cluster(configure) as nodes:
        assert_type(await nodes.add_node(), Node)
        assert_type((await nodes.http.post("/add", Add())).decode(Total), Total)
        assert_type(nodes.get(Mailer), Mailer)
