"""The cluster page: its figures, who may see it, and the page itself in Chromium."""

import hmac

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Add, Note, World, caller, game, node, node_id, stuck
from tests.support.browser import in_browser
from tests.support.hosts import make_app

LOCAL = {"Host": "localhost:8080"}


def viewer(url="http://127.0.0.1:8080", **options):
    def configure(settings):
        caller(settings)
        settings.http().listen(url).map_cluster_page("/cluster", **options)

    return configure


async def look(world):
    """Each node's figures, in the order in which the nodes were started."""
    response = await world.nodes[0].http.get("/cluster?json", headers=LOCAL)
    by_id = {figures["id"]: figures for figures in response.json()["nodes"]}
    return [by_id.pop(node_id(member)) for member in world.cluster.alive] + list(by_id.values())


async def test_the_figures_cover_every_node_and_no_state(autojump_clock):
    async with game(viewer(), node(room={"max_actors": 4})) as world:
        await world.room("r")
        await world.player("ada", room="r")
        await world.spots.request("r", Add(987654321))
        await world.spots.request("c", Add(), activate="counter")
        assert [figures["rate"] for figures in await look(world)] == [None, None]
        began = trio.current_time()
        for _ in range(20):
            await world.spots.request("c", Add())
        async with stuck(world, "r"):
            for client, name in [(world.spots, "r"), (world.actors, "ada")] * 2:
                await client.send(name, Note(987654321))
            await trio.sleep_until(began + 2)
            front, back = await look(world)
        assert (front["here"], front["state"], front["types"]) == (True, "serving", [])
        room, counter, entry = back["spots"]
        assert room == {
            "id": "r",
            "type": "room",
            "kind": "user",
            "members": 1,
            "seats": 4,
            "locked": False,
            "queued": 4,
            "rate": 0.5,
        }
        assert (counter["id"], counter["rate"], entry["kind"]) == ("c", 10, "entry")
        types = {row["type"]: (row["count"], row["queued"], row["rate"]) for row in back["types"]}
        assert (types["room"], types["player"], back["rate"]) == ((1, 2, 0.5), (1, 2, 0), 10.5)
        assert "987654321" not in str(back)


async def test_a_node_reports_only_its_busiest_spots(autojump_clock):
    async with game(viewer(), node()) as world:
        for number in range(120):
            await world.room(f"r{number}")
        await look(world)
        await world.spots.request("r77", Add())
        await trio.sleep(1)
        _, back = await look(world)
        assert (len(back["spots"]), back["spots"][0]["id"]) == (50, "r77")
        assert sum(row["count"] for row in back["types"] if row["kind"] == "user") == 120


async def test_a_silent_or_frozen_node_is_shown_as_such(autojump_clock):
    async with game(viewer(), node(), node()) as world:
        world.nodes[2].store.cut()
        await trio.sleep(11)
        world.cluster.cut(world.nodes[1])
        assert [figures["state"] for figures in await look(world)] == [
            "serving",
            "silent",
            "frozen",
        ]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "127.0.0.1:8080"}, 200),
        ({"Host": "LOCALHOST"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "rebound.example:8080"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost@example"}, 403),
        ({**LOCAL, "X-Forwarded-For": "192.0.2.1"}, 403),
        ({**LOCAL, "Forwarded": "for=192.0.2.1"}, 403),
        ({**LOCAL, "Origin": "http://other.example"}, 403),
    ],
)
async def test_without_a_guard_it_answers_only_its_own_machine(autojump_clock, headers, status):
    async with game(viewer()) as world:
        for target in ("/cluster", "/cluster?json"):
            assert (await world.nodes[0].http.get(target, headers=headers)).status == status


async def test_a_guard_decides_for_the_page_and_its_figures(autojump_clock):
    async def guard(request: zl.HttpRequest, world: World):
        token = request.query_values.get("token")
        if token is None:
            raise zl.HttpError(401, "sign in")
        return "truthy" if token == "odd" else hmac.compare_digest(token, "sesame")

    async with game(viewer("http://0.0.0.0:8080", guard=guard)) as world:
        http = world.nodes[0].http
        for target in ("/cluster?", "/cluster?json&"):
            queries = ("", "token=wrong", "token=odd", "token=sesame")
            assert [(await http.get(target + q)).status for q in queries] == [401, 403, 403, 200]
        assert (await http.post("/cluster?token=sesame")).status == 405


async def takes_a_message(message: Note) -> bool:
    return True


@pytest.mark.parametrize(
    ("configurers", "text"),
    [
        ([viewer("http://0.0.0.0:0")], "listens on http://0.0.0.0:0; pass guard="),
        ([viewer(), lambda o: o.http().trust_proxies("10.0.0.0/8")], "proxy; pass guard="),
        ([viewer(guard=takes_a_message)], "cannot be given a Note"),
        ([lambda o: o.http().listen(0).map_cluster_page("/cluster")], "needs a mesh"),
    ],
)
async def test_an_exposed_or_useless_page_fails_at_startup(configurers, text):
    with pytest.raises(zl.ConfigurationError, match=text):
        async with make_app(*configurers).running():
            pass


async def test_the_page_is_live_offline_and_shows_ids_as_text():
    markup = '<img src=x onerror="alert(1)">'
    allowed = [True]

    def guard(request: zl.HttpRequest) -> bool:
        return allowed[0] and request.query_values.get("token") == "sesame"

    def more(options, mesh):
        options.services().add_singleton(World)
        options.http().listen(0).map_cluster_page("/admin/cluster", guard=guard)

    app = make_app(node(more=more))
    async with app.running():
        base = app.get(zl.HttpRuntime).url
        create = app.get(zl.SpotManager).get_or_create
        await create("room", markup)

        def script(browser):
            from playwright.sync_api import expect

            page = browser.open(f"{base}/admin/cluster?token=sesame")
            ids = page.locator("#spots td:first-child")
            expect(ids).to_have_text([markup])
            expect(page.locator(".node")).to_contain_text("serving")
            trio.from_thread.run(create, "room", "second")
            expect(ids).to_have_count(2)
            page.get_by_label("Filter Spots").fill("SEC")
            expect(ids).to_have_text(["second"])
            allowed[0] = False
            expect(page.get_by_role("status")).to_have_text("HTTP 403, retrying")
            allowed[0] = True
            expect(page.get_by_role("status")).to_have_text("live")
            page.get_by_role("button", name="Pause").click()
            expect(page.get_by_role("status")).to_have_text("paused")
            return page.evaluate("performance.getEntriesByType('resource').map(r => r.name)")

        fetched = await in_browser(script)
        assert set(fetched) == {f"{base}/admin/cluster?token=sesame&json="}
