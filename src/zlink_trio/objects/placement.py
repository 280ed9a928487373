"""What each node says about its room for objects, and the choice of a node made from that."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Final

import attrs

from zlink_trio.contracts import CapacityExceeded, InvalidOperation, NotFound, Unavailable
from zlink_trio.hosting.lifecycle import HostState
from zlink_trio.objects.blueprints import ENTRY, Blueprint
from zlink_trio.objects.letters import Letter
from zlink_trio.objects.links import FACTS, Link, RemoteLink
from zlink_trio.objects.records import ACTOR, SPOT

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.runtime import Objects

# How willing a node is to take objects. One that has begun to stop is a last resort for new ones.
OPEN: Final = 2
RELUCTANT: Final = 1
CLOSED: Final = 0

MAX_STARTING: Final = 16384
_MAX_REVIVALS: Final = 3  # In one chain, since objects that keep calling each other must end.


class NoNode(Unavailable):
    """No node can take the object just now."""


@attrs.define
class Capacity:
    """One mesh node's share of new objects, and its limits."""

    weight: int = 100
    max_spots: int | None = None
    max_actors: int | None = None

    def limit(self, namespace: str) -> int | None:
        return self.max_spots if namespace == SPOT else self.max_actors


class Placement:
    def __init__(self, objects: Objects, capacities: Mapping[str, Capacity], version: int) -> None:
        self._objects = objects
        self.capacities = capacities
        self._version = version
        self._started = time.time()
        self._seen_types: set[str] = set()
        self.counts = {(mesh, space): 0 for mesh in capacities for space in (SPOT, ACTOR)}
        self.willing = OPEN
        self.closed_for_good = False
        # While a stop has time to park it again, an object that its turns call may start here.
        self.revives_until = -math.inf
        self._revivals: dict[str, int] = {}  # By key: how many revivals led to it.
        objects.links.on_loss.append(lambda link: self._seen_types.update(_types(link)))
        objects.lifecycle.watch(self._host_changed)

    def _host_changed(self, state: HostState) -> None:
        if state is HostState.DRAINING:
            self.set_willing(min(self.willing, RELUCTANT))

    def set_willing(self, willing: int) -> None:
        self.willing = willing
        self.announce()

    @property
    def _revives(self) -> bool:
        return self._objects.alarms.now() < self.revives_until

    def parting(self, cell: Cell) -> tuple[str, int]:
        """What marks a letter that a turn of ``cell`` writes during the stop."""
        return self._objects.host_id, self._revivals.get(cell.key, 0)

    def revive(self, letter: Letter, object_type: str) -> Link | None:
        """This node, if it is the last resort for the letter's object."""
        objects = self._objects
        host_id, depth = letter.args.get("parting", (None, 0))
        blueprint = self.blueprint_for(letter.key, object_type)
        if not self._revives or host_id != objects.host_id or depth >= _MAX_REVIVALS:
            return None
        if blueprint is None or (blueprint.namespace is ACTOR and not self._has_entry(blueprint)):
            return None
        self._revivals[letter.key] = depth + 1
        return objects.links.local[blueprint.mesh]

    def _has_entry(self, blueprint: Blueprint) -> bool:
        return self._objects.entries[blueprint.mesh].live

    def blueprint_for(self, key: str, object_type: str) -> Blueprint | None:
        return self._objects.blueprints.get(_type_key(key, object_type))

    def admits(self, letter: Letter) -> bool:
        revived = self._revives and letter.args.get("revive") == self._objects.host_id
        return self.willing != CLOSED or revived

    def announce(self) -> None:
        """Tell the peers, if there is anything new to tell."""
        objects = self._objects
        for name, link in objects.links.local.items():
            hosted = {key: b for key, b in objects.blueprints.items() if b.mesh == name}
            facts = {
                "types": list(hosted),
                "full": [key for key, blueprint in hosted.items() if not self.has_room(blueprint)],
                "weight": self.capacities[name].weight,
                "willing": self.willing,
                "version": self._version,
                "started": self._started,
            }
            if facts != link.facts:
                link.facts = facts
                link.mesh.announce(FACTS, facts)
                objects.links.note_change()

    @property
    def starting(self) -> int:
        return sum(blueprint.starting for blueprint in self._objects.blueprints.values())

    def has_room(self, blueprint: Blueprint, more: int = 1, in_all: int = 1) -> bool:
        """Whether ``more`` of this type fit, among ``in_all`` Spots or actors."""
        total = self.counts[blueprint.mesh, blueprint.namespace]
        overall = self.capacities[blueprint.mesh].limit(blueprint.namespace)
        own = blueprint.factory.limit
        return (overall is None or total + in_all <= overall) and (
            own is None or len(blueprint.cells) + more <= own
        )

    def add(self, cell: Cell) -> None:
        self._objects.cells[cell.key] = cell
        blueprint = cell.blueprint
        blueprint.cells[cell] = None
        if blueprint.kind != ENTRY:
            self.counts[blueprint.mesh, blueprint.namespace] += 1
            if not self.has_room(blueprint):
                self.announce()

    def remove(self, cell: Cell) -> None:
        del self._objects.cells[cell.key]
        blueprint = cell.blueprint
        was_full = not self.has_room(blueprint)
        del blueprint.cells[cell]
        if blueprint.kind != ENTRY:
            self.counts[blueprint.mesh, blueprint.namespace] -= 1
            if was_full:
                self.announce()

    def hosts(self, key: str, object_type: str, mesh: str | None) -> list[Link]:
        """The nodes that have the type, in ``mesh`` or in any."""
        wanted = _type_key(key, object_type)
        links = self._objects.links
        return [link for link in links if mesh in (None, link.mesh.name) and wanted in _types(link)]

    def choose(
        self, key: str, object_type: str, mesh: str | None, refused: Collection[str]
    ) -> Link:
        """A node for an object that has none. Callers that race tend to pick the same one."""
        namespace = key.partition("/")[0]
        wanted = _type_key(key, object_type)
        what = f"{namespace} type {object_type!r}"
        if mesh is not None and mesh not in self.capacities:
            raise NotFound(f"this host is in no mesh {mesh!r}")
        hosts = self.hosts(key, object_type, mesh)
        if not hosts:
            links = [link for link in self._objects.links if mesh in (None, link.mesh.name)]
            if wanted not in self._seen_types and any(map(_types, links)):
                raise NotFound(f"no node has the {what}")
            raise NoNode(
                f"no node with the {what} is available",
                detail="nodes share objects only if they use the same location store",
            )
        if any(link.mesh is not hosts[0].mesh for link in hosts):
            raise InvalidOperation(f"several meshes have the {what}; pass mesh=")
        serving = [link for link in hosts if _takes(link, RELUCTANT)]
        free = [
            link
            for link in serving
            if wanted not in link.facts["full"] and link.node not in refused
        ]
        if len(free) == 1:
            return free[0]
        if free:
            return max(free, key=lambda link: (link.facts["willing"], _score(key, link)))
        if serving:
            raise CapacityExceeded(f"no node has room for another {namespace} of {object_type!r}")
        raise NoNode(f"no node with the {what} takes new objects")

    def targets(self, cells: Iterable[Cell], version: int | None) -> list[RemoteLink]:
        """The peers that could take all of ``cells``, newest first."""
        blueprints = {cell.blueprint for cell in cells}
        wanted = {blueprint.namespace + blueprint.type for blueprint in blueprints}
        mesh = next(iter(blueprints)).mesh
        links = [
            link
            for link in self._objects.links.remote()
            if link.mesh.name == mesh
            and wanted.issubset(_types(link))
            and wanted.isdisjoint(link.facts["full"])
            and _takes(link, OPEN)
            and version in (None, link.facts["version"])
        ]
        return sorted(links, key=lambda link: (link.facts["version"], link.facts["started"]))[::-1]


def _type_key(key: str, object_type: str) -> str:
    return f"{key.partition('/')[0]}/{object_type}"


def _types(link: Link) -> Collection[str]:
    types: Collection[str] = link.facts.get("types", ())
    return types


def _takes(link: Link, willing: int) -> bool:
    return bool(link.open and link.facts["willing"] >= willing and link.facts["weight"] > 0)


def _score(key: str, link: Link) -> float:
    """Weighted rendezvous hashing: a node wins for a share of keys equal to its weight's."""
    digest = hashlib.blake2b(f"{link.node}\0{key}".encode(), digest_size=6).digest()
    weight: int = link.facts["weight"]
    return -weight / math.log((int.from_bytes(digest) + 0.5) / 2**48)
