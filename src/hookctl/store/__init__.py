"""The storage layer, which holds all SQL: one module for each resource, and one adapter for each database."""
