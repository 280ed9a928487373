"""``Join.any`` finds a seat in spite of rooms that cannot give one."""

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Tally
from zlink_trio.testing import cluster


class Table(zl.Spot):
    state: Tally


class Guest(zl.Actor):
    state: Tally


def region(name, *others, **actor):
    def configure(options):
        mesh = options.add_route_mesh(name).listen()
        mesh.add_spot_factory("table", Table, max_actors=4)
        mesh.add_actor_factory("guest", Guest, durable=True, **actor)
        for other in others:
            options.add_route_mesh(other).listen()

    return configure


async def open_tables(node, count):
    for _ in range(count):
        await node.get(zl.SpotManager).create("table", key="")


async def seconds_to_seat(node, name, **options):
    actors = node.get(zl.ActorManager)
    await actors.create("guest", name, **options)
    began = trio.current_time()
    await actors.join(name, zl.Join.any("table"))
    return trio.current_time() - began


@pytest.mark.parametrize("others", [(), ("eu",)], ids=["in one mesh", "in both"])
async def test_rooms_of_another_mesh_are_passed_over(others, autojump_clock):
    async with cluster(region("eu"), nodes=1) as nodes:
        await open_tables(nodes.nodes[0], 50)
        us = await nodes.add_node(region("us", *others))
        (eu,) = (await us.get(zl.LocationQuery).spots(limit=1)).items
        assert eu.mesh == "eu"
        assert await seconds_to_seat(us, "ann", mesh="us") < 0.1


async def test_a_dead_node_s_rooms_cost_one_wait(autojump_clock):
    async with cluster(region("eu"), nodes=1) as nodes:
        await open_tables(nodes.nodes[0], 50)
        survivor = await nodes.add_node()
        await nodes.nodes[0].crash()
        await trio.sleep(0.5)
        assert await seconds_to_seat(survivor, "ann") < 0.5


async def test_a_node_without_room_for_the_actor_is_passed_over(autojump_clock):
    async with cluster(region("eu", limit=1), nodes=1) as nodes:
        await seconds_to_seat(nodes.nodes[0], "ann")
        assert await seconds_to_seat(await nodes.add_node(region("eu")), "bob") < 0.1
        assert len((await nodes.get(zl.LocationQuery).spots()).items) >= 2


async def test_a_stored_actor_resumes_in_its_own_mesh(autojump_clock):
    async with cluster(region("eu", "us"), nodes=1) as nodes:
        await nodes.add_node(region("us"))
        actors = nodes.get(zl.ActorManager)
        await actors.destroy((await actors.create("guest", "ann", mesh="us")).ref)
        made = await actors.get_or_create("guest", "ann")
        assert (made.created, made.ref.mesh) == (False, "us")


async def test_a_crowd_after_a_crash_waits_for_the_dead_node_once(autojump_clock):
    async with cluster(region("eu"), nodes=1) as nodes, trio.open_nursery() as nursery:
        await open_tables(nodes.nodes[0], 3)
        survivor = await nodes.add_node()
        await nodes.nodes[0].crash()
        await trio.sleep(0.5)
        began = trio.current_time()
        for number in range(40):
            nursery.start_soon(seconds_to_seat, survivor, str(number))
    assert trio.current_time() - began < 1


async def test_a_full_node_s_rooms_are_passed_over_in_few_store_calls(autojump_clock):
    calls = []
    async with cluster(region("eu", limit=1), nodes=1) as nodes:
        await seconds_to_seat(nodes.nodes[0], "ann")
        await open_tables(nodes.nodes[0], 100)
        other = await nodes.add_node(region("eu"))
        other.store.inject(calls.append)
        await seconds_to_seat(other, "bob")
        assert len(calls) < 50
