"""Reaching an actor's client from outside its Spot."""

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Hello, Note, caller, game, node
from tests.support.hosts import make_app


class Gateway(zl.Session):
    def __init__(self, actors: zl.ActorManager):
        self.actors = actors

    @zl.handler
    async def log_in(self, request: Hello) -> str:
        await self.context.bind((await self.actors.get_or_create("player", request.text)).ref)
        return ""


def gateway(options):
    caller(options)
    options.add_stream_node("edge").listen("tcp://127.0.0.1:0").session(Gateway)


async def test_a_third_node_pushes_to_and_closes_a_session(autojump_clock):
    async with game(caller, gateway, node()) as world:
        sessions = world.cluster.get(zl.BoundSessions)
        await world.player("offline")
        assert not await sessions.push("offline", Note(1))
        assert not await sessions.push("nobody", Note(1))
        assert not await sessions.disconnect("offline")
        client = await world.cluster.connect()
        await client.request(Hello("ada"))
        assert await sessions.push("ada", Note(2))
        assert await client.wait_for(Note) == Note(2)
        with pytest.raises(zl.CapacityExceeded, match="limit is 65536"):
            await sessions.push("ada", Note(3, "x" * 70_000))
        assert await sessions.disconnect("ada", "bye")
        with trio.fail_after(5):
            await client.wait_closed()
        assert not await sessions.push("ada", Note(4))
        assert await world.actor_manager.find("ada") is not None


async def test_without_a_mesh_it_says_what_is_missing():
    app = make_app()
    async with app.running():
        with pytest.raises(zl.NotConfigured, match="add_route_mesh"):
            await app.get(zl.BoundSessions).push("ada", Note(1))
