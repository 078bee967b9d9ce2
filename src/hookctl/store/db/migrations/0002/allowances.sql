CREATE TABLE allowances (
    account TEXT NOT NULL,
    name    TEXT NOT NULL,  -- the name of the rate limit
    full_at REAL NOT NULL,  -- when the token bucket is full again
    PRIMARY KEY (account, name)
) WITHOUT ROWID;
