"""Snapshots, their streams, metrics and traces."""

import logging

import pytest
import trio

import zlink_trio as zl
from tests.mesh.kit import Meters, Note, Work, caller, member, tune
from tests.support.hosts import until


async def test_an_observer_follows_a_peer_and_sees_the_end(start):
    client = await start("c", caller())
    runtime = client.get(zl.RouteMeshRuntime)
    seen = []

    async def observe(task_status):
        changes = runtime.observe("m")
        task_status.started()
        async for change in changes:
            seen.append(change.status)

    async with trio.open_nursery() as nursery:
        await nursery.start(observe)
        server = await start("s", member(node_id="s", peers=[client], weight=7))
        await until(lambda: seen and seen[-1].state is zl.TopologyState.READY)
        (peer,) = seen[-1].peers
        assert (peer.node_id, peer.endpoint, peer.weights) == ("s", server.endpoint, {"work": 7})
        assert seen[-1].channels["work"] == zl.ChannelStatus("work", None, 1)
        await client.app.stop()
    assert seen[0].reason is zl.TopologyReason.NO_READY_TARGET
    assert seen[-1].state is zl.TopologyState.STOPPED
    assert [one.sequence for one in seen] == sorted({one.sequence for one in seen})
    with pytest.raises(zl.NotFound):
        runtime.status("other")


async def test_a_slow_observer_gets_the_newest_snapshot(start):
    node = await start("s", member())
    changes = node.get(zl.RouteMeshRuntime).observe("m")
    for weight in range(1, 501):
        node.get(zl.ChannelRuntimeOptions).set_weight("work", weight)
    change = await anext(changes)
    assert change.status.channels["work"].weight == 500
    assert change.merged >= 500


async def test_calls_are_measured(start):
    measured = Meters()
    other = await start("other", caller())
    node = await start("s", member(peers=[other]), tune(credit_messages=2), setup=measured.attach)
    await until(lambda: node.ready_peers)
    await node.ask()
    await node.tell("nobody takes text")
    await node.ask()
    with pytest.raises(zl.DeadlineExceeded):
        await node.ask(Work(hold=True, padding="x" * 1000), timeout=0.05)
    await node.tell(Note(hold=True))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(node.ask)
        await until(lambda: measured("host.completion.pending_sends") == 1)
        assert measured("mesh_node.requests.inflight", surface="channel") == 1
        assert 1000 < measured("host.inbound.pending_payload") < 1400
        node.desk.release.set()
    node.get(zl.ChannelRuntimeOptions).set_weight("work", 0)
    with pytest.raises(zl.Unavailable):
        await node.tell(Note(), timeout=0)

    assert measured("mesh_node.request.duration", mesh_name="m", outcome="succeeded") == 3
    assert measured("mesh_node.request.timeouts") == 1
    assert measured("mesh_node.messages.dropped", reason="no_handler", message_kind="send") == 1
    assert measured("mesh_node.channel.selection_failures", channel_name="work") == 1
    assert measured("mesh_node.channels.ready_members") == 0
    assert measured("mesh_node.peers.ready", source="manual") == 1


async def test_a_flow_keeps_its_id_across_the_wire(start, caplog):
    caplog.set_level(logging.INFO, "zlink.message_flow")

    def traced(app):
        app.monitoring().set_flow_level(zl.FlowLevel.NORMAL)

    server = await start("s", member(), setup=traced)
    client = await start("c", caller(server), setup=traced)
    await client.ask(metadata={"token": "private"})
    lines = [r.zlink_fields for r in caplog.records if r.name == "zlink.message_flow"]
    assert [line["phase"] for line in lines] == ["sent", "received", "completed", "reply_received"]
    assert len({line["flow"] for line in lines}) == 1
    assert "private" not in caplog.text
