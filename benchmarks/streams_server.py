"""Our side, with default settings: ``python -m benchmarks.streams_server --listen URL``."""

from __future__ import annotations

import argparse

import attrs
import trio

import zlink_trio as zl


@attrs.frozen
class Login(zl.Request[None]):
    name: str


@attrs.frozen
class Enter(zl.Request[None]):
    room: str
    ticking: bool


@attrs.frozen
class Say:
    text: str


@attrs.frozen
class Said:
    name: str
    text: str
    line: int


@attrs.frozen
class Echo(zl.Request[Said]):
    text: str


class Member(zl.Actor):
    lines = 0


class Lobby(zl.EntrySpot):
    def __init__(self, spots: zl.SpotManager) -> None:
        self._spots = spots

    @zl.actor_handler(client=True)
    async def enter(self, member: Member, request: Enter) -> zl.Join[None]:
        await self._spots.get_or_create("ticker" if request.ticking else "room", request.room)
        return zl.Join(request.room, request)

    @zl.actor_handler(client=True)
    def echo(self, member: Member, request: Echo) -> Said:
        member.lines += 1
        return Said(member.context.id, request.text, member.lines)


class Room(zl.Spot):
    lines = 0

    def on_actor_join(self, actor_id: str, request: Enter) -> None:
        pass

    @zl.actor_handler(client=True)
    def say(self, member: Member, message: Say) -> None:
        self.lines += 1
        self.context.broadcast(Said(member.context.id, message.text, self.lines))


class Ticker(Room):
    def say(self, member: Member, message: Say) -> None:
        self.text = message.text
        self.context.start_timer("tick", self.tick, period=0.05)

    def tick(self) -> None:
        self.lines += 1
        self.context.broadcast(Said("clock", self.text, self.lines))


class Gateway(zl.Session):
    def __init__(self, actors: zl.ActorManager) -> None:
        self._actors = actors

    @zl.handler
    async def login(self, request: Login) -> None:
        member = await self._actors.get_or_create("member", request.name)
        await self.context.bind(member.ref)


def configure(options: zl.Options) -> None:
    cli = argparse.ArgumentParser()
    cli.add_argument("--listen", help="leave out for a node with rooms alone")
    cli.add_argument("--pem", help="the key and certificate for tls:// and wss://")
    cli.add_argument("--store")
    cli.add_argument("--gateway", action="store_true", help="host no rooms")
    args = cli.parse_args()
    if args.store:
        options.add_location_store(args.store)
    mesh = options.add_route_mesh("bench").listen()
    if not args.gateway:
        mesh.add_entry_spot(Lobby)
        mesh.add_spot_factory("room", Room)
        mesh.add_spot_factory("ticker", Ticker)
        mesh.add_actor_factory("member", Member)
    if args.listen:
        node = options.add_stream_node("edge").listen(args.listen).session(Gateway)
        if args.pem:
            node.configure_tls(certificate_file=args.pem, private_key_file=args.pem)


async def main() -> None:
    app = zl.App()
    app.add_zlink_framework(configure)
    async with trio.open_nursery() as nursery:
        await nursery.start(app.run)
        print("serving")


if __name__ == "__main__":
    trio.run(main)
