"""The outbox's columns and indexes as Django declares them, for the model and its migrations."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.functions import Now
from django.utils import timezone

from hookctl.django.databases import get_dialect_sql
from hookctl.outbox.table_schema import COLUMNS, TABLE

if TYPE_CHECKING:  # The field classes are generic only in the type stubs.
    _TextField = models.TextField[str, str]
    _DateTimeField = models.DateTimeField[datetime, datetime]
else:
    _TextField = models.TextField
    _DateTimeField = models.DateTimeField


class JsonText(_TextField):
    """JSON text, stored verbatim. A JSONField would round its numbers, and reorder its keys."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        return "json" if connection.vendor == "postgresql" else super().db_type(connection)

    def select_format(self, compiler: Any, sql: str, params: Any) -> tuple[str, Any]:
        return f"CAST({sql} AS TEXT)", params  # Otherwise the driver would parse the JSON.


class UtcTime(_DateTimeField):
    """Stores UTC on SQLite regardless of USE_TZ and TIME_ZONE, because the relay assumes UTC there."""

    def get_db_prep_value(self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False) -> Any:
        value = value if prepared else self.get_prep_value(value)
        if connection.vendor == "sqlite" and isinstance(value, datetime):
            return str(value.astimezone(UTC).replace(tzinfo=None))
        return super().get_db_prep_value(value, connection, prepared=True)

    def from_db_value(
        self, value: datetime | None, expression: Any, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        if value is None or connection.vendor != "sqlite":
            return value
        value = value.replace(tzinfo=UTC)
        return value if settings.USE_TZ else timezone.make_naive(value)


class RandomKey(models.Func):
    output_field = models.CharField()

    def as_sql(self, compiler: Any, connection: BaseDatabaseWrapper, *args: Any, **context: Any) -> tuple[str, Any]:
        return get_dialect_sql(connection)["random"], ()


_FIELD_CLASSES = {"varchar": models.CharField, "text": models.TextField, "json": JsonText, "time": UtcTime}
_DEFAULTS = {"pending": "pending", "now": Now(), "random": RandomKey()}


def build_field(name: str) -> models.Field[Any, Any]:
    [column] = (column for column in COLUMNS if column.name == name)
    if column.kind == "id":
        return models.BigAutoField(primary_key=True, serialize=False)
    field: models.Field[Any, Any] = _FIELD_CLASSES[column.kind](
        max_length=column.length,
        null=column.nullable,
        blank=column.nullable,
        db_default=_DEFAULTS[column.default] if column.default else models.NOT_PROVIDED,
    )
    return field


def build_index(status: str) -> models.Index:
    return models.Index(fields=["id"], condition=models.Q(status=status), name=f"{TABLE}_{status}")
