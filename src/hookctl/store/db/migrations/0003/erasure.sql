-- Each erasure, so that `restore` can apply it to an older backup. Never pruned.
CREATE TABLE erasures (
    account         TEXT NOT NULL,
    resource_digest TEXT NOT NULL,     -- empty for the whole account
    last_sequence   INTEGER NOT NULL,  -- later events are new, and are not erased
    erased_at       REAL NOT NULL,
    finished        INTEGER NOT NULL,
    PRIMARY KEY (account, resource_digest)
) WITHOUT ROWID;

-- The ids of revoked tokens and deleted endpoints whose rows were deleted, also for `restore`. Never pruned.
CREATE TABLE tombstones (
    id TEXT PRIMARY KEY
) WITHOUT ROWID;

-- The last rotation or expiry, so that `restore` can tell without the key which store has the newer secrets.
ALTER TABLE endpoints ADD COLUMN secrets_changed_at REAL;

-- NULL if the row's account is unknown or invalid. Any erasure then blanks its error.
ALTER TABLE outbox_failures ADD COLUMN account TEXT;

CREATE INDEX tokens_by_expiry ON tokens (expires_at) WHERE portal = 0 AND expires_at IS NOT NULL;
