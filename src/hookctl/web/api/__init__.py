"""The HTTP API. Each route parses the request, calls the client and encodes the result."""
