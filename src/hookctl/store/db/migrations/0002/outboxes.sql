-- The relays' latest observation of each outbox.
CREATE TABLE outboxes (
    source            TEXT NOT NULL,     -- its address, with any password masked
    table_name        TEXT NOT NULL,
    identity          TEXT NOT NULL,     -- as in outbox_links; empty until it has been reached
    watched           INTEGER NOT NULL,  -- its last relay ran in watch mode
    looked_at         REAL NOT NULL,
    oldest_pending_at REAL,
    error             TEXT,
    alerted           INTEGER NOT NULL DEFAULT 0,  -- the state in the last alert
    failures_told_at  REAL NOT NULL DEFAULT 0,
    PRIMARY KEY (source, table_name)
) WITHOUT ROWID;

-- Invalid outbox rows, kept for a day or until they are relayed.
CREATE TABLE outbox_failures (
    identity TEXT NOT NULL,
    row_id   TEXT NOT NULL,
    at       REAL NOT NULL,
    error    TEXT NOT NULL,
    told     INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (identity, row_id)
) WITHOUT ROWID;
CREATE INDEX outbox_failures_by_time ON outbox_failures (identity, at);
