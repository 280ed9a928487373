"""Routing, and messages built from the path, the query and the body."""

import datetime
import enum
import functools
import pathlib
from typing import Annotated, Any, NamedTuple, NewType
from urllib.parse import parse_qs

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zlink_trio as zl
from tests.support.web import request, startup_problems
from zlink_trio.http.request import parse_query


class Mode(enum.Enum):
    SOLO = "solo"
    TEAM = "team"


@zl.packet()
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


async def test_an_integer_of_any_length_keeps_its_digits(web_server):
    @attrs.frozen
    class Note:
        extra: Any

    async def note(message: Note) -> Note:
        return message

    async with web_server(lambda http: http.map_post("/", note)) as web:
        sent = {"extra": 2**64 + 1}
        assert (await web.client.post("/", json=sent)).json() == sent


async def search(
    shelf: int,
    q: str,
    tags: list[str] | None,
    limit: int = 10,
    *,
    mode: Mode = Mode.SOLO,
    since: datetime.date | None = None,
) -> str:
    return f"{shelf} {q} {tags} {limit} {mode.name} {since}"


class Replace:
    def handle(self, slot: int, player: Player | None) -> str:
        return f"{slot} {player}"


async def purge(force: bool = False) -> bool:
    return force


def loose(http):
    http.map_get("/shelves/{shelf}", search).map_put("/slots/{slot}", Replace)
    http.map_post("/purge", purge).map_openapi()


async def test_parameters_come_from_the_path_and_the_query(web_server):
    async with web_server(loose) as web:
        for query, answer in [
            ("q=a", "7 a None 10 SOLO None"),
            (
                "q=b&tags=c&tags=d&limit=2&mode=team&since=2024-02-29&shelf=8",
                "7 b ['c', 'd'] 2 TEAM 2024-02-29",
            ),
        ]:
            assert (await web.client.get(f"/shelves/7?{query}")).json() == answer
        for target, cause in [
            ("7", "q: is required"),
            ("x?q=a", "shelf: expected int"),
            ("7?q=a&limit=", "limit: expected int"),
        ]:
            reply = await web.client.get(f"/shelves/{target}")
            assert (reply.status_code, reply.json()["message"]) == (400, cause)
        assert (await web.client.post("/purge?force=true")).json() is True
        assert (await web.client.post("/purge", content=b"force=true")).json() is False


async def test_an_optional_message_is_made_if_the_request_has_any_of_it(web_server):
    async def ids(numbers: list[int] | None = None) -> str:
        return str(numbers)

    async def blob(data: bytes = b"none") -> str:
        return data.decode()

    async def find(game: Game | None) -> str:
        return game.game_id

    def routes(http):
        loose(http.map_put("/ids", ids).map_put("/blob", blob).map_put("/games/{gameId}", find))

    async with web_server(routes) as web:
        for target, body, answer in [
            ("/slots/1", b"", "1 None"),
            ("/slots/1?other=2", b"", "1 None"),
            ("/slots/1", b"null", "1 None"),
            ("/slots/1", b'{"level": 2}', "1 Player(level=2)"),
            ("/slots/1?level=3", b"", "1 Player(level=3)"),
            ("/ids", b"", "None"),
            ("/ids", b"null", "None"),
            ("/ids", b"[1]", "[1]"),
            ("/blob", b"", "none"),
            ("/blob", b"some", "some"),
            ("/games/g", b"", "g"),
        ]:
            sent = request(f"PUT {target}", "Content-Type: application/json", body=body)
            assert (await web.ask(sent)).json() == answer, (target, body)
        assert (await web.client.put("/slots/1", json={})).status_code == 400
        sent = request("PUT /games/g", "Content-Type: application/json", body=b"null")
        assert (await web.ask(sent)).json()["message"] == "the body must be a JSON object"


@attrs.frozen
class User:
    admin: bool = False


class Quota(NamedTuple):
    size: int


Token = NewType("Token", str)


@pytest.mark.parametrize("service", [User, list[User], Quota, Token])
async def test_a_client_cannot_set_an_optional_service(web_server, service):
    async def alone(given: service | None) -> None: ...
    async def defaulted(limit: int = 1, given: service = None) -> None: ...

    async def beside(player: Player | None, given: service | None) -> str:
        return f"{player} {given}"

    problems = await startup_problems(lambda http: http.map_get("/", alone).map_put("/", defaulted))
    assert problems.count("could be an optional service or the client's input") == 2
    async with web_server(lambda http: http.map_post("/", beside)) as web:
        reply = await web.client.post("/?level=1&admin=true&given=1")
    assert reply.json() == "Player(level=1) None"


async def test_a_status_that_was_set_stands_without_a_body(web_server):
    async def acknowledge(context: zl.HttpContext) -> None:
        context.response_status = 200

    async with web_server(lambda http: http.map_post("/", acknowledge)) as web:
        assert (await web.client.post("/")).status_code == 200


async def test_openapi_sees_none_inside_an_alias(web_server):
    async def find() -> Annotated[Player | None, "if there is one"]: ...

    async with web_server(lambda http: http.map_get("/", find).map_openapi()) as web:
        paths = (await web.client.get("/openapi.json")).json()["paths"]
    assert "204" in paths["/"]["get"]["responses"]


async def test_openapi_shows_a_bound_beyond_64_bits(web_server):
    @attrs.frozen
    class Seed:
        value: int = attrs.field(validator=attrs.validators.lt(2**64))

    async def sow(seed: Seed) -> None: ...

    async with web_server(lambda http: http.map_post("/", sow).map_openapi()) as web:
        schemas = (await web.client.get("/openapi.json")).json()["components"]["schemas"]
    assert schemas["Seed"]["properties"]["value"]["exclusiveMaximum"] == 2**64


async def test_a_client_cannot_set_a_constant(web_server):
    async def fixed(
        role: str = "",
        root: pathlib.Path = pathlib.Path("a"),
        n=1,
        extra: Any = 2,
        clock: range | None = None,
    ) -> str:
        return f"{role} {root} {n} {extra} {clock}"

    guest = functools.partial(fixed, role="guest")
    async with web_server(lambda http: http.map_get("/", guest)) as web:
        reply = await web.client.get("/?role=admin&root=b&n=3&extra=4&clock=5")
    assert reply.json() == "guest a 1 2 None"


async def test_a_parameter_that_nothing_would_fill_stops_the_start():
    async def save(game: Game, dry_run: bool = False) -> None: ...
    async def rename(name: str, level: int) -> None: ...
    async def either(game: Game | None, player: Player | None) -> None: ...
    async def unregistered(shelves: range, limit: int = 10) -> None: ...

    handlers = save, rename, either, unregistered
    problems = await startup_problems(
        lambda http: [http.map_put(f"/{handler.__name__}", handler) for handler in handlers]
    )
    assert "'shelves' needs range, which is not registered" in problems
    assert "save: beside the message 'game' (Game), 'dry_run' would get nothing" in problems
    assert "'level' would get nothing from the request; make it a field" in problems
    assert "'game' and 'player' cannot both be the body" in problems


async def test_openapi_shows_parameters_and_an_optional_body(web_server):
    async with web_server(loose) as web:
        paths = (await web.client.get("/openapi.json")).json()["paths"]
    found = paths["/shelves/{shelf}"]["get"]
    assert "requestBody" not in found
    assert [(p["name"], p["in"], p["required"], p["schema"]) for p in found["parameters"][:4]] == [
        ("shelf", "path", True, {"type": "integer"}),
        ("q", "query", True, {"type": "string"}),
        ("tags", "query", False, {"type": "array", "items": {"type": "string"}}),
        ("limit", "query", False, {"type": "integer", "default": 10}),
    ]
    assert [p["name"] for p in paths["/purge"]["post"]["parameters"]] == ["force"]
    assert paths["/slots/{slot}"]["put"]["requestBody"] == {
        "required": False,
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Player"}}},
    }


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
