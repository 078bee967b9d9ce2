"""Measure the live path: events arrive one request at a time while a worker delivers them.

ROUNDS sets the number of rounds. ONLY selects the cases whose label contains it, as in ONLY='SQLite, two'.
"""

import json
import os
import statistics
import time
from collections import Counter
from functools import partial

import load
from bench import (
    HOOKCTL_COMMAND,
    BenchmarkEnvironment,
    find_free_port,
    is_listening,
    make_event_data,
    print_result,
    read_cpu_seconds,
    read_io_counters,
    register_benchmark,
    wait_until,
)
from history import vacuum_and_sync
from peer import start_bullmq, start_redis
from sink import SECRET

EVENT_COUNT = 30_000
ACCOUNT_COUNT = 500
ROUND_COUNT = int(os.environ.get("ROUNDS", 3))
PEER_CONCURRENCY = 800  # BullMQ's fastest measured setting
DATABASES = {"SQLite": False, "PostgreSQL": True}
PROCESS_COUNTS = {"one process": 1, "two processes": 2}


def encode_event(index):
    account = f"signed-{index % ACCOUNT_COUNT}"
    event = {"type": "invoice.paid", "account": account, "key": f"invoice-{index}", "data": make_event_data(index)}
    return json.dumps(event).encode()


def read_costs(bench, pids):
    """Return the cumulative costs of the processes in `pids`, a dictionary by name, keyed by unit and name."""
    costs = Counter({("µs of CPU", name): read_cpu_seconds(pid) * 1e6 for name, pid in pids.items()})
    for name in pids.keys() - {"receiver"}:
        counters = read_io_counters(pids[name])
        costs["bytes written", "to storage"] += counters["write_bytes"]
        costs["bytes written", "in write calls"] += counters["wchar"]
    if "PostgreSQL" in pids:
        costs["bytes written", "of WAL"] = bench.server.fetch_value("SELECT (pg_current_wal_lsn() - '0/0')::float")
    return costs


def run_load(bench, port, token, pids, *, first_index=0, is_recorded=lambda: True):
    """Post the events to `port`. Return the rate at the receiver, and the costs for each event.

    The costs are read when `is_recorded()`, so that they include the last outcomes.
    """
    headers = [(b"authorization", b"Bearer " + token.encode())]
    requests = [
        load.build_post_request(b"/webhooks/events", headers, encode_event(first_index + index))
        for index in range(EVENT_COUNT)
    ]
    wait_until(lambda: is_listening(port))
    os.sync()
    time.sleep(1)  # Exclude the worker's start-up.
    pids = pids | {"receiver": bench.sink.pid}
    initial_costs = read_costs(bench, pids)
    accept_rate = load.measure_request_rate(port, EVENT_COUNT, requests.__getitem__)
    rate = bench.wait_for_request_rate(EVENT_COUNT)
    wait_until(is_recorded)
    costs = {key: (total - initial_costs[key]) / EVENT_COUNT for key, total in read_costs(bench, pids).items()}
    return {("a second", "delivered"): rate, ("a second", "accepted"): accept_rate} | costs


def run_hookctl(bench, process_count):
    """Run the load on the store of `bench`, which may hold earlier events, and then stop hookctl."""
    bench.fetch_sink_stats(reset=True)
    token = bench.hooks.tokens.create(all_accounts=True).token
    port = find_free_port()
    serve_command = [*HOOKCTL_COMMAND, "serve", "--json", "--port", port]
    if process_count == 1:
        commands = {"serve": [*serve_command, "--deliver"]}
    else:
        commands = {"serve": serve_command, "deliver": [*HOOKCTL_COMMAND, "deliver", "--watch", "--json"]}
    processes = {name: bench.start_process(*command) for name, command in commands.items()}
    pids = {name: process.pid for name, process in processes.items()}
    if bench.server:
        pids["PostgreSQL"] = bench.read_postgres_pid()
    first_index = count_delivered(bench)
    result = run_load(
        bench,
        port,
        token,
        pids,
        first_index=first_index,
        is_recorded=lambda: count_delivered(bench) == first_index + EVENT_COUNT,
    )
    for process in processes.values():
        process.terminate()
        process.wait()
    return result


def count_delivered(bench):
    return bench.hooks.status().deliveries["delivered"]


def run_on_empty_store(process_count, *, postgres):
    with BenchmarkEnvironment(postgres=postgres) as bench:
        bench.add_endpoints(ACCOUNT_COUNT, "signed", secret=SECRET)
        return run_hookctl(bench, process_count)


def run_bullmq(process_count):
    with BenchmarkEnvironment() as bench:
        pids = {"Redis": start_redis(bench).pid}
        port = find_free_port()
        serve_options = ["--serve", port, "--url-prefix", bench.build_url("signed", "")]
        work_options = ["--work", PEER_CONCURRENCY]
        if process_count == 1:
            pids["serve"] = start_bullmq(bench, *serve_options, *work_options).pid
        else:
            pids["serve"] = start_bullmq(bench, *serve_options).pid
            pids["deliver"] = start_bullmq(bench, *work_options).pid
        return run_load(bench, port, SECRET, pids)


def select_cases(cases):
    return {label: case for label, case in cases.items() if os.environ.get("ONLY", "") in label}


def compare_cases(cases):
    """Run `cases`, a dictionary by label, in alternating rounds. Print their medians, and return their rates."""
    rounds = [{label: run_case() for label, run_case in cases.items()} for _ in range(ROUND_COUNT)]
    rates = {}
    for label in cases:
        medians = {key: statistics.median(results[label][key] for results in rounds) for key in rounds[0][label]}
        rates[label] = medians["a second", "delivered"]
        print_result(label, "{:,.0f}/s, accepted at {:,.0f}/s".format(rates[label], medians["a second", "accepted"]))
        for unit in ("µs of CPU", "bytes written"):
            values = [f"{value:,.0f} {name}" for (key_unit, name), value in medians.items() if key_unit == unit]
            print_result(f"  {unit} for each event", ", ".join(values))
    return rates


@register_benchmark
def measure_end_to_end():
    """Post 30,000 keyed events on 64 connections, delivered meanwhile to 500 slow endpoints. Compare with BullMQ."""
    systems = {name: partial(run_on_empty_store, postgres=postgres) for name, postgres in DATABASES.items()}
    cases = {
        f"{name}, {label}": partial(run_system, process_count)
        for name, run_system in (systems | {"BullMQ": run_bullmq}).items()
        for label, process_count in PROCESS_COUNTS.items()
    }
    best_rates = Counter()
    for label, rate in compare_cases(select_cases(cases)).items():
        best_rates |= {label.partition(",")[0]: rate}
    if peer_rate := best_rates.pop("BullMQ", None):
        for name, rate in best_rates.items():
            print_result(f"{name}: hookctl's best over BullMQ's best", f"{rate / peer_rate:.2f}")


def add_delivered_events(bench, count):
    """Emit and deliver `count` keyed events, so that the store's layout is the one that hookctl produces."""
    bench.add_endpoints(ACCOUNT_COUNT, "signed", secret=SECRET)
    endpoints = bench.hooks.endpoints.list(limit=ACCOUNT_COUNT)
    for index, endpoint in enumerate(endpoints):
        bench.hooks.endpoints.update(endpoint.id, url=bench.build_url("now", index))
    # Alternate, so that rows are not all updated long after they were inserted.
    for start in range(0, count, 100_000):
        path = bench.directory / "events.jsonl"
        path.write_bytes(b"\n".join(map(encode_event, range(start, min(start + 100_000, count)))))
        bench.run_command("emit", "--file", path)
        bench.run_command("deliver", "--workers", 2)
    assert count_delivered(bench) == count
    for index, endpoint in enumerate(endpoints):
        bench.hooks.endpoints.update(endpoint.id, url=bench.build_url("signed", index))
    vacuum_and_sync(bench)


@register_benchmark
def measure_end_to_end_history():
    """Compare `end-to-end` on an empty store and on one with 1,000,000 delivered events. DELIVERIES sets the size."""
    count = int(os.environ.get("DELIVERIES", 1_000_000))
    for name, postgres in DATABASES.items():
        if not (process_counts := select_cases({f"{name}, {label}": n for label, n in PROCESS_COUNTS.items()})):
            continue
        with BenchmarkEnvironment(postgres=postgres) as bench:  # All rounds add to this store.
            add_delivered_events(bench, count)
            for label, process_count in process_counts.items():
                cases = {
                    f"{label}, empty": partial(run_on_empty_store, process_count, postgres=postgres),
                    f"{label}, {count:,} events": partial(run_hookctl, bench, process_count),
                }
                empty_rate, full_rate = compare_cases(cases).values()
                print_result(f"{label}: relative to the empty store", f"{full_rate / empty_rate:.0%}")
