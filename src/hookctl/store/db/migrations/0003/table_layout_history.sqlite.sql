-- Indexes of events by account and of deliveries by endpoint, which are written in large batches. A native index would
-- cost a commit one page for each account or endpoint. `store/history_index.py` describes how to read and prune them.
--
-- A new row's entry goes into a staging table, which is small enough that a commit's entries share pages. That table
-- is merged into the main one when it is full. Each view joins both tables to the rows, so it is exact at every commit.

DROP INDEX events_by_account;
CREATE TABLE account_event_ids (
    account TEXT NOT NULL,
    id      TEXT NOT NULL,
    PRIMARY KEY (account, id)
) WITHOUT ROWID;
INSERT INTO account_event_ids SELECT account, id FROM events ORDER BY account, id;

CREATE TABLE staged_event_ids (
    account TEXT NOT NULL,
    id      TEXT NOT NULL,
    PRIMARY KEY (account, id)
) WITHOUT ROWID;
CREATE TRIGGER stage_event_id AFTER INSERT ON events BEGIN
    INSERT INTO staged_event_ids VALUES (new.account, new.id);
END;

CREATE VIEW account_events AS
SELECT i.account, i.id, sequence, type, resource, key, created_at, body
FROM account_event_ids i CROSS JOIN events e ON e.id = i.id
UNION ALL
SELECT i.account, i.id, sequence, type, resource, key, created_at, body
FROM staged_event_ids i CROSS JOIN events e ON e.id = i.id;

CREATE TABLE endpoint_delivery_ids (
    endpoint_id TEXT NOT NULL,
    id          TEXT NOT NULL,
    PRIMARY KEY (endpoint_id, id)
) WITHOUT ROWID;
INSERT INTO endpoint_delivery_ids SELECT endpoint_id, id FROM deliveries ORDER BY endpoint_id, id;

CREATE TABLE staged_delivery_ids (
    endpoint_id TEXT NOT NULL,
    id          TEXT NOT NULL,
    PRIMARY KEY (endpoint_id, id)
) WITHOUT ROWID;
CREATE TRIGGER stage_delivery_id AFTER INSERT ON deliveries BEGIN
    INSERT INTO staged_delivery_ids VALUES (new.endpoint_id, new.id);
END;

CREATE VIEW endpoint_deliveries AS
SELECT i.endpoint_id, i.id, event_id, status, created_at, next_attempt_at, last_attempt_at, last_status_code, superseded
FROM endpoint_delivery_ids i CROSS JOIN deliveries d ON d.id = i.id
UNION ALL
SELECT i.endpoint_id, i.id, event_id, status, created_at, next_attempt_at, last_attempt_at, last_status_code, superseded
FROM staged_delivery_ids i CROSS JOIN deliveries d ON d.id = i.id;
