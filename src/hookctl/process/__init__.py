"""Child processes for `--workers N`: their supervisor, and their entry point."""
