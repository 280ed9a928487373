"""Metrics, flows and status, on a cluster in memory."""

import logging
import re
import sys
import uuid

import attrs
import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

import zlink_trio as zl
from tests.support.hosts import make_app
from zlink_trio.testing import cluster

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE}-00f067aa0ba902b7-01"


@attrs.frozen
class Play(zl.Request[str]):
    name: str = "ada"


@attrs.frozen
class Unknown(zl.Request[None]):
    pass


async def play(request: Play, log: logging.Logger) -> str:
    log.warning("playing")
    if request.name == "cheat":
        raise zl.Rejected("no")
    return request.name


async def play_over_http(request: Play, channels: zl.ChannelClient, log: logging.Logger) -> str:
    log.warning("asking")
    return await channels.request("play", request)


def api(options):
    options.add_route_mesh("games").listen().channel("play").client()
    options.http().listen("http://127.0.0.1:0").map_post("/play", play_over_http)


def server(options):
    options.add_route_mesh("games").listen().channel("play").server().add_handler_group("play")
    options.handlers().group("play").add(play)


def flow_lines(caplog, logger="zlink.message_flow"):
    return [r.getMessage() for r in caplog.records if r.name == logger]


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    exporter.setup = lambda app: app.monitoring().use_tracer_provider(provider)
    return exporter


async def test_one_trace_runs_from_the_client_through_the_mesh(autojump_clock, spans, caplog):
    async with cluster(api, 1, setup=spans.setup) as nodes:
        await nodes.add_node(server)
        headers = {"traceparent": TRACEPARENT, "tracestate": "a=b", "x-correlation-id": "order-7"}
        await nodes.http.post("/play", Play(), headers=headers)
    served, call, request = spans.get_finished_spans()
    assert {f"{span.context.trace_id:032x}" for span in (served, call, request)} == {TRACE}
    assert served.parent.span_id == call.context.span_id
    assert call.parent.span_id == request.context.span_id
    assert served.context.trace_state.get("a") == "b"
    asking, playing = (r for r in caplog.records if r.name.startswith(__name__))
    assert (asking.zlink_correlation_id, playing.zlink_trace_id) == ("order-7", TRACE)
    assert asking.zlink_flow_id == playing.zlink_flow_id
    assert uuid.UUID(asking.zlink_flow_id).version == 7


@pytest.mark.parametrize("header", ["", "x", TRACEPARENT[:-1], f"00-{'0' * 32}-{'0' * 16}-01"])
async def test_a_malformed_traceparent_begins_a_new_trace(autojump_clock, spans, header):
    async with cluster(api, 1, setup=spans.setup) as nodes:
        await nodes.add_node(server)
        response = await nodes.http.post("/play", Play(), headers={"traceparent": header})
    assert response.status == 200
    assert spans.get_finished_spans()[-1].parent is None


async def test_flow_level_and_sampling_change_while_running(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "zlink.message_flow")

    async def lines(level, sampling=1, name="ada", calls=1):
        for node in nodes.alive:
            node.get(zl.Monitoring).set_flow_level(level).set_flow_sampling(sampling)
        caplog.clear()
        for _ in range(calls):
            await nodes.http.post("/play", Play(name))
        return flow_lines(caplog)

    async with cluster(api, 1) as nodes:
        await nodes.add_node(server)
        assert await lines("errors") == await lines("off", name="cheat") == []
        normal = await lines("Normal")
        phases = [re.search(r"phase=(\w+)", line)[1] for line in normal]
        assert phases == [
            "received",
            "sent",
            "received",
            "completed",
            "reply_received",
            "completed",
        ]
        assert "ada" not in "".join(normal)
        assert "duration=" in (await lines("detailed"))[-1]
        failures = await lines("normal", 0, "cheat")
        assert failures
        assert all("outcome=failed" in line for line in failures)
        flows = [re.search(r"flow=(\S+)", line)[1] for line in await lines("normal", 0.5, calls=40)]
        assert 0 < len(set(flows)) < 40
        assert len(flows) == len(phases) * len(set(flows))


async def test_a_flood_of_refused_messages_does_not_flood_the_log(
    autojump_clock, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "zlink.dispatch_error")

    async def refused(calls, at):
        monkeypatch.setattr("time.monotonic", lambda: at)
        for _ in range(calls):
            with pytest.raises(zl.NotFound):
                await nodes.get(zl.ChannelClient).request("play", Unknown())

    async with cluster(server, 1) as nodes:
        await refused(150, at=1)
        await refused(1, at=2)
    lines = flow_lines(caplog, "zlink.dispatch_error")
    assert len(lines) == 101
    assert "reason=no_handler" in lines[-1]
    assert "skipped=50" in lines[-1]


def scrape(app):
    _, text = app.metrics().prometheus()()
    families = text_string_to_metric_families(text.decode())
    return [sample for family in families for sample in family.samples]


async def test_prometheus_text_is_each_hosts_own(autojump_clock):
    label = 'a"b\\\nc'
    async with zl.App().running() as one, zl.App().running() as other:
        metrics = one.get(zl.Metrics)
        metrics.counter("shop.orders", "{order}", kind=label).value += 2
        metrics.gauge("shop.broken", "", lambda: 1 / 0)
        for seconds in 0.001, 0.002, 99:
            metrics.histogram("shop.wait").record(seconds)
        samples = {(s.name, *s.labels.values()): s.value for s in scrape(one)}
        assert not [sample for sample in scrape(other) if sample.name.startswith("shop")]
    assert samples["shop_orders_total", label] == 2
    assert samples["zlink_host_state", "serving"] == 1
    buckets = [samples["shop_wait_seconds_bucket", le] for le in ("0.001", "30.0", "+Inf")]
    assert buckets == [1, 2, 3]


async def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "zlink_trio.hosting.prometheus", None)
    app = make_app(lambda options: options.http().listen("http://127.0.0.1:0").map_metrics("/m"))
    with pytest.raises(zl.ConfigurationError, match=r"zlink-trio\[prometheus\]"):
        await app.run()


def test_label_sets_are_bounded_and_names_checked():
    metrics = zl.App().metrics()
    for number in range(3000):
        metrics.counter("visits", user=str(number)).value += 1
    assert metrics.value("visits") == 3000
    assert metrics.value("visits", **{"otel.metric.overflow": "true"}) == 1000
    with pytest.raises(ValueError, match="is a counter"):
        metrics.histogram("visits")
    with pytest.raises(ValueError, match="metric name"):
        metrics.counter("a b")


async def test_hosts_that_share_a_meter_provider_add_up(autojump_clock):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)

    def points(name):
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        assert scope.scope.name == "zlink.framework"
        return next(metric for metric in scope.metrics if metric.name == name).data.data_points

    async with cluster(
        server, setup=lambda app: app.metrics().use_meter_provider(provider)
    ) as nodes:
        for node in nodes.alive:
            node.get(zl.Metrics).counter("visits").value += 1
        states = {point.attributes["state"]: point.value for point in points("zlink.host.state")}
        assert states["serving"] == 2
        await nodes.nodes[0].stop()
        assert [point.value for point in points("visits")] == [2]
        assert [point.count for point in points("zlink.host.shutdown.duration")] == [1]


async def test_a_slow_observer_gets_the_newest_status_and_every_result(autojump_clock):
    async with zl.App().running() as app:
        runtime = app.get(zl.FrameworkRuntime)
        slow, slowest = runtime.observe(), runtime.observe()
        await runtime.relocate()
        assert (await anext(slow)).status.relocation == zl.RelocationResult()
        for _ in range(70):
            await runtime.relocate()
    seen = [observed async for observed in slowest]
    sequences = [observed.status.sequence for observed in seen]
    assert sequences == sorted(set(sequences))
    assert (len(seen), seen[-1].merged, seen[-1].discarded) == (64, 2, 8)
    assert (seen[-1].status.state, seen[-1].status.shutdown) == ("stopped", zl.ShutdownResult())
    assert app.metrics().value("zlink.observability.events.overflow", source="host") > 0
    assert [observed.status.ready async for observed in runtime.observe()] == [False]


async def test_monitoring_follows_its_sources_up_to_the_final_result(autojump_clock, caplog):
    events = []

    def setup(app):
        monitoring = app.monitoring().add_mesh_source("games").add_socket_source("play.server")
        monitoring.add_location_source(interval=1).on_event(events.append)
        monitoring.on_event(lambda event: 1 / 0).on_event(lambda event: trio.sleep_forever())

    async with cluster(server, 1, setup=setup) as nodes:
        await trio.sleep(5.5)
        assert dict(nodes.get(zl.Registration).channels) == {"play": ("server",)}
    assert {event.kind for event in events} == {"host", "mesh", "socket", "location"}
    assert sum(event.kind == "location" for event in events) >= 6
    assert [e for e in events if e.kind == "host"][-1].status.shutdown == zl.ShutdownResult()
    assert "a monitoring callback failed" in caplog.text
