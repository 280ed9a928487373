"""Tests of arena.py on the test kit: whole clusters in memory, on a virtual clock.

In this folder: python -m pytest -o trio_mode=true arena_test.py
"""

from collections import Counter
from contextlib import AbstractAsyncContextManager

import pytest
import trio
from arena import Balance, Frame, Guest, Login, Over, Play, Steer, configure
from trio.abc import Clock

import zlink_trio as zl
from zlink_trio.connector import Connector
from zlink_trio.testing import Cluster, Node, cluster


def arena(nodes: int, *, restless: bool = False) -> AbstractAsyncContextManager[Cluster]:
    def setup(app: zl.App) -> None:
        app.config().load_mapping({"secret": "only for these tests", "match_seconds": 10})

    return cluster(configure, nodes=nodes, setup=setup, move_between_turns=restless)


async def sign_up(nodes: Cluster) -> Guest:
    return (await nodes.http.post("/guests")).decode(Guest)


async def log_in(node: Cluster | Node, guest: Guest) -> Connector:
    client = await node.connect(path="/stream")
    await client.request(Login(guest.token))
    return client


async def chase(client: Connector, guest: Guest, until_coins: int | None = None) -> int:
    """Run after the coin until the match is over or it has enough. Gives the coins it took."""
    coin = None
    async for push in client.pushes(Frame, Over):
        if isinstance(push, Over):
            return push.coins[guest.player_id]
        if (coins := push.runners[guest.player_id].coins) == until_coins:
            return coins
        if push.coin != coin:
            coin = push.coin
            await client.send(Steer(*coin))
    raise AssertionError("the client was closed")


async def test_a_wrong_token_is_refused(autojump_clock: Clock) -> None:
    async with arena(1) as nodes:
        guest = await sign_up(nodes)
        with pytest.raises(zl.Rejected):
            await log_in(nodes, Guest("ada", guest.token.replace(guest.player_id, "ada")))


async def test_players_fill_rooms_of_eight(autojump_clock: Clock) -> None:
    rooms: Counter[str] = Counter()

    async def enter() -> None:
        client = await log_in(nodes, await sign_up(nodes))
        rooms[await client.request(Play())] += 1

    async with arena(3) as nodes, trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(enter)
    assert sorted(rooms.values()) == [4, 8, 8]


async def test_frames_come_twenty_times_a_second(autojump_clock: Clock) -> None:
    async with arena(2) as nodes:
        client = await log_in(nodes, await sign_up(nodes))
        await client.request(Play())
        first = await client.wait_for(Frame)
        began = trio.current_time()
        await client.wait_for(Frame, lambda frame: frame.number == first.number + 20)
        assert trio.current_time() - began == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("restless", [False, True])
async def test_winnings_are_paid(restless: bool, autojump_clock: Clock) -> None:
    """With ``move_between_turns``, anything kept outside ``state`` would be lost at once."""
    async with arena(2, restless=restless) as nodes:
        guest = await sign_up(nodes)
        client = await log_in(nodes, guest)
        first = await client.request(Play())
        won = await chase(client, guest)
        assert await client.request(Balance()) == won > 0
        assert await client.request(Play()) != first


async def test_a_player_who_comes_back_has_the_same_seat(autojump_clock: Clock) -> None:
    async with arena(2) as nodes:
        guest = await sign_up(nodes)
        client = await log_in(nodes.nodes[0], guest)
        room = await client.request(Play())
        await chase(client, guest, until_coins=1)
        await client.aclose()
        await trio.sleep(2)

        client = await log_in(nodes.nodes[1], guest)
        assert await client.request(Play()) == room
        assert (await client.wait_for(Frame)).runners[guest.player_id].coins >= 1


async def test_a_match_outlives_a_deploy(autojump_clock: Clock) -> None:
    async with arena(1) as nodes:
        guest = await sign_up(nodes)
        client = await log_in(nodes, guest)
        room = await client.request(Play())
        await chase(client, guest, until_coins=1)

        await nodes.add_node()
        assert (await nodes.nodes[0].stop()).reason is None

        client = await log_in(nodes, guest)
        assert await client.request(Play()) == room
        won = await chase(client, guest)
        assert await client.request(Balance()) == won > 0


async def test_a_crash_ends_the_match_and_spares_the_wallet(autojump_clock: Clock) -> None:
    async with arena(1) as nodes:
        guest = await sign_up(nodes)
        client = await log_in(nodes, guest)
        await client.request(Play())
        won = await chase(client, guest)
        lost = await client.request(Play())

        await nodes.add_node()
        await nodes.nodes[0].crash()
        await trio.sleep(20)  # The dead node's lease runs out.

        client = await log_in(nodes, guest)
        assert await client.request(Balance()) == won > 0
        assert await client.request(Play()) != lost
