import msgpack
import outcome
import pytest
import trio

import zlink_trio as zl
from tests.streams.game import Door, Lobby, PickingDoor, Player, Room, node, noted, player, playing
from tests.streams.probe import Text
from tests.streams.rig import Journal, body, packet, serving
from tests.support.hosts import make_app, until
from zlink_trio import CloseReason, wire

EMPTY = {"text": ""}


@pytest.fixture(params=["one node", "two nodes"])
def store(request, tmp_path):
    return f"sqlite:///{tmp_path}/store.db" if request.param == "two nodes" else None


async def texts(peer, count):
    return [(await peer.push())[1]["text"] for _ in range(count)]


async def test_a_client_reaches_only_handlers_marked_for_it(store):
    async with playing(store) as edge:
        stranger = await edge.dial()
        assert (await stranger.error("Echo", EMPTY))[0] == "NotFound"
        ada = await player(edge, "ada")
        await ada.call("Login", {"name": "ada"})
        assert await ada.call("Echo", {"text": "hi"}) == {"text": "ada: hi"}
        hidden, unknown = await ada.error("Ban", EMPTY), await ada.error("Bun", EMPTY)
        assert hidden == ("NotFound", unknown[1].replace("Bun", "Ban"))
        assert await ada.error("Crash", EMPTY) == ("InternalFailure", "internal error")
        assert (await ada.error("Echo", {"text": None}))[0] == "ProtocolError"
        assert (await ada.error("Echo", b"\x01", codec=wire.RAW))[0] == "ProtocolError"
        assert (await ada.error("Enter", {"room": "nowhere"}))[0] == "NotFound"
        assert (await ada.error("Echo", {"text": "x" * 65522}))[0] == "CapacityExceeded"
        await ada.send("Ban", EMPTY)
        assert body(await ada.read())["code"] == "NotFound"
        assert await ada.call("Enter", {"room": "r"}) == ["ada"]


async def test_an_actor_answers_in_the_codec_it_was_asked_in():
    configure = node(None, Journal())
    async with serving(Door, configure, lambda o: o.codecs().add_msgpack()) as edge:
        ada = await player(edge, "ada")
        reply = await ada.ask("Echo", msgpack.packb(EMPTY), codec=wire.MSGPACK, compress=True)
        assert (reply.codec, reply.compressed) == (wire.MSGPACK, True)
        assert msgpack.unpackb(reply.payload) == {"text": "ada: "}


async def test_a_broadcast_reaches_every_transport_in_order(store):
    async with playing(store) as edge:
        kinds = ["tcp", "ws", "http", "tcp"]
        peers = [await player(edge, f"p{n}", "r", kind) for n, kind in enumerate(kinds)]
        outsider = await player(edge, "outsider")
        says = [{"text": "a"}, {"text": "b", "others": True}, {"text": "c", "latest": True}]
        await peers[0].write(b"".join(packet("Say", say) for say in says))
        assert [await texts(peer, 3) for peer in peers[1:]] == [["a", "b", "c"]] * 3
        assert await texts(peers[0], 2) == ["a", "c"]
        await peers[1].send("Say", {"text": "", "pad": 9000, "compress": True})
        pushed = await peers[2].read()
        assert (pushed.compressed, body(pushed)) == (True, {"text": "." * 9000})
        await outsider.send("Mirror", {"text": "only me"})
        assert await texts(outsider, 1) == ["only me"]


async def test_a_push_over_the_cap_is_an_error_to_its_sender(store):
    async with playing(store) as edge:
        ada = await player(edge, "ada", "r")
        assert (await ada.error("Say", {"text": "", "pad": 65536}))[0] == "CapacityExceeded"


async def test_reading_pauses_at_64_packets_without_tripping_the_heartbeat(store):
    async with playing(store, heartbeat_interval=0.02, heartbeat_timeout=1) as edge:
        ada = await player(edge, "ada")
        relay = edge.journal.context._client.relay
        steps = [packet("Step", {"number": number}) for number in range(3000)]
        await ada.write(b"".join([packet("Hold", EMPTY, 99), *steps]))
        ada.answers_pings, ada.pings = False, 0

        async def release_later():
            await until(lambda: ada.pings > 60)
            assert relay.outstanding == 64
            ada.answers_pings = True
            edge.journal.gate.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(release_later)
            assert body(await ada.read()) == "done"
        assert await ada.call("Steps", EMPTY) == list(range(3000))


async def test_a_member_that_stops_reading_is_closed_and_the_room_goes_on(store):
    async with playing(store) as edge:
        await player(edge, "deaf", "r", small_buffer=True)
        ada = await player(edge, "ada", "r")
        for _ in range(500):
            await ada.send("Say", {"text": "", "pad": 60_000})
            assert len((await texts(ada, 1))[0]) == 60_000
            if edge.journal:
                break
        await noted(edge, "deaf disconnected")
        assert await ada.call("Enter", {"room": "r"}) == ["ada", "deaf"]


async def test_latest_keeps_a_slow_member_connected(store):
    async with playing(store) as edge:
        slow = await player(edge, "slow", "r", small_buffer=True)
        ada = await player(edge, "ada", "r")
        for number in range(200):
            say = {"text": f"{number} ", "pad": 60_000, "latest": True, "others": True}
            await ada.call("Say", say)
        seen = []
        while 199 not in seen:
            seen.append(int((await texts(slow, 1))[0].split()[0]))
        assert seen == sorted(seen)
        assert len(seen) < 150
        assert edge.journal == []


async def test_a_second_session_replaces_the_first(store):
    async with playing(store) as edge:
        first = await player(edge, "ada", "r")
        second = await edge.dial("ws")
        await second.send("Login", {"name": "ada"})
        assert await first.closing() == (CloseReason.ClientClose, "replaced")
        assert await texts(second, 2) == ["welcome back", "ada is back"]
        await until(lambda: edge.sessions == 1)
        await second.send("Say", {"text": "mine"})
        assert await texts(second, 1) == ["mine"]
        assert edge.journal == ["ada reconnected"]


async def test_or_it_is_rejected(store):
    async with playing(store) as edge:
        first, second = await player(edge, "ada", "r"), await edge.dial()
        polite = {"name": "ada", "on_conflict": "reject"}
        assert (await second.error("Login", polite))[0] == "AlreadyExists"
        assert (await second.error("Echo", EMPTY))[0] == "NotFound"
        await first.call("Login", polite)
        await first.aclose()
        await noted(edge, "ada disconnected")
        await second.send("Login", polite, sequence=50)
        assert wire.RESPONSE in [(await second.read()).kind for _ in range(3)]


async def test_of_many_racing_logins_one_stays(store):
    async with playing(store) as edge:
        peers = [await edge.dial() for _ in range(8)]
        for peer in peers:
            await peer.send("Login", {"name": "ada"})
        survivors = []

        async def follow(peer):
            while (frame := await peer.read()) and frame.name != "Text":
                pass
            survivors.extend([peer] if frame else [])
            await peer.aclose()

        async with trio.open_nursery() as nursery:
            for peer in peers:
                nursery.start_soon(follow, peer)
            await until(lambda: edge.sessions == 1)
            await edge.app.get(zl.BoundSessions).push("ada", Text("you won"))
        assert len(survivors) == 1


async def test_binding_again_in_time_resumes_the_actor(store):
    async with playing(store) as edge:
        ada, bob = await player(edge, "ada", "r"), await player(edge, "bob", "r")
        await ada.send("Step", {"number": 7})
        await ada.aclose()
        await noted(edge, "ada disconnected")
        await bob.send("Say", {"text": "missed"})
        assert await texts(bob, 1) == ["missed"]
        ada = await edge.dial("ws")
        await ada.send("Login", {"name": "ada"})
        assert await texts(ada, 2) == ["welcome back", "ada is back"]
        assert await ada.call("Steps", EMPTY) == [7]
        assert edge.journal == ["ada disconnected", "ada reconnected"]


async def test_after_the_grace_period_the_actor_is_gone(store):
    async with playing(store, grace=0.1) as edge:
        ada = await player(edge, "ada", "r")
        await ada.call("Step", {"number": 7})
        await ada.aclose()
        await noted(edge, "ada left")
        assert edge.journal == ["ada disconnected", "ada left"]
        assert await (await player(edge, "ada")).call("Steps", EMPTY) == []


async def test_the_session_picks_among_several_actors(store):
    async with playing(store, PickingDoor) as edge:
        peer = await player(edge, "ada", "r")
        await peer.call("Login", {"name": "bob"})
        for name in ("bob", "ada"):
            assert await peer.call("Echo", EMPTY, metadata={"actor": name}) == {"text": f"{name}: "}
        await player(edge, "eve")
        assert (await peer.error("Echo", EMPTY, metadata={"actor": "eve"}))[0] == "NotFound"
        assert (await peer.error("Echo", EMPTY))[0] == "InvalidOperation"
        await peer.call("Login", {"name": "bob"})
        assert [edge.journal.context.unbind("ada") for _ in range(2)] == [True, False]
        await noted(edge, "ada disconnected")
        assert await peer.call("Echo", EMPTY) == {"text": "bob: "}


async def test_a_lost_heartbeat_tells_both_actors_once_and_keeps_their_seats(store):
    async with playing(store, PickingDoor, heartbeat_interval=0.05, heartbeat_timeout=1) as edge:
        peer = await player(edge, "clumsy", "r")
        await peer.call("Login", {"name": "ada"})
        await peer.call("Enter", {"room": "r"}, metadata={"actor": "ada"})
        peer.answers_pings = False
        assert await peer.closing() == (CloseReason.HeartbeatTimeout, "")
        await until(lambda: len(edge.journal) >= 3)
        bob = await player(edge, "bob")
        assert await bob.call("Enter", {"room": "r"}) == ["ada", "bob", "clumsy"]
        told = {"clumsy disconnected", "ada disconnected", ("clumsy", "ada")}
        assert (set(edge.journal), len(edge.journal)) == (told, 3)


async def test_an_actor_closes_its_session_after_the_reply(store):
    async with playing(store) as edge:
        ada = await player(edge, "ada", "r")
        assert await ada.call("Quit", {"text": "kicked"}) == "bye"
        assert await ada.closing() == (CloseReason.ClientClose, "kicked")
        await noted(edge, "ada disconnected")


async def test_a_destroyed_actor_leaves_its_session_open(store):
    async with playing(store) as edge:
        ada = await player(edge, "ada")
        actors = edge.app.get(zl.ActorManager)
        await actors.destroy((await actors.get_or_create("player", "ada")).ref)
        await until(lambda: not edge.journal.context.actors)
        assert (await ada.error("Echo", EMPTY))[0] == "NotFound"
        await ada.call("Login", {"name": "ada"})
        assert await ada.call("Echo", EMPTY) == {"text": "ada: "}


async def test_a_drain_waits_for_relayed_requests_and_refuses_new_ones(store):
    async with playing(store) as edge:
        ada, idle = await player(edge, "ada", "r"), await edge.dial()
        await ada.send("Hold", EMPTY, sequence=99)
        await noted(edge, "holding")
        edge.app.request_stop()
        await idle.closing()
        assert (await ada.error("Echo", EMPTY))[0] == "ShuttingDown"
        edge.journal.gate.set()
        assert body(await ada.read()) == "done"
        assert await ada.closing() == (CloseReason.ServerDrain, "")
        assert not (await edge.app.stop()).forced


async def test_a_bound_actor_moves_between_nodes_unnoticed(sqlite_url):
    """It starts on the first node, and its room is on the second."""
    journal = Journal()

    def rooms_only(options):
        journal(options)
        options.add_location_store(sqlite_url)
        mesh = options.add_route_mesh("game").listen()
        mesh.add_entry_spot(Lobby)
        mesh.add_spot_factory("far room", Room)
        mesh.add_actor_factory("player", Player)

    async with (
        make_app(node(sqlite_url, journal)).running(),
        serving(Door, node(sqlite_url, journal, hosts=False)) as edge,
    ):
        ada = await player(edge, "ada")
        actors = edge.app.get(zl.ActorManager)
        before = await actors.find("ada")
        async with make_app(rooms_only).running() as second:
            far = await second.get(zl.SpotManager).get_or_create("far room", "far")
            assert far.ref.node != before.node
            packets = [packet("Step", {"number": number}) for number in range(400)]
            packets.insert(200, packet("Enter", {"room": "far"}, 77))
            await ada.write(b"".join(packets))
            assert body(await ada.read()) == ["ada"]
            assert await ada.call("Steps", EMPTY) == list(range(400))
            assert (await actors.find("ada")).node == far.ref.node
            for name in ("Say", "Mirror"):
                await ada.send(name, {"text": name})
                assert await texts(ada, 1) == [name]
            assert journal == []
            await ada.aclose()
            await until(lambda: journal == ["ada disconnected"])


async def test_a_session_replaced_while_it_binds_does_not_end_with_the_actor(store):
    async with playing(store, PickingDoor) as edge:
        await player(edge, "ada")
        async with trio.open_nursery() as nursery:
            for peer in [await edge.dial() for _ in range(8)]:
                nursery.start_soon(peer.send, "Login", {"name": "ada"})
        await until(lambda: len(edge.journal) == 8)
        assert edge.journal == [()] * 8


async def test_two_binds_at_once_are_both_rejected():
    async def bind():
        with pytest.raises(zl.AlreadyExists):
            await context.bind(ref, on_conflict="reject")

    async with playing(None) as edge:
        await player(edge, "ada")
        await player(edge, "bob")
        context, ref = edge.journal.context, await edge.app.get(zl.ActorManager).find("ada")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(bind)
            nursery.start_soon(bind)
        assert context.actors == ("bob",)


async def test_closing_with_something_other_than_text_still_lets_go_of_the_actor():
    async with playing(None) as edge:
        ada = await player(edge, "ada", "r")
        edge.journal.context.close(ValueError("cheating"))
        assert await ada.closing() == (CloseReason.ClientClose, "cheating")
        await noted(edge, "ada disconnected")


async def test_the_slow_login_of_a_client_that_has_left_replaces_nobody():
    begun, go_on, results = trio.Event(), trio.Event(), []

    class SlowDoor(Door):
        @zl.handler(name="Slow")
        async def slow(self, request: Text, actors: zl.ActorManager) -> None:
            begun.set()
            await go_on.wait()
            ref = await actors.find(request.text)
            results.append(await outcome.acapture(self.context.bind, ref))

    async with playing(None, SlowDoor) as edge:
        gone = await edge.dial()
        await gone.send("Slow", {"text": "ada"})
        await begun.wait()
        await gone.aclose()
        ada = await player(edge, "ada")
        go_on.set()
        await until(lambda: results)
        assert await ada.call("Echo", EMPTY) == {"text": "ada: "}


@pytest.mark.parametrize("kind", ["tcp", "ws"])
async def test_packets_behind_a_pause_are_handled_though_the_client_has_left(kind):
    async with playing(None, heartbeat_interval=0.02) as edge:
        ada = await player(edge, "ada", None, kind)
        relay = edge.journal.context._client.relay
        steps = [packet("Step", {"number": number}) for number in range(500)]
        await ada.write(b"".join([packet("Hold", EMPTY), *steps]))
        await until(lambda: relay.outstanding == 64)
        await ada.aclose()
        await trio.sleep(0.2)  # Several pings find it gone.
        edge.journal.gate.set()
        await until(lambda: edge.sessions == 0)
        assert await (await player(edge, "ada")).call("Steps", EMPTY) == list(range(500))
