"""Count the attempts of the last week."""

import time

from hookctl.store.db.connection import Connection


def apply_step(connection: Connection) -> None:
    end = (int(time.time() // 3600) + 1) * 3600
    start = end - 168 * 3600
    hour = "CAST(floor(at / 3600) AS bigint)" if connection.is_postgres else "CAST(at / 3600 AS INTEGER)"
    connection.execute(
        t"""INSERT INTO activity (slot, endpoint_id, hour, succeeded, failed)
            SELECT hour - hour / 168 * 168, endpoint_id, hour, count(*) - count(error), count(error)
            FROM (SELECT {hour:raw} AS hour, endpoint_id, error FROM attempts
                  WHERE at >= {start} AND at < {end}) AS recent
            GROUP BY endpoint_id, hour"""
    )
