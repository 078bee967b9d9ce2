"""The scheduler: what a worker records, fetches and sends next. Nothing here does I/O."""
