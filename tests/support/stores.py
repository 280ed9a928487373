"""Real location stores for tests.

``store_url``     a fresh SQLite file, then a fresh prefix on a shared Redis; both are durable
``sqlite_url``, ``redis_url``    one of the two
``redis_server``  a Redis of the test's own, to stop, restart, pause or fill
``own_store``     like ``store_url``, with ``.url`` and ``with own_store.refusing_writes():``
"""

import contextlib
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
import uuid

import pytest
import trio

from tests.support.hosts import free_port


class RedisServer:
    """A ``redis-server`` on a free port, with an append-only file unless ``settings`` differ."""

    def __init__(self, folder, *settings):
        if shutil.which("redis-server") is None:
            pytest.skip("redis-server is not installed")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = folder / f"redis-{self.port}"
        self._settings = [str(word) for word in settings]
        self._process = None

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *error):
        self.stop()

    async def start(self, *, keep_data=True):
        if not keep_data:
            shutil.rmtree(self.folder)
        await trio.to_thread.run_sync(self._start)

    def stop(self):
        """Kill it. What it acknowledged is in the append-only file."""
        self._process.kill()
        self._process.wait()

    async def restart(self, *, keep_data=True):
        self.stop()
        await self.start(keep_data=keep_data)

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def command(self, *words):
        """Run one command on a connection of its own, and give the reply as text."""
        parts = [str(word).encode() for word in words]
        request = b"".join(b"$%d\r\n%b\r\n" % (len(part), part) for part in parts)
        with (
            socket.create_connection(("127.0.0.1", self.port), timeout=30) as connection,
            connection.makefile("rb") as replies,
        ):
            connection.sendall(b"*%d\r\n%b" % (len(parts), request))
            return _reply(replies)

    @contextlib.contextmanager
    def refusing_writes(self):
        """Be out of memory for the length of the block."""
        assert self.command("CONFIG", "SET", "maxmemory", 1) == "OK"
        yield
        assert self.command("CONFIG", "SET", "maxmemory", 0) == "OK"

    def _start(self):
        self.folder.mkdir(exist_ok=True)
        log = self.folder / "log"
        log.write_text("")
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--dir", self.folder, "--logfile", log, "--save", "", "--appendonly", "yes"]
        self._process = subprocess.Popen([*command, *self._settings], stdin=subprocess.DEVNULL)
        deadline = time.monotonic() + 60
        while "ready to accept connections" not in log.read_text().lower():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.005)


def _reply(replies):
    line = replies.readline().decode().rstrip("\r\n")
    if line[0] == "*":
        return [_reply(replies) for _ in range(int(line[1:]))]
    if line[0] == "$":
        return None if line == "$-1" else replies.read(int(line[1:]) + 2)[:-2].decode()
    return line[1:]


class SqliteFile:
    def __init__(self, folder):
        self.path = folder / f"store-{uuid.uuid4().hex[:8]}.db"
        self.url = f"sqlite:///{self.path}"

    def execute(self, script):
        with contextlib.closing(sqlite3.connect(self.path, timeout=30)) as database:
            database.executescript(script)

    @contextlib.contextmanager
    def refusing_writes(self):
        """Fail every put for the length of the block. The store must have been opened once."""
        self.execute(
            "CREATE TRIGGER refuse BEFORE INSERT ON zlink_records"
            " BEGIN SELECT RAISE(ABORT, 'the test refuses writes'); END"
        )
        yield
        self.execute("DROP TRIGGER refuse")


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    return f"{shared_redis.url}?prefix={uuid.uuid4().hex[:12]}:"


@pytest.fixture
def sqlite_file(tmp_path):
    return SqliteFile(tmp_path)


@pytest.fixture
def sqlite_url(sqlite_file):
    return sqlite_file.url


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["sqlite_file", "redis_server"])
def own_store(request):
    return request.getfixturevalue(request.param)
