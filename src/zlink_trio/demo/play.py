"""The play node: players, the games they meet in, and the lobby that lists the games."""

import time
from itertools import islice
from typing import Final

import attrs

import zlink_trio as zl
from zlink_trio.demo.messages import (
    Browse,
    CreateGame,
    Enter,
    Entered,
    GameView,
    Listing,
    Mark,
    Phase,
    Place,
    Rematch,
    SeatView,
)
from zlink_trio.demo.rules import OTHER, Round

# How long each phase may last. Whatever the players do, a game that is left alone closes.
SECONDS: Final[dict[Phase, float]] = {"waiting": 600, "playing": 30, "over": 120, "closed": 0}
MAX_GAMES: Final = 10_000
MAX_LISTED: Final = 24


class Player(zl.Actor):
    """One browser tab. It outlives its connection by a minute, so a reload finds it again."""


class Lobby(zl.EntrySpot):
    """Each play node has one, and every game tells them all of its changes by multicast."""

    def __init__(self) -> None:
        self._games: dict[str, GameView] = {}

    @zl.subscription("lobby", "games")
    def game_changed(self, game: GameView) -> None:
        self._games[game.room_id] = game
        if game.phase == "closed":
            del self._games[game.room_id]
        elif len(self._games) > MAX_GAMES:  # Multicast may lose the news of a closing.
            del self._games[next(iter(self._games))]
        if self.context.members:
            self.context.broadcast(self._listing(), latest=True)

    @zl.actor_handler(client=True)
    def browse(self, player: Player, request: Browse) -> Listing:
        return self._listing()

    @zl.actor_handler(client=True)
    def enter(self, player: Player, request: Enter) -> zl.Join[Entered]:
        return zl.Join(request.room_id, request)

    def _listing(self) -> Listing:
        return Listing(list(islice(reversed(self._games.values()), MAX_LISTED)))


@attrs.define
class Seat:
    player_id: str
    mark: Mark
    name: str
    wins: int = 0


@attrs.define
class Table:
    name: str = ""
    phase: Phase = "waiting"
    phase_ends: float = 0  # For the page's clock; the timer is what counts.
    seats: list[Seat] = attrs.Factory(list)
    online: set[str] = attrs.Factory(set)
    opener: Mark = "X"
    round: Round = attrs.Factory(Round)
    revision: int = 0


class Game(zl.Spot):
    """One table. Its handlers, callbacks and timer take turns, so nothing here needs a lock."""

    state: Table

    def __init__(self, publisher: zl.SpotPublisher) -> None:
        self._publisher = publisher

    async def on_create(self, request: CreateGame) -> None:
        self.state.name = request.game_name
        self._begin("waiting")
        await self._announce()

    async def on_actor_join(self, player_id: str, request: Enter) -> Entered:
        """The first two take the seats, which belong to their ids and not to their names."""
        table, seat = self.state, self._seat_of(player_id)
        if seat is None and table.phase == "waiting":
            seat = Seat(player_id, "O" if table.seats else "X", request.name)
            table.seats.append(seat)
            if len(table.seats) == 2:
                self._deal()
        if seat is not None:
            seat.name = request.name
        table.online.add(player_id)
        return Entered(seat.mark if seat else None, await self._announce())

    async def on_actor_disconnected(self, player_id: str) -> None:
        if player_id in self.state.online:
            self.state.online.remove(player_id)
            await self._announce()

    on_actor_left = on_actor_disconnected

    @zl.actor_handler(client=True)
    def enter(self, player: Player, request: Enter) -> zl.Join[Entered]:
        """After a reload, joining the present Spot runs ``on_actor_join`` again."""
        return zl.Join(request.room_id, request)

    @zl.actor_handler(client=True)
    async def place(self, player: Player, request: Place) -> None:
        self.state.round.place(self._mark_of(player), request.cell)
        await self._end_turn()

    @zl.actor_handler(client=True)
    async def rematch(self, player: Player, request: Rematch) -> None:
        self._mark_of(player)
        if self.state.phase != "over":
            raise zl.Rejected("This round is not over.")
        self.state.opener = OTHER[self.state.opener]
        self._deal()
        await self._announce()

    async def time_is_up(self) -> None:
        if self.state.phase == "playing":
            self.state.round.forfeit()
            await self._end_turn()
            return
        self.state.phase = "closed"
        await self._announce()
        self.context.close()

    def _seat_of(self, player_id: str) -> Seat | None:
        return next((seat for seat in self.state.seats if seat.player_id == player_id), None)

    def _mark_of(self, player: Player) -> Mark:
        if seat := self._seat_of(player.context.id):
            return seat.mark
        raise zl.Rejected("You are watching this game.")

    def _deal(self) -> None:
        self.state.round = Round(self.state.opener)
        self._begin("playing")

    async def _end_turn(self) -> None:
        for seat in self.state.seats:
            seat.wins += seat.mark == self.state.round.winner
        self._begin("playing" if self.state.round.turn else "over")
        await self._announce()

    def _begin(self, phase: Phase) -> None:
        self.state.phase, self.state.phase_ends = phase, time.time() + SECONDS[phase]
        self.context.start_timer("phase", self.time_is_up, delay=SECONDS[phase])

    async def _announce(self) -> GameView:
        table, now = self.state, self.state.round
        table.revision += 1
        seats = [SeatView(s.mark, s.name, s.wins, s.player_id in table.online) for s in table.seats]
        view = GameView(
            room_id=self.context.id,
            revision=table.revision,
            name=table.name,
            phase=table.phase,
            seats=seats,
            watchers=len(table.online) - sum(seat.online for seat in seats),
            board=now.board,
            turn=now.turn,
            turn_seconds=SECONDS["playing"],
            seconds_left=max(0, table.phase_ends - time.time()),
            winner=now.winner,
            line=now.line,
        )
        self.context.broadcast(view, latest=True)
        await self._publisher.publish("lobby", "games", view)
        return view


def play_node(options: zl.Options) -> None:
    mesh = options.add_route_mesh("games").listen()
    mesh.channel("lobby").server()
    mesh.add_entry_spot(Lobby)
    mesh.add_spot_factory("game", Game, max_actors=200, limit=MAX_GAMES)
    mesh.add_actor_factory("player", Player, limit=50_000)
