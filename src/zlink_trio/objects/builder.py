"""The part of a mesh's builder that registers Spots and actors."""

from __future__ import annotations

from typing import Final, Self, TypedDict, Unpack

from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.signatures import name_of
from zlink_trio.mesh.builders import RouteMeshBuilder
from zlink_trio.mesh.settings import checked_name, checked_weight
from zlink_trio.objects.base import Actor, EntrySpot, Relocation, Spot
from zlink_trio.objects.blueprints import ACTOR_KIND, ENTRY, INSTANCE, USER, Factory
from zlink_trio.objects.placement import Capacity

_BASES: Final = {USER: Spot, INSTANCE: Spot, ENTRY: EntrySpot, ACTOR_KIND: Actor}


class FactoryOptions(TypedDict, total=False):
    """What every factory takes."""

    durable: bool
    """Commit changed state before anything that a turn produced leaves."""
    relocation: Relocation
    limit: int | None
    """How many of this type the node holds at most."""
    max_state_bytes: int
    max_queued: int
    max_queued_bytes: int


class MeshBuilder(RouteMeshBuilder):
    """Every node of a mesh can call objects. One with factories also hosts them."""

    def __init__(self, name: str, problems: Problems) -> None:
        super().__init__(name, problems)
        self._factories: list[Factory] = []
        self._capacity = Capacity()

    def add_entry_spot(self, cls: type[EntrySpot]) -> Self:
        """Handle the actors of this node that are in no room."""
        self._once("add_entry_spot()")
        return self._add(Factory(ENTRY, "entry", cls))

    def add_spot_factory(
        self,
        spot_type: str,
        cls: type[Spot],
        *,
        max_actors: int | None = None,
        idle_timeout: float | None = 300.0,
        **options: Unpack[FactoryOptions],
    ) -> Self:
        """Host rooms, which are created on purpose and which actors can join."""
        factory = Factory(USER, spot_type, cls, max_actors, idle_timeout, **options)
        return self._add(factory, "idle_timeout")

    def add_instance_spot_factory(
        self,
        spot_type: str,
        cls: type[Spot],
        *,
        idle_timeout: float | None = 300.0,
        **options: Unpack[FactoryOptions],
    ) -> Self:
        """Host Spots without actors, each started by the first message that names its type."""
        factory = Factory(INSTANCE, spot_type, cls, None, idle_timeout, **options)
        return self._add(factory, "idle_timeout")

    def add_actor_factory(
        self,
        actor_type: str,
        cls: type[Actor],
        *,
        disconnect_grace: float | None = 60.0,
        **options: Unpack[FactoryOptions],
    ) -> Self:
        factory = Factory(ACTOR_KIND, actor_type, cls, None, disconnect_grace, **options)
        return self._add(factory, "disconnect_grace")

    def set_placement(
        self, *, weight: int = 100, max_spots: int | None = None, max_actors: int | None = None
    ) -> Self:
        """Set this node's share of new objects (0 for none) and how many it holds at most."""
        with self._problems.collect(self._where):
            self._capacity = Capacity(checked_weight(weight), max_spots, max_actors)
        self._check_counts(self._where, max_spots=max_spots, max_actors=max_actors)
        return self

    def _add(self, factory: Factory, linger: str = "") -> Self:
        problems = self._problems
        where = f"{self._where}, type {factory.type!r}"
        with problems.collect(self._where):
            checked_name("a type", factory.type)
        self._check_counts(
            where,
            limit=factory.limit,
            max_actors=factory.max_actors,
            max_state_bytes=factory.max_state_bytes,
            max_queued=factory.max_queued,
            max_queued_bytes=factory.max_queued_bytes,
        )
        if factory.linger is not None:
            least = 0 if factory.kind == ACTOR_KIND else None
            problems.check_number(f"{where}: {linger}", factory.linger, least=least)
        if not isinstance(factory.relocation, Relocation):
            problems.add(f"{where}: relocation must be a zl.Relocation")
        base = _BASES[factory.kind]
        if isinstance(factory.cls, type) and issubclass(factory.cls, base):
            self._factories.append(factory)
        else:
            problems.add(
                f"{where}: {name_of(factory.cls)} must be a subclass of zl.{base.__name__}"
            )
        return self

    def _check_counts(self, where: str, **counts: int | None) -> None:
        for name, count in counts.items():
            if count is not None:
                self._problems.check_number(f"{where}: {name}", count, whole=True)
