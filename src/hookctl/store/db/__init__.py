"""Database access: the SQLite and PostgreSQL adapters, transactions and migrations."""
