"""HTTP/1.1 on the wire: framing, persistence, and input that is refused."""

import contextvars
import re

import pytest
import trio

import zlink_trio as zl
from tests.support.web import request

CHUNKED = "Transfer-Encoding: chunked"


async def echo(http: zl.HttpRequest) -> zl.HttpResponse:
    return zl.HttpResponse(body=http.body, content_type="application/octet-stream")


def routes(http):
    http.map_post("/", echo).map_get("/", echo)


async def test_pipelined_requests_are_answered_in_order(web_server):
    async def slow() -> str:
        await trio.sleep(0.02)
        return "slow"

    sent = [
        request("GET /slow"),
        request("POST /", body=request("GET /hidden")) + b"\r\n",
        request("POST /", CHUNKED) + b"2;note=x\r\nab\r\n1\r\nc\r\n0\r\nTrailer: t\r\n\r\n",
        request("GET /", body=b"last"),
    ]
    async with web_server(lambda http: routes(http.map_get("/slow", slow))) as web:
        client = await web.connect()
        await client.send(b"".join(sent))
        await client.stream.send_eof()
        bodies = [(await client.reply()).body for _ in sent]
        assert await client.closed()
    assert bodies == [b'"slow"', request("GET /hidden"), b"abc", b"last"]


async def test_requests_may_arrive_a_byte_at_a_time(web_server):
    sent = b"\r\n" + request("POST /", body=b"abc") + b"\r\n"
    sent += request("POST /", CHUNKED) + b"1\r\nd\r\n0\r\n\r\n"
    async with web_server(routes) as web:
        client = await web.connect()
        for byte in sent:
            await client.send(bytes([byte]))
            await trio.testing.wait_all_tasks_blocked()
        assert [(await client.reply()).body for _ in range(2)] == [b"abc", b"d"]


async def test_the_largest_body_passes_both_ways(web_server):
    body = bytes(range(256)) * 4096

    async def pieces():
        for start in range(0, len(body), 100_000):
            yield body[start : start + 100_000]

    async with web_server(routes) as web:
        assert (await web.client.post("/", content=body)).content == body
        assert (await web.client.post("/", content=pieces())).content == body


@pytest.mark.parametrize(
    ("sent", "answer", "stays"),
    [
        (request("GET /", "Connection: Keep-Alive"), None, True),
        (request("GET /", "Connection: TE, Close"), "close", False),
        (b"GET / HTTP/1.0\r\n\r\n", "close", False),
        (b"GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n", "keep-alive", True),
        (request("GET /bye"), "close", False),
    ],
)
async def test_persistence(web_server, sent, answer, stays):
    async def bye() -> zl.HttpResponse:
        return zl.HttpResponse().header("Connection", "close")

    async with web_server(lambda http: routes(http.map_get("/bye", bye))) as web:
        client = await web.connect()
        reply = await client.ask(sent)
        assert (reply.status, reply.headers.get("connection")) == (200, answer)
        assert (await client.ask(sent)).status == 200 if stays else await client.closed()


async def test_a_client_that_expects_100_is_told_to_go_on_or_refused(web_server):
    expect = "Expect: 100-Continue"
    async with web_server(routes) as web:
        client = await web.connect()
        assert (await client.ask(request("POST /", expect, "Content-Length: 2"))).status == 100
        assert (await client.ask(b"ab")).body == b"ab"
        assert (await client.ask(request("POST /", expect, CHUNKED))).status == 100
        assert (await client.ask(b"1\r\nc\r\n0\r\n\r\n")).body == b"c"
        assert (await client.ask(request("POST /", expect, body=b"eager"))).body == b"eager"
        assert (
            await client.ask(request("POST /", expect, "Content-Length: 9999999"))
        ).status == 413
        assert await client.closed()


async def test_an_offer_of_h2c_is_ignored_and_the_body_arrives(web_server):
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"]
    async with web_server(routes) as web:
        client = await web.connect()
        chunked = request("POST /", CHUNKED, *offer) + b"2\r\nab\r\n0\r\n\r\n"
        assert (await client.ask(chunked)).body == b"ab"
        assert (await client.ask(request("POST /", *offer, body=b"cd"))).body == b"cd"


MALFORMED = [
    (
        request("POST /", CHUNKED, body=b"0\r\n\r\n"),
        400,
        "both Content-Length and Transfer-Encoding",
    ),
    (request("POST /", "Content-Length: 1", body=b"ab"), 400, "conflicting Content-Length"),
    (request("POST /", "Content-Length: -1"), 400, "bad Content-Length"),
    (request("POST /", "Content-Length: +1"), 400, "bad Content-Length"),
    (request("POST /", "Content-Length: 1_0"), 400, "bad Content-Length"),
    (request("POST /", "Content-Length:"), 400, "bad Content-Length"),
    (request("POST /", "Content-Length: " + "0" * 5000), 400, "bad Content-Length"),
    (request("POST /", "Content-Length: " + "9" * 20), 413, "larger than 1048576 bytes"),
    (request("POST /", "Content-Length : 1"), 400, "illegal header line"),
    (request("POST /", "Transfer-Encoding: gzip, chunked"), 501, "chunked"),
    (request("POST /", CHUNKED, CHUNKED), 501, "multiple Transfer-Encoding"),
    (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400, "HTTP/1.0 has no"),
    (request("POST /", CHUNKED) + b"zz\r\n", 400, "must begin with its size"),
    (request("POST /", CHUNKED) + b"1\r\naXX0\r\n\r\n", 400, "must end with CRLF"),
    (request("POST /", CHUNKED) + b"1;a\nb\r\nc\r\n0\r\n\r\n", 400, "must begin with its size"),
    (request("POST /", CHUNKED) + b"1;a\rb\r\nc\r\n0\r\n\r\n", 400, "must begin with its size"),
    (request("POST /", CHUNKED) + b"1;" + b" " * 65_000 + b"\n", 400, "must begin with its size"),
    (request("POST /", CHUNKED) + b"0\r\nX: y\n\n" + request("GET /"), 400, "its trailers"),
    (request("POST /", CHUNKED) + b"0\r\nX:" + b" " * 65_000 + b"\0\r\n", 400, "its trailers"),
    (request("POST /", CHUNKED) + b"0\r\nContent-Length: 1\r\n\r\n", 400, "its trailers"),
    (request("POST /", "Expect: a-miracle"), 417, "100-continue"),
    (request("GET /", "X: a\r\n b"), 400, "folded line"),
    (request("GET /", "X: a\x00b"), 400, "control character"),
    (request("GET /", "X: a\nY: b"), 400, "CRLF"),
    (request("GET /", "Host: second"), 400, "multiple Host"),
    (b"GET / HTTP/1.1\r\n\r\n", 400, "Host"),
    (b"GET / HTTP/1.1\nHost: test\n\n", 400, "CRLF"),
    (b"GET  / HTTP/1.1\r\nHost: test\r\n\r\n", 400, "illegal request line"),
    (b"GET /\r\n\r\n", 400, "illegal request line"),
    (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/1.1"),
    (b"\x16\x03\x01\x02\x00\x01", 400, "plain HTTP, not TLS"),
]


async def test_a_malformed_request_is_refused_and_nothing_behind_it_runs(web_server):
    async with web_server(routes) as web:
        for sent, status, cause in MALFORMED:
            client = await web.connect()
            reply = await client.ask(sent + request("GET /") * sent.endswith(b"\r\n"))
            assert (reply.status, reply.headers["connection"]) == (status, "close"), sent
            assert cause in reply.json()["message"]
            assert await client.closed()
        assert web.metric("requests", status="200") == 0
        assert (await web.client.get("/")).status_code == 200


@pytest.mark.parametrize("sent", [b"POST / HT", request("POST /", "Content-Length: 5") + b"ab"])
async def test_a_request_cut_short_never_reaches_its_handler(web_server, sent):
    async with web_server(routes) as web:
        client = await web.connect()
        await client.send(sent)
        await client.stream.send_eof()
        assert "ended before" in (await client.reply()).json()["message"]


async def test_correlation_ids_are_echoed_only_if_short_and_printable(web_server):
    async with web_server(routes) as web:
        client = await web.connect()

        async def id_for(*headers):
            return (await client.ask(request("GET /x", *headers))).headers["x-correlation-id"]

        assert await id_for("X-Correlation-Id: a-1", "X-Request-Id: b") == "a-1"
        assert await id_for("x-request-id: " + "b" * 128) == "b" * 128
        made = [await id_for(), await id_for()]
        made += [await id_for(f"X-Correlation-Id: {bad}") for bad in ("x" * 129, "é", "a\tb", "")]
    assert len(set(made)) == len(made)
    assert all(re.fullmatch("[0-9a-f]{32}", text) for text in made)


async def test_context_variables_do_not_reach_the_next_request(web_server):
    user = contextvars.ContextVar("user", default="nobody")

    async def who() -> str:
        before = user.get()
        user.set("ann")
        return before

    async with web_server(lambda http: http.map_get("/", who)) as web:
        client, other = await web.connect(), await web.connect()
        await client.send(request("GET /") * 2)
        await other.send(request("GET /"))
        replies = [await client.reply(), await client.reply(), await other.reply()]
        replies.append(await client.ask(request("GET /")))
    assert [reply.json() for reply in replies] == ["nobody"] * 4


async def test_a_pipelining_flood_does_not_starve_a_quiet_connection(web_server):
    order = []

    async def note(http: zl.HttpRequest) -> None:
        order.append(http.path)

    async with web_server(lambda http: http.map_get("/{who}", note)) as web:
        flood, quiet = await web.connect(), await web.connect()
        await quiet.ask(request("GET /warm-up"))
        await flood.send(request("GET /flood") * 500)
        await quiet.ask(request("GET /quiet"))
        for _ in range(500):
            await flood.reply()
    assert order.index("/quiet") < 50
