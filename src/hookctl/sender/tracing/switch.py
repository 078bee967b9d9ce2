"""Decides whether attempts are traced, and selects the tracer provider."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

lazy from opentelemetry import trace
lazy from opentelemetry.trace import TracerProvider

from hookctl.core.deliveries.log_events import LogEvent, WorkerEventHandler
from hookctl.sender.config import WorkerConfig
lazy from hookctl.sender.tracing.spans import SpanRecorder

_MISSING_EXTRA_MESSAGE = (
    "the OTEL_* variables ask for them, but OpenTelemetry is not installed: pip install 'hookctl[otel]'"
)


@contextmanager
def open_tracing(report: WorkerEventHandler, config: WorkerConfig) -> Iterator[SpanRecorder | None]:
    """Yield a span recorder, or None. A set-up error never stops delivery, since `OTEL_*` is often cluster-wide."""
    with ExitStack() as stack:
        provider = None
        if _get_variable("SDK_DISABLED") != "true":
            provider = _get_application_provider() or _create_provider(stack, report, config)
        if provider is None:
            yield None
        else:
            yield SpanRecorder(provider)


def _get_application_provider() -> TracerProvider | None:
    if "opentelemetry.trace" not in sys.modules:
        return None

    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider) else provider


def _create_provider(stack: ExitStack, report: WorkerEventHandler, config: WorkerConfig) -> TracerProvider | None:
    exporters = _get_variable("TRACES_EXPORTER") or ("otlp" if _get_otlp_variable("ENDPOINT") else "none")
    if exporters == "none":
        return None
    protocol = _get_otlp_variable("PROTOCOL") or "http/protobuf"
    endpoint = _get_otlp_variable("ENDPOINT")
    if "otlp" not in map(str.strip, exporters.split(",")):
        cause = f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporters!r}"
    elif endpoint and protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        # The exporter would fail at each batch, and quote the address with any password in it.
        cause = "OTEL_EXPORTER_OTLP_ENDPOINT must begin with http:// or https://"
    else:
        try:
            from hookctl.sender.tracing.export import open_provider

            return stack.enter_context(open_provider(protocol, report, config))
        except ImportError:
            cause = _MISSING_EXTRA_MESSAGE
        except Exception as error:  # the SDK has no common exception class for invalid settings
            cause = str(error)
    report([LogEvent("traces.off", f"No traces are sent: {cause}", {"error": cause})])
    return None


def _get_otlp_variable(name: str) -> str:
    return _get_variable(f"EXPORTER_OTLP_TRACES_{name}") or _get_variable(f"EXPORTER_OTLP_{name}")


def _get_variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
