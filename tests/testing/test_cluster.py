"""The test kit with HTTP, channels and sessions."""

import socket
import time

import attrs
import pytest
import trio
import trustme

import zlink_trio as zl
from zlink_trio.connector import CloseReason
from zlink_trio.locations.store import Put
from zlink_trio.testing import cluster


@attrs.frozen
class Greeting:
    text: str
    node: str


@attrs.frozen
class Greet(zl.Request[Greeting]):
    name: str
    seconds: float = 0


class Phrases:
    hello = "hello"


class French(Phrases):
    hello = "salut"


async def greet(request: Greet, phrases: Phrases, mesh: zl.RouteMeshRuntime) -> Greeting:
    await trio.sleep(request.seconds)
    if request.name == "bug":
        raise KeyError("a bug")
    if not request.name:
        raise zl.Rejected("who?")
    return Greeting(f"{phrases.hello} {request.name}", mesh.status("m").node_id)


async def greet_over_http(request: Greet, channels: zl.ChannelClient) -> Greeting:
    return await channels.request("greeter", request)


def block(request: Greet) -> Greeting:
    time.sleep(request.seconds)
    return Greeting("done", "")


async def echo(request: zl.HttpRequest) -> zl.HttpResponse:
    return zl.HttpResponse(body=request.body)


class Door(zl.Session):
    @zl.handler
    async def greet(self, request: Greet, channels: zl.ChannelClient) -> Greeting:
        return await channels.request("greeter", request)


def configure(options, *, serves=True):
    options.add_location_store("redis://127.0.0.1:1")
    options.services().add_singleton(Phrases)
    channel = options.add_route_mesh("m").listen(7300).channel("greeter")
    channel.server().add_handler(greet) if serves else channel.client()
    options.add_stream_node("edge").listen("tcp://127.0.0.1:9000").session(Door)
    http = options.http().listen("http://127.0.0.1:8080").map_stream("/stream", "edge")
    http.map_post("/greet", greet_over_http).map_get("/block", block).map_post("/echo", echo)


def gateway(options):
    configure(options, serves=False)


async def ask(node, name="ada", **options):
    return await node.get(zl.ChannelClient).request("greeter", Greet(name), **options)


async def test_one_configuration_starts_many_nodes_with_no_socket(autojump_clock, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", None)
    async with cluster(configure, nodes=3, overrides={Phrases: French}) as nodes:
        replies = [await nodes.http.post("/greet", Greet("é", seconds=5)) for _ in range(9)]
        greetings = [reply.decode(Greeting) for reply in replies]
        assert {greeting.text for greeting in greetings} == {"salut é"}
        assert len({greeting.node for greeting in greetings}) == 3
        assert trio.current_time() == pytest.approx(45, abs=0.5)
    assert nodes.alive == []


async def test_any_status_and_any_size_comes_back(autojump_clock):
    async with cluster(configure, 1) as nodes:
        refused = await nodes.http.post("/greet", {"name": ""})
        assert (refused.status, refused.json()["message"]) == (403, "who?")
        with pytest.raises(AssertionError, match="403"):
            refused.decode(Greeting)
        assert (await nodes.http.head("/nowhere")).status == 404
        assert (await nodes.http.post("/echo", body=b"x" * 2**20)).body == b"x" * 2**20
        assert (await nodes.http.post("/echo", body=b"x" * 2**22)).status == 413


async def test_the_clock_waits_for_threads(autojump_clock):
    async with cluster(configure) as nodes:
        response = await nodes.http.get("/block", query={"name": "a", "seconds": 0.05})
        await trio.to_thread.run_sync(time.sleep, 0.05)
        assert (response.status, trio.current_time()) == (200, pytest.approx(0, abs=0.1))
        await trio.sleep(100)


async def test_an_unexpected_handler_error_fails_the_test(autojump_clock):
    async def test():
        async with cluster(configure) as nodes:
            await nodes.http.post("/greet", Greet("bug"))
            await trio.sleep_forever()

    with pytest.raises(KeyError, match="a bug") as raised:
        await test()
    assert "greet failed" in raised.value.__notes__[0]


async def test_an_expected_error_must_happen(autojump_clock):
    async with cluster(configure) as nodes:
        with nodes.expect_error(KeyError) as errors:
            assert (await nodes.http.post("/greet", Greet("bug"))).status == 500
        assert len(errors) == 1
        with pytest.raises(AssertionError, match="no handler raised"), nodes.expect_error():
            await ask(nodes)


async def test_the_tests_own_failures_come_out_bare(autojump_clock):
    with pytest.raises(ZeroDivisionError):
        async with cluster(configure):
            raise ZeroDivisionError
    with pytest.raises(zl.ConfigurationError, match="shutdown_timeout"):
        async with cluster(lambda options: setattr(options, "shutdown_timeout", 0)):
            pass


async def test_a_stop_finishes_accepted_work_and_a_crash_does_not(autojump_clock, nursery):
    async def end(how):
        await trio.sleep(1)
        await how()

    async with cluster(configure, 1) as nodes:
        nursery.start_soon(end, nodes.nodes[0].stop)
        assert (await nodes.http.post("/greet", Greet("ada", 3))).status == 200
        nursery.start_soon(end, (await nodes.add_node()).crash)
        with pytest.raises(zl.Unavailable) as raised:
            await nodes.http.post("/greet", Greet("ada", 3))
        assert raised.value.may_have_run
        with pytest.raises(zl.Unavailable, match="no living node"):
            await nodes.http.get("/")


@pytest.mark.parametrize(("silent", "noticed"), [(False, 0), (True, 6)])
async def test_a_crash_says_no_goodbye_and_leaves_its_lease(autojump_clock, silent, noticed):
    async with cluster(gateway, 1) as nodes:
        server = await nodes.add_node(configure)
        await server.crash(silent=silent)
        assert len(await nodes.store.scan("lease/")) == 2
        while nodes.nodes[0].get(zl.RouteMeshRuntime).status("m").channels["greeter"].ready_servers:
            await trio.sleep(0.1)
        assert trio.current_time() == pytest.approx(noticed, abs=1.1)
        await trio.sleep(16)
        assert len(await nodes.store.scan("lease/")) == 1


async def test_links_can_be_slowed_cut_dropped_and_healed(autojump_clock):
    async with cluster(gateway, 1) as nodes:
        (client,), server = nodes.alive, await nodes.add_node(configure)
        nodes.delay(client, server, seconds=0.5)
        began = trio.current_time()
        await ask(client)
        assert trio.current_time() - began == pytest.approx(1, abs=0.05)
        nodes.cut(server, client, one_way=True)
        with pytest.raises(zl.DeadlineExceeded):
            await ask(client, timeout=2)
        await trio.sleep(10)
        with pytest.raises(zl.Unavailable):
            await ask(client)
        nodes.heal()
        await ask(client)
        nodes.drop(server)
        await trio.sleep(0.001)
        assert (await ask(client)).text == "hello ada"


@pytest.mark.parametrize(
    ("when", "at_once", "later"), [("before", 0, 0), ("after", 1, 1), ("late", 0, 1)]
)
async def test_a_commit_can_fail_before_or_after_it_applies(autojump_clock, when, at_once, later):
    async with cluster(configure, 1) as nodes:
        store = nodes.nodes[0].store
        store.fail_commits(when, prefix="test/")
        with pytest.raises(zl.Unavailable) as raised:
            await store.commit({}, [Put("test/a", b"")])
        assert raised.value.may_have_run == (when != "before")
        assert len(await nodes.store.scan("test/")) == at_once
        await trio.sleep(2)
        assert len(await store.scan("test/")) == later
        assert await store.commit({}, [Put("test/a", b"")])


async def test_a_store_outage_is_one_nodes_alone(autojump_clock):
    async with cluster(configure) as nodes:
        nodes.nodes[0].store.cut()
        nodes.nodes[1].store.delay(0.1, 0.1)
        await trio.sleep(20)
        assert len(await nodes.store.scan("lease/")) == 1
        nodes.nodes[0].store.heal()
        await trio.sleep(2)
        assert len(await nodes.store.scan("lease/")) == 2


@pytest.mark.parametrize("path", ["", "/stream?token=1"], ids=["tcp", "websocket"])
async def test_stream_clients_see_a_drain_and_a_crash(autojump_clock, path):
    async with cluster(configure) as nodes:
        first, second = [await node.connect(path=path) for node in nodes.alive]
        assert (await first.request(Greet("ada"))).text == "hello ada"
        await trio.sleep(60)
        await nodes.nodes[0].stop()
        await nodes.nodes[1].crash()
        assert (await first.wait_closed()).reason is CloseReason.ServerDrain
        assert (await second.wait_closed()).reason is CloseReason.TransportError


async def test_a_client_reconnects_through_another_node(autojump_clock):
    async with cluster(configure, 1) as nodes:
        client = await nodes.connect(reconnect=True)
        await nodes.add_node()
        await nodes.nodes[0].crash(silent=True)
        await trio.sleep(10)
        assert (await client.request(Greet("ada"))).text == "hello ada"


async def test_tls_listeners_work_in_memory(autojump_clock, tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("shop.test").private_key_and_cert_chain_pem.write_to_path(pem)

    def secure(options):
        options.add_route_mesh("m").listen().channel("greeter").server().add_handler(greet)
        options.services().add_singleton(Phrases)
        options.add_stream_node("edge").session(Door)
        http = (
            options.http()
            .listen("https://127.0.0.1:443")
            .configure_tls(certificate_file=pem, private_key_file=pem)
        )
        http.map_post("/echo", echo).map_stream("/stream", "edge")

    async with cluster(secure, 1) as nodes:
        assert (await nodes.http.post("/echo", body=b"hi")).text == "hi"
        assert (await (await nodes.connect()).request(Greet("ada"))).text == "hello ada"


def forgetful(options):
    options.add_route_mesh("m").listen()


@pytest.mark.filterwarnings("error")
async def test_nodes_that_would_not_find_each_other_in_production_say_so(autojump_clock):
    async with cluster(forgetful, nodes=1) as nodes:
        await nodes.add_node(lambda options: options.http().listen(0))
        with pytest.warns(UserWarning, match=r"add_location_store\(\) was not called for node-0\."):
            await nodes.add_node(configure)


@pytest.mark.filterwarnings("error")
async def test_a_store_given_to_the_cluster_may_stand_in_for_none(autojump_clock):
    async with cluster(forgetful, store=zl.MemoryStore()) as nodes:
        assert len(nodes.get(zl.RouteMeshRuntime).status("m").peers) == 1
