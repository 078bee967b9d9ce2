"""The endpoint model, its settings, and the roles that may change them."""
