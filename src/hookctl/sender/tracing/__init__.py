"""OpenTelemetry tracing, with one span for each attempt. Only `switch` is imported while tracing is disabled."""
