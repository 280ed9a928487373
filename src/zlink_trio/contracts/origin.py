"""What an outgoing call owes to the turn of a Spot or actor that it is made from.

Every client that sends something out of the host does this first::

    origin = current_origin.get()
    if origin is not None and origin.gated:
        await origin.commit()

A request also carries ``origin.chain()``, and whoever runs its handler puts ``Origin(chain)`` in
force there. That is how a call that comes back to a turn it holds is noticed on any node.
"""

from __future__ import annotations

from contextvars import ContextVar


class Origin:
    """Work done for a caller that may hold turns. A turn itself is a subclass."""

    __slots__ = ("upstream",)

    def __init__(self, upstream: str) -> None:
        self.upstream = upstream

    @property
    def gated(self) -> bool:
        """Whether nothing may leave before ``commit`` has returned."""
        return False

    async def commit(self) -> None:
        """Save the changed durable state, or raise ``FrameworkError``."""

    def chain(self) -> str:
        """The turns that wait for this work, as opaque text; empty if none does."""
        return self.upstream


current_origin: ContextVar[Origin | None] = ContextVar("zlink_origin", default=None)
