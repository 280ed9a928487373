"""The store of many machines: one Redis primary, which runs each batch as one script."""

from __future__ import annotations

import functools
import hashlib
import itertools
import ssl
from importlib import resources
from typing import Any, final

import hiredis
import trio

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
_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_REMEDY = "or pass trust_persistence=True to add_location_store()"

# By how an error reply begins. Redis's own text for an unknown command may quote our password.
_REASONS = {
    "WRONGPASS": "the user name or password is wrong",
    "NOAUTH": "it needs a password: redis://:PASSWORD@host",
    "ERR unknown command": "it lacks HELLO or EVAL: Redis 6 or later is needed, with scripting",
}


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
        self._trusted = trust_persistence
        login = ("AUTH", username or "default", password or "") if username or password else ()
        greeting: list[Request] = [("HELLO", 2, *login)]
        if database:
            greeting.append(("SELECT", database))
        self._dial = functools.partial(_Connection, host, port, tls, greeting, prefix.encode())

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
        return self._dial()


class _Connection:
    """One command at a time on one socket. hiredis does the protocol, and no I/O."""

    _stream: trio.abc.Stream

    def __init__(
        self,
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
        greeting: list[Request],
        prefix: bytes,
    ) -> None:
        self._address = host, port
        self._tls = tls
        self._greeting = greeting
        self._prefix = prefix
        self._reader = hiredis.Reader()
        self._demoted = False

    @property
    def usable(self) -> bool:
        """Redis says nothing unasked, so a readable socket has been closed. Nothing is in doubt."""
        return not (self._demoted or self._socket.fileno() < 0 or self._socket.is_readable())

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        try:
            self._stream = tcp = await trio.open_tcp_stream(*self._address)
        except OSError as error:
            raise LinkError(_root_cause(error)) from None
        with tcp.socket as self._socket:
            if self._tls is not None:
                self._stream = trio.SSLStream(tcp, self._tls, server_hostname=self._address[0])
            for command in self._greeting:
                _checked(await self._ask(*command))
            task_status.started()
            await trio.sleep_forever()

    async def exchange(self, requests: list[Request]) -> list[Answer]:
        arguments: list[Any] = [0, self._prefix, BATCH_BYTES]
        for request in requests:
            flat = _flatten(request)
            arguments += (request[0], len(flat), *flat)
        reply = await self._ask("EVALSHA", _DIGEST, *arguments)
        if isinstance(reply, hiredis.ReplyError):  # It did not start, and is probably not loaded.
            reply = await self._ask("EVAL", _SCRIPT, *arguments)
        answers: list[Answer] = _checked(reply)
        for answer in answers:
            if answer[0] != DONE:
                answer[1] = answer[1].decode(errors="replace")
                # After a failover the name may lead to the new primary.
                self._demoted |= answer[0] == REFUSED and "READONLY" in answer[1]
        return answers

    async def _ask(self, *command: Any) -> Any:
        try:
            await self._stream.send_all(hiredis.pack_command(command))
            while (reply := self._reader.gets()) is False:
                if not (data := await self._stream.receive_some()):
                    raise LinkError("the connection was closed")
                self._reader.feed(bytes(data))
        except (trio.BrokenResourceError, trio.ClosedResourceError, hiredis.ProtocolError) as error:
            raise LinkError(_root_cause(error)) from None
        return reply


def _flatten(request: Request) -> Any:
    if request[0] == COMMIT:
        _, expect, puts, deletes = request
        return (len(expect), len(puts), *itertools.chain(*expect, *puts, deletes))
    return request[1] if request[0] == READ else request[1:]


def _checked(reply: Any) -> Any:
    if not isinstance(reply, hiredis.ReplyError):
        return reply
    text = str(reply)
    reason = next((why for start, why in _REASONS.items() if text.startswith(start)), text)
    raise LinkError(reason, may_have_run=False)


def _root_cause(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _root_cause(error.exceptions[0])
    return _root_cause(error.__cause__) if error.__cause__ else str(error)
