"""Validate events against the catalogue of event types, and import and export it as OpenAPI."""
