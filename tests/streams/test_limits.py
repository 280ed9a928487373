import json
import random
import struct
from pathlib import Path

import pytest
import trio

from tests.streams.probe import Probe, Text
from tests.streams.rig import Journal, body, failures, head, packet, serving
from tests.support.hosts import until
from zlink_trio import CloseReason, wire

VECTORS = json.loads((Path(__file__).parents[1] / "wire" / "stream-vectors.json").read_text())
GOOD = packet("Echo", {"text": "hi"}, 1)


def raw(header, payload=b"", claimed=None):
    return struct.pack("!HI", len(header), claimed or len(payload)) + header + payload


BAD_FRAMES = {
    "marker": raw(b"\xf3\x01\x01\x00\x01A"),
    "kind": raw(b"\xf2\x09\x01\x00\x01A"),
    "codec": raw(b"\xf2\x01\x07\x00\x01A"),
    "flag": raw(b"\xf2\x01\x01\x40\x01A"),
    "left over": raw(b"\xf2\x01\x01\x00\x01AB"),
    "no sequence": raw(b"\xf2\x02\x01\x00\x01A"),
    "reserved name": raw(b"\xf2\x01\x01\x00\x08$zlink.x"),
    "flow": raw(b"\xf2\x01\x01\x10\x01A" + b"?" * 37),
    "response": wire.encode_frame(wire.RESPONSE, wire.JSON, "", b"{}", 1),
    "4 GiB claimed": raw(b"\xf2\x01\x01\x00\x01A", claimed=2**32 - 1)[:6],
    "one byte over": packet("Note", b" " * 65537)[:100],
    "bomb": packet("Note", bytes(1 << 22), compress=True),
    "bomb's claim": raw(b"\xf2\x01\x01\x04\x01A", b"\xc0\xff\xff\xff\x7f\x00"),
    "bad LZ4": raw(b"\xf2\x01\x01\x04\x01A", b"\x40\x10\xff\xff"),
    "HTTP": b"GET / HTTP/1.1\r\n\r\n",
}


@pytest.mark.parametrize("transport", ["tcp", "ws"])
async def test_a_bad_frame_closes_that_session_alone(transport):
    journal = Journal()
    async with serving(Probe, journal) as edge:
        bystander = await edge.dial(transport)
        for what, frame in BAD_FRAMES.items():
            peer = await edge.dial(transport)
            await peer.write(GOOD + frame + packet("Note", {"text": "after"}))
            assert body(await peer.read()) == {"text": "hi"}, what
            reason, text = await peer.closing()
            assert (reason, bool(text)) == (CloseReason.ProtocolError, True), what
            assert peer.close_code == (1002 if transport == "ws" else None)
        assert await bystander.call("Echo", {"text": "fine"}) == {"text": "fine"}
    assert journal.count(CloseReason.ProtocolError) == len(BAD_FRAMES)
    assert "after" not in journal


async def test_damaged_input_never_escapes_its_session(caplog):
    seeded = random.Random(5)
    samples = [bytes.fromhex(vector["frame_hex"]) for vector in VECTORS["valid"]]
    async with serving(Probe, Journal()) as edge:
        for _ in range(150):
            data = bytearray(b"".join(seeded.choices(samples, k=3)))
            data[seeded.randrange(len(data))] = seeded.randrange(256)
            peer = await edge.dial(seeded.choice(["tcp", "ws"]))
            await (peer.write if seeded.random() < 0.8 else peer.stream.send_all)(bytes(data))
            await peer.stream.send_eof()
            while await peer.read():
                pass
            await peer.aclose()
        await until(lambda: edge.sessions == 0)
    assert not failures(caplog.records)


async def test_a_frame_may_arrive_a_byte_at_a_time():
    async with serving(Probe, Journal()) as edge:
        for transport in ("tcp", "ws"):
            peer = await edge.dial(transport)
            for byte in peer.websocket.send_data(GOOD) if peer.websocket else GOOD:
                await peer.stream.send_all(bytes([byte]))
                await trio.sleep(0.001)
            assert body(await peer.read()) == {"text": "hi"}


@pytest.mark.parametrize("cap", [65536, 200, 400_000])
async def test_the_payload_cap_holds_both_ways(cap):
    fits = cap - len('{"text":""}')
    settings = {} if cap == 65536 else {"max_payload_bytes": cap}
    async with serving(Probe, Journal(), **settings) as edge:
        peer = await edge.dial("ws")
        largest = b'{"text":"%b"}' % (b"x" * fits)
        assert (await peer.ask("Echo", largest)).payload == largest
        await peer.send("Blow", {"size": fits})
        assert (await peer.read()).payload == largest
        for name in ("Blow", "Grow"):
            code, message = await peer.error(name, {"size": fits + 1})
            assert (code, f"the limit is {cap}" in message) == ("CapacityExceeded", True)
        await peer.send("Echo", largest + b" ", compress=True)
        assert (await peer.closing())[0] is CloseReason.ProtocolError


async def stall(context):
    """Push until the client's socket takes no more. Gives the number of packets."""
    connection = context._client.outbox.connection
    for count in range(1, 1000):
        context.push(Text("x" * 60_000))
        connection.flush()
        if connection.stalled:
            return count
    pytest.fail("the socket never filled")


@pytest.mark.parametrize("transport", ["tcp", "wss"])
async def test_a_client_that_stops_reading_is_closed(transport, tls):
    journal = Journal()
    async with serving(Probe, journal, tls=tls) as edge:
        await edge.dial(transport, small_buffer=True)
        await until(lambda: journal)
        await stall(journal.context)
        for _ in range(15):
            journal.context.push(Text("x" * 60_000))
        await trio.sleep(0.05)
        assert journal.context.close_reason is None
        await stall(journal.context)  # The kernel may have taken more meanwhile.
        for _ in range(18):
            journal.context.push(Text("x" * 60_000))
        await until(lambda: edge.sessions == 0)
    assert journal == ["connected", CloseReason.TransportError]


async def test_past_the_total_of_unread_input_the_clients_stuck_longest_go_first():
    journal = Journal()
    large = packet("Echo", {"text": "x" * 60_000}, 1)
    async with serving(Probe, journal, max_buffered_bytes=150_000) as edge:

        async def begin(transport, data, total):
            peer = await edge.dial(transport)
            await peer.call("Echo", {"text": ""})
            unread = journal.context._client.node.unread
            await peer.write(data)
            await until(lambda: unread.total == total)
            return peer

        first = await begin("ws", large[:40_000], 40_000)
        second = await begin("tcp", large[:40_000], 80_000)
        third = await begin("tcp", large[:40_000], 120_000)
        await first.write(large[40_000:50_000])  # A trickle that finishes nothing earns nothing.
        await until(lambda: journal.context._client.node.unread.total == 130_000)
        last = await begin("ws", large[:55_000], 135_000)
        assert await first.read() is None
        await third.aclose()
        for peer, sent in ((second, 40_000), (last, 55_000)):
            await peer.write(large[sent:])
            assert (await peer.read()).kind == wire.RESPONSE
        await until(lambda: journal.context._client.node.unread.total == 0)


async def test_pipelined_requests_wait_for_a_client_that_reads_late():
    journal = Journal()
    async with serving(Probe, journal) as edge:
        peer = await edge.dial()
        await peer.write(b"".join(packet("Grow", {"size": 60_000}, n) for n in range(1, 301)))
        await until(lambda: journal and journal.context._client.outbox.connection.stalled)
        assert [(await peer.read()).sequence for _ in range(300)] == list(range(1, 301))


async def test_a_flood_takes_turns_with_a_quiet_client():
    journal = Journal()
    async with serving(Probe, journal) as edge:
        loud, quiet = await edge.dial(), await edge.dial()
        await loud.write(packet("Hold") + packet("Note", {"text": "loud"}) * 2000)
        await until(lambda: "holding" in journal)
        journal.gate.set()
        await quiet.send("Note", {"text": "quiet"})
        await until(lambda: journal.count("loud") == 2000)
        assert journal.index("quiet") < 200


async def test_the_connection_cap_covers_every_transport():
    async with serving(Probe, Journal(), max_connections=2) as edge:
        first, _ = await edge.dial("http"), await edge.dial("ws")
        reason, text = await (await edge.dial()).closing()
        assert (reason, "limit of 2 connections" in text) == (CloseReason.TransportError, True)
        for transport in ("ws", "http"):
            peer = await edge.dial(transport, handshake=False)
            assert (await peer.exchange(head(edge.url(transport))))[0] == 503
        await first.aclose()
        await until(lambda: edge.sessions == 1)
        assert await (await edge.dial()).call("Echo", {"text": ""}) == {"text": ""}


async def test_handshakes_have_a_time_limit(tls):
    journal = Journal()
    async with serving(Probe, journal, tls=tls, handshake_timeout=0.1) as edge:
        slow = await edge.dial("ws", handshake=False)
        assert (await slow.exchange(b"GET / HTTP/1.1\r\nHost"))[0] == 408
        mute = await edge.dial("tls")
        with trio.fail_after(20):
            assert await mute.stream.transport_stream.receive_some() == b""
    assert journal == []
