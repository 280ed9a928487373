"""Routing, and messages built from the path, the query and the body."""

import datetime
import enum
from urllib.parse import parse_qs

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zlink_trio as zl
from tests.support.web import request
from zlink_trio.http.request import parse_query


class Mode(enum.Enum):
    SOLO = "solo"
    TEAM = "team"


@attrs.frozen
class Player:
    level: int


@zl.packet(naming="camel")
@attrs.frozen
class Game:
    game_id: str
    name: str = ""
    page: int = attrs.field(default=1, validator=attrs.validators.ge(0))
    ranked: bool = False
    ratio: float = 0.0
    mode: Mode = Mode.SOLO
    day: datetime.date | None = None
    tags: list[int] = attrs.Factory(list)
    players: list[Player] = attrs.Factory(list)


async def echo(game: Game) -> Game:
    return game


async def total(numbers: list[int]) -> int:
    return sum(numbers)


def games(http):
    http.map_get("/games/{gameId}", echo).map_post("/games/{gameId}", echo)
    http.map_post("/games", echo).map_get("/snake/{game_id}", echo).map_post("/total", total)


async def test_the_path_beats_the_query_and_the_query_the_body(web_server):
    body = {"gameId": "body", "name": "body", "page": 3, "unknown": 1}
    async with web_server(games) as web:
        game = (await web.client.post("/games/path?gameId=query&name=query&x=1", json=body)).json()
    assert (game["gameId"], game["name"], game["page"]) == ("path", "query", 3)


async def test_text_takes_the_type_of_its_field(web_server):
    query = "page=2&ranked=True&ratio=0.5&mode=team&day=2024-02-29&tags=1&tags=2&name=a+b%26c"
    async with web_server(games) as web:
        assert (await web.client.get(f"/snake/007?{query}")).json() == {
            "gameId": "007",
            "name": "a b&c",
            "page": 2,
            "ranked": True,
            "ratio": 0.5,
            "mode": "team",
            "day": "2024-02-29",
            "tags": [1, 2],
            "players": [],
        }


async def test_targets_as_clients_really_send_them(web_server):
    async with web_server(games) as web:
        client = await web.connect()
        for target, game_id, name in [
            ("/games/kg%2Fs", "kg/s", ""),
            ("/games/a+b%2520", "a+b%20", ""),
            ("/g%61mes/%ED%95%9C", "한", ""),
            ("/games/한?name=글", "한", "글"),
            ("/games/100%?name=%zz", "100%", "%zz"),
            ("http://test/games/a?name=b", "a", "b"),
            ("/games/a?&&name", "a", ""),
        ]:
            game = (await client.ask(request(f"GET {target}"))).json()
            assert (game["gameId"], game["name"]) == (game_id, name)


async def test_json_as_clients_really_send_it(web_server):
    async with web_server(games) as web:
        for kind, body in [
            ("Application/JSON", b'{"page": 5}'),
            ("application/json ; charset=UTF-8", b'{"page": 5}'),
            ("application/merge-patch+json", b'{"page": 5}'),
            ("application/json", b'\xef\xbb\xbf{\r\n"page": 5\r\n}\r\n'),
        ]:
            reply = await web.client.post("/games/a", content=body, headers={"Content-Type": kind})
            assert reply.json()["page"] == 5, kind
        assert (await web.client.post("/games/a")).status_code == 200
        assert (await web.client.post("/total", json=[1, 2])).json() == 3


async def test_bad_input_names_its_cause_and_keeps_the_connection(web_server):
    json = "Content-Type: application/json"
    async with web_server(games) as web:
        client = await web.connect()
        for sent, cause in [
            (request("POST /games/a", json, body=b"{"), "invalid JSON"),
            (request("POST /games/a", json, body=b'{"ratio": NaN}'), "invalid JSON"),
            (request("POST /games/a", json, body=b'{"name": "\xff"}'), "invalid JSON"),
            (request("POST /games/a", json, body=b"[" * 5000), "invalid JSON"),
            (request("POST /games/a", json, body=b"[]"), "must be a JSON object"),
            (request("POST /games/a", json, body=b'{"page": "1"}'), "page: expected int"),
            (request("POST /games/a", json, body=b'{"players": [{"level": 1.5}]}'), "players[0]"),
            (request("POST /games", json, body=b"{}"), "gameId"),
            (request("POST /games/a", "Content-Type: text/plain", body=b"{}"), "'text/plain'"),
            (request("POST /games/a", json + "p", body=b"{}"), "'application/jsonp'"),
            (request("POST /games/a", body=b"{}"), "needs the content type"),
            (request("POST /total"), "needs a JSON body"),
            (request("GET /games/a?page=x"), "page: expected int"),
            (request("GET /games/a?page=-1"), "page"),
            (request("GET /games/a?ratio=nan"), "ratio: expected"),
            (request("GET /games/a?mode=duo"), "mode: expected one of"),
            (request("GET /games/a?players=1"), "players: belongs in the body"),
            (request("GET /games/a?name=%ff"), "query is not valid UTF-8"),
            (request("GET /games/%ff"), "path is not valid UTF-8"),
        ]:
            reply = await client.ask(sent)
            assert (reply.status, reply.json()["error"]) == (400, "protocol_error"), sent
            assert cause in reply.json()["message"]


def named(name):
    async def handler(http: zl.HttpRequest) -> zl.HttpResponse:
        return zl.HttpResponse(body=" ".join((name, *http.route_values.values())))

    return handler


async def test_a_literal_beats_a_placeholder_unless_it_leads_nowhere(web_server):
    def routes(http):
        for path in ["/", "/a/{x}", "/a/new", "/a/{x}/c", "/a/new/{y}/d", "/{x}/{y}/{z}/e"]:
            http.map_get(path, named(path))
        http.map_post("/a/{x}", named("post"))

    async with web_server(routes) as web:
        for path, text in [
            ("/", "/"),
            ("/a/new", "/a/new"),
            ("/a/old", "/a/{x} old"),
            ("/a/new/c", "/a/{x}/c new"),
            ("/a/new/c/d", "/a/new/{y}/d c"),
            ("/a/new/c/e", "/{x}/{y}/{z}/e a new c"),
        ]:
            assert (await web.client.get(path)).text == text
        assert (await web.client.post("/a/new")).text == "post new"
        for path in ["/a", "/a/", "/a/new/", "/A/new", "/a%2Fnew"]:
            reply = await web.client.get(path)
            assert (reply.status_code, reply.json()["error"]) == (404, "not_found")


@pytest.mark.parametrize("method", ["PUT", "OPTIONS", "BREW", "get"])
async def test_a_wrong_method_lists_the_right_ones(web_server, method):
    async with web_server(games) as web:
        reply = await web.ask(request(f"{method} /games/a"))
    assert (reply.status, reply.headers["allow"]) == (405, "GET, HEAD, POST")
    assert reply.json()["error"] == "method_not_allowed"


async def test_head_answers_as_get_does_without_the_body(web_server):
    async with web_server(games) as web:
        client = await web.connect()
        for target in ["/games/a", "/absent"]:
            head = await client.ask(request(f"HEAD {target}"), head_only=True)
            whole = await client.ask(request(f"GET {target}"))
            assert (head.status, int(head.headers["content-length"])) == (
                whole.status,
                len(whole.body),
            )


@given(st.lists(st.sampled_from(["a", "b", "=", "&", "+", "%", "%20", "%26", "%3D", "%2B", ";"])))
def test_queries_read_as_the_standard_library_reads_them(pieces):
    query = "".join(pieces)
    assert parse_query(query) == parse_qs(query, keep_blank_values=True)
