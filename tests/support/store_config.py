"""Store configuration for clients that a test does not construct itself."""

from functools import partial

from hookctl.store.db import database
from hookctl.store.db.config import StoreConfig


def set_default_store_config(monkeypatch, **overrides):
    """Apply `overrides` to every client that this process opens, including those of in-process commands."""
    monkeypatch.setattr(database, "StoreConfig", partial(StoreConfig, **overrides))


def set_store_config(monkeypatch, *clients, **overrides):
    """Call `set_default_store_config`, also apply `overrides` to the already open `clients`, and return the config."""
    set_default_store_config(monkeypatch, **overrides)
    config = StoreConfig(**overrides)
    for client in clients:
        monkeypatch.setattr(client._db, "config", config)
        monkeypatch.setattr(client._short_timeout_db, "config", config)  # the view that a server uses on PostgreSQL
    return config
