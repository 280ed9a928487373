"""Every release opens the stores of earlier ones, and leaves those of later ones alone."""

import contextlib
import json
import sqlite3
from pathlib import Path

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.deploys import archive

FORMAT_1 = Path(__file__).with_name("format-1.sql")
_LAST_VERSION = "SELECT last FROM zlink_version"
SPOTS = {"parked/é": 1, "unloaded": 2, "crashed": 3, "instance": 4}
ACTORS = {"parked/é": 1, "unloaded": 2, "crashed": 3}


# These know fewer fields than the classes that wrote the store.
@attrs.frozen
class Item:
    name: str


@attrs.define
class Chest:
    coins: int = 0
    items: list[Item] = attrs.Factory(list)


@attrs.frozen
class Sight:
    chest: Chest
    timers: list[str] = attrs.Factory(list)
    key: str | None = None
    locked: bool = False


@attrs.frozen
class Look(zl.Request[Sight]):
    pass


class Keeper(zl.Actor):
    state: Chest


class Lobby(zl.EntrySpot):
    @zl.actor_handler
    def look(self, keeper: Keeper, request: Look) -> Sight:
        return Sight(keeper.state)


class Vault(zl.Spot):
    state: Chest
    state_version = 2

    def __init__(self):
        self.rung = set()

    @zl.handler
    def look(self, request: Look) -> Sight:
        return Sight(self.state, sorted(self.rung), self.context.key, self.context.locked)

    @zl.timer(0.01)
    def declared(self):
        self.rung.add("declared")

    def ring(self, tick: zl.Tick):
        self.rung.add(tick.name)


@pytest.fixture(params=["sqlite", "redis"])
def url(request, sqlite_file):
    """A store with the fixture's records, put there without the help of the code under test."""
    sqlite_file.execute(FORMAT_1.read_text(encoding="utf-8"))
    # What expires, such as the crashed host's lease, has done so, whatever this clock says.
    sqlite_file.execute("UPDATE zlink_records SET expires = 1 WHERE expires IS NOT NULL")
    if request.param == "sqlite":
        return sqlite_file.url
    url, redis = map(request.getfixturevalue, ("redis_url", "shared_redis"))
    prefix = url.partition("prefix=")[2]
    with contextlib.closing(sqlite3.connect(sqlite_file.path)) as database:
        lasting = "SELECT key, version, value FROM zlink_records WHERE expires IS NULL"
        for key, version, value in database.execute(lasting):
            redis.command("SET", f"{prefix}r:{key.decode()}", f"{version:016}{value.decode()}")
            redis.command("ZADD", f"{prefix}index", 0, key.decode())
        redis.command("SET", f"{prefix}version", *next(database.execute(_LAST_VERSION)))
    return url


@pytest.fixture
async def store(url):
    async with (store := zl.store_from_url(url)).open():
        yield store


async def test_format_1_opens(url, store):
    async with (app := archive.host(url, Vault, Keeper, Lobby)).running():
        spots, actors = app.get(zl.SpotClient), app.get(zl.ActorClient)
        listed = (await app.get(zl.LocationQuery).spots()).items
        assert {ref.id for ref in listed} == {*SPOTS, "open"}
        for name, coins in SPOTS.items():
            with trio.fail_after(60):
                while len((sight := await spots.request(name, Look())).timers) < 2:
                    await trio.sleep(0.01)
            pooled = name != "instance"
            chest = Chest(coins, [Item("Säbel")])
            assert sight == Sight(chest, ["often", "once"], "eu" if pooled else None, pooled)
        for name, coins in ACTORS.items():
            assert (await actors.request(name, Look())).chest == Chest(coins, [Item("Säbel")])
        assert await app.get(zl.SpotManager).find("lost") is None
        assert any(record.key.endswith("/open") for record in await store.scan("seats/"))

    for namespace, objects in (("spot", SPOTS), ("actor", ACTORS)):
        for name, coins in objects.items():
            (image,) = await store.read([f"state/{namespace}/{name}"])
            assert json.loads(image.value.partition(b"\n")[2]) == attrs.asdict(archive.chest(coins))


async def make_newer(store, key):
    (record,) = await store.read([key])
    await store.commit({}, [zl.Put(key, record.value.replace(b'"format":1', b'"format":2', 1))])


async def test_a_store_in_a_newer_format_is_refused_untouched(url, store):
    await make_newer(store, "meta")
    before = await store.scan("")
    with pytest.raises(zl.ConfigurationError, match="has format 2, and this release reads"):
        async with archive.host(url, Vault, Keeper, Lobby).running():
            pass
    assert await store.scan("") == before


@pytest.mark.parametrize("prefix", ["object", "state"])
async def test_a_record_in_a_newer_format_is_refused_untouched(prefix, url, store):
    keys = ["object/spot/unloaded", "state/spot/unloaded"]
    await make_newer(store, f"{prefix}/spot/unloaded")
    before = await store.read(keys)
    async with (app := archive.host(url, Vault, Keeper, Lobby)).running():
        with pytest.raises(zl.DataLost, match="stored in format 2, and this release reads 1"):
            await app.get(zl.SpotClient).request("unloaded", Look())
        with pytest.raises(zl.DataLost):
            await app.get(zl.SpotManager).get_or_create("durable", "unloaded")
        assert (await app.get(zl.SpotClient).request("instance", Look())).chest.coins == 4
    assert await store.read(keys) == before
