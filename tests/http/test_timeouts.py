"""Each default time limit, from just inside and from just outside, on the virtual clock."""

import contextlib

import pytest
import trio

import zlink_trio as zl
from tests.support.web import RawClient, request
from zlink_trio.net.connection import Connection
from zlink_trio.net.pump import Pump
from zlink_trio.testing import cluster

LARGE = 1 << 20


@pytest.fixture(params=[-0.02, 0.02], ids=["inside", "outside"])
def late(request):
    """By how many seconds."""
    return request.param


class Wire:
    """A connection in the form that ``RawClient`` takes."""

    def __init__(self, connection):
        self.connection = connection

    async def send_all(self, data):
        self.connection.send(data)

    async def receive_some(self, size):
        return await self.connection.receive(size)


class Slow:
    async def after(self, context: zl.HttpContext) -> None:
        await trio.sleep(float(context.request.query_values.get("after", 0)))
        context.response_header("X-After", "ran")


async def nap(seconds: float = 0) -> None:
    await trio.sleep(seconds)


async def large() -> bytes:
    return bytes(LARGE)


@contextlib.asynccontextmanager
async def connected(more=lambda http: None, port=80):
    def configure(options):
        more(options.http().listen(80).use(Slow).map_post("/", nap).map_get("/", large))

    async with cluster(configure, nodes=1) as nodes:
        pump = Pump(nodes.nodes[0]._network)
        async with pump.running():
            connection = Connection(pump, *await pump.network.connect("", port))
            yield RawClient(Wire(connection))
            connection.abort()


@pytest.mark.parametrize(("limit", "cut"), [(10, 5), (30, -1)], ids=["head", "body"])
async def test_the_time_for_a_request(autojump_clock, late, limit, cut):
    sent = request("POST /", body=b"ab")
    async with connected() as client:
        await client.send(sent[:cut])
        await trio.sleep(limit + late)
        assert (await client.ask(sent[cut:])).status == (408 if late > 0 else 204)


@pytest.mark.parametrize(("limit", "earlier"), [(10, 0), (75, 1)], ids=["new", "used"])
async def test_the_time_before_a_request(autojump_clock, late, limit, earlier):
    async with connected() as client:
        for _ in range(earlier):
            await client.ask(request("POST /"))
        await trio.sleep(limit + late)
        await client.send(request("POST /"))
        assert await client.closed() == (late > 0)


async def test_the_time_for_a_handler(autojump_clock, late):
    async with connected() as client:
        await client.send(request(f"POST /?seconds={30 + late}"))
        await trio.sleep(29)
        assert (await client.reply()).status == (504 if late > 0 else 204)


async def test_the_time_for_hooks_after_a_timeout(autojump_clock, late):
    async with connected() as client:
        await client.send(request(f"POST /?seconds=99&after={5 + late}"))
        await trio.sleep(30)
        reply = await client.reply()
        assert (reply.status, "x-after" in reply.headers) == (504, late < 0)


async def test_the_time_for_a_client_to_read_on(autojump_clock, late):
    async with connected() as client:
        await client.send(request("GET /", "Connection: close"))
        await trio.sleep(30 + late)
        taken = 0
        while data := await client.stream.receive_some(LARGE):
            taken += len(data)
        assert (taken < LARGE) == (late > 0)


async def test_the_time_for_a_tls_handshake(autojump_clock, late, server_certificates):
    def secure(http):
        files = server_certificates
        http.listen("https://127.0.0.1:443")
        http.configure_tls(certificate_file=files.certificate, private_key_file=files.key)

    async with connected(secure, 443) as client:
        await trio.sleep(10 + late)
        with pytest.raises(ConnectionError) if late > 0 else contextlib.nullcontext():
            await client.stream.connection.start_tls(server_certificates.trusting(), "127.0.0.1")


async def test_the_time_for_which_input_is_discarded_after_a_refusal(autojump_clock, late):
    async with connected() as client:
        assert (await client.ask(request("POST /", "Content-Length: 9999999"))).status == 413
        await trio.sleep(2 + late)
        for _ in range(2):
            await client.send(b"more")
        assert (client.stream.connection.error is not None) == (late > 0)
