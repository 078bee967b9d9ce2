"""Measure ingestion throughput for events and requests, each against a minimal baseline."""

import json
import sqlite3
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import load
from bench import (
    BENCHMARK_DIRECTORY,
    HOOKCTL_COMMAND,
    BenchmarkEnvironment,
    find_free_port,
    get_percentile,
    make_event_data,
    print_result,
    read_peak_megabytes,
    register_benchmark,
    time_call,
    wait_until,
)

from hookctl import Hookctl
from hookctl.core.formats import signatures
from support.faults import Relay

ROUND_COUNT = 3


def open_baseline_database(path):
    db = sqlite3.connect(path, isolation_level=None)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (id INTEGER PRIMARY KEY, body)"
    )
    return closing(db)


def compare_with_baseline(label, run_round):
    """Print the medians of `run_round()`, which returns hookctl's rate, the baseline's and optionally memory in MB."""
    hookctl_rate, baseline_rate, *memory = (
        statistics.median(column) for column in zip(*(run_round() for _ in range(ROUND_COUNT)), strict=True)
    )
    print_result(
        label,
        f"{hookctl_rate:,.0f}/s against {baseline_rate:,.0f}/s, {hookctl_rate / baseline_rate:.0%}"
        + "".join(f", {mb:.0f} MB" for mb in memory),
    )


@register_benchmark
def measure_emit_file(count=200_000):
    """Time `emit --file` of 200,000 events of 1 KB, from start to exit, against sqlite3 inserting the same lines."""

    def run_round():
        with BenchmarkEnvironment() as bench:
            bench.add_endpoints(10)
            path = bench.write_events(count, 10)

            def insert_lines():
                with open_baseline_database(bench.directory / "bare.db") as db, path.open("rb") as lines:
                    db.execute("BEGIN")
                    db.executemany("INSERT INTO t (body) VALUES (?)", zip(lines))
                    db.execute("COMMIT")

            baseline_seconds = time_call(insert_lines)
            seconds, megabytes = bench.run_command("emit", "--file", path)
            return count / seconds, count / baseline_seconds, megabytes

    compare_with_baseline("SQLite", run_round)
    with BenchmarkEnvironment(postgres=True) as bench:
        bench.add_endpoints(10)
        print_result(
            "PostgreSQL", f"{count / bench.run_command('emit', '--file', bench.write_events(count, 10))[0]:,.0f}/s"
        )


@register_benchmark
def measure_emit_file_checked(count=100_000):
    """Time `emit --file` of 1 KB events with schema validation, against the same events with no catalogue."""
    schema = {
        "type": "object",
        "required": ["invoice", "memo"],
        "additionalProperties": False,
        "properties": {"invoice": {"type": "integer", "minimum": 0}, "memo": {"type": "string", "maxLength": 2000}},
    }

    def measure_rate(has_schema):
        with BenchmarkEnvironment() as bench:
            bench.add_endpoints(10)
            if has_schema:
                bench.hooks.types.add("invoice.paid", schema=schema)
                bench.hooks.types.strict(True)
            return count / bench.run_command("emit", "--file", bench.write_events(count, 10))[0]

    compare_with_baseline("SQLite", lambda: (measure_rate(True), measure_rate(False)))


@register_benchmark
def measure_emit_one(count=5000):
    """Time sequential `Hookctl.emit` calls, against synchronous single-row sqlite3 commits."""
    data = make_event_data(0)

    def measure_emit_rate(bench):
        bench.add_endpoints(1, account="default")
        return count / sum(time_call(bench.hooks.emit, "invoice.paid", data) for _ in range(count))

    def run_round():
        with BenchmarkEnvironment() as bench, open_baseline_database(bench.directory / "bare.db") as db:
            row = [json.dumps(data)]
            return measure_emit_rate(bench), count / sum(
                time_call(db.execute, "INSERT INTO t (body) VALUES (?)", row) for _ in range(count)
            )

    compare_with_baseline("SQLite", run_round)
    with BenchmarkEnvironment(postgres=True) as bench:
        print_result("PostgreSQL", f"{measure_emit_rate(bench):,.0f}/s")


@register_benchmark
def measure_emit_far(count=100):
    """Time `Hookctl.emit` on PostgreSQL with a round-trip time of 10 ms."""
    with BenchmarkEnvironment(postgres=True) as bench, Relay(bench.db) as relay, Hookctl(relay.url) as remote_hooks:
        bench.add_endpoints(3, account="default", filter={"data": {"invoice": {"$gte": 0}}})
        remote_hooks.emit("invoice.paid")
        relay.delay = 0.01
        for label, keys in ("no key", [None] * count), ("keyed", range(count)), ("repeated", range(count)):
            relay.round_trips = 0
            seconds = [
                time_call(remote_hooks.emit, "invoice.paid", {"invoice": 1}, key=index if index is None else str(index))
                for index in keys
            ]
            print_result(
                label, f"{relay.round_trips / count:.1f} round trips, p50 {get_percentile(seconds, 0.5) * 1000:.1f} ms"
            )


@register_benchmark
def measure_emit_threads():
    """Time 16 threads that call `Hookctl.emit` on one account, against one thread."""
    data = make_event_data(0)

    def measure_rate(bench, thread_count, events_per_thread):
        def emit_events(_):
            for _ in range(events_per_thread):
                bench.hooks.emit("invoice.paid", data)

        with ThreadPoolExecutor(thread_count) as pool:
            return (
                thread_count * events_per_thread / time_call(lambda: list(pool.map(emit_events, range(thread_count))))
            )

    for label in "SQLite", "PostgreSQL":
        with BenchmarkEnvironment(postgres=label == "PostgreSQL") as bench:
            bench.add_endpoints(1, account="default")
            compare_with_baseline(
                label, lambda bench=bench: (measure_rate(bench, 16, 400), measure_rate(bench, 1, 1000))
            )


@register_benchmark
def measure_filters(count=10_000):
    """Time emits to 20 endpoints with distinct filters that all match, against 20 endpoints without filters."""
    data = make_event_data(0)

    def measure_rate(emit, has_filter):
        with BenchmarkEnvironment() as bench:
            for index in range(20):
                event_filter = {
                    "type": {"$startsWith": "invoice."},
                    "data": {"invoice": {"$gte": -index, "$nin": [-1, -2]}},
                }
                bench.add_endpoints(1, account="now-0", filter=event_filter if has_filter else None)
            return emit(bench)

    def emit_from_file(bench):
        return count / bench.run_command("emit", "--file", bench.write_events(count, 1))[0]

    def emit_sequentially(bench):
        return 500 / sum(time_call(bench.hooks.emit, "invoice.paid", data, account="now-0") for _ in range(500))

    compare_with_baseline(
        "emit --file", lambda: (measure_rate(emit_from_file, True), measure_rate(emit_from_file, False))
    )
    compare_with_baseline(
        "one at a time", lambda: (measure_rate(emit_sequentially, True), measure_rate(emit_sequentially, False))
    )


@register_benchmark
def measure_outbox(count=100_000):
    """Time a SQLite outbox: relaying a backlog against `emit --file`, and the delivery latency of a new row."""
    insert_query = "INSERT INTO webhook_outbox (event_type, payload, status) VALUES ('invoice.paid', ?, ?)"

    def create_application_database(bench, rows):
        db = sqlite3.connect(bench.directory / "app.db", timeout=60)
        db.executescript("PRAGMA journal_mode = WAL;" + bench.hooks.outbox_schema())
        with db:
            db.executemany(insert_query, rows)
        return bench.enter_context(closing(db))

    def run_round():
        with BenchmarkEnvironment() as bench:
            bench.add_endpoints(1, account="now-0")
            bench.hooks.endpoints.disable(bench.hooks.endpoints.list()[0].id)  # so that only the relay is timed
            db = create_application_database(
                bench, ((json.dumps(make_event_data(index)), "pending") for index in range(count))
            )
            start_time = time.perf_counter()
            relay = bench.start_process(
                *HOOKCTL_COMMAND,
                "deliver",
                "--watch",
                "--outbox",
                bench.directory / "app.db",
                "--outbox-account",
                "now-0",
            )
            wait_until(
                lambda: not db.execute("SELECT 1 FROM webhook_outbox WHERE status = 'pending' LIMIT 1").fetchall(), 300
            )
            seconds = time.perf_counter() - start_time
            relay.kill()
            return count / seconds, count / bench.run_command("emit", "--file", bench.write_events(count, 1))[0]

    compare_with_baseline("a backlog", run_round)
    for processed_count in (0, 1_000_000):
        with BenchmarkEnvironment() as bench:
            bench.add_endpoints(1, "timed", account="default")
            db = create_application_database(bench, [("{}", "processed")] * processed_count)
            bench.start_worker("--outbox", bench.directory / "app.db")
            delays = bench.measure_latencies_ms(
                300, lambda index, now, db=db: (db.execute(insert_query, (repr(now), "pending")), db.commit())
            )
            print_result(
                f"a new row, beside {processed_count:,} processed",
                f"p50 {get_percentile(delays, 0.5):.0f} ms, max {max(delays):.0f} ms",
            )


def start_server(bench, *command):
    port = find_free_port()
    server = bench.start_process(*command, port, stderr=subprocess.PIPE)
    while b"ready" not in (line := server.stderr.readline()):
        assert line, "the server did not start"
    return server, port


@register_benchmark
def measure_listen():
    """Measure durably accepted requests on 64 connections, against a no-op ASGI application."""
    secret = signatures.generate_secret()
    body = json.dumps(make_event_data(0)).encode()
    keys = [signatures.parse_signing_key(secret, "")]

    def build_request(index):
        return load.build_post_request(
            b"/hooks",
            signatures.build_signed_headers(keys, f"msg_{time.time_ns():x}{index:010}", time.time(), body),
            body,
        )

    def run_round():
        with BenchmarkEnvironment() as bench:
            hookctl_command = (*HOOKCTL_COMMAND, "listen", "--json", "--secret", secret, "--port")
            baseline_command = (sys.executable, BENCHMARK_DIRECTORY / "do_nothing.py", "asgi")
            return [
                load.measure_request_rate(start_server(bench, *command)[1], 50_000, build_request)
                for command in (hookctl_command, baseline_command)
            ]

    compare_with_baseline("with --json", run_round)
    with BenchmarkEnvironment() as bench:
        server, port = start_server(bench, *HOOKCTL_COMMAND, "listen", "--json", "--secret", secret, "--port")
        for request_count, total in ((100_000, "100,000"), (900_000, "1,000,000")):
            print_result(
                f"up to {total} requests",
                f"{load.measure_request_rate(port, request_count, build_request):,.0f}/s,"
                f" {read_peak_megabytes(server.pid):.0f} MB",
            )


@register_benchmark
def measure_api():
    """Measure single-event POSTs on 64 connections, against a no-op Starlette route."""
    body = json.dumps({"type": "invoice.paid", "data": make_event_data(0)}).encode()

    def run_round(postgres=False):
        with BenchmarkEnvironment(postgres=postgres) as bench:
            bench.add_endpoints(1, account="default")
            token = bench.hooks.tokens.create(all_accounts=True).token.encode()
            request = load.build_post_request(b"/webhooks/events", [(b"authorization", b"Bearer " + token)], body)
            servers = (
                (*HOOKCTL_COMMAND, "serve", "--port"),
                (sys.executable, BENCHMARK_DIRECTORY / "do_nothing.py", "starlette"),
            )
            return [
                load.measure_request_rate(start_server(bench, *command)[1], 20_000, lambda index: request)
                for command in servers
            ]

    compare_with_baseline("SQLite", run_round)
    compare_with_baseline("PostgreSQL", lambda: run_round(postgres=True))
