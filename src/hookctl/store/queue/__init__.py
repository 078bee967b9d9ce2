"""The delivery queue: event ingestion, endpoint leases and attempt recording."""
