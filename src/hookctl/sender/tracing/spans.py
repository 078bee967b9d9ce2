"""Records each attempt as a span, following the semantic conventions for HTTP clients.

A span is created after its attempt and is never current, so no instrumentation can inject it into request headers.
"""

import time

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from hookctl.core.deliveries.failure import CONNECTION_KINDS, TLS_KINDS, FailureKind
from hookctl.core.deliveries.outcome import Outcome
from hookctl.core.version import __version__
from hookctl.net.http_client import AttemptCallback
from hookctl.net.transport import HttpResponse
from hookctl.sender.destination import Destination
from hookctl.store.queue.prefetch import PrefetchedDelivery

# The `error.type` attribute. An error's message may quote a server, and so is left out.
_ERROR_TYPES: dict[FailureKind | None, str] = {
    FailureKind.TIMEOUT: "timeout",
    FailureKind.ADDRESS_REFUSED: "refused_address",
    FailureKind.DNS: "dns_error",
    **dict.fromkeys(TLS_KINDS, "tls_error"),
    **dict.fromkeys((*CONNECTION_KINDS, FailureKind.PROXY_UNAVAILABLE), "connection_error"),
}


class SpanRecorder:
    def __init__(self, provider: TracerProvider) -> None:
        self._tracer = provider.get_tracer("hookctl", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def wrap_callback(
        self, callback: AttemptCallback, destination: Destination, delivery: PrefetchedDelivery
    ) -> AttemptCallback:
        """Wrap `callback` so that it also records a span for an attempt that starts now."""
        started_ns = time.time_ns()  # the host's clock, as in other spans, not the store's

        def finish_traced(outcome: Outcome | None, response: HttpResponse | None) -> None:
            callback(outcome, response)
            if outcome is not None:
                self._record_span(destination, delivery, outcome, started_ns)

        return finish_traced

    def _record_span(
        self, destination: Destination, delivery: PrefetchedDelivery, outcome: Outcome, started_ns: int
    ) -> None:
        url = destination.url
        attributes: dict[str, str | int] = {
            "http.request.method": "POST",
            "server.address": url.host,
            "server.port": url.port,
            "url.full": url.origin,  # any part of a path or query may be a token
            "hookctl.account": destination.endpoint.account,
            "hookctl.endpoint.id": delivery.endpoint,
            "hookctl.event.id": delivery.event,
            "hookctl.event.type": delivery.type,
            "hookctl.delivery.id": delivery.delivery,
        }
        if delivery.attempt_count:
            attributes["http.request.resend_count"] = delivery.attempt_count
        if outcome.status_code is not None:
            attributes["http.response.status_code"] = outcome.status_code
        if is_failed := outcome.kind != "success":
            attributes["error.type"] = _get_error_type(outcome)
        parent = self._propagator.extract({"traceparent": delivery.traceparent or ""}, Context())
        span = self._tracer.start_span("POST", parent, SpanKind.CLIENT, attributes, start_time=started_ns)
        if is_failed:
            span.set_status(StatusCode.ERROR)
        span.end()


def _get_error_type(outcome: Outcome) -> str:
    if outcome.status_code is not None:
        return str(outcome.status_code)
    return _ERROR_TYPES.get(outcome.error_kind, "_OTHER")
