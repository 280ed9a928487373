"""The store of one machine: a SQLite file that any number of processes share."""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, TypeAlias, final

import trio

from zlink_trio.contracts import ConfigurationError
from zlink_trio.locations.batching import (
    BATCH_BYTES,
    Answer,
    BatchingStore,
    Link,
    LinkError,
    Request,
)

_WORKER = Path(__file__).with_name("sqlite_worker.py")
_PIPE_BYTES = 1 << 20
_EXIT_TIMEOUT = 1.0

_Started: TypeAlias = tuple[trio.abc.Stream, Callable[[], bool]]
"""The way to a running worker, and whether it still lives."""


@final
class SqliteStore(BatchingStore):
    """A location store in the file at ``path``, which is made if missing unless ``create`` is off.

    The connection lives in a small child process, so that a paused host never holds the file's
    write lock. A call fails after ``timeout`` seconds, or half that if the lock cannot be had.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, timeout: float = 10.0, create: bool = True
    ) -> None:
        super().__init__(timeout)
        if os.fspath(path) in ("", ":memory:") or "\0" in os.fspath(path):
            raise ConfigurationError("a SQLite store needs a file: sqlite:///name.db")
        self.path = Path(os.path.expanduser(path)).absolute()
        self._create = create

    def __repr__(self) -> str:
        return f"sqlite:///{self.path}"

    async def durability_problem(self) -> str | None:
        return None

    def _new_link(self) -> Link:
        return _Worker(self.path, self._create, self._timeout / 2)


class _Worker:
    """Our end of ``sqlite_worker.py``."""

    _pipes: trio.abc.Stream
    _alive: Callable[[], bool]

    def __init__(self, path: Path, create: bool, patience: float) -> None:
        self._path = path
        self._create = create
        self._patience = patience

    @property
    def usable(self) -> bool:
        return self._alive()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        start = _in_process if _can_start_python() else _in_thread
        async with start() as (self._pipes, self._alive):
            settings = (str(self._path), self._create, self._patience, BATCH_BYTES)
            if (problem := await self._ask(settings)) is not None:
                raise LinkError(self._explain(problem))
            task_status.started()
            await trio.sleep_forever()

    async def exchange(self, requests: list[Request]) -> list[Answer]:
        answers: list[Answer] = await self._ask(requests)
        return answers

    async def _ask(self, message: Any) -> Any:
        data = marshal.dumps(message)
        try:
            await self._pipes.send_all(len(data).to_bytes(8) + data)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            raise LinkError("the SQLite process ended", may_have_run=False) from None
        frame = bytearray()
        while (missing := 8 + int.from_bytes(frame[:8]) - len(frame)) > 0:
            try:
                chunk = await self._pipes.receive_some(min(max(missing, 65536), _PIPE_BYTES))
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                chunk = b""
            if not chunk:
                raise LinkError("the SQLite process ended")
            frame += chunk
        return marshal.loads(memoryview(frame)[8:])

    def _explain(self, problem: str) -> str:
        if not os.path.isdir(self._path.parent):
            return f"the directory {self._path.parent} does not exist"
        if not (self._create or os.path.exists(self._path)):
            return "no such file"
        return problem


def _can_start_python() -> bool:
    """In a frozen or embedding program, ``sys.executable`` would start that program again."""
    standalone = sys.executable and sys.orig_argv and not getattr(sys, "frozen", False)
    return bool(standalone) and _WORKER.is_file()


@contextlib.asynccontextmanager
async def _in_process() -> AsyncIterator[_Started]:
    try:
        process = await trio.lowlevel.open_process(
            [sys.executable, "-P", "-S", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-Z and Ctrl-C go to the terminal's whole process group.
            start_new_session=True,
        )
    except OSError as error:
        raise LinkError(f"cannot start the SQLite process: {error}") from error
    assert process.stdio is not None
    try:
        _widen(process.stdio.send_stream, process.stdio.receive_stream)
        yield process.stdio, lambda: process.returncode is None
    finally:
        with trio.CancelScope(shield=True):
            await process.stdio.aclose()
            with trio.move_on_after(_EXIT_TIMEOUT):
                await process.wait()
            process.kill()
            with trio.move_on_after(_EXIT_TIMEOUT):
                await process.wait()


@contextlib.asynccontextmanager
async def _in_thread() -> AsyncIterator[_Started]:
    from zlink_trio.locations.sqlite_worker import serve

    def work() -> None:
        with theirs, theirs.makefile("rb") as inbound:
            serve(inbound.read, theirs.send)

    ours, theirs = socket.socketpair()
    theirs.setblocking(True)
    thread = threading.Thread(target=work, name="zlink sqlite", daemon=True)
    thread.start()
    stream = trio.SocketStream(trio.socket.from_stdlib_socket(ours))
    try:
        yield stream, thread.is_alive
    finally:
        with trio.CancelScope(shield=True):
            await stream.aclose()
            await trio.to_thread.run_sync(thread.join, _EXIT_TIMEOUT)


def _widen(*pipes: Any) -> None:
    """A pipe passes one bufferful per loop pass, which is little when the loop is busy."""
    if sys.platform == "linux":
        import fcntl

        for pipe in pipes:
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
