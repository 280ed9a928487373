"""What someone new to the framework gets wrong first, and what they are told."""

import asyncio

import attrs
import pytest
import trio

import zlink_trio as zl
from zlink_trio.testing import cluster


@attrs.frozen
class Ask(zl.Request[str]):
    pass


@attrs.frozen
class Play(zl.Request[str]):
    pass


@attrs.define
class Tally:
    total: int = 0


class Named(zl.Spot):
    @zl.handler
    def ask(self, request: Ask) -> str:
        return self.context.id


class Room(zl.Spot):
    def on_actor_join(self) -> str:
        return self.context.id


class Lobby(zl.EntrySpot):
    @zl.actor_handler
    def play(self, request: Play) -> zl.Join[str]:
        return zl.Join.any("room")


class Gateway(zl.Session):
    async def on_connected(self) -> None:
        await self.context.bind((await self._actors.create("player", "ada")).ref)

    def __init__(self, actors: zl.ActorManager) -> None:
        self._actors = actors


def game(spot=Named, session=Gateway):
    def configure(options):
        mesh = options.add_route_mesh("game").listen()
        mesh.add_instance_spot_factory("thing", spot)
        mesh.add_entry_spot(Lobby)
        mesh.add_spot_factory("room", Room)
        mesh.add_actor_factory("player", zl.Actor)
        options.add_stream_node("edge").listen("ws://127.0.0.1:0").session(session)

    return configure


async def test_state_assigned_in_the_class_body_stops_the_start(autojump_clock):
    class Shared(Named):
        state = Tally()

    with pytest.raises(zl.ConfigurationError, match="write `state: Tally`"):
        async with cluster(game(Shared), nodes=1):
            pass


async def test_state_without_an_annotation_is_pointed_out_once(autojump_clock, caplog):
    class Forgetful(Named):
        def __init__(self) -> None:
            self.state = Tally()

    async with cluster(game(Forgetful), nodes=1) as nodes:
        for name in "ab":
            await nodes.get(zl.SpotClient).request(name, Ask(), activate="thing")
    assert caplog.text.count("Forgetful.state will be lost at a deploy") == 1


async def test_a_misspelt_callback_is_pointed_out(autojump_clock, caplog):
    class British(Named):
        def on_initialise(self): ...
        def on_sale(self): ...

    class Curt(Gateway):
        def on_disconnect(self): ...

    async with cluster(game(British, Curt), nodes=1):
        pass
    assert sorted(line for line in caplog.messages if "no callback" in line) == [
        "British.on_initialise is no callback; is it meant to be on_initialize?",
        "Curt.on_disconnect is no callback; is it meant to be on_disconnected?",
    ]


async def test_a_missing_client_mark_is_told_to_the_log_alone(autojump_clock, caplog):
    async with cluster(game(), nodes=1) as nodes:
        client = await nodes.connect()
        for _ in range(2):
            with pytest.raises(zl.NotFound) as refusal:
                await client.request(Play())
            assert str(refusal.value) == "nothing here handles the packet 'Play'"
    assert caplog.text.count("Lobby.play, which is not marked client=True") == 1


async def test_a_wrong_call_names_its_remedy(autojump_clock):
    async with cluster(game(), nodes=1) as nodes:
        spots = nodes.get(zl.SpotClient)
        with pytest.raises(zl.NotFound, match="activate="):
            await spots.request("a", Ask())
        with pytest.raises(zl.NotFound, match=r"has marked handlers for \['Ask'\]"):
            await spots.request("a", Play(), activate="thing")
        with pytest.raises(zl.ConfigurationError, match="not its class"):
            await spots.request("a", Ask)


async def test_a_room_id_names_one_match(autojump_clock):
    """A room that died with its node is still listed as having a free seat."""

    async def play(name):
        await nodes.get(zl.ActorManager).create("player", name)
        return await nodes.get(zl.ActorClient).request(name, Play())

    async with cluster(game(), nodes=1) as nodes:
        lost = await play("ada")
        await nodes.add_node()
        await nodes.nodes[0].crash()
        await trio.sleep(20)
        assert lost != await play("bob") == await play("cyd")
        assert [seat for seat in await nodes.store.scan("seats/") if lost in seat.key] == []


async def find(name: str) -> str:
    return name


async def test_the_routes_of_other_frameworks_stop_the_start(autojump_clock):
    with pytest.raises(zl.ConfigurationError, match="write a name in braces"):
        async with cluster(lambda options: options.http().listen(0).map_get("/<name>", find), 1):
            pass


def test_asyncio_is_turned_away():
    with pytest.raises(RuntimeError, match=r"trio\.run\(app\.run\)"):
        asyncio.run(zl.App().run())
