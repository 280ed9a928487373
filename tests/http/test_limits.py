"""Sizes, timeouts and the cap on connections."""

import pytest
import trio

import zlink_trio as zl
from tests.support.hosts import until
from tests.support.web import request


async def size(http: zl.HttpRequest) -> zl.HttpResponse:
    return zl.HttpResponse(body=str(len(http.body)))


async def forever() -> None:
    await trio.sleep_forever()


def limited(**limits):
    return lambda http: http.limits(**limits).map_post("/", size).map_get("/forever", forever)


async def test_the_head_limit_is_exact_however_the_head_arrives(web_server):
    def of_size(count):
        return request("POST /", "X: " + "x" * (count - len(request("POST /", "X: "))))

    async with web_server(limited()) as web:
        assert (await web.ask(of_size(65536))).status == 200
        for sent in (of_size(65537), b"GET /" + b"x" * 200_000, b"\r\n" * 40_000):
            reply = await web.ask(sent)
            assert (reply.status, reply.json()["error"]) == (431, "request_header_fields_too_large")
    async with web_server(limited(max_header_bytes=100)) as web:
        assert (await web.ask(of_size(100) + of_size(100))).status == 200
        assert (await web.ask(of_size(101))).status == 431


async def test_a_large_body_is_refused_before_it_is_read(web_server):
    chunked = request("POST /", "Transfer-Encoding: chunked")
    async with web_server(limited(max_body_bytes=10)) as web:
        assert (await web.ask(request("POST /", body=b"x" * 10))).body == b"10"
        assert (await web.ask(chunked + b"5\r\nxxxxx\r\n" * 2 + b"0\r\n\r\n")).body == b"10"
        for sent in (
            request("POST /", body=b"x" * 11),
            request("POST /", "Content-Length: 11"),
            chunked + b"1\r\nx\r\n" * 11,
        ):
            reply = await web.ask(sent)
            assert (reply.status, reply.json()["error"]) == (413, "payload_too_large")


async def test_the_head_limit_also_holds_for_a_chunks_line_and_for_all_trailers(web_server):
    chunked = request("POST /", "Transfer-Encoding: chunked")
    async with web_server(limited(max_header_bytes=100)) as web:
        for excess, status in ((b"", 200), (b"x", 431)):
            line = b"1;" + b"x" * 96 + excess + b"\r\n"
            assert (await web.ask(chunked + line + b"a\r\n0\r\n\r\n")).status == status
            trailers = b"A:bcd\r\n" * 13 + b"A:bcd" + excess + b"\r\n\r\n"
            assert (await web.ask(chunked + b"0\r\n" + trailers)).status == status


async def test_a_refusal_reaches_a_client_that_is_still_sending(web_server):
    async with web_server(limited()) as web:
        assert (await web.ask(request("POST /", body=bytes(12_000_000)))).status == 413


@pytest.mark.parametrize(
    ("limit", "start"),
    [("head", b"POST / HTTP/1.1\r\nX: "), ("body", request("POST /", "Content-Length: 99999"))],
)
async def test_a_trickle_does_not_extend_the_time_for_a_request(web_server, limit, start):
    async def trickle():
        while True:
            await trio.sleep(0.01)
            await client.send(b"x")

    async with web_server(limited(**{f"{limit}_timeout": 0.2})) as web:
        client = await web.connect()
        await client.send(start)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trickle)
            reply = await client.reply()
            nursery.cancel_scope.cancel()
    assert reply.status == 408
    assert reply.json() == {"error": "request_timeout", "message": f"the {limit} took over 0.2 s"}


async def test_an_empty_line_after_a_body_does_not_keep_a_connection_from_idling(web_server):
    async with web_server(limited(idle_timeout=0.05)) as web:
        client = await web.connect()
        await client.ask(request("POST /", body=b"x") + b"\r\n")
        assert await client.closed()


class Watch:
    async def after(self, context: zl.HttpContext) -> None:
        await trio.lowlevel.checkpoint()
        context.response_header("X-Error", type(context.error).__name__)


@pytest.mark.parametrize("middleware", [False, True])
async def test_a_slow_handler_is_cancelled_and_the_connection_lives(web_server, middleware):
    def routes(http):
        limited(handler_timeout=0.25)(http.use(Watch) if middleware else http)

    async with web_server(routes) as web:
        client = await web.connect()
        await client.send(request("GET /forever") * 2 + request("GET /absent"))
        for _ in range(2):
            reply = await client.reply()
            assert (reply.status, reply.json()["error"]) == (504, "deadline_exceeded")
            assert reply.headers.get("x-error") == ("DeadlineExceeded" if middleware else None)
        assert (await client.reply()).status == 404
        assert web.metric("requests.active") == 0


async def test_a_client_that_does_not_read_gets_no_more_work_done_and_is_cut_off(web_server):
    calls = []

    async def large() -> bytes:
        calls.append(1)
        return bytes(16_000_000)

    async with web_server(lambda http: http.limits(write_timeout=0.05).map_get("/", large)) as web:
        client = await web.connect()
        await client.send(request("GET /") * 20)
        await until(lambda: calls and not web.metric("connections.active"))
    assert len(calls) == 1


async def test_unread_replies_hold_a_bounded_amount_in_all(web_server):
    body = bytes(16_000_000)

    async def large() -> bytes:
        return body

    def routes(http):
        limited(max_unsent_bytes=2 * len(body) + 1000)(http.map_get("/", large))

    async with web_server(routes) as web:
        clients = []
        for _ in range(4):
            clients.append(await web.connect())
            await clients[-1].send(request("GET /"))
            await until(lambda: web.metric("response.body") == len(clients) * len(body))
        await until(lambda: web.metric("connections.active") == 2)
        assert (await web.client.post("/")).status_code == 200
        assert (await web.client.get("/")).content == body


async def test_at_the_cap_the_longest_idle_connection_makes_room(web_server):
    async with web_server(limited(max_connections=2)) as web:
        first, second = await web.connect(), await web.connect()
        for client in (first, second, first):
            await client.ask(request("POST /"))
        assert (await web.ask(request("POST /"))).status == 200
        assert await second.closed()
        assert (await first.ask(request("POST /"))).status == 200


async def test_with_none_idle_a_new_client_gets_503(web_server):
    release = trio.Event()

    async def hold() -> None:
        await release.wait()

    async with web_server(lambda http: http.limits(max_connections=1).map_get("/", hold)) as web:
        busy = await web.connect()
        await busy.send(request("GET /"))
        await until(lambda: web.metric("requests.active"))
        reply = await web.ask(request("GET /"))
        assert (reply.status, reply.json()["error"]) == (503, "capacity_exceeded")
        assert web.metric("connections.refused") == 1
        release.set()
        assert (await busy.reply()).status == 204


async def test_waiting_handlers_run_side_by_side_and_outlive_their_clients(web_server):
    release = trio.Event()
    finished = []

    async def hold() -> None:
        await release.wait()
        finished.append(1)

    async with web_server(lambda http: limited()(http.map_get("/", hold))) as web:
        clients = [await web.connect() for _ in range(50)]
        for client in clients:
            await client.send(request("GET /"))
        await until(lambda: web.metric("requests.active") == 50)
        assert (await web.client.post("/")).status_code == 200
        for client in clients[1:]:
            await client.stream.aclose()
        release.set()
        assert (await clients[0].reply()).status == 204
        await until(lambda: len(finished) == 50 and web.metric("connections.active") == 2)
