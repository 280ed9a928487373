"""Order from one sender, where a move follows hard on another."""

import pytest
import trio

import zlink_trio as zl
from tests.objects.simulation import Append, Book, Note, Read, Witness
from zlink_trio.testing import cluster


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
