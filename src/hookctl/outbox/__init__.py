"""The transactional outbox: relaying rows from an application's own database."""
