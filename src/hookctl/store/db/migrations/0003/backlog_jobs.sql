ALTER TABLE endpoints ADD COLUMN backlog_job TEXT;  -- JSON: an unfinished change to all its waiting deliveries
CREATE INDEX endpoints_with_backlog_job ON endpoints (id) WHERE backlog_job IS NOT NULL;
