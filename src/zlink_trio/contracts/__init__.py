"""Errors and message declarations, shared by servers and clients."""

from zlink_trio.contracts.errors import (
    AlreadyExists,
    CapacityExceeded,
    ConfigurationError,
    DataLost,
    DeadlineExceeded,
    ErrorKind,
    FrameworkError,
    InternalFailure,
    InvalidOperation,
    NotConfigured,
    NotFound,
    ProtocolError,
    Rejected,
    ShuttingDown,
    TypeMismatch,
    Unavailable,
)
from zlink_trio.contracts.messages import Int64, Request, packet, packet_name

__all__ = [
    "AlreadyExists",
    "CapacityExceeded",
    "ConfigurationError",
    "DataLost",
    "DeadlineExceeded",
    "ErrorKind",
    "FrameworkError",
    "Int64",
    "InternalFailure",
    "InvalidOperation",
    "NotConfigured",
    "NotFound",
    "ProtocolError",
    "Rejected",
    "Request",
    "ShuttingDown",
    "TypeMismatch",
    "Unavailable",
    "packet",
    "packet_name",
]
