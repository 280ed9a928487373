"""Crashes, deploys and the default timings, on the virtual clock."""

import contextlib

import pytest
import trio

import zlink_trio as zl
from tests.streams.game import Door, Enter, Login, node
from tests.streams.probe import Echo, Text
from tests.streams.rig import Journal
from zlink_trio import CloseReason
from zlink_trio.testing import cluster


def gateway(journal, session=Door, **settings):
    def configure(options):
        node(None, journal, hosts=False)(options)
        options.add_stream_node("edge", **settings).listen("ws://127.0.0.1:0").session(session)

    return configure


@contextlib.asynccontextmanager
async def seated(session=Door, **settings):
    """Ada is in a room on ``game.nodes[0]``, through the gateway ``game.nodes[1]``."""
    journal = Journal()
    async with cluster(node(None, journal), nodes=1) as game:
        await game.get(zl.SpotManager).get_or_create("room", "r")
        edge = await game.add_node(gateway(journal, session, **settings))
        ada = await edge.connect()
        await ada.request(Login("ada"))
        await ada.request(Enter("r"))
        yield game, ada, journal


async def test_bind_timeout_closes_only_sessions_that_never_bind(autojump_clock):
    async with seated(bind_timeout=2.5) as (game, ada, journal):
        journal.context.unbind("ada")
        began = trio.current_time()
        idler = await game.nodes[1].connect()
        assert (await idler.wait_closed()).reason is CloseReason.IdleTimeout
        assert trio.current_time() - began == pytest.approx(2.5, abs=0.05)
        await trio.sleep(10)
        await ada.request(Login("ada"))


async def test_a_client_that_only_listens_stays_for_good(autojump_clock):
    async with seated() as (game, _, journal):
        bob = await game.nodes[1].connect(heartbeat=False)
        await bob.request(Login("bob"))
        await trio.sleep(120)
        assert await bob.request(Echo("")) == Text("bob: ")
        assert journal == []


@pytest.mark.parametrize("silent", [False, True])
async def test_a_gateways_crash_counts_as_a_disconnect(silent, autojump_clock):
    async with seated() as (game, ada, journal):
        await game.nodes[1].crash(silent=silent)
        await ada.wait_closed()
        await trio.sleep(30)
        assert journal == ["ada disconnected"]
        await trio.sleep(40)
        assert journal == ["ada disconnected", "ada left"]


async def test_the_crash_of_its_actors_node_sends_a_client_off_to_connect_again(autojump_clock):
    async with seated() as (game, ada, _):
        await game.add_node()
        await game.nodes[0].crash()
        with trio.fail_after(40):
            assert (await ada.wait_closed()).reason is CloseReason.TransportError
        await trio.sleep(20)
        ada = await game.nodes[1].connect()
        await ada.request(Login("ada"))
        assert await ada.request(Echo("")) == Text("ada: ")


async def test_the_grace_period_runs_on_through_a_deploy(autojump_clock):
    async with seated() as (game, ada, journal):
        await ada.aclose()
        await trio.sleep(40)
        await game.add_node()
        assert not (await game.nodes[0].stop()).forced
        await trio.sleep(10)
        assert journal == ["ada disconnected"]
        await trio.sleep(15)
        assert journal == ["ada disconnected", "ada left"]


async def test_a_client_comes_back_through_another_gateway_after_a_drain(autojump_clock):
    async with seated() as (game, ada, journal):
        other = await game.add_node(gateway(journal))
        assert not (await game.nodes[1].stop()).forced
        assert (await ada.wait_closed()).reason is CloseReason.ServerDrain
        ada = await other.connect()
        await ada.request(Login("ada"))
        assert await ada.wait_for(Text) == Text("welcome back")
        assert journal == ["ada disconnected", "ada reconnected"]


async def test_a_request_is_answered_once_even_if_the_session_relays_it_twice(autojump_clock):
    class Stutter(Door):
        def on_packet(self, packet):
            self.context.relay(packet)
            with pytest.raises(zl.InvalidOperation):
                self.context.relay(packet)
            return Text("from the session")

    async with seated(Stutter) as (_, ada, _):
        assert await ada.request(Echo("")) == Text("ada: ")


async def test_a_stuck_actor_delays_a_close_only_briefly(autojump_clock):
    async with seated() as (_, ada, journal):
        await ada.send(Text(""), name="Hold")
        await trio.sleep(1)
        journal.context.close("enough")
        with trio.fail_after(2.1):
            assert (await ada.wait_closed()).text == "enough"
        journal.gate.set()
