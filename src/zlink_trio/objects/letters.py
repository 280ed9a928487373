"""A letter is anything addressed to an object: a message, or an order such as "close".

All of them take the same route and the same mailbox, so they keep their order and follow a move.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from math import inf
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Final

from zlink_trio.contracts import FrameworkError
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.mesh.waiter import ReplyTo
from zlink_trio.objects.records import label

if TYPE_CHECKING:
    from zlink_trio.objects.links import Link

log = logging.getLogger("zlink.objects")

# The verbs are plain numbers because they are compared several times for each message.
SEND: Final = 0
REQUEST: Final = 1
CLIENT_SEND: Final = 2
CLIENT_REQUEST: Final = 3
EVENT: Final = 4  # The last verb that runs a message handler.
FLUSH: Final = 5  # Answered with the object's address, once all before it have arrived.
FIND: Final = 6
CREATE: Final = 7
CLOSE: Final = 8
DELETE: Final = 9
JOIN: Final = 10
ADMIT: Final = 11
LEAVE: Final = 12
PING: Final = 13  # Answered in its turn.
BIND: Final = 14
UNBIND: Final = 15
CHECK: Final = 16
EXPIRE: Final = 17
PUSH: Final = 18
DISCONNECT: Final = 19
CAUGHT_UP: Final = 20

WAKING: Final = frozenset({SEND, REQUEST, CREATE, CLOSE, JOIN, ADMIT, BIND})
"""The verbs that bring a stored object back."""

REFUSABLE: Final = frozenset({REQUEST, CLIENT_REQUEST, JOIN, ADMIT, BIND, CREATE})
"""The verbs that a full or frozen object turns away, rather than queue."""

NO_ARGS: Final[Mapping[str, Any]] = MappingProxyType({})


class Letter:
    """``activate`` names the type to create if there is no such object. ``args`` is plain JSON.

    Between a caller and an object on one host, ``message`` and ``result`` save decoding values
    that nobody can change.
    """

    __slots__ = (
        "activate",
        "args",
        "cell",
        "content_type",
        "deadline",
        "key",
        "message",
        "name",
        "payload",
        "reply_to",
        "result",
        "sender",
        "verb",
    )

    cell: Any  # The Cell whose mailbox it is in.
    sender: Link  # The hop it last came by.

    def __init__(
        self,
        verb: int,
        key: str,
        name: str = "",
        content_type: str = "",
        payload: bytes = b"",
        activate: str | None = None,
        args: Mapping[str, Any] = NO_ARGS,
        reply_to: ReplyTo | None = None,
        deadline: float = inf,
        message: object = None,
    ) -> None:
        self.verb = verb
        self.key = key
        self.name = name
        self.content_type = content_type
        self.payload = payload
        self.activate = activate
        self.args = args
        self.reply_to = reply_to
        self.deadline = deadline
        self.message = message
        self.result: object = UNDECLARED

    def reply(self, head: bytes = b"", body: bytes = b"") -> None:
        if self.reply_to is not None:
            self.reply_to.reply(head, body)

    def fail(self, error: FrameworkError) -> None:
        if self.reply_to is not None:
            self.reply_to.fail(error)
        elif self.verb in (SEND, PUSH):
            log.warning("the message %r to %s failed: %r", self.name, label(self.key), str(error))
