"""The tuning parameters of a store."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class StoreConfig:
    """Limits, batch sizes and timeouts, which code reads from `Database.config`."""

    # Connections and locks.
    pool_size: int = 20
    # For loops that must check their stop event while the database is locked.
    short_lock_timeout_seconds: float = 1.0
    # For a lock whose probable holder cannot run while the caller waits.
    self_deadlock_timeout_seconds: float = 0.1
    # For a lock whose probable holder may be waiting for the caller's result.
    parent_block_timeout_seconds: float = 5.0

    # The queue. A batch is one transaction.
    commit_lookup_timeout_seconds: float = 30.0  # For finding out whether a commit in doubt succeeded.
    replay_batch_size: int = 2500
    backfill_batch_size: int = 1000
    backlog_batch_size: int = 2000
    backlog_poll_interval_seconds: float = 2.0

    # Queries.
    search_max_lookup_rows: int = 5000  # An index range with more rows than this is not read whole.
    search_max_scan_rows: int = 20_000
    search_max_merged_endpoints: int = 200
    preview_max_steps: int = 1_000_000  # For one page: up to 5,000 events, or 8 MB.
    status_lag_sample_size: int = 20

    # Maintenance.
    prune_batch_rows: int = 8000
    prune_window_rows: int = 80_000  # Deliveries that are read and sorted together.
    erasure_page_rows: int = 2000
    erasure_timeout_seconds: float = 10.0  # For readers and transactions that can still see erased rows.
    transfer_chunk_rows: int = 5000

    # The outbox.
    outbox_scan_page_rows: int = 5000
