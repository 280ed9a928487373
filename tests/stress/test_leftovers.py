"""What a crash leaves in the store goes again."""

import trio

from tests.stress import game
from zlink_trio.testing import cluster


async def test_the_rooms_of_a_crashed_node_are_not_listed_for_ever(autojump_clock):
    async def keys():
        return sorted(
            record.key.partition("/")[0] for record in await nodes.store.scan("", limit=99)
        )

    def configure(options):
        return game.declare(options, port=80)

    async with cluster(lambda options: configure(options).set_placement(weight=0), 1) as nodes:
        before = await keys()
        doomed = await nodes.add_node(configure)
        client = await doomed.connect()
        await client.request(game.Login("a"))
        await client.request(game.Play())
        await trio.sleep(1)
        await doomed.crash()
        await trio.sleep(620)
        assert await keys() == sorted([*before, "evicted"])
