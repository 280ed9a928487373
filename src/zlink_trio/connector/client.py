"""The connector as applications see it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Final, Generic, NamedTuple, TypeVar, Unpack, final, overload

import trio

from zlink_trio.codecs import TypeCodec
from zlink_trio.connector.inbox import Inbox, Packet, decode
from zlink_trio.connector.keeper import Keeper
from zlink_trio.connector.link import Link
from zlink_trio.connector.settings import ConnectorOptions, Settings
from zlink_trio.connector.states import ConnectorState, Disconnected
from zlink_trio.contracts import (
    CapacityExceeded,
    DeadlineExceeded,
    ProtocolError,
    Request,
    packet_name,
)
from zlink_trio.contracts.messages import UNDECLARED, no_reply_declared, reply_type
from zlink_trio.wire import REQUEST, SEND, codec_of, encode_frame

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")

_PUSHES_PER_CHECKPOINT: Final = 64


@contextlib.asynccontextmanager
async def open_connector(url: str, **options: Unpack[ConnectorOptions]) -> AsyncIterator[Connector]:
    """Connect to ``tcp://``, ``tls://``, ``ws://`` or ``wss://`` for the length of the block.

    The first connection is tried once; what fails it or ``on_connected`` is raised here. Leaving
    the block sends what was queued, then closes.
    """
    connector = Connector(url, Settings(**options))
    failure: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            await nursery.start(connector._keeper.run)
            try:
                yield connector
            finally:
                connector._keeper.close()
    except BaseExceptionGroup as group:
        failure = group.exceptions[0] if len(group.exceptions) == 1 else group
    if failure is not None:
        raise failure


class _Plan(NamedTuple):
    name: str
    codec: int
    encode: Callable[[Any], bytes]
    reply: Any


@final
class Connector:
    """A session with a stream node, made by ``open_connector``. Any task may use it.

    ``async for packet in connector`` gives every push as a ``Packet``, in order. While it is not
    connected, calls raise ``Disconnected``; nothing is ever sent twice.
    """

    def __init__(self, url: str, settings: Settings) -> None:
        self._settings = settings
        self._keeper = Keeper(url, settings, self._greet)
        self._inbox = self._keeper.inbox
        self._plans: dict[tuple[type, str | None], _Plan] = {}
        self._sequence = 0

    @property
    def state(self) -> ConnectorState:
        return self._keeper.state

    @property
    def disconnect(self) -> Disconnected | None:
        """Why the last connection ended. Its ``__cause__`` is what stopped the reconnecting."""
        return self._keeper.disconnect

    @property
    def unread(self) -> int:
        """How many pushes wait to be read."""
        return self._inbox.size

    @overload
    async def request(
        self,
        message: Request[T],
        *,
        name: str | None = None,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        compress: bool = False,
        timeout: float | None = None,
    ) -> T: ...
    @overload
    async def request(
        self,
        message: object,
        *,
        reply: type[T],
        name: str | None = None,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        compress: bool = False,
        timeout: float | None = None,
    ) -> T: ...
    async def request(
        self,
        message: object,
        *,
        reply: Any = UNDECLARED,
        name: str | None = None,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        compress: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Send ``message`` and return the reply, or raise the server's error by its kind.

        Cancelling or timing out stops only the waiting: the handler may still run.
        """
        plan = self._plan(type(message), content_type)
        if reply is UNDECLARED and (reply := plan.reply) is UNDECLARED:
            raise no_reply_declared(message)
        name = name or plan.name
        self._sequence = sequence = self._sequence + 1
        frame = encode_frame(
            REQUEST,
            plan.codec,
            name,
            plan.encode(message),
            sequence,
            metadata=metadata,
            compress=compress,
            max_payload=self._settings.max_payload,
        )
        deadline = self._deadline(timeout)
        await trio.lowlevel.checkpoint_if_cancelled()
        link = self._keeper.link()
        if link.connection.unsent > self._settings.max_unsent:
            await self._wait_for_room(link, deadline)
        answer = await link.call(frame, name, sequence, deadline)
        if not answer.payload and (reply is None or reply is type(None)):
            return None
        try:
            return decode(self._settings.codecs, type(None) if reply is None else reply, answer)
        except ProtocolError as error:
            raise ProtocolError(f"reply to {name!r}: {error.message}", may_have_run=True) from None

    async def send(
        self,
        message: object,
        *,
        name: str | None = None,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        compress: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Queue a one-way ``message``, waiting only while the server is ``max_unsent`` behind."""
        frame = self._one_way(message, name, content_type, metadata, compress)
        await trio.lowlevel.checkpoint_if_cancelled()
        link = self._keeper.link()
        if link.connection.unsent > self._settings.max_unsent:
            await self._wait_for_room(link, self._deadline(timeout))
        link.write(frame)
        await trio.lowlevel.cancel_shielded_checkpoint()

    def send_nowait(
        self,
        message: object,
        *,
        name: str | None = None,
        content_type: str | None = None,
        metadata: Mapping[str, str] | None = None,
        compress: bool = False,
    ) -> None:
        """Like ``send``, but raises ``CapacityExceeded`` rather than wait."""
        link = self._keeper.link()
        if link.connection.unsent > self._settings.max_unsent:
            raise CapacityExceeded(f"over {self._settings.max_unsent} bytes wait to be sent")
        link.write(self._one_way(message, name, content_type, metadata, compress))

    def __aiter__(self) -> AsyncIterator[Packet]:
        return _Pushes(self._inbox, None)

    @overload
    def pushes(self, cls: type[T], /) -> AsyncIterator[T]: ...
    @overload
    def pushes(self, cls: type[T], b: type[U], /) -> AsyncIterator[T | U]: ...
    @overload
    def pushes(self, cls: type[T], b: type[U], c: type[V], /) -> AsyncIterator[T | U | V]: ...
    @overload
    def pushes(self, cls: type[T], /, *more: type[T]) -> AsyncIterator[T]: ...
    def pushes(self, cls: type[Any], /, *more: type[Any]) -> AsyncIterator[Any]:
        """Iterate over the pushes of these classes, decoded and in order. Others stay unread.

        It runs on through reconnects and ends after ``aclose``. If the connector closed for
        another reason, it raises ``Disconnected`` after the last push.
        """
        return _Pushes(self._inbox, {packet_name(each): each for each in (cls, *more)})

    async def wait_for(
        self,
        cls: type[T],
        where: Callable[[T], object] | None = None,
        *,
        name: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """Take the oldest push of ``cls`` that satisfies ``where``, even if it came earlier."""

        def accept(packet: Packet) -> bool:
            try:
                message = packet.decode(cls)
            except ProtocolError:
                return True  # Taken, so that it fails this call and no later one.
            return where is None or bool(where(message))

        name = name or packet_name(cls)
        timeout = self._settings.wait_timeout if timeout is None else timeout
        await trio.lowlevel.checkpoint()
        with trio.move_on_after(timeout):
            return (await self._inbox.take((name,), where and accept)).decode(cls)
        raise DeadlineExceeded(f"no matching {name!r} arrived within {timeout:g} s")

    def on(
        self, cls: type[T], callback: Callable[[T], object] | None, *, name: str | None = None
    ) -> None:
        """Give each push of ``cls`` to a plain function instead of queueing it; ``None`` undoes."""
        if inspect.iscoroutinefunction(callback):
            raise TypeError("on() takes a plain function; to await, iterate over pushes()")
        self._inbox.divert(
            name or packet_name(cls), callback and (lambda packet: callback(packet.decode(cls)))
        )

    def ignore(self, *packets: type | str) -> None:
        """Discard the pushes of these classes or names, now and from now on."""
        for each in packets:
            self._inbox.divert(each if isinstance(each, str) else packet_name(each), lambda _: None)

    async def wait_connected(self) -> None:
        """Wait out a reconnect. Raises ``Disconnected`` if the connector closes instead."""
        await self._keeper.wait_ready()

    async def wait_closed(self) -> Disconnected:
        """Wait until the connector has closed for good, and say why."""
        return await self._keeper.wait_closed()

    async def aclose(self) -> None:
        """Close before the end of the block. Unread pushes can still be read."""
        self._keeper.close()
        await self.wait_closed()

    async def _greet(self) -> None:
        if self._settings.on_connected is not None:
            await self._settings.on_connected(self)

    def _plan(self, cls: type, content_type: str | None) -> _Plan:
        plan = self._plans.get((cls, content_type))
        if plan is None:
            codecs = self._settings.codecs
            codec: TypeCodec[Any] = (
                codecs.for_content(cls, content_type) if content_type else codecs.for_type(cls)
            )
            plan = self._plans[cls, content_type] = _Plan(
                packet_name(cls), codec_of(codec.content_type), codec.encode, reply_type(cls)
            )
        return plan

    def _one_way(
        self,
        message: object,
        name: str | None,
        content_type: str | None,
        metadata: Mapping[str, str] | None,
        compress: bool,
    ) -> bytes:
        plan = self._plan(type(message), content_type)
        return encode_frame(
            SEND,
            plan.codec,
            name or plan.name,
            plan.encode(message),
            metadata=metadata,
            compress=compress,
            max_payload=self._settings.max_payload,
        )

    def _deadline(self, timeout: float | None) -> float:
        if timeout is None:
            timeout = self._settings.request_timeout
        elif not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}")
        return self._keeper.alarms.now() + timeout

    async def _wait_for_room(self, link: Link, deadline: float) -> None:
        with trio.move_on_at(deadline):
            while link.connection.unsent > self._settings.max_unsent:
                await link.connection.drained()
            if link.ended is not None or link.connection.closing:
                raise link.refusal()
            return
        raise DeadlineExceeded("the server is not reading what was sent before")


class _Pushes(Generic[T]):
    """A class, not a generator, so that breaking out of the loop leaves nothing to clean up."""

    def __init__(self, inbox: Inbox, classes: dict[str, type[T]] | None) -> None:
        self._inbox = inbox
        self._classes = classes
        self._count = 0

    def __aiter__(self) -> _Pushes[T]:
        return self

    async def __anext__(self) -> Any:
        if not self._count % _PUSHES_PER_CHECKPOINT:
            await trio.lowlevel.checkpoint()
        self._count += 1
        try:
            packet = await self._inbox.take(self._classes)
        except Disconnected:
            if self._inbox.closed_here:
                raise StopAsyncIteration from None
            raise
        return packet if self._classes is None else packet.decode(self._classes[packet.name])
