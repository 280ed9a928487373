"""Each activation has one scope of services, which closes once."""

import contextlib

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Add, Hello, Tally, World, game, node


@attrs.define(eq=False)
class Pool:
    closed: int = 0


@attrs.define(eq=False)
class Cursor:
    closed: int = 0


class Keeper(zl.Spot):
    state: Tally

    def __init__(self, pool: Pool, world: World):
        self.pool, self.world = pool, world
        if self.context.id == "unbuildable":
            raise KeyError

    def on_create(self):
        if self.context.id == "refused":
            raise zl.Rejected("no")

    def on_closing(self):
        assert not self.pool.closed

    @zl.handler
    def same(self, request: Add, pool: Pool) -> int:
        return int(pool is self.pool)

    @zl.handler
    def query(self, request: Hello, cursor: Cursor) -> str:
        return str(cursor.closed)


class Holder(zl.Actor):
    def __init__(self, pool: Pool):
        self.pool = pool

    @zl.handler
    def same(self, request: Add, pool: Pool) -> int:
        return int(pool is self.pool)


@pytest.fixture
def made():
    return []


@pytest.fixture
def keeping(made):
    def resource(cls):
        @contextlib.asynccontextmanager
        async def provide():
            made.append(value := cls())
            try:
                yield value
            finally:
                value.closed += 1

        return provide

    def more(options, mesh):
        options.services().add_scoped(Pool, resource(Pool)).add_transient(Cursor, resource(Cursor))
        mesh.add_spot_factory("keeper", Keeper, idle_timeout=10)
        mesh.add_actor_factory("holder", Holder)

    return node(more=more)


def closings(made):
    return [resource.closed for resource in made]


@pytest.mark.parametrize("ending", ["close", "delete", "idle", "stop", "move"])
async def test_a_spot_s_scope_closes_once(autojump_clock, keeping, made, ending):
    async with game(keeping) as world:
        ref = await world.room("k", "keeper")
        assert await world.spots.request("k", Add()) == 1
        assert closings(made) == [0]
        if ending == "move":
            await world.cluster.add_node()
        await {
            "close": lambda: world.spot_manager.close(ref),
            "delete": lambda: world.spot_manager.delete("k"),
            "idle": lambda: trio.sleep(11),
        }.get(ending, world.nodes[0].stop)()
        assert closings(made) == ([1, 0] if ending == "move" else [1])
    assert set(closings(made)) == {1}


async def test_a_failed_activation_closes_its_scope_once(autojump_clock, keeping, made):
    async with game(keeping) as world:
        with world.cluster.expect_error(KeyError), pytest.raises(zl.InternalFailure):
            await world.room("unbuildable", "keeper")
        with pytest.raises(zl.Rejected):
            await world.room("refused", "keeper")
        assert closings(made) == [1, 1]
    assert closings(made) == [1, 1]


async def test_an_actor_has_its_own_scope_on_each_node(autojump_clock, keeping, made):
    async with game(node()) as world:
        await world.cluster.add_node(keeping)
        await world.player("h", "holder")
        assert await world.actors.request("h", Add()) == 1
        third = await world.cluster.add_node(keeping)
        await world.nodes[1].stop()
        assert closings(made) == [1]  # It has no state, so it is closed rather than moved.
        ref = await world.player("h", "holder")
        assert await third.get(zl.ActorManager).destroy(ref)
        assert closings(made) == [1, 1]


async def test_a_handler_s_transient_service_closes_with_its_turn(autojump_clock, keeping, made):
    async with game(keeping) as world:
        await world.room("k", "keeper")
        for _ in range(3):
            assert await world.spots.request("k", Hello()) == "0"
        await trio.sleep(0.1)
        assert closings(made) == [0, 1, 1, 1]
