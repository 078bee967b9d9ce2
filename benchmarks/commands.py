"""Time every command, Python method and route on a small and a large store, and then the bulk operations."""

import os
import shlex
import statistics
import subprocess
import sys
import threading
import time
from functools import partial

import typer
from bench import HOOKCTL_COMMAND, BenchmarkEnvironment, print_result, register_benchmark, time_call
from calls import time_methods, time_routes
from history import add_history, populate_history, vacuum_and_sync
from sweep import SampleStore, print_summary, report_untimed_operations, time_cases, time_fastest_run

from hookctl.cli.app import app
from support.postgres import PostgresServer

EMPTY_PROGRAM = "import typer\napp = typer.Typer()\n@app.command()\ndef nothing(): pass\napp()"
COMPLETION_ENV = {"_HOOKCTL_COMPLETE": "complete_bash", "COMP_WORDS": "hookctl endpoints show r", "COMP_CWORD": "3"}
SHORT_COMMANDS = """
    --help; status; emit invoice.paid --account {account}; prune --older-than 9d; keys generate
    endpoints create {url} --account spare; endpoints list --account rare; endpoints show rare; endpoints test rare
    endpoints update rare --timeout 9s; endpoints rotate-secret rare --overlap 0s; endpoints expire-secrets rare
    endpoints disable rare; endpoints enable rare; endpoints verify {new_endpoint}; endpoints recover rare
    endpoints delete {new_endpoint} --yes
    events list; events show {rare_event}; events send {event} --endpoint {new_endpoint}
    events erase --account {new_account} --resource r --dry-run
    deliveries list; deliveries list --dead; deliveries list --type rare.type; deliveries show {delivery}
    deliveries replay {delivery}; deliveries retry --endpoint rare; deliveries cancel {new_pending_delivery}
    accounts list --limit 50; accounts show rare; accounts erase {new_account} --dry-run
    inbox list; inbox show {request}; inbox replay {request}
    sign {directory}/one.jsonl --secret {secret}; verify {directory}/one.jsonl --secret {secret} -H 'webhook-id: a'
    probe {url} --secret {secret}
    types add spare.type; types list; types show invoice.paid; types remove {new_type} --yes; types strict
    types import {directory}/types.yaml; types export; outbox schema; outbox forget {outbox} --dry-run
    tokens create --account spare; tokens list; tokens revoke {new_token}
    portal link --account spare; portal revoke --account spare
"""
FAILING_COMMANDS = ("endpoints verify", "verify", "probe")  # The sink ignores challenges and signatures.
BULK_COMMANDS = """
    deliveries list --limit 0; events list --limit 0 --json; export; apply {directory}/endpoints.yaml
    accounts erase {new_account} --yes; deliveries replay --dead; deliveries cancel --all
"""
SQLITE_BULK_COMMANDS = "backup {directory}/backup.db"
PRUNE_COMMAND = "prune --older-than 0s --include-dead"
# These need exclusive access to the store and take linear time, so they run only at the middle size.
EXCLUSIVE_COMMANDS = "restore --lift-sequences; keys encrypt"
SQLITE_EXCLUSIVE_COMMANDS = (
    "restore {directory}/backup.db --db {directory}/restored.db; migrate --to {postgres} --db {directory}/restored.db"
)
LONG_RUNNING_COMMANDS = ["deliver", "listen", "serve", "ui", "demo"]  # These have their own benchmarks, except `demo`.


def split_command_lines(*texts):
    return [line.strip() for text in texts for line in text.replace("\n", ";").split(";") if line.strip()]


def list_command_paths(command=None, path=""):
    command = command or typer.main.get_command(app)
    for name, child in getattr(command, "commands", {}).items():
        yield from list_command_paths(child, f"{path}{name} ") if hasattr(child, "commands") else [path + name]


def time_commands(store):
    def prepare_command(program, line="", env=None):
        command = [*program, *shlex.split(store.expand_placeholders(line))]

        def run_command():
            result = subprocess.run(command, env=store.bench.env | (env or {}), capture_output=True, check=False)
            assert result.returncode == 0 or line.startswith(FAILING_COMMANDS), (line, result.stderr)

        return run_command

    cases = {line: partial(prepare_command, HOOKCTL_COMMAND, line) for line in split_command_lines(SHORT_COMMANDS)} | {
        "Tab": partial(prepare_command, HOOKCTL_COMMAND, env=COMPLETION_ENV)
    }
    prepare_baseline = partial(prepare_command, [sys.executable, "-c", EMPTY_PROGRAM])
    ratios = time_cases(cases, lambda case: time_fastest_run(2, case) / time_fastest_run(2, prepare_baseline))
    print_summary("commands, in empty typer programs", ratios, "{:.2f}")
    covered_lines = split_command_lines(
        SHORT_COMMANDS,
        BULK_COMMANDS,
        SQLITE_BULK_COMMANDS,
        PRUNE_COMMAND,
        EXCLUSIVE_COMMANDS,
        SQLITE_EXCLUSIVE_COMMANDS,
        *LONG_RUNNING_COMMANDS,
    )
    report_untimed_operations(
        list_command_paths(), [" ".join(line.split()[:word_count]) for line in covered_lines for word_count in (1, 2)]
    )


def time_bulk_commands(store, *, postgres, include_exclusive):
    bench = store.bench
    (bench.directory / "endpoints.yaml").write_text(bench.hooks.export())
    for command_line in split_command_lines(BULK_COMMANDS, "" if postgres else SQLITE_BULK_COMMANDS, PRUNE_COMMAND):
        time_with_concurrent_emits(bench, command_line, store.expand_placeholders(command_line))
    if include_exclusive:
        bench.env["HOOKCTL_KEY"] = bench.hooks.generate_key()
        store.postgres = None if postgres else bench.enter_context(PostgresServer(durable=True)).url
        for command_line in split_command_lines(EXCLUSIVE_COMMANDS, "" if postgres else SQLITE_EXCLUSIVE_COMMANDS):
            print_result(
                f"  {command_line.partition(' {')[0]}",
                "{:.1f} s, {:.0f} MB".format(*bench.run_command(*store.expand_placeholders(command_line).split())),
            )


def time_with_concurrent_emits(bench, label, command_line):
    """Run `command_line`, print its memory and the maximum latency of concurrent emits, and return its duration."""
    emit_latencies = [0]
    stop_event = threading.Event()

    def emit_until_stopped():
        while not stop_event.wait(0.05):
            emit_latencies.append(time_call(bench.hooks.emit, "invoice.paid", account="nobody"))

    (emitter := threading.Thread(target=emit_until_stopped)).start()
    try:
        seconds, megabytes = bench.run_command(*command_line.split())
    finally:
        stop_event.set()
        emitter.join()
    print_result(
        f"  {label.partition(' {')[0]}",
        f"{seconds:.1f} s, {megabytes:.0f} MB, emit waited {max(emit_latencies) * 1e3:.0f} ms",
    )
    return seconds


def time_erasure(*, postgres):
    count = int(os.environ.get("DELIVERIES", 1_000_000))
    with BenchmarkEnvironment(postgres=postgres) as bench:
        bench.add_endpoints(10_000)
        bench.add_endpoints(3, account="now-0")
        other_accounts = [
            f"now-{index % 10_000}" for index in range(count // 10)
        ]  # Erasure also reads the remaining rows.
        add_history(bench, ["now-0"] * (count // 4) + other_accounts)
        vacuum_and_sync(bench)
        print_result(f"{count:,} deliveries in one of 10,000 accounts", "")
        print_result("  a page of accounts", f"{time_call(bench.hooks.accounts.list, cursor='now-5') * 1e3:.0f} ms")
        time_with_concurrent_emits(bench, "accounts erase", "accounts erase now-0 --yes")


@register_benchmark
def measure_erasure():
    """Erase a large account on SQLite while another account emits. DELIVERIES sets the size."""
    time_erasure(postgres=False)


@register_benchmark
def measure_erasure_postgres():
    """Run `erasure` on PostgreSQL."""
    time_erasure(postgres=True)


def time_pruning(*, postgres):
    max_delivery_count = int(os.environ.get("DELIVERIES", 1_000_000))
    durations = []
    for delivery_count in (max_delivery_count // 10, max_delivery_count):
        with BenchmarkEnvironment(postgres=postgres) as bench:
            populate_history(bench, max(delivery_count // 100, 10), delivery_count)
            durations.append(time_with_concurrent_emits(bench, f"{delivery_count:,} deliveries", PRUNE_COMMAND))
    print_result("ten times the rows", f"{durations[1] / durations[0]:.1f} times as long")


@register_benchmark
def measure_prune():
    """Time `prune` of 100,000 and of 1,000,000 deliveries on SQLite. DELIVERIES sets the larger size."""
    time_pruning(postgres=False)


@register_benchmark
def measure_prune_postgres():
    """Run `prune` on PostgreSQL."""
    time_pruning(postgres=True)


def time_all_sizes(postgres):
    max_delivery_count = int(os.environ.get("DELIVERIES", 1_000_000))
    for delivery_count in (1000, max_delivery_count // 10, max_delivery_count):
        with BenchmarkEnvironment(postgres=postgres) as bench:
            endpoint_count = max(delivery_count // 100, 10)
            start_time = time.perf_counter()
            store = SampleStore(bench, endpoint_count, delivery_count)
            print_result(
                f"{endpoint_count:,} endpoints, {delivery_count:,} deliveries",
                f"filled in {time.perf_counter() - start_time:.0f} s",
            )
            if delivery_count in (1000, max_delivery_count):
                time_methods(store)
                time_routes(store)
                time_commands(store)
            if delivery_count != 1000:
                time_bulk_commands(store, postgres=postgres, include_exclusive=delivery_count != max_delivery_count)


@register_benchmark
def measure_everything():
    """Time every operation on SQLite. ALL=1 prints all results, not only the slowest. DELIVERIES sets the size."""
    time_all_sizes(postgres=False)


@register_benchmark
def measure_everything_postgres():
    """Run `everything` on PostgreSQL."""
    time_all_sizes(postgres=True)


@register_benchmark
def measure_status(endpoint_count=1000):
    """Time `status` and the metrics query at 1,000 and 1,000,000 deliveries, with the same number of endpoints."""
    for label, postgres in (("SQLite", False), ("PostgreSQL", True)):
        with (
            BenchmarkEnvironment(postgres=postgres) as small_bench,
            BenchmarkEnvironment(postgres=postgres) as large_bench,
        ):
            populate_history(small_bench, endpoint_count, 1000)
            populate_history(large_bench, endpoint_count, int(os.environ.get("DELIVERIES", 1_000_000)))
            for name, round_count, call in (
                ("the command", 9, lambda bench: subprocess.check_output([*HOOKCTL_COMMAND, "status"], env=bench.env)),
                ("Hookctl.status", 51, lambda bench: bench.hooks.status()),
                ("the metrics' query", 51, lambda bench: bench.hooks.status(worst=0)),
            ):
                samples = [(time_call(call, small_bench), time_call(call, large_bench)) for _ in range(round_count)]
                small, large = (statistics.median(durations) * 1e3 for durations in zip(*samples, strict=True))
                print_result(f"{label}: {name}", f"{small:.1f} ms; {large:.1f} ms, {large / small:.2f} times")
