import logging

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.streams.game import player, playing
from tests.streams.probe import Probe
from tests.streams.rig import Journal, serving
from tests.support.hosts import until

FLOW = "01934f6e-7b2a-7c3d-8e4f-a1b2c3d4e5f6"
FLOW_FIELD = FLOW.encode() + b"\x03"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def test_connections_are_counted_by_transport_and_close_reason():
    async with serving(Probe, Journal()) as edge:

        def value(name, **labels):
            return edge.app.metrics().value(f"zlink.stream.connections.{name}", **labels)

        tcp, ws, _ = await edge.dial(), await edge.dial("ws"), await edge.dial("http")
        await tcp.write(b"\x00" * 6)
        await tcp.closing()
        await ws.aclose()
        await until(lambda: edge.sessions == 1)
        assert [value("opened", transport=name) for name in ("tcp", "ws")] == [1, 2]
        assert [value("active", transport=name) for name in ("tcp", "ws")] == [0, 1]
        assert value("closed", transport="tcp", close_reason="protocol_error") == 1
        assert value("closed", transport="ws", close_reason="client_close") == 1


async def test_by_default_only_errors_are_traced(caplog):
    caplog.set_level(logging.INFO, "zlink")
    async with serving(Probe, Journal()) as edge:
        peer = await edge.dial()
        await peer.send("Blow", {"size": 1}, flow=FLOW_FIELD)
        assert (await peer.read()).flow_id is None
        await peer.error("No\nsuch")
        await peer.error("Echo", {"text": ["secret"]})
    lines = [line for line in caplog.messages if line.startswith("zlink flow:")]
    assert len(lines) == 2
    assert "reason=no_handler action=reply_error packet='No\\nsuch'" in lines[0]
    assert "reason=decode_error" in lines[1]
    assert "secret" not in lines[1]


async def test_a_clients_flow_follows_its_packet_to_the_push(sqlite_url, caplog):
    caplog.set_level(logging.INFO, "zlink")
    async with playing(sqlite_url) as edge:
        for app in edge.apps:
            app.monitoring().set_flow_level("normal")
        ada, bob = await player(edge, "ada", "r"), await player(edge, "bob", "r", "ws")
        await ada.send("Say", {"text": "secret"}, flow=FLOW_FIELD, correlation_id="c-42")
        pushed = await bob.read()
        assert (pushed.flow_id, pushed.flow_origin) == (FLOW, 3)
    lines = [line for line in caplog.messages if FLOW in line]
    assert any("phase=received surface=stream packet=Say corr=c-42" in line for line in lines)
    assert any("surface=actor" in line for line in lines)
    assert "secret" not in caplog.text


async def test_one_trace_runs_from_a_traceparent_to_the_push():
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    async with serving(
        Probe, Journal(), prepare=lambda app: app.monitoring().use_tracer_provider(provider)
    ) as edge:
        peer = await edge.dial()
        parent = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
        await peer.send("Blow", {"size": 1}, metadata=parent, flow=FLOW_FIELD)
        assert (await peer.read()).flow_id == FLOW
        await peer.error("Refuse", metadata={"traceparent": "nonsense and more"})
    push, handled, refused = spans.get_finished_spans()
    assert (push.name, handled.name) == ("stream Text", "stream Blow")
    assert (push.parent.span_id, push.context.trace_id) == (handled.context.span_id, int(TRACE, 16))
    assert refused.attributes["error.type"] == "Rejected"
