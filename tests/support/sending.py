"""Helpers and assertions for the sender's tests."""

from datetime import UTC, datetime

from standardwebhooks import Webhook


def deliver_event(hooks, **event):
    """Emit to the one matching endpoint, run the sender once, and give the delivery as it then stands."""
    [delivery] = hooks.emit("invoice.paid", **event).deliveries
    hooks.deliver()
    return hooks.deliveries.show(delivery)


def emit_deliveries(hooks, count, **event):
    """Emit `count` events, and return their delivery ids."""
    return [delivery for e in hooks.emit_many([{"type": "invoice.paid", **event}] * count) for delivery in e.deliveries]


def get_signatures(request):
    return request.headers["webhook-signature"].split(" ")


def is_signed_with(request, *secrets):
    """Return whether `request` has exactly the reference library's signatures for `secrets`, at any age."""
    at = datetime.fromtimestamp(int(request.headers["webhook-timestamp"]), UTC)
    return sorted(get_signatures(request)) == sorted(Webhook(s).sign(request.id, at, request.body) for s in secrets)


def get_error_output(result):
    """Assert that a failed command printed only an error and an optional hint, and return them."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith(("There is no store", "Made a new"))]
    assert result.stdout == ""
    assert [line.partition(" ")[0] for line in lines] in (["error:"], ["error:", "hint:"]), result.stderr
    return "\n".join(lines)
