"""The demo's two nodes on the test kit: no sockets, and minutes pass at once."""

import contextlib
import functools
import secrets

import pytest
import trio

import zlink_trio as zl
from zlink_trio.demo.api import api_node
from zlink_trio.demo.messages import (
    Browse,
    CreateGame,
    Enter,
    GameCreated,
    GameView,
    Listing,
    Login,
    Place,
    Rematch,
)
from zlink_trio.demo.play import play_node
from zlink_trio.testing import cluster


class Site:
    def __init__(self, nodes):
        self.nodes = nodes

    async def create(self, name="Friday"):
        return (await self.nodes.http.post("/games", CreateGame(name))).decode(GameCreated).room_id

    async def visit(self, token=None):
        client = await self.nodes.connect()
        await client.request(Login(token or secrets.token_hex(16)))
        return client

    async def enter(self, room_id, name, token=None):
        client = await self.visit(token)
        return client, await client.request(Enter(room_id, name))

    async def start(self):
        room_id = await self.create()
        return room_id, (await self.enter(room_id, "Ada"))[0], (await self.enter(room_id, "Bo"))[0]


@contextlib.asynccontextmanager
async def open_site():
    async with cluster(play_node, nodes=1) as nodes:
        await nodes.add_node(functools.partial(api_node, port=8080))
        yield Site(nodes)


async def play(first, second, cells):
    for turn, cell in enumerate(cells):
        await (second if turn % 2 else first).request(Place(cell))


async def phase(client, name):
    return await client.wait_for(GameView, lambda game: game.phase == name, timeout=700)


@pytest.mark.parametrize(
    ("cells", "winner", "line"),
    [
        ([0, 3, 1, 4, 2], "X", [0, 1, 2]),
        ([0, 1, 2, 4, 3, 7], "O", [1, 4, 7]),
        ([0, 1, 2, 3, 7, 5, 4, 8, 6], "X", [2, 4, 6]),
        ([0, 1, 2, 4, 3, 5, 7, 6, 8], None, []),
    ],
)
async def test_a_watcher_sees_how_the_game_ends(autojump_clock, cells, winner, line):
    async with open_site() as site:
        room_id, x, o = await site.start()
        watcher, entered = await site.enter(room_id, "Cy")
        assert (entered.mark, entered.game.watchers) == (None, 1)
        await play(x, o, cells)
        end = await phase(watcher, "over")
        assert (end.winner, end.line, end.turn) == (winner, line, None)
        assert [seat.wins for seat in end.seats] == [winner == "X", winner == "O"]


async def test_moves_that_break_the_rules_are_refused(autojump_clock):
    async with open_site() as site:
        room_id, x, o = await site.start()
        watcher, _ = await site.enter(room_id, "Cy")
        await x.request(Place(4))
        for client, request, cause in [
            (x, Place(0), "not your turn"),
            (o, Place(4), "taken"),
            (watcher, Place(0), "watching"),
            (watcher, Rematch(), "watching"),
            (x, Rematch(), "not over"),
        ]:
            with pytest.raises(zl.Rejected, match=cause):
                await client.request(request)
        with pytest.raises(zl.ProtocolError, match="cell"):
            await o.request({"cell": -1}, name="Place", reply=None)
        with pytest.raises(zl.NotFound):
            await site.enter("no such game", "Di")
        await o.request(Place(0))


async def test_a_seat_goes_with_the_token_and_never_with_the_name(autojump_clock):
    token = secrets.token_hex(16)
    async with open_site() as site:
        room_id = await site.create()
        ada, _ = await site.enter(room_id, "Ada", token)
        await ada.aclose()
        await trio.sleep(90)  # Her actor is gone by now.
        _, second = await site.enter(room_id, "Ada")
        _, third = await site.enter(room_id, "Ada")
        assert (second.mark, third.mark) == ("O", None)
        assert [seat.online for seat in third.game.seats] == [False, True]
        ada, back = await site.enter(room_id, "Ada L.", token)
        assert (back.mark, back.game.seats[0].name) == ("X", "Ada L.")
        await ada.request(Place(0))
        _, elsewhere = await site.enter(room_id, "Ada", token)
        assert (await ada.wait_closed()).replaced
        assert (elsewhere.mark, elsewhere.game.seats[0].online) == ("X", True)


async def test_the_clock_restarts_each_turn_and_a_rematch_swaps_the_opener(autojump_clock):
    async with open_site() as site:
        _, x, o = await site.start()
        await trio.sleep(29)
        await x.request(Place(0))
        moved = trio.current_time()
        end = await phase(o, "over")
        assert trio.current_time() - moved == pytest.approx(30, abs=0.1)
        assert (end.winner, end.line) == ("X", [])
        await x.request(Rematch())
        await play(o, x, [0, 3, 1, 4, 2])
        assert [seat.wins for seat in (await phase(o, "over")).seats] == [1, 1]


async def test_the_lobby_follows_games_on_every_play_node(autojump_clock):
    async with open_site() as site:
        await site.nodes.add_node(play_node)
        visitor = await site.visit()
        assert await visitor.request(Browse()) == Listing([])
        rooms = {await site.create(f"Game {n}") for n in range(12)}
        listing = await visitor.wait_for(Listing, lambda listing: len(listing.games) == 12)
        assert {game.room_id for game in listing.games} == rooms


async def test_finished_abandoned_and_unused_games_go_away_with_their_players(autojump_clock):
    async with open_site() as site:
        await site.create()
        _, x, o = await site.start()
        await play(x, o, [0, 3, 1, 4, 2])
        _, *quitters = await site.start()
        for client in [*quitters, o]:
            await client.aclose()
        await phase(x, "closed")
        await x.aclose()
        await trio.sleep(600)
        query = site.nodes.get(zl.LocationQuery)
        assert not (await query.spots(type="game")).items
        assert not (await query.actors()).items
        assert await (await site.visit()).request(Browse()) == Listing([])


async def test_a_game_carries_on_when_its_node_is_replaced(autojump_clock):
    async with open_site() as site:
        _, x, o = await site.start()
        await play(x, o, [0, 3])
        await site.nodes.add_node(play_node)
        assert (await site.nodes.nodes[0].stop()).exit_code == 0
        await play(x, o, [1, 4, 2])
        assert (await phase(o, "over")).winner == "X"


@pytest.mark.parametrize("body", [{}, {"gameName": ""}, {"gameName": "x" * 61}, {"gameName": 1}])
async def test_a_game_needs_a_name(autojump_clock, body):
    async with open_site() as site:
        assert (await site.nodes.http.post("/games", body)).status == 400
