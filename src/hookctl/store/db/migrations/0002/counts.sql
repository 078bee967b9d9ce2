-- Each endpoint's delivery counts by status, so that `status` does not scan deliveries.
ALTER TABLE endpoints ADD COLUMN pending_count INTEGER NOT NULL DEFAULT 0;  -- includes held deliveries
ALTER TABLE endpoints ADD COLUMN delivered_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE endpoints ADD COLUMN failed_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE endpoints ADD COLUMN abandoned_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE endpoints ADD COLUMN cancelled_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE endpoints ADD COLUMN dead_count INTEGER NOT NULL DEFAULT 0;

UPDATE endpoints SET (pending_count, delivered_count, failed_count, abandoned_count, cancelled_count, dead_count) = (
    SELECT count(*) FILTER (WHERE status = 'pending'), count(*) FILTER (WHERE status = 'delivered'),
        count(*) FILTER (WHERE status = 'failed'), count(*) FILTER (WHERE status = 'abandoned'),
        count(*) FILTER (WHERE status = 'cancelled'),
        count(*) FILTER (WHERE status IN ('failed', 'abandoned') AND superseded = 0)
    FROM deliveries d WHERE d.endpoint_id = endpoints.id
);

-- Dead-letter counts, by the hour of the last attempt.
CREATE TABLE dead_hours (
    endpoint_id TEXT NOT NULL,
    hour        INTEGER NOT NULL,
    letters     INTEGER NOT NULL,
    latest_at   REAL NOT NULL,  -- an upper bound on their last_attempt_at
    PRIMARY KEY (endpoint_id, hour)
) WITHOUT ROWID;

-- PostgreSQL's cast rounds, and SQLite may have no floor().
INSERT INTO dead_hours (endpoint_id, hour, letters, latest_at)
SELECT endpoint_id, near - CASE WHEN near > last_attempt_at / 3600 THEN 1 ELSE 0 END, count(*), max(last_attempt_at)
FROM (
    SELECT endpoint_id, last_attempt_at, CAST(last_attempt_at / 3600 AS INTEGER) AS near FROM deliveries
    WHERE status IN ('failed', 'abandoned') AND superseded = 0 AND last_attempt_at IS NOT NULL
) dead GROUP BY 1, 2;
