"""`hookctl probe`."""

import sys
from typing import Annotated

import typer

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters, output
from hookctl.cli.display.output import Column, print_message
from hookctl.cli.options import declare_option
from hookctl.core.formatting import format_count
lazy from hookctl.core.endpoints.setting_values import parse_header_lines
lazy from hookctl.receiver.probe import UNTESTABLE_PROPERTIES, Check

app = create_typer_app()

_COLUMNS: list[Column[Check]] = [
    Column("result", lambda check: formatters.format_status(check.result)),
    Column("check", lambda check: check.check),
    Column("saw", lambda check: check.saw, min_width=20),
]
_FIX_COLUMN: Column[Check] = Column("fix", lambda check: check.fix or "")


@register_command(app, "probe", "hookctl probe http://localhost:3000/webhooks --secret whsec_…")
def probe_receiver(
    context: CommandContext,
    url: Annotated[str, typer.Argument(metavar="URL", help="The URL of your own receiver.")],
    secret: options.Secrets = None,
    scheme: options.Scheme = "standard",
    endpoint_id: options.EndpointId = None,
    data: Annotated[str, declare_option("JSON|@FILE|-", "Event data that the receiver accepts.")] = "{}",
    type: Annotated[str, declare_option("TYPE", "The type of the events.", "--type")] = "probe.test",
    header: options.Headers = None,
    ca_file: options.CaFile = None,
) -> None:
    """Test your receiver with valid and invalid requests.

    It sends about a dozen requests, and a correct receiver will process some of them. The exit code is 1 if any
    check fails.
    """
    checks = context.hooks.probe(
        url,
        options.read_secrets(secret),
        scheme=options.read_scheme(scheme),
        endpoint_id=endpoint_id,
        data=options.read_data(data),
        type=type,
        headers=parse_header_lines(header or ()),
        ca_file=ca_file,
    )
    is_terminal = sys.stdout.isatty() and not context.json
    context.print_table(checks, _COLUMNS if is_terminal else [*_COLUMNS, _FIX_COLUMN])
    failed_checks = [check for check in checks if check.result == "fail"]
    if is_terminal:
        for check in failed_checks:
            output.print_line()
            output.print_line(("Failed: ", "red"), check.check)
            output.print_wrapped(check.fix or "", "   Fix: ")
        output.print_line()
    print_message(
        f"{format_count(len(failed_checks), 'check')} failed." if failed_checks else "No check failed.",
        "red" if failed_checks else "green",
    )
    print_message("A probe cannot test the following, so check it yourself:")
    for question in UNTESTABLE_PROPERTIES:
        print_message(f"  - {question}")
    raise typer.Exit(1 if failed_checks else 0)
