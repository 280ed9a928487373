"""Reusable bundles of registrations."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, final

if TYPE_CHECKING:
    from zlink_trio.app.options import Options
    from zlink_trio.hosting import Monitoring, Services
    from zlink_trio.mesh.handlers import HandlerOptions


class Module:
    """One feature's set-up. Override any hooks, sync or async; they run in this order."""

    def configure_services(self, services: Services) -> Awaitable[None] | None:
        return None

    def configure_zlink(self, options: Options) -> Awaitable[None] | None:
        return None

    def configure_handlers(self, handlers: HandlerOptions) -> Awaitable[None] | None:
        return None

    def configure_monitoring(self, monitoring: Monitoring) -> Awaitable[None] | None:
        return None


@final
class Advanced:
    """``app.advanced()``: the builders themselves, for set-up that is not in a function."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def services(self) -> Services:
        return self._options.services()

    def handlers(self) -> HandlerOptions:
        return self._options.handlers()

    def zlink(self) -> Options:
        return self._options
