"""Select events for an endpoint by their content (payload filters)."""
