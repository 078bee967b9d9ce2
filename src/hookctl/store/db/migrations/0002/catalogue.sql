-- The catalogue's version is the `catalogue` row of meta.
CREATE TABLE event_types (
    name        TEXT PRIMARY KEY,
    description TEXT,
    example     TEXT NOT NULL,  -- JSON, like data_schema; JSON null if there is none
    data_schema TEXT NOT NULL
);

-- The event types for which a mismatch alert was sent in the last hour.
CREATE TABLE type_alerts (
    type    TEXT PRIMARY KEY,
    known   INTEGER NOT NULL,
    told_at REAL NOT NULL
) WITHOUT ROWID;
