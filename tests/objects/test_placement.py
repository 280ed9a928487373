"""Where objects go, how they are listed, and what that costs in store calls."""

import collections

import pytest
import trio

import zlink_trio as zl
from tests.objects.game import (
    Add,
    Counter,
    Note,
    Room,
    caller,
    game,
    lobby,
    node,
    node_id,
    stuck,
    together,
)


async def test_new_objects_follow_the_weights(autojump_clock):
    async with game(node(weight=0), node(weight=100), node(weight=300)) as world:
        counts = collections.Counter([(await world.room(f"r{n}")).node for n in range(400)])
        none, light, heavy = (counts[node_id(member)] for member in world.nodes)
        assert (none, light + heavy) == (0, 400)
        assert 50 < light < 150  # Nearly six standard deviations either way.


async def test_a_full_node_is_passed_over_until_all_are_full(autojump_clock):
    async with game(caller, node(weight=10000, max_spots=2), node(weight=1, max_spots=1)) as world:
        refs = [await world.room(f"r{n}") for n in range(3)]
        assert sorted(collections.Counter(ref.node for ref in refs).values()) == [1, 2]
        with pytest.raises(zl.CapacityExceeded):
            await world.room("one too many")
        await world.player()  # Actors are counted apart.
        await world.spot_manager.close(refs[0])
        assert (await world.room("now")).node == refs[0].node


async def test_creations_under_way_count_towards_a_type_s_limit(autojump_clock):
    async with game(caller, *[node(room={"limit": 3})] * 2) as world:
        world.hooks["create"] = lambda *_: trio.sleep(1)
        results = await together(*(world.room(f"r{n}") for n in range(20)))
        assert collections.Counter(map(type, results)) == {zl.SpotRef: 6, zl.CapacityExceeded: 14}
        await world.room("h", "hall")


async def test_a_call_waits_a_moment_for_a_node_with_the_type(autojump_clock):
    async with game(caller) as world:
        with pytest.raises(zl.Unavailable, match="no node") as caught:
            await world.room()
        assert caught.value.is_retriable

        async def come_late():
            await trio.sleep(2)
            return await world.cluster.add_node(node())

        ref, late = await together(world.room(), come_late())
        assert ref.node == node_id(late)


async def test_steady_messages_make_no_store_call(autojump_clock, remote):
    async with lobby(remote) as world:
        await world.player("ada", room="r")

        async def talk():
            await world.spots.request("r", Add())
            await world.spots.send("r", Note(1))
            await world.actors.request("ada", Add())
            await world.spots.request("c", Add(), activate="counter")
            await trio.sleep(1)

        await talk()
        keys = []
        for member in world.nodes:
            member.store.inject(lambda call: keys.extend(call.keys))
        for _ in range(30):
            await talk()
        assert any(key.startswith("lease/") for key in keys)
        assert [key for key in keys if key.startswith(("object/", "state/", "seats/"))] == []


async def every_page(listing, **filters):
    pages, after = [], None
    while True:
        page = await listing(after=after, **filters)
        pages.append([ref.id for ref in page.items])
        if (after := page.next) is None:
            return pages


async def test_listings_are_paged_and_filtered(autojump_clock):
    async with game(caller, node(), node()) as world:
        rooms = [await world.room(f"r{n}") for n in range(6)]
        for n in range(130):
            await world.room(f"h{n:03}", "hall")
        ada = await world.player()
        query = world.cluster.get(zl.LocationQuery)
        pages = await every_page(query.spots, type="room", limit=3)
        assert pages == [["r0", "r1", "r2"], ["r3", "r4", "r5"]]
        assert list(map(len, await every_page(query.spots))) == [100, 36]
        assert list(map(len, await every_page(query.spots, limit=1000))) == [136]
        there = await query.spots(type="room", node=rooms[0].node)
        assert there.items == [ref for ref in rooms if ref.node == rooms[0].node]
        assert await query.actors() == zl.Page([ada], None)
        assert await query.actors(type="room") == zl.Page([], None)
        with pytest.raises(ValueError, match="from 1 to 1000"):
            await query.spots(limit=1001)


async def test_a_listing_has_the_parked_but_not_the_lost(autojump_clock):
    async with game(caller, node(counter={"idle_timeout": 1})) as world:
        await world.room("lost")
        await world.spots.request("parked", Add(), activate="counter")
        await trio.sleep(2)
        await world.nodes[1].crash()
        await trio.sleep(16)
        page = await world.cluster.get(zl.LocationQuery).spots()
        assert [(ref.id, ref.node) for ref in page.items] == [("parked", "")]


def in_mesh(name):
    def configure(options):
        mesh = options.add_route_mesh(name).listen().add_spot_factory("room", Room)
        mesh.add_instance_spot_factory(f"{name} counter", Counter)

    return configure


def in_both(options):
    options.add_route_mesh("east").listen()
    options.add_route_mesh("west").listen()


async def test_ids_are_unique_across_meshes_and_a_shared_type_needs_one_named(autojump_clock):
    async with game(in_both, in_mesh("east"), in_mesh("west")) as world:
        manager = world.spot_manager
        with pytest.raises(zl.InvalidOperation, match="pass mesh="):
            await manager.create("room")
        with pytest.raises(zl.NotFound, match="no mesh 'north'"):
            await manager.create("room", mesh="north")
        made = await manager.get_or_create("room", "r", mesh="west")
        assert (made.ref.mesh, made.ref.node) == ("west", node_id(world.nodes[2], "west"))
        assert await manager.get_or_create("room", "r", mesh="east") == zl.Creation(made.ref, False)
        assert await world.spots.request("r", Add()) == 1
        assert await world.spots.request("c", Add(), activate="east counter") == 1
        with pytest.raises(zl.Unavailable):
            await world.nodes[1].get(zl.SpotManager).get_or_create("room", "r")
        assert world.seen().count("r create") == 1


async def test_one_host_can_hold_objects_in_two_meshes(autojump_clock):
    def more(options, mesh):
        options.add_route_mesh("other").listen().add_spot_factory("den", Room)

    async with game(node(more=more)) as world:
        assert [(await world.room(t, t)).mesh for t in ("room", "den")] == ["game", "other"]
        await world.player("ada", room="room")
        with pytest.raises(zl.InvalidOperation, match="in this mesh"):
            await world.actor_manager.join("ada", "den")


async def test_the_metrics_count_objects_and_never_name_one(autojump_clock):
    async with game(node(max_spots=9, room={"limit": 5})) as world:
        metrics = world.cluster.get(zl.Metrics).enable()

        def value(name, **labels):
            return metrics.value(f"zlink.{name}", **labels)

        ref = await world.room("secret-room")
        await world.player("secret-player")
        async with stuck(world, "secret-counter", activate="counter"):
            await world.spots.send("secret-counter", Note(1))
            assert value("instance_spot.pending.messages", instance_spot_type="counter") == 1
        kinds = ("user", "instance", "entry")
        assert [value("spot.count", spot_kind=kind) for kind in kinds] == [1, 1, 1]
        assert value("actor.count", mesh_name="game") == 1
        assert value("object.capacity.active", capacity_scope="spot") == 2
        assert value("object.capacity.limit", capacity_scope="spot") == 9
        assert value("spot.type.capacity.limit", stable_type="room") == 5
        assert value("instance_spot.activations", outcome="ready") == 1
        requests = {"surface": "spot", "mesh_name": "game"}
        async with stuck(world, "secret-counter"):
            with pytest.raises(zl.DeadlineExceeded):
                await world.spots.request("secret-counter", Add(), timeout=1)
        assert value("mesh_node.requests.inflight", **requests) == 0
        assert value("mesh_node.request.timeouts", **requests) == 1
        assert value("object.activation.active") == value("object.capacity.reserved") == 0
        assert b"secret" not in metrics.prometheus()()[1]
        await world.spot_manager.close(ref)
        assert value("spot.type.capacity.active", stable_type="room") == 0


async def test_a_takeover_is_counted(autojump_clock):
    async with game(node(), node(weight=0)) as world:
        first, _ = world.nodes
        await world.spots.request("c", Add(), activate="counter")
        heir = await world.cluster.add_node(node())
        metrics = heir.get(zl.Metrics).enable()
        await first.crash()
        await trio.sleep(16)
        assert await world.spots.request("c", Add(), activate="counter") == 1
        assert metrics.value("zlink.instance_spot.takeovers", outcome="claimed") == 1
