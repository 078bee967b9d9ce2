-- The requests that `listen` has accepted.
CREATE TABLE inbox (
    id               TEXT PRIMARY KEY,
    webhook_id       TEXT NOT NULL,
    port             INTEGER NOT NULL,
    path             TEXT NOT NULL,
    scheme           TEXT NOT NULL,
    verdict          TEXT NOT NULL,  -- accepted or stale
    status           TEXT NOT NULL,  -- pending, processed or failed
    received_at      REAL NOT NULL,
    attempt_count    INTEGER NOT NULL DEFAULT 0,
    last_status_code INTEGER,
    last_error       TEXT,
    next_attempt_at  REAL,           -- set while pending, and only then
    claimed_by       TEXT,           -- the host that is forwarding it now
    head             BLOB NOT NULL,  -- the URL and headers, encrypted because they may contain credentials
    body             BLOB NOT NULL
);
CREATE UNIQUE INDEX inbox_seen ON inbox (webhook_id, port, path);
CREATE INDEX inbox_waiting ON inbox (port, next_attempt_at, id) WHERE next_attempt_at IS NOT NULL;
CREATE INDEX inbox_unprocessed ON inbox (status, id) WHERE status != 'processed';

-- The highest sequence accepted for each resource. Never pruned.
CREATE TABLE inbox_sequences (
    port     INTEGER NOT NULL,
    path     TEXT NOT NULL,
    account  TEXT NOT NULL,
    resource TEXT NOT NULL,
    sequence INTEGER NOT NULL,
    PRIMARY KEY (port, path, account, resource)
) WITHOUT ROWID;
