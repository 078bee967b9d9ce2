-- Where the signature does not cover the id, two requests may share one.
DROP INDEX inbox_seen;
CREATE INDEX inbox_seen ON inbox (webhook_id, port, path);

-- A listener queries only its own scheme's requests, and must not scan another scheme's backlog.
DROP INDEX inbox_waiting;
CREATE INDEX inbox_waiting ON inbox (port, scheme, next_attempt_at, id) WHERE next_attempt_at IS NOT NULL;

-- The application's last response.
ALTER TABLE inbox ADD COLUMN response BLOB;
ALTER TABLE inbox ADD COLUMN duration_ms REAL;
-- For an edited copy, which has no sender's signature: the id of the original request.
ALTER TABLE inbox ADD COLUMN copy_of TEXT;
