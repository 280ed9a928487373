"""Our server, on default settings: ``python -m benchmarks.http_ours PORT [FEATURE ...]``."""

from __future__ import annotations

import os
import sys

import attrs
import trio

import zlink_trio as zl


@attrs.frozen
class Game:
    game_id: str
    name: str = ""
    level: int = 1
    ranked: bool = False
    tags: list[str] = attrs.Factory(list)


@attrs.frozen
class Player:
    name: str
    score: float
    items: list[int]


@attrs.frozen
class Team:
    name: str
    players: list[Player]


class Rules:
    bonus = 1


class Visit:
    steps = 0


async def echo(game: Game) -> Game:
    return game


def echo_in_a_thread(game: Game) -> Game:
    return game


async def echo_team(team: Team) -> Team:
    return team


async def missing(game: Game) -> Game:
    raise zl.NotFound(f"no game {game.game_id}")


async def visited(game: Game, visit: Visit) -> Game:
    return Game(game.game_id, game.name, visit.steps)


class LevelUp:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    async def handle(self, game: Game) -> Game:
        return Game(game.game_id, game.name, game.level + self._rules.bonus)


class Step:
    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    def before(self) -> None:
        self._visit.steps += 1

    def after(self, context: zl.HttpContext) -> None:
        context.response_header("X-Steps", str(self._visit.steps))


def configure(options: zl.Options) -> None:
    port, *features = sys.argv[1:]
    options.services().add_singleton(Rules).add_scoped(Visit)
    http = options.http().listen(f"{'https' if 'tls' in features else 'http'}://127.0.0.1:{port}")
    if "tls" in features:
        pem = os.environ["BENCHMARK_PEM"]
        http.configure_tls(certificate_file=pem, private_key_file=pem)
    if "h11" in features:
        http.parser("h11")
    if "metrics" in features:
        http.map_metrics("/metrics")
    if "middleware" in features:
        http.use(Step).use(Step).use(Step).map_post("/visited/{game_id}", visited)
    for number in range(1000 if "routes" in features else 0):
        http.map_post(f"/area{number}/{{game_id}}", echo)
    http.map_post("/games/{game_id}", echo).map_get("/games/{game_id}", echo)
    http.map_post("/teams", echo_team).map_get("/missing/{game_id}", missing)
    http.map_post("/class/{game_id}", LevelUp).map_post("/sync/{game_id}", echo_in_a_thread)


if __name__ == "__main__":
    app = zl.App()
    app.add_zlink_framework(configure)
    raise SystemExit(trio.run(app.run))
