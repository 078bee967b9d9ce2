"""Generic networking: a libcurl HTTP client, an ASGI server, the event loop and request batching."""
