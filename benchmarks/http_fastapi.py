"""The same routes on FastAPI, tuned: pure ASGI middleware, async dependencies, no access log."""

import functools
import os
import sys
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from pydantic import BaseModel
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Details(BaseModel):
    name: str = ""
    level: int = 1
    ranked: bool = False
    tags: list[str] = []


class Game(Details):
    game_id: str


class Player(BaseModel):
    name: str
    score: float
    items: list[int]


class Team(BaseModel):
    name: str
    players: list[Player]


class Rules:
    bonus = 1


class Visit:
    steps = 0


class Step:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope.get("visit") or scope.setdefault("visit", Visit())
        visit.steps += 1

        async def send_with_steps(message: Message) -> None:
            if message["type"] == "http.response.start":
                others = [pair for pair in message["headers"] if pair[0] != b"x-steps"]
                message["headers"] = [*others, (b"x-steps", b"%d" % visit.steps)]
            await send(message)

        await self._app(scope, receive, send_with_steps)


RULES = Rules()


async def rules() -> Rules:
    return RULES


async def echo(game_id: str, body: Details) -> Game:
    return Game(game_id=game_id, **body.__dict__)


def echo_in_a_thread(game_id: str, body: Details) -> Game:
    return Game(game_id=game_id, **body.__dict__)


async def echo_query(game_id: str, query: Annotated[Details, Query()]) -> Game:
    return Game(game_id=game_id, **query.__dict__)


async def echo_team(team: Team) -> Team:
    return team


async def missing(game_id: str) -> Game:
    raise HTTPException(404, f"no game {game_id}")


async def visited(game_id: str, body: Details, request: Request) -> Game:
    return Game(game_id=game_id, name=body.name, level=request.scope["visit"].steps)


async def level_up(game_id: str, body: Details, rules: Annotated[Rules, Depends(rules)]) -> Game:
    return Game(game_id=game_id, name=body.name, level=body.level + rules.bonus)


class Add(BaseModel):
    amount: int = 1


class Total(BaseModel):
    total: int
    served_by: int


def add_counters(app: FastAPI, backend: str) -> None:
    """A gateway to the mesh suite's gRPC server, which only echoes: it keeps no state."""
    import grpc
    from google.protobuf.wrappers_pb2 import StringValue

    @functools.cache
    def stub() -> Any:
        channel = grpc.aio.insecure_channel(backend, [("grpc.enable_http_proxy", 0)])
        return channel.unary_unary(
            "/Bench/Echo", StringValue.SerializeToString, StringValue.FromString
        )

    @app.post("/counters/{name}")
    async def add(name: str, body: Add) -> Total:
        reply = await stub()(StringValue(value=name))
        return Total(total=body.amount, served_by=len(reply.value))


def build(features: list[str]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # FastAPI tries routes in order. The row with 1,000 of them asks for the middle one.
    if "grpc" in features:
        add_counters(app, f"127.0.0.1:{features[-1]}")
    if "middleware" in features:
        for _ in range(3):
            app.add_middleware(Step)
        app.post("/visited/{game_id}")(visited)
    for number in range(1000 if "routes" in features else 0):
        app.post(f"/area{number}/{{game_id}}")(echo)
    app.post("/games/{game_id}")(echo)
    app.get("/games/{game_id}")(echo_query)
    app.post("/teams")(echo_team)
    app.get("/missing/{game_id}")(missing)
    app.post("/class/{game_id}")(level_up)
    app.post("/sync/{game_id}")(echo_in_a_thread)
    return app


def serve(app: Any, port: int, features: list[str]) -> None:
    if "h11" in features:
        import trio
        from hypercorn import Config
        from hypercorn.trio import serve

        settings = {"bind": [f"127.0.0.1:{port}"], "keep_alive_max_requests": sys.maxsize}
        trio.run(serve, app, Config.from_mapping(settings))
    else:
        import uvicorn

        pem = os.environ["BENCHMARK_PEM"] if "tls" in features else None
        uvicorn.run(
            app,
            port=port,
            loop="uvloop",
            http="httptools",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=8192,
            ssl_certfile=pem,
        )


if __name__ == "__main__":
    serve(build(sys.argv[2:]), int(sys.argv[1]), sys.argv[2:])
