-- The circuit breaker also counts final statuses that describe the endpoint.
ALTER TABLE endpoints RENAME COLUMN transient_streak TO failure_streak;
ALTER TABLE endpoints ADD COLUMN final_probe_count INTEGER NOT NULL DEFAULT 0;

ALTER TABLE endpoints ADD COLUMN public_host TEXT;
ALTER TABLE endpoints ADD COLUMN outage_since REAL;
ALTER TABLE endpoints ADD COLUMN outage_seconds REAL NOT NULL DEFAULT 0;
-- The part of attempt_count that consumed no retry schedule.
ALTER TABLE deliveries ADD COLUMN exempt_attempts INTEGER NOT NULL DEFAULT 0;

-- Endpoints that stopped responding: the evidence for a network outage, and then its members.
CREATE TABLE unreachable_endpoints (
    endpoint_id  TEXT PRIMARY KEY,
    worker_host  TEXT NOT NULL,
    since        REAL NOT NULL,  -- the start of its first failed attempt
    failed_at    REAL NOT NULL,  -- its latest failure
    responded_at REAL NOT NULL,  -- the latest response from another public host since then, or 0
    cause        TEXT            -- set during an outage: proxy or network
) WITHOUT ROWID;
