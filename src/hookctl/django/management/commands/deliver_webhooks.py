"""`manage.py deliver_webhooks`: `hookctl deliver`, with the outbox from the Django settings."""

from contextlib import suppress
from typing import Any

import typer
from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import OperationalError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from hookctl.cli.commands.deliver import app
from hookctl.django.databases import get_address, get_outbox_connection
from hookctl.outbox.table_schema import TABLE

_DELIVER_COMMAND = typer.main.get_group(app).commands["deliver"]
_OPTIONS: list[Any] = [option for option in _DELIVER_COMMAND.params if option.name not in ("outbox", "outbox_table")]


class Command(BaseCommand):
    help = "Relay the outbox, and send the deliveries that are due."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--database",
            choices=tuple(connections),
            help="The database that has the outbox; by default, the one that `emit` writes to.",
        )
        for option in _OPTIONS:  # `deliver` validates their values.
            keywords: dict[str, Any] = {"action": "store_true"} if option.is_flag else {"metavar": option.metavar}
            parser.add_argument(*option.opts, dest=option.name, help=option.help, **keywords)

    def handle(self, *args: str, **options: Any) -> None:
        try:
            connection = get_outbox_connection(options["database"])
            # These arguments stay in this process, so the password does not appear in `ps`.
            arguments = ["--outbox", get_address(connection), "--outbox-table", TABLE]
        except ImproperlyConfigured as error:
            raise CommandError(error) from None
        _require_table(connection)
        for option in _OPTIONS:
            if (value := options[option.name]) is not None and value is not False:
                arguments += [option.opts[0]] if option.is_flag else [option.opts[0], str(value)]
        try:
            _DELIVER_COMMAND.main(arguments, prog_name="manage.py deliver_webhooks")
        except SystemExit as exit_request:
            if exit_request.code:
                raise


def _require_table(connection: BaseDatabaseWrapper) -> None:
    """Suggest `migrate` if the table is missing, instead of the worker's manual SQL. The worker reports outages."""
    with suppress(OperationalError), connection.temporary_connection() as cursor:
        if TABLE not in connection.introspection.table_names(cursor, include_views=True):
            raise CommandError(f"there is no outbox yet; run: manage.py migrate --database {connection.alias}")
