"""One thing at a time, released turns, failures and cycles."""

import threading

import attrs
import pytest
import trio

import zlink_trio as zl
from tests.objects.game import Add, Hello, Note, Notes, caller, game, lobby, node, stuck, together


async def test_concurrent_requests_never_overlap(autojump_clock):
    async with game(node(), node(), caller) as world:
        clients = [member.get(zl.SpotClient) for member in world.nodes]
        calls = [clients[n % 3].request("c", Add(), activate="counter") for n in range(100)]
        assert sorted(await together(*calls)) == list(range(1, 101))
        assert world.seen() == ["c initialize"]


async def test_a_busy_spot_holds_up_no_other(autojump_clock):
    async with game() as world, stuck(world, "busy", activate="counter"):
        assert await world.spots.request("other", Add(), activate="counter") == 1


async def test_a_room_and_its_members_share_one_turn(autojump_clock):
    async with lobby(False) as world:
        await world.player("ada", room="r")
        async with stuck(world, "r"):
            with pytest.raises(zl.DeadlineExceeded):
                await world.actors.request("ada", Add(), timeout=1)
            assert await world.actors.request("bob", Add()) == 1
        assert await world.actors.request("ada", Add()) == 1  # The expired one never started.


async def test_a_spot_carries_on_after_a_request_expired_in_its_mailbox(autojump_clock, remote):
    async with lobby(remote) as world:
        async with stuck(world, "r"):
            with pytest.raises(zl.DeadlineExceeded):
                await world.spots.request("r", Add(), timeout=1)
            await trio.sleep(0.1)
        assert await world.spots.request("r", Add()) == 1


async def test_actors_in_the_entry_spot_run_side_by_side(autojump_clock):
    async with lobby(False) as world:
        began = trio.current_time()
        await together(*(world.in_actor(n, lambda *_: trio.sleep(1)) for n in ("ada", "bob")))
        assert trio.current_time() - began == pytest.approx(1, abs=0.1)


async def test_a_released_turn_lets_others_run_but_not_the_same_actor(autojump_clock):
    order = []

    async def slow(spot, actor):
        spot.context.start_timer("t", spot.tick, delay=0.5)
        async with spot.context.release_turn():
            await trio.sleep(1)
        order.append("ada resumed")

    async with lobby(False) as world:
        world.hooks["tick"] = lambda *_: order.append("timer")
        await world.player("ada", room="r")
        await world.player("bob", room="r")
        await together(
            world.in_actor("ada", slow),
            world.in_actor("ada", lambda *_: order.append("ada again")),
            world.in_actor("bob", lambda *_: order.append("bob")),
        )
        assert order == ["bob", "timer", "ada resumed", "ada again"]


@pytest.mark.parametrize("ending", ["normal", "error", "cancelled"])
async def test_code_after_a_released_block_has_the_turn_again(autojump_clock, ending):
    order = []

    async def released(spot):
        try:
            with trio.move_on_after(1 if ending == "cancelled" else 9):
                async with spot.context.release_turn():
                    await trio.sleep(2)
                    if ending == "error":
                        raise zl.Rejected("no")
        finally:
            order.append("resumed")

    async def long(spot):
        await trio.sleep(3)
        order.append("other ended")

    async with lobby(False) as world:
        await together(world.in_spot("r", released), world.in_spot("r", long))
        assert order == ["other ended", "resumed"]


async def test_release_turn_is_refused_where_it_has_no_meaning(autojump_clock):
    async def once(spot, *_):
        async with spot.context.release_turn():
            pass

    async def twice(spot):
        async with spot.context.release_turn():
            await once(spot)

    async with lobby(False) as world:
        with pytest.raises(zl.InvalidOperation, match="Entry Spot"):
            await world.in_actor("ada", once)
        with pytest.raises(zl.InvalidOperation, match="not released"):
            await world.in_spot("r", twice)
        world.hooks["initialize"] = once
        with pytest.raises(zl.InvalidOperation, match="as it starts"):
            await world.room("s")


async def test_a_request_to_itself_fails_at_once_and_a_send_queues(autojump_clock):
    async with lobby(False) as world:

        async def send_first(spot):
            await world.spots.send("r", Note(2))
            await trio.sleep(1)
            spot.state.notes.append(1)

        async def ask_released(spot):
            async with spot.context.release_turn():
                return await world.spots.request("r", Notes())

        began = trio.current_time()
        with pytest.raises(zl.InvalidOperation, match="spot 'r' -> spot 'r'"):
            await world.in_spot("r", lambda spot: world.spots.request("r", Add()))
        assert trio.current_time() - began < 0.1
        await world.in_spot("r", send_first)
        assert await world.in_spot("r", ask_released) == [1, 2]


async def test_an_actor_cannot_ask_itself_even_with_the_turn_released(autojump_clock):
    async with lobby(False) as world:

        async def ask(spot, actor):
            async with spot.context.release_turn():
                await world.actors.request("ada", Add())

        await world.player("ada", room="r")
        with pytest.raises(zl.InvalidOperation, match="actor 'ada' -> actor 'ada'"):
            await world.in_actor("ada", ask)
        with pytest.raises(zl.InvalidOperation, match="spot 'r' -> actor 'ada'"):
            await world.in_spot("r", lambda spot: world.actors.request("ada", Add()))


async def test_a_cycle_is_named(autojump_clock, remote):
    async with lobby(remote) as world:
        far = world.nodes[-1].get(zl.SpotClient)
        back = world.script(lambda spot: far.request("near", Add()))
        began = trio.current_time()
        with pytest.raises(zl.InvalidOperation, match="spot 'near' -> spot 'r' -> spot 'near'"):
            await world.in_spot("near", lambda spot: world.spots.request("r", back))
        assert trio.current_time() - began < 0.1
        assert await world.spots.request("near", Add()) == 1


async def test_a_cycle_through_a_channel_is_found(autojump_clock):
    async def relay(request: Hello, spots: zl.SpotClient) -> str:
        return str(await spots.request(request.text, Add()))

    def server(options):
        options.add_route_mesh("game").listen().channel("relay").server().add_handler(relay)

    async with game(node(more=lambda _, mesh: mesh.channel("relay").client()), server) as world:
        await world.room()
        channels = world.cluster.get(zl.ChannelClient)
        with pytest.raises(zl.InvalidOperation, match="spot 'r' -> spot 'r'"):
            await world.in_spot("r", lambda spot: channels.request("relay", Hello("r")))


async def test_a_cycle_through_an_activation_is_found(autojump_clock, remote):
    async with lobby(remote) as world:
        far = world.nodes[-1].get(zl.SpotClient)
        world.hooks["initialize"] = lambda spot: far.request("near", Add())
        with pytest.raises(zl.InvalidOperation, match="spot 'near' -> spot 'c' -> spot 'near'"):
            await world.in_spot(
                "near", lambda _: world.spots.request("c", Add(), activate="counter")
            )
        assert await world.spot_manager.find("c") is None


async def test_a_join_from_the_room_s_own_turn_is_a_cycle(autojump_clock, remote):
    async with lobby(remote) as world:
        actors = world.nodes[-1].get(zl.ActorManager)
        with pytest.raises(zl.InvalidOperation, match="spot 'r' -> actor 'ada' -> spot 'r'"):
            await world.in_spot("r", lambda spot: actors.join("ada", "r"))
        world.hooks["join"] = lambda *_: world.actors.request("ada", Add())
        with pytest.raises(zl.InvalidOperation, match="actor 'ada' -> spot 'r' -> actor 'ada'"):
            await actors.join("ada", "r")


async def test_a_send_starts_a_new_chain(autojump_clock):
    async with lobby(False) as world:
        back = world.script(lambda spot: world.spots.request("near", Add()))

        async def send_and_linger(spot):
            await world.spots.send("r", back)
            await trio.sleep(1)

        await world.in_spot("near", send_and_linger)
        assert await world.spots.request("near", Add()) == 2


async def test_two_chains_that_wait_on_each_other_time_out(autojump_clock):
    async with lobby(False) as world:

        def ask(other, timeout):
            async def script(spot):
                await trio.sleep(0.1)
                return await world.spots.request(other, Add(), timeout=timeout)

            return script

        first, second = await together(
            world.in_spot("near", ask("r", 1)), world.in_spot("r", ask("near", 5))
        )
        assert isinstance(first, zl.DeadlineExceeded)
        assert second == 1


async def test_a_failing_handler_fails_only_its_message(autojump_clock, remote):
    def refuse(spot):
        raise zl.Rejected("not now")

    async with lobby(remote) as world:
        with world.cluster.expect_error(KeyError), pytest.raises(zl.InternalFailure) as caught:
            await world.in_spot("r", lambda spot: {}["secret"])
        assert "secret" not in str(caught.value)
        with pytest.raises(zl.Rejected, match="not now") as caught:
            await world.in_spot("r", refuse)
        assert caught.value.may_have_run
        with world.cluster.expect_error(ZeroDivisionError):
            await world.spots.send("r", world.script(lambda spot: 1 / 0))
            assert await world.spots.request("r", Add()) == 1


async def test_bad_messages_are_refused_before_any_handler(autojump_clock, remote):
    @zl.packet("Add")
    @attrs.frozen
    class WrongAdd(zl.Request[int]):
        amount: str

    async with lobby(remote) as world:
        with pytest.raises(zl.NotFound, match="Hello") as caught:
            await world.spots.request("r", Hello())
        assert not caught.value.may_have_run
        with pytest.raises(zl.ProtocolError, match="amount"):
            await world.spots.request("r", WrongAdd("1"))
        with pytest.raises(TypeError, match="declares no reply"):
            await world.spots.request("r", Note(1))
        with pytest.raises(zl.CapacityExceeded, match="limit"):
            await world.spots.send("r", Note(1, "x" * 2**24))


async def test_a_local_reply_shares_nothing_with_the_state(autojump_clock):
    async with lobby(False) as world:
        (await world.spots.request("r", Notes())).append(1)
        assert await world.spots.request("r", Notes()) == []


async def test_a_started_handler_outlives_its_caller(autojump_clock, remote):
    async def slow(spot):
        await trio.sleep(2)
        spot.state.total = 10

    async with lobby(remote) as world:
        with pytest.raises(zl.DeadlineExceeded) as caught:
            await world.in_spot("r", slow, timeout=1)
        assert caught.value.may_have_run
        assert await world.spots.request("r", Add()) == 11


async def test_a_worker_runs_off_the_loop_and_keeps_the_turn(autojump_clock):
    async with lobby(False) as world:

        async def work(spot):
            thread = await world.cluster.get(zl.Workers).run(threading.get_ident)
            spot.state.total = 10
            return thread

        thread, total = await together(world.in_spot("r", work), world.spots.request("r", Add()))
        assert (thread != threading.get_ident(), total) == (True, 11)


async def test_a_handler_can_read_its_message_s_context(autojump_clock):
    seen = []

    class Curious(zl.Spot):
        @zl.handler
        def hello(self, request: Hello, context: zl.MessageContext) -> str:
            seen.append(context)
            return ""

    def host(options):
        options.add_route_mesh("game").listen().add_instance_spot_factory("curious", Curious)

    async with game(caller, host) as world:
        await world.spots.request("c", Hello(), activate="curious", metadata={"a": "1"}, timeout=3)
        (context,) = seen
        assert (context.packet_name, context.mesh) == ("Hello", "game")
        assert dict(context.metadata) == {"a": "1"}
        assert context.kind is zl.DispatchKind.REQUEST
        assert 2 < context.deadline - trio.current_time() < 3.1
