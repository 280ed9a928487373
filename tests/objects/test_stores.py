"""Objects on the real stores: odd ids, and the counter example as three processes."""

import collections
import itertools
from urllib.parse import quote

import attrs
import httpx
import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Add, World, node
from tests.support.hosts import free_port, make_app

IDS = [
    *["*", "a*", "a?", "[a]", ":", "a:b", "{}", "{a}", "%", "%41", "A", "a", "_", " ", "a ", "/"],
    *["a/b", "../a", "'", '"', "\\", "\n", "\0", "a\0b", "é", "e\u0301", "방", "🎲", "\U0010ffff"],
    *["x" * 255, "방" * 85],
]


@attrs.frozen
class Visit:
    name: str


async def visit(request: Visit, spots: zl.SpotClient) -> int:
    return await spots.request(request.name, Add(), activate="counter")


@pytest.fixture(params=["memory", "sqlite", "redis"])
def url(request):
    return None if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")


async def test_any_id_of_up_to_255_bytes_names_its_own_object(url):
    def more(options, mesh):
        if url:
            options.add_location_store(url)
        options.services().add_singleton(World)
        options.http().listen(0).map_post("/visits/{name}", visit)

    app = make_app(node(more=more, player={"durable": bool(url)}))
    async with app.running():
        spots, actors = app.get(zl.SpotClient), app.get(zl.ActorManager)
        for number, name in enumerate(IDS):
            assert await spots.request(name, Add(number), activate="counter") == number
            assert (await actors.create("player", name)).ref.id == name
        listed, after = [], None
        while not listed or after is not None:
            page = await app.get(zl.LocationQuery).spots(after=after, limit=2)
            listed, after = listed + page.items, page.next
        assert [ref.id for ref in listed] == sorted(IDS, key=str.encode)
        assert await app.get(zl.SpotManager).delete("*")
        assert await spots.request("a*", Add(0)) == 1

        base = f"{app.get(zl.HttpRuntime).url}/visits/"
        async with httpx.AsyncClient(base_url=base, trust_env=False, verify=False) as http:
            assert (await http.post(quote("a/b", safe=""))).json() == IDS.index("a/b") + 1
            too_long = await http.post(quote("방" * 85 + "x"))
            assert too_long.status_code == 400
            assert "1 to 255 bytes" in too_long.text


async def test_the_counter_example_never_gives_one_total_twice(processes, store_url):
    urls = {}
    for _ in range(3):
        port = free_port()
        started = processes.example("counter.py", "--http", port, "--store", store_url)
        urls[started] = f"http://127.0.0.1:{port}"
    for process, url in urls.items():
        await process.wait_for_http(f"{url}/ready")
    totals, owners = collections.defaultdict(list), collections.defaultdict(set)
    names = [f"c{n}" for n in range(5)]

    async def add(http, url):
        for name in names * 4:
            response = await http.post(f"{url}/counters/{name}", json={"amount": 1})
            assert response.status_code == 200, response.text
            totals[name].append(response.json()["total"])
            owners[name].add(response.json()["served_by"])

    async with (
        httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http,
        trio.open_nursery() as nursery,
    ):
        for url, _ in itertools.product(urls.values(), range(4)):
            nursery.start_soon(add, http, url)
    assert [sorted(totals[name]) for name in names] == [list(range(1, 49))] * 5
    assert [len(owners[name]) for name in names] == [1] * 5
    for process in urls:
        assert await process.stop() == 0
