-- Format 2 checks the format only in writes. Renamed, so that a format 2 server that is still running authenticates
-- nobody: it would ignore any restriction that this format stores with a token.
ALTER TABLE tokens RENAME COLUMN sha256 TO token_hash;
ALTER TABLE tokens RENAME COLUMN session_sha256 TO session_hash;
