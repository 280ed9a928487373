"""The typed POST on Sanic with msgspec, on uvloop and without an access log."""

import sys

import msgspec
from sanic import HTTPResponse, Request, Sanic


class Game(msgspec.Struct):
    game_id: str = ""
    name: str = ""
    level: int = 1
    ranked: bool = False
    tags: list[str] = []


decode = msgspec.json.Decoder(Game).decode
encode = msgspec.json.Encoder().encode


async def echo(request: Request, game_id: str) -> HTTPResponse:
    game = decode(request.body)
    game.game_id = game_id
    return HTTPResponse(encode(game), content_type="application/json")


if __name__ == "__main__":
    app = Sanic("peer")
    app.add_route(echo, "/games/<game_id:str>", methods=["POST"])
    app.run("127.0.0.1", int(sys.argv[1]), single_process=True, access_log=False, motd=False)
