"""Reclassify the stale requests that formats 1 and 2 stored as `processed` without forwarding them.

Those formats also applied the stale rule to other senders' requests. Such a request becomes `failed`: it then appears
in `status`, is not pruned, and is forwarded by a replay or a redelivery.
"""

import time

from hookctl.core.inbox import parse_position
from hookctl.store.db.connection import Connection

_ERROR = "not forwarded: an earlier release of hookctl misclassified it as stale"


def apply_step(connection: Connection) -> None:
    unforwarded = "verdict = 'stale' AND status = 'processed' AND attempt_count = 0"
    connection.execute(t"UPDATE inbox SET status = 'stale' WHERE {unforwarded:raw}")
    for row_id in connection.fetch_column("SELECT id FROM inbox WHERE status = 'stale' AND status != 'processed'"):
        # One row per query, because a body can have 32 MiB.
        [(scheme_name, body)] = connection.fetch_all(t"SELECT scheme, body FROM inbox WHERE id = {row_id}")
        if parse_position(scheme_name, body) is None:
            connection.execute(
                t"""UPDATE inbox SET status = 'failed', failed_at = {time.time()}, last_error = {_ERROR},
                    last_error_kind = 'other' WHERE id = {row_id}"""
            )
