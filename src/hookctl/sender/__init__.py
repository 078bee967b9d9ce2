"""The delivery worker: it leases endpoints, keeps a queue for each, and sends attempts through the transport."""
