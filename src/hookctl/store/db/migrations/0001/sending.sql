-- Written for SQLite; the PostgreSQL adapter replaces the type names. Times are Unix timestamps in seconds.

CREATE TABLE meta (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE accounts (
    name     TEXT PRIMARY KEY,
    sequence INTEGER NOT NULL DEFAULT 0,
    routing  TEXT NOT NULL DEFAULT ''  -- changes with the account's endpoints, so that emitters can cache them
) WITHOUT ROWID;

CREATE TABLE endpoints (
    id                TEXT PRIMARY KEY,
    account           TEXT NOT NULL,
    name              TEXT,
    state             TEXT NOT NULL,
    disabled_reason   TEXT,
    verified          INTEGER NOT NULL,
    managed           INTEGER NOT NULL,
    revision          INTEGER NOT NULL,
    created_at        REAL NOT NULL,
    owner             INTEGER,  -- the worker that holds the lease
    due_at            REAL,     -- no waiting delivery is due before this
    since_revision    INTEGER NOT NULL,
    failing_since     REAL,
    failed_attempts   INTEGER NOT NULL,
    failed_deliveries TEXT NOT NULL,
    transient_streak  INTEGER NOT NULL,
    throttled_until   REAL NOT NULL,
    paused_until      REAL NOT NULL,
    alerted           INTEGER NOT NULL,
    unreported_dead   INTEGER NOT NULL,
    dead_reported_at  REAL NOT NULL,
    successes         INTEGER NOT NULL,
    failures          INTEGER NOT NULL,
    success_rate      REAL NOT NULL,
    latency_ms        REAL NOT NULL,
    last_attempt_at   REAL NOT NULL,
    last_error        TEXT,
    events            TEXT NOT NULL,  -- a copy of the patterns, one per line, so that an emit need not decode settings
    settings          TEXT NOT NULL,
    shown             TEXT NOT NULL,  -- the masked credentials, readable without the key
    credentials       BLOB NOT NULL
);
CREATE INDEX endpoints_by_account ON endpoints (account, id);
CREATE UNIQUE INDEX endpoints_by_name ON endpoints (name, account) WHERE state != 'deleted';
CREATE INDEX endpoints_due ON endpoints (state, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX endpoints_leased ON endpoints (owner) WHERE owner IS NOT NULL;
CREATE INDEX endpoints_with_dead ON endpoints (id) WHERE unreported_dead > 0;

CREATE TABLE events (
    id         TEXT PRIMARY KEY,
    account    TEXT NOT NULL,
    sequence   INTEGER NOT NULL,
    type       TEXT NOT NULL,
    resource   TEXT,
    key        TEXT,
    created_at REAL NOT NULL,
    body       BLOB NOT NULL
);
CREATE INDEX events_by_account ON events (account, id);
CREATE INDEX events_by_type ON events (type, id);
CREATE INDEX events_by_resource ON events (resource, id) WHERE resource IS NOT NULL;

-- Never pruned.
CREATE TABLE event_keys (
    account     TEXT NOT NULL,
    key         TEXT NOT NULL,
    event_id    TEXT NOT NULL,
    sequence    INTEGER NOT NULL,
    fingerprint BLOB NOT NULL,
    PRIMARY KEY (account, key)
) WITHOUT ROWID;

-- Clustered by endpoint, so that one endpoint's outcomes are written to few pages.
CREATE TABLE deliveries (
    endpoint_id      TEXT NOT NULL,
    id               TEXT NOT NULL,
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
    PRIMARY KEY (endpoint_id, id)
) WITHOUT ROWID;
-- This index is the queue: it contains only pending deliveries, by endpoint and due time.
CREATE INDEX deliveries_waiting ON deliveries (endpoint_id, next_attempt_at, id) WHERE next_attempt_at IS NOT NULL;
CREATE UNIQUE INDEX deliveries_by_id ON deliveries (id);
CREATE INDEX deliveries_by_event ON deliveries (event_id);
-- A delivery that succeeds within 60 seconds is in none of these three indexes, so they add no cost to it.
CREATE INDEX deliveries_lost ON deliveries (id, status, superseded, last_attempt_at)
    WHERE status != 'pending' AND status != 'delivered';
CREATE INDEX deliveries_by_code ON deliveries (last_status_code, id)
    WHERE last_status_code != 200 AND last_status_code != 204;
CREATE INDEX deliveries_late ON deliveries (last_attempt_at) WHERE last_attempt_at > created_at + 60;

CREATE TABLE attempts (
    endpoint_id TEXT NOT NULL,
    delivery_id TEXT NOT NULL,
    number      INTEGER NOT NULL,
    worker      INTEGER NOT NULL,  -- a worker that lost its lease may record the same number as the next holder
    at          REAL NOT NULL,
    duration_ms REAL NOT NULL,
    status_code INTEGER,
    error       TEXT,
    response    BLOB,
    dns_ms      REAL,
    connect_ms  REAL,
    tls_ms      REAL,
    wait_ms     REAL,
    retry_at    REAL,
    PRIMARY KEY (endpoint_id, delivery_id, number, worker)
) WITHOUT ROWID;

CREATE TABLE workers (
    id         INTEGER PRIMARY KEY,
    host       TEXT NOT NULL,
    pid        INTEGER NOT NULL,
    mode       TEXT NOT NULL,     -- once, drain or watch
    accepting  INTEGER NOT NULL,  -- 0 while it is full or stopping
    beat       INTEGER NOT NULL,  -- the heartbeat counter; other workers test liveness by it, never by seen_at
    started_at REAL NOT NULL,
    seen_at    REAL NOT NULL
);
