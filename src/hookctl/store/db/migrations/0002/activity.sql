-- Hourly attempt counts by endpoint. A ring buffer: each hour overwrites the slot of the same hour a week before.
-- Clustered by slot, so that a batch over many endpoints writes few pages.
CREATE TABLE activity (
    slot        INTEGER NOT NULL,
    endpoint_id TEXT NOT NULL,
    hour        INTEGER NOT NULL,  -- hours since the Unix epoch
    succeeded   INTEGER NOT NULL,
    failed      INTEGER NOT NULL,
    PRIMARY KEY (slot, endpoint_id)
) WITHOUT ROWID;
