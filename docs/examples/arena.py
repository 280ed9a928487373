"""An arena game at 20 Hz: token login, rooms of eight, reconnects and a durable wallet.

Players steer towards a coin. When the match ends, what they took is paid into their wallets.
Start as many nodes as you like; arena_test.py plays against them in memory.

ARENA_SECRET=a-long-random-text python arena.py --port 8080 --store sqlite:///arena.db
curl -X POST localhost:8080/guests
"""

import hmac
import math
import random
import uuid
from collections import deque

import attrs
import trio

import zlink_trio as zl

TICK = 0.05
SPEED = 20.0  # The field is 100 by 100.
REACH = 2.0


@attrs.frozen
class Settings:
    secret: str = attrs.field(repr=False, validator=attrs.validators.min_len(16))
    store: str = "sqlite:///arena.db"
    port: int = 8080
    match_seconds: float = 60.0


# Logging in. Any node can check a token, because all of them have the secret.


@attrs.frozen
class Guest:
    player_id: str
    token: str


@attrs.frozen
class Login(zl.Request[None]):
    token: str


@attrs.frozen
class Tokens:
    _settings: Settings

    def issue(self, player_id: str) -> str:
        signature = hmac.digest(self._settings.secret.encode(), player_id.encode(), "sha256")
        return f"{player_id}.{signature.hex()}"

    def check(self, token: str) -> str:
        player_id = token.rpartition(".")[0]
        if not hmac.compare_digest(token.encode(), self.issue(player_id).encode()):
            raise zl.Rejected("this token is not valid")
        return player_id


async def new_guest(tokens: Tokens) -> Guest:
    player_id = uuid.uuid4().hex
    return Guest(player_id, tokens.issue(player_id))


# The wallet. It is durable: a reply leaves only after the change is in the store.


@attrs.frozen
class Balance(zl.Request[int]):
    pass


@attrs.frozen
class Pay(zl.Request[None]):
    match: str
    coins: int


@attrs.define
class Savings:
    coins: int = 0
    paid: deque[str] = attrs.Factory(lambda: deque(maxlen=100))


class Wallet(zl.Spot):
    state: Savings

    @zl.handler
    def balance(self, request: Balance) -> int:
        return self.state.coins

    @zl.handler
    def pay(self, request: Pay) -> None:
        if request.match not in self.state.paid:  # So a payment in doubt can be sent again.
            self.state.paid.append(request.match)
            self.state.coins += request.coins


# The game. It is not durable: a deploy moves a match, and a crash ends it.


@attrs.frozen
class Play(zl.Request[str]):
    """Asks for a seat, and is answered with the room's id."""


@attrs.frozen
class Steer:
    x: float
    y: float


@attrs.define
class Runner:
    x: float = 50.0
    y: float = 50.0
    target: Steer | None = None
    coins: int = 0


@attrs.frozen
class Frame:
    """The whole field, so a client that missed some frames needs only the next."""

    number: int
    coin: tuple[float, float]
    runners: dict[str, Runner]


@attrs.frozen
class Over:
    coins: dict[str, int]


def somewhere() -> tuple[float, float]:
    return random.uniform(0, 100), random.uniform(0, 100)


@attrs.define
class Match:
    frame: int = 0
    coin: tuple[float, float] = attrs.Factory(somewhere)
    runners: dict[str, Runner] = attrs.Factory(dict)  # Those who leave keep their coins.
    over: bool = False


class Player(zl.Actor):
    pass


class Lobby(zl.EntrySpot):
    @zl.actor_handler(client=True)
    def play(self, request: Play) -> zl.Join[str]:
        return zl.Join.any("arena")


class Arena(zl.Spot):
    state: Match

    def on_create(self, settings: Settings) -> None:
        self.context.start_timer("finish", self.finish, delay=settings.match_seconds, period=1)

    def on_actor_join(self, actor_id: str) -> str:
        self.state.runners.setdefault(actor_id, Runner())
        return self.context.id

    def on_actor_disconnected(self, actor_id: str) -> None:
        self.state.runners[actor_id].target = None

    @zl.actor_handler(client=True)
    def play(self, request: Play) -> str | zl.Join[str]:
        return zl.Join.any("arena") if self.state.over else self.context.id

    @zl.actor_handler(client=True)
    def steer(self, player: Player, message: Steer) -> None:
        if not (0 <= message.x <= 100 and 0 <= message.y <= 100):
            raise zl.Rejected("that is outside the field")
        self.state.runners[player.context.id].target = message

    @zl.timer(TICK)
    def step(self, tick: zl.Tick) -> None:
        match = self.state
        if match.over:
            return
        match.frame += 1
        for runner in match.runners.values():
            run(runner, SPEED * TICK * (1 + tick.skipped))
            if math.dist((runner.x, runner.y), match.coin) <= REACH:
                runner.coins += 1
                match.coin = somewhere()
        self.context.broadcast(Frame(match.frame, match.coin, match.runners), latest=True)

    async def finish(self, spots: zl.SpotClient) -> None:
        """Pays out. If a wallet cannot be reached this raises, and the timer tries again."""
        self.state.over = True
        self.context.lock()
        coins = {player_id: runner.coins for player_id, runner in self.state.runners.items()}
        for player_id, won in coins.items():
            await spots.request(f"wallet/{player_id}", Pay(self.context.id, won), activate="wallet")
        self.context.broadcast(Over(coins))
        self.context.close()  # The players go back to the lobby.


def run(runner: Runner, stride: float) -> None:
    if target := runner.target:
        share = stride / max(stride, math.dist((runner.x, runner.y), (target.x, target.y)))
        runner.x += (target.x - runner.x) * share
        runner.y += (target.y - runner.y) * share


# One session for each connection. What it does not handle goes to the player's room or lobby.


class Gateway(zl.Session):
    player_id = ""

    @zl.handler
    async def login(self, request: Login, tokens: Tokens, actors: zl.ActorManager) -> None:
        if self.player_id:
            raise zl.Rejected("you are logged in")
        player_id = tokens.check(request.token)
        # Within the grace period this finds the same actor, still in its room.
        player = await actors.get_or_create("player", player_id)
        await self.context.bind(player.ref)
        self.player_id = player_id

    @zl.handler  # Not in the room, where the wait for the wallet would hold up the ticks.
    async def balance(self, request: Balance, spots: zl.SpotClient) -> int:
        if not self.player_id:
            raise zl.Rejected("log in first")
        return await spots.request(f"wallet/{self.player_id}", request, activate="wallet")


def configure(options: zl.Options) -> None:
    settings = options.config().bind("", Settings)
    options.services().add_singleton(settings).add_singleton(Tokens)
    options.add_location_store(settings.store)

    mesh = options.add_route_mesh("arena").listen()
    mesh.add_entry_spot(Lobby)
    mesh.add_spot_factory("arena", Arena, max_actors=8)
    mesh.add_actor_factory("player", Player, disconnect_grace=30)
    mesh.add_instance_spot_factory("wallet", Wallet, durable=True)

    options.add_stream_node("edge", bind_timeout=10).session(Gateway)
    http = options.http().listen(settings.port)
    http.map_post("/guests", new_guest).map_stream("/stream", "edge").map_readiness("/ready")


if __name__ == "__main__":
    app = zl.App()
    app.config().load_env("ARENA_").load_cli()
    app.add_zlink_framework(configure)
    raise SystemExit(trio.run(app.run))
