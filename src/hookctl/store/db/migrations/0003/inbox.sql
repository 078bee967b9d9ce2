-- When the request's status became `failed`. `status` reports the failures of the last day from this index.
ALTER TABLE inbox ADD COLUMN failed_at REAL;
UPDATE inbox SET failed_at = received_at WHERE status = 'failed' AND status != 'processed';
CREATE INDEX inbox_failed ON inbox (failed_at) WHERE failed_at IS NOT NULL;
