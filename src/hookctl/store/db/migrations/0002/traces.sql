-- The span in which the event was emitted, if any. It is not in the body, so no receiver sees it.
ALTER TABLE events ADD COLUMN traceparent TEXT;
