"""The release's version. It is in the lowest layer, so that every layer can import it."""

__version__ = "0.3.0"
