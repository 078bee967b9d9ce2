"""The command-line interface: parses arguments, calls the client and prints results. Slow imports are lazy."""
