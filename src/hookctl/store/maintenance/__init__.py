"""Store maintenance: pruning, erasure, backups, re-encryption and migration to PostgreSQL."""
