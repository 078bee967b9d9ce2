"""The outbox table."""

from typing import ClassVar, Self

from django.db import models

from hookctl.django import fields
from hookctl.outbox.table_schema import COLUMNS, INDEXED_STATUSES, TABLE


class OutboxEvent(models.Model):
    """A row that `emit` wrote. Its fields are the columns that `hookctl outbox schema` prints."""

    locals().update({column.name: fields.build_field(column.name) for column in COLUMNS})

    objects: ClassVar[models.Manager[Self]] = models.Manager()

    class Meta:
        db_table = TABLE
        indexes = [*map(fields.build_index, INDEXED_STATUSES)]  # noqa: RUF012
