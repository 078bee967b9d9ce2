"""Formats results for a terminal, a pipe or JSON output."""
