"""Traces, through the real OTLP/HTTP exporter to a collector on loopback."""

import asyncio
import sys
import threading

import httpx
import pytest
import sqlalchemy as sa
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider

from hookctl import Hookctl
from hookctl.core.deliveries.log_events import LogEvent
from hookctl.core.events import traceparent
from hookctl.outbox.writing import build_row
from hookctl.sender.config import WorkerConfig
from hookctl.sender.tracing import export
from hookctl.sqlalchemy import Outbox as Table
from support.faults import fetch_rows
from support.network import wait_for_value
from support.outbox import Outbox
from support.receiver import Receiver, Response

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_SPAN_ID = "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01"
PYTHON_COMMAND = (sys.executable, "-c")
TRACED_PROGRAM = """
import hookctl
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
hooks = hookctl.Hookctl()
with trace.get_tracer("shop").start_as_current_span("checkout"):
    hooks.emit("a.b")
hooks.deliver()
with trace.get_tracer("shop").start_as_current_span("afterwards"):
    pass
checkout, attempt, afterwards = memory.get_finished_spans()
assert attempt.parent.span_id == checkout.context.span_id
"""
UNTRACED_PROGRAM = """
import os, sys, hookctl
hooks, collector = hookctl.Hookctl(), os.environ.pop("OTEL_EXPORTER_OTLP_ENDPOINT")
for variables in [{}, {"OTEL_SDK_DISABLED": "TRUE"}, {"OTEL_TRACES_EXPORTER": "none"}]:
    os.environ.update(variables and variables | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector})
    hooks.emit("a.b")
    assert hooks.deliver().delivered == 1
    assert not [name for name in sys.modules if name.startswith("opentelemetry")]
    for name in variables:
        del os.environ[name]
"""

start_application_span = TracerProvider(shutdown_on_exit=False).get_tracer("shop").start_as_current_span


class Collector(Receiver):
    @property
    def batches(self):
        return [
            batch
            for request in self.requests
            for batch in ExportTraceServiceRequest.FromString(request.body).resource_spans
        ]

    @property
    def spans(self):
        spans = [span for batch in self.batches for scope in batch.scope_spans for span in scope.spans]
        return sorted(spans, key=lambda span: span.start_time_unix_nano)

    def get_parent_ids(self):
        """Return the parent span id of each span, by event type."""
        return {get_attributes(span)["hookctl.event.type"]: span.parent_span_id.hex() for span in self.spans}


def get_attributes(message):
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value")) for attribute in message.attributes
    }


def get_span_id(span):
    return f"{span.get_span_context().span_id:016x}"


def deliver_and_get_trace_logs(hooks, **options):
    """Run `hooks.deliver` with `options`, and return the messages of its `traces.*` log events."""
    reports = []
    hooks.deliver(report=reports.extend, **options)
    return [report.message for report in reports if isinstance(report, LogEvent) and report.name.startswith("traces.")]


@pytest.fixture
def collector(monkeypatch):
    with Collector() as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.origin)
        yield server


def test_retries_and_replays_are_spans_in_emit_trace_without_secrets(hooks, receiver, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=payments")
    url = f"http://me:zq7@127.0.0.1:{receiver.port}/zq7?token=zq7"
    endpoint = hooks.endpoints.create(url, headers={"x-key": "zq7"}, retry_schedule=[0, 0])
    receiver.set_responses(b"", Response(503, body=b"zq7"), 200)
    with start_application_span("checkout") as checkout:
        event = hooks.emit("order.paid", {"card": "zq7"}, resource="zq7", key="zq7")
    assert deliver_and_get_trace_logs(hooks, drain=True) == []
    hooks.deliveries.replay(*event.deliveries)
    hooks.deliver()

    first, second, third, replay = spans = collector.spans
    trace_id = f"{checkout.get_span_context().trace_id:032x}"
    assert {(span.trace_id.hex(), span.parent_span_id.hex()) for span in spans} == {(trace_id, get_span_id(checkout))}
    assert {(span.name, span.kind) for span in spans} == {("POST", Span.SPAN_KIND_CLIENT)}
    assert [span.status.code == Status.STATUS_CODE_ERROR for span in spans] == [True, True, False, False]
    assert get_attributes(second) == {
        "http.request.method": "POST",
        "http.response.status_code": 503,
        "http.request.resend_count": 1,
        "error.type": "503",
        "server.address": "127.0.0.1",
        "server.port": receiver.port,
        "url.full": receiver.origin,
        "hookctl.account": "default",
        "hookctl.endpoint.id": endpoint.id,
        "hookctl.event.id": event.id,
        "hookctl.event.type": "order.paid",
        "hookctl.delivery.id": event.deliveries[0],
    }
    assert get_attributes(first)["error.type"] == "connection_error"
    assert get_attributes(third)["http.request.resend_count"] == 2
    assert get_attributes(replay)["hookctl.delivery.id"] != event.deliveries[0]
    assert get_attributes(collector.batches[0].resource)["service.name"] == "hookctl"
    for request in collector.requests:
        assert (request.path, request.headers["x-team"]) == ("/v1/traces", "payments")
        assert b"zq7" not in request.body
    for request in receiver.requests:
        assert trace_id not in f"{request.headers}{request.body}" and "traceparent" not in request.headers


@pytest.mark.sqlite_only
def test_each_python_emit_method_stores_current_span(hooks, receiver, collector):
    async def emit_in_span(event_type):
        with start_application_span(event_type) as span:
            await hooks.aemit(event_type)
        return event_type, get_span_id(span)

    async def emit_concurrently():
        return dict(await asyncio.gather(emit_in_span("one"), emit_in_span("two")))

    hooks.endpoints.create(receiver.url)
    expected = asyncio.run(emit_concurrently())
    hooks.emit("outside", key="k")
    with start_application_span("batch") as batch:
        hooks.emit_many([{"type": "many"}])
        assert hooks.emit("outside", key="k").duplicate
    with start_application_span("the worker's caller"):
        hooks.deliver()
    assert collector.get_parent_ids() == expected | {"many": get_span_id(batch), "outside": ""}


@pytest.mark.sqlite_only
def test_traceparent_header_propagates_to_spans_with_multiple_workers(hooks, receiver, collector, spawn):
    hooks.endpoints.create(receiver.url)
    token = hooks.tokens.create(all_accounts=True).token
    env = {"OTEL_SERVICE_NAME": "hooks", "OTEL_BSP_SCHEDULE_DELAY": "600000"}  # Export only at exit.
    server = spawn("serve", "--port", 0, "--deliver", "--workers", 2, env=env)
    with httpx.Client(base_url=server.wait_for_url(), headers={"authorization": f"Bearer {token}"}) as api:
        for event_type, header in {
            "good": TRACEPARENT,
            "bad": TRACEPARENT[1:],
            "unsampled": f"{TRACEPARENT[:-1]}0",
        }.items():
            assert api.post("/webhooks/events", json=[{"type": event_type}], headers={"traceparent": header}).is_success
    receiver.wait_for(3)
    server.stop()
    assert collector.get_parent_ids() == {"good": PARENT_SPAN_ID, "bad": ""}
    assert {get_attributes(batch.resource)["service.name"] for batch in collector.batches} == {"hooks"}


def test_outbox_traceparent_is_optional_and_excluded_from_idempotency_key(
    hooks, db, receiver, collector, tmp_path, request
):
    outbox = Outbox(request.getfixturevalue("new_postgres")() if "://" in db else tmp_path / "app.db")
    hooks.endpoints.create(receiver.url)
    with start_application_span("checkout") as checkout:
        header = build_row("a.b")["traceparent"]
    outbox.run("ALTER TABLE webhook_outbox DROP COLUMN event_key")
    outbox.run(
        f"""INSERT INTO webhook_outbox (event_type, payload, traceparent)
            VALUES ('good', '1', '{header}'), ('bad', '1', 'nonsense')"""
    )
    hooks.deliver(outbox=outbox.source)
    outbox.run("ALTER TABLE webhook_outbox DROP COLUMN traceparent")
    outbox.run("UPDATE webhook_outbox SET status = 'pending', processed_at = NULL")
    outbox.insert([1])
    hooks.deliver(outbox=outbox.source)
    assert collector.get_parent_ids() == {"good": get_span_id(checkout), "bad": "", "order.placed": ""}
    assert (len(receiver.requests), outbox.count_statuses()) == (3, {"processed": 3})


@pytest.mark.sqlite_only
@pytest.mark.parametrize("traces", [True, False])
def test_sqlalchemy_outbox_stores_span_only_with_traces_enabled(hooks, receiver, collector, tmp_path, traces):
    hooks.endpoints.create(receiver.url)
    outbox = Table(metadata := sa.MetaData(), traces=traces)
    engine = sa.create_engine(f"sqlite:///{tmp_path}/app.db", poolclass=sa.NullPool)
    metadata.create_all(engine)
    with start_application_span("checkout") as checkout, engine.begin() as connection:
        connection.execute(outbox.insert("a.b"))
    hooks.deliver(outbox=tmp_path / "app.db")
    assert collector.get_parent_ids() == {"a.b": get_span_id(checkout) if traces else ""}


@pytest.mark.sqlite_only
def test_traceparent_is_preserved_by_backup_and_removed_by_erasure(hooks, db, tmp_path):
    with start_application_span("checkout"):
        hooks.emit("a.b", account="acme")
        header = traceparent.get_current_traceparent()
    with Hookctl(copy := tmp_path / "copy.db") as restored:
        restored.restore(hooks.backup(tmp_path / "backup.db"))
        assert fetch_rows(str(copy), "SELECT traceparent FROM events") == [(header,)]
        restored.accounts.erase("acme")
    assert not [file for file in tmp_path.glob("copy.db*") if header.encode() in file.read_bytes()]


@pytest.mark.sqlite_only
def test_application_tracer_provider_is_used_and_not_shut_down(hooks, receiver, collector, spawn):
    hooks.endpoints.create(receiver.url)
    spawn(TRACED_PROGRAM, program=PYTHON_COMMAND).wait_for_exit()
    assert (len(receiver.requests), collector.requests) == (1, [])


@pytest.mark.sqlite_only
def test_opentelemetry_is_not_imported_when_tracing_is_disabled(hooks, receiver, collector, spawn):
    hooks.endpoints.create(receiver.url)
    spawn(UNTRACED_PROGRAM, program=PYTHON_COMMAND).wait_for_exit()
    assert (len(receiver.requests), collector.requests) == (3, [])


@pytest.mark.sqlite_only
def test_unresponsive_collector_blocks_neither_delivery_nor_exit(hooks, receiver, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    release = threading.Event()
    collector.set_responses(lambda request: release.wait(120) and 200)
    receiver.set_responses(500, lambda request: collector.wait_for(1) and 500, 200)
    hooks.endpoints.create(receiver.url, retry_schedule=[0, 0])
    hooks.emit("a.b")
    assert deliver_and_get_trace_logs(hooks, drain=True, config=WorkerConfig(trace_flush_timeout_seconds=0.05)) == [
        "Trace export failed: timed out while flushing the last spans to the collector"
    ]
    assert (len(receiver.requests), len(collector.requests)) == (3, 1)
    release.set()
    wait_for_value(lambda: len(collector.spans), 3)


@pytest.mark.sqlite_only
def test_tracing_errors_are_logged_and_delivery_continues(hooks, receiver, collector, monkeypatch):
    def get_trace_log(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"OTEL_{name}", value)
            hooks.emit("a.b")
            return " ".join(deliver_and_get_trace_logs(hooks))

    hooks.endpoints.create(receiver.url)
    assert get_trace_log(TRACES_SAMPLER="always_off") == ""
    assert "must be otlp or none, not 'zipkin'" in get_trace_log(TRACES_EXPORTER="zipkin")
    assert "must be http/protobuf or grpc" in get_trace_log(EXPORTER_OTLP_PROTOCOL="http/json")
    assert "max_queue_size" in get_trace_log(BSP_MAX_QUEUE_SIZE="-1")
    missing_scheme_log = get_trace_log(EXPORTER_OTLP_ENDPOINT=f"me:zq7@127.0.0.1:{collector.port}")
    assert "must begin with http://" in missing_scheme_log and "zq7" not in missing_scheme_log
    assert not collector.requests
    assert get_trace_log(EXPORTER_OTLP_HEADERS="Bearer zq7") == "Trace export failed: a header is malformed"
    collector.set_responses(401)
    assert "401" in get_trace_log()
    monkeypatch.delitem(sys.modules, export.__name__)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert "pip install 'hookctl[otel]'" in get_trace_log()
    assert len(receiver.requests) == 8
