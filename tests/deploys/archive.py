"""Makes a store for later releases to open: ``python -m tests.deploys.archive FILE.sql``.

Run it once for each new stored format. The dump of an earlier format is never made again.
"""

import contextlib
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest import mock

import attrs
import trio

import zlink_trio as zl
from tests.support.hosts import make_app


@attrs.frozen
class Item:
    name: str
    rune: str


@attrs.define
class Chest:
    coins: int = 0
    items: list[Item] = attrs.Factory(list)
    motto: str = ""


@attrs.frozen
class Fill(zl.Request[None]):
    coins: int


def chest(coins):
    return Chest(coins, [Item("Säbel", "ᚠ")], "first\nline")


class Keeper(zl.Actor):
    state: Chest


class Lobby(zl.EntrySpot):
    @zl.actor_handler
    def fill(self, keeper: Keeper, request: Fill) -> None:
        keeper.state = chest(request.coins)


class Vault(zl.Spot):
    state: Chest
    state_version = 2

    @zl.handler
    def fill(self, request: Fill) -> None:
        self.state = chest(request.coins)
        self.context.cancel_timer("declared")
        with mock.patch("time.time", return_value=1e9):  # Stored as overdue, on any clock.
            self.context.start_timer("once", self.ring, delay=60)
        self.context.start_timer("often", self.ring, period=0.05, stop_on_error=True)
        if self.context.key:
            self.context.lock()

    @zl.timer(0.01)
    def declared(self):
        pass

    def ring(self):
        pass


def host(url, vault=Vault, keeper=Keeper, lobby=Lobby):
    def configure(options):
        options.add_location_store(url)
        mesh = options.add_route_mesh("m").listen().add_entry_spot(lobby)
        mesh.add_instance_spot_factory("instance", vault)
        for kind in ("parked", "durable"):
            mesh.add_spot_factory(kind, vault, durable=kind == "durable")
            mesh.add_actor_factory(kind, keeper, durable=kind == "durable")

    return make_app(configure)


async def fill(app, kind, name, coins):
    await app.get(zl.SpotManager).create(kind, spot_id=name, key="eu")
    await app.get(zl.SpotClient).request(name, Fill(coins))
    await app.get(zl.ActorManager).create(kind, name)
    await app.get(zl.ActorClient).request(name, Fill(coins))


async def dump(path):
    async with (app := host(f"sqlite:///{path}")).running():
        await fill(app, "parked", "parked/é", 1)
        await fill(app, "durable", "unloaded", 2)
        await app.get(zl.SpotClient).request("instance", Fill(4), activate="instance")
        await app.get(zl.SpotManager).create("parked", spot_id="open", key="eu")
    async with (app := host(f"sqlite:///{path}")).running():
        await fill(app, "durable", "crashed", 3)
        await fill(app, "parked", "lost", 5)
        # Taken while the host runs, so it holds what a crash would leave.
        with contextlib.closing(sqlite3.connect(path)) as database:
            return "\n".join(database.iterdump()) + "\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        text = trio.run(dump, Path(folder) / "store.db")
    with open(sys.argv[1], "x", encoding="utf-8") as file:
        file.write(text)
