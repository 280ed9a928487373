"""Clients that fall behind, on the test kit's sockets, whose buffers hold exactly 256 KiB."""

import contextlib

import trio
from trio.testing import wait_all_tasks_blocked

import zlink_trio as zl
from tests.streams.game import Door, Login, node
from tests.streams.probe import Echo, Probe, Text
from tests.streams.rig import Journal
from zlink_trio import CloseReason
from zlink_trio.testing import cluster

KIB = 1024
BULK = Text("x" * 60_000)


@contextlib.asynccontextmanager
async def edge(session=Probe, **settings):
    """Gives the journal, and a function for a new client and its session's context."""
    journal = Journal()

    def configure(options):
        node(None, journal)(options)
        options.add_stream_node("edge", **settings).listen("ws://127.0.0.1:0").session(session)

    async def connect(name=None, **options):
        client = await nodes.connect(**options)
        await client.request(Login(name) if name else Echo(""))
        return client, journal.context

    async with cluster(configure, nodes=1) as nodes:
        try:
            yield journal, connect
        finally:
            journal.gate.set()


async def stalled(connect, name=None):
    """A client that has stopped reading, and for which under 64 KiB wait in the server."""
    client, context = await connect(name, max_unread=1, on_error=lambda error: None)
    await push(context, 2, Text(""), name="Filler")
    await push(context, 5, name="Filler")
    return client, context


async def push(context, count, message=BULK, **options):
    for _ in range(count):
        context.push(message, **options)
    await wait_all_tasks_blocked()


async def test_latest_replaces_only_what_a_slow_client_has_yet_to_be_sent(autojump_clock):
    async with edge() as (_, connect):
        quick, context = await connect()
        for step in "012":
            context.push(Text(step), latest=True)
        assert [(await quick.wait_for(Text)).text for _ in range(3)] == ["0", "1", "2"]

        slow, context = await stalled(connect)
        for step in range(5000):  # Five times the limit, if all were kept.
            context.push(Text(f"{step:1000}"), name="Position", latest=True)
            if step == 10:
                context.push(Text("score"), name="Score", latest=True)
                context.push(Text("chat"), name="Chat")
        context.push(Text("over"), name="Over")
        slow.ignore("Filler")
        texts = [(await anext(aiter(slow))).decode(Text).text.strip() for _ in range(4)]
        assert texts == ["score", "chat", "4999", "over"]
        assert await slow.request(Echo("on")) == Text("on")


async def test_packets_held_behind_a_latest_one_count_towards_the_limit(autojump_clock):
    async with edge() as (_, connect):
        _, context = await stalled(connect)
        for name in range(20):
            context.push(BULK, name=str(name), latest=True)
        await trio.sleep(0.1)
        assert context.close_reason is CloseReason.TransportError


async def test_past_the_total_of_unsent_bytes_the_slowest_go_first(autojump_clock, caplog):
    async with edge(max_buffered_bytes=2200 * KIB) as (_, connect):
        slow = []
        for latest in (True, False, False):
            _, context = await stalled(connect)
            for name in range(6):
                await push(context, 1, name=str(name), latest=latest)
            slow.append(context)
        assert [context.close_reason for context in slow] == [None] * 3

        healthy, context = await connect()
        await push(context, 17)  # For a moment, more waits for it than for any other.
        assert [await healthy.wait_for(Text) for _ in range(17)] == [BULK] * 17
        closed = CloseReason.TransportError
        assert [context.close_reason for context in slow] == [closed, closed, None]
        assert caplog.text.count(f"held over {2200 * KIB} bytes") == 2


async def test_replies_to_relayed_requests_get_no_client_closed(autojump_clock):
    replies = []

    async def ask():
        replies.append(await client.request(Echo(BULK.text)))

    async with edge(Door) as (journal, connect), trio.open_nursery() as nursery:
        client, context = await connect("ada")
        await client.send(Text(""), name="Hold")
        for _ in range(60):
            nursery.start_soon(ask)
        await trio.sleep(0.5)
        journal.gate.set()
        await trio.sleep(0.5)
        assert replies == [Text(f"ada: {BULK.text}")] * 60

        await push(context, 23)  # Once it has caught up, the usual limit holds again.
        assert context.close_reason is CloseReason.TransportError


async def test_past_the_total_of_relayed_bytes_each_client_has_one_small_packet(autojump_clock):
    async with edge(Door, max_buffered_bytes=300 * KIB) as (journal, connect):
        errors = []
        (hog, hogs), (eve, eves) = await connect("hog"), await connect("eve")
        ada, _ = await connect("ada", on_error=errors.append)
        for client, message in ((hog, BULK), (eve, Text(""))):
            await client.send(Text(""), name="Hold")
            for _ in range(10):
                await client.send(message, name="Mirror", compress=True)
            await trio.sleep(10)
        assert [context._client.relay.outstanding for context in (hogs, eves)] == [7, 1]
        assert await ada.request(Echo("hi")) == Text("ada: hi")
        await ada.send(BULK, name="Mirror")
        await trio.sleep(1)
        assert [type(error) for error in errors] == [zl.CapacityExceeded]

        journal.gate.set()
        assert [await hog.wait_for(Text) for _ in range(10)] == [BULK] * 10
        await trio.sleep(1)
        assert await ada.request(Echo(BULK.text)) == Text(f"ada: {BULK.text}")
        assert hogs._client.node.relayed_bytes == 0
