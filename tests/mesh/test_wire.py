"""Properties of the node-to-node format."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import zlink_trio as zl
from zlink_trio.mesh import wire

FRAMES = st.lists(
    st.tuples(
        st.integers(0, 255),
        st.integers(0, 2**64 - 1),
        st.floats(allow_nan=False),
        st.binary(max_size=40),
        st.binary(max_size=40),
    ),
    max_size=6,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner),
    max_leaves=8,
)


def pack(frames):
    return b"".join(
        wire.pack_header(op, number, seconds, len(head), len(body)) + head + body
        for op, number, seconds, head, body in frames
    )


def test_the_bytes_of_a_frame_are_as_documented():
    batch = bytes.fromhex("10 0700000000000000 0000000000000440 02000000 01000000") + b"hdb"
    assert list(wire.frames(batch)) == [(wire.CHANNEL, 7, 2.5, b"hd", b"b")]


@given(FRAMES)
def test_a_batch_reads_back(frames):
    assert list(wire.frames(pack(frames))) == frames


@given(FRAMES, st.data())
def test_a_cut_batch_gives_whole_frames_and_then_an_error(frames, data):
    batch = pack(frames)
    cut = batch[: data.draw(st.integers(0, len(batch)))]
    read = []
    try:
        read.extend(wire.frames(cut))
    except wire.WireError:
        assert len(pack(read)) < len(cut)
    else:
        assert pack(read) == cut
    assert read == frames[: len(read)]


@given(st.binary(max_size=80) | JSON.map(lambda value: wire.dump(value)[1:-1]))
def test_noise_is_read_faithfully_or_refused(noise):
    with contextlib.suppress(wire.WireError):
        assert pack(wire.frames(noise)) == noise
    with pytest.raises(wire.WireError):
        wire.Hello.decode(wire.MAGIC + b"\x01" + noise)
    with contextlib.suppress(wire.WireError):
        assert isinstance(wire.load_error(noise), zl.FrameworkError)
    with contextlib.suppress(wire.WireError):
        assert isinstance(wire.load_facts(noise), dict)


@given(st.lists(st.text(), min_size=6, max_size=6), st.integers(1, 2**30), JSON)
def test_a_hello_reads_back_even_with_fields_from_a_later_release(texts, limit, fact):
    hello = wire.Hello(*texts, limit, limit, limit, {"fact": fact})
    assert wire.Hello.decode(hello.encode()) == hello
    assert wire.Hello.decode(hello.encode()[:-1] + b',"new"]') == hello


@given(st.sampled_from(zl.ErrorKind), st.text(min_size=1), st.text(), st.booleans())
def test_an_error_reads_back(kind, message, detail, ran):
    error = zl.FrameworkError.of(kind, message, detail=detail, may_have_run=ran)
    back = wire.load_error(wire.dump_error(error))
    assert (type(back), vars(back)) == (type(error), vars(error))
