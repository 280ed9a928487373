"""Listeners, TLS, health routes, the drain and upgrades."""

import errno
import json
import socket
import ssl

import httpx
import pytest
import trio

import zlink_trio as zl
from tests.support.hosts import free_port, make_app, until
from tests.support.web import RawClient, issue_certificates, request, serve_http, startup_problems

WEBSOCKET = ("Connection: Upgrade", "Upgrade: WebSocket")


async def double(numbers: list[int]) -> list[int]:
    return numbers * 2


async def scheme(http: zl.HttpRequest) -> zl.HttpResponse:
    return zl.HttpResponse(body=f"{http.scheme} {http.remote_endpoint}")


def secured(files):
    def routes(http):
        http.configure_tls(
            lambda tls: tls.certificate_file(files.certificate).private_key_file(files.key)
        )
        http.map_post("/", double).map_get("/", scheme)

    return routes


async def test_https_beside_http(web_server, server_certificates):
    numbers = list(range(100_000))
    async with web_server(
        lambda http: secured(server_certificates)(http.listen(0)),
        listen="https://127.0.0.1:0",
        verify=server_certificates.trusting(),
    ) as web:
        assert (await web.client.post("/", json=[1])).json() == [1, 1]
        assert (await web.client.post("/", json=numbers)).json() == numbers * 2
        assert (await web.client.post("/", content=bytes(3_000_000))).status_code == 413
        for url in web.app.get(zl.HttpRuntime).urls:
            assert (await web.client.get(url)).text.split()[0] == url.partition(":")[0]


async def test_a_failed_handshake_ends_only_its_connection(server_certificates, caplog):
    async with serve_http(
        secured(server_certificates),
        listen="https://127.0.0.1:0",
        verify=server_certificates.trusting(),
    ) as web:
        plain = await web.connect()
        await plain.send(request("GET /"))
        assert await plain.closed()
        async with httpx.AsyncClient(
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), trust_env=False
        ) as wary:
            with pytest.raises(httpx.ConnectError):
                await wary.get(web.client.base_url)
        assert (await web.client.get("/")).status_code == 200
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


async def test_a_handshake_has_a_time_limit(server_certificates):
    async with serve_http(
        lambda http: secured(server_certificates)(http.limits(handshake_timeout=0.05)),
        listen="https://127.0.0.1:0",
    ) as web:
        assert await (await web.connect()).closed()


async def test_tls_mistakes_stop_the_start(server_certificates, tmp_path):
    certificate, key = server_certificates.certificate, server_certificates.key
    (tmp_path / "junk").write_text("junk")
    for files, cause in [
        ((None, None), "set certificate_file"),
        ((certificate, None), "set private_key_file"),
        ((tmp_path / "absent.pem", key), "absent.pem': No such file"),
        ((tmp_path / "junk", key), "must be PEM"),
        ((certificate, issue_certificates(tmp_path).key), "belongs to another certificate"),
    ]:
        assert cause in await startup_problems(
            lambda http, files=files: http.listen("https://127.0.0.1:0").configure_tls(
                certificate_file=files[0], private_key_file=files[1]
            )
        )
    assert "no TLS listener" in await startup_problems(secured(server_certificates))


async def test_ipv6(web_server):
    async with web_server(lambda http: http.map_get("/", scheme), listen="http://[::1]:0") as web:
        assert web.app.get(zl.HttpRuntime).url == f"http://[::1]:{web.port}"
        assert (await web.client.get("/")).text.startswith("http [::1]:")


async def test_a_port_in_use_is_one_clear_error_and_leaves_nothing_open():
    free = free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        app = make_app(lambda options: options.http().listen(free).listen(port))
        with pytest.raises(OSError, match=f"cannot listen on http://127.0.0.1:{port}: ") as caught:
            await app.run()
    assert caught.value.errno == errno.EADDRINUSE
    socket.create_server(("127.0.0.1", free)).close()


async def test_health_routes(web_server):
    def routes(http):
        http.map_health("/health").map_readiness("/ready").map_liveness("/live")

    async with web_server(routes) as web:

        async def statuses():
            return [(await web.client.get(p)).status_code for p in ("/health", "/ready", "/live")]

        web.app.health().set("cache", zl.HealthStatus.DEGRADED, "cold")
        assert await statuses() == [200, 200, 200]
        report = (await web.client.get("/health")).json()
        assert [report[key] for key in ("status", "readiness", "liveness")] == ["degraded"] * 3
        assert {"http", "cache"} <= {check["name"] for check in report["checks"]}
        web.app.health().set("cache", zl.HealthStatus.UNHEALTHY, liveness=False)
        assert await statuses() == [503, 503, 200]
        web.app.health().set("cache", zl.HealthStatus.UNHEALTHY, readiness=False)
        assert await statuses() == [503, 200, 503]


async def test_fixed_content_is_revalidated_by_its_tag(web_server):
    async with web_server(lambda http: http.map_content("/", "<p>é", "text/html")) as web:
        reply = await web.client.get("/")
        assert (reply.content, reply.headers["content-type"]) == ("<p>é".encode(), "text/html")
        again = await web.client.get("/", headers={"If-None-Match": reply.headers["etag"]})
        assert (again.status_code, again.content) == (304, b"")


async def test_a_stop_closes_the_intake_and_finishes_accepted_requests(web_server):
    release = trio.Event()

    async def hold() -> str:
        await release.wait()
        return "done"

    async with web_server(lambda http: http.map_get("/", hold).map_post("/", double)) as web:
        idle, busy, uploading = [await web.connect() for _ in range(3)]
        await idle.ask(request("GET /absent"))
        await busy.send(request("GET /"))
        head = ["Content-Type: application/json", "Content-Length: 3", "Expect: 100-continue"]
        await uploading.ask(request("POST /", *head))
        await until(lambda: web.metric("requests.active"))
        web.app.request_stop()
        assert await idle.closed()
        with pytest.raises(OSError, match="failed"):
            await web.connect()
        assert (await uploading.ask(b"[1]")).json() == [1, 1]
        release.set()
        reply = await busy.reply()
        assert (reply.json(), reply.headers["connection"]) == ("done", "close")
        assert await busy.closed()
    assert not (await web.app.stop()).forced


async def test_clients_that_never_finish_do_not_force_the_stop():
    async with serve_http(
        lambda http: http.map_post("/", double),
        lambda options: setattr(options, "shutdown_timeout", 2),
    ) as web:
        silent, in_head, in_body = [await web.connect() for _ in range(3)]
        await in_head.send(b"POST / HT")
        await in_body.ask(request("POST /", "Content-Length: 3", "Expect: 100-continue"))
        assert not (await web.app.stop()).forced
        assert await silent.closed()
        for client in (in_head, in_body):
            assert (await client.reply()).json()["error"] == "shutting_down"


async def test_a_handler_that_outlasts_the_deadline_forces_the_stop():
    async def forever() -> None:
        await trio.sleep_forever()

    async with serve_http(
        lambda http: http.map_get("/", forever),
        lambda options: setattr(options, "shutdown_timeout", 0.1),
    ) as web:
        client = await web.connect()
        await client.send(request("GET /"))
        await until(lambda: web.metric("requests.active"))
        assert (await web.app.stop()).forced
        assert (await client.reply()).json()["error"] == "shutting_down"


async def test_readiness_fails_while_the_drain_delay_still_serves():
    async with serve_http(
        lambda http: http.map_readiness("/ready").map_liveness("/live"),
        lambda options: setattr(options, "drain_delay", 1.0),
    ) as web:
        web.app.request_stop()
        await until(lambda: web.app.health().report().readiness == "unhealthy")
        assert (await web.ask(request("GET /ready"))).status == 503
        assert (await web.ask(request("GET /live"))).status == 200


async def test_an_upgraded_connection_passes_middleware_and_leaves_the_limits(web_server):
    class Token:
        def before(self, http: zl.HttpRequest) -> None:
            http.state["user"] = http.query_values.get("user")
            if not http.state["user"]:
                raise zl.HttpError(401)

    async def take_over(http, connection, leftover):
        if http.state["user"] == "full":
            raise zl.CapacityExceeded("no seats")
        connection.send(b"HTTP/1.1 101 Switching Protocols\r\n\r\n" + leftover)
        while data := await connection.receive():
            connection.send(data)

    def attach(options):
        # In place of a stream node, which would take the route in its own installation.
        options._mapped_streams = set
        options._add_upgrade("echo", take_over)

    async with web_server(
        lambda http: (
            http.use(Token).map_stream("/ws", "echo").limits(max_connections=1, idle_timeout=0.05)
        ),
        attach,
    ) as web:
        upgraded = await web.connect()
        assert (await upgraded.ask(request("GET /ws?user=ann", *WEBSOCKET) + b"!")).status == 101
        for sent, status in [
            (request("GET /ws", *WEBSOCKET), 401),
            (request("GET /ws?user=ann"), 426),
            (request("GET /ws?user=full", *WEBSOCKET), 503),
        ]:
            client = await web.connect()
            assert (await client.ask(sent)).status == status
            assert await client.closed()
        await upgraded.send(b"?")
        assert await upgraded.read(2) == b"!?"
        assert not (await web.app.stop()).forced


async def test_curl(web_server, server_certificates):
    async def curl(*arguments, stdin=b""):
        options = ["-q", "-sS", "--noproxy", "*", "--cacert", server_certificates.ca]
        done = await trio.run_process(
            ["curl", *options, *arguments], stdin=stdin, capture_stdout=True
        )
        return done.stdout

    numbers = [7] * 5000
    post = ["-H", "Content-Type: application/json", "--data-binary", "@-"]
    async with web_server(
        lambda http: secured(server_certificates)(http.listen(0)), listen="https://127.0.0.1:0"
    ) as web:
        for url in web.app.get(zl.HttpRuntime).urls:
            for style in (
                ["-H", "Expect: 100-continue", "-H", "Transfer-Encoding: chunked"],
                ["--http1.0", "--no-alpn"],
                ["--http2"],
            ):
                reply = await curl(*post, *style, url, stdin=json.dumps(numbers).encode())
                assert json.loads(reply) == numbers * 2


async def test_running_out_of_descriptors_is_survived_and_logged_once(processes):
    node = processes.script(
        """
        import os, resource, trio, zlink_trio as zl

        hoard = []

        async def exhaust() -> int:
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
            try:
                while True:
                    hoard.append(os.dup(0))
            except OSError:
                print("exhausted")
            await trio.sleep(0.5)
            while hoard:
                os.close(hoard.pop())
            return 1

        app = zl.App()
        app.add_zlink_framework(lambda o: o.http().listen(0).map_get("/", exhaust))
        raise SystemExit(trio.run(app.run))
        """
    )
    port = int((await node.wait_for_output(r"listening on http://127.0.0.1:(\d+)"))[1])
    async with await trio.open_tcp_stream("127.0.0.1", port) as first:
        await first.send_all(request("GET /"))
        await node.wait_for_output("exhausted")
        async with await trio.open_tcp_stream("127.0.0.1", port) as second:
            assert (await RawClient(second).ask(request("GET /absent"))).status == 404
    assert await node.stop() == 0
    assert node.output.count("cannot accept") <= 1
    assert "Traceback" not in node.output
