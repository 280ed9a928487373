"""The arena example: its own tests, and the program itself on real sockets."""

import httpx

from tests.support.processes import EXAMPLES, free_port
from zlink_trio.connector import open_connector


async def test_its_own_tests_pass(processes):
    tests = processes.python("-m", "pytest", "-o", "trio_mode=true", "arena_test.py", cwd=EXAMPLES)
    assert await tests.wait() == 0


async def test_it_runs_as_its_docstring_says(processes, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from arena import Balance, Frame, Login, Play

    port = free_port()
    arguments = ["--port", port, "--store", "sqlite:///arena.db"]
    node = processes.example("arena.py", *arguments, env={"ARENA_SECRET": "a-long-random-text"})
    await node.wait_for_http(f"http://127.0.0.1:{port}/ready")
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        guest = (await http.post(f"http://127.0.0.1:{port}/guests")).json()
    async with open_connector(f"ws://127.0.0.1:{port}/stream", wait_timeout=60) as client:
        await client.request(Login(guest["token"]))
        assert await client.request(Balance()) == 0
        await client.request(Play())
        assert list((await client.wait_for(Frame)).runners) == [guest["player_id"]]
    assert await node.stop() == 0
