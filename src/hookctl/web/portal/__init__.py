"""The web UI: the customer portal, and the operator console, which adds pages to it."""
