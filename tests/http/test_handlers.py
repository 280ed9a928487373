"""Handler shapes, the precedence of responses, and errors."""

from __future__ import annotations

import socket
import threading

import attrs
import pytest

import zlink_trio as zl
from tests.support.web import request, startup_problems


@attrs.frozen
class Ask:
    name: str


@attrs.frozen
class Answer:
    text: str


def dto(ask: Ask) -> Answer:
    return Answer(ask.name)


def dto_context(ask: Ask, context: zl.HttpContext) -> Answer:
    context.response_header("X-Seen", context.request_headers["X-Probe"]).response_status = 201
    return Answer(ask.name)


def dto_request(ask: Ask, http: zl.HttpRequest) -> Answer:
    return Answer(f"{ask.name} {http.headers['x-probe']} {http.query_values['q']} {len(http.body)}")


def dto_both(context: zl.HttpContext, ask: Ask, http: zl.HttpRequest) -> Answer:
    context.response_header("X-Seen", http.headers["x-probe"])
    return Answer(ask.name)


def response(ask: Ask) -> zl.HttpResponse:
    return zl.HttpResponse(202, ask.name, "text/plain").header("X-Seen", "own")


def response_context(ask: Ask, context: zl.HttpContext) -> zl.HttpResponse:
    context.json_response(418, '"lost"').response_header("X-Seen", "lost")
    return response(ask)


def response_request(ask: Ask, http: zl.HttpRequest) -> zl.HttpResponse:
    return zl.HttpResponse(202, ask.name, headers={"X-Seen": http.headers["x-probe"]})


def response_both(ask: Ask, http: zl.HttpRequest, context: zl.HttpContext) -> zl.HttpResponse:
    context.response_header("X-Seen", http.headers["x-probe"])
    return zl.HttpResponse(202, ask.name)


def raw(http: zl.HttpRequest) -> zl.HttpResponse:
    return zl.HttpResponse(body=http.body)


def context_body(ask: Ask, context: zl.HttpContext) -> Answer:
    context.json_response(409, Answer("from the context"))
    return Answer("lost")


def no_input() -> Answer:
    return Answer("constant")


def nothing(ask: Ask) -> None:
    pass


SHAPES = {
    dto: (200, b'{"text":"n"}', None),
    dto_context: (201, b'{"text":"n"}', "p"),
    dto_request: (200, b'{"text":"n p 7 12"}', None),
    dto_both: (200, b'{"text":"n"}', "p"),
    response: (202, b"n", "own"),
    response_context: (202, b"n", "own"),
    response_request: (202, b"n", "p"),
    response_both: (202, b"n", "p"),
    raw: (200, b'{"name":"n"}', None),
    context_body: (409, b'{"text":"from the context"}', None),
    no_input: (200, b'{"text":"constant"}', None),
    nothing: (204, b"", None),
}


def in_style(function, *, asynchronous, as_class):
    """The same handler as a coroutine or a plain function, alone or as a class's ``handle``."""
    names = ", ".join(name for name in function.__annotations__ if name != "return")
    source = f"{'async ' * asynchronous}def handle({'self, ' * as_class}{names}): return f({names})"
    space = globals() | {"f": function}
    exec(source, space)
    space["handle"].__annotations__ = function.__annotations__
    return type("Handler", (), {"handle": space["handle"]}) if as_class else space["handle"]


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("as_class", [False, True], ids=["function", "class"])
async def test_every_handler_shape(web_server, asynchronous, as_class):
    def routes(http):
        for shape in SHAPES:
            handler = in_style(shape, asynchronous=asynchronous, as_class=as_class)
            http.map_post(f"/{shape.__name__}", handler)

    async with web_server(routes) as web:
        for shape, expected in SHAPES.items():
            reply = await web.client.post(
                f"/{shape.__name__}?q=7", json={"name": "n"}, headers={"X-Probe": "p"}
            )
            assert (reply.status_code, reply.content, reply.headers.get("x-seen")) == expected, (
                shape
            )


class Greeter:
    word = "hello"


class Greet:
    def __init__(self, greeter: Greeter) -> None:
        self._greeter = greeter

    async def handle(self, ask: Ask) -> Answer:
        return Answer(f"{self._greeter.word} {ask.name}")


@pytest.mark.parametrize("method", ["get", "post", "put", "patch", "delete"])
async def test_each_method_reaches_an_injected_handler(web_server, method):
    async with web_server(
        lambda http: getattr(http, f"map_{method}")("/greet/{name}", Greet),
        lambda options: options.services().add_singleton(Greeter),
    ) as web:
        reply = await web.client.request(method, "/greet/ann")
    assert (reply.status_code, reply.json()) == (200, {"text": "hello ann"})
    assert reply.headers["content-type"] == "application/json"
    assert reply.headers["date"].endswith(" GMT")


async def test_a_plain_function_runs_off_the_loop(web_server):
    def where() -> int:
        return threading.get_ident()

    async with web_server(lambda http: http.map_get("/", where)) as web:
        assert (await web.client.get("/")).json() != threading.get_ident()


async def test_a_raw_route_sees_the_whole_request_whatever_its_content_type(web_server):
    seen = []

    async def keep(http: zl.HttpRequest) -> zl.HttpResponse:
        seen.append(http)
        headers = {"Content-Length": "999", "Transfer-Encoding": "chunked", "X-Own": "é"}
        return zl.HttpResponse(207, b"\x00\xff", "image/png", headers)

    headers = ["Content-Type: text/csv", "X-Two: a", "x-two: b", "Cookie: a=1; b=2", "Cookie: a=3"]
    async with web_server(lambda http: http.map_put("/f/{name}", keep)) as web:
        reply = await web.ask(request("PUT /f/a%20b?k=1&k=2&e=&s=x+y", *headers, body=b"1,2"))
    assert (reply.status, reply.body) == (207, b"\x00\xff")
    assert reply.headers["content-type"] == "image/png"
    assert reply.headers["x-own"] == "é"
    assert [value for name, value in reply.lines if name == "content-length"] == ["2"]
    assert "transfer-encoding" not in reply.headers
    [http] = seen
    assert (http.method, http.path, http.body) == ("PUT", "/f/a b", b"1,2")
    assert http.target == "/f/a%20b?" + http.query_string
    assert http.route_values == {"name": "a b"}
    assert http.query_values == {"k": "2", "e": "", "s": "x y"}
    assert http.query_values.get_all("k") == ["1", "2"]
    assert (http.headers["X-TWO"], http.content_type) == ("a, b", "text/csv")
    assert http.cookies == {"a": "1", "b": "2"}
    assert http.remote_endpoint.startswith("127.0.0.1:")
    assert http.correlation_id == reply.headers["x-correlation-id"]


async def test_cookies_repeat_and_a_shared_response_is_left_alone(web_server):
    shared = zl.HttpResponse(headers=[("Set-Cookie", "b=2")]).header("Set-Cookie", "c=3")

    async def log_in(context: zl.HttpContext) -> zl.HttpResponse:
        context.response_header("Set-Cookie", "a=1")
        return shared

    async with web_server(lambda http: http.map_get("/", log_in)) as web:
        for _ in range(2):
            reply = await web.client.get("/")
            assert reply.headers.get_list("set-cookie") == ["a=1", "b=2", "c=3"]


async def test_what_a_handler_may_return(web_server):
    async def either(ask: Ask) -> Answer | zl.HttpResponse | None:
        return {"dto": Answer("a"), "raw": zl.HttpResponse(410), "none": None}[ask.name]

    async def many() -> list[Answer]:
        return [Answer("a")]

    async def unstated(ask: Ask):
        return {"dto": Answer("a"), "dict": {"k": [1]}, "list": [Answer("a")]}[ask.name]

    async def blob(data: bytes) -> bytes:
        return data[::-1]

    def routes(http):
        http.map_get("/either/{name}", either).map_get("/unstated/{name}", unstated)
        http.map_get("/many", many).map_post("/blob", blob)

    async with web_server(routes) as web:
        for path, status, text in [
            ("/either/dto", 200, '{"text":"a"}'),
            ("/either/raw", 410, ""),
            ("/either/none", 204, ""),
            ("/many", 200, '[{"text":"a"}]'),
            ("/unstated/dto", 200, '{"text":"a"}'),
            ("/unstated/dict", 200, '{"k":[1]}'),
            ("/unstated/list", 200, '[{"text":"a"}]'),
        ]:
            reply = await web.client.get(path)
            assert (reply.status_code, reply.text) == (status, text), path
        reply = await web.client.post("/blob", content=b"\x01\x02")
    assert (reply.content, reply.headers["content-type"]) == (
        b"\x02\x01",
        "application/octet-stream",
    )


async def test_error_kinds_map_to_statuses(web_server):
    async def raises(ask: Ask) -> Answer:
        raise getattr(zl, ask.name)("why", detail="node 10.0.0.7")

    expected = {
        "ProtocolError": (400, "protocol_error"),
        "Rejected": (403, "rejected"),
        "NotFound": (404, "not_found"),
        "AlreadyExists": (409, "already_exists"),
        "TypeMismatch": (409, "type_mismatch"),
        "InvalidOperation": (409, "invalid_operation"),
        "Unavailable": (503, "unavailable"),
        "CapacityExceeded": (503, "capacity_exceeded"),
        "ShuttingDown": (503, "shutting_down"),
        "DeadlineExceeded": (504, "deadline_exceeded"),
        "NotConfigured": (500, "not_configured"),
        "DataLost": (500, "data_lost"),
        "InternalFailure": (500, "internal_failure"),
    }
    async with web_server(lambda http: http.map_get("/{name}", raises)) as web:
        for kind, (status, name) in expected.items():
            reply = await web.client.get(f"/{kind}")
            assert (reply.status_code, reply.json()) == (status, {"error": name, "message": "why"})


async def test_http_error_gives_its_status_and_headers(web_server):
    async def busy(context: zl.HttpContext) -> None:
        context.response_header("Cache-Control", "max-age=600")
        raise zl.HttpError(429, "slow down", headers={"Retry-After": "3"})

    async with web_server(lambda http: http.map_get("/", busy)) as web:
        reply = await web.client.get("/")
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "3")
    assert reply.json() == {"error": "too_many_requests", "message": "slow down"}
    assert "cache-control" not in reply.headers


async def crash() -> Answer:
    raise KeyError("secret")


async def wrong_type() -> Answer:
    return Answer(7)


async def not_a_number() -> float:
    return float("nan")


async def split_header() -> zl.HttpResponse:
    return zl.HttpResponse().header("Location", "/a\r\nSet-Cookie: stolen=1")


async def split_name(context: zl.HttpContext) -> None:
    context.response_headers["X-A\nSet-Cookie"] = "1"


async def split_content_type() -> zl.HttpResponse:
    return zl.HttpResponse(content_type="text/plain\nSet-Cookie: stolen=1")


async def bad_status() -> zl.HttpResponse:
    return zl.HttpResponse(99)


async def bad_body() -> zl.HttpResponse:
    return zl.HttpResponse(body=5)


async def test_a_faulty_handler_is_logged_and_shows_nothing(web_server, caplog):
    faults = [crash, wrong_type, not_a_number, split_header, split_name, split_content_type]
    faults += [bad_status, bad_body]
    async with web_server(lambda http: [http.map_get(f"/{f.__name__}", f) for f in faults]) as web:
        client = await web.connect()
        for fault in faults:
            reply = await client.ask(request(f"GET /{fault.__name__}"))
            assert reply.status == 500, fault
            assert reply.json() == {"error": "internal_failure", "message": "internal error"}
            assert "set-cookie" not in reply.headers
            assert f"{fault.__name__} failed" in caplog.text


async def test_startup_names_every_mistake_at_once():
    async def raw_with_dto(http: zl.HttpRequest) -> Answer: ...
    async def two_messages(ask: Ask, answer: Answer) -> None: ...
    async def takes_socket(sock: socket.socket) -> None: ...
    async def returns_socket() -> socket.socket: ...

    class NoHandle: ...

    def routes(http):
        http.map_post("/raw", raw_with_dto).map_post("/two", two_messages)
        http.map_post("/in", takes_socket).map_post("/out", returns_socket)
        http.map_post("/class", NoHandle).map_post("/needs", Greet)
        http.map_get("/same/{name}", dto).map_get("/same/{other}", raw)
        http.map_get("/ready", no_input).map_readiness("/ready")
        http.map_get("/typo/{nmae}", dto).map_get("relative", dto).map_get("/half/{name}.txt", dto)
        http.map_stream("/ws", "absent").use(NoHandle).parser("fast")
        http.limits(max_body_bytes=0, patience=3).trust_proxies("the-balancer")
        http.listen("ftp://127.0.0.1:1").listen("http://127.0.0.1:0/api")

    problems = await startup_problems(routes)
    for expected in [
        "POST /raw: raw_with_dto takes only the raw request but returns Answer",
        "POST /two: two_messages: parameters 'ask' (Ask) and 'answer' (Answer)",
        "POST /in: ",
        "POST /out: ",
        "NoHandle needs a method handle",
        "Greet: parameter 'greeter' needs Greeter",
        "GET /same/{other}: raw and dto (/same/{name}) both take this route",
        "GET /ready: health and no_input",
        "{nmae} names no field of the message and no parameter that dto takes (it has name)",
        "GET relative: a path starts with '/'",
        "'{name}.txt' is no placeholder",
        "'absent'",
        "NoHandle needs a method before",
        "parser 'fast' is unknown",
        "max_body_bytes must be a whole number above 0",
        "limit 'patience' is unknown",
        "'the-balancer' is no IP address",
        "has the wrong scheme",
        "cannot have a path",
    ]:
        assert expected in problems


async def test_routes_need_a_listener():
    app = zl.App()
    app.add_zlink_framework(lambda options: options.http().map_get("/", no_input))
    with pytest.raises(zl.ConfigurationError, match="routes but no listener"):
        await app.run()


async def test_routes_are_described(web_server):
    async with web_server(lambda http: http.map_put("/{name}", dto).map_health("/health")) as web:
        own, health = web.app.get(zl.HttpRuntime).routes
    assert (own.method, own.path, own.placeholders) == ("PUT", "/{name}", ("name",))
    assert (own.handler, own.message_type, own.reply_type) == (dto, Ask, Answer)
    assert (own.builtin, health.builtin) == (False, True)
