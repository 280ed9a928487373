"""The smallest server: ``python -m benchmarks.hosting_server MODE PORT``.

Each mode imports only its own framework, because the time that takes is measured.
"""

import dataclasses
import sys


@dataclasses.dataclass
class Game:
    game_id: str


def serve_fastapi(port: int) -> None:
    import fastapi
    import uvicorn

    site = fastapi.FastAPI()

    @site.get("/games/{game_id}")
    async def game(game_id: str) -> Game:
        return Game(game_id)

    uvicorn.run(site, port=port, access_log=False)


def serve_ours(mode: str, port: int) -> None:
    import trio

    import zlink_trio as zl

    async def game(request: Game) -> Game:
        return request

    app = zl.App()
    options = app.advanced().zlink()
    options.http().listen(f"http://127.0.0.1:{port}").map_get("/games/{game_id}", game)
    if mode == "mesh":
        options.add_route_mesh("games").listen()
    elif mode == "prometheus":
        options.http().map_metrics("/metrics")
    elif mode == "spans":
        from opentelemetry.sdk.trace import TracerProvider

        app.monitoring().use_tracer_provider(TracerProvider())
    trio.run(app.run)


if __name__ == "__main__":
    _, mode, port = sys.argv
    serve_fastapi(int(port)) if mode == "fastapi" else serve_ours(mode, int(port))
