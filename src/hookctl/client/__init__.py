"""Implement every user-facing operation once. The command line, the HTTP API and the portal call this package."""
