"""The error kinds that cross process boundaries, and the error of a bad set-up."""

from __future__ import annotations

import enum
from typing import Any, ClassVar


class ErrorKind(enum.IntEnum):
    """Why a call failed. The names travel to stream clients, the numbers between nodes."""

    NotFound = 0
    AlreadyExists = 1
    TypeMismatch = 2
    NotConfigured = 3
    Rejected = 4
    Unavailable = 5
    CapacityExceeded = 6
    DeadlineExceeded = 7
    ShuttingDown = 8
    ProtocolError = 9
    InvalidOperation = 10
    DataLost = 11
    InternalFailure = 12


_PASSING = frozenset(
    {
        ErrorKind.Unavailable,
        ErrorKind.CapacityExceeded,
        ErrorKind.DeadlineExceeded,
        ErrorKind.ShuttingDown,
    }
)


class FrameworkError(Exception):
    """A failure that reaches the caller with its kind and message, wherever the caller is.

    ``message`` may be shown to HTTP and stream clients. ``detail`` holds what only operators and
    other nodes may see, such as node ids and addresses; ``str(error)`` has both.
    ``may_have_run`` is false only when the handler surely never started.
    """

    kind: ClassVar[ErrorKind] = ErrorKind.InternalFailure

    def __init__(self, message: str = "", *, detail: str = "", may_have_run: bool = False) -> None:
        super().__init__(message)
        self.message = message or self.kind.name
        self.detail = detail
        self.may_have_run = may_have_run

    def __str__(self) -> str:
        return f"{self.message} ({self.detail})" if self.detail else self.message

    @property
    def is_retriable(self) -> bool:
        """Whether the cause is passing and the call surely did not run."""
        return self.kind in _PASSING and not self.may_have_run

    @staticmethod
    def of(
        kind: ErrorKind, message: str, *, detail: str = "", may_have_run: bool = False
    ) -> FrameworkError:
        """Build the subclass for ``kind``."""
        return _BY_KIND[kind](message, detail=detail, may_have_run=may_have_run)

    def copy(self, *, may_have_run: bool | None = None) -> FrameworkError:
        """The error as a remote caller would get it: no traceback, nothing shared."""
        ran = self.may_have_run if may_have_run is None else may_have_run
        return self.of(self.kind, self.message, detail=self.detail, may_have_run=ran)


class NotFound(FrameworkError):
    """No such route, channel, node, object or handler."""

    kind = ErrorKind.NotFound


class AlreadyExists(FrameworkError):
    """The id is taken."""

    kind = ErrorKind.AlreadyExists


class TypeMismatch(FrameworkError):
    """The id belongs to an object of another type."""

    kind = ErrorKind.TypeMismatch


class NotConfigured(FrameworkError):
    """This host lacks the role or store that the call needs."""

    kind = ErrorKind.NotConfigured


class Rejected(FrameworkError):
    """The application refused the call."""

    kind = ErrorKind.Rejected


class Unavailable(FrameworkError):
    """The target or the store cannot be reached."""

    kind = ErrorKind.Unavailable


class CapacityExceeded(FrameworkError):
    """A queue, room or size limit is reached."""

    kind = ErrorKind.CapacityExceeded


class DeadlineExceeded(FrameworkError):
    """Time ran out."""

    kind = ErrorKind.DeadlineExceeded


class ShuttingDown(FrameworkError):
    """The host takes no new work."""

    kind = ErrorKind.ShuttingDown


class ProtocolError(FrameworkError):
    """The input is malformed."""

    kind = ErrorKind.ProtocolError


class InvalidOperation(FrameworkError):
    """The call is not allowed in the present state."""

    kind = ErrorKind.InvalidOperation


class DataLost(FrameworkError):
    """Stored state is missing or will not decode."""

    kind = ErrorKind.DataLost


class InternalFailure(FrameworkError):
    """A handler or the framework failed. The cause is in the log of the node that ran it."""

    kind = ErrorKind.InternalFailure


_BY_KIND = {subclass.kind: subclass for subclass in FrameworkError.__subclasses__()}


class ConfigurationError(Exception):
    """The host cannot start as configured. ``problems`` has one line for each mistake."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join((f"{len(self.problems)} configuration problems:", *self.problems))


def sole_cause(error: BaseException) -> BaseException:
    """Take an error out of the exception groups that nurseries wrap around it."""
    cause: Any = error
    while isinstance(cause, BaseExceptionGroup) and len(cause.exceptions) == 1:
        cause = cause.exceptions[0]
    return cause  # type: ignore[no-any-return]
