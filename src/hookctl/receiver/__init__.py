"""Receiving webhooks: verification, the listener, forwarding, and probing other receivers."""
