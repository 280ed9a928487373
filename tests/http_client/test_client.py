import contextlib
import datetime as dt
import gc
import gzip
import ssl
import tracemalloc
import zlib

import attrs
import h11
import pytest
import trio
import trustme
from opentelemetry.sdk.trace import TracerProvider

import zlink_trio as zl
from tests.support.hosts import free_port, make_app, until
from zlink_trio.contracts.origin import Origin, current_origin
from zlink_trio.http_client import HttpClient, HttpStatusError

DROP, STALL, TUNNEL = object(), object(), object()


@attrs.frozen
class Room:
    name: str


@attrs.frozen
class Open(zl.Request[Room]):
    name: str


@attrs.frozen
class Seen:
    method: str
    target: str
    headers: dict
    body: bytes


def answer(body=b'{"name":"a"}', status=200, **headers):
    headers = {"content_length": len(body), **headers}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body


class Scripted:
    """Gives its answers in order, repeats the last, and remembers what it was asked."""

    def __init__(self, answers):
        self.answers = list(answers) or [answer()]
        self.seen = []
        self.connections = self.ended = 0

    async def talk(self, stream):
        self.connections += 1
        with contextlib.suppress(trio.BrokenResourceError):
            while await self._receive(stream):
                if isinstance(stream, trio.SSLStream):
                    self.peer = stream.getpeercert()
                reply = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
                if reply is DROP:
                    return
                if reply is STALL:
                    await trio.sleep_forever()
                if reply is TUNNEL:
                    return await self._tunnel(stream)
                await stream.send_all(reply)
        self.ended += 1

    async def _tunnel(self, near):
        async def carry(source, sink):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    await sink.send_all(data)
            both.cancel_scope.cancel()

        port = int(self.seen[-1].target.removeprefix("127.0.0.1:"))
        async with await trio.open_tcp_stream("127.0.0.1", port) as far:
            await near.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            async with trio.open_nursery() as both:
                both.start_soon(carry, near, far)
                both.start_soon(carry, far, near)

    async def _receive(self, stream):
        parser, body = h11.Connection(h11.SERVER), b""
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                if not (data := await stream.receive_some()):
                    return False
                parser.receive_data(data)
            elif isinstance(event, h11.Request):
                head = event
            else:
                body += event.data
        headers = {name.decode(): value.decode() for name, value in head.headers}
        self.seen.append(Seen(head.method.decode(), head.target.decode(), headers, body))
        return True


@pytest.fixture
def serve(nursery):
    async def start(*answers, tls=None):
        server = Scripted(answers)
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        server.url = f"http{'s' * bool(tls)}://127.0.0.1:{listener.socket.getsockname()[1]}"
        if tls:
            listener = trio.SSLListener(listener, tls, https_compatible=True)
        await nursery.start(trio.serve_listeners, server.talk, [listener])
        return server

    return start


def client_of(server, **options):
    return HttpClient(server.url, **{"timeout": 30, **options})


async def test_typed_calls_share_a_connection(serve):
    server = await serve()
    async with HttpClient(server.url + "/v1/", bearer="t", timeout=30) as client:
        assert await client.post("/rooms", Open("é")) == Room("a")
        query = {"tag": ["a&b", "c d"], "on": True, "no": None, "day": dt.date(2030, 1, 2)}
        await client.get("/units/{unit}", params={"unit": "kg/s?"}, query=query, reply=Room)
        await client.put("/rooms", [Room("b")], headers={"AUTHORIZATION": "other"})
    post, get, put = server.seen
    assert (post.target, post.body.decode()) == ("/v1/rooms", '{"name":"é"}')
    assert post.headers["content-type"] == "application/json"
    assert post.headers["authorization"] == "Bearer t"
    assert get.target == "/v1/units/kg%2Fs%3F?tag=a%26b&tag=c+d&on=true&day=2030-01-02"
    assert (put.body, put.headers["authorization"]) == (b'[{"name":"b"}]', "other")
    assert server.connections == 1


async def test_any_placeholder_of_the_server_takes_any_integer(serve):
    server = await serve()
    async with client_of(server) as client:
        await client.get("/{game-id}", params={"game-id": 7})
        await client.get("/{id}", params={"id": 2**64}, query={"after": 2**64 + 1})
    assert [seen.target for seen in server.seen] == ["/7", f"/{2**64}?after={2**64 + 1}"]


async def test_content_that_cannot_be_sent_is_named(serve):
    async with client_of(await serve()) as client:
        with pytest.raises(TypeError, match="not list"):
            await client.post("/", content=[b"a"])


async def test_other_bodies(serve):
    async def chunks():
        yield b"a"
        yield b"b"

    server = await serve()
    async with client_of(server) as client:
        await client.post("/", form={"a": "b c", "n": 1})
        await client.post("/", content=chunks())
        await client.post("/", files={"f": ("f.txt", b"text")})
    assert [seen.body for seen in server.seen[:2]] == [b"a=b+c&n=1", b"ab"]
    assert b'filename="f.txt"' in server.seen[2].body


async def test_an_error_reply_keeps_its_body_out_of_the_message(serve):
    server = await serve(answer(b"secret \xe9", 409, content_type="text/plain; charset=latin-1"))
    async with client_of(server, retries=3) as client:
        with pytest.raises(HttpStatusError) as caught:
            await client.get("/", reply=Room, query={"token": "secret"})
        assert (await client.send("GET", "/")).status == 409
    assert (caught.value.status, caught.value.reply.text) == (409, "secret é")
    assert "secret" not in str(caught.value)
    assert "127.0.0.1" not in caught.value.message
    assert len(server.seen) == 2


async def test_a_reply_must_fit_its_type(serve):
    server = await serve(answer(b'{"name":1}'), answer(b""))
    async with client_of(server) as client:
        with pytest.raises(zl.ProtocolError, match="name: expected str"):
            await client.get("/", reply=Room)
        assert await client.get("/", reply=Room | None) is None
        with pytest.raises(zl.ProtocolError, match="no body"):
            await client.get("/", reply=Room)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("rooms", {}),
        ("/a\nb", {}),
        ("/a#b", {"query": {"c": 1}}),
        ("/{id}", {}),
        ("/{id}", {"params": {"id": ".."}}),
        ("/", {"headers": {"a": "b\r\nc: d"}}),
        ("/", {"query": {"a": {"b": 1}}}),
        ("/", {"content": b"", "form": {}}),
    ],
)
async def test_misuse_is_refused_before_sending(serve, path, options):
    server = await serve()
    async with client_of(server) as client:
        with pytest.raises(zl.ProtocolError):
            await client.post(path, **options)
    assert server.connections == 0


async def test_a_body_must_have_the_length_that_its_header_states(serve):
    async with client_of(await serve()) as client:
        with pytest.raises(zl.ProtocolError, match="malformed"):
            await client.post("/", content=b"", headers={"Content-Length": "1"})


async def test_only_idempotent_methods_are_retried(serve):
    server = await serve(DROP, DROP, answer(), DROP)
    async with client_of(server, retries=2) as client:
        assert await client.put("/", Room("b"), reply=Room) == Room("a")
        with pytest.raises(zl.Unavailable) as caught:
            await client.post("/", Room("c"))
    assert caught.value.may_have_run
    assert [seen.method for seen in server.seen] == ["PUT", "PUT", "PUT", "POST"]
    assert server.seen[2].body == b'{"name":"b"}'


async def test_a_refused_connection_surely_did_not_run():
    async with HttpClient(f"http://127.0.0.1:{free_port()}", timeout=30) as client:
        with pytest.raises(zl.Unavailable) as caught:
            await client.post("/")
    assert caught.value.is_retriable


@pytest.mark.parametrize("reply", [STALL, DROP, answer(b"a", content_length=2)], ids=range(3))
async def test_one_deadline_covers_all_attempts_and_the_body(serve, reply):
    async with client_of(await serve(reply), retries=1000) as client:
        with trio.fail_after(20), pytest.raises((zl.DeadlineExceeded, zl.Unavailable)):
            await client.get("/", timeout=0.15)


async def test_waiting_calls_are_bounded(serve):
    server = await serve(STALL, answer())
    async with client_of(server, max_connections=1, max_waiting=2) as client:
        async with trio.open_nursery() as calls:
            for _ in range(3):
                calls.start_soon(client.get, "/")
            await until(lambda: server.seen)
            with pytest.raises(zl.CapacityExceeded):
                await client.get("/")
            calls.cancel_scope.cancel()
        assert (await client.get("/")).status == 200


TEXT = bytes(range(256)) * 4096


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("GZIP", gzip.compress(TEXT[:9]) + gzip.compress(TEXT[9:])),
        ("deflate", zlib.compress(TEXT)),
        ("deflate", zlib.compress(TEXT, wbits=-15)),
    ],
    ids=range(3),
)
async def test_compressed_replies(serve, encoding, body):
    server = await serve(answer(body, content_encoding=encoding))
    async with client_of(server, compression=True, max_response_bytes=len(TEXT)) as client:
        reply = await client.get("/")
    assert reply.body == TEXT
    assert not {"content-encoding", "content-length"} & set(reply.headers)


@pytest.mark.parametrize(
    ("encoding", "body"), [("gzip", gzip.compress(TEXT)[:-9]), ("br", b"abc")], ids=range(2)
)
async def test_a_reply_that_does_not_inflate(serve, encoding, body):
    async with client_of(await serve(answer(body, content_encoding=encoding))) as client:
        with pytest.raises(zl.ProtocolError, match="cannot be decoded"):
            await client.get("/")


async def test_the_size_limit_counts_inflated_bytes_and_bounds_memory(serve):
    bomb = answer(gzip.compress(bytes(30_000_000)), content_encoding="gzip")
    server = await serve(answer(TEXT[:1000]), answer(TEXT[:1001]), bomb)
    async with client_of(server, max_response_bytes=1000) as client:
        assert (await client.get("/")).body == TEXT[:1000]
        with pytest.raises(zl.CapacityExceeded):
            await client.get("/")
        tracemalloc.start()
        try:
            with pytest.raises(zl.CapacityExceeded):
                await client.get("/")
            assert tracemalloc.get_traced_memory()[1] < 5_000_000
        finally:
            tracemalloc.stop()


async def test_a_download_may_be_left_early(serve):
    async with client_of(await serve(answer(TEXT)), max_connections=1) as client:
        async with client.stream("GET", "/") as download:
            assert TEXT.startswith(await anext(download))
        async with client.stream("GET", "/") as download:
            assert b"".join([chunk async for chunk in download]) == TEXT


async def test_no_credential_crosses_to_another_origin(serve):
    other = await serve(answer(set_cookie="theirs=1"))
    home = await serve(
        answer(b"", 307, location="/next", set_cookie="id=1"),
        answer(b"", 303, location=other.url),
        answer(),
    )
    secrets = {"basic": ("u", "p"), "headers": {"X-Api-Key": "k"}, "cookies": True}
    async with client_of(home, redirects=2, **secrets) as client:
        assert await client.post("/", Open("x")) == Room("a")
        await client.get("/")
    _, second, later = home.seen
    assert (second.method, second.body, second.target) == ("POST", b'{"name":"x"}', "/next")
    assert (second.headers["authorization"], second.headers["x-api-key"]) == ("Basic dTpw", "k")
    assert second.headers["cookie"] == later.headers["cookie"] == "id=1"
    (crossed,) = other.seen
    assert (crossed.method, crossed.body) == ("GET", b"")
    assert set(crossed.headers) == {"host", "accept", "accept-encoding", "user-agent"}


async def test_the_oldest_cookie_goes_when_there_are_too_many(serve):
    server = await serve(*(answer(set_cookie=f"c{n}=1; Path=/") for n in range(129)))
    async with client_of(server, cookies=True) as client:
        for _ in range(130):
            await client.get("/")
    for seen, first in zip(server.seen[-2:], (0, 1), strict=True):
        assert set(seen.headers["cookie"].split("; ")) == {f"c{first + n}=1" for n in range(128)}


async def test_redirects_and_cookies_are_off_by_default_and_bounded(serve):
    server = await serve(answer(b"", 302, location="/", set_cookie="a=1"))
    async with client_of(server) as client:
        for _ in range(2):
            with pytest.raises(HttpStatusError, match="302"):
                await client.get("/")
    assert "cookie" not in server.seen[1].headers
    async with client_of(server, redirects=2) as client:
        with pytest.raises(zl.ProtocolError, match="redirected over 2 times"):
            await client.get("/")
    assert len(server.seen) == 5


AUTHORITY = trustme.CA()


@pytest.fixture
def ca_file():
    with AUTHORITY.cert_pem.tempfile() as path:
        yield path


def certified(name="127.0.0.1"):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert(name).configure_cert(context)
    return context


async def test_tls_is_verified_and_never_left(serve, ca_file):
    plain = await serve()
    server = await serve(answer(), answer(b"", 302, location=plain.url), tls=certified())
    async with client_of(server) as client:
        with pytest.raises(zl.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            await client.get("/")
    async with client_of(server, ca_file=ca_file, redirects=1) as client:
        assert await client.get("/", reply=Room) == Room("a")
        with pytest.raises(zl.ProtocolError, match="leaves HTTPS"):
            await client.get("/")
    assert plain.connections == 0


async def test_a_client_certificate_is_shown_only_to_its_own_origin(serve, ca_file, tmp_path):
    def files(authority):
        issued, pair = authority.issue_cert("shop.test"), (tmp_path / "cert", tmp_path / "key")
        issued.cert_chain_pems[0].write_to_path(pair[0])
        issued.private_key_pem.write_to_path(pair[1])
        return pair

    demanding = certified()
    demanding.verify_mode = ssl.CERT_REQUIRED
    AUTHORITY.configure_trust(demanding)
    other = await serve(tls=demanding)
    server = await serve(answer(), answer(b"", 307, location=other.url), tls=demanding)
    for certificate in (None, files(trustme.CA())):
        async with client_of(server, ca_file=ca_file, certificate=certificate) as client:
            with pytest.raises(zl.Unavailable):
                await client.get("/")
    assert not server.seen
    own = files(AUTHORITY)
    async with client_of(server, ca_file=ca_file, certificate=own, redirects=1) as client:
        assert await client.get("/", reply=Room) == Room("a")
        with pytest.raises(zl.ProtocolError, match="shown the client certificate"):
            await client.get("/")
    assert (server.peer["subjectAltName"], other.connections) == ((("DNS", "shop.test"),), 0)
    with pytest.raises(zl.ConfigurationError, match="the key belongs to another certificate"):
        client_of(server, certificate=(ca_file, own[1]))


async def test_https_passes_a_proxy_unread_and_neither_sees_the_others_secret(serve, ca_file):
    server, proxy = await serve(tls=certified()), await serve(answer(b"", 407), TUNNEL)
    url = proxy.url.replace("//", "//u:p@")
    async with client_of(server, ca_file=ca_file, proxy=url, bearer="t") as client:
        with pytest.raises(zl.Unavailable, match="407") as caught:
            await client.post("/")
        assert caught.value.is_retriable
        for _ in range(2):
            assert await client.post("/", Open("x")) == Room("a")
    _, connect = proxy.seen
    assert (connect.method, f"https://{connect.target}") == ("CONNECT", server.url)
    assert connect.headers["proxy-authorization"] == "Basic dTpw"
    assert "authorization" not in connect.headers
    assert server.seen[0].headers["authorization"] == "Bearer t"
    assert "proxy-authorization" not in server.seen[0].headers


async def test_a_failed_handshake_behind_a_proxy_costs_no_place_in_the_pool(serve, ca_file):
    server, proxy = await serve(tls=certified("other.test")), await serve(TUNNEL)
    options = {"ca_file": ca_file, "proxy": proxy.url, "max_connections": 1, "timeout": 10}
    async with client_of(server, **options) as client:
        for _ in range(2):
            with pytest.raises(zl.Unavailable, match="mismatch"):
                await client.get("/")


async def test_connections_that_a_burst_left_behind_are_closed(serve, monkeypatch):
    server = await serve()
    async with client_of(server) as client:
        async with client.stream("GET", "/") as first:
            await client.get("/")
            await first.read()
        assert (server.connections, server.ended) == (2, 0)
        monkeypatch.setattr("zlink_trio.http_client.pool._IDLE_SECONDS", 0)
        await client.get("/")
        await until(lambda: server.ended)


async def test_a_call_that_waits_while_its_client_closes_opens_nothing(serve):
    async def call(error):
        with pytest.raises(error):
            await client.get("/")

    server = await serve(STALL)
    async with trio.open_nursery() as calls, client_of(server, max_connections=1) as client:
        calls.start_soon(call, zl.Unavailable)
        await until(lambda: server.seen)
        calls.start_soon(call, zl.InvalidOperation)
        await trio.testing.wait_all_tasks_blocked()
    assert server.connections == 1


async def test_a_proxy_is_used_only_when_given(serve, monkeypatch):
    server, proxy = await serve(), await serve()
    monkeypatch.setenv("http_proxy", proxy.url)
    for options in ({}, {"proxy": proxy.url}):
        async with client_of(server, **options) as client:
            await client.get("/a")
    assert [seen.target for seen in server.seen + proxy.seen] == ["/a", f"{server.url}/a"]


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:80"},
        {"base_url": "http://127.0.0.1/?a=1"},
        {"timeout": 0},
        {"bearer": "a", "basic": ("a", "b")},
        {"headers": {"a b": "c"}},
        {"ca_file": "missing.pem"},
    ],
)
def test_options_are_checked_when_set(options):
    with pytest.raises(zl.ConfigurationError, match="HttpClient"):
        HttpClient(**{"base_url": "http://127.0.0.1", **options})


async def test_it_is_a_service_that_the_host_opens_and_closes(serve):
    server = await serve()

    class Rooms(HttpClient):
        def __init__(self) -> None:
            super().__init__(server.url, timeout=30)

    class Caller:
        def __init__(self, rooms: Rooms) -> None:
            self.rooms = rooms

        async def run(self, task_status):
            results.append((self.rooms, await self.rooms.post("/", Open("x"))))
            task_status.started()

    results = []
    app = make_app(lambda options: options.services().add_singleton(Rooms))
    app.add_hosted_service(Caller)
    async with app.running():
        ((rooms, room),) = results
    assert room == Room("a")
    with pytest.raises(zl.InvalidOperation, match="not open"):
        await rooms.get("/")


async def test_durable_state_is_committed_before_a_call_leaves(serve):
    class Failing(Origin):
        gated = True

        async def commit(self):
            raise zl.DataLost("not saved")

    server = await serve()
    token = current_origin.set(Failing(""))
    async with client_of(server) as client:
        with pytest.raises(zl.DataLost):
            await client.post("/")
    current_origin.reset(token)
    assert server.connections == 0


@pytest.mark.parametrize("sdk", [True, False])
async def test_a_handlers_call_continues_its_trace(serve, sdk):
    server = await serve()
    trace_id, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"

    async def relay(rooms: HttpClient) -> Room:
        return await rooms.get("/room", reply=Room)

    def configure(options):
        options.services().add_singleton(HttpClient, lambda: HttpClient(server.url, timeout=30))
        options.http().listen(0).map_get("/relay", relay)

    app = make_app(configure)
    if sdk:
        app.monitoring().use_tracer_provider(TracerProvider(shutdown_on_exit=False))
    else:
        app.monitoring().set_flow_level("normal")
    async with app.running(), HttpClient(app.get(zl.HttpRuntime).url, timeout=30) as client:
        headers = {"traceparent": f"00-{trace_id}-{parent}-01", "tracestate": "a=b"}
        await client.get("/relay", headers=headers)
    sent = server.seen[0].headers
    _, trace, span, flags = sent["traceparent"].split("-")
    assert (trace, flags, sent["tracestate"]) == (trace_id, "01", "a=b")
    assert (span != parent) == sdk  # With no span of ours on record, the caller stays the parent.


@pytest.mark.parametrize("way", ["plain", "tls", "tunnel"])
async def test_calls_cancelled_on_any_pass_of_the_loop_leave_the_pool_usable(serve, ca_file, way):
    server = await serve(answer(connection="close"), tls=way != "plain" and certified())
    proxy = (await serve(TUNNEL)).url if way == "tunnel" else None
    options = {"timeout": 10, "max_connections": 1, "ca_file": ca_file, "proxy": proxy}
    async with client_of(server, **options) as client:
        for passes in range(80):
            async with trio.open_nursery() as nursery:
                for _ in range(2):
                    nursery.start_soon(client.get, "/")
                for _ in range(passes):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        assert await client.get("/", reply=Room) == Room("a")
    gc.collect()  # A socket that was left open warns now.
