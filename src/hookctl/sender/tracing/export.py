"""A tracer provider for one run of a worker. The SDK reads the `OTEL_*` variables itself."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from hookctl.core.deliveries.log_events import LogEvent, WorkerEventHandler
from hookctl.sender.config import WorkerConfig

_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


@contextmanager
def open_provider(protocol: str, report: WorkerEventHandler, config: WorkerConfig) -> Iterator[TracerProvider]:
    """Yield a provider that exports with `protocol`. It is never set as the global one, which the application owns."""
    logger = logging.getLogger("opentelemetry")
    warning_handler = _SdkWarningHandler(report, config.trace_warning_interval_seconds)
    logger.addHandler(warning_handler)
    try:
        provider = TracerProvider(resource=_create_resource(), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_create_exporter(protocol)))
        try:
            yield provider
        finally:
            # Flush on a thread, because the SDK would block for 30 s if the collector is down.
            flush_thread = threading.Thread(target=provider.shutdown, name="hookctl-traces", daemon=True)
            flush_thread.start()
            flush_thread.join(config.trace_flush_timeout_seconds)
            if flush_thread.is_alive():
                warning_handler.report_warning("timed out while flushing the last spans to the collector")
    finally:
        logger.removeHandler(warning_handler)


def _create_resource() -> Resource:
    resource = Resource.create()
    is_unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
    return resource.merge(Resource({SERVICE_NAME: "hookctl"})) if is_unnamed else resource


def _create_exporter(protocol: str) -> SpanExporter:
    if protocol not in _EXPORTERS:
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_EXPORTERS)}, not {protocol!r}")
    for entry in entry_points(group="opentelemetry_traces_exporter", name=_EXPORTERS[protocol]):
        exporter: SpanExporter = entry.load()()
        return exporter
    package = f"opentelemetry-exporter-{_EXPORTERS[protocol].replace('_', '-')}"
    raise ValueError(f"the exporter for {protocol} is not installed: pip install {package}")


class _SdkWarningHandler(logging.Handler):
    """Forwards the SDK's warnings to the worker's log, at most one every `interval_seconds`."""

    def __init__(self, report: WorkerEventHandler, interval_seconds: float) -> None:
        super().__init__(logging.WARNING)
        self._report = report
        self._interval_seconds = interval_seconds
        self._reported_at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() - self._reported_at > self._interval_seconds:
            self._reported_at = time.monotonic()
            # That logger's message quotes the header, which is the collector's credential.
            cause = "a header is malformed" if record.name == "opentelemetry.util.re" else record.getMessage()
            # The SDK logs a full span queue on the event loop, which must not block on a pipe.
            threading.Thread(target=self.report_warning, args=[cause]).start()

    def report_warning(self, cause: str) -> None:
        with suppress(Exception):  # the worker gets the same error from a broken handler, and stops
            self._report([LogEvent("traces.trouble", f"Trace export failed: {cause}", {"error": cause})])
