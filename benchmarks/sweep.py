"""Time each operation of an interface on a populated store, and report the operations that have no case."""

import os
import statistics
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property

from bench import print_result, time_call
from history import populate_history

from hookctl.outbox.source import get_source_name
from hookctl.store.db.database import Database
from support.listener import Listener

SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
NON_MATCHING_FILTER = {"data": {"invoice": -1}}  # matches no event


class SampleStore:
    """A populated store. Its attributes replace `{placeholders}` in a case; each `new_*` access creates a record."""

    def __init__(self, bench, endpoint_count, delivery_count):
        self.bench = bench
        self.hooks = bench.hooks
        self.directory = bench.directory
        self.secret = SECRET
        self.rare_event = populate_history(bench, endpoint_count, delivery_count)
        self.url = bench.build_url("now", 0)
        dead_letter = self.hooks.deliveries.list(dead=True, type="invoice.paid", limit=1)[0]
        self.account = dead_letter.account
        self.endpoint = dead_letter.endpoint
        self.delivery = dead_letter.id
        self.event = dead_letter.event
        self.hooks.types.add("invoice.paid", schema={"properties": {"n": {"type": "integer"}}}, example={"n": 1})
        (self.directory / "types.yaml").write_text(self.hooks.types.export())
        (self.directory / "one.jsonl").write_text('{"type": "invoice.paid", "account": "nobody"}\n')

    def expand_placeholders(self, value):
        if isinstance(value, dict):
            return {name: self.expand_placeholders(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.expand_placeholders(item) for item in value]
        return value.format_map(self) if isinstance(value, str) else value

    def __getitem__(self, name):
        return getattr(self, name)

    @cached_property
    def request(self):
        listener = Listener(self.hooks)
        listener.send(b"{}")
        listener.stop()
        return self.hooks.inbox.list(limit=1)[0].id

    @cached_property
    def outbox(self):
        source = str(self.directory / "application.db")
        with (
            closing(Database(self.bench.db)) as db,
            db.write() as connection,
        ):  # A real relay would also send pending deliveries.
            columns = "source, table_name, identity, watched, looked_at"
            connection.insert_rows("outboxes", columns, [(get_source_name(source), "outbox", "", 0, db.get_time())])
        return source

    @property
    def new_endpoint(self):
        return self.hooks.endpoints.create(self.url, account=self.account, events=["spare.*"]).id

    @property
    def new_account(self):
        self.hooks.endpoints.create(self.url, account="leaving")
        self.hooks.emit("invoice.paid", account="leaving", resource="r")
        return "leaving"

    @property
    def new_pending_delivery(self):
        return self.hooks.emit("invoice.paid", account=self.account).deliveries[0]

    @property
    def new_token(self):
        return self.hooks.tokens.create(account=self.account).id

    @property
    def new_type(self):
        return self.hooks.types.add("spare.type").name

    @property
    def new_link(self):
        return self.hooks.portal.link(account=self.account).url.partition("#link=")[2]

    @property
    def new_session(self):
        return self.hooks.portal.sign_in(self.new_link)[0]


def time_cases(cases, timer):
    """Return `timer(case)` for each of `cases`. Report and skip a failed case, so that a long run continues."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = timer(case)
        except Exception as error:
            print_result(f"    FAILED {name}", repr(error)[:200])
    return results


def time_in_milliseconds(prepare):
    return 1e3 * time_fastest_run(5, prepare)


def time_fastest_run(max_runs, prepare):
    """Return the minimum duration of up to `max_runs` functions from `prepare()`. Stop after a total of 1 s."""
    seconds = []
    while len(seconds) < max_runs and sum(seconds) < 1:
        seconds.append(time_call(call_and_consume, prepare()))
    return min(seconds)


def call_and_consume(call):
    if isinstance(result := call(), Iterator):
        list(result)


def print_summary(title, results, value_format):
    slowest_names = sorted(results, key=results.get, reverse=True)[: len(results) if os.environ.get("ALL") else 5]
    print_result(f"  {title}: median of {len(results)}", value_format.format(statistics.median(results.values())))
    for name in slowest_names:
        print_result(f"    {name[:52]}", value_format.format(results[name]))


def report_untimed_operations(members, covered):
    if missing := sorted(set(members).difference(covered)):
        print_result("    NOT TIMED", ", ".join(missing))
