"""The HTTP API and the portal, as run by `serve` and `ui`."""
