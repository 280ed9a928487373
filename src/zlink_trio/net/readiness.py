"""Waiting for input, the portable way and, for a listener's many sockets on Linux, a cheaper one.

trio arms a socket anew for each wait, which takes a system call and costs about half as much as
answering a small request. A ``Poller`` registers each socket once, edge-triggered, in an epoll of
its own, and trio waits on that.
"""

from __future__ import annotations

import select
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, Task, checkpoint, current_task, reschedule, wait_task_rescheduled

from zlink_trio.net.network import Network, Socket

T = TypeVar("T")


class Readiness:
    """One socket's input. The reader sets ``ready`` to say whether its read may have left some.

    Before it ends a wait, a ``Poller`` calls ``shortcut``, if there is one. The wait goes on if
    that returns true.
    """

    __slots__ = ("_network", "_socket", "hung_up", "ready", "shortcut")

    def __init__(self, network: Network, sock: Socket) -> None:
        self._network = network
        self._socket: Any = sock
        self.ready = True
        self.hung_up = False
        self.shortcut: Callable[[], bool] | None = None

    def wait(self) -> Awaitable[object]:
        """A checkpoint that ends when a read is worth trying."""
        return self._network.wait_readable(self._socket)

    def peer_has_closed(self) -> bool:
        """Whether that is known, though input may be unread."""
        return False

    def interrupt(self) -> None:
        """End the wait, which returns or raises ``trio.ClosedResourceError``."""
        self._network.interrupt(self._socket)

    def forget(self) -> None:
        """Call before the socket closes."""
        self.interrupt()


if sys.platform == "linux":
    _EVENTS = select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET

    class _Woken(outcome.Outcome[None]):
        """An ``outcome.Value(None)`` that can be used again. Making one is a third of a wake-up."""

        def unwrap(self) -> None:
            return None

        def send(self, gen: Generator[T, None, object]) -> T:
            return gen.send(None)

        async def asend(self, agen: AsyncGenerator[T, None]) -> T:
            return await agen.asend(None)

    _WOKEN = _Woken()

    class _Edge(Readiness):
        __slots__ = ("_poller", "_registered", "waiter")

        def __init__(self, poller: Poller, sock: Socket) -> None:
            self._poller = poller
            self._socket = sock
            self._registered = self.hung_up = False
            self.ready = True  # A new client has often sent its request already.
            self.shortcut = None
            self.waiter: Task | None = None

        def wait(self) -> Awaitable[object]:
            if self.ready:
                return checkpoint()
            if not self._registered:
                self._poller.epoll.register(self._socket, _EVENTS)
                self._poller.edges[self._socket.fileno()] = self
                self._registered = True
            if self.waiter is not None:
                raise trio.BusyResourceError("another task is reading this connection")
            self.waiter = current_task()
            return wait_task_rescheduled(self._give_up)

        def peer_has_closed(self) -> bool:
            poll = select.poll()
            poll.register(self._socket, select.POLLRDHUP)
            return bool(poll.poll(0))

        def interrupt(self) -> None:
            if self.waiter is not None:
                reschedule(self.waiter, _WOKEN)
                self.waiter = None

        def forget(self) -> None:
            self.interrupt()
            if self._registered:  # Closing the socket takes it out of the epoll.
                del self._poller.edges[self._socket.fileno()]

        def stand_in(self, waiter: Task, shortcut: Callable[[], bool]) -> None:
            """Do the waiter's work for it. A fault is the waiter's, not the poller's."""
            try:
                if not waiter.context.run(shortcut):
                    self.interrupt()
            except Exception as error:
                if self.waiter is not None:
                    self.waiter = None
                    reschedule(waiter, outcome.Error(error))

        def _give_up(self, raise_cancel: object) -> Abort:
            self.waiter = None
            return Abort.SUCCEEDED

    class Poller:
        def __init__(self) -> None:
            self.edges: dict[int, _Edge] = {}

        def watch(self, sock: Socket) -> Readiness:
            return _Edge(self, sock)

        async def run(self, task_status: trio.TaskStatus[None]) -> None:
            edges = self.edges
            with select.epoll() as self.epoll:
                try:
                    task_status.started()
                    while True:
                        await trio.lowlevel.wait_readable(self.epoll)
                        for descriptor, events in self.epoll.poll(0):
                            if (edge := edges.get(descriptor)) is None:
                                continue  # Closed here, but a forked child still has it.
                            edge.ready = True
                            if events != select.EPOLLIN:
                                # No later edge will announce the end behind the last bytes.
                                edge.hung_up = True
                            if edge.waiter is None:
                                continue
                            if edge.shortcut is None:
                                reschedule(edge.waiter, _WOKEN)
                                edge.waiter = None
                            else:
                                edge.stand_in(edge.waiter, edge.shortcut)
                finally:
                    trio.lowlevel.notify_closing(self.epoll)
