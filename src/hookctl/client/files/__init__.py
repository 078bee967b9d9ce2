"""Readers for input files: endpoints and signature schemes in YAML, OpenAPI documents, and certificates."""
