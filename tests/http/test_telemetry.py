"""Metrics, spans, ids on log records, and the access log."""

import logging

import attrs
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hosts import until
from tests.support.web import request, serve_http

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@attrs.frozen
class Share:
    among: int


async def share(message: Share, log: logging.Logger) -> int:
    log.warning("sharing")
    return 12 // message.among


def routes(http):
    http.map_post("/share/{among}", share)


async def test_requests_and_connections_are_counted_with_no_exporter(web_server):
    async with web_server(routes) as web:
        client = await web.connect()
        for target in ("/share/1", "/share/1", "/share/x"):
            last = await client.ask(
                request(f"POST {target}", "Content-Type: application/json", body=b"{}")
            )
        labels = {"method": "POST", "route": "/share/{among}"}
        assert web.metric("requests", status="200", **labels) == 2
        assert web.metric("requests", status="400", **labels) == 1
        assert (web.metric("request.body"), web.metric("response.body")) == (6, 4 + len(last.body))
        assert (web.metric("connections.opened"), web.metric("connections.active")) == (1, 1)
        await client.stream.aclose()
        await until(lambda: web.metric("connections.active") == 0)


async def test_prometheus_text_has_no_label_that_a_client_chose():
    async with serve_http(lambda http: routes(http.map_metrics("/metrics"))) as web:
        for line in ("POST /share/3", "GET /invented", "INVENTED /share/3"):
            await web.ask(request(line))
        reply = await web.client.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain")
    counts = {
        (sample.labels["method"], sample.labels["route"]): sample.value
        for family in text_string_to_metric_families(reply.text)
        for sample in family.samples
        if sample.name == "zlink_http_request_duration_seconds_count"
    }
    assert counts == {("POST", "/share/{among}"): 1, ("other", "unmatched"): 2}


async def test_a_span_continues_the_clients_trace():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with serve_http(
        routes, prepare=lambda app: app.monitoring().use_tracer_provider(provider)
    ) as web:
        await web.ask(request("POST /share/1", f"traceparent: 00-{TRACE}-{PARENT}-01"))
        await web.ask(request("POST /share/0", "traceparent: malformed"))
    good, bad = exporter.get_finished_spans()
    assert (f"{good.context.trace_id:032x}", f"{good.parent.span_id:016x}") == (TRACE, PARENT)
    assert (good.attributes["http.route"], good.status.is_ok) == ("/share/{among}", True)
    assert (bad.parent, bad.status.is_ok) == (None, False)
    assert bad.attributes["http.response.status_code"] == 500


@pytest.mark.parametrize("enabled", [False, True])
async def test_logs_carry_the_correlation_id_and_the_access_log_no_secrets(enabled, caplog):
    caplog.set_level(logging.INFO, "zlink.http.access")
    async with serve_http(lambda http: routes(http.access_log(enabled))) as web:
        await web.ask(request("POST /share/4?token=secret", "X-Request-Id: a b", "Cookie: secret"))
    [own] = [record for record in caplog.records if record.getMessage() == "sharing"]
    assert own.zlink_correlation_id == "a b"
    lines = [r.getMessage() for r in caplog.records if r.name == "zlink.http.access"]
    assert len(lines) == enabled
    for line in lines:
        assert line.startswith("method=POST route=/share/{among} status=200 bytes=1 duration=")
        assert line.endswith(" peer=127.0.0.1 corr='a b'")
