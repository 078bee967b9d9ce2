"""The outbox as a Django application: add "hookctl.django" to INSTALLED_APPS."""

from hookctl.django.emitting import aemit, emit

__all__ = ["aemit", "emit"]
