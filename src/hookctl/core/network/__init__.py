"""SSRF protection, and the parsing and masking of URLs."""
