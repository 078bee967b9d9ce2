ALTER TABLE endpoints ADD COLUMN url_changed_at REAL;  -- earlier responses may quote a URL that is no longer stored
