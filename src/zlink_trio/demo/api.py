"""The API node: the page, the HTTP routes and the players' connections. It hosts no games."""

import hashlib
from importlib import resources
from importlib.util import find_spec

import zlink_trio as zl
from zlink_trio.demo.messages import CreateGame, GameCreated, Login

PAGE = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/app.js": ("app.js", "text/javascript; charset=utf-8"),
    "/style.css": ("style.css", "text/css; charset=utf-8"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}


async def create_game(game: CreateGame, http: zl.HttpRequest, spots: zl.SpotManager) -> GameCreated:
    """Open a room for two players. They connect to one of `playEndpoints` and enter `roomId`."""
    room = await spots.create("game", game)
    endpoint = f"{http.scheme.replace('http', 'ws')}://{http.headers.get('host', '')}/stream"
    return GameCreated(room.ref.id, game.game_name, [endpoint])


class Visitor(zl.Session):
    """Binds a connection to its player. Every other packet is relayed to that actor."""

    def __init__(self, actors: zl.ActorManager) -> None:
        self._actors = actors

    @zl.handler
    async def login(self, request: Login) -> None:
        # Ids show up in logs and on the cluster page, so the secret itself must not be one.
        player_id = hashlib.sha256(request.token.encode()).hexdigest()[:32]
        if self.context.actors not in ((), (player_id,)):
            raise zl.Rejected("This connection has logged in already.")
        player = await self._actors.get_or_create("player", player_id)
        await self.context.bind(player.ref)


async def no_metrics() -> zl.HttpResponse:
    raise zl.HttpError(501, "metrics need an extra: pip install 'zlink-trio[prometheus]'")


def api_node(options: zl.Options, port: int) -> None:
    options.add_route_mesh("games").listen()
    options.add_stream_node("edge", bind_timeout=30).session(Visitor)
    http = options.http().listen(port)
    http.map_post("/games", create_game)
    http.map_stream("/stream", "edge")
    http.map_connector("/zlink.js")
    http.map_readiness("/ready")
    http.map_openapi("/openapi.json", docs="/docs", title="Tic-tac-toe")
    http.map_cluster_page("/cluster")
    if find_spec("prometheus_client"):
        http.map_metrics("/metrics")
    else:
        http.map_get("/metrics", no_metrics)
    for path, (name, content_type) in PAGE.items():
        body = resources.files("zlink_trio.demo").joinpath("page", name).read_bytes()
        http.map_content(path, body, content_type)
