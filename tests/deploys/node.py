"""The room node that the tests with real processes run, and its messages.

A test names a step and a process in the file ``trap-<node>``. When this node reaches that step it
kills that process, which may be itself. Steps are callbacks, or calls of a wrapped store.
"""

import argparse
import contextlib
import os
import signal
import time
from pathlib import Path

import attrs
import trio

import zlink_trio as zl


@attrs.frozen
class Entry:
    """One write, as its log has it."""

    log: str
    position: int
    writer: str
    number: int
    node: str


@attrs.frozen
class Write(zl.Request[Entry]):
    writer: str
    number: int


@attrs.frozen
class Contents:
    entries: list[Entry]
    node: str
    instance: int
    seats: list[str]


@attrs.frozen
class Read(zl.Request[Contents]):
    pass


@attrs.frozen
class Echo(zl.Request[int]):
    number: int


@attrs.frozen
class Beat:
    log: str
    node: str
    at: float


@attrs.define
class Log:
    writes: list[str] = attrs.Factory(list)


@attrs.frozen
class Trap:
    path: Path

    def reach(self, step):
        with contextlib.suppress(FileNotFoundError):
            armed, victim = self.path.read_text().split(":")
            if armed == step:
                self.path.unlink()
                os.kill(int(victim), signal.SIGKILL)


class TrappedStore:
    def __init__(self, store, trap):
        self._store = store
        self._trap = trap

    def __getattr__(self, name):
        return getattr(self._store, name)

    async def commit(self, expect, puts=(), deletes=()):
        switch = any(put.key.startswith("object/") and expect.get(put.key) for put in puts)
        if switch:
            self._trap.reach("before the switch")
        version = await self._store.commit(expect, puts, deletes)
        if switch:
            self._trap.reach("after the switch")
        return version


def append(owner, write):
    node = owner.context.ref.node
    owner.state.writes.append(f"{write.writer} {write.number} {node}")
    return Entry(owner.context.id, len(owner.state.writes) - 1, write.writer, write.number, node)


def contents(owner, seats=()):
    entries = [
        Entry(owner.context.id, position, writer, int(number), node)
        for position, (writer, number, node) in enumerate(map(str.split, owner.state.writes))
    ]
    return Contents(entries, owner.context.ref.node, id(owner), list(seats))


class Player(zl.Actor):
    state: Log

    def __init__(self, trap: Trap):
        trap.reach("building the actor")


class Serving:
    @zl.actor_handler(client=True)
    def write_own(self, player: Player, write: Write) -> Entry:
        player.context.push(entry := append(player, write))
        return entry

    @zl.actor_handler
    def read_own(self, player: Player, request: Read) -> Contents:
        return contents(player, filter(None, [player.context.spot_id]))


class Lobby(Serving, zl.EntrySpot):
    pass


class Room(Serving, zl.Spot):
    state: Log

    def __init__(self, trap: Trap, channels: zl.ChannelClient):
        self._trap = trap
        self._channels = channels

    @zl.handler
    def write(self, write: Write) -> Entry:
        self.context.broadcast(entry := append(self, write))
        return entry

    @zl.handler
    def read(self, request: Read) -> Contents:
        return contents(self, self.context.actors)

    @zl.timer(0.1)
    async def beat(self):
        beat = Beat(self.context.id, self.context.ref.node, time.time())
        await self._channels.send("witness", beat)

    def on_create(self):
        if self.context.id.startswith("silent"):
            self.context.cancel_timer("beat")

    def on_initialize(self):
        self._trap.reach("building the room")

    def on_closing(self):
        self._trap.reach("closing")

    def on_actor_join(self, actor_id: str):
        self._trap.reach("admitting")

    def on_actor_joined(self, player: Player):
        self._trap.reach("joined")

    def on_actor_left(self, player: Player):
        self._trap.reach("left")


async def echo(request: Echo) -> int:
    return request.number


def main():
    cli = argparse.ArgumentParser()
    cli.add_argument("name")
    cli.add_argument("store")
    cli.add_argument("--lease", type=float)
    cli.add_argument("--peer-timeout", type=float)
    args = cli.parse_args()
    trap = Trap(Path(f"trap-{args.name}"))
    app = zl.App()

    @app.add_zlink_framework
    def configure(options):
        store = TrappedStore(zl.store_from_url(args.store), trap)
        options.add_location_store(store, lease=args.lease, poll_interval=0.1)
        options.services().add_singleton(Trap, trap)
        options.messaging().probe_interval = args.peer_timeout / 5
        options.messaging().peer_timeout = args.peer_timeout
        mesh = options.add_route_mesh("m").listen().set_routing_id(args.name)
        mesh.channel("echo").server().add_handler(echo)
        mesh.channel("witness").client()
        mesh.add_entry_spot(Lobby)
        for kind in ("memory", "durable"):
            mesh.add_spot_factory(kind, Room, durable=kind == "durable")
            mesh.add_actor_factory(kind, Player, durable=kind == "durable")

    raise SystemExit(trio.run(app.run))


if __name__ == "__main__":
    main()
