"""Inject seeded faults into real workers, emitters and an outbox, then compare the received requests with the store.

    python scripts/soak.py --seed 1 --seconds 90 --db postgres

It requires Linux and the dev extra. The seed determines the faults and their order, but not how processes interleave.
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import psycopg
from standardwebhooks import Webhook

from hookctl import Hookctl

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.commands import Process
from support.counts import find_count_mismatches
from support.faults import (
    KILLED_IMPORT_SCRIPT,
    NO_BYTECODE,
    Relay,
    WallClock,
    fetch_rows,
    hold_write_lock,
    is_postgres,
    simulate_full_disk,
)
from support.network import wait_until
from support.outbox import Outbox
from support.postgres import PostgresServer, Replica
from support.receiver import Receiver

ACCOUNTS = ("north", "south")
ENDPOINTS = {"quick": {}, "flaky": {}, "slow": {"concurrency": 4}, "limited": {"rate_limit": 200}}
IMPORT_SIZE = 300
WORKER_COMMAND = [sys.executable, "-m", "hookctl", "deliver", "--watch", "--outbox-account", "north"]
WORKERS = (
    WORKER_COMMAND,
    [*WORKER_COMMAND, "--json", "--workers", "2"],
    ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *WORKER_COMMAND],
)
EMITTER_SCRIPT = """
import sys, time, hookctl
hooks = hookctl.Hookctl()
while True:
    try:
        print(hooks.emit("soak.single", {"at": time.time()}, account=sys.argv[1]).id, flush=True)
    except (hookctl.HookctlError, OSError):
        pass
    time.sleep(0.04)
"""


class Soak:
    """The processes under test, and the faults to inject."""

    def __init__(self, stack, directory, db, seed):
        self.directory = directory
        self.fault_random = random.Random(seed)
        self.start_time = time.monotonic()
        self.stack = stack
        self.failover_count = 0
        self.server = stack.enter_context(PostgresServer()) if db == "postgres" else None
        self.db = self.server.url if self.server else str(directory / "hooks.db") if db == "sqlite" else db
        self.hooks = stack.enter_context(Hookctl(self.db))
        if self.hooks.endpoints.list() or self.hooks.events.list():
            sys.exit("The soak needs an empty store.")
        self.relay = stack.enter_context(Relay(self.db)) if is_postgres(self.db) else None
        self.outbox = Outbox(self.relay.url if self.server else directory / "application.db")
        self.wall_clock = WallClock(directory)
        self.receiver = stack.enter_context(Receiver())
        self.receiver.set_responses(self.choose_status)
        self.response_random = random.Random(seed)
        self.secrets = {}
        for account, (name, options) in itertools.product(ACCOUNTS, ENDPOINTS.items()):
            url = f"{self.receiver.origin}/{account}/{name}"
            schedule = ["200ms"] * 30
            endpoint = self.hooks.endpoints.create(
                url, account=account, retry_schedule=schedule, allow_network="private", **options
            )
            self.secrets[endpoint.id] = (f"/{account}/{name}", endpoint.secret)
        self.processes = []
        self.imports = []
        self.resume_timers = []
        self.kills = []
        self.suspensions = []  # time intervals in which a duplicate is allowed
        stack.callback(self.end_processes)
        self.workers = [self.start_process(command) for command in WORKERS]
        self.emitters = {account: self.start_emitter(account) for account in ACCOUNTS}
        self.rows = set()
        self.stop_event = threading.Event()
        self.outbox_thread = threading.Thread(target=self.insert_rows, daemon=True)
        self.outbox_thread.start()

    def insert_rows(self):
        for number in itertools.count(step=3):
            if self.stop_event.wait(0.1):
                return
            with suppress(psycopg.Error):  # After an error, the rows may or may not be committed.
                self.outbox.insert(numbers := range(number, number + 3))
                self.rows.update(f"row-{number}" for number in numbers)

    def choose_status(self, request):
        if request.path.endswith("slow"):
            time.sleep(0.02)
        request.status = 503 if request.path.endswith("flaky") and self.response_random.random() < 0.25 else 200
        return request.status

    def start_process(self, command):
        env = self.wall_clock.env | NO_BYTECODE | {"HOOKCTL_DB": self.relay.url if self.relay else self.db}
        env["HOOKCTL_OUTBOX"] = self.outbox.source
        self.processes.append(Process(command, self.directory / f"process-{len(self.processes)}", env=env, program=()))
        return self.processes[-1]

    def start_emitter(self, account):
        return self.start_process([sys.executable, "-c", EMITTER_SCRIPT, account])

    def end_processes(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def list_child_pids(self):
        threads = Path(f"/proc/{self.workers[1].pid}/task").glob("*/children")
        with suppress(OSError):
            return sorted({int(pid) for thread in threads for pid in thread.read_text().split()})
        return []

    def print_progress(self, message):
        print(
            f"{time.monotonic() - self.start_time:6.1f}s  {len(self.receiver.requests):7,} requests  {message}",
            flush=True,
        )

    def inject_faults(self, seconds, lock_seconds):
        """Inject each fault once per round for `seconds`, without waiting for recovery from the previous fault."""
        faults = [self.kill_worker, self.kill_child, self.stop_worker, self.suspend_worker, self.kill_emitter]
        faults += [self.kill_import, self.kill_import, self.move_clock, self.move_clock]
        faults += [self.cut_connections, self.lose_commit] if self.relay else [self.fill_disk]
        faults += [self.crash_server, self.fail_over] if self.server else []
        self.receiver.wait_for(1)
        pending_faults = []
        end = time.monotonic() + seconds
        lock_at = time.monotonic() + seconds * self.fault_random.uniform(0.2, 0.7)
        while time.monotonic() < end or (self.server and not self.failover_count):
            time.sleep(self.fault_random.uniform(0.2, 2))
            if time.monotonic() > lock_at:
                self.lock_store(lock_seconds)
                end = end + lock_seconds
                lock_at = float("inf")
            pending_faults = pending_faults or self.fault_random.sample(faults, len(faults))
            fault = pending_faults.pop()
            self.print_progress(fault.__name__.replace("_", " "))
            fault()

    def kill_worker(self):
        number = self.fault_random.randrange(len(WORKERS))
        self.workers[number].kill()
        self.kills.append((time.monotonic(), time.monotonic()))
        self.workers[number] = self.start_process(WORKERS[number])

    def kill_child(self):
        for pid in self.list_child_pids()[:1]:
            os.kill(pid, signal.SIGKILL)
            self.kills.append((time.monotonic(), time.monotonic()))

    def stop_worker(self):
        number = self.fault_random.randrange(len(WORKERS))
        self.workers[number].terminate()
        self.workers[number] = self.start_process(WORKERS[number])

    def suspend_worker(self):
        worker = self.workers[self.fault_random.choice([0, 2])]
        seconds = self.fault_random.uniform(1, 11)
        worker.send_signal(signal.SIGSTOP)
        self.suspensions.append((time.monotonic(), time.monotonic() + seconds))
        self.resume_timers.append(threading.Timer(seconds, worker.send_signal, [signal.SIGCONT]))
        self.resume_timers[-1].start()

    def kill_emitter(self):
        account = self.fault_random.choice(ACCOUNTS)
        self.emitters[account].kill()
        self.emitters[account] = self.start_emitter(account)

    def kill_import(self):
        file = self.directory / f"import-{len(self.imports)}"
        events = [{"type": "soak.imported", "resource": file.name, "account": account} for account in ACCOUNTS]
        file.write_text(json.dumps([event | {"data": {}} for event in events] * (IMPORT_SIZE // len(events))))
        command = [sys.executable, "-c", KILLED_IMPORT_SCRIPT, file, 1, self.fault_random.expovariate(100)]
        self.imports.append((file.name, self.start_process(command)))

    def move_clock(self):
        """Offset the clients' wall clock. The PostgreSQL server's clock is unaffected."""
        self.wall_clock.set_offset(self.fault_random.choice([-3600, 0, 3600]))

    def fill_disk(self):
        with simulate_full_disk(
            *self.list_child_pids(), *(process.pid for process in self.processes if process.poll() is None)
        ):
            time.sleep(self.fault_random.uniform(1, 4))

    def cut_connections(self):
        self.relay.drop_connections()

    def lose_commit(self):
        table = self.fault_random.choice([b"hookctl.attempts", b"hookctl.events"])
        self.relay.lose_commit(table, committed=self.fault_random.random() < 0.5)

    def crash_server(self):
        self.server.stop_immediately()
        time.sleep(self.fault_random.uniform(0, 3))
        self.server.start()

    def fail_over(self):
        """Fail over to a synchronous replica, so that every acknowledged write must persist."""
        primary = self.server
        replica = self.stack.enter_context(Replica(self.server))
        primary.fetch_value("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.fetch_value("SELECT pg_reload_conf()")
        wait_until(lambda: primary.fetch_value("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'"))
        time.sleep(self.fault_random.uniform(1, 2))
        replica.wait_for_replay()
        primary.stop_immediately()
        self.relay.set_target(replica.url)
        time.sleep(self.fault_random.uniform(0, 3))  # The relay's target is read-only during this interval.
        replica.promote_to_primary()
        self.server = replica
        self.db = replica.url
        self.hooks = self.stack.enter_context(Hookctl(replica.url))
        self.failover_count += 1

    def lock_store(self, seconds):
        self.print_progress(f"lock the store for {seconds:g} s")
        with hold_write_lock(self.db):
            time.sleep(seconds)

    def drain_and_stop(self):
        """Stop the faults and the emitters, wait for the queue to drain, and yield each process failure."""
        for timer in self.resume_timers:
            timer.join()
        for emitter in self.emitters.values():
            emitter.kill()
            emitter.wait()
        for _, importer in self.imports:
            importer.wait(60)
        self.stop_event.set()
        self.outbox_thread.join()
        self.print_progress("drain")
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and (
            self.outbox.count_statuses().keys() & {"pending", "queued"} or self.hooks.deliveries.backlog().pending
        ):
            time.sleep(0.2)
        time.sleep(2)  # so that the newest worker has set up its signal handlers
        for worker in self.workers:
            was_running = worker.poll() is None
            worker.terminate()
            if worker.wait(60) or not was_running:
                yield f"a worker ended by itself or with status {worker.returncode}: {worker.err[-300:]}"
        yield from (f"a traceback: {process.err[-600:]}" for process in self.processes if "Traceback" in process.err)


def check_events(soak):
    events = fetch_rows(soak.db, "SELECT id, account, sequence, resource FROM events WHERE account != 'hookctl'")
    emitters = [process for process in soak.processes if EMITTER_SCRIPT in process.args]
    acknowledged = {event for emitter in emitters for event in re.findall(r"evt_\w{26}", emitter.out)}
    yield from (f"{event} was acknowledged, and lost" for event in acknowledged - {row[0] for row in events})
    for account in ACCOUNTS:
        sequences = sorted(row[2] for row in events if row[1] == account)
        steps = [later - earlier for earlier, later in itertools.pairwise([0, *sequences])]
        if 0 in steps or sum(step > 1 for step in steps) > soak.failover_count:
            yield f"the sequence of {account} has a repeat, or a gap with no failover"
    imported = Counter(row[3] for row in events)
    for name, importer in soak.imports:
        if imported[name] != IMPORT_SIZE and (imported[name] or importer.out):
            yield f"{name} left {imported[name]} of its {IMPORT_SIZE} events"
    fan_out = dict(
        fetch_rows(soak.db, "SELECT event_id, count(DISTINCT endpoint_id) FROM deliveries GROUP BY event_id")
    )
    yield from (f"{row[0]} lacks a delivery" for row in events if fan_out.get(row[0]) != len(ENDPOINTS))
    committed_import_count = sum(imported[name] > 0 for name, _ in soak.imports)
    soak.print_progress(
        f"{len(events):,} events, {len(acknowledged):,} acknowledged singly;"
        f" {committed_import_count} of {len(soak.imports)} imports"
    )


def check_outbox(soak):
    """Yield each outbox row that did not become exactly one event. Deliveries are checked separately."""
    rows = dict(soak.outbox.run("SELECT aggregate_id, status FROM webhook_outbox"))
    events = dict(
        fetch_rows(soak.db, "SELECT resource, count(*) FROM events WHERE type = 'order.placed' GROUP BY resource")
    )
    for row in soak.rows | rows.keys() | events.keys():
        if (rows.get(row), events.get(row)) != ("processed", 1):
            yield f"outbox {row} is {rows.get(row, 'missing')}, and became {events.get(row, 0)} events"
    if not rows:
        yield "the outbox got no rows"
    soak.print_progress(f"{len(rows):,} outbox rows; {soak.failover_count} failovers")


def check_received_requests(soak):
    def overlaps_fault(earlier, later, intervals):
        return any(earlier.at - 1 < end and start < later.at for start, end in intervals)

    requests_by_id = defaultdict(list)
    duplicate_count = 0
    for request in soak.receiver.requests:
        requests_by_id[request.id].append(request)
    rows = fetch_rows(
        soak.db,
        """SELECT d.id, d.endpoint_id, d.status, d.attempt_count, e.body,
               (SELECT count(*) FROM attempts a WHERE a.delivery_id = d.id)
           FROM deliveries d JOIN events e ON e.id = d.event_id""",
    )
    for delivery, endpoint, status, attempt_count, body, attempt_row_count in rows:
        requests = requests_by_id.pop(delivery, [])
        (path, secret) = soak.secrets[endpoint]
        pairs = list(itertools.pairwise(requests))
        if status != "delivered" or not any(request.status == 200 for request in requests):
            yield f"{delivery} is {status}, and got the responses {[request.status for request in requests]}"
        if attempt_row_count != attempt_count:
            yield f"{delivery} counts {attempt_count} attempts, and has {attempt_row_count} in its history"
        if len(requests) > attempt_count and not any(overlaps_fault(*pair, soak.kills) for pair in pairs):
            yield f"{delivery} has a request that was never recorded, though no worker was killed"
        for pair in (pair for pair in pairs if pair[0].status == 200):
            duplicate_count += 1
            if not overlaps_fault(*pair, soak.kills + soak.suspensions):
                yield f"{delivery} was sent again after a 200, at {pair[1].at - soak.start_time:.1f} s, with no cause"
        for request in requests:
            at = datetime.fromtimestamp(int(request.headers["webhook-timestamp"]), UTC)
            signature = Webhook(secret).sign(delivery, at, body.decode())
            if (request.path, request.body, request.headers["webhook-signature"]) != (path, body, signature):
                yield f"{delivery} arrived with the wrong path, body or signature"
    yield from (f"{delivery} arrived, and is not in the store" for delivery in requests_by_id)
    yield from (
        f"{endpoint}'s count of {kind} is off by {difference}"
        for endpoint, kind, difference in find_count_mismatches(soak.db)
    )
    if not is_postgres(soak.db) and fetch_rows(soak.db, "PRAGMA integrity_check") != [("ok",)]:
        yield "the store is damaged"
    soak.print_progress(f"{len(rows):,} deliveries, {duplicate_count:,} repeats; {len(soak.kills)} workers killed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=90, help="how long faults go on, besides the lock")
    parser.add_argument("--lock-seconds", type=float, default=60, help="how long the store is locked, once")
    parser.add_argument(
        "--db", default="sqlite", help="sqlite or postgres for a throwaway store, or the path or URL of an empty one"
    )
    args = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="hookctl-soak-"))
    with ExitStack() as stack:
        soak = Soak(stack, directory, args.db, args.seed)
        soak.inject_faults(args.seconds, args.lock_seconds)
        problems = [*soak.drain_and_stop(), *check_events(soak), *check_outbox(soak), *check_received_requests(soak)]
    if problems:
        sys.exit("\n".join([*problems[:20], f"{len(problems)} problems with seed {args.seed}. Logs: {directory}"]))
    shutil.rmtree(directory)
    print("The received requests match the store.")


if __name__ == "__main__":
    main()
