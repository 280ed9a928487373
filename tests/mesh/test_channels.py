"""Calls over a mesh channel: selection, timeouts, errors and limits."""

import collections
import contextvars
import threading

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.mesh.kit import Desk, Done, Note, Work, caller, member, tune
from tests.support.hosts import free_port, until
from zlink_trio.mesh.wire import BATCH_BYTES


@pytest.fixture(params=["remote", "local"])
def pair(request, start):
    """``client, server = await pair(...)``: two hosts, or one that calls itself."""

    async def make(*configurers, handlers=()):
        server = await start("s", member(handlers=handlers), *configurers)
        if request.param == "local":
            return server, server
        client = await start("c", caller(server), *configurers)
        await client.sees_servers(1)
        return client, server

    return make


async def test_request_and_send(pair):
    client, server = await pair()
    assert await client.ask(Work(7)) == Done("s", 7)
    await client.tell(Note(8))
    await until(lambda: server.desk.started == [7, 8])
    asked, told = server.desk.contexts
    assert (asked.mesh, asked.channel, asked.packet_name) == ("m", "work", "Work")
    assert (asked.kind, told.kind) == (zl.DispatchKind.REQUEST, zl.DispatchKind.SEND)
    assert asked.content_type == "application/json"
    assert asked.source_node_id == client.mesh.node_id
    assert asked.correlation_id
    assert told.correlation_id is None


async def test_weights_share_the_calls_smoothly(start):
    a = await start("a", member(node_id="a", weight=100))
    b = await start("b", member(node_id="b", weight=300))
    client = await start("c", caller(a, b))
    await client.sees_servers(2)
    served = [(await client.ask(Work(number))).by for number in range(800)]
    assert served[:4] == ["b", "a", "b", "b"]
    assert collections.Counter(served) == {"a": 200, "b": 600}
    assert sorted(a.desk.started + b.desk.started) == list(range(800))


async def test_weight_zero_keeps_accepted_work_and_takes_no_more(start):
    a = await start("a", member(node_id="a"))
    b = await start("b", member(node_id="b"))
    client = await start("c", caller(a, b))
    await client.sees_servers(2)
    live = a.get(zl.ChannelRuntimeOptions)

    async def held():
        assert await client.ask(Work(hold=True)) == Done("a")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(held)
        await until(lambda: a.desk.started)
        live.set_weight("work", 0)
        await client.sees_servers(1)
        assert {(await client.ask()).by for _ in range(6)} == {"b"}
        a.desk.release.set()
    assert live.weight("work") == 0
    live.set_weight("work", 100)
    await client.sees_servers(2)
    assert {(await client.ask()).by for _ in range(6)} == {"a", "b"}
    with pytest.raises(ValueError, match="0 to 10000"):
        live.set_weight("work", -1)
    with pytest.raises(zl.NotConfigured):
        client.get(zl.ChannelRuntimeOptions).set_weight("work", 1)


async def test_the_hosts_own_server_is_one_candidate_among_others(start):
    a = await start("a", member())
    b = await start("b", member(peers=[a]))
    await b.sees_servers(2)
    assert collections.Counter([(await b.ask()).by for _ in range(10)]) == {"a": 5, "b": 5}


async def test_a_call_waits_for_a_server_and_then_gives_up(start):
    port = free_port()
    client = await start("c", caller(f"tcp://127.0.0.1:{port}"))
    with pytest.raises(zl.Unavailable, match="no server is ready") as caught:
        await client.ask(timeout=0.05)
    assert caught.value.is_retriable
    with pytest.raises(zl.Unavailable):
        await client.tell(Note(), timeout=0.05)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(start, "s", member(port=port))
        assert (await client.ask()).by == "s"
    with pytest.raises(zl.NotFound, match="'wrok'"):
        await client.get(zl.ChannelClient).request("wrok", Work())


async def test_a_late_reply_reaches_no_other_request(pair):
    client, server = await pair()
    with pytest.raises(zl.DeadlineExceeded) as caught:
        await client.ask(Work(1, hold=True), timeout=0.05)
    assert caught.value.may_have_run
    assert not caught.value.is_retriable
    server.desk.release.set()
    assert [(await client.ask(Work(number))).number for number in (2, 3)] == [2, 3]


async def test_the_enclosing_deadline_travels_and_a_cancelled_call_never_leaves(pair):
    client, server = await pair()
    with trio.move_on_after(3):
        await client.ask()
    assert server.desk.contexts[0].deadline <= trio.current_time() + 3
    for call in (client.ask(Work(1)), client.tell(Note(2))):
        with trio.CancelScope() as scope:
            scope.cancel()
            await call
        assert scope.cancelled_caught
    with pytest.raises(zl.DeadlineExceeded) as caught:
        await client.ask(Work(3), timeout=0)
    assert not caught.value.may_have_run
    await client.ask(Work(4))
    assert server.desk.started == [0, 4]


async def test_handlers_run_together_and_start_in_arrival_order(pair):
    client, server = await pair()
    for number in range(600):
        await client.tell(Note(number, hold=number % 3 > 0))
    await until(lambda: len(server.desk.started) == 600)
    assert server.desk.started == list(range(600))


@attrs.define
class Basket(zl.Request["Basket"]):
    items: list[str]


async def test_caller_and_handler_share_no_data(pair):
    kept = []

    async def fill(basket: Basket) -> Basket:
        basket.items.append("egg")
        kept.append(basket)
        return basket

    client, _ = await pair(handlers=[fill])
    mine = Basket(["ham"])
    reply = await client.ask(mine)
    assert (mine.items, reply.items) == (["ham"], ["ham", "egg"])
    assert reply.items is not kept[0].items


@attrs.frozen
class Fail(zl.Request[Done]):
    how: str


async def fail(request: Fail) -> Done:
    if request.how == "crash":
        raise KeyError("the password is hunter2")
    if request.how == "bad reply":
        return Done(None)
    raise zl.FrameworkError.of(zl.ErrorKind[request.how], "on purpose \ud800")


async def test_errors_keep_their_kind_and_surprises_stay_private(pair, caplog):
    client, _ = await pair(handlers=[fail])
    for kind in zl.ErrorKind:
        with pytest.raises(zl.FrameworkError, match="on purpose") as caught:
            await client.ask(Fail(kind.name))
        assert (caught.value.kind, caught.value.may_have_run) == (kind, True)
    for how in ("crash", "bad reply"):
        with pytest.raises(zl.InternalFailure) as caught:
            await client.ask(Fail(how))
        assert str(caught.value) == "internal error"
    assert "hunter2" in caplog.text
    assert "the reply cannot be encoded" in caplog.text


async def test_a_payload_that_does_not_fit_names_the_field(pair):
    @zl.packet("Work")
    @attrs.frozen
    class OtherWork:
        number: str

    client, server = await pair()
    with pytest.raises(zl.ProtocolError, match="number: expected int") as caught:
        await client.ask(OtherWork("seven"), reply=Done)
    assert not caught.value.may_have_run
    assert not server.desk.started
    with pytest.raises(zl.ProtocolError, match="the reply is malformed") as caught:
        await client.ask(Work(), reply=list[int])
    assert caught.value.may_have_run
    with pytest.raises(TypeError, match="reply="):
        await client.ask(Note())
    assert await client.ask(Note(), reply=None) is None


async def test_an_oversized_message_fails_at_the_call(pair):
    async def double(data: bytes) -> bytes:
        return data * 2

    client, server = await pair(tune(max_message_bytes=100_000), handlers=[double])
    for call in (client.ask(Work(padding="x" * 100_000)), client.tell(bytes(100_001))):
        with pytest.raises(zl.CapacityExceeded, match="the limit is 100000") as caught:
            await call
        assert not caught.value.may_have_run
    with pytest.raises(zl.CapacityExceeded) as caught:
        await client.ask(bytes(100_000), reply=bytes)
    assert caught.value.may_have_run
    assert await client.ask(b"\x01" * 50_000, reply=bytes) == b"\x01" * 100_000
    assert not server.desk.started


async def test_a_message_of_the_default_limit_passes(pair):
    async def measure(data: bytes) -> int:
        return len(data)

    client, _ = await pair(handlers=[measure])
    assert await client.ask(bytes(16 * 2**20), reply=int) == 16 * 2**20


async def test_large_and_small_messages_keep_their_order_and_content(pair):
    async def echo(data: bytes) -> bytes:
        return data

    client, server = await pair(handlers=[echo])
    sizes = [0, 10, BATCH_BYTES - 1, BATCH_BYTES, BATCH_BYTES + 1, 5, 40_000, 600_000] * 6

    async def check(number, size):
        with pytest.raises(zl.NotFound):
            await client.ask("x" * size, reply=str)
        assert await client.ask(bytes([number]) * size, reply=bytes) == bytes([number]) * size

    async with trio.open_nursery() as nursery:
        for number, size in enumerate(sizes):
            nursery.start_soon(check, number, size)
            await client.tell(Note(number, padding="x" * size))
    await until(lambda: server.desk.started == list(range(len(sizes))))


async def test_a_context_variable_does_not_leak_into_the_next_handler(pair):
    user = contextvars.ContextVar("user", default="nobody")

    async def swap(name: str) -> str:
        before = user.get()
        user.set(name)
        return before

    client, _ = await pair(handlers=[swap])
    user.set("the caller")
    assert {await client.ask(f"user {n}", reply=str) for n in range(20)} == {"nobody"}


@attrs.frozen
class Block:
    number: int


async def test_plain_handlers_wait_for_a_thread_and_an_expired_request_never_starts(pair):
    gate = threading.Event()

    def block(message: Block, desk: Desk) -> None:
        gate.wait(30)
        desk.started.append(message.number)

    def one_thread(options):
        options.worker().max_threads = 1
        options.worker().max_queue_length = 2

    client, server = await pair(one_thread, handlers=[block])
    for number in range(20):
        await client.tell(Block(number))
    with pytest.raises(zl.DeadlineExceeded):
        await client.ask(Block(-1), reply=None, timeout=0.02)
    await client.ask()  # The request above has now arrived, and its time runs from there.
    await trio.sleep(0.03)
    gate.set()
    await client.ask(Block(20), reply=None)
    assert server.desk.started == [0, *range(21)]


async def test_each_side_picks_its_codec(start):
    def msgpack(options):
        options.codecs().add_msgpack(default=True)

    plain = await start("plain", member())
    client = await start("c", caller(plain), msgpack)
    with pytest.raises(zl.ProtocolError, match="application/x-msgpack"):
        await client.ask()

    packed = await start("packed", member(), msgpack)
    for configurers in ([msgpack], []):
        assert (await (await start("c", caller(packed), *configurers)).ask()).by == "packed"
    assert [context.content_type for context in packed.desk.contexts] == [
        "application/x-msgpack",
        "application/json",
    ]


async def test_node_direct_calls_reach_only_the_named_node(start):
    a = await start("a", member(node_id="a"))
    b = await start("b", member(node_id="b", weight=0))
    absent = f"tcp://127.0.0.1:{free_port()}"
    c = await start("c", caller(a, b, node_id="c"))
    c.get(zl.ChannelRuntimeOptions).mesh_peers("m").connect(absent, node_id="absent")
    routes = c.get(zl.RouteClient)
    assert await routes.request("m", "b", Work(1)) == Done("b", 1)
    assert await routes.request("m", "c", Work(2)) == Done("c", 2)
    await routes.send("m", "b", Note(3))
    await until(lambda: b.desk.started == [1, 3])
    assert not a.desk.started
    context = b.desk.contexts[0]
    assert (context.mesh, context.channel, context.source_node_id) == ("m", None, "c")
    for mesh, node_id in (("m", "nobody"), ("other", "b")):
        with pytest.raises(zl.NotFound):
            await routes.request(mesh, node_id, Work())
    with pytest.raises(zl.Unavailable):
        await routes.request("m", "absent", Work(), timeout=0.05)


async def test_several_meshes_stay_apart(start):
    def other_mesh(peer=None):
        def configure(options):
            mesh = options.add_route_mesh("other")
            if peer:
                mesh.connect(peer).channel("more").client()
            else:
                mesh.channel("more").server().add_handler_group("desk")

        return configure

    a = await start("a", member())
    b = await start("b", other_mesh())
    both = await start(
        "c", caller(a), other_mesh(b.get(zl.RouteMeshRuntime).status("other").endpoint)
    )
    assert (await both.ask()).by == "a"
    assert (await both.get(zl.ChannelClient).request("more", Work())).by == "b"
    assert len(a.mesh.peers) == 1
