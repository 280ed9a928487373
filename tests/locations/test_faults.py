"""SQLite and Redis when they are shared, busy, full, paused, restarted or gone."""

import contextlib
import gc
import os
import resource
import signal
import sqlite3
import sys
import threading
import traceback
from pathlib import Path

import pytest
import trio
import trustme

import zlink_trio as zl
from tests.support.hosts import free_port, make_app, until
from tests.support.stores import RedisServer
from zlink_trio import ABSENT, Put
from zlink_trio.locations import batching
from zlink_trio.locations.store import URGENT

SECRET = "hunter2-xyzzy"

COUNT = """
    import sys, trio, zlink_trio as zl

    async def main(url, adds):
        async with zl.store_from_url(url).open() as store:
            while adds:
                [old] = await store.read(["n"])
                new = zl.Put("n", b"%d" % (int(old.value) + 1 if old else 1))
                if await store.commit({"n": old.version if old else 0}, [new]):
                    adds -= 1

    trio.run(main, sys.argv[1], int(sys.argv[2]))
"""

HOG = """
    import itertools, sys, trio, zlink_trio as zl

    async def main(url):
        async with zl.store_from_url(url).open() as store:
            for n in itertools.count():
                await store.commit({}, [zl.Put(f"hog/{i}", b"%d" % n) for i in range(1500)])
                print("wrote", n)

    trio.run(main, sys.argv[1])
"""


def opened(url):
    return zl.store_from_url(url).open()


async def refusal(call):
    with pytest.raises(zl.Unavailable) as caught:
        await call
    return caught.value


async def failed_start(url):
    return await refusal(make_app(lambda options: options.add_location_store(url)).run())


async def eventually(call):
    with trio.fail_after(30):
        while True:
            with contextlib.suppress(zl.Unavailable):
                return await call()
            await trio.sleep(0.01)


def sqlite_processes(parent):
    """The pids of the SQLite processes that ``parent`` started."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            ppid = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            if ppid == parent and b"sqlite_worker" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def watch_exchanges(store, monkeypatch):
    """The list of every batch that the store sends from now on."""
    batches, take = [], store._take_batch
    monkeypatch.setattr(store, "_take_batch", lambda: batches.append(take()) or batches[-1])
    return batches


async def test_processes_that_start_together_lose_no_update(store_url, processes):
    for process in [processes.script(COUNT, store_url, 40) for _ in range(3)]:
        assert await process.wait() == 0
    async with opened(store_url) as store:
        assert (await store.read(["n"]))[0].value == b"120"


async def test_hosts_that_start_together_agree_on_one_identity(store_url):
    apps = [make_app(lambda options: options.add_location_store(store_url)) for _ in range(6)]

    async def serve(app):
        async with app.running():
            identities.append(app._options._locations.store_id)

    identities = []
    async with trio.open_nursery() as nursery:
        for app in apps:
            nursery.start_soon(serve, app)
    assert identities == [identities[0]] * 6
    async with opened(store_url) as store:
        assert [record.key for record in await store.scan("")] == ["meta"]


async def test_waiting_calls_share_an_exchange(store_url, monkeypatch):
    async with opened(store_url) as store:
        batches = watch_exchanges(store, monkeypatch)
        async with trio.open_nursery() as nursery:
            for n in range(100):
                nursery.start_soon(store.commit, {str(n): ABSENT}, [Put(str(n), b"")])
                nursery.start_soon(store.read, [str(n)])
    assert [len(batch) for batch in batches] == [200]


async def test_a_renewal_overtakes_bulk_writes(store_url):
    async def write(key, value, urgent):
        URGENT.set(urgent)
        await store.commit({}, [Put(key, value)])
        order.append(key)

    order, large = [], bytes(3 << 20)
    async with opened(store_url) as store, trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(write, "bulk", large, False)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        nursery.start_soon(write, "lease", b"", True)
    assert order.index("lease") <= 2


async def test_calls_past_the_limits_are_refused_at_once(sqlite_url, monkeypatch):
    monkeypatch.setattr(batching, "MAX_WAITING", 0)
    async with opened(sqlite_url) as store:
        with pytest.raises(zl.CapacityExceeded, match="256 MiB"):
            await store.commit({}, [Put("a", bytes(1 << 20))] * 257)
        assert "waiting already" in str(await refusal(store.read(["a"])))
    assert "not open" in str(await refusal(store.read(["a"])))


async def test_a_store_that_refuses_writes_still_reads(own_store):
    async with opened(own_store.url) as store:
        version = await store.commit({}, [Put("a", b"1")])
        with own_store.refusing_writes():
            error = await refusal(store.commit({}, [Put("b", b"")], ["a"]))
            assert (error.may_have_run, error.message) == (
                False,
                "the location store is unavailable",
            )
            assert await store.scan("") == [zl.Record("a", b"1", version)]
            assert await store.commit({"a": version}, deletes=["a"])
        assert await store.commit({}, [Put("b", b"")])


async def test_a_full_disk_fails_only_the_write_that_does_not_fit(sqlite_url):
    async def too_large():
        errors.append(await refusal(store.commit({}, [Put("large", bytes(2 << 20))])))

    errors = []
    async with opened(sqlite_url) as store:
        [worker] = sqlite_processes(os.getpid())
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(too_large)
            for n in range(10):
                nursery.start_soon(store.commit, {}, [Put(str(n), b"")])
        assert [record.key for record in await store.scan("")] == list("0123456789")
    assert [error.may_have_run for error in errors] == [False]


async def test_a_paused_or_killed_host_never_holds_the_sqlite_lock(sqlite_url, processes):
    hog = processes.script(HOG, sqlite_url)
    await hog.wait_for_output("wrote 0")
    [worker] = sqlite_processes(hog.pid)
    async with opened(sqlite_url) as store:
        for n in range(15):
            os.killpg(hog.pid, signal.SIGSTOP)
            assert await store.commit({}, [Put("other", b"")])
            os.killpg(hog.pid, signal.SIGCONT)
            await trio.sleep(0.003 * n)
        await hog.kill()
        assert await store.commit({}, [Put("other", b"")])
        assert len({record.value for record in await store.scan("hog/", limit=2000)}) == 1

    def worker_ended():
        with contextlib.suppress(OSError):
            return not Path(f"/proc/{worker}/cmdline").read_bytes()
        return True

    await until(worker_ended)


async def test_the_sqlite_process_outlasts_sigterm_and_is_replaced_if_killed(sqlite_url):
    async with opened(sqlite_url) as store:
        [worker] = sqlite_processes(os.getpid())
        os.kill(worker, signal.SIGTERM)
        version = await store.commit({}, [Put("a", b"")])
        assert sqlite_processes(os.getpid()) == [worker]
        os.kill(worker, signal.SIGKILL)
        assert await eventually(lambda: store.read(["a"])) == [zl.Record("a", b"", version)]
    assert sqlite_processes(os.getpid()) == []


@pytest.mark.parametrize(
    ("name", "value"), [("frozen", True), ("orig_argv", []), ("executable", "")]
)
async def test_a_frozen_or_embedding_program_uses_a_thread(sqlite_url, monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    large = os.urandom(3 << 20)
    async with opened(sqlite_url) as store:
        version = await store.commit({}, [Put("a", large)])
        assert await store.read(["a"]) == [zl.Record("a", large, version)]
        assert sqlite_processes(os.getpid()) == []
    await until(lambda: "zlink sqlite" not in [thread.name for thread in threading.enumerate()])


async def test_the_log_of_two_busy_writers_stays_bounded_and_loses_nothing(sqlite_file):
    async def write(store, key):
        for turn in range(14):
            await store.commit({}, [Put(key, bytes([turn]) * (3 << 20)), Put(f"{key}/{turn}", b"")])
            sizes.append(os.path.getsize(f"{sqlite_file.path}-wal"))

    sizes = []
    async with opened(sqlite_file.url) as first, opened(sqlite_file.url) as second:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write, first, "a")
            nursery.start_soon(write, second, "b")
        assert len(await first.scan("")) == 30
    assert 32 << 20 <= max(sizes) < 60 << 20


async def test_a_lock_held_by_another_program_fails_writes_only(sqlite_file):
    async def write():
        errors.append(await refusal(store.commit({}, [Put("a", b"")])))

    errors = []
    async with opened(f"{sqlite_file.url}?timeout=3") as store:
        with contextlib.closing(sqlite3.connect(sqlite_file.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(write)
                assert await store.read(["a"]) == [None]
        assert await store.commit({"a": ABSENT}, [Put("a", b"")])
    assert "write lock" in str(errors[0])
    assert not errors[0].may_have_run


async def test_a_deleted_sqlite_file_counts_as_a_wipe(sqlite_file):
    async with opened(sqlite_file.url) as old:
        before = await old.commit({}, [Put("a", b"old")])
        for path in sqlite_file.path.parent.glob(f"{sqlite_file.path.name}*"):
            path.unlink()
        async with opened(sqlite_file.url) as new:
            after = await new.commit({"a": ABSENT}, [Put("a", b"new")])
            assert after > before
            assert await old.read(["a"]) == [zl.Record("a", b"new", after)]


async def test_a_file_that_cannot_be_a_store_fails_the_start(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, " * 20)
    assert "not a database" in str(await failed_start(f"sqlite:///{tmp_path}/notes.txt"))
    assert "does not exist" in str(await failed_start(f"sqlite:///{tmp_path}/no/store.db"))
    assert (tmp_path / "notes.txt").read_text() == "not a database, " * 20


async def test_sqlite_paths_are_relative_or_absolute_and_may_be_odd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with opened(" SQLite:///방 #1%3F.db\n") as store:
        assert await store.durability_problem() is None
    assert os.listdir(tmp_path) == ["방 #1?.db"]


async def test_expired_records_leave_nothing_behind(redis_server, sqlite_file):
    for url in (redis_server.url, sqlite_file.url):
        async with opened(url) as store:
            await store.commit({}, [Put("brief", b"", 0.01)])
            while await store.read(["brief"]) != [None]:
                await trio.sleep(0.01)
            await store.commit({}, [Put("kept", b"")])
    assert redis_server.command("ZRANGE", "zlink:index", 0, -1) == ["kept"]
    assert redis_server.command("EXISTS", "zlink:expiries") == "0"
    with contextlib.closing(sqlite3.connect(sqlite_file.path)) as database:
        assert database.execute("SELECT key FROM zlink_records").fetchall() == [(b"kept",)]


async def test_redis_restarts_with_and_without_its_data(redis_server):
    async with opened(redis_server.url) as store:
        first = await store.commit({}, [Put("a", b"1")])
        redis_server.stop()
        await refusal(store.read(["a"]))
        assert not (await refusal(store.commit({}, [Put("a", b"2")]))).may_have_run
        await redis_server.start()
        assert await store.read(["a"]) == [zl.Record("a", b"1", first)]
        await redis_server.restart(keep_data=False)
        assert await eventually(lambda: store.read(["a"])) == [None]
        assert await store.commit({}, [Put("a", b"1")]) > first


async def test_a_commit_to_a_paused_redis_is_in_doubt_and_is_not_sent_again(redis_server):
    async with opened(f"{redis_server.url}?timeout=1") as store:
        await store.read(["a"])  # Loads the script.
        redis_server.pause()
        error = await refusal(store.commit({}, [Put("a", b"")]))
        assert error.may_have_run
        assert "no answer" in str(error)
        redis_server.resume()
        await eventually(lambda: store.read(["a"]))
    assert "cmdstat_set:calls=2," in redis_server.command("INFO", "commandstats")


async def test_a_host_rides_out_a_redis_wipe(redis_server):
    app = make_app(lambda options: options.add_location_store(redis_server.url))
    async with app.running():
        locations = app._options._locations
        identity = locations.store_id
        locations.publish("mesh", "m", "a", {})
        redis_server.stop()
        await until(lambda: app.health().report().status == "degraded")
        await redis_server.start(keep_data=False)
        await until(lambda: app.health().report().status == "healthy")
        assert (locations.store_id, locations.lease.term) == (identity, 2)
        assert len(await locations.live("mesh", "m")) == 1


async def test_a_read_only_redis_says_so(redis_server):
    async with opened(redis_server.url) as store:
        await store.commit({}, [Put("a", b"")])
        # A primary of our own that never answers.
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        async with listeners[0]:
            redis_server.command("REPLICAOF", *listeners[0].socket.getsockname())
            error = await refusal(store.commit({}, deletes=["a"]))
            assert ("READONLY" in str(error), error.may_have_run) == (True, False)
            assert await store.read(["a"]) != [None]


async def test_prefixes_and_databases_are_separate_stores(redis_server):
    for tail in ("", "/3", "?prefix=a*", "?prefix=a"):
        async with opened(redis_server.url + tail) as store:
            assert await store.scan("") == []
            await store.commit({}, [Put("a", b"")])
    assert "out of range" in str(await failed_start(f"{redis_server.url}/99"))


async def test_redis_durability_is_checked_without_config(tmp_path):
    settings = ["--appendonly", "no", "--rename-command", "CONFIG", ""]
    settings += ["--maxmemory-policy", "volatile-lru"]
    with RedisServer(tmp_path, *settings) as server:
        async with opened(server.url) as store:
            problem = await store.durability_problem()
            for remedy in ("noeviction", "appendonly yes", "trust_persistence=True"):
                assert remedy in problem
            server.command("ACL", "SETUSER", "default", "-info")
            assert "allow the INFO command" in await store.durability_problem()
        async with opened(f"{server.url}?trust_persistence=True") as store:
            assert await store.durability_problem() is None


async def test_a_redis_with_an_append_only_file_is_durable(redis_url):
    async with opened(redis_url) as store:
        assert await store.durability_problem() is None


async def test_passwords_work_and_are_never_shown(tmp_path, caplog):
    caplog.set_level("DEBUG")
    with (
        RedisServer(tmp_path, "--requirepass", f"{SECRET}/@") as server,
        RedisServer(tmp_path, "--rename-command", "HELLO", "") as old,
    ):
        address = f"127.0.0.1:{server.port}"
        async with opened(f"redis://default:{SECRET}%2F@@{address}") as store:
            assert await store.commit({}, [Put("a", b"")])
        errors = {
            "needs a password": await failed_start(server.url),
            "password is wrong": await failed_start(f"redis://:{SECRET}@{address}"),
            "Redis 6 or later": await failed_start(f"redis://:{SECRET}@127.0.0.1:{old.port}"),
            "refused": await failed_start(f"redis://:{SECRET}@127.0.0.1:{free_port()}"),
        }
    for cause, error in errors.items():
        assert cause in str(error)
        assert SECRET not in "".join(traceback.format_exception(error))
    assert SECRET not in caplog.text + repr(store)


async def test_tls_checks_the_certificate(tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, pair = tmp_path / "ca.pem", tmp_path / "pair.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    files = ["--tls-cert-file", pair, "--tls-key-file", pair, "--tls-ca-cert-file", ca]
    with RedisServer(tmp_path, "--tls-port", port, *files):
        settings = f"?ca_file={ca}&cert_file={pair}"
        async with opened(f"rediss://127.0.0.1:{port}{settings}") as store:
            assert await store.commit({}, [Put("a", b"")])
        assert "verify failed" in str(await failed_start(f"rediss://127.0.0.1:{port}"))
        assert "mismatch" in str(await failed_start(f"rediss://localhost:{port}{settings}"))
        await failed_start(f"rediss://127.0.0.1:{port}?ca_file={ca}")
        await failed_start(f"redis://127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        (f"redis://:{SECRET}/x@127.0.0.1", "percent-encode"),
        (f"redis://user:{SECRET}#@127.0.0.1", "percent-encode"),
        (f"redis://:[{SECRET}]@127.0.0.1", "percent-encode"),
        (f"redis://127.0.0.1?password={SECRET}", "prefix="),
        (f"redis:/:{SECRET}@127.0.0.1", "redis://host:port"),
        ("redis://127.0.0.1?ca_file=ca.pem", "takes only"),
        ("redis://127.0.0.1?timeout=nan", "timeout"),
        ("redis://127.0.0.1?trust_persistence=maybe", "true or false"),
        ("rediss://127.0.0.1?ca_file=missing.pem", "missing.pem"),
        ("sqlite://store.db", "sqlite:///relative"),
        ("sqlite:///:memory:", "needs a file"),
        ("store.db", "sqlite:///file"),
    ],
)
def test_a_bad_url_names_the_remedy_and_not_the_password(url, remedy):
    with pytest.raises(zl.ConfigurationError, match=remedy) as caught:
        zl.store_from_url(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


async def test_an_open_cancelled_at_any_point_leaves_nothing_open(store_url, caplog):
    async def cancel_after(passes, scope):
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    async def use():
        async with opened(store_url) as store:
            await store.commit({}, [Put("a", b"")])

    await use()
    before = len(os.listdir("/proc/self/fd"))
    for passes in range(0, 40, 1 if store_url.startswith("redis") else 3):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_after, passes, nursery.cancel_scope)
            await use()
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before
    assert caplog.records == []
    assert sqlite_processes(os.getpid()) == []
