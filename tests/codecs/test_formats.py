import fractions
import subprocess
import sys

import attrs
import msgpack
import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from google.protobuf.wrappers_pb2 import StringValue

import zlink_trio as zl
from zlink_trio.codecs.base import JSON, MSGPACK, PROTOBUF, RAW
from zlink_trio.testing import cluster


@attrs.frozen
class Chunk:
    data: bytes
    weight: float = 0.0


@attrs.frozen
class Line:
    text: str


class Lines:
    content_type = "text/x-line"

    def supports(self, tp):
        return tp is Line

    def encode(self, value):
        return value.text.encode()

    def decode(self, data, tp):
        return tp(data.decode())


def test_json_is_the_default_and_bytes_are_raw():
    codecs = zl.Codecs()
    assert codecs.for_type(Line) is codecs.for_content(Line, "Application/Problem+JSON; a=b")
    assert codecs.for_type(Line).content_type == JSON
    assert (codecs.for_type(bytes).content_type, codecs.for_type(bytes).encode(b"a")) == (RAW, b"a")


@pytest.mark.parametrize("content_type", ["text/plain", "", RAW, PROTOBUF, MSGPACK])
def test_another_content_type_never_falls_back_to_json(content_type):
    with pytest.raises(zl.ProtocolError, match="is not accepted"):
        zl.Codecs().for_content(Line, content_type)


def test_msgpack_is_chosen_by_type_and_answered_in_kind():
    codecs = zl.Codecs().add_msgpack(Chunk)
    own = codecs.for_type(Chunk)
    assert msgpack.unpackb(own.encode(Chunk(b"\xff"))) == {"data": b"\xff", "weight": 0.0}
    assert codecs.for_type(Line).content_type == JSON
    assert codecs.for_reply(Line, MSGPACK).content_type == MSGPACK
    assert codecs.for_reply(Chunk, JSON).content_type == JSON
    assert codecs.for_reply(Timestamp, MSGPACK).content_type == PROTOBUF


@pytest.mark.parametrize(
    ("payload", "error"),
    [
        (msgpack.packb({"data": "text"}), "data: expected bytes"),
        (msgpack.packb({"data": b"", "weight": float("nan")}), "weight: expected a finite"),
        (b"\xdd\xff\xff\xff\xff", "invalid MessagePack"),
        (b"\x91" * 5000, "invalid MessagePack"),
        (b"\x81\x90\x00", "invalid MessagePack"),
        (b"", "invalid MessagePack"),
    ],
    ids=range(6),
)
def test_msgpack_is_as_strict_as_json(payload, error):
    with pytest.raises(zl.ProtocolError, match=error):
        zl.Codecs().add_msgpack(default=True).for_type(Chunk).decode(payload)


def test_generated_classes_travel_as_protobuf():
    own = zl.Codecs().add_protobuf().for_type(Timestamp)
    assert own.encode(Timestamp(seconds=5)) == b"\x08\x05"
    assert own.decode(b"\x08\x05") == Timestamp(seconds=5)
    with pytest.raises(zl.ProtocolError, match="invalid application/x-protobuf"):
        own.decode(b"\x08")
    with pytest.raises(zl.ProtocolError, match="expected Timestamp"):
        own.encode(StringValue())


def test_an_added_codec_claims_its_types_and_the_last_wins():
    class Other(Lines):
        content_type = "text/x-other"

    codecs = zl.Codecs().add(Lines())
    assert codecs.for_type(Line).encode(Line("é")) == "é".encode()
    assert codecs.for_type(Chunk).content_type == JSON
    assert codecs.add(Other()).for_type(Line).content_type == "text/x-other"
    assert codecs.for_content(Line, "text/x-line").decode(b"a") == Line("a")
    with pytest.raises(zl.ProtocolError, match="invalid text/x-other"):
        codecs.for_type(Line).decode(b"\xff")
    Other.content_type = "text/x\r\nother"
    with pytest.raises(zl.ConfigurationError, match=r"Other\.content_type"):
        codecs.add(Other())


def test_an_added_type_works_at_any_depth():
    half = fractions.Fraction(1, 2)
    codecs = zl.Codecs().add_type(
        fractions.Fraction,
        tuple[int, int],
        encode=lambda f: (f.numerator, f.denominator),
        decode=lambda pair: fractions.Fraction(*pair),
    )
    own = codecs.for_type(dict[str, fractions.Fraction | None])
    assert own.encode({"a": half}) == b'{"a":[1,2]}'
    assert own.decode(b'{"a":[1,2]}') == {"a": half}
    with pytest.raises(zl.ProtocolError, match=r"\['a'\]: expected a valid array of 2"):
        own.decode(b'{"a":[1,0]}')


def test_extras_are_optional_and_name_their_install_command():
    script = """
import sys
sys.modules.update({"msgpack": None, "google.protobuf": None, "httpx": None})
import zlink_trio as zl
from zlink_trio.testing import cluster
codecs = zl.Codecs()
assert codecs.for_type(int).encode(1) == b"1"
for use in (codecs.add_msgpack, codecs.add_protobuf, lambda: zl.http_client):
    try:
        use()
    except zl.ConfigurationError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    for extra in ("msgpack", "protobuf", "http-client"):
        assert f'pip install "zlink-trio[{extra}]"' in printed


async def test_an_http_client_cannot_set_a_field_that_the_constructor_does_not_take():
    @attrs.define
    class User:
        name: str
        admin: bool = attrs.field(init=False, default=False)

    async def sign_up(user: User) -> User:
        return user

    async with cluster(lambda o: o.http().listen(0).map_post("/", sign_up), nodes=1) as nodes:
        reply = await nodes.http.post("/?admin=true", {"name": "eve", "admin": True})
    assert reply.json() == {"name": "eve", "admin": False}
