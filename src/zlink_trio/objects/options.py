"""The part of ``Options`` that installs Spots and actors on the host's meshes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from zlink_trio.hosting.host import Host
from zlink_trio.hosting.tree import Stage
from zlink_trio.mesh.options import MeshOptions
from zlink_trio.objects.base import EntrySpot
from zlink_trio.objects.blueprints import ACTOR_KIND, ENTRY, Blueprint, Factory
from zlink_trio.objects.builder import MeshBuilder
from zlink_trio.objects.clients import ActorClient, BoundSessions, SpotClient, SpotPublisher
from zlink_trio.objects.edge import Gateway
from zlink_trio.objects.managers import ActorManager, SpotManager
from zlink_trio.objects.query import LocationQuery
from zlink_trio.objects.runtime import Objects

_SERVICES = (ActorClient, ActorManager, LocationQuery, SpotClient, SpotManager, SpotPublisher)


class ObjectOptions(MeshOptions):
    _gateway: Gateway | None = None
    _objects: Objects | None = None
    _move_between_turns = False

    def add_route_mesh(self, name: str) -> MeshBuilder:
        """Join a mesh, whose nodes link with each other and share channels and objects."""
        return cast(MeshBuilder, super().add_route_mesh(name))

    def _new_mesh_builder(self, name: str) -> MeshBuilder:
        return MeshBuilder(name, self._problems)

    def _install(self, host: Host) -> None:
        super()._install(host)
        builders = {name: cast(MeshBuilder, self._mesh_builders[name]) for name in self._nodes}
        if builders:
            self._install_objects(host, builders)
        host.provide(BoundSessions, BoundSessions(self._objects))

    def _install_objects(self, host: Host, builders: dict[str, MeshBuilder]) -> None:
        self._locations.require()
        objects = self._objects = Objects(
            host,
            self._locations,
            self._nodes,
            list(_blueprints(host, builders)),
            capacities={name: builder._capacity for name, builder in builders.items()},
            request_timeouts={name: self._request_timeout(name) for name in builders},
            send_timeout=self._send_timeout,
            version=self.application_version,
            move_between_turns=self._move_between_turns,
        )
        self._gateway = objects.gateway
        for service in _SERVICES:
            host.provide(service, service(objects))
        host.runtime._relocator = objects.relocator
        host.prepare(lambda: objects.compile(host))
        host.tree.add(Stage.OBJECTS, "Spots and actors", objects)


def _blueprints(host: Host, builders: dict[str, MeshBuilder]) -> Iterator[Blueprint]:
    names = set()
    for mesh, builder in builders.items():
        factories = list(builder._factories)
        kinds = {factory.kind for factory in factories}
        if ACTOR_KIND in kinds and ENTRY not in kinds:
            factories.append(Factory(ENTRY, "entry", EntrySpot))
        for factory in factories:
            blueprint = Blueprint(factory, mesh, host)
            name = (blueprint.namespace, factory.type)
            if factory.kind != ENTRY and name in names:
                host.problems.add(
                    f"the {blueprint.namespace[:-1]} type {factory.type!r} is registered twice; "
                    "give each factory its own name"
                )
            if factory.kind != ENTRY:
                names.add(name)
            yield blueprint
