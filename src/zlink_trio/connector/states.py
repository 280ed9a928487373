"""Where a connector stands, and why a connection ended."""

from __future__ import annotations

import enum
from typing import final

from zlink_trio.contracts import Unavailable
from zlink_trio.wire import REPLACED, CloseReason


class ConnectorState(enum.StrEnum):
    CONNECTING = "connecting"
    CONNECTED = "connected"  # And ``on_connected`` has returned.
    RECONNECTING = "reconnecting"
    CLOSED = "closed"


@final
class Disconnected(Unavailable):
    """The connection ended. ``reason`` and ``text`` are the server's, if it sent a notice."""

    def __init__(self, reason: CloseReason, text: str = "", *, may_have_run: bool = False) -> None:
        why = f"{reason.name}: {text}" if text else reason.name
        super().__init__(f"disconnected ({why})", may_have_run=may_have_run)
        self.reason = reason
        self.text = text

    @property
    def replaced(self) -> bool:
        """Whether a newer session took over this one's actor."""
        return self.text == REPLACED

    def copy(self, *, may_have_run: bool | None = None) -> Disconnected:
        ran = self.may_have_run if may_have_run is None else may_have_run
        error = Disconnected(self.reason, self.text, may_have_run=ran)
        error.__cause__ = self.__cause__
        return error
