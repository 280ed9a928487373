"""The transport on ZeroMQ: one ROUTER for each node, made to behave as plain connections.

- A dial is one TCP connection under a fresh routing id, and libzmq never reconnects, so a
  restarted peer cannot be handed its predecessor's messages.
- The send queue has no limit here; credit bounds it.
- A socket's descriptor is edge-triggered, and any call on the socket may consume the edge. So a
  reader waits only after ``EVENTS`` showed nothing, and ``EVENTS`` is read again after each send.
- A ROUTER does not say whose connection ended, and its monitor gives only the descriptor, late. So
  an accepted connection with that number is sent an empty message, which fails if it is gone.
- Nor can it close an accepted connection, or limit their number. ``strangers.py`` does both. The
  monitor's queue holds 1,001 events and blocks libzmq's thread when full, so libzmq never accepts
  further ahead than that.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NoReturn

import trio
import zmq
from zmq.backend import Socket as _Backend
from zmq.utils.monitor import parse_monitor_message

from zlink_trio.mesh.complaints import Complaints
from zlink_trio.mesh.curve import ZAP_ENDPOINT, Keys, derive_keys, zap_reply
from zlink_trio.mesh.strangers import Strangers
from zlink_trio.mesh.transport import (
    Connection,
    OwnAddress,
    Receiver,
    Socket,
    SocketSettings,
    Transport,
)
from zlink_trio.mesh.wakeup import Wakeup
from zlink_trio.net.endpoints import Endpoint

# Plain integers and the backend's own methods: enum flags and pyzmq's wrappers cost microseconds.
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_send: Any = _Backend.send
_recv: Any = _Backend.recv
_get: Any = _Backend.get

_MESSAGES_PER_PASS = 64
_BYTES_PER_PASS = 128 * 1024
_LINGER_MS = 250
_CURVE_OVERHEAD = 64
_DIALLED = b"d"
_SWEEP_DELAYS = (0.001, 0.01, 0.1)
_EVENTS_PER_PASS = 32  # Few, so that a handshake has some passes before a crowd pushes it out.
_DESCRIPTORS_TO_OPEN = 12
_HEAP_BLOCK_BYTES = 16 * 1024 * 1024
_NEVER_MS = 2**31 - 1

_ENDINGS: dict[int, str] = {
    zmq.EVENT_CONNECT_RETRIED: "nothing accepts connections there",
    zmq.EVENT_DISCONNECTED: "the connection was closed",
}
_REFUSALS: dict[int, str] = {
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: (
        "the other side hung up during the handshake, as it does when secret= differs"
    ),
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "the handshake failed: secret= is missing or differs",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the client's key does not come from the secret",
}


class ZmqTransport(Transport):
    @contextlib.asynccontextmanager
    async def open(self, settings: SocketSettings) -> AsyncIterator[Socket]:
        keys = None
        if settings.secret is not None:
            keys = await trio.to_thread.run_sync(derive_keys, settings.secret)
        with _naming_failure(settings):
            address = None if settings.bind is None else await _resolve(settings.bind)
        _check_descriptors(settings.owner)
        _keep_freed_buffers()
        # A context has one ZAP handler, and each socket may have a secret of its own.
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        try:
            with contextlib.ExitStack() as sockets:
                router = _Router(context, sockets, settings, keys, address)
                watching = trio.CancelScope(shield=True)  # A cancelled node still says goodbye.
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(router.keep_watch, watching)
                    try:
                        yield router
                    finally:
                        watching.cancel()
        finally:
            with trio.CancelScope(shield=True):  # This also frees a thread that the monitor blocks.
                await trio.to_thread.run_sync(context.term)


class _Pipe:
    __slots__ = ("_router", "address", "descriptor", "gone", "open", "route")

    def __init__(self, router: _Router, route: bytes, address: str = "") -> None:
        self._router = router
        self.route = route
        self.address = address  # Empty for an accepted connection.
        self.descriptor = -1  # Known once it has brought a message.
        self.open = True
        self.gone = False

    @property
    def heard(self) -> bool:
        return self.descriptor >= 0

    def send(self, message: bytes) -> bool:
        if self.gone:  # libzmq would queue it for a dialled connection.
            return False
        router = self._router
        sock = router.socket
        try:
            _send(sock, self.route, _MORE)
            _send(sock, message, _LAST)
        except zmq.ZMQError:
            router.mark_ended(self, _ENDINGS[zmq.EVENT_DISCONNECTED])
            return False
        if not router.reading and _get(sock, _EVENTS) & _POLLIN:
            router.unread.set()
        return True

    def close(self) -> None:
        if self.open:
            self.open = False
            if self.address:
                self._router.hang_up(self)
            elif self.heard:  # It stays until the peer leaves, or goes as a stranger's.
                self._router.strangers.release(self.descriptor)


class _Router:
    _receiver: Receiver

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        sockets: contextlib.ExitStack,
        settings: SocketSettings,
        keys: Keys | None,
        address: str | None,
    ) -> None:
        def new_socket(kind: int) -> zmq.Socket[bytes]:
            made = sockets.enter_context(context.socket(kind))
            made.linger = 0
            return made

        self.port = 0
        self._bound = ""
        self.reading = False
        self.unread = Wakeup()
        self._complaints = Complaints(settings.owner, trio.current_time)
        self._keys = keys
        self._pipes: dict[bytes, _Pipe] = {}
        self._dialled: dict[str, _Pipe] = {}
        self._ended: dict[_Pipe, str] = {}
        self._sweep_due = Wakeup()
        self._doubted: set[int] = set()

        self._zap = new_socket(zmq.REP)
        self._zap.bind(ZAP_ENDPOINT)
        self._monitor = new_socket(zmq.PAIR)
        self._monitor.rcvhwm = 1  # libzmq adds the 1,000 of its own end.
        sock = self.socket = new_socket(zmq.ROUTER)
        sock.linger = _LINGER_MS
        sock.router_mandatory = 1
        # With -1, libzmq would hang up by itself, and drop the input that we have yet to read.
        sock.reconnect_ivl = _NEVER_MS
        sock.sndhwm = 0
        sock.backlog = 1024
        sock.tcp_keepalive = 1
        sock.tcp_keepalive_idle = 60
        sock.maxmsgsize = settings.max_message_bytes + _CURVE_OVERHEAD
        sock.monitor("inproc://monitor", zmq.EVENT_ACCEPTED + sum(_ENDINGS) + sum(_REFUSALS))
        self._monitor.connect("inproc://monitor")
        if address is not None:
            with _naming_failure(settings):
                self._bind(address)
        self.strangers = Strangers(self.port, settings.patience, self._complaints)

    def _bind(self, address: str) -> None:
        if self._keys is not None:
            self.socket.curve_server = 1
            self.socket.curve_secretkey = self._keys.server_secret
        self.socket.ipv6 = "[" in address
        self.socket.bind(address)
        self._bound = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.port = int(self._bound.rpartition(":")[2])

    async def dial(self, endpoint: Endpoint) -> Connection:
        address = await _resolve(endpoint)
        if address == self._bound:  # To libzmq, hanging up on it would mean closing the listener.
            raise OwnAddress
        if address in self._dialled:  # libzmq can only hang up on all connections to an address.
            return self._dialled[address]
        pipe = _Pipe(self, _DIALLED + os.urandom(8), address)
        sock = self.socket
        if self._keys is not None:  # The listener keeps the options that it was bound with.
            sock.curve_serverkey = self._keys.server_public
            sock.curve_publickey = self._keys.client_public
            sock.curve_secretkey = self._keys.client_secret
        sock.ipv6 = "[" in address
        sock.connect_routing_id = pipe.route
        try:
            sock.connect(address)
        except zmq.ZMQError as error:
            raise OSError(error.errno, error.strerror) from None
        self._pipes[pipe.route] = self._dialled[address] = pipe
        self.unread.set()
        return pipe

    def hang_up(self, pipe: _Pipe) -> None:
        del self._pipes[pipe.route], self._dialled[pipe.address]
        self.socket.linger = _LINGER_MS if pipe.heard and not pipe.gone else 0
        self.socket.disconnect(pipe.address)
        self.socket.linger = _LINGER_MS
        self.unread.set()

    def mark_ended(self, pipe: _Pipe, reason: str) -> None:
        pipe.gone = True
        self._ended.setdefault(pipe, reason)
        self.unread.set()

    async def keep_watch(self, scope: trio.CancelScope) -> None:
        """Look after the connections, from before the node reads any of them."""
        with scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_take_each, self._monitor, self._note_event)
                nursery.start_soon(self._sweep)
                nursery.start_soon(self.strangers.run)
                if self._keys is not None:
                    nursery.start_soon(_take_each, self._zap, self._authenticate)

    async def serve(self, receiver: Receiver) -> NoReturn:
        self._receiver = receiver
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read_leftovers)
            descriptor = self.socket.fileno()
            while True:
                while self._read():  # Asking again can wait until what was read has been answered.
                    await trio.lowlevel.cancel_shielded_checkpoint()
                    await trio.lowlevel.checkpoint()
                await trio.lowlevel.wait_readable(descriptor)

    async def _read_leftovers(self) -> None:
        while True:
            await self.unread.wait()
            self._read()

    def _read(self) -> bool:
        """Deliver a bounded amount of input. Says whether there was any."""
        sock, pipes = self.socket, self._pipes
        messages, size = _MESSAGES_PER_PASS, _BYTES_PER_PASS
        self.reading = True
        while _get(sock, _EVENTS) & _POLLIN:
            if not messages or size < 0:
                self.unread.set()
                self.reading = False
                return True
            route = _recv(sock, _LAST)
            pipe = pipes.get(route)
            if pipe is None or pipe.descriptor < 0:
                pipe, message = self._read_first(pipe or _Pipe(self, route))
            else:
                message = _recv(sock, _LAST)
            while _get(sock, _RCVMORE):  # No node sends more parts.
                _recv(sock, _LAST)
            messages -= 1
            size -= len(message)
            if message and pipe.open:
                self._receiver.received(pipe, message)
        self.reading = False
        if self._ended:
            self._report_ended()
        return messages < _MESSAGES_PER_PASS

    def _read_first(self, pipe: _Pipe) -> tuple[_Pipe, bytes]:
        frame = self.socket.recv(_LAST, copy=False)
        left_over = pipe.route.startswith(_DIALLED) and not pipe.address  # From a hang-up.
        if left_over or not frame:
            return pipe, b""
        try:
            pipe.descriptor = frame.get(zmq.SRCFD)
        except zmq.ZMQError:  # libzmq notes none for a connection that was reset before it looked.
            return pipe, b""
        if not pipe.address:
            self._pipes[pipe.route] = pipe
            self.strangers.hold(pipe.descriptor)
        return pipe, frame.bytes

    def _report_ended(self) -> None:
        ended, self._ended = self._ended, {}
        for pipe, reason in ended.items():
            if not pipe.address:
                self._pipes.pop(pipe.route, None)
            if pipe.open:
                pipe.close()
                self._receiver.closed(pipe, reason)

    def _note_event(self, message: list[bytes]) -> None:
        event = parse_monitor_message(message)
        kind, descriptor = event["event"], event["value"]
        if kind == zmq.EVENT_ACCEPTED:
            self.strangers.came(descriptor)
            return
        reason = _ENDINGS.get(kind) or _REFUSALS[kind]
        disconnected = kind == zmq.EVENT_DISCONNECTED
        pipe = self._dialled.get(event["endpoint"].decode())
        # The event may be a late one of an earlier dial to that address.
        if pipe and (not pipe.heard or (disconnected and descriptor == pipe.descriptor)):
            self.mark_ended(pipe, reason)
        if disconnected:
            self.strangers.left(descriptor)
            self._doubted.add(descriptor)
            self._sweep_due.set()
        elif kind in _REFUSALS and pipe is None:
            # A TCP health check also hangs up without a word.
            wordless = kind == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            level = logging.INFO if wordless else logging.WARNING
            self._complaints.say(f"refused a connection: {reason}", level)

    async def _sweep(self) -> None:
        while True:
            await self._sweep_due.wait()
            doubted, self._doubted = self._doubted, set()
            for delay in _SWEEP_DELAYS:  # The event comes a moment before the pipe is shut.
                await trio.sleep(delay)
                for pipe in self._pipes.values():
                    if not pipe.address and (pipe.descriptor in doubted or not pipe.open):
                        pipe.send(b"")

    def _authenticate(self, request: list[bytes]) -> None:
        assert self._keys is not None
        self._zap.send_multipart(zap_reply(request, self._keys), _LAST)


async def _take_each(sock: zmq.Socket[bytes], take: Callable[[list[bytes]], None]) -> None:
    while True:
        for _ in range(_EVENTS_PER_PASS):
            while not _get(sock, _EVENTS) & _POLLIN:
                await trio.lowlevel.wait_readable(sock.fileno())
            take(sock.recv_multipart(_LAST))
        await trio.lowlevel.checkpoint()


def _check_descriptors(owner: str) -> None:
    """libzmq aborts the process if it runs out of them while it sets itself up."""
    try:
        with contextlib.ExitStack() as opened:
            for _ in range(_DESCRIPTORS_TO_OPEN):
                opened.enter_context(socket.socket())
    except OSError as error:
        raise OSError(
            error.errno,
            f"{owner} needs {_DESCRIPTORS_TO_OPEN} free file descriptors to start: "
            f"{error.strerror}; raise the limit (ulimit -n)",
        ) from None


def _keep_freed_buffers() -> None:
    """Stop glibc from giving each large buffer back to the kernel, to be faulted in again.

    Once a block has been freed, it serves all smaller ones from its heap and keeps twice that much
    free (mallopt(3), on the dynamic threshold). This block's pages are never touched.
    """
    bytes(_HEAP_BLOCK_BYTES)


@contextlib.contextmanager
def _naming_failure(settings: SocketSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        cause = error.strerror if isinstance(error, OSError) else zmq.strerror(error.errno or 0)
        message = f"{settings.owner} cannot listen on {settings.bind}: {cause}"
        raise OSError(error.errno, message) from None


async def _resolve(endpoint: Endpoint) -> str:
    """Look the host up here: libzmq would do it in the thread that moves every link's bytes."""
    lookup = functools.partial(trio.socket.getaddrinfo, type=socket.SOCK_STREAM)
    try:
        found = await lookup(endpoint.host, endpoint.port)
    except UnicodeError:
        raise OSError(0, "the host name is malformed") from None
    address = min(found, key=lambda entry: entry[0] != socket.AF_INET)[4]
    return str(Endpoint("tcp", str(address[0]), endpoint.port))
