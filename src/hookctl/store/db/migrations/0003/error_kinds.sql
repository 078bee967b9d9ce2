-- Each stored error has a `FailureKind`, so that no code parses its message.
ALTER TABLE attempts ADD COLUMN error_kind TEXT;
ALTER TABLE attempts ADD COLUMN refused_address TEXT;
ALTER TABLE deliveries ADD COLUMN last_error_kind TEXT;
ALTER TABLE endpoints ADD COLUMN last_error_kind TEXT;
ALTER TABLE endpoints ADD COLUMN last_error_status INTEGER;
ALTER TABLE inbox ADD COLUMN last_error_kind TEXT;
