"""The one buffered connection, plain or TLS.

Writing never blocks and never raises: bytes go straight to the socket, and what it will not take
waits here. The writer bounds that by watching ``unsent``, and its sum over many connections by
giving them one ``backlogs``. Every way of ending looks the same to the reader, an empty
``receive``; ``error`` says whether it was a fault.
"""

from __future__ import annotations

import contextlib
import socket
import ssl
from collections.abc import Callable

import trio

from zlink_trio.net.backlogs import Backlogs
from zlink_trio.net.endpoints import Endpoint
from zlink_trio.net.network import Address, Socket
from zlink_trio.net.pump import Pump
from zlink_trio.net.tls import TlsLayer, client_context

READ_SIZE = 64 * 1024
LINGER_SECONDS = 2.0


class Connection:
    """One task reads it and finally calls ``aclose``. Any task may write, close or abort."""

    __slots__ = (
        "_backlog",
        "_backlog_sent",
        "_caught_up",
        "_early",
        "_ended",
        "_input",
        "_pump",
        "_queue",
        "_socket",
        "_tls",
        "_withheld",
        "backlogs",
        "closing",
        "error",
        "keeps_input",
        "linger",
        "on_drained",
        "peer",
        "stall_timeout",
        "unsent",
    )

    def __init__(self, pump: Pump, sock: Socket, peer: Address) -> None:
        self._pump = pump
        self._socket = sock
        self._input = pump.watch(sock)
        self._tls: TlsLayer | None = None
        self._queue: list[bytes] = []  # Written, but neither encrypted nor offered to the socket.
        self._backlog: memoryview | None = None  # What the socket would not take.
        self._backlog_sent = 0  # What it has taken since, which the view still keeps in memory.
        self._withheld = 0
        self._caught_up: trio.Event | None = None
        self._early = b""
        self._ended = False  # Nothing more will arrive.
        self.peer = peer
        self.unsent = 0
        self.closing = False  # Writes are dropped and ``receive`` gives nothing.
        self.error: OSError | None = None
        self.linger = True
        self.keeps_input = False  # A write that finds the peer gone leaves its last bytes readable.
        self.stall_timeout = 30.0  # A peer that takes nothing for this long is cut off.
        self.on_drained: Callable[[], None] | None = None  # Called when ``stalled`` ends.
        self.backlogs: Backlogs | None = None  # Change it only while not ``stalled``.

    @property
    def secure(self) -> bool:
        return self._tls is not None

    @property
    def stalled(self) -> bool:
        """Whether the peer is behind: the socket has refused bytes and not yet taken them."""
        return self._backlog is not None

    @property
    def hung_up(self) -> bool:
        """Whether the peer is known to have closed, though its last bytes may be unread."""
        return self._ended or self._input.peer_has_closed()

    async def start_tls(self, context: ssl.SSLContext, server_hostname: str | None = None) -> None:
        """Shake hands, as the client if a host name is given. Failure is an ``OSError``."""
        tls = TlsLayer(context, server_hostname)
        records = b""
        while True:
            try:
                done = tls.shake(records)
            finally:  # A failure leaves an alert that tells the peer why.
                self._transmit(tls.outgoing.read())
            if done:
                break
            if not (records := await self.receive()):
                raise self.error or ConnectionResetError("the peer left during the TLS handshake")
        self._tls = tls
        self._early = self._decrypt(tls, b"")

    async def receive(self, size: int = READ_SIZE) -> bytes:
        """Wait for bytes; none means the end. Always a checkpoint; cancelling loses nothing.

        TLS and ``unread`` can give more than ``size``.
        """
        if self._early or self._ended or self.closing:
            await trio.lowlevel.checkpoint()
        while not (self._early or self._ended or self.closing):
            try:
                await self._input.wait()
            except trio.ClosedResourceError:
                continue
            if not (self._early or self.closing) and (data := self._read(size)):
                return data
        data, self._early = self._early, b""
        return b"" if self.closing else data

    async def feed(self, take: Callable[[bytes], bool], size: int = READ_SIZE) -> bool:
        """Give input to ``take`` while that returns true. False means that the input has ended.

        It does what a loop over ``receive`` would. But waking a task costs as much as a small
        message does, so where it can, ``take`` is called from another task, in this one's context.
        """
        wanted = True

        def read() -> bool:
            nonlocal wanted
            if not (self._early or self._ended or self.closing) and (data := self._read(size)):
                wanted = take(data)
            return wanted and not (self._input.ready or self._early or self._ended or self.closing)

        self._input.shortcut = read
        try:
            while wanted:
                if self._early or self._ended or self.closing:
                    if not (data := await self.receive()):
                        return False
                    wanted = take(data)
                    continue
                try:
                    await self._input.wait()
                except trio.ClosedResourceError:
                    continue
                if wanted:
                    read()
        finally:
            self._input.shortcut = None
        return True

    def has_input(self) -> bool:
        """Whether bytes have arrived that ``receive`` has not yet given. It does not wait."""
        if not (self._early or self._ended or self.closing):
            self._early = self._read(READ_SIZE)
            if (self._early or self._ended) and not self.closing:
                self._input.interrupt()
        return bool(self._early)

    def _read(self, size: int) -> bytes:
        try:
            data = self._socket.recv(size)
        except BlockingIOError:
            self._input.ready = False
            return b""
        except OSError as error:
            self.abort(error)
            return b""
        self._input.ready = len(data) == size or self._input.hung_up
        if not data:
            self._ended = True
        return data if self._tls is None else self._decrypt(self._tls, data)

    def unread(self, data: bytes) -> None:
        """Make ``data`` what the next ``receive`` starts with."""
        self._early = data + self._early

    def write(self, data: bytes) -> None:
        """Queue ``data``. All that is written in one loop pass leaves in one system call."""
        if self.closing:
            return
        queue = self._queue
        if not queue:
            written = self._pump.written
            if not written:
                self._pump.wake()
            written.append(self)
        queue.append(data)
        self.unsent += len(data)
        if self._backlog is not None:
            self._account()

    def send(self, data: bytes) -> None:
        """Like ``write``, but offered to the socket now."""
        if self.closing:
            return
        if self.unsent:
            self.write(data)
            self.flush()
        else:
            self._transmit(data if self._tls is None else self._encrypt(self._tls, data))

    def flush(self) -> None:
        """Offer the socket what has been written."""
        queue = self._queue
        if queue and self._backlog is None:
            data = b"".join(queue)
            queue.clear()
            self.unsent = 0
            self._transmit(data if self._tls is None else self._encrypt(self._tls, data))

    def withhold(self, size: int) -> None:
        """The writer keeps ``size`` bytes more until ``on_drained``. Call it while ``stalled``."""
        self._withheld = size
        self._account()

    def _account(self) -> None:
        if self.backlogs is not None and self._backlog is not None:
            self.backlogs.hold(self, self.unsent + self._backlog_sent + self._withheld)

    async def drained(self) -> None:
        """Wait until the socket has taken everything, or the connection has broken."""
        self.flush()
        if self._caught_up is None:
            await trio.lowlevel.checkpoint()
        else:
            await self._caught_up.wait()

    def close(self) -> None:
        """Take no more writes and end the reader's wait. What was written is still sent."""
        if not self.closing:
            self.flush()
        if not self.closing:
            self.closing = True
            self._input.interrupt()

    def abort(self, error: OSError | None = None) -> None:
        """Close the socket now and drop what is unsent."""
        if self._socket is _CLOSED:
            return
        self.error = error
        self.closing = self._ended = True
        self._queue.clear()
        self._backlog = self.on_drained = None
        self.unsent = 0
        if self.backlogs is not None:
            self.backlogs.release(self)
        sock, self._socket = self._socket, _CLOSED
        self._input.forget()
        if self._caught_up is not None:
            self._pump.network.interrupt(sock)
        sock.close()

    async def aclose(self) -> None:
        """Send what is left, then close. Cancelled, it closes at once.

        Closing a socket with unread input resets it, and a reset can destroy our last words before
        the peer reads them. So, unless ``linger`` is off, input is discarded until the peer closes.
        """
        try:
            self.close()
            if self._caught_up is not None:
                await self._caught_up.wait()
            if self._tls is not None:
                self._transmit(self._tls.goodbye())
            if self.linger and not self._ended:
                with trio.move_on_after(LINGER_SECONDS), contextlib.suppress(OSError):
                    await self._discard_input()
        finally:
            self.abort()

    async def _discard_input(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)
        self._tls = None
        while not self._ended:
            with contextlib.suppress(trio.ClosedResourceError):
                await self._input.wait()
            self._read(4 * READ_SIZE)

    def _transmit(self, data: bytes) -> None:
        if not data:
            return
        if self._backlog is not None:  # Only a TLS handshake's records come this way.
            self._backlog = memoryview(b"".join((self._backlog, data)))
            self.unsent += len(data)
            return
        try:
            sent = self._socket.send(data)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            if not (self.keeps_input and isinstance(error, ConnectionError)):
                self.abort(error)
            return
        if sent < len(data):
            self._backlog = memoryview(data)[sent:]
            self._backlog_sent = sent
            self.unsent += len(data) - sent
            if self._pump.nursery is None:
                self.abort(BrokenPipeError("the connection outlived its pump"))
            elif self._caught_up is None:
                self._caught_up = trio.Event()
                self._pump.nursery.start_soon(self._catch_up, self._caught_up)
            self._account()

    async def _catch_up(self, done: trio.Event) -> None:
        try:
            while self._backlog is not None:
                with (
                    trio.move_on_after(self.stall_timeout) as patience,
                    contextlib.suppress(trio.ClosedResourceError),
                ):
                    await self._pump.network.wait_writable(self._socket)
                self._send_backlog(last_try=patience.cancelled_caught)
        except BaseException:
            self.abort()
            raise
        finally:
            self._caught_up = None
            done.set()

    def _send_backlog(self, *, last_try: bool) -> None:
        if self._backlog is None:
            return
        try:
            sent = self._socket.send(self._backlog)
        except BlockingIOError:
            if last_try:
                self.abort(TimeoutError(f"the peer took nothing for {self.stall_timeout:g} s"))
            return
        except OSError as error:
            self.abort(error)
            return
        self.unsent -= sent
        self._backlog = self._backlog[sent:] or None
        self._backlog_sent += sent
        if self.backlogs is not None:
            self.backlogs.release(self)
        self.flush()
        self._account()
        if self._backlog is None:
            self._withheld = 0
            if self.on_drained is not None:
                self.on_drained()

    def _encrypt(self, tls: TlsLayer, data: bytes) -> bytes:
        try:
            return tls.encrypt(data)
        except ssl.SSLError as error:
            self.abort(error)
            return b""

    def _decrypt(self, tls: TlsLayer, records: bytes) -> bytes:
        try:
            data = tls.decrypt(records)
        except ssl.SSLError as error:
            self.abort(error)
            return b""
        if tls.ended:
            self._ended = True
        if tls.outgoing.pending:
            # OpenSSL answers each try at renegotiation with an alert, which could pile up here.
            if self.stalled:
                self.abort(ConnectionAbortedError("the peer renegotiates but does not read"))
            self._transmit(tls.outgoing.read())
        return data


class _ClosedSocket:
    """Stands in after ``abort``, so that nothing can touch a descriptor that was reused."""

    def recv(self, size: int) -> bytes:
        return b""

    def send(self, data: bytes | memoryview) -> int:
        return len(data)

    def shutdown(self, how: int) -> None:
        pass

    def close(self) -> None:
        pass


_CLOSED = _ClosedSocket()


async def dial(pump: Pump, endpoint: Endpoint, tls: ssl.SSLContext | None = None) -> Connection:
    """Connect, with verified TLS if the scheme says so. Failure is an ``OSError``.

    The caller sets the time limit, with a cancel scope.
    """
    connection = Connection(pump, *await pump.network.connect(endpoint.host, endpoint.port))
    if endpoint.secure:
        try:
            await connection.start_tls(tls or client_context(), endpoint.host)
        except BaseException:
            connection.abort()
            raise
    return connection
