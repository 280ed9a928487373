"""The application's own hosted services."""

from __future__ import annotations

import inspect
from typing import Any

import trio

from zlink_trio.contracts import ConfigurationError
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.signatures import is_async, name_of
from zlink_trio.hosting.tree import Stage


def install(host: Host, service: Any) -> None:
    name = hosted_name(service)
    run = getattr(service, "run", None)
    if not (callable(run) and is_async(run) and "task_status" in inspect.signature(run).parameters):
        host.problems.add(f"hosted service {name} needs a method async def run(self, task_status)")
    if hasattr(service, "drain") and not is_async(service.drain):
        host.problems.add(f"hosted service {name}: drain must be async def drain(self)")
    host.tree.add(
        Stage.USER, name, _Injected(host, service) if isinstance(service, type) else service
    )


def hosted_name(service: Any) -> str:
    return name_of(service if isinstance(service, type) or callable(service) else type(service))


class _Injected:
    """A hosted service given as a class, built when its turn to start comes.

    If the class is a registered singleton, that instance runs, so handlers can reach it.
    """

    def __init__(self, host: Host, cls: type) -> None:
        self._container = host.container
        self._cls = cls
        host.prepare(self._plan)

    def _plan(self) -> None:
        self._provider = self._container.registered_or_built(self._cls)
        if scoped := self._provider.scoped_through:
            raise ConfigurationError(
                f"hosted service {name_of(self._cls)} would keep the scoped service {scoped} past "
                f"its scope; make {scoped} a singleton or transient"
            )

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        self._service = await self._provider.build(self._container.root)
        await self._service.run(task_status=task_status)

    async def drain(self) -> None:
        if hasattr(self._service, "drain"):
            await self._service.drain()
