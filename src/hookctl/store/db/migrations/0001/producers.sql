CREATE TABLE tokens (
    id         TEXT PRIMARY KEY,
    digest     TEXT NOT NULL,  -- SHA-256; a token is 256 random bits, so a slow hash would add nothing
    account    TEXT,           -- NULL for all accounts
    name       TEXT,
    created_at REAL NOT NULL,
    revoked_at REAL
) WITHOUT ROWID;
CREATE UNIQUE INDEX tokens_by_digest ON tokens (digest);

-- Queued outbox rows whose results are not yet written back. Pruning skips their events.
CREATE TABLE outbox_links (
    source   TEXT NOT NULL,
    row_id   TEXT NOT NULL,
    event_id TEXT NOT NULL,
    PRIMARY KEY (source, row_id)
) WITHOUT ROWID;
CREATE INDEX outbox_links_by_event ON outbox_links (event_id);
