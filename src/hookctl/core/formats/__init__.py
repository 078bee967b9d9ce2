"""Build the body and the signature headers of a request."""
