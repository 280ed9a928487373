"""Who the client is, when proxies that are named as trusted stand in between."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence
from typing import TypeAlias

from zlink_trio.http.heads import Fields
from zlink_trio.net.endpoints import format_address
from zlink_trio.net.network import Address

IpAddress: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address
IpNetwork: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network


class Client:
    """The far end of one connection."""

    __slots__ = ("_peer", "_secure", "_trusted")

    def __init__(self, peer: Address, secure: bool, trusted: Sequence[IpNetwork] = ()) -> None:
        self._peer = peer
        self._secure = secure
        self._trusted = trusted

    def address(self, fields: Fields) -> str:
        return self._forwarded(fields) or self._peer[0]

    def endpoint(self, fields: Fields) -> str:
        return self._forwarded(fields) or format_address(*self._peer)

    def scheme(self, fields: Fields) -> str:
        stated = fields.get(b"x-forwarded-proto", b"").rpartition(b",")[2].strip().lower()
        if stated in (b"http", b"https") and self._trusts(_ip(self._peer[0])):
            return stated.decode()
        return "https" if self._secure else "http"

    def _forwarded(self, fields: Fields) -> str:
        """Each proxy appends whom it spoke to, so the first stranger from the right is the client.

        Whatever stands further left is that client's own claim.
        """
        chain = fields.get(b"x-forwarded-for")
        if chain is None or not self._trusts(_ip(self._peer[0])):
            return ""
        client = ""
        for hop in reversed(chain.decode("latin-1").split(",")):
            if (address := _ip(hop.strip())) is None:
                break
            client = str(address)
            if not self._trusts(address):
                break
        return client

    def _trusts(self, address: IpAddress | None) -> bool:
        return address is not None and any(address in network for network in self._trusted)


def _ip(text: str) -> IpAddress | None:
    """Read an address, which some proxies write with a port."""
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
