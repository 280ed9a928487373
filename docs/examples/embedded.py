"""The host inside a Starlette application on hypercorn's trio worker. FastAPI works the same way.

hypercorn --worker-class trio embedded:site
curl localhost:8000/hello/ada
"""

import contextlib
from collections.abc import AsyncIterator

import attrs
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import zlink_trio as zl


@attrs.frozen
class Greet(zl.Request[str]):
    name: str


async def greet(request: Greet) -> str:
    return f"hello {request.name}"


def configure(options: zl.Options) -> None:
    options.add_route_mesh("site").listen().channel("greeter").server().add_handler(greet)


@contextlib.asynccontextmanager
async def lifespan(site: Starlette) -> AsyncIterator[dict[str, object]]:
    app = zl.App()
    app.add_zlink_framework(configure)
    app.logging().add_console()
    async with app.running():
        yield {"channels": app.get(zl.ChannelClient)}


async def hello(request: Request) -> PlainTextResponse:
    channels: zl.ChannelClient = request.state.channels
    return PlainTextResponse(await channels.request("greeter", Greet(request.path_params["name"])))


site = Starlette(routes=[Route("/hello/{name}", hello)], lifespan=lifespan)
