"""Validate events and match them against endpoint subscriptions."""
