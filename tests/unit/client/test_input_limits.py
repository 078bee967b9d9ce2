"""Size limits on endpoint settings, which are checked before the store is opened."""

import pytest

from hookctl import Hookctl, InvalidInput
from hookctl.core.endpoints.settings import SETTINGS

URL = "https://example.com/hooks"
OVERSIZED_TEXT = "0s" * (16 * 1024 * 1024)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("shape", ["text", "list", "mapping", "many"])
def test_oversized_setting_is_rejected_before_parsing(name, shape):
    value = {
        "text": OVERSIZED_TEXT,
        "list": [OVERSIZED_TEXT],
        "mapping": {"a": OVERSIZED_TEXT},
        "many": [""] * 300_000,
    }[shape]

    with pytest.raises(InvalidInput) as raised:
        Hookctl().endpoints.create(**{"url": URL} | {name: value})

    error = raised.value
    assert error.field == name and "over the limit" in error.cause and len(str(error)) < 200
