"""CURVE keys made from a shared secret, and the ZAP answer that admits only their holders."""

from __future__ import annotations

import functools
import hashlib

import attrs
import zmq
from zmq.utils import z85

ZAP_ENDPOINT = "inproc://zeromq.zap.01"


@attrs.frozen(repr=False)
class Keys:
    """Both key pairs, in Z85. Every holder of the secret derives the same ones."""

    server_secret: bytes
    server_public: bytes
    client_secret: bytes
    client_public: bytes


@functools.lru_cache(maxsize=16)
def derive_keys(secret: str) -> Keys:
    # Slow on purpose: a recorded handshake lets an eavesdropper test guesses offline.
    seed = hashlib.scrypt(secret.encode(), salt=b"zlink-trio mesh 1", n=2**14, r=8, p=1, dklen=64)
    server, client = z85.encode(seed[:32]), z85.encode(seed[32:])
    return Keys(server, zmq.curve_public(server), client, zmq.curve_public(client))


def zap_reply(request: list[bytes], keys: Keys) -> list[bytes]:
    """Answer a ZAP request (ZeroMQ RFC 27). Without this, CURVE admits any client key."""
    version, request_id, _domain, _address, _identity, mechanism, *credentials = request
    admitted = mechanism == b"CURVE" and credentials == [z85.decode(keys.client_public)]
    return [version, request_id, b"200" if admitted else b"400", b"", b"", b""]
