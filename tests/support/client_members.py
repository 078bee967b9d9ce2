"""Introspection of the Python client's public interface."""

import inspect
from annotationlib import Format

from hookctl import Hookctl


def list_public_members(service=Hookctl, prefix=""):
    """Yield the dotted name, the class and the function of each public member of `service` and its resources."""
    for name, member in inspect.getmembers(service):
        if not name.startswith("_"):
            function = member.fget if isinstance(member, property) else member
            yield prefix + name, service, function
            return_type = inspect.signature(function, annotation_format=Format.FORWARDREF).return_annotation
            if inspect.isclass(return_type) and return_type.__module__.startswith("hookctl.client."):
                yield from list_public_members(return_type, f"{prefix}{name}.")
