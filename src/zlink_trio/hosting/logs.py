"""``app.logging()``: where records of the standard ``logging`` module go while the host runs."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from logging.handlers import RotatingFileHandler
from typing import Any, Self, get_args

from zlink_trio.contracts import ConfigurationError, InvalidOperation
from zlink_trio.hosting import flows
from zlink_trio.hosting.log_formats import JsonFormatter, TextFormatter
from zlink_trio.hosting.log_queue import LogQueue, Overflow
from zlink_trio.hosting.problems import Problems

TRACE = 5


class Logging:
    """Sinks join the root logger for as long as the host runs. Levels change at once, at any time.

    With no sink here and no handler on the root logger, ``app.run`` writes text to standard error.
    """

    def __init__(self) -> None:
        self._sinks: list[Callable[[], logging.Handler]] = []
        self._queue: tuple[int, Overflow] | None = None
        self._root_level_set = False
        self._started = False

    def set_level(self, level: int | str, category: str = "") -> Self:
        """Set the level of a logger and those below it, such as "zlink.mesh"; by default, all."""
        levels = logging.getLevelNamesMapping() | {"TRACE": TRACE}
        if isinstance(level, str) and level.strip().upper() not in levels:
            raise ValueError(
                f"no log level {level!r}; use trace, debug, info, warning, error or critical"
            )
        logging.getLogger(category).setLevel(
            levels[level.strip().upper()] if isinstance(level, str) else level
        )
        self._root_level_set |= not category
        return self

    def add_console(self, *, json: bool = False) -> Self:
        """Write to standard error."""
        return self._add(logging.StreamHandler, json)

    def add_file(self, path: str | os.PathLike[str], *, json: bool = False) -> Self:
        return self.add_rotating_file(path, max_bytes=0, json=json)

    def add_rotating_file(
        self,
        path: str | os.PathLike[str],
        *,
        max_bytes: int = 10 * 2**20,
        backups: int = 5,
        json: bool = False,
    ) -> Self:
        def open_file() -> logging.Handler:
            problems = Problems()
            problems.check_number("add_rotating_file: max_bytes", max_bytes, least=0, whole=True)
            problems.check_number("add_rotating_file: backups", backups, whole=True)
            problems.raise_all()
            try:
                return RotatingFileHandler(path, "a", max_bytes, backups, encoding="utf-8")
            except OSError as error:
                raise ConfigurationError(
                    f"cannot open the log file {os.fspath(path)!r}: {error.strerror}"
                ) from None

        return self._add(open_file, json)

    def add_callback(self, callback: Callable[[logging.LogRecord], object]) -> Self:
        """Hand each record to ``callback``, in the thread that logged it or the queue's."""
        return self._add(lambda: _Callback(callback), json=False)

    def use_queue(self, capacity: int = 8192, overflow: Overflow = "drop_debug") -> Self:
        """Write to the sinks from a thread, so that a slow disk or pipe does not hold the loop."""
        self._check_not_started()
        self._queue = (capacity, overflow)
        return self

    def _add(self, make: Callable[[], logging.Handler], json: bool) -> Self:
        self._check_not_started()
        self._sinks.append(lambda: _formatted(make(), json))
        return self

    def _check_not_started(self) -> None:
        if self._started:
            raise InvalidOperation("log sinks are fixed once the host has started")

    @contextlib.contextmanager
    def _attached(self, problems: Problems, *, owns_process: bool) -> Iterator[None]:
        self._started = True
        _stamp_records()
        root = logging.getLogger()
        unconfigured = not root.handlers
        with contextlib.ExitStack() as undo:
            handlers = self._open_sinks(problems, undo)
            for handler in handlers:
                root.addHandler(handler)
                undo.callback(root.removeHandler, handler)
            if unconfigured and owns_process and not handlers:
                # The last resort steps aside by itself if the application adds a handler later.
                undo.callback(setattr, logging, "lastResort", logging.lastResort)
                logging.lastResort = _formatted(logging.StreamHandler(), json=False)
            untouched = root.level == logging.WARNING and not self._root_level_set
            if unconfigured and untouched and (owns_process or handlers):
                httpx = logging.getLogger("httpx")  # At INFO it logs each URL, secrets and all.
                for log, level in (root, logging.INFO), (httpx, httpx.level or logging.WARNING):
                    undo.callback(log.setLevel, log.level)
                    log.setLevel(level)
            yield

    def _open_sinks(self, problems: Problems, undo: contextlib.ExitStack) -> list[logging.Handler]:
        handlers: list[logging.Handler] = []
        for make in self._sinks:
            with problems.collect():
                handlers.append(undo.enter_context(contextlib.closing(make())))
        if self._queue is None:
            return handlers
        capacity, overflow = self._queue
        if overflow not in get_args(Overflow):
            problems.add(f"use_queue: overflow must be one of {get_args(Overflow)}")
        if not problems.check_number("use_queue: capacity", capacity, whole=True):
            return handlers
        sinks = handlers or [_formatted(logging.StreamHandler(), json=False)]
        return [undo.enter_context(contextlib.closing(LogQueue(sinks, capacity, overflow)))]


class _Callback(logging.Handler):
    def __init__(self, callback: Callable[[logging.LogRecord], object]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._callback(record)
        except Exception:
            self.handleError(record)


def _formatted(handler: logging.Handler, json: bool) -> logging.Handler:
    handler.setFormatter(JsonFormatter() if json else TextFormatter())
    return handler


@functools.cache
def _stamp_records() -> None:
    """Put the running task's ids on every record. The prefix keeps clear of callers' ``extra``."""
    make_record = logging.getLogRecordFactory()

    def make_stamped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        flow = flows.current_flow.get()
        record.zlink_correlation_id = flows.correlation_id.get()
        record.zlink_flow_id = flow and flow.id
        record.zlink_trace_id = flow and f"{flow.span.trace_id:032x}"
        return record

    logging.setLogRecordFactory(make_stamped_record)
