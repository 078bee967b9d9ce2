"""Token buckets for per-account rate limits, stored so that they apply across processes and restarts."""

import math

from hookctl.core.errors import RateLimited
from hookctl.core.limits import RateLimit
from hookctl.store.db.database import Database

_SECONDS_PER_MINUTE = 60.0


def consume_tokens(db: Database, account: str, rate: RateLimit, count: int = 1) -> None:
    """Take `count` tokens from the bucket of `account` for `rate`, or raise `RateLimited`.

    A rollback of an enclosing transaction refunds them. In the lock order, the bucket follows accounts and endpoints.
    """
    with db.write() as connection:
        now = db.get_time()
        [(full_at,)] = connection.fetch_all(
            t"""INSERT INTO allowances (account, name, full_at) VALUES ({account}, {rate.name}, {now})
               ON CONFLICT (account, name) DO UPDATE SET name = excluded.name RETURNING full_at"""
        )
        refill_seconds = max(full_at - now, 0) + count * _SECONDS_PER_MINUTE / rate.per_minute
        if (excess_seconds := round(refill_seconds - _SECONDS_PER_MINUTE, 3)) > 0:
            cause = f"this account is over its limit of {rate.per_minute} {rate.name} a minute"
            retry_seconds = math.ceil(excess_seconds)
            raise RateLimited(cause, f"try again in {retry_seconds}s", retry_after=retry_seconds)
        connection.execute(
            t"UPDATE allowances SET full_at = {now + refill_seconds} WHERE account = {account} AND name = {rate.name}"
        )
