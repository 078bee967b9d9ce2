"""The benchmark harness: a temporary store, the sink server, child processes and result formatting."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from functools import cache
from ipaddress import ip_address
from pathlib import Path

import trustme

from hookctl import Hookctl
from hookctl.core.roles import Actor

BENCHMARK_DIRECTORY = Path(__file__).parent
sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))

from support.network import find_free_port, wait_until  # noqa: E402
from support.postgres import PostgresServer  # noqa: E402

HOOKCTL_COMMAND = [str(Path(sys.executable).with_name("hookctl"))]
BENCHMARKS = {}
CERTIFICATE_AUTHORITY = trustme.CA()


def register_benchmark(function):
    """Register `measure_some_name` under the command-line name `some-name`."""
    BENCHMARKS[function.__name__.removeprefix("measure_").replace("_", "-")] = function
    return function


def print_result(label, value):
    print(f"  {label:<58} {value}", flush=True)


def make_event_data(index):
    """Return about 1 KB of random event data."""
    return {"invoice": index, "memo": os.urandom(490).hex()}


def time_call(function, *args, **options):
    start_time = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start_time


def get_percentile(values, fraction):
    return sorted(values)[min(int(len(values) * fraction), len(values) - 1)]


def format_percentiles(seconds):
    return f"p50 {get_percentile(seconds, 0.5) * 1000:,.1f} ms, p99 {get_percentile(seconds, 0.99) * 1000:,.1f} ms"


def iterate_at_interval(count, interval_seconds):
    """Yield `count` indexes at a fixed rate of one per `interval_seconds`, however long each iteration takes."""
    start_time = time.monotonic()
    for index in range(count):
        time.sleep(max(0, start_time + index * interval_seconds - time.monotonic()))
        yield index


def read_cpu_seconds(pid):
    """Return the CPU time of process `pid` and its children, both running and exited."""
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK") + sum(map(read_cpu_seconds, list_children(pid)))


def read_io_counters(pid):
    """Return the sums of /proc/PID/io for process `pid` and its children, both running and exited."""
    fields = (line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return sum(map(read_io_counters, list_children(pid)), Counter({name: int(value) for name, value in fields}))


def list_children(pid):
    return [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def read_peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@cache
def issue_certificate(host):
    return CERTIFICATE_AUTHORITY.issue_cert(host).private_key_and_cert_chain_pem


class BenchmarkEnvironment(ExitStack):
    def __init__(self, *, postgres=False, host_count=0):
        """Start the sink. With `host_count`, endpoints use that many HTTPS hosts, trusted through the default CAs."""
        super().__init__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.db = str(self.directory / "hooks.db")
        self.server = None
        if postgres:
            self.server = PostgresServer(durable=True)
            with (self.server.directory / "data/postgresql.conf").open("a") as settings:
                settings.write("shared_preload_libraries = 'pg_stat_statements'\n")
            self.db = self.enter_context(self.server).url
        self.hooks = self.enter_context(Hookctl(self.db)).within(Actor(trust_local=True))
        self.env = os.environ | {"HOOKCTL_DB": self.db}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        CERTIFICATE_AUTHORITY.cert_pem.write_to_path(self.directory / "ca.pem")
        self.hosts = [str(ip_address("127.1.0.1") + index) for index in range(host_count)]
        if host_count:
            self.env |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(self.directory / "ca.pem"))
        certificate_files = [self.directory / f"{host}.pem" for host in ("127.0.0.2", *self.hosts)]
        for file in certificate_files:
            issue_certificate(file.stem).write_to_path(file)
        self.port = find_free_port()
        self.sink = self.start_process(
            sys.executable, BENCHMARK_DIRECTORY / "sink.py", self.port, *certificate_files, stdout=subprocess.PIPE
        )
        assert self.sink.stdout.readline(), "the sink did not start"

    def start_process(self, *command, **options):
        default_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(
            list(map(str, command)), env=self.env, start_new_session=True, **default_streams | options
        )
        self.callback(lambda: process.poll() is None and (os.killpg(process.pid, signal.SIGKILL), process.wait()))
        return process

    def run_command(self, *args):
        """Run `hookctl` with `args` until it exits. Return its duration in seconds and its peak memory in MB."""
        start_time = time.perf_counter()
        process = self.start_process(*HOOKCTL_COMMAND, *args)
        peak_memory_mb = 0
        while process.poll() is None:  # Poll, because rusage would include the memory of this parent process.
            try:
                peak_memory_mb = read_peak_megabytes(process.pid)
                process.wait(0.05)
            except subprocess.TimeoutExpired, IndexError, OSError:
                continue
        assert process.returncode == 0, f"hookctl {args} failed"
        return time.perf_counter() - start_time, peak_memory_mb

    def read_postgres_pid(self):
        return (self.server.directory / "data/postmaster.pid").read_text().split()[0]

    def build_url(self, kind, index, *, tls=False):
        if self.hosts:
            return f"https://{self.hosts[index % len(self.hosts)]}:{self.port}/{kind}/{index}"
        return f"{'https://127.0.0.2' if tls else 'http://127.0.0.1'}:{self.port}/{kind}/{index}"

    def add_endpoints(self, count, kind="now", *, account=None, tls=False, **options):
        """Create `count` endpoints in `account`, or by default each in its own account, named KIND-INDEX."""
        options |= {"ca_file": self.directory / "ca.pem"} if tls else {}
        with self.hooks.atomic():
            for index in range(count):
                self.hooks.endpoints.create(
                    self.build_url(kind, index, tls=tls), account=account or f"{kind}-{index}", **options
                )

    def write_events(self, count, account_count, kind="now"):
        with (path := self.directory / "events.jsonl").open("w") as file:
            for index in range(count):
                event = {
                    "type": "invoice.paid",
                    "account": f"{kind}-{index % account_count}",
                    "data": make_event_data(index),
                }
                file.write(json.dumps(event) + "\n")
        return path

    def add_events(self, count, account_count, kind="now"):
        self.hooks.emit_file(self.write_events(count, account_count, kind))

    def fetch_sink_stats(self, *, reset=False):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            urllib.request.Request(f"http://127.0.0.1:{self.port}/", method="DELETE" if reset else "GET")
        ) as response:
            return json.load(response)

    def wait_for_request_rate(self, count):
        """Wait for `count` requests, assert that none is a duplicate or wrongly signed, and return their rate."""
        wait_until(lambda: time.sleep(0.25) or self.fetch_sink_stats()["count"] >= count, 600)
        stats = self.fetch_sink_stats()
        assert stats["count"] == stats["distinct"] == count, stats
        assert not stats["invalid_signatures"], stats
        return count / stats["seconds"]

    def measure_drain(self, count, *options):
        """Deliver `count` deliveries. Return the deliveries per second and the worker's peak memory in MB."""
        os.sync()
        worker = self.start_process(*HOOKCTL_COMMAND, "deliver", "--watch", *options)
        return self.wait_for_request_rate(count), read_peak_megabytes(worker.pid)

    def start_worker(self, *options):
        worker = self.start_process(*HOOKCTL_COMMAND, "deliver", "--watch", *options)
        wait_until(lambda: self.hooks.status().workers)
        time.sleep(0.5)
        return worker

    def measure_latencies_ms(self, count, send):
        """Call `send(index, now)` `count` times at irregular intervals, and return each emit-to-receipt latency."""
        for index in range(count):
            send(index, time.time())
            time.sleep(0.01 + index * 0.00377 % 0.02)
        self.wait_for_request_rate(count)
        return [delay * 1000 for delay in self.fetch_sink_stats()["delays"]]
