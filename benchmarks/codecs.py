"""Decoding a nested message and encoding it again, in one process."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import attrs
import orjson

import zlink_trio as zl
from benchmarks.harness import Peer, Row, Run, Sample

Pair = tuple[Callable[[bytes], Any], Callable[[Any], bytes], bytes]


@attrs.frozen
class Player:
    name: str
    level: int
    score: float
    ready: bool
    tags: list[str]


@attrs.frozen
class Match:
    title: str
    players: list[Player]


def match_of(size: int) -> Match:
    """A match whose JSON is about ``size`` bytes."""
    players = [
        Player(f"player{n:05}", n % 100, n % 1000 + 0.5, n % 2 == 0, ["eu", "pro"])
        for n in range(max(1, size // 80))
    ]
    return Match("final", players)


def as_json(match: Match) -> bytes:
    return orjson.dumps(attrs.asdict(match))


def ours(content_type: str, match: Match) -> Pair:
    codec = zl.Codecs().add_msgpack().for_content(Match, content_type)
    return codec.decode, codec.encode, codec.encode(match)


def protobuf(match: Match) -> Pair:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="match.proto", syntax="proto3")
    player, outer = file.message_type.add(name="Player"), file.message_type.add(name="Match")
    types = (field.TYPE_STRING, field.TYPE_INT64, field.TYPE_DOUBLE, field.TYPE_BOOL)
    for number, (name, kind) in enumerate(zip(attrs.fields_dict(Player), types, strict=False), 1):
        player.field.add(name=name, number=number, type=kind)
    player.field.add(name="tags", number=5, type=field.TYPE_STRING, label=field.LABEL_REPEATED)
    outer.field.add(name="title", number=1, type=field.TYPE_STRING)
    outer.field.add(name="players", number=2, type_name="Player", label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    cls = message_factory.GetMessageClass(pool.FindMessageTypeByName("Match"))
    codec = zl.Codecs().for_type(cls)
    return codec.decode, codec.encode, codec.encode(cls(**attrs.asdict(match)))


def with_msgspec(match: Match) -> Pair:
    import msgspec

    fields = [("name", str), ("level", int), ("score", float), ("ready", bool), ("tags", list[str])]
    player: Any = msgspec.defstruct("Player", fields, frozen=True)
    outer = msgspec.defstruct("Match", [("title", str), ("players", list[player])], frozen=True)
    return msgspec.json.Decoder(outer).decode, msgspec.json.Encoder().encode, as_json(match)


def with_pydantic(match: Match) -> Pair:
    import pydantic

    fields: Any = dict(name=str, level=int, score=float, ready=bool, tags=list[str])  # noqa: C408
    player: Any = pydantic.create_model("Player", **fields)
    adapter = pydantic.TypeAdapter(pydantic.create_model("Match", title=str, players=list[player]))
    return adapter.validate_json, adapter.dump_json, as_json(match)


def with_cattrs(match: Match) -> Pair:
    from cattrs.preconf.orjson import make_converter

    converter = make_converter(detailed_validation=False)
    read, write = converter.get_structure_hook(Match), converter.get_unstructure_hook(Match)
    return (
        lambda payload: read(orjson.loads(payload), Match),
        lambda value: orjson.dumps(write(value)),
        as_json(match),
    )


def round_trips(prepare: Callable[[Match], Pair], size: int, run: Run) -> Sample:
    decode, encode, payload = prepare(match_of(size))
    batch, count, started = range(max(1, 100_000 // size)), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < run.seconds / 4:
        for _ in batch:
            encode(decode(payload))
        count += len(batch)
    return Sample(count / elapsed)


FORMATS: dict[str, tuple[Callable[[Match], Pair], dict[str, Callable[[Match], Pair]]]] = {
    "JSON": (
        functools.partial(ours, "application/json"),
        {"msgspec": with_msgspec, "pydantic": with_pydantic, "cattrs, unchecked": with_cattrs},
    ),
    "MessagePack": (functools.partial(ours, "application/x-msgpack"), {}),
    "Protobuf": (protobuf, {}),
}

ROWS = [
    Row(
        f"{name} {label}",
        functools.partial(round_trips, prepare, size),
        [Peer(peer, functools.partial(round_trips, how, size)) for peer, how in peers.items()],
        unit="round trips/s",
    )
    for name, (prepare, peers) in FORMATS.items()
    for label, size in (("100 B", 100), ("4 KiB", 4096), ("1 MiB", 2**20))
]
