"""An outbox whose rows are numbered, so that each can be found again at a receiver."""

import sqlite3
from collections import Counter
from contextlib import closing

from hookctl import Hookctl
from support.faults import is_postgres
from support.network import wait_for_value


class Outbox:
    def __init__(self, source):
        self.source = str(source)
        postgres = is_postgres(self.source)
        for statement in Hookctl().outbox_schema("postgresql" if postgres else "sqlite").split(";")[:-1]:
            self.run(statement)
        if not postgres:
            self.run("PRAGMA journal_mode = WAL")

    def run(self, sql):
        """Execute and commit `sql`, and return its rows."""
        if is_postgres(self.source):
            import psycopg

            connection = psycopg.connect(self.source, autocommit=True)
        else:
            connection = sqlite3.connect(self.source, timeout=60, isolation_level=None)
        with closing(connection):
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def insert(self, numbers):
        rows = ", ".join(f"""('order.placed', 'row-{number}', '{{"row": {number}}}')""" for number in numbers)
        self.run(f"INSERT INTO webhook_outbox (event_type, aggregate_id, payload) VALUES {rows}")

    def count_statuses(self):
        return Counter(status for (status,) in self.run("SELECT status FROM webhook_outbox"))

    def wait_for(self, **statuses):
        wait_for_value(lambda: self.count_statuses(), statuses)


def get_row_numbers(requests):
    """Return the sorted row numbers in `requests`, including duplicates."""
    return sorted(request.json["data"]["row"] for request in requests if request.json["type"] == "order.placed")
