"""TLS settings, and the record layer without I/O."""

from __future__ import annotations

import contextlib
import os
import ssl
from collections.abc import Callable
from typing import Self, TypeAlias

from zlink_trio.contracts import ConfigurationError

FilePath: TypeAlias = str | os.PathLike[str]

# OpenSSL's memory buffers never shrink, so they are given this much at a time.
_SLICE = 64 * 1024


class TlsOptions:
    """A listener's certificate and key, as PEM files."""

    def __init__(self) -> None:
        self._certificate: FilePath | None = None
        self._key: FilePath | None = None
        self._password = ""

    def certificate_file(self, path: FilePath) -> Self:
        """The certificate, followed by its chain."""
        self._certificate = path
        return self

    def private_key_file(self, path: FilePath, *, password: str = "") -> Self:
        self._key = path
        self._password = password
        return self

    def _apply(
        self,
        configure: Callable[[TlsOptions], object] | None,
        certificate_file: FilePath | None,
        private_key_file: FilePath | None,
        password: str,
    ) -> None:
        """Take the arguments of a builder's ``configure_tls``."""
        if certificate_file is not None:
            self.certificate_file(certificate_file)
        if private_key_file is not None:
            self.private_key_file(private_key_file, password=password)
        if configure is not None:
            configure(self)

    def _context(self) -> ssl.SSLContext:
        return server_context(self._certificate, self._key, self._password)


def server_context(
    certificate: FilePath | None, key: FilePath | None, password: str = ""
) -> ssl.SSLContext:
    """Load a certificate and its key, or raise ``ConfigurationError`` naming the file."""
    if certificate is None or key is None:
        missing = "certificate_file" if certificate is None else "private_key_file"
        raise ConfigurationError(f"TLS needs a certificate and its key; set {missing}")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    load_certificate(context, certificate, key, password)
    return context


def load_certificate(
    context: ssl.SSLContext, certificate: FilePath, key: FilePath, password: str = ""
) -> None:
    _check_readable("certificate", certificate)
    _check_readable("private key", key)
    try:
        # Without a password, even an empty one, OpenSSL would ask for it on the terminal.
        context.load_cert_chain(certificate, key, password)
    except ssl.SSLError as error:
        cause = (
            "the key belongs to another certificate"
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
            else "both must be PEM, and an encrypted key needs its password"
        )
        raise ConfigurationError(
            f"cannot use the certificate {os.fspath(certificate)!r} with the key "
            f"{os.fspath(key)!r}: {cause}"
        ) from error


def client_context(ca_file: FilePath | None = None) -> ssl.SSLContext:
    """Verifies the server's name and chain against the system's roots, and ``ca_file`` too."""
    context = ssl.create_default_context()
    context.options |= ssl.OP_NO_RENEGOTIATION
    if ca_file is not None:
        trust(context, ca_file)
    return context


def trust(context: ssl.SSLContext, ca_file: FilePath) -> None:
    _check_readable("CA", ca_file)
    try:
        context.load_verify_locations(ca_file)
    except ssl.SSLError as error:
        raise ConfigurationError(f"{os.fspath(ca_file)!r} holds no PEM certificate") from error


def _check_readable(what: str, path: FilePath) -> None:
    try:
        open(path, "rb").close()
    except OSError as error:
        raise ConfigurationError(
            f"cannot read the {what} file {os.fspath(path)!r}: {error.strerror}"
        ) from None


class TlsLayer:
    """One session. After any call, ``outgoing`` may hold records for the peer."""

    __slots__ = ("_incoming", "_session", "ended", "outgoing")

    def __init__(self, context: ssl.SSLContext, server_hostname: str | None) -> None:
        self._incoming = ssl.MemoryBIO()
        self.outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(
            self._incoming, self.outgoing, server_hostname is None, server_hostname
        )
        self.ended = False  # The peer has sent close_notify.

    def shake(self, records: bytes) -> bool:
        """Take the handshake a step on. True when it is done."""
        self._incoming.write(records)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def decrypt(self, records: bytes) -> bytes:
        incoming = self._incoming
        incoming.write(records)
        parts = []
        try:
            # A record holds at most 16 KiB, so each read takes a whole one.
            while incoming.pending:
                if not (part := self._session.read(16384)):
                    self.ended = True
                    break
                parts.append(part)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        return b"".join(parts)

    def encrypt(self, data: bytes) -> bytes:
        if len(data) <= _SLICE:
            self._session.write(data)
            return self.outgoing.read()
        view = memoryview(data)
        records = []
        for start in range(0, len(view), _SLICE):
            self._session.write(view[start : start + _SLICE])
            records.append(self.outgoing.read())
        return b"".join(records)

    def goodbye(self) -> bytes:
        """Our close_notify. The peer's is not waited for."""
        with contextlib.suppress(ssl.SSLError):
            self._session.unwrap()
        return self.outgoing.read()
