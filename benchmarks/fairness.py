"""Measure how a noisy account or an unauthenticated client affects the others."""

import itertools
import json
import sys
import time

import load
from bench import (
    BENCHMARK_DIRECTORY,
    HOOKCTL_COMMAND,
    BenchmarkEnvironment,
    format_percentiles,
    iterate_at_interval,
    make_event_data,
    print_result,
    read_cpu_seconds,
    read_peak_megabytes,
    register_benchmark,
)
from intake import start_server

from hookctl.core.formats import signatures

NOISY_ACCOUNT = "noisy-0"
DRAIN_TIMEOUT_SECONDS = 5  # for the quiet account's last events


def add_no_load(bench):
    """no other account"""


def add_rate_limited_endpoints(bench):
    """20 endpoints limited to 1 request/minute, 10 events of 1 MiB"""
    bench.add_endpoints(20, account=NOISY_ACCOUNT, rate_limit=1 / 60)
    for index in range(10):
        bench.hooks.emit("a.b", str(index) * 2**20, account=NOISY_ACCOUNT)


def add_large_event(bench):
    """30 hanging endpoints, one event of 4 MB"""
    bench.add_endpoints(30, "never", account=NOISY_ACCOUNT)
    bench.hooks.emit("a.b", "x" * 4_000_000, account=NOISY_ACCOUNT)


def add_hanging_endpoints(bench):
    """2,000 hanging endpoints with a timeout of 1h"""
    bench.add_endpoints(2000, "never", account=NOISY_ACCOUNT, timeout="1h")
    bench.add_events(10, 1, "noisy")


def add_hanging_challenges(bench):
    """16 hanging challenges, with a schedule of 1,000 zeros"""
    bench.add_endpoints(16, "never", account=NOISY_ACCOUNT, challenge=True, retry_schedule=[0] * 1000)
    bench.add_events(1, 1, "noisy")


def add_long_history(bench):
    """a failing endpoint with 100,000 past deliveries"""
    bench.add_endpoints(1, account=NOISY_ACCOUNT, retry_schedule=["1s"] * 30)
    bench.add_events(100_000, 1, "noisy")
    bench.run_command("deliver")
    bench.hooks.endpoints.update(
        bench.hooks.endpoints.list(account=NOISY_ACCOUNT)[0].id, url=bench.build_url("fail", 0)
    )
    bench.add_events(20, 1, "noisy")


@register_benchmark
def measure_fairness(seconds=10):
    """Measure a quiet account's delivery latency (10 events/s each of 100 B and 9 KB) next to a noisy account."""
    for add_load in (
        add_no_load,
        add_rate_limited_endpoints,
        add_large_event,
        add_hanging_endpoints,
        add_hanging_challenges,
        add_long_history,
    ):
        with BenchmarkEnvironment() as bench:
            add_load(bench)
            bench.add_endpoints(1, "timed", account="quiet")
            worker = bench.start_worker()
            count = seconds * 20
            for index in iterate_at_interval(count, 1 / 20):
                bench.hooks.emit("a.b", [time.time(), "x" * (9000 if index % 2 else 100)], account="quiet")
            for _ in iterate_at_interval(DRAIN_TIMEOUT_SECONDS * 10, 0.1):
                if len(delays := bench.fetch_sink_stats()["delays"]) >= count:
                    break
            # Count a missing delivery as infinite latency in the percentiles.
            results = format_percentiles(delays + [float("inf")] * (count - len(delays)))
            worker_summary = (
                f"{read_peak_megabytes(worker.pid):.0f} MB" if worker.poll() is None else "the worker exited"
            )
            print_result(add_load.__doc__, f"{results}, {len(delays)} of {count} received, {worker_summary}")


@register_benchmark
def measure_rejects(count=10_000):
    """Measure `listen`'s CPU time per invalid signature, and its throughput during a flood of invalid signatures."""
    secret = signatures.generate_secret()
    body = json.dumps(make_event_data(0)).encode()
    valid_keys, invalid_keys = (
        [signatures.parse_signing_key(signing_secret, "")] for signing_secret in (secret, signatures.generate_secret())
    )
    message_numbers = itertools.count()

    def build_request(keys):
        return load.build_post_request(
            b"/hooks", signatures.build_signed_headers(keys, f"msg_{next(message_numbers)}", time.time(), body), body
        )

    for label, options in (("--secret", ("--secret", secret)), ("the store's secrets", ())):
        with BenchmarkEnvironment() as bench:
            server, port = start_server(bench, *HOOKCTL_COMMAND, "listen", "--json", *options, "--port")
            bench.hooks.endpoints.create(f"http://127.0.0.1:{port}/hooks", secret=secret)
            rates = []
            cpu_microseconds = []
            for keys, status, request_count in ((valid_keys, 200, count), (invalid_keys, 401, count // 5)):
                start_cpu_seconds = read_cpu_seconds(server.pid)
                rates.append(
                    load.measure_request_rate(port, request_count, lambda index, keys=keys: build_request(keys), status)
                )
                cpu_microseconds.append((read_cpu_seconds(server.pid) - start_cpu_seconds) / request_count * 1e6)
            print_result(f"{label}: CPU for one accepted; rejected", "{:.0f} µs; {:.0f} µs".format(*cpu_microseconds))
            (request_file := bench.directory / "request").write_bytes(build_request(invalid_keys))
            bench.start_process(sys.executable, BENCHMARK_DIRECTORY / "load.py", port, request_file, 401)
            time.sleep(0.5)
            flooded_rate = load.measure_request_rate(port, count, lambda index: build_request(valid_keys))
            print_result(
                f"{label}: accepted alone; in a flood",
                f"{rates[0]:,.0f}/s; {flooded_rate:,.0f}/s, {flooded_rate / rates[0]:.0%}",
            )
