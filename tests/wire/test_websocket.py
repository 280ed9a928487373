"""WebSocket framing, held against wsproto's."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wsproto.frame_protocol import FrameProtocol, Opcode

from zlink_trio.wire.websocket import (
    WebSocketReader,
    binary_message,
    close_frame,
    pong_frame,
)

payloads = st.builds(
    lambda seed, size: (seed * size)[:size],
    st.binary(min_size=1, max_size=7),
    st.sampled_from([0, 1, 5, 125, 126, 257, 65535, 65536]),
)
steps = st.lists(
    st.tuples(st.sampled_from(["fragment", "final", "ping", "pong"]), payloads), max_size=8
)


def client_frame(first, payload=b""):
    return bytes([first, 0x80 | len(payload), 0, 0, 0, 0]) + payload


@given(steps, st.lists(st.integers(1, 300), max_size=30), st.booleans())
def test_it_reads_what_wsproto_writes_at_any_split(steps, cuts, from_server):
    writer = FrameProtocol(client=not from_server, extensions=[])
    frames, data, sent_pings = [], b"", []
    for step, payload in steps:
        if step in ("ping", "pong"):
            frames.append(getattr(writer, step)(payload[:125]))
            sent_pings += [payload[:125]] * (step == "ping")
        else:
            frames.append(writer.send_data(payload, fin=step == "final"))
            data += payload
    rest, pieces = b"".join(frames), []
    for cut in cuts:
        pieces.append(rest[:cut])
        rest = rest[cut:]
    for reads in ([*pieces, rest], frames):
        pings = []
        reader = WebSocketReader(pings.append, from_server=from_server)
        assert b"".join(reader.feed(bytes(read)) for read in reads) == data
        assert (pings, reader.close_code) == (sent_pings, 0)


@given(payloads, st.just(b"") | st.binary(min_size=4, max_size=4))
def test_wsproto_reads_what_it_writes(payload, mask):
    frames = [
        binary_message(payload, mask),
        pong_frame(payload[:125], mask),
        close_frame(1001, mask),
    ]
    reader = FrameProtocol(client=not mask, extensions=[])
    reader.receive_bytes(b"".join(frames))
    assert [(frame.opcode, frame.payload) for frame in reader.received_frames()] == [
        (Opcode.BINARY, payload),
        (Opcode.PONG, payload[:125]),
        (Opcode.CLOSE, (1001, "")),
    ]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"\x82\x01a", 1002),  # Not masked.
        (client_frame(0xC2), 1002),  # A reserved bit.
        (client_frame(0x83), 1002),  # Reserved opcodes.
        (client_frame(0x8B), 1002),
        (client_frame(0x80), 1002),  # Nothing to continue.
        (client_frame(0x02) + client_frame(0x82), 1002),  # A message inside another.
        (client_frame(0x09), 1002),  # A fragmented ping.
        (b"\x89\xfe\x00\x7e", 1002),  # A long ping.
        (b"\x82\xfe\x00\x05" + bytes(9), 1002),  # Not the shortest length.
        (b"\x82\xff\x80" + bytes(11), 1002),  # The length's top bit.
        (client_frame(0x88, b"\x03"), 1002),
        (client_frame(0x88, (1005).to_bytes(2)), 1002),
        (client_frame(0x88, (5000).to_bytes(2)), 1002),
        (client_frame(0x88, b"\x03\xe8\xff"), 1007),
        (client_frame(0x81, b"text"), 1003),
    ],
)
def test_a_broken_rule_ends_the_stream_after_what_came_before(data, code):
    good = client_frame(0x82, b"good")
    reader = WebSocketReader(pytest.fail)
    assert reader.feed(good + data + good) + reader.feed(good) == b"good"
    assert reader.close_code == reader.error.code == code


@pytest.mark.parametrize(("payload", "code"), [(b"", 1000), (b"\x0f\xa0caf\xc3\xa9", 4000)])
def test_a_close_is_answered_with_its_code(payload, code):
    reader = WebSocketReader(pytest.fail)
    assert reader.feed(client_frame(0x88, payload) + client_frame(0x89)) == b""
    assert (reader.close_code, reader.error) == (code, None)


def test_a_huge_frame_is_handed_on_as_it_arrives():
    reader = WebSocketReader(pytest.fail)
    assert reader.feed(b"\x82\xff" + (1 << 62).to_bytes(8) + bytes(4) + b"first") == b"first"
    assert reader.feed(client_frame(0x82, b"x")) == client_frame(0x82, b"x")
