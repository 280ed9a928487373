"""The examples of living with other code."""

import runpy

import httpx
import trio

from tests.support.processes import EXAMPLES, free_port
from zlink_trio.testing import cluster


def example(name):
    return runpy.run_path(str(EXAMPLES / name))["configure"]


async def test_the_host_lives_and_drains_inside_starlette_on_hypercorn(processes):
    port = free_port()
    options = ["--worker-class", "trio", "--bind", f"127.0.0.1:{port}"]
    site = processes.python("-m", "hypercorn", *options, "embedded:site", cwd=EXAMPLES)
    await site.wait_for_http(f"http://127.0.0.1:{port}/hello/ada")
    async with httpx.AsyncClient(trust_env=False) as client:
        assert (await client.get(f"http://127.0.0.1:{port}/hello/bo")).text == "hello bo"
    assert await site.stop() == 0
    assert "state=stopped" in site.output
    assert "Traceback" not in site.output


async def test_only_a_known_token_gets_past_the_middleware(autojump_clock):
    def setup(app):
        app.config().load_env("API_", {"API_TOKENS__ADA": "secret", "API_TOKENS__UNSET": ""})

    async with cluster(example("token_auth.py"), 1, setup=setup) as nodes:
        for header in "", "Bearer", "Bearer secre", "Basic secret":
            refused = await nodes.http.get("/me", headers={"Authorization": header})
            assert (refused.status, refused.headers["www-authenticate"]) == (401, "Bearer")
        admitted = await nodes.http.get("/me", headers={"Authorization": "bearer secret"})
        assert admitted.json() == {"name": "ada"}
        assert (await nodes.http.get("/ready")).status == 200


async def test_concurrent_bookings_through_a_blocking_driver_never_overdraw(
    autojump_clock, tmp_path
):
    statuses = []

    async def book(amount):
        statuses.append((await nodes.http.post("/accounts/ada", {"amount": amount})).status)

    def setup(app):
        app.config().load_mapping({"path": str(tmp_path / "bank.db")})

    async with cluster(example("database.py"), setup=setup) as nodes:
        await book(3)
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(book, -1)
    assert sorted(statuses) == [200] * 4 + [403] * 5
