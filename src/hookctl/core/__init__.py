"""The domain model and rules of webhooks, without I/O."""
