"""The demo as people run it: a process, and tabs of a browser."""

import signal
import socket

import httpx
import pytest

from tests.support.browser import in_browser
from tests.support.hosts import free_port

WITHOUT_EXTRAS = """
    import sys

    for extra in (
        "hiredis google httptools httpx msgpack prometheus_client "
        "opentelemetry.sdk opentelemetry.exporter"
    ).split():
        sys.modules[extra] = None

    from zlink_trio.demo import run

    raise SystemExit(run(0))
"""
HOSTILE = "<svg onload=alert()>"


async def address_of(demo):
    return (await demo.wait_for_output(r"http://127\.0\.0\.1:\d+"))[0]


async def test_it_serves_without_any_extra_and_stops_cleanly(processes, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    demo = processes.script(WITHOUT_EXTRAS, cwd=folder, env={"TMPDIR": str(folder)})
    url = await address_of(demo)
    async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
        for path in ("/ready", "/", "/zlink.js", "/docs", "/cluster"):
            assert (await http.get(path)).status_code == 200, path
        game = (await http.post("/games", json={"gameName": "x"})).json()
        assert game.pop("roomId")
        assert game == {"gameName": "x", "playEndpoints": [f"ws{url[4:]}/stream"]}
        assert "/games" in (await http.get("/openapi.json")).json()["paths"]
        assert "zlink-trio[prometheus]" in (await http.get("/metrics")).text
    assert await demo.stop(signal.SIGINT) == 0
    assert len(demo.output.splitlines()) == 1
    assert list(folder.iterdir()) == []


async def test_a_taken_port_is_one_line(processes):
    with socket.create_server(("127.0.0.1", port := free_port())):
        demo = processes.python("-m", "zlink_trio", "demo", "--port", port)
        assert await demo.wait() != 0
    [line] = demo.output.splitlines()
    assert str(port) in line
    assert "in use" in line


async def test_a_whole_game_in_three_tabs(processes):
    expect = pytest.importorskip("playwright.sync_api").expect
    demo = processes.python("-m", "zlink_trio", "demo", "--port", free_port())
    url = await address_of(demo)

    def play(browser):
        lobby = browser.open(url)
        expect(lobby.locator("#no-games")).to_be_visible()
        x = browser.open(url, beside=lobby)
        x.fill("#name", HOSTILE)
        x.fill("#title", "<script>alert()</script>")
        x.click("text=Create game")
        expect(x.locator("#status")).to_have_text("Send the link to your opponent")
        expect(lobby.locator(".title")).to_have_text("<script>alert()</script>")
        expect(lobby.locator(".players")).to_have_text(HOSTILE)

        o = browser.open(x.input_value("#link"), beside=x)
        expect(o.locator("#status")).to_have_text(f"{HOSTILE} is thinking")
        expect(o.locator(".seat.ticking .note")).to_contain_text("s left")
        expect(lobby.locator(".tag")).to_have_text("Watch")
        watcher = lobby
        watcher.fill("#name", HOSTILE)
        watcher.press("#name", "Enter")
        watcher.click(".tag")
        expect(x.locator("#watchers")).to_have_text("1 watching")
        expect(watcher.locator(".cell:enabled")).to_have_count(0)

        for turn, cell in enumerate([4, 1, 0, 2, 8]):
            if turn == 2:
                x.reload()
            (o if turn % 2 else x).locator(".cell").nth(cell).click()
            expect(watcher.locator(".cell .mark")).to_have_count(turn + 1)
        expect(x.locator("#status")).to_have_text("You win")
        expect(watcher.locator("#status")).to_have_text(f"{HOSTILE} wins")
        expect(watcher.locator("#rematch")).to_be_hidden()
        o.click("#rematch")
        expect(o.locator("#status")).to_have_text("Your turn")
        expect(x.locator(".cell .mark")).to_have_count(0)

        watcher.goto(f"{url}/?game=gone")
        expect(watcher.locator("#notice h1")).to_have_text("This game has closed")

    await in_browser(play)
    async with httpx.AsyncClient(trust_env=False) as http:
        assert "# TYPE" in (await http.get(f"{url}/metrics")).text
    assert await demo.stop(signal.SIGTERM) == 0
    assert len(demo.output.splitlines()) == 1
