"""Time the upgrade of a large store from format 2."""

import os
import subprocess
import sys

from bench import BenchmarkEnvironment, print_result, register_benchmark

from support import released

# This runs under the released code, and inserts the history directly, because sending it would take minutes.
# Per 100 deliveries, 1 is pending and 10 failed: 5 with a status code, and 5 without a response.
POPULATE_SCRIPT = """
import os, sys, time, hookctl
from hookctl.store.db.database import Database
count, hooks, db = int(sys.argv[1]), hookctl.Hookctl(), Database()
with hooks.atomic():
    created = [hooks.endpoints.create(f"https://example.com/{os.urandom(16).hex()}", account=f"a{n}")
               for n in range(count // 100)]
tls_error = "TLS error: TLS connect error: error:0A000410:SSL routines::ssl/tls alert handshake failure"
outcomes = [("pending", None, None), *[("failed", 404, "404 Not Found"), ("abandoned", None, tls_error)] * 5]
body, start_time = b'{"data":"%s"}' % os.urandom(490).hex().encode(), time.time() - 86400
for start in range(0, count, 10_000):
    events, deliveries, attempts = [], [], []
    for n in range(start, min(start + 10_000, count)):
        endpoint, at = created[n // 100], start_time + n / 100
        event, delivery = (f"{prefix}_{int(at * 1e6):013x}{n:013x}" for prefix in ("evt", "msg"))
        status, code, error = outcomes[n % 100] if n % 100 < len(outcomes) else ("delivered", 200, None)
        attempt_columns = (None, 1, at) if code or error else (at, 0, None)
        events.append((event, endpoint.account, n % 100 + 1, "invoice.paid", at, body))
        deliveries.append((endpoint.id, delivery, event, status, at, at, *attempt_columns, code, error))
        attempts += [(endpoint.id, delivery, 1, 1, at, 5.0, code, error)] * bool(code or error)
    with db.write() as connection:
        connection.insert("events", "id, account, sequence, type, created_at, body", events)
        keys = [(account, os.urandom(16).hex(), event, number, bytes(16)) for event, account, number, *_ in events]
        connection.insert("event_keys", "account, digest, event_id, sequence, fingerprint", keys)
        connection.insert("deliveries", "endpoint_id, id, event_id, status, created_at, queued_at, next_attempt_at,"
                          " attempt_count, last_attempt_at, last_status_code, last_error", deliveries)
        connection.insert("attempts", "endpoint_id, delivery_id, number, worker, at, duration_ms, status_code, error",
                          attempts)
with db.write() as connection:
    connection.run("UPDATE accounts SET sequence = 100")
    connection.run("UPDATE endpoints SET due_at = ?, pending_count = 1, delivered_count = 89, failed_count = 5,"
                   " abandoned_count = 5, dead_count = 10, last_error = ?", start_time, tls_error)
if db.is_postgres:
    with db.read() as connection:
        connection.run("VACUUM ANALYZE")  # as autovacuum would have by now
"""


def time_upgrade(*, postgres):
    count = int(os.environ.get("DELIVERIES", 200_000))
    with BenchmarkEnvironment(postgres=postgres) as bench:
        env = released.unpack_release(bench.directory, 2) or sys.exit("This needs git, and the repository's history.")
        subprocess.run([sys.executable, "-c", POPULATE_SCRIPT, str(count)], env=bench.env | env, check=True)
        os.sync()
        seconds, megabytes = bench.run_command("tokens", "list")
        assert bench.hooks.deliveries.count() == count
        label = f"{'PostgreSQL' if postgres else 'SQLite'}: {count // 100:,} endpoints, {count:,} deliveries"
        print_result(label, f"{seconds:.1f} s, {megabytes:.0f} MB")


@register_benchmark
def measure_upgrade():
    """Time the first command on a format 2 store, on both databases. DELIVERIES sets the size."""
    time_upgrade(postgres=False)
    time_upgrade(postgres=True)
