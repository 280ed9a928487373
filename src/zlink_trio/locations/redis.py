"""The store of many machines: one Redis primary, reached through coredis."""

from __future__ import annotations

import itertools
import logging
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from importlib import resources
from typing import Any, cast, final

import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from coredis.connection import TCPConnection, TCPLocation
from coredis.exceptions import (
    AuthenticationFailureError,
    AuthenticationRequiredError,
    BusyLoadingError,
    RedisError,
    ResponseError,
    UnknownCommandError,
)

from zlink_trio.locations.batching import (
    BATCH_BYTES,
    COMMIT,
    DONE,
    READ,
    REFUSED,
    Answer,
    BatchingStore,
    Link,
    LinkError,
    Request,
)

_SCRIPT = resources.files(__package__).joinpath("redis_batch.lua").read_bytes()
_REMEDY = "or pass trust_persistence=True to add_location_store()"

# coredis logs a traceback for each attempt to connect, where we report an outage once. This mutes
# it in the tasks of our connections, and nowhere else.
_OURS = ContextVar("zlink_redis_connection", default=False)
logging.getLogger("coredis").addFilter(lambda record: not _OURS.get())


@final
class RedisStore(BatchingStore):
    """A location store under ``prefix`` in one Redis database. ``tls`` turns TLS on."""

    def __init__(
        self,
        host: str = "localhost",
        port: int = 6379,
        *,
        database: int = 0,
        username: str | None = None,
        password: str | None = None,
        tls: ssl.SSLContext | None = None,
        prefix: str = "zlink:",
        timeout: float = 5.0,
        trust_persistence: bool = False,
    ) -> None:
        super().__init__(timeout)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._name = f"redis{'s' if tls else ''}://{address}/{database}?prefix={prefix}"
        self._prefix = prefix.encode()
        self._trusted = trust_persistence
        # A bare connection, not a client: it has no pool and never sends a command again.
        self._dial: Callable[[], TCPConnection] = lambda: TCPConnection(
            TCPLocation(host, port),
            db=database,
            username=username,
            password=password,
            ssl_context=tls,
            socket_keepalive=True,
        )

    def __repr__(self) -> str:
        return self._name

    async def durability_problem(self) -> str | None:
        if self._trusted:
            return None
        # INFO, because hosted Redis services disable CONFIG.
        _, text = await self._call(("info",), 1, 0)
        info = dict(line.partition(":")[::2] for line in text.decode().splitlines())
        if not info.keys() >= {"aof_enabled", "maxmemory_policy"}:
            return f"{self!r} does not say how it keeps data: allow the INFO command, {_REMEDY}"
        faults = {}
        # Whatever maxmemory is now: it can be set at any time, and hosted services may hide it.
        if info["maxmemory_policy"] != "noeviction":
            faults[f"evicts keys ({info['maxmemory_policy']})"] = "maxmemory-policy noeviction"
        if info["aof_enabled"] != "1":
            faults["has no append-only file"] = "appendonly yes"
        if not faults:
            return None
        return f"{self!r} {' and '.join(faults)}: set {' and '.join(faults.values())}, {_REMEDY}"

    def _new_link(self) -> Link:
        return _Connection(self._dial(), self._prefix)


class _Connection:
    def __init__(self, connection: TCPConnection, prefix: bytes) -> None:
        self._connection = connection
        self._prefix = prefix
        self._demoted = False

    @property
    def usable(self) -> bool:
        return self._connection.usable and not self._demoted

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        _OURS.set(True)
        # coredis raises only if it cannot connect. When a connection is lost later, it returns.
        try:
            await self._connection.run(task_status=cast(Any, task_status))
            return
        except RedisError as error:
            reason = _reason(error)
        finally:
            # coredis leaves these open when it cannot connect, and each warns when collected.
            for part in vars(self._connection).values():
                if isinstance(part, MemoryObjectReceiveStream | MemoryObjectSendStream):
                    part.close()
        # It reports a cancelled handshake as a failed one.
        await trio.lowlevel.checkpoint_if_cancelled()
        # Out here, so that the error does not carry the original, which may quote our password.
        raise LinkError(reason)

    async def exchange(self, requests: list[Request]) -> list[Answer]:
        arguments: list[Any] = [_SCRIPT, 0, self._prefix, BATCH_BYTES]
        for request in requests:
            flat = _flatten(request)
            arguments += (request[0], len(flat), *flat)
        try:
            reply = await self._connection.create_request(b"EVAL", *arguments, decode=False)
        except (ResponseError, BusyLoadingError) as error:
            raise LinkError(_reason(error), may_have_run=False) from None
        except Exception as error:
            # coredis passes on whatever ended the connection, from TLS and the socket too.
            raise LinkError(_reason(error)) from None
        answers = cast(list[Answer], reply)
        for answer in answers:
            if answer[0] != DONE:
                answer[1] = answer[1].decode(errors="replace")
                # After a failover the name may lead to the new primary.
                self._demoted |= answer[0] == REFUSED and "READONLY" in answer[1]
        return answers


def _flatten(request: Request) -> Any:
    if request[0] == COMMIT:
        _, expect, puts, deletes = request
        return (len(expect), len(puts), *itertools.chain(*expect, *puts, deletes))
    return request[1] if request[0] == READ else request[1:]


def _reason(error: BaseException) -> str:
    """The root cause in a few words. An "unknown command" reply is withheld: it quotes HELLO."""
    if isinstance(error, AuthenticationFailureError):
        return "the user name or password is wrong"
    if isinstance(error, AuthenticationRequiredError):
        return "it needs a password: redis://:PASSWORD@host"
    if isinstance(error, UnknownCommandError):
        return "it lacks HELLO or EVAL: Redis 6 or later is needed, with scripting"
    if isinstance(error, BaseExceptionGroup):
        return _reason(error.exceptions[0])
    cause = None if isinstance(error, ssl.SSLError) else error.__cause__
    return (cause and _reason(cause)) or str(error) or "the connection was closed"
