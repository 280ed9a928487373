"""A bounded queue in front of the log sinks, emptied by a thread."""

from __future__ import annotations

import collections
import copy
import logging
import threading
from collections.abc import Sequence
from typing import Literal, TypeAlias

Overflow: TypeAlias = Literal["drop_debug", "drop_oldest", "block"]

_FLUSH_SECONDS = 5.0


class LogQueue(logging.Handler):
    """When full, "drop_debug" gives up a debug record if there is one, else the oldest."""

    def __init__(self, sinks: Sequence[logging.Handler], capacity: int, overflow: Overflow) -> None:
        super().__init__()
        self._sinks = sinks
        self._capacity = capacity
        self._overflow = overflow
        self._records: collections.OrderedDict[logging.LogRecord, None] = collections.OrderedDict()
        self._debug: collections.deque[logging.LogRecord] = collections.deque()
        self._dropped = 0
        self._closing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._write, name="zlink log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            record = copy.copy(record)
            record.msg, record.args = record.getMessage(), ()  # Arguments may change meanwhile.
        except Exception:
            self.handleError(record)
            return
        with self._changed:
            if self._overflow == "block" and threading.current_thread() is not self._thread:
                self._changed.wait_for(lambda: len(self._records) < self._capacity)
            self._records[record] = None
            if record.levelno <= logging.DEBUG:
                self._debug.append(record)
            if len(self._records) > self._capacity:
                self._dropped += 1
                if self._overflow == "drop_debug" and self._debug:
                    del self._records[self._debug.popleft()]
                else:
                    self._take()
            self._changed.notify_all()

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the handler's lock: a sink that logs would wait for a blocked caller to drop it.
        self.emit(record)
        return True

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(_FLUSH_SECONDS)
        super().close()

    def _take(self) -> logging.LogRecord:
        record, _ = self._records.popitem(last=False)
        if record.levelno <= logging.DEBUG:
            self._debug.popleft()
        return record

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._records or self._closing)
                if not self._records:
                    return
                records = [self._take()]
                if self._dropped:
                    text = f"the log queue was full; {self._dropped} records were dropped"
                    notice = logging.LogRecord("zlink.log", logging.WARNING, "", 0, text, (), None)
                    records.append(notice)
                    self._dropped = 0
                self._changed.notify_all()
            for record in records:
                for sink in self._sinks:
                    sink.handle(record)
