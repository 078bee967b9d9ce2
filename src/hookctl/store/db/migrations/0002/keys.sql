ALTER TABLE event_keys RENAME COLUMN key TO digest;

-- 1 if the event was erased, so the outbox row must be marked as failed.
ALTER TABLE outbox_links ADD COLUMN erased INTEGER NOT NULL DEFAULT 0;
