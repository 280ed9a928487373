"""``docs/examples/web.py``: an injected handler that calls a mesh channel."""

import httpx
import pytest
import trio

from tests.support.hosts import free_port
from tests.support.web import RawClient, request


@pytest.mark.parametrize(("parser", "apart"), [("httptools", False), ("h11", True)])
async def test_the_web_example_serves_and_finishes_its_requests_at_sigterm(
    processes, parser, apart
):
    port, mesh_port = free_port(), free_port()
    play = processes.example("web.py", "--mesh", mesh_port) if apart else None
    peers = ["--peer", f"tcp://127.0.0.1:{mesh_port}"] * apart
    api = processes.example("web.py", "--http", port, "--parser", parser, *peers)
    url = f"http://127.0.0.1:{port}"
    await api.wait_for_http(f"{url}/ready")
    if play:
        await play.wait_for_port(mesh_port)
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=20) as client:
        room = await client.post("/rooms", json={"game_name": "go"})
        assert room.json() == {"game_name": "go", "served_by": (play or api).pid}
        refused = await client.post("/rooms", json={"game_name": ""})
        assert (refused.status_code, refused.json()["message"]) == (403, "a game needs a name")
        game = await client.post("/games/g?level=2&tags=a&tags=b", json={"gameName": "x"})
        assert game.json() == {
            "gameId": "g",
            "gameName": "x",
            "level": 2,
            "ranked": False,
            "tags": ["a", "b"],
        }
        assert (await client.post("/bytes", content=b"\x00\xff")).content == b"\x00\xff"
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        slow = RawClient(stream)
        await slow.ask(request("GET /ready"))
        await slow.send(request("POST /rooms?game_name=slow&think_seconds=0.2"))
        api.signal()
        assert (await slow.reply()).json()["game_name"] == "slow"
    assert await api.wait() == 0
