"""The process that holds a host's SQLite connection. Run as a script; needs only the stdlib.

SQLite has one write lock per file. A host that was paused while holding it (SIGSTOP, a debugger, a
long call that keeps the GIL) would stop all others from renewing their leases. This process takes
the lock only once it has the whole batch, and lets go before it answers, so nothing that happens to
the host can hold it up. It ends when the host's end of its stdin closes.

Each frame is an 8-byte length and that much ``marshal`` data. It is written only by the two ends of
this private pipe, and holds only numbers, text and bytes: what callers store is never unmarshalled.
``batching.py`` describes the requests and answers.
"""

from __future__ import annotations

import contextlib
import itertools
import marshal
import os
import signal
import sqlite3
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

T = TypeVar("T")
Request = tuple[Any, ...]
Answer = list[Any]

DONE, REFUSED, BROKE = 0, 1, 2

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS zlink_records (key BLOB NOT NULL UNIQUE,"
    " version INTEGER NOT NULL, expires INTEGER, value BLOB NOT NULL)",
    "CREATE INDEX IF NOT EXISTS zlink_expiries ON zlink_records (expires)"
    " WHERE expires IS NOT NULL",
    "CREATE TABLE IF NOT EXISTS zlink_version (one INTEGER PRIMARY KEY, last INTEGER NOT NULL)",
)
_LIVE = "(expires IS NULL OR expires > ?)"
_READ = f"SELECT version, value FROM zlink_records WHERE key = ? AND {_LIVE}"
_SCAN = (
    f"SELECT key, version, value FROM zlink_records WHERE key >= ? AND key < ? AND {_LIVE}"
    " ORDER BY key LIMIT ?"
)
_PUT = (
    "INSERT INTO zlink_records VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE"
    " SET version = excluded.version, expires = excluded.expires, value = excluded.value"
)
_DELETE = "DELETE FROM zlink_records WHERE key = ?"
_PURGE = (
    "DELETE FROM zlink_records WHERE rowid IN"
    " (SELECT rowid FROM zlink_records WHERE expires <= ? LIMIT 1000)"
)
# A COMMIT that fails with one of these wrote no commit frame. After any other, a failed fsync for
# one, recovery may yet find it in the log.
_NOT_WRITTEN = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
_BRIEF_PATIENCE = 0.25
# Rare checkpoints copy an index page once for many changes, which a large store needs.
_LOG_BYTES = 32 << 20


class Database:
    def __init__(self, path: str, create: bool, patience: float, reply_bytes: int) -> None:
        self._path = path
        self._create = create
        self._patience = patience
        self._reply_bytes = reply_bytes
        self._locked_out = self._committing = False
        self._now = self._version = 0
        self._open()

    def close(self) -> None:
        self._db.close()

    def answer(self, requests: list[Request]) -> list[Answer]:
        """Run the requests in one transaction. If that fails, find out whose fault it is."""
        writes = any(request[0] == "commit" for request in requests)
        # Once the lock has been out of reach, callers hear of it quickly until it is back.
        patience = min(self._patience, _BRIEF_PATIENCE) if self._locked_out else self._patience
        self._committing = False
        try:
            if _identity(self._path) != self._file:
                self.close()
                self._open()
            answers = self._patiently(lambda: self._transact(requests, writes), patience)
        except sqlite3.Error as error:
            return self._after_failure(requests, writes, error)
        self._locked_out &= not writes
        return answers

    def _after_failure(
        self, requests: list[Request], writes: bool, error: sqlite3.Error
    ) -> list[Answer]:
        code = _code(error)
        if writes and self._committing and code not in _NOT_WRITTEN:
            return [[BROKE, str(error)]] * len(requests)
        if writes and code & 0xFF == sqlite3.SQLITE_BUSY:
            self._locked_out = True
            refusal = [REFUSED, "another program holds the file's write lock"]
            reads = iter(self.answer([r for r in requests if r[0] != "commit"]))
            answers = (refusal if r[0] == "commit" else next(reads, []) for r in requests)
            return list(itertools.takewhile(bool, answers))
        if len(requests) <= 1 or not writes or self._file is None:
            return [[REFUSED, str(error)]] * len(requests)
        half = len(requests) // 2
        first = self.answer(requests[:half])
        return first if len(first) < half else first + self.answer(requests[half:])

    def _open(self) -> None:
        self._file: object = None
        self._db = self._connect("rwc" if self._create else "rw")
        self._log = os.path.realpath(self._path) + "-wal"
        self._patiently(self._set_up, self._patience)
        self._file = _identity(self._path)

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"file://{quote(os.fsencode(self._path))}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None)

    def _set_up(self) -> None:
        run = self._db.execute
        run("PRAGMA synchronous = FULL")
        run("PRAGMA fullfsync = ON")
        run("PRAGMA cache_size = -32768")
        run("PRAGMA wal_autocheckpoint = 0")
        run(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
        ready = run("SELECT 1 FROM sqlite_master WHERE name = 'zlink_version'").fetchall()
        if not (ready or self._create):
            raise sqlite3.DatabaseError("the file holds no zlink-trio store")
        if self._create and run("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise sqlite3.DatabaseError("the file system does not support SQLite's WAL mode")
        if not ready:
            run("BEGIN IMMEDIATE")
            for statement in _SCHEMA:
                run(statement)
            run("COMMIT")

    def _patiently(self, attempt: Callable[[], T], patience: float) -> T:
        """SQLite's own wait sleeps up to 100 ms, and so loses to a busy writer every time."""
        began = time.monotonic()
        while True:
            try:
                return attempt()
            except sqlite3.Error as error:
                with contextlib.suppress(sqlite3.Error):
                    self._db.rollback()
                waited = time.monotonic() - began
                if _code(error) & 0xFF != sqlite3.SQLITE_BUSY or waited > patience:
                    raise
            time.sleep(0.0003 if waited < 0.5 else 0.002)

    def _checkpoint_if_due(self) -> None:
        """Copy a full log into the file, with every writer kept out.

        Before 3.51.3, SQLite can lose commits when a checkpoint overlaps another process's write
        (its "WAL-reset bug"). Its automatic checkpoints run without the write lock.
        """
        with contextlib.suppress(OSError):
            if os.stat(self._log).st_size > _LOG_BYTES:
                with contextlib.closing(self._connect("rw")) as guard:
                    guard.execute("BEGIN IMMEDIATE")
                    with contextlib.suppress(sqlite3.OperationalError):  # The log keeps it all.
                        self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _transact(self, requests: list[Request], writes: bool) -> list[Answer]:
        if writes:
            self._checkpoint_if_due()
        run = self._db.execute
        run("BEGIN IMMEDIATE" if writes else "BEGIN")
        micros = time.time_ns() // 1000
        self._now = micros // 1000
        changes = self._db.total_changes
        if writes:
            # The clock keeps versions rising through a wipe, and the counter when it is set back.
            (last,) = run("SELECT max(last) FROM zlink_version").fetchone()
            self._version = max(last or 0, micros)
        answers: list[Answer] = []
        size = 0
        for kind, *arguments in requests:
            if kind == "commit":
                answers.append(self._commit(*arguments))
                continue
            answers.append(self._read(*arguments) if kind == "read" else self._scan(*arguments))
            size += sum(len(item) for item in answers[-1] if type(item) is bytes)
            if size >= self._reply_bytes:
                break
        if self._db.total_changes != changes:
            run("REPLACE INTO zlink_version VALUES (1, ?)", (self._version,))
            run(_PURGE, (self._now,))
        self._committing = True
        run("COMMIT")
        return answers

    def _read(self, keys: list[bytes]) -> Answer:
        answer: Answer = [DONE]
        for key in keys:
            answer += self._db.execute(_READ, (key, self._now)).fetchone() or (0, b"")
        return answer

    def _scan(self, start: bytes, end: bytes, limit: int) -> Answer:
        answer: Answer = [DONE]
        size = 0
        with contextlib.closing(self._db.execute(_SCAN, (start, end, self._now, limit))) as rows:
            for row in rows:
                answer += row
                size += len(row[2])
                if size >= self._reply_bytes:
                    break
        return answer

    def _commit(
        self,
        expect: list[tuple[bytes, int]],
        puts: list[tuple[bytes, bytes, int]],
        deletes: list[bytes],
    ) -> Answer:
        if any(self._version_of(key) != version for key, version in expect):
            return [DONE, 0]
        self._version += 1
        for key, value, ttl in puts:
            self._db.execute(_PUT, (key, self._version, self._now + ttl if ttl else None, value))
        for key in deletes:
            self._db.execute(_DELETE, (key,))
        return [DONE, self._version]

    def _version_of(self, key: bytes) -> int:
        query = "SELECT version, expires FROM zlink_records WHERE key = ?"
        version, expires = self._db.execute(query, (key,)).fetchone() or (0, None)
        if expires is None or expires > self._now:
            return int(version)
        # Someone is about to act on its absence, so a clock set back must not revive it.
        self._db.execute(_DELETE, (key,))
        return 0


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _identity(path: str) -> object:
    """Tells when the file was deleted or replaced under us."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_dev, status.st_ino


def serve(read: Callable[[int], bytes], write: Callable[[memoryview], int]) -> None:
    """Answer one host until it closes its end."""

    def receive() -> Any:
        return marshal.loads(read(int.from_bytes(read(8))))

    def send(message: Any) -> None:
        data = marshal.dumps(message)
        frame = memoryview(len(data).to_bytes(8) + data)
        while frame:
            frame = frame[write(frame) :]

    with contextlib.suppress(EOFError, ConnectionError):
        try:
            database = Database(*receive())
        except sqlite3.Error as error:
            send(str(error))
            return
        with contextlib.closing(database):
            send(None)
            while True:
                send(database.answer(receive()))


if __name__ == "__main__":
    # A supervisor may signal every process of the service, and the host needs us for its drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    serve(sys.stdin.buffer.read, lambda frame: os.write(1, frame))
