"""Order and ownership, where one change of owner follows hard on another."""

import pytest
import trio

import zlink_trio as zl
from tests.objects.simulation.world import (
    Append,
    Book,
    Enter,
    Lobby,
    Note,
    Player,
    Read,
    Room,
    Witness,
)
from zlink_trio.testing import Fault, cluster


def caller(options):
    return options.add_route_mesh("m").listen()


def host(options):
    options.services().add_singleton(Witness)
    caller(options).add_instance_spot_factory("book", Book)


@pytest.mark.parametrize("sent_after", [0.9, 1.5, 1.7, 1.9, 2.1])
async def test_a_forwarded_message_is_not_overtaken_at_the_next_move(sent_after, autojump_clock):
    async with cluster(caller, nodes=2) as nodes, trio.open_nursery() as nursery:
        spots, other = (node.get(zl.SpotClient) for node in nodes.nodes)
        first = await nodes.add_node(host)
        await spots.send("b", Note(0), activate="book")
        await trio.sleep(0.1)
        second = await nodes.add_node(host)
        await first.get(zl.FrameworkRuntime).relocate()
        nursery.start_soon(other.request, "b", Append(0, think=1))
        await trio.sleep(0.1)
        await spots.send("b", Note(1))  # It comes by way of the first node, and has to wait.
        third = await nodes.add_node(host)
        nodes.delay(second, third, seconds=0.5, one_way=True)
        nursery.start_soon(second.stop)
        await trio.sleep(sent_after)
        await spots.send("b", Note(2))
        await trio.sleep(5)
        assert (await spots.request("b", Read())).notes == [0, 1, 2]


async def test_a_source_does_not_resume_what_its_target_took_and_then_lost(autojump_clock):
    witness = Witness()

    def member(options):
        options.add_location_store(zl.MemoryStore(), lease=2)
        options.services().add_singleton(witness)
        return caller(options)

    def keeper(options):
        member(options).add_instance_spot_factory("book", Book, durable=True)

    def newer(options):
        keeper(options)
        options.application_version = 2

    def cut_after_the_switch(call):
        if call.operation == "commit" and "object/spot/b" in call.keys:
            target.store.cut()
            return Fault(fails="after")
        return None

    async with cluster(member, nodes=2) as nodes, trio.open_nursery() as nursery:
        first, second = (node.get(zl.SpotClient) for node in nodes.nodes)
        source = await nodes.add_node(keeper)
        await first.request("b", Append(1), activate="book")
        target = await nodes.add_node(newer)
        target.store.inject(cut_after_the_switch)
        nursery.start_soon(lambda: source.get(zl.FrameworkRuntime).relocate(version=2))
        await trio.sleep(5)
        await nodes.add_node(keeper)
        assert await second.request("b", Append(2)) == 1
        target.store.heal()
        await trio.sleep(30)
        assert not witness.revived
        assert (await first.request("b", Read())).entries == [1, 2]


@pytest.mark.parametrize("attempt", range(10))  # trio runs the cancelled tasks in a random order.
async def test_a_source_cancelled_during_a_move_runs_no_more_turns(attempt, autojump_clock):
    witness = Witness()

    def keeper(options):
        options.services().add_singleton(witness)
        caller(options).add_instance_spot_factory("book", Book)

    async with cluster(keeper, nodes=1) as nodes, trio.open_nursery() as nursery:
        (source,) = nodes.nodes
        await source.get(zl.SpotClient).request("b", Append(1), activate="book")
        target = await nodes.add_node()
        nodes.delay(target, source, seconds=2, one_way=True)
        nursery.start_soon(source.get(zl.FrameworkRuntime).relocate)
        await trio.sleep(1)
        await source.crash()
        nursery.cancel_scope.cancel()
        assert (len(witness.lives["b"]), witness.revived) == (2, set())


async def test_a_lost_room_s_slow_write_never_overwrites_its_member(autojump_clock):
    def member(options):
        options.add_location_store(zl.MemoryStore(), lease=2)
        options.services().add_singleton(Witness)
        return caller(options).add_entry_spot(Lobby).add_spot_factory("room", Room)

    def keeper(options):
        member(options).add_actor_factory("player", Player, durable=True)

    async def append_in_vain():
        with pytest.raises(zl.FrameworkError):
            await actors.request("ann", Append(1), timeout=30)

    async with cluster(keeper, nodes=1) as nodes, trio.open_nursery() as nursery:
        (first,) = nodes.nodes
        actors, manager = first.get(zl.ActorClient), first.get(zl.ActorManager)
        await manager.get_or_create("player", "ann")
        await actors.request("ann", Enter("r"))
        second = await nodes.add_node(member)
        first.store.delay(before=20)
        nursery.start_soon(append_in_vain)
        await trio.sleep(0.01)
        first.store.cut()
        await trio.sleep(5)
        assert (await second.get(zl.SpotManager).get_or_create("room", "r")).created
        first.store.heal()
        await trio.sleep(2)
        assert await actors.request("ann", Append(2)) == 0
        await trio.sleep(20)
        assert await manager.destroy(await manager.find("ann"))
        assert (await actors.request("ann", Read())).entries == [2]
