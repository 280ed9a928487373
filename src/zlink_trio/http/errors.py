"""Failures as HTTP shows them: a status, and a JSON body that names the cause."""

from __future__ import annotations

import re
from http import HTTPStatus

import orjson

from zlink_trio.contracts import ErrorKind, FrameworkError
from zlink_trio.http.response import HeaderPairs, ResponseHeaders

_STATUS_OF_KIND = {
    ErrorKind.ProtocolError: 400,
    ErrorKind.Rejected: 403,
    ErrorKind.NotFound: 404,
    ErrorKind.AlreadyExists: 409,
    ErrorKind.TypeMismatch: 409,
    ErrorKind.InvalidOperation: 409,
    ErrorKind.Unavailable: 503,
    ErrorKind.CapacityExceeded: 503,
    ErrorKind.ShuttingDown: 503,
    ErrorKind.DeadlineExceeded: 504,
}
_KINDS = {
    kind: (_STATUS_OF_KIND.get(kind, 500), re.sub(r"\B(?=[A-Z])", "_", kind.name).lower())
    for kind in ErrorKind
}
# Python 3.13 renamed these four; what clients see must not depend on the interpreter.
PHRASES = {status.value: status.phrase for status in HTTPStatus} | {
    413: "Payload Too Large",
    414: "URI Too Long",
    416: "Range Not Satisfiable",
    422: "Unprocessable Content",
}
_NAMES = {
    status: re.sub(r"\W+", "_", phrase.replace("'", "")).lower()
    for status, phrase in PHRASES.items()
}


class HttpError(Exception):
    """Raise it in a handler or middleware to answer with ``status``.

    ``error`` names the cause for programs; it defaults to the status's name, as in
    ``too_many_requests``.
    """

    def __init__(
        self,
        status: int,
        message: str = "",
        *,
        error: str = "",
        headers: HeaderPairs | None = None,
    ) -> None:
        if not 400 <= status <= 599:
            raise ValueError(f"an HttpError's status is from 400 to 599, not {status!r}")
        super().__init__(status, message)
        self.status = int(status)
        self.message = message or PHRASES.get(status, "error")
        self.error = error or _NAMES.get(status, "error")
        self.headers = ResponseHeaders(headers)

    def __str__(self) -> str:
        return f"{self.status} {self.message}"


def describe_failure(error: HttpError | FrameworkError) -> tuple[int, bytes]:
    """The status and body that tell a client about ``error``."""
    status, name = (
        (error.status, error.error) if isinstance(error, HttpError) else _KINDS[error.kind]
    )
    # JSON cannot hold a lone surrogate, and a message may quote anything.
    message = str(error.message).encode(errors="replace").decode()
    return status, orjson.dumps({"error": name, "message": message})
