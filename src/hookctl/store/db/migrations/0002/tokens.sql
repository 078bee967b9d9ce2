-- Renamed so that a format 1 server, which would give a read-only or expired token full access, finds no token.
ALTER TABLE tokens RENAME COLUMN digest TO sha256;
ALTER TABLE tokens ADD COLUMN read_only INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tokens ADD COLUMN expires_at REAL;
ALTER TABLE tokens ADD COLUMN created_by TEXT;
CREATE INDEX tokens_by_maker ON tokens (created_by) WHERE created_by IS NOT NULL;
CREATE INDEX tokens_by_account ON tokens (account);
-- A portal link and the session that it is exchanged for are one row, so revoking one always revokes the other.
ALTER TABLE tokens ADD COLUMN portal INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tokens ADD COLUMN return_url TEXT;
ALTER TABLE tokens ADD COLUMN session_sha256 TEXT;
CREATE UNIQUE INDEX tokens_by_session ON tokens (session_sha256) WHERE session_sha256 IS NOT NULL;
CREATE INDEX tokens_by_end ON tokens (expires_at) WHERE portal = 1;
