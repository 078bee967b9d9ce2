"""Every record that a user can see in a store. It runs under any release; as a program, it prints them."""

import json

import msgspec

from hookctl import Hookctl


def read_records(hooks):
    records = {
        "endpoints": hooks.endpoints.list(),
        "events": [hooks.events.show(event.id) for event in hooks.events.list(limit=0)],
        "deliveries": [hooks.deliveries.show(delivery.id) for delivery in hooks.deliveries.list(limit=0)],
        "dead": hooks.deliveries.list(dead=True, limit=0),
        "backlog": hooks.deliveries.backlog(),
        "inbox": [hooks.inbox.show(item.id) for item in hooks.inbox.list(limit=0)],
        "tokens": hooks.tokens.list(),
    }
    if hasattr(hooks, "types"):  # since format 2
        records |= _read_format_2_records(hooks)
    return json.loads(msgspec.json.encode(records))


def _read_format_2_records(hooks):
    status = hooks.status()
    return {
        "types": [hooks.types.show(name) for name in hooks.types.names()],
        "strict": hooks.types.strict(),
        "accounts": [hooks.accounts.show(summary.name) for summary in hooks.accounts.list(limit=0)],
        # Totals, because the buckets shift on the hour.
        "activity": {endpoint.id: _sum_activity(hooks, endpoint.id) for endpoint in hooks.endpoints.list()},
        "counts": [status.deliveries, status.endpoints, status.attempts, status.dead_letters],
        "outboxes": [
            (outbox.source, outbox.looked_at, outbox.failed_rows, outbox.last_failure) for outbox in status.outboxes
        ],
    }


def _sum_activity(hooks, endpoint_id):
    buckets = hooks.endpoints.activity(endpoint_id).week
    return sum(bucket.succeeded for bucket in buckets), sum(bucket.failed for bucket in buckets)


if __name__ == "__main__":
    print(json.dumps(read_records(Hookctl())))
