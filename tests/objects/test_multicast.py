"""Logical Multicast."""

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Note, Notes, Room, game, node, stuck


class Listener(Room):
    @zl.subscription("news", "scores")
    def hear(self, message: Note, context: zl.MessageContext):
        self.state.notes.append(message.number)
        self.world.heard = context


def member(weight=100, **settings):
    def join(options, mesh):
        mesh.channel("news").server().set_weight(weight)

    return node(room_class=Listener, more=join, **settings)


def publisher(options):
    options.add_route_mesh("game").listen().channel("news").client()


async def publish(world, number, topic="scores", **options):
    await world.cluster.get(zl.SpotPublisher).publish("news", topic, Note(number), **options)


async def test_each_matching_spot_of_each_weighted_member_gets_one_copy(autojump_clock):
    async with game(publisher) as world:
        for weight in (1, 10000, 0):
            await world.cluster.add_node(member(weight, max_spots=2))
            await world.room(f"{weight}a")
            await world.room(f"{weight}b")
        await publish(world, 1)
        await publish(world, 2, "scores.eu")
        await trio.sleep(0.1)
        for name, expected in [("1", [1]), ("10000", [1]), ("0", [])]:
            for suffix in "ab":
                assert await world.spots.request(name + suffix, Notes()) == expected


async def test_a_local_subscriber_hears_with_the_event_s_context(autojump_clock):
    async with game(member()) as world:
        await publish(world, 1)  # Nobody listens yet, and nothing is replayed.
        await world.room()
        await publish(world, 2, metadata={"from": "test"})
        assert await world.spots.request("r", Notes()) == [2]
        heard = world.heard
        assert (heard.channel, heard.topic, heard.kind) == ("news", "scores", "publish")
        assert dict(heard.metadata) == {"from": "test"}


async def test_a_full_mailbox_misses_events_which_are_counted(autojump_clock):
    async with game(publisher, member(room={"max_queued": 3})) as world:
        await world.room("slow")
        await world.room("quick")
        async with stuck(world, "slow"):
            for number in range(10):
                await publish(world, number)
                await trio.sleep(0.01)
        await trio.sleep(0.1)
        assert await world.spots.request("slow", Notes()) == [0, 1, 2]
        assert await world.spots.request("quick", Notes()) == list(range(10))
        metrics = world.nodes[1].get(zl.Metrics)
        labels = {"message_kind": "publish", "reason": "backpressure"}
        assert metrics.value("zlink.mesh_node.messages.dropped", **labels) == 7


@pytest.mark.parametrize("slow_link", [1, 2])
async def test_events_arrive_once_and_in_order_across_a_move(autojump_clock, slow_link):
    async with game(publisher, member()) as world:
        await world.room()
        await world.cluster.add_node(member())
        world.cluster.delay(world.nodes[0], world.nodes[slow_link], seconds=0.01)
        for each in world.nodes:
            each.store.delay(0.003, 0.003)
        async with trio.open_nursery() as nursery:
            for number in range(200):
                if number == 50:
                    nursery.start_soon(world.nodes[1].stop)
                await publish(world, number)
                await trio.sleep(0.002)
        await trio.sleep(1)
        assert "r closing relocated" in world.seen()
        assert await world.spots.request("r", Notes()) == list(range(200))


@pytest.mark.parametrize("slow_link", [1, 2])
async def test_no_event_is_heard_twice_across_a_park(autojump_clock, slow_link):
    async def keep_waking():
        while True:
            await world.spots.request("r", Notes())
            await trio.sleep(0.002)

    async with game(publisher, member()) as world:
        await world.room()
        await world.cluster.add_node(member())
        events = (await world.cluster.add_node(publisher)).get(zl.SpotPublisher)
        world.cluster.delay(world.nodes[3], world.nodes[slow_link], seconds=0.05)
        world.nodes[1].store.delay(0.01, 0.01)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_waking)
            for number in range(200):
                if number == 50:
                    nursery.start_soon(lambda: world.nodes[1].stop(relocate=False))
                await events.publish("news", "scores", Note(number))
                await trio.sleep(0.002)
            await trio.sleep(1)
            nursery.cancel_scope.cancel()
        notes = await world.spots.request("r", Notes())
        assert "r closing shutdown" in world.seen()
        assert (notes, notes[-1]) == (sorted(set(notes)), 199)


async def test_an_ousted_owner_passes_on_none_of_its_events(autojump_clock):
    async with game(publisher, member(room={"durable": True})) as world:
        await world.room()
        await world.cluster.add_node(member(room={"durable": True}))
        world.nodes[1].store.cut()
        await trio.sleep(40)
        await world.spots.request("r", Notes())
        await publish(world, 1)  # The frozen owner keeps it, and the new one hears it.
        await trio.sleep(1)
        await world.spot_manager.close(await world.spot_manager.find("r"))
        await world.spots.request("r", Notes())
        world.nodes[1].store.heal()
        await trio.sleep(5)
        assert await world.spots.request("r", Notes()) == [1]


async def test_publishing_needs_the_channel(autojump_clock):
    async with game() as world:
        with pytest.raises(zl.NotFound, match="'news'"):
            await publish(world, 1)
