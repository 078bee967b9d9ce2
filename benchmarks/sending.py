"""Measure delivery throughput, latency and memory."""

import json
import statistics
import time
from functools import partial
from typing import NamedTuple

import psycopg
from bench import (
    BenchmarkEnvironment,
    format_percentiles,
    get_percentile,
    iterate_at_interval,
    make_event_data,
    print_result,
    read_cpu_seconds,
    read_peak_megabytes,
    register_benchmark,
    time_call,
)
from peer import start_bullmq, start_redis

DELIVERY_COUNT = 40_000
ROUND_COUNT = 3


class Workload(NamedTuple):
    kind: str
    endpoint_count: int
    count: int
    concurrency: int  # BullMQ's fastest measured setting
    host_count: int = 0


WORKLOADS = {
    "now": Workload("now", 10, DELIVERY_COUNT, 64),
    "slow": Workload("slow", 100, DELIVERY_COUNT, 1500),
    "wide": Workload("slow", 2000, 20_000, 1200, host_count=2000),
}


def run_drain(
    endpoint_count,
    kind="now",
    *,
    count=DELIVERY_COUNT,
    workers=1,
    postgres=False,
    host_count=0,
    set_up=lambda bench: None,
    **options,
):
    with BenchmarkEnvironment(postgres=postgres, host_count=host_count) as bench:
        set_up(bench)
        bench.add_endpoints(endpoint_count, kind, **options)
        bench.add_events(count, endpoint_count, kind)
        return bench.measure_drain(count, "--workers", workers)


def measure_median_rate(*args, **options):
    return statistics.median(run_drain(*args, **options)[0] for _ in range(ROUND_COUNT))


def run_bullmq(workload, workers):
    kind, endpoint_count, count, concurrency, host_count = workload
    with BenchmarkEnvironment(host_count=host_count) as bench:
        jobs = [
            {"url": bench.build_url(kind, index % endpoint_count), "body": json.dumps({"data": make_event_data(index)})}
            for index in range(count)
        ]
        (bench.directory / "jobs.json").write_text(json.dumps(jobs))
        start_redis(bench)
        start_bullmq(bench, "--fill", bench.directory / "jobs.json").wait()
        for _ in range(workers):
            start_bullmq(bench, "--work", concurrency)
        return bench.wait_for_request_rate(count)


@register_benchmark
def measure_peer():
    """Compare throughput with BullMQ. Requires redis-server and Node.js."""
    for name, workload in WORKLOADS.items():
        run_hookctl = partial(
            run_drain, workload.endpoint_count, workload.kind, count=workload.count, host_count=workload.host_count
        )
        rounds = [
            [run_hookctl(workers=1)[0], run_hookctl(workers=2)[0], run_bullmq(workload, 1), run_bullmq(workload, 2)]
            for _ in range(ROUND_COUNT)
        ]
        one_worker_rate, two_worker_rate, *bullmq_rates = (
            statistics.median(rates) for rates in zip(*rounds, strict=True)
        )
        print_result(f"{name}: BullMQ, one and two processes", "{:,.0f}/s, {:,.0f}/s".format(*bullmq_rates))
        for label, rate in (("one worker", one_worker_rate), ("two workers", two_worker_rate)):
            print_result(
                f"{name}: hookctl, {label}", f"{rate:,.0f}/s, {rate / max(bullmq_rates):.2f} times BullMQ's best"
            )


@register_benchmark
def measure_shapes():
    """Measure one worker on workloads that `peer` does not cover."""
    steady_rate = measure_median_rate(10)
    print_result("10 endpoints", f"{steady_rate:,.0f}/s")
    print_result("one endpoint", f"{run_drain(1)[0]:,.0f}/s")
    print_result("HTTPS", f"{run_drain(10, tls=True)[0]:,.0f}/s")
    print_result("Ed25519 signatures", f"{run_drain(10, signing='ed25519')[0]:,.0f}/s")
    print_result("a receiver that closes each connection", f"{run_drain(10, 'close', count=15_000)[0]:,.0f}/s")
    for events, endpoint_count in ((400, 100), (1, 10_000)):
        with BenchmarkEnvironment() as bench:
            bench.add_endpoints(endpoint_count, account="now-0")
            bench.add_events(events, 1)
            rate, megabytes = bench.measure_drain(events * endpoint_count)
        results = f"{rate:,.0f}/s, {rate / steady_rate:.0%} of the steady rate, {megabytes:.0f} MB"
        print_result(f"fan-out: {events} to each of {endpoint_count:,} endpoints", results)


@register_benchmark
def measure_formats():
    """Compare endpoints that have a signature scheme and a body template with default endpoints."""
    body = {"event": "{type}", "id": "{id}", "title": "Invoice {data.invoice}", "payload": "{data}"}
    rounds = [(run_drain(10)[0], run_drain(10, scheme="stripe", body=body)[0]) for _ in range(ROUND_COUNT)]
    default_rate, templated_rate = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    print_result(
        "plain; with a scheme and a template",
        f"{default_rate:,.0f}/s; {templated_rate:,.0f}/s, {templated_rate / default_rate:.0%}",
    )


@register_benchmark
def measure_trickle(endpoint_count=2000, interval_seconds=20, round_count=3):
    """Send an event every 20 s to each of 2,000 HTTPS hosts under --watch. The first round is the warm-up."""
    with BenchmarkEnvironment(host_count=endpoint_count) as bench:
        bench.add_endpoints(endpoint_count, "timed")
        worker = bench.start_worker()
        for index in iterate_at_interval(endpoint_count * round_count, interval_seconds / endpoint_count):
            bench.hooks.emit("a.b", time.time(), account=f"timed-{index % endpoint_count}")
        bench.wait_for_request_rate(endpoint_count * round_count)
        stats = bench.fetch_sink_stats()
        print_result(f"connections for {stats['count']:,} deliveries", f"{stats['connections']:,}")
        print_result("from emit to receipt, cold", format_percentiles(stats["delays"][:endpoint_count]))
        print_result("from emit to receipt, warm", format_percentiles(stats["delays"][endpoint_count:]))
        print_result("the worker's peak memory", f"{read_peak_megabytes(worker.pid):.0f} MB")


@register_benchmark
def measure_burst(count=100):
    """Time a burst of 100 events on an idle worker, to one endpoint that responds in 100 ms."""

    def time_burst():
        with BenchmarkEnvironment() as bench:
            bench.add_endpoints(1, "slow")
            bench.start_worker()
            path = bench.write_events(count, 1, "slow")
            start_time = time.time()
            bench.hooks.emit_file(path)
            bench.wait_for_request_rate(count)
            return bench.fetch_sink_stats()["last_at"] - start_time

    print_result(
        "from emit to the last response",
        f"{statistics.median(time_burst() for _ in range(ROUND_COUNT)) * 1000:,.0f} ms",
    )


@register_benchmark
def measure_isolation():
    """Measure healthy endpoints next to 20 hanging endpoints that have 500,000 pending deliveries."""

    def add_hanging_endpoints(bench):
        bench.add_endpoints(20, "never", account="never-0")
        bench.add_events(25_000, 1, "never")

    baseline_rate, contended_rate = (
        measure_median_rate(10, set_up=set_up) for set_up in (lambda bench: None, add_hanging_endpoints)
    )
    print_result(
        "alone; beside them", f"{baseline_rate:,.0f}/s; {contended_rate:,.0f}/s, {contended_rate / baseline_rate:.0%}"
    )


@register_benchmark
def measure_backlog():
    """Compare a backlog of 500,000 deliveries with one of 50,000."""
    small = sorted(run_drain(10, count=50_000) for _ in range(ROUND_COUNT))[1]
    large = run_drain(10, count=500_000)
    print_result("50,000", "{:,.0f}/s, {:.0f} MB".format(*small))
    print_result("500,000", "{:,.0f}/s, {:.0f} MB".format(*large) + f", {large[0] / small[0]:.0%} of the rate")


@register_benchmark
def measure_idle_endpoints():
    """Measure 10 busy endpoints among 10,000, with half of the idle endpoints in a busy account."""
    for idle_count in (0, 9990):

        def add_idle_endpoints(bench, idle_count=idle_count):
            bench.add_endpoints(idle_count // 2, "idle")
            bench.add_endpoints(idle_count // 2, account="timed-0", events="other.*")

        with BenchmarkEnvironment() as bench:
            add_idle_endpoints(bench)
            bench.add_endpoints(10, "timed")
            worker = bench.start_worker()
            delays = bench.measure_latencies_ms(
                300, lambda index, now: bench.hooks.emit("a.b", now, account=f"timed-{index % 10}")
            )
            worker.kill()
            emit_seconds = statistics.median(time_call(bench.hooks.emit, "a.b", account="timed-0") for _ in range(3000))
        results = f"emit {emit_seconds * 1e6:.0f} µs, wake {statistics.median(delays):.1f} ms"
        print_result(
            f"{idle_count + 10:,} endpoints",
            f"{results}, drain {measure_median_rate(10, set_up=add_idle_endpoints):,.0f}/s",
        )


@register_benchmark
def measure_large_events():
    """Deliver 10 events of 4 MiB to each of 100 endpoints."""
    with BenchmarkEnvironment() as bench:
        bench.add_endpoints(100, account="default")
        for index in range(10):
            bench.hooks.emit("a.b", str(index) * (4 * 2**20 - 2))
        print_result("all delivered", "{:,.0f}/s, {:.0f} MB".format(*bench.measure_drain(1000)))


@register_benchmark
def measure_latency():
    """Measure the latency from `emit` to receipt under --watch, and then the CPU usage over 10 idle seconds."""
    for label, postgres in (("SQLite", False), ("PostgreSQL", True)):
        with BenchmarkEnvironment(postgres=postgres) as bench:
            bench.add_endpoints(1, "timed", account="default")
            worker = bench.start_worker()
            delays = bench.measure_latencies_ms(1000, lambda index, now: bench.hooks.emit("a.b", now))
            start_cpu_seconds = read_cpu_seconds(worker.pid)
            time.sleep(10)
            idle_cpu_fraction = (read_cpu_seconds(worker.pid) - start_cpu_seconds) / 10
            print_result(
                label,
                f"p50 {get_percentile(delays, 0.5):.1f} ms, p99 {get_percentile(delays, 0.99):.1f} ms,"
                f" idle {idle_cpu_fraction:.1%}",
            )


@register_benchmark
def measure_postgres():
    """Measure one worker's throughput on PostgreSQL, with the server on the same cores."""
    rounds = []
    for _ in range(ROUND_COUNT):
        with BenchmarkEnvironment(postgres=True) as bench, psycopg.connect(bench.db, autocommit=True) as admin:
            bench.add_endpoints(10)
            bench.add_events(DELIVERY_COUNT, 10)
            admin.execute("CREATE EXTENSION pg_stat_statements; SELECT pg_stat_statements_reset()")
            server_pid = bench.read_postgres_pid()
            [(start_lsn,)] = admin.execute("SELECT pg_current_wal_lsn()")
            start_cpu_seconds = read_cpu_seconds(server_pid)
            rate = bench.measure_drain(DELIVERY_COUNT)[0]
            seconds = read_cpu_seconds(server_pid) - start_cpu_seconds
            query = "SELECT sum(calls)::float, (pg_current_wal_lsn() - %s)::float FROM pg_stat_statements"
            [(statements, wal_bytes)] = admin.execute(query, [start_lsn])
        rounds.append(
            (
                rate,
                run_drain(10)[0],
                seconds / DELIVERY_COUNT * 1e6,
                statements / DELIVERY_COUNT,
                wal_bytes / DELIVERY_COUNT,
            )
        )
    rate, sqlite_rate, *costs = (statistics.median(column) for column in zip(*rounds, strict=True))
    print_result("SQLite; PostgreSQL", f"{sqlite_rate:,.0f}/s; {rate:,.0f}/s, {rate / sqlite_rate:.0%}")
    print_result(
        "the server's work for each delivery",
        "{:.0f} µs of CPU, {:.3f} statements, {:,.0f} bytes of WAL".format(*costs),
    )
