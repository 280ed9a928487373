"""The command line, on real stores."""

import json
import socket
import sys
import time

import attrs
import httpx
import pytest
import trio

import zlink_trio as zl
from tests.support.hosts import free_port, make_app
from zlink_trio.cli import importing, main
from zlink_trio.locations import layout
from zlink_trio.objects.records import ObjectRecord

LIVE, DEAD = "1" * 32, "2" * 32
ODD = "spot/a b*:{%}\0\x1b[2J방"


def an_object(key, state=None, *, host=None, type="counter"):
    stored = state is not None
    record = ObjectRecord(type, "instance", "m", "g", stored, stored, host, host and "n1", "c")
    return [record.put(key), *([zl.Put(f"state/{key}", state)] if stored else [])]


def commit(url, *puts, deletes=()):
    async def write():
        async with zl.store_from_url(url).open() as store:
            await store.commit({}, puts, deletes)

    trio.run(write)


def contents(url, prefix=""):
    async def read():
        async with zl.store_from_url(url).open() as store:
            return {record.key: record.value for record in await store.scan(prefix, limit=10**6)}

    return trio.run(read)


def populate(url):
    descriptor = layout.Descriptor("mesh", "m", "n1", LIVE, {"endpoint": "tcp://127.0.0.1:7000"})
    commit(
        url,
        layout.meta_put("the-id"),
        zl.Put(layout.lease_key(LIVE), layout.encode(machine="box", pid=7, seconds=15)),
        zl.Put(descriptor.key, descriptor.encode()),
        *an_object("spot/durable", b"live state", host=LIVE),
        *an_object("spot/stateless", host=LIVE, type="lob\x1bby"),
        *an_object("spot/crashed", b"\xff\n\0", host=DEAD),
        *an_object("spot/gone", host=DEAD),
        *an_object(ODD, b"parked"),
    )


STATES = {
    "state/spot/durable": b"live state",
    "state/spot/crashed": b"\xff\n\0",
    f"state/{ODD}": b"parked",
}


@pytest.fixture
def cli(capsys, monkeypatch):
    """``cli(...)`` must succeed and gives stdout; ``cli.fails(...)`` gives the one error line."""
    monkeypatch.delenv("ZLINK_STORE", raising=False)

    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as ended:
            code = ended.code
        return code, *capsys.readouterr()

    def succeeds(*words):
        code, out, succeeds.notes = run(*words)
        assert code == 0, succeeds.notes
        return out

    def fails(*words):
        code, _, errors = run(*words)
        assert code != 0
        [line] = [line for line in errors.splitlines() if "note:" not in line]
        return line

    succeeds.fails = fails
    return succeeds


@pytest.fixture
def exported(cli, tmp_path):
    source, file = f"sqlite:///{tmp_path}/source.db", tmp_path / "backup.jsonl"
    populate(source)
    cli("export", "--store", source, file)
    return file


def test_status_lists_nodes_leases_and_objects(cli, store_url, monkeypatch):
    populate(store_url)
    before = contents(store_url)
    status = json.loads(cli("status", "--store", store_url, "--json"))
    assert [(n["node"], n["endpoint"], n["objects"]) for n in status["nodes"]] == [
        ("n1", "tcp://127.0.0.1:7000", 2)
    ]
    assert [(one["host"], one["machine"]) for one in status["leases"]] == [(LIVE, "box")]
    assert [(o["type"], o["live"], o["stored"], o["lost"]) for o in status["objects"]] == [
        ("counter", 1, 2, 1),
        ("lob\x1bby", 1, 0, 0),
    ]
    monkeypatch.setenv("ZLINK_STORE", store_url)
    text = cli("status")
    assert ["counter", "instance", "m", "1", "2", "1"] in [row.split() for row in text.splitlines()]
    assert "lob\\x1bby" in text
    assert "live state" not in text
    assert contents(store_url) == before


async def test_status_sees_a_running_host_from_another_process(sqlite_url, processes):
    app = make_app(lambda options: options.add_location_store(sqlite_url))
    async with app.running():
        status = processes.python("-m", "zlink_trio", "status", "--store", sqlite_url)
        assert await status.wait() == 0
    assert socket.gethostname() in status.output
    assert " s ago" in status.output


def test_an_unused_store_is_shown_empty_and_is_not_exported(cli, redis_url, tmp_path):
    assert "no host has used" in cli("status", "--store", redis_url)
    assert "check the URL" in cli.fails("export", "--store", redis_url, tmp_path / "out")
    assert contents(redis_url) == {}


def test_a_missing_sqlite_file_is_not_created(cli, tmp_path):
    url = f"sqlite:///{tmp_path}/typo.db"
    assert "no such file" in cli.fails("status", "--store", url)
    assert "no such file" in cli.fails("export", "--store", url, tmp_path / "out")
    assert "No such file" in cli.fails("import", "--store", url, tmp_path / "in")
    assert list(tmp_path.iterdir()) == []


def test_mistakes_are_one_line_without_the_password(cli, monkeypatch):
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    lines = {
        "refused": cli.fails("status", "--store", url),
        "--store": cli.fails("status"),
        "unrecognized": cli.fails("status", "--store", url, url),
        "No such file": cli.fails("import", "--store", url, url),
        "only inside its process": cli.fails("status", "--store", "memory://"),
        "sqlite:///file": cli.fails("status", "--store", "store.db"),
        "0 to 65535": cli.fails("demo", "--port", "70000"),
        "COMMAND": cli.fails(),
    }
    monkeypatch.delitem(sys.modules, "zlink_trio.locations.redis")
    monkeypatch.setitem(sys.modules, "hiredis", None)
    lines["pip install 'zlink-trio[redis]'"] = cli.fails("status", "--store", url)
    for expected, line in lines.items():
        assert expected in line
        assert "hunter2" not in line


def test_a_store_in_a_newer_format_is_refused(cli, sqlite_url, exported):
    commit(sqlite_url, zl.Put("meta", b'{"format": 2}'))
    for words in (["status"], ["export", exported, "--overwrite"], ["import", exported]):
        assert "upgrade zlink-trio" in cli.fails(*words, "--store", sqlite_url)
    assert list(contents(sqlite_url)) == ["meta"]


def test_stored_objects_move_between_stores_without_their_owners(cli, exported, store_url):
    assert "2 objects had nothing stored" in cli.notes
    assert exported.stat().st_mode & 0o077 == 0
    assert "Imported 3 objects" in cli("import", "--store", store_url, exported)
    assert contents(store_url, "state/") == STATES
    records = map(json.loads, contents(store_url, "object/").values())
    assert [(r["host"], r["node"], r["generation"]) for r in records] == [(None, None, "g")] * 3
    assert "3 already there" in cli("import", "--store", store_url, exported)


def test_many_and_large_objects_go_there_and_back(cli, sqlite_url, redis_url, tmp_path):
    puts = [put for n in range(1200) for put in an_object(f"actor/{n}", b"%d" % n)]
    commit(sqlite_url, layout.meta_put("id"), *puts, *an_object("actor/5x", bytes(17 << 20)))
    cli("export", "--store", sqlite_url, tmp_path / "a")
    cli("import", "--store", redis_url, tmp_path / "a")
    cli("export", "--store", redis_url, tmp_path / "b")
    first, second = ((tmp_path / name).read_bytes().splitlines()[1:] for name in "ab")
    assert (len(first), first == second) == (1202, True)


def test_export_keeps_an_existing_file_and_names_what_it_cannot_read(cli, exported, sqlite_url):
    populate(sqlite_url)
    commit(sqlite_url, zl.Put("object/spot/bad", b"{"), deletes=["state/spot/crashed"])
    before = exported.read_bytes()
    assert "--overwrite" in cli.fails("export", "--store", sqlite_url, exported)
    assert exported.read_bytes() == before
    line = cli.fails("export", "--store", sqlite_url, exported, "--overwrite")
    assert "spot 'bad', spot 'crashed'" in line
    assert json.loads(exported.read_bytes().splitlines()[-1])["objects"] == 2


def test_import_overwrites_only_when_told_and_never_a_live_object(cli, exported, sqlite_url):
    command = ("import", "--store", sqlite_url, exported)
    lease = zl.Put(layout.lease_key(LIVE), b"")
    commit(
        sqlite_url, lease, *an_object("spot/durable", b"new", host=LIVE), *an_object(ODD, b"new")
    )
    before = contents(sqlite_url)
    assert "running hosts own spot 'durable'" in cli.fails(*command, "--overwrite")
    assert contents(sqlite_url) == before
    assert "1 kept as they were; 1 live and skipped" in cli(*command, "--skip-existing")
    commit(sqlite_url, deletes=[lease.key])
    assert "--skip-existing or --overwrite" in cli.fails(*command)
    assert list(contents(sqlite_url, "state/").values()).count(b"new") == 2
    assert "2 replaced; 1 already there" in cli(*command, "--overwrite")
    assert contents(sqlite_url, "state/") == STATES
    assert list(contents(sqlite_url, "evicted/")) == [f"evicted/{LIVE}"]


def test_an_object_that_wakes_during_an_import_is_left_alone(
    cli, exported, sqlite_url, monkeypatch
):
    async def look_then_wake(self, batch):
        looks.append(await look(self, batch))
        if len(looks) == 2:
            lease = zl.Put(layout.lease_key(LIVE), b"")
            await self._store.commit({}, [lease, *an_object(ODD, b"new", host=LIVE)])
        return looks[-1]

    look, looks = importing.Importer._look, []
    monkeypatch.setattr(importing.Importer, "_look", look_then_wake)
    assert "hosts are using" in cli.fails("import", "--store", sqlite_url, exported, "--overwrite")
    assert contents(sqlite_url, "state/") == {f"state/{ODD}": b"new"}


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda data: data[:-20], "truncated"),
        (lambda data: b"".join(data.splitlines(keepends=True)[:-1]), "truncated"),
        (lambda data: data.replace(b'"format":1', b'"format":2', 1), "upgrade zlink-trio"),
        (lambda data: data.replace(b"crashed", b"crushed"), "checksum"),
        (lambda data: data.replace(b'"state"', b'"stake"'), "damaged at line 2"),
        (lambda data: data + data, "goes on after"),
        (lambda data: b"", "not a file that"),
        (lambda data: b"SQLite format 3\0", "not a file that"),
    ],
)
def test_a_spoiled_file_imports_nothing(cli, exported, sqlite_file, spoil, complaint):
    exported.write_bytes(spoil(exported.read_bytes()))
    assert complaint in cli.fails("import", "--store", sqlite_file.url, exported)
    assert not sqlite_file.path.exists()


def test_a_file_saved_on_windows_imports(cli, exported, sqlite_url):
    exported.write_bytes(b"\xef\xbb\xbf" + exported.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    cli("import", "--store", sqlite_url, exported)
    assert contents(sqlite_url, "state/") == STATES


def test_state_that_expires_keeps_its_deadline(cli, sqlite_url, redis_server, tmp_path):
    commit(sqlite_url, layout.meta_put("id"))
    for key, left in (("actor/soon", 600), ("actor/past", -1)):
        record, state = an_object(key, b"{}")
        value = json.dumps(json.loads(record.value) | {"expires": time.time() + left})
        commit(sqlite_url, zl.Put(record.key, value.encode()), state)
    cli("export", "--store", sqlite_url, tmp_path / "out")
    command = ("import", "--store", redis_server.url, tmp_path / "out")
    assert "Imported 1 object " in cli(*command)
    for prefix in ("object", "state"):
        assert 400 < int(redis_server.command("TTL", f"zlink:r:{prefix}/actor/soon")) <= 600
    assert "1 already there" in cli(*command)


@attrs.define
class Visits:
    count: int = 0


class Hall(zl.Spot):
    state: Visits

    def on_actor_join(self, actor_id: str) -> int:
        self.state.count += 1
        return self.state.count


class Guest(zl.Actor):
    pass


def test_matchmaking_finds_an_imported_room(cli, tmp_path):
    async def visit(url, guest):
        def configure(options):
            options.add_location_store(url)
            mesh = options.add_route_mesh("m")
            mesh.add_spot_factory("hall", Hall).add_actor_factory("guest", Guest)

        async with make_app(configure).running() as app:
            actors = app.get(zl.ActorManager)
            await actors.create("guest", guest)
            return await actors.join(guest, zl.Join.any("hall", key="eu"), reply=int)

    old, new = (f"sqlite:///{tmp_path}/{name}.db" for name in ("old", "new"))
    assert [trio.run(visit, old, guest) for guest in "ab"] == [1, 2]
    cli("export", "--store", old, tmp_path / "out")
    cli("import", "--store", new, tmp_path / "out")
    assert trio.run(visit, new, "c") == 3


async def test_a_counter_moves_from_sqlite_to_redis(sqlite_url, redis_url, processes, tmp_path):
    async def command(*words):
        process = processes.python("-m", "zlink_trio", *words)
        assert await process.wait() == 0
        return process.output

    async def add_on(url):
        port = free_port()
        node = processes.example("counter.py", "--http", port, "--store", url, "--durable")
        await node.wait_for_http(f"http://127.0.0.1:{port}/ready")
        async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
            reply = await client.post(f"http://127.0.0.1:{port}/counters/a", json={"amount": 5})
        status = json.loads(await command("status", "--store", url, "--json"))
        assert [one["objects"] for one in status["nodes"]] == [1]
        assert await node.stop() == 0
        return reply.json()["total"]

    assert await add_on(sqlite_url) == 5
    await command("export", "--store", sqlite_url, tmp_path / "out")
    await command("import", "--store", redis_url, tmp_path / "out")
    assert await add_on(redis_url) == 10


@pytest.mark.parametrize("suffix", ["", "-wal"])
def test_an_export_never_replaces_its_own_store(cli, tmp_path, suffix):
    url = f"sqlite:///{tmp_path}/game.db"
    populate(url)
    line = cli.fails("export", "--store", url, f"{tmp_path}/./game.db{suffix}", "--overwrite")
    assert "part of the store itself" in line
    assert contents(url, "state/") == STATES


async def test_a_name_that_the_terminal_cannot_show_is_escaped(processes, tmp_path):
    url = f"sqlite:///{tmp_path}/방.db"
    await trio.to_thread.run_sync(populate, url)
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    process = processes.python("-m", "zlink_trio", "status", "--store", url, env=ascii_only)
    assert await process.wait() == 0
    assert r"\ubc29.db" in process.output
