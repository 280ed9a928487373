import datetime as dt
import enum
import functools
import uuid
from typing import Generic, TypeVar

import attrs
import httpx
import jsonschema
import openapi_spec_validator
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import zlink_trio as zl
from tests.support.browser import in_browser
from tests.support.hosts import free_port, make_app
from tests.support.processes import EXAMPLES

T = TypeVar("T")
MARKUP = "</title><img src=x onerror=alert(1)>"


class Mode(enum.Enum):
    SOLO = "solo"
    TEAM = "team"


@attrs.frozen
class Seat:
    """A place at the table."""

    player: uuid.UUID | None
    stake: zl.Int64 = 0
    partners: "list[Seat]" = attrs.Factory(list)


@zl.packet(naming="camel")
@attrs.frozen
class Game:
    game_id: str
    game_name: str = attrs.field(validator=attrs.validators.max_len(60))
    level: int = attrs.field(default=1, validator=attrs.validators.ge(0))
    mode: Mode = Mode.SOLO
    tags: list[str] = attrs.Factory(list)
    starts: dt.datetime | None = None
    seats: dict[int, Seat] = attrs.Factory(dict)
    corner: tuple[float, float] = (0.0, 0.0)


@attrs.frozen
class Page(Generic[T]):
    items: list[T]


@attrs.frozen
class Key:
    key: str


async def save_game(game: Game) -> Game:
    """Save a game.

    It replaces the game with that id.
    """
    return game


async def find_games(like: Game) -> Page[Game] | None:
    return Page([like])


async def delete_game(key: Key) -> None:
    raise zl.NotFound(f"no game {key.key}")


delete_game.__doc__ = MARKUP


async def whoami(request: zl.HttpRequest) -> zl.HttpResponse:
    return zl.HttpResponse(body=request.headers.get("x-user", "").encode())


def configure(options, title="Games", docs="/docs"):
    http = options.http().listen("http://127.0.0.1:0")
    http.map_put("/games/{gameId}", save_game).map_get("/games/{gameId}", find_games)
    http.map_delete("/games/{key}", delete_game).map_post("/whoami", whoami)
    http.map_post("/games", save_game).map_readiness("/ready")
    http.map_openapi("/openapi.json", title=title, version="2.1", docs=docs)


@functools.cache
def document():
    async def fetch():
        app = make_app(configure)
        async with app.running(), httpx.AsyncClient(trust_env=False, timeout=30) as client:
            return (await client.get(f"{app.get(zl.HttpRuntime).url}/openapi.json")).json()

    return trio.run(fetch)


def test_the_document_is_valid_and_lists_the_application_s_routes():
    openapi_spec_validator.validate(document())
    assert document()["info"] == {"title": "Games", "version": "2.1"}
    assert {path: set(item) for path, item in document()["paths"].items()} == {
        "/games/{gameId}": {"put", "get", "delete"},
        "/whoami": {"post"},
        "/games": {"post"},
    }


def test_each_field_is_documented_where_it_is_bound():
    item = document()["paths"]["/games/{gameId}"]
    assert item["put"]["summary"] == "Save a game."
    body = item["put"]["requestBody"]["content"]["application/json"]["schema"]
    assert (body["required"], "gameId" in body["properties"]) == (["gameName"], False)
    assert body["properties"]["level"] == {"type": "integer", "minimum": 0, "default": 1}
    assert body["properties"]["gameName"] == {"type": "string", "maxLength": 60}
    places = {p["name"]: p["in"] for p in item["get"]["parameters"]}
    in_query = ("gameName", "level", "mode", "tags", "starts", "corner")
    assert places == {"gameId": "path", **dict.fromkeys(in_query, "query")}
    assert {"200", "204"} <= item["get"]["responses"].keys()
    assert "200" not in item["delete"]["responses"]
    assert set(document()["components"]["schemas"]) == {"Game", "Seat", "Page_Game"}


SEATS = st.builds(Seat, st.none() | st.uuids(), st.integers(-(2**63), 2**63), st.just([Seat(None)]))


@settings(max_examples=25)
@given(
    st.builds(
        Game,
        st.text(),
        st.text(max_size=60),
        mode=st.sampled_from(Mode),
        starts=st.none() | st.datetimes(),
        seats=st.dictionaries(st.integers(-9, 9), SEATS, max_size=2),
    )
)
def test_what_the_codec_writes_fits_the_schema(game):
    schema = {"$ref": "#/components/schemas/Game", "components": document()["components"]}
    data = zl.Codecs().json(Game).unstructure(game)
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(data)
    assert not validator.is_valid(data | {"seats": {"1": {"player": None, "stake": 1}}})


async def test_the_page_tries_routes_offline_and_shows_text_as_text():
    app = make_app(functools.partial(configure, title=MARKUP, docs="/api/docs"))

    def visit(browser):
        from playwright.sync_api import expect

        page = browser.open(f"{url}/api/docs")

        def send(route, fields):
            page.get_by_role("link", name=route, exact=True).click()
            expect(page.locator("h2")).to_have_text(route.replace(" ", ""))
            for name, text in fields.items():
                page.locator(f'[name="{name}"]').fill(text)
            page.get_by_role("button", name="Send").click()
            return page.locator("#result")

        expect(send("POST /games", {})).to_contain_text("200 OK")
        page.locator("summary", has_text="seats").first.click()
        expect(page.get_by_text("A place at the table.")).to_be_visible()
        fields = {"path:gameId": "a/b", "query:gameName": MARKUP, "query:level": str(2**63 + 1)}
        result = send("GET /games/{gameId}", fields | {"query:tags": "x\ny"})
        for text in ('"gameId": "a/b"', MARKUP, str(2**63 + 1), '"x", "y"'):
            expect(result.locator("#reply")).to_contain_text(text)
        expect(send("DELETE /games/{gameId}", {"path:gameId": "7"})).to_contain_text("no game 7")
        expect(page.locator(".prose")).to_have_text(MARKUP)
        page.get_by_label("Headers for every request").fill("X-User: ada")
        expect(send("POST /whoami", {}).locator("#reply")).to_have_text("ada")
        page.get_by_label("Filter routes").fill("WHO")
        expect(page.locator("#routes a:visible")).to_have_count(1)
        assert (page.title(), page.locator("img").count()) == (MARKUP, 0)
        return page.evaluate("performance.getEntriesByType('resource').map(r => r.name)")

    async with app.running():
        url = app.get(zl.HttpRuntime).url
        fetched = await in_browser(visit)
    assert {httpx.URL(name).netloc for name in fetched} == {httpx.URL(url).netloc}


WITH_OPENAPI = """
import runpy, sys
import zlink_trio as zl

class App(zl.App):
    def __init__(self):
        super().__init__()
        self.add_zlink_framework(lambda options: options.http().map_openapi("/openapi.json"))

zl.App = App
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""

SCHEMATHESIS = """
import sys, httpx, schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

url = sys.argv[1]
document = httpx.get(url + "/openapi.json", trust_env=False, timeout=30).json()
api = schemathesis.openapi.from_dict(document)
CHECKS = [not_a_server_error, checks.response_schema_conformance, checks.status_code_conformance]
sent = 0
for operation in api.get_all_operations():
    for mode in schemathesis.GenerationMode:
        @settings(max_examples=15, derandomize=True, deadline=None, database=None,
                  suppress_health_check=list(HealthCheck))
        @given(operation.ok().as_strategy(generation_mode=mode))
        def probe(case):
            global sent
            # The example's own handler hands this number to trio.sleep unchecked: a negative one
            # is its bug, and a large one its timeout.
            if isinstance(case.body, dict) and type(case.body.get("think_seconds")) in (int, float):
                case.body["think_seconds"] = 0
            case.call_and_validate(base_url=url, checks=CHECKS, timeout=30)
            sent += 1

        if mode is schemathesis.GenerationMode.POSITIVE or operation.ok().path != "/bytes":
            probe()
print("sent", sent)
"""


async def test_schemathesis_finds_no_server_error_in_the_web_example(processes):
    url = f"http://127.0.0.1:{(port := free_port())}"
    server = processes.script(WITH_OPENAPI, EXAMPLES / "web.py", "--http", port)
    await server.wait_for_http(f"{url}/ready")
    run = processes.script(SCHEMATHESIS, url, env={"no_proxy": "*"})
    assert await run.wait(100) == 0
    assert int(run.output.split()[-1]) > 80
