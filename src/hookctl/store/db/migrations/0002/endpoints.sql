-- The ownership challenge gets columns of its own, so that due_at refers only to the head of the queue.
ALTER TABLE endpoints ADD COLUMN challenge_at REAL;  -- the next attempt while unverified; NULL after the last
ALTER TABLE endpoints ADD COLUMN challenge_count INTEGER NOT NULL DEFAULT 0;
ALTER TABLE endpoints ADD COLUMN http1_only INTEGER NOT NULL DEFAULT 0;
CREATE INDEX endpoints_unverified ON endpoints (challenge_at) WHERE state = 'unverified';

UPDATE endpoints SET challenge_at = CASE WHEN paused_until < 4e9 THEN paused_until END,
    challenge_count = failed_attempts, paused_until = 0, failed_attempts = 0
WHERE state = 'unverified';
UPDATE endpoints SET due_at = (
    SELECT min(d.next_attempt_at) FROM deliveries d WHERE d.endpoint_id = endpoints.id AND d.next_attempt_at IS NOT NULL
) WHERE due_at IS NOT NULL;

-- The last heartbeat of a lost worker that may have had this delivery in flight.
ALTER TABLE deliveries ADD COLUMN worker_lost_at REAL;

ALTER TABLE workers ADD COLUMN limits TEXT NOT NULL DEFAULT '[]';  -- the accounts that its quotas are throttling
