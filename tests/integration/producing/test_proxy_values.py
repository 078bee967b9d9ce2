"""Proxies that report the wrapped value's `__class__`, in event data."""

import pytest

from hookctl import Hookctl, InvalidInput


@pytest.fixture
def create_proxy():
    pytest.importorskip("django")
    from django.utils.functional import SimpleLazyObject

    return lambda value: SimpleLazyObject(lambda: value)


def test_string_proxy_is_converted(tmp_path, create_proxy):
    with Hookctl(tmp_path / "hooks.db") as hooks:
        event = hooks.emit("a.b", {"name": create_proxy("Ann"), "tags": create_proxy(["x"])})
        assert bytes(hooks.events.show(event.id).data) == b'{"name":"Ann","tags":["x"]}'


def test_number_proxy_error_names_its_path(tmp_path, create_proxy):
    expected = r"data\.counts\[0\] has the unsupported type SimpleLazyObject"
    with Hookctl(tmp_path / "hooks.db") as hooks, pytest.raises(InvalidInput, match=expected):
        hooks.emit("a.b", {"counts": [create_proxy(1)]})
