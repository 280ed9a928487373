"""stream-vectors.json was checked against ZLink's TypeScript connector; its "about" says which."""

import hashlib
import itertools
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zlink_trio as zl
from zlink_trio import wire
from zlink_trio.wire.compression import pack, unpack

VECTORS = json.loads(Path(__file__).with_name("stream-vectors.json").read_bytes())
FLOW = b"01934f6e-7b2a-7c3d-8e4f-a1b2c3d4e5f6\x01"
quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def vectors(group):
    return pytest.mark.parametrize("vector", VECTORS[group], ids=lambda v: v.get("title"))


def decode(*chunks, **limits):
    decoder = wire.FrameDecoder(**limits)
    frames = []
    for chunk in chunks:
        decoder.feed(chunk)
        frames.extend(decoder)
    assert decoder.buffered == 0
    return frames


def encode(frame):
    return wire.encode_frame(
        frame.kind,
        frame.codec,
        frame.name,
        frame.payload,
        frame.sequence,
        metadata=frame.metadata,
        compress=frame.compressed,
        correlation_id=frame.correlation_id,
        flow=frame.flow,
    )


def bytewise(data):
    return [data[i : i + 1] for i in range(len(data))]


@vectors("valid")
def test_valid_vectors_match_byte_for_byte(vector):
    header, data = vector["header"], bytes.fromhex(vector["frame_hex"])
    payload = bytes.fromhex(vector["payload_hex"])
    [frame] = decode(data)
    assert (frame.kind, frame.codec, frame.name) == tuple(
        map(header.get, ("kind", "codec", "name"))
    )
    assert frame.sequence == int(header.get("seq", 0))
    assert frame.metadata == header.get("metadata", {})
    assert frame.correlation_id == header.get("correlation_id")
    assert (frame.flow_id, frame.flow_origin) == (header.get("flow_id"), header.get("flow_origin"))
    assert frame.payload == (payload[1:] if header.get("compressed") else payload)
    assert decode(*bytewise(data)) == [frame]
    assert encode(frame) == data


@vectors("invalid")
def test_invalid_vectors_are_refused_after_the_frames_before_them(vector):
    decoder = wire.FrameDecoder()
    decoder.feed(wire.PING + bytes.fromhex(vector["frame_hex"]))
    assert decoder.next_frame().name == wire.PING_NAME
    with pytest.raises(zl.ProtocolError):
        decoder.next_frame()


@vectors("compressed")
def test_compressed_vectors(vector):
    packed = bytes.fromhex(vector["packed_hex"])
    plain = unpack(packed, vector["plain_length"])
    assert hashlib.sha256(plain).hexdigest() == vector["plain_sha256"]
    assert pack(plain)[0] == packed[0]
    with pytest.raises(zl.ProtocolError, match="limit"):
        unpack(packed, vector["plain_length"] - 1)


def test_protocol_frames_match_the_vectors():
    known = {v["title"]: bytes.fromhex(v["frame_hex"]) for v in VECTORS["valid"]}
    assert (known["ping"], known["pong"]) == (wire.PING, wire.PONG)
    closing = wire.encode_closing(wire.CloseReason.ServerDrain, "restart")
    assert closing == known["closing: ServerDrain"]
    error = zl.NotFound("no such room", detail="node 7")
    assert wire.encode_error(error, 7) == known["error reply"]
    assert wire.encode_error(zl.ProtocolError("bad payload")) == known["error outside any request"]


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
payloads = st.binary(max_size=80) | st.builds(bytes.__mul__, st.binary(), st.integers(0, 200))
keys = st.text(
    st.characters(min_codepoint=32, max_codepoint=126, exclude_characters="="),
    min_size=1,
    max_size=8,
)


@st.composite
def frames(draw):
    kind = draw(st.sampled_from([wire.SEND, wire.REQUEST, wire.RESPONSE, wire.ERROR]))
    return wire.Frame(
        kind,
        wire.JSON if kind == wire.ERROR else draw(st.integers(0, 3)),
        "" if kind >= wire.RESPONSE else "n" + draw(texts),
        0 if kind == wire.SEND else draw(st.integers(1, 2**64 - 1)),
        draw(payloads),
        draw(st.sampled_from([b"", FLOW])),
        draw(st.dictionaries(keys, texts, max_size=3)),
        draw(st.none() | texts),
        draw(st.booleans()),
    )


@quick
@given(st.lists(frames(), max_size=4), st.lists(st.integers(0, 400), max_size=8), st.booleans())
def test_frames_survive_any_split(sent, cuts, lazily):
    data = b"".join(map(encode, sent))
    edges = [0, *sorted(cuts), len(data) + 400]
    decoder, got = wire.FrameDecoder(), []
    for start, end in itertools.pairwise(edges):
        decoder.feed(data[start:end])
        got.extend(filter(None, [decoder.next_frame()]) if lazily else decoder)
    assert [*got, *decoder] == sent
    assert decoder.buffered == 0


@quick
@given(frames(), st.lists(st.tuples(st.integers(0, 90), st.integers(0, 255)), max_size=3))
def test_damage_raises_nothing_but_protocol_error_however_it_is_split(frame, damage):
    data = bytearray(encode(frame)[:600])
    for at, value in damage:
        data[at % len(data)] = value

    def outcome(chunks):
        decoder, got = wire.FrameDecoder(), []
        try:
            for chunk in chunks:
                decoder.feed(chunk)
                got.extend(decoder)
        except zl.ProtocolError as error:
            got.append(error.message)
        return got

    assert outcome([bytes(data)]) == outcome(bytewise(bytes(data)))


def test_an_oversized_length_is_refused_from_its_prefix_alone():
    with pytest.raises(zl.ProtocolError, match="65537 bytes is over the limit, 65536"):
        decode(b"\x00\x06" + (65537).to_bytes(4))


def test_a_bomb_is_refused_before_allocation():
    bomb = wire.encode_frame(wire.SEND, 0, "a", bytes(10**7), compress=True, max_payload=10**7)
    tracemalloc.start()
    try:
        with pytest.raises(zl.ProtocolError, match="expands to 10000000 bytes"):
            decode(bomb)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "packed",
    [b"\x01a", b"\x80\x01", b"\x40\x05", b"\x40\x05\xff\xff", b"\x40\xff" + pack(bytes(99))[2:]],
)
def test_bad_compressed_payloads_are_refused(packed):
    with pytest.raises(zl.ProtocolError):
        unpack(packed, 1000)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": ""}, "1-255 bytes"),
        ({"name": "값" * 86}, "1-255 bytes"),
        ({"name": "$zlink.x"}, "reserved"),
        ({"name": "\ud800"}, "not valid Unicode"),
        ({"sequence": 1}, "one-way"),
        ({"kind": wire.REQUEST, "sequence": 2**64}, "64 bits"),
        ({"metadata": {"a=b": ""}}, "printable ASCII"),
        ({"metadata": {"a": "x" * 1020}}, "limit is 1024"),
        ({"correlation_id": "x" * 256}, "255 bytes"),
        ({"flow": FLOW.upper()}, "UUIDv7"),
    ],
)
def test_what_a_receiver_would_refuse_is_not_written(change, cause):
    with pytest.raises(zl.ProtocolError, match=cause):
        wire.encode_frame(**{"kind": wire.SEND, "codec": 0, "name": "a", "payload": b"", **change})


@pytest.mark.parametrize("compress", [False, True])
def test_the_payload_limit_holds_for_senders(compress):
    assert decode(wire.encode_frame(wire.SEND, 0, "a", bytes(65536), compress=compress))
    with pytest.raises(zl.CapacityExceeded, match="'a' takes 65537 bytes"):
        wire.encode_frame(wire.SEND, 0, "a", bytes(65537), compress=compress)


def test_long_closing_text_is_cut_between_characters():
    [frame] = decode(wire.encode_closing(wire.CloseReason.IdleTimeout, "값" * 200))
    assert wire.decode_closing(frame.payload) == (wire.CloseReason.IdleTimeout, "값" * 170)


@pytest.mark.parametrize("payload", [b"", b"\2\1\0\0", b"\1\7\0\0", b"\1\1\0\2a", b"\1\1\0\1\xff"])
def test_bad_closing_notices_are_refused(payload):
    with pytest.raises(zl.ProtocolError):
        wire.decode_closing(payload)


@pytest.mark.parametrize(
    ("payload", "kind"),
    [
        (b'{"code":"Rejected","message":"no"}', zl.Rejected),
        (b'{"code":"TooSlow","message":"no"}', zl.InternalFailure),
        (b'{"code":1}', zl.ProtocolError),
        (b"oops", zl.ProtocolError),
    ],
)
def test_error_payloads_become_typed_errors(payload, kind):
    assert type(wire.decode_error(payload)) is kind


def test_codec_numbers_and_content_types_correspond():
    assert [wire.codec_of(name) for name in wire.CONTENT_TYPES] == [0, 1, 2, 3]
    with pytest.raises(zl.ProtocolError, match="text/xml"):
        wire.codec_of("text/xml")
