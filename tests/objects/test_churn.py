"""Random joins, departures and closings leave rooms and actors in agreement."""

import contextlib
import random

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Add, Enter, Match, game, node, together


@pytest.mark.parametrize("seed", range(3))
async def test_membership_stays_consistent(autojump_clock, seed):
    dice = random.Random(seed)
    names = [f"p{n}" for n in range(8)]
    added = dict.fromkeys(names, 0)
    sizes = []

    async def dawdle(spot, *_):
        if isinstance(spot, zl.Spot):
            sizes.append(len(spot.context.actors))
        await trio.sleep(dice.random() * 0.02)

    async def step_out(spot, actor):
        async with spot.context.release_turn():
            await trio.sleep(dice.random() * 0.1)

    async def enter(name):
        room = await world.room(dice.choice("abc"))
        await world.actors.request(name, Enter(room.id))

    async def add(name):
        await world.actors.request(name, Add())
        added[name] += 1

    async def play(name):
        moves = [
            lambda: enter(name),
            lambda: world.actors.request(name, Match()),
            lambda: add(name),
            lambda: world.in_actor(name, step_out),
            lambda: world.in_actor(name, lambda spot, actor: spot.context.leave(actor)),
            lambda: world.in_actor(name, lambda spot, actor: spot.context.close()),
        ]
        refusals = zl.CapacityExceeded, zl.InvalidOperation, zl.NotFound, zl.Unavailable
        for move in dice.choices(moves, [3, 3, 2, 2, 1, 1], k=25):
            with contextlib.suppress(*refusals):
                await move()

    async with game(*[node(room={"max_actors": 3})] * 2) as world:
        world.cluster.delay(world.nodes[0], seconds=0.002)
        world.hooks.update(join=dawdle, joined=dawdle, left=dawdle)
        for name in names:
            await world.player(name)
        assert await together(*map(play, names)) == [None] * len(names)
        await trio.sleep(2)
        rooms = (await world.cluster.get(zl.LocationQuery).spots()).items
        seats = [(name, room.id) for room in rooms for name in await world.seats(room.id)]
        places = [(name, await world.spot_of(name)) for name in names]
        assert sorted(seats) == [place for place in places if place[1] is not None]
        assert {name: await world.actors.request(name, Add(0)) for name in names} == added
        assert max(sizes) <= 3
