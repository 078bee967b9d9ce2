-- Cluster deliveries and attempts by delivery id, which is time order, so that a batch for many endpoints appends to
-- a few pages. SQLite cannot change a primary key in place.
ALTER TABLE deliveries RENAME TO old_deliveries;
CREATE TABLE deliveries (
    id               TEXT PRIMARY KEY,
    endpoint_id      TEXT NOT NULL,
    event_id         TEXT NOT NULL,
    status           TEXT NOT NULL DEFAULT 'pending',  -- 'held' is 'pending' on an endpoint that is not enabled
    created_at       REAL NOT NULL,
    queued_at        REAL NOT NULL,  -- when next_attempt_at was set; in the future only if the clock went back
    next_attempt_at  REAL,           -- set while pending, and only then
    attempt_count    INTEGER NOT NULL DEFAULT 0,
    last_attempt_at  REAL,
    last_status_code INTEGER,
    last_error       TEXT,
    replay_of        TEXT,
    superseded       INTEGER NOT NULL DEFAULT 0,  -- its event has a newer delivery to this endpoint
    worker_lost_at   REAL,
    last_error_kind  TEXT,
    exempt_attempts  INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
-- `|| ''` sorts one sequential scan. The index on `id` would read a different page for each row.
INSERT INTO deliveries
SELECT id, endpoint_id, event_id, status, created_at, queued_at, next_attempt_at, attempt_count, last_attempt_at,
    last_status_code, last_error, replay_of, superseded, worker_lost_at, last_error_kind, exempt_attempts
FROM old_deliveries ORDER BY id || '';
DROP TABLE old_deliveries;

CREATE INDEX deliveries_waiting ON deliveries (endpoint_id, next_attempt_at, id) WHERE next_attempt_at IS NOT NULL;
CREATE INDEX deliveries_by_event ON deliveries (event_id);
CREATE INDEX deliveries_lost ON deliveries (id, status, superseded, last_attempt_at)
    WHERE status != 'pending' AND status != 'delivered';
CREATE INDEX deliveries_by_code ON deliveries (last_status_code, id)
    WHERE last_status_code != 200 AND last_status_code != 204;
CREATE INDEX deliveries_late ON deliveries (last_attempt_at) WHERE last_attempt_at > created_at + 60;
CREATE INDEX deliveries_lost_by_status ON deliveries (endpoint_id, status, id)
    WHERE status != 'pending' AND status != 'delivered';
CREATE INDEX deliveries_dead ON deliveries (endpoint_id, id)
    WHERE status != 'pending' AND status != 'delivered' AND status != 'cancelled' AND superseded = 0;

ALTER TABLE attempts RENAME TO old_attempts;
CREATE TABLE attempts (
    delivery_id     TEXT NOT NULL,
    number          INTEGER NOT NULL,
    worker          INTEGER NOT NULL,  -- a worker that lost its lease may record the same number as the next holder
    at              REAL NOT NULL,
    duration_ms     REAL NOT NULL,
    status_code     INTEGER,
    error           TEXT,
    response        BLOB,
    dns_ms          REAL,
    connect_ms      REAL,
    tls_ms          REAL,
    wait_ms         REAL,
    retry_at        REAL,
    error_kind      TEXT,
    refused_address TEXT,
    PRIMARY KEY (delivery_id, number, worker)
) WITHOUT ROWID;
INSERT INTO attempts
SELECT delivery_id, number, worker, at, duration_ms, status_code, error, response, dns_ms, connect_ms, tls_ms, wait_ms,
    retry_at, error_kind, refused_address
FROM old_attempts ORDER BY delivery_id, number, worker;
DROP TABLE old_attempts;
