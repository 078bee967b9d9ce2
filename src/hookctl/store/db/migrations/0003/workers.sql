-- The `beat` at which `status` saw no heartbeat although the store was writable. A later beat makes it obsolete.
ALTER TABLE workers ADD COLUMN lost_at_beat INTEGER;
