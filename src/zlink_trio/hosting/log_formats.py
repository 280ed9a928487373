"""Log formats in which no text that a user sent can pass for a line of its own."""

from __future__ import annotations

import json
import logging
import re
from datetime import UTC, datetime

from zlink_trio.hosting.flows import pairs

# Control characters, line and paragraph separators, direction overrides, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STANDARD = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}


class TextFormatter(logging.Formatter):
    """One line for each record. A traceback follows on lines that are all indented."""

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        line = f"{_time(record)} {record.levelname} {record.name}: {message}"
        if not message.startswith("zlink flow:"):  # Those lines have their ids already.
            ids = {
                "corr": getattr(record, "zlink_correlation_id", None),
                "flow": getattr(record, "zlink_flow_id", None),
            }
            line = f"{line} {pairs(ids | _extras(record))}".rstrip(" ")
        below = [f"    {text}" for text in _stack(self, record).split("\n") if text]
        return "\n".join(_UNSAFE.sub(_escape, text) for text in (line, *below))


class JsonFormatter(logging.Formatter):
    """One JSON object for each record, with its ids and ``extra`` values."""

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "zlink_fields", {}) | _extras(record)
        entry = {
            "time": _time(record),
            "level": record.levelname,
            "category": record.name,
            "message": record.getMessage(),
            "correlation_id": getattr(record, "zlink_correlation_id", None),
            "flow_id": getattr(record, "zlink_flow_id", None),
            "trace_id": getattr(record, "zlink_trace_id", None),
            "fields": {key: value for key, value in fields.items() if value is not None} or None,
            "exception": _stack(self, record) or None,
        }
        entry = {key: value for key, value in entry.items() if value is not None}
        try:
            return json.dumps(entry, default=str, allow_nan=False)
        except (TypeError, ValueError):  # A field holds NaN, a cycle or a key that JSON lacks.
            return json.dumps(entry | {"fields": {k: str(v) for k, v in fields.items()}})


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {
        key: value
        for key, value in vars(record).items()
        if key not in _STANDARD and not key.startswith("zlink_")
    }


def _stack(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    raised = formatter.formatException(record.exc_info) if record.exc_info else None
    return "\n".join(filter(None, (raised, record.stack_info)))


def _escape(found: re.Match[str]) -> str:
    return ascii(found[0])[1:-1]
