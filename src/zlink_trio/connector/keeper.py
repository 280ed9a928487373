"""The connector's life: connect, log in, notice the end, wait, and connect again."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable
from typing import Final

import trio

from zlink_trio.connector.dialer import Dialer
from zlink_trio.connector.inbox import Inbox, log, notify
from zlink_trio.connector.link import Link
from zlink_trio.connector.settings import Settings
from zlink_trio.connector.states import ConnectorState, Disconnected
from zlink_trio.contracts import FrameworkError
from zlink_trio.net.alarms import Alarms
from zlink_trio.net.pump import Pump
from zlink_trio.wire import CloseReason

# Delays start afresh only after this long, or a server that turns us away would be hammered.
_STEADY_SECONDS: Final = 1.0

# The link that the present task is logging in on, which nobody else may use yet.
_greeting: Final = contextvars.ContextVar[Link | None]("zlink_greeting", default=None)


class Keeper:
    def __init__(
        self, url: str, settings: Settings, greet: Callable[[], Awaitable[object]]
    ) -> None:
        self.inbox = Inbox(settings.codecs, settings.max_unread)
        self.alarms = Alarms()
        self.state = ConnectorState.CONNECTING
        self.disconnect: Disconnected | None = None
        self._settings = settings
        self._greet = greet
        self._pump = Pump(settings.network)
        self._dialer = Dialer(url, settings, self._pump)
        self._link: Link | None = None
        self._ready: Link | None = None
        self._ready_since = 0.0
        self._changed = trio.Event()
        self._life = trio.CancelScope()
        self._started: Callable[[], None] | None = None

    def link(self) -> Link:
        """The link to send on, or ``Disconnected``."""
        link = self._ready
        if link is None and _greeting.get() is self._link:
            link = self._link
        if link is None:
            raise self._why_not().copy()
        if link.ended is not None or link.connection.closing:
            raise link.refusal()
        return link

    def _why_not(self) -> Disconnected:
        ended = self._link.ended if self._link else None
        return ended or self.disconnect or Disconnected(CloseReason.ClientClose)

    async def wait_ready(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._ready is None or self._ready.ended is not None:
            if self.state is ConnectorState.CLOSED:
                raise self._why_not().copy()
            await self._changed.wait()

    async def wait_closed(self) -> Disconnected:
        await trio.lowlevel.checkpoint()
        while self.state is not ConnectorState.CLOSED:
            await self._changed.wait()
        return self._why_not()

    def close(self) -> None:
        if self.state is ConnectorState.CLOSED:
            return
        if self._link is not None:
            self._link.end(CloseReason.ClientClose)
        self._life.cancel()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        """Reports that it has started once connected; what prevents that is raised."""
        self._started = task_status.started
        failure = None
        async with trio.open_nursery() as nursery:
            await nursery.start(self.alarms.run)
            await nursery.start(self._pump.run)
            try:
                with self._life:
                    failure = await self._attempt()
                    if self._started is None:
                        await self._reconnect(failure)
                await self._hang_up()
            finally:
                if self._link is not None:
                    self._link.end(CloseReason.ClientClose)
                    self._link.connection.close()
                    self._link.connection.abort()
                if self._life.cancel_called or self.disconnect is None:
                    self.disconnect = Disconnected(CloseReason.ClientClose)
                self.inbox.end(self.disconnect, closed_here=self._life.cancel_called)
                self._enter(ConnectorState.CLOSED)
                nursery.cancel_scope.cancel()
        if self._started is not None:
            raise failure or self.disconnect

    async def _reconnect(self, failure: Exception | None) -> None:
        delays, attempts = self._settings.reconnect.delays(), self._settings.reconnect.attempts
        failures = 0
        while self.disconnect is not None and not self.disconnect.replaced:
            failures = 0 if failure is None else failures + 1
            if (attempts is not None and failures >= attempts) or not _is_passing(failure):
                self.disconnect.__cause__ = failure
                if failure is not None:
                    log.warning("gave up reconnecting", exc_info=failure)
                return
            if failure is None and trio.current_time() - self._ready_since >= _STEADY_SECONDS:
                delays = self._settings.reconnect.delays()
            await trio.sleep(next(delays))
            failure = await self._attempt()

    async def _attempt(self) -> Exception | None:
        """Connect and serve until the end. Returns what kept it from getting connected."""
        try:
            connection = await self._dialer.connect()
        except Exception as error:
            return error
        link = self._link = Link(
            connection, self._settings, self.inbox, self.alarms, websocket=self._dialer.websocket
        )
        failures: list[Exception] = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._log_in, link, failures)
            await link.run()
            nursery.cancel_scope.cancel()
        assert link.ended is not None
        was_ready, self._ready = self._ready is link, None
        if was_ready or link.ended.replaced:
            self.disconnect = link.ended
        if was_ready:
            if self._settings.reconnect.attempts != 0 and not link.ended.replaced:
                self._enter(ConnectorState.RECONNECTING)
            if self._settings.on_disconnected and not self._life.cancel_called:
                notify(self._settings.on_disconnected, link.ended)
        if not self._life.cancel_called:
            await self._hang_up()
        return None if was_ready else failures[0] if failures else link.ended.copy()

    async def _log_in(self, link: Link, failures: list[Exception]) -> None:
        _greeting.set(link)
        try:
            await self._greet()
        except* Exception as group:  # A login that runs tasks may be failing and cancelled at once.
            failures.append(group.exceptions[0] if len(group.exceptions) == 1 else group)
        if failures:
            link.end(CloseReason.ClientClose)
            return
        self._ready, self._ready_since = link, trio.current_time()
        self._enter(ConnectorState.CONNECTED)
        if self._started is not None:
            started, self._started = self._started, None
            started()

    async def _hang_up(self) -> None:
        if self._link is not None:
            await self._link.aclose()
            self._link = None

    def _enter(self, state: ConnectorState) -> None:
        self.state = state
        self._changed.set()
        self._changed = trio.Event()


def _is_passing(failure: Exception | None) -> bool:
    """Logging in is repeated on every connection, so whether it had run does not matter."""
    if isinstance(failure, ExceptionGroup):
        return all(map(_is_passing, failure.exceptions))
    if isinstance(failure, FrameworkError):
        return failure.copy(may_have_run=False).is_retriable
    return failure is None
