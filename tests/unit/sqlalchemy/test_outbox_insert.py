"""Validation in the SQLAlchemy helper's `Outbox.insert`."""

import pytest
import sqlalchemy as sa

from hookctl import InvalidInput
from hookctl.sqlalchemy import Outbox


@pytest.mark.parametrize(
    ("field", "value"),
    [("data", float("nan")), ("data", b"{"), ("type", ""), ("account", "hookctl"), ("resource", 7.5)],
)
def test_insert_raises_for_invalid_event(field, value):
    with pytest.raises(InvalidInput) as raised:
        Outbox(sa.MetaData()).insert(**{"type": "a", field: value})
    assert raised.value.field == field
