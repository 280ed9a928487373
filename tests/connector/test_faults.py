"""The Python connector when the server is slow, silent, gone or wrong."""

import functools
import itertools
import re
import subprocess
import sys

import attrs
import pytest
import trio
from wsproto.utilities import generate_accept_token

import zlink_trio as zl
from tests.connector.scripted import push, start_scripted
from tests.support.hosts import free_port, until
from zlink_trio import wire
from zlink_trio.connector import (
    CloseReason,
    ConnectorState,
    Disconnected,
    Heartbeat,
    Reconnect,
    inbox,
    open_connector,
)

SOON = Reconnect(first=0.01)


@attrs.frozen
class Tick(zl.Request["Tick"]):
    n: int


@attrs.frozen
class Tock:
    n: int


@attrs.frozen
class Burst(zl.Request["Burst"]):
    count: int


@pytest.fixture
async def server(nursery):
    return await start_scripted(nursery)


async def log_in(client):
    await client.request(Tick(0), name="Login")


async def have_said(client, *frames):
    await client.request(b"".join(frames), name="Say", reply=bytes)


async def listening(nursery, respond):
    serve = functools.partial(trio.serve_tcp, respond, 0, host="127.0.0.1")
    [listener] = await nursery.start(serve)
    return f"ws://127.0.0.1:{listener.socket.getsockname()[1]}"


def test_importing_it_loads_no_server_code():
    program = "import sys, zlink_trio.connector; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("zlink_trio.")}
    assert ours == {"connector", "codecs", "contracts", "net", "wire"}
    assert "zmq" not in loaded


async def test_a_burst_far_over_the_queue_limit_arrives_whole_and_in_order(server):
    async with open_connector(server.url, max_unread=16) as client:
        await client.send(Burst(4000))
        await until(lambda: client.unread == 16)
        ticks = client.pushes(Tick)
        for n in range(4000):
            assert await anext(ticks) == Tick(n)
            assert client.unread <= 16


async def test_unread_pushes_that_hold_up_a_caller_are_named_and_kept(server, monkeypatch):
    monkeypatch.setattr(inbox, "JAM_SECONDS", 0.02)
    errors = []
    async with open_connector(server.url, max_unread=4, on_error=errors.append) as client:
        with pytest.raises(zl.CapacityExceeded, match="4 pushes are unread, mostly 'Tick'"):
            await client.request(Burst(9))
        with pytest.raises(zl.CapacityExceeded):
            await client.wait_for(Tock)
        assert [type(error) for error in errors] == [zl.CapacityExceeded]
        assert [(await client.wait_for(Tick)).n for _ in range(9)] == list(range(9))
        client.ignore(Tick)
        assert await client.request(Burst(99)) == Burst(99)
        assert client.unread == 0


async def test_ignoring_the_push_that_waits_for_room_ends_the_wait(server, monkeypatch):
    monkeypatch.setattr(inbox, "JAM_SECONDS", 1000)
    async with open_connector(server.url, max_unread=1) as client:
        await client.send(push("Tock", {"n": 0}) + push("Tick", {"n": 1}), name="Say")
        await until(lambda: client.unread)
        client.ignore(Tick)
        assert await client.request(Tick(2), timeout=20) == Tick(2)


async def test_readers_take_what_they_ask_for_and_leave_the_rest_in_order(server):
    async with open_connector(server.url) as client:
        names = ["Tick", "Tock", "Tick", "Other", "Tock", "Tick"]
        await have_said(client, *(push(name, {"n": n}) for n, name in enumerate(names)))
        assert await client.wait_for(Tick, lambda tick: tick.n > 0) == Tick(2)
        with pytest.raises(zl.DeadlineExceeded, match="'Tick'"):
            await client.wait_for(Tick, lambda tick: tick.n > 9, timeout=0.01)
        assert await anext(client.pushes(Tock, Tick)) == Tick(0)
        await client.aclose()
        rest = [(packet.name, packet.decode(Tick).n) async for packet in client]
        assert rest == [("Tock", 1), ("Other", 3), ("Tock", 4), ("Tick", 5)]


async def test_a_push_that_does_not_decode_fails_one_reader_only(server):
    async with open_connector(server.url) as client:
        await have_said(client, push("Tick", {"n": "x"}), push("Tick", {"n": 1}))
        with pytest.raises(zl.ProtocolError, match="n: expected int"):
            await client.wait_for(Tick, lambda tick: True)
        assert await client.wait_for(Tick) == Tick(1)


async def test_a_callback_gets_earlier_pushes_too_and_may_fail(server, caplog):
    got = []
    async with open_connector(server.url) as client:
        await client.request(Burst(2))
        client.on(Tick, lambda tick: got.append(1 // tick.n))
        await client.request(Burst(2))
        client.on(Tick, None)
        await client.request(Burst(2))
        assert (got, client.unread) == ([1, 1], 2)
    assert "ZeroDivisionError" in caplog.text


async def test_a_late_or_cancelled_request_leaves_the_session_usable(server):
    async with open_connector(server.url) as client:
        with pytest.raises(zl.DeadlineExceeded, match="'Never'") as late:
            await client.request(Tick(1), name="Never", timeout=0.01)
        assert late.value.may_have_run
        with trio.move_on_after(0.01):
            await client.request(Tick(2), name="Never")
        await have_said(client, wire.encode_frame(wire.RESPONSE, 1, "", b"{}", 1))
        assert await client.request(Tick(3)) == Tick(3)


async def test_a_disconnect_fails_requests_and_logs_in_again_without_resending(server):
    ends = []
    async with open_connector(
        server.url, on_connected=log_in, on_disconnected=ends.append, reconnect=SOON
    ) as client:
        server.login_errors += [zl.Unavailable("not yet"), zl.ShuttingDown()]
        with pytest.raises(Disconnected) as pending:
            await client.request(Tick(1), name="Drop")
        with pytest.raises(Disconnected) as unsent:
            await client.send(Tick(2))
        assert (pending.value.is_retriable, unsent.value.is_retriable) == (False, True)
        await client.wait_connected()
        assert await client.request(Tick(3)) == Tick(3)
    assert [server.count(name) for name in ("Login", "Drop", "Tick")] == [4, 1, 1]
    assert [end.reason for end in ends] == [CloseReason.TransportError]


async def test_nothing_overtakes_the_login_after_a_reconnect(server):
    logins, gate = [], trio.Event()

    async def slowly(client):
        logins.append(await client.request(Tick(0)))
        if len(logins) > 1:
            await gate.wait()

    async with open_connector(server.url, on_connected=slowly, reconnect=SOON) as client:
        await client.send(Tick(0), name="Drop")
        await until(lambda: len(logins) == 2)
        assert client.state is ConnectorState.RECONNECTING
        with pytest.raises(Disconnected):
            await client.send(Tick(1))
        gate.set()
        await client.wait_connected()
        assert client.state is ConnectorState.CONNECTED


async def test_a_refused_login_is_raised_at_first_and_later_closes_for_good(server):
    server.login_errors.append(zl.Rejected("banned"))
    with pytest.raises(zl.Rejected, match="banned"):
        async with open_connector(server.url, on_connected=log_in):
            pytest.fail("not connected")
    async with open_connector(server.url, on_connected=log_in, reconnect=SOON) as client:
        server.login_errors.append(zl.Rejected("banned"))
        await client.send(Tick(0), name="Drop")
        assert isinstance((await client.wait_closed()).__cause__, zl.Rejected)
        with pytest.raises(Disconnected):
            await client.wait_connected()


async def test_a_replaced_session_stays_closed_and_says_so_after_its_last_push(server):
    notice = wire.encode_closing(CloseReason.ClientClose, "replaced")
    async with open_connector(server.url, reconnect=SOON) as client:
        await client.send(push("Tick", {"n": 1}) + notice, name="Say")
        assert (await client.wait_closed()).replaced
        assert await client.wait_for(Tick) == Tick(1)
        with pytest.raises(Disconnected, match="replaced"):
            await anext(aiter(client))


@pytest.mark.parametrize(
    ("said", "reason", "text"),
    [
        (wire.encode_closing(CloseReason.ServerDrain, "restart"), "ServerDrain", "restart"),
        (bytes.fromhex("000600000000f10101000141"), "ProtocolError", "0xf1"),
        (bytes.fromhex("0006ffffffff"), "ProtocolError", "over the limit"),
        (
            wire.encode_frame(1, 0, "A", bytes(10**6), compress=True, max_payload=10**6),
            "ProtocolError",
            "expands to",
        ),
    ],
    ids=["notice", "bad frame", "oversized", "bomb"],
)
async def test_the_close_reason_is_kept(server, said, reason, text):
    async with open_connector(server.url, reconnect=False) as client:
        await client.send(said, name="Say")
        ended = await client.wait_closed()
        assert ended.reason.name == reason
        assert text in ended.text


async def test_pings_are_answered_and_silence_ends_the_connection(server):
    pulse = Heartbeat(interval=0.02, timeout=0.5)
    async with open_connector(server.url, heartbeat=pulse, reconnect=False) as client:
        await have_said(client, wire.PING)
        await until(lambda: server.count(wire.PONG_NAME) == 1 and server.count(wire.PING_NAME) > 2)
        await client.send(Tick(0), name="Mute")
        assert (await client.wait_closed()).reason is CloseReason.HeartbeatTimeout


async def test_a_server_that_stops_reading_holds_senders_back_and_misses_nothing(server):
    server.reading, sent = False, 0
    async with open_connector(server.url, heartbeat=False, max_unsent=100_000) as client:

        async def flood():
            nonlocal sent
            for _ in range(2000):
                await client.send(bytes(60_000), name="Bulk", timeout=0.05)
                sent += 1

        with pytest.raises(zl.DeadlineExceeded, match="not reading") as held:
            await flood()
        assert held.value.is_retriable
        with pytest.raises(zl.CapacityExceeded):
            client.send_nowait(b"", name="Bulk")
        server.reading = True
    await until(lambda: server.count("Bulk") == sent)


async def test_an_error_in_the_block_comes_out_bare_after_the_last_send(server):
    async def fail():
        async with open_connector(server.url) as client:
            client.send_nowait(Tick(1))
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await fail()
    await until(lambda: server.count("Tick"))


async def test_cancelling_the_block_closes_the_connector(server):
    with trio.CancelScope() as scope:
        async with open_connector(server.url) as client:
            scope.cancel()
            await client.request(Tick(1))
    assert scope.cancelled_caught
    assert client.state is ConnectorState.CLOSED


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (b"HTTP/1.1 403 No\r\n\r\n", zl.Rejected, "HTTP 403"),
        (b"HTTP/1.1 404 No\r\n\r\n", zl.Unavailable, "HTTP 404"),
        (b"HTTP/1.1 101 Ok\r\nUpgrade: websocket\r\n\r\n", zl.Unavailable, "not the WebSocket"),
        (b"\x16\x03\x01 hello\r\n\r\n", zl.Unavailable, "cannot connect"),
        (b"", zl.DeadlineExceeded, "within 0.05 s"),
    ],
)
async def test_a_failed_handshake_names_its_cause_but_not_the_query(nursery, answer, kind, cause):
    async def respond(stream):
        await stream.send_all(answer)
        await trio.sleep_forever()

    url = f"{await listening(nursery, respond)}/?token=secret"
    with pytest.raises(kind, match=cause) as failure:
        async with open_connector(url, connect_timeout=20 if answer else 0.05):
            pytest.fail("not connected")
    assert "secret" not in str(failure.value)


@pytest.mark.parametrize(
    "headers",
    [
        b"",
        b"Connection: close\r\n",
        b"Connection: Upgrade\r\nSec-WebSocket-Protocol: other\r\n",
        b"Connection: Upgrade\r\nSec-WebSocket-Extensions: permessage-deflate\r\n",
    ],
)
async def test_a_handshake_that_grants_something_else_is_refused(nursery, headers):
    async def respond(stream):
        key = re.search(rb"websocket-key: (\S+)", await stream.receive_some())[1]
        await stream.send_all(
            b"HTTP/1.1 101 Ok\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %b\r\n%b\r\n"
            % (generate_accept_token(bytes(key)), headers)
        )
        await trio.sleep_forever()

    with pytest.raises(zl.Unavailable, match="not the WebSocket handshake"):
        async with open_connector(await listening(nursery, respond), connect_timeout=20):
            pytest.fail("not connected")


async def test_nobody_listening_is_a_retriable_error():
    with pytest.raises(zl.Unavailable, match="refused") as failure:
        async with open_connector(f"tcp://127.0.0.1:{free_port()}"):
            pytest.fail("not connected")
    assert failure.value.is_retriable


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("http://{}", {}, "wrong scheme"),
        ("ws://{}", {"ca_file": "ca.pem"}, "not encrypted"),
        ("tcp://{}", {"headers": {"a": "b"}}, "no path or headers"),
        ("ws://{}", {"headers": {"a": "b\r\nc: d"}}, "HTTP forbids"),
        ("ws://{}", {"max_unread": 0}, "max_unread must be"),
        ("ws://{}", {"on_error": log_in}, "on_error must be a plain function"),
    ],
)
async def test_bad_settings_are_named(server, url, options, cause):
    with pytest.raises(zl.ConfigurationError, match=cause):
        async with open_connector(url.format(server.url.removeprefix("ws://")), **options):
            pytest.fail("not connected")


def test_reconnect_delays_double_to_a_ceiling_with_jitter():
    delays = list(itertools.islice(Reconnect().delays(), 8))
    ceilings = [0.25, 0.5, 1, 2, 4, 5, 5, 5]
    assert all(top / 2 <= delay <= top for delay, top in zip(delays, ceilings, strict=True))
    assert len(set(delays)) == 8


@pytest.mark.parametrize("trouble", ["Drop", "Login"])
async def test_a_login_that_runs_tasks_is_tried_again_like_any_other(server, trouble):
    names = iter(["Tick", trouble, "Tick"])

    async def in_tasks(client):
        async with trio.open_nursery() as tasks:
            for name in (next(names), "Tock"):
                tasks.start_soon(functools.partial(client.request, Tick(0), name=name))

    server.login_errors.append(zl.Unavailable("not yet"))
    async with open_connector(server.url, on_connected=in_tasks, reconnect=SOON) as client:
        with pytest.raises(Disconnected):
            await client.request(Tick(0), name="Drop")
        await client.wait_connected()
    assert server.count("Tick") == 2


async def test_a_full_inbox_does_not_hide_a_broken_connection_from_senders(server):
    async with open_connector(server.url, max_unread=1, on_error=lambda error: None) as client:
        await client.send(Burst(3))
        await client.send(Tick(0), name="Hang up")

        async def keep_sending():
            with trio.move_on_after(10):
                while True:
                    await client.send(Tick(0))
                    await trio.sleep(0.01)

        with pytest.raises(Disconnected) as refused:
            await keep_sending()
        assert refused.value.is_retriable
