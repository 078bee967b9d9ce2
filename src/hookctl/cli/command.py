"""Command registration: adds the global options and an example, and converts errors to exit codes."""

import dataclasses
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hookctl.cli import hints
from hookctl.cli.context import CommandContext
from hookctl.cli.display.output import print_message
from hookctl.core.errors import HookctlError, UsageError

Db = Annotated[
    str | None,
    typer.Option(
        "--db", metavar="PATH|URL", help="The store: a SQLite file or a postgresql:// URL. [env var: HOOKCTL_DB]"
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Defined here, so that the root help does not import the groups' modules.
GROUP_SUMMARIES = {
    "accounts": "Inspect and erase accounts (tenants).",
    "deliveries": "Inspect, replay, retry and cancel deliveries.",
    "endpoints": "Manage the URLs that events are sent to.",
    "events": "Inspect, backfill and erase events.",
    "inbox": "Inspect and replay requests that `listen` accepted.",
    "keys": "Encrypt the store's secrets with HOOKCTL_KEY.",
    "outbox": "Set up or deregister a transactional outbox.",
    "portal": "Grant and revoke access to the customer portal.",
    "tokens": "Manage the tokens of the HTTP API.",
    "types": "Manage the catalogue of event types.",
}

_GLOBAL_PARAMETERS = [
    inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
    inspect.Parameter("db", inspect.Parameter.KEYWORD_ONLY, annotation=Db, default=None),
    inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, annotation=Json, default=False),
]


class _Subcommand(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        return re.sub(r" <(str|list\[str\])>", "", super().get_help(ctx))  # hide Python type names


def create_typer_app(**settings: Any) -> typer.Typer:
    return typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True, **settings)


def create_command_group(name: str, example: str) -> tuple[typer.Typer, typer.Typer]:
    """Return a Typer app, and the command group `name` that is registered in it."""
    app = create_typer_app()
    group = create_typer_app(help=GROUP_SUMMARIES[name], epilog=_format_epilog(example))
    group.callback()(store_global_options)
    app.add_typer(group, name=name)
    return app, group


def store_global_options(ctx: typer.Context, db: Db = None, json: Json = False) -> None:
    # Global options are accepted at every command level; the last --db takes precedence.
    if db is not None:
        ctx.meta["db"] = db
    ctx.meta["json"] = json or ctx.meta.get("json", False)


def register_command(app: typer.Typer, name: str, example: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that registers a function as the command `name` of `app`, with `example` in its help.

    The function's first parameter is a `CommandContext`. A dataclass parameter expands to one option per field.
    """

    def decorate_function(function: Callable[..., None]) -> Callable[..., None]:
        own_parameters = list(inspect.signature(function).parameters.values())[1:]
        option_groups: dict[str, Any] = {
            parameter.name: parameter.annotation
            for parameter in own_parameters
            if dataclasses.is_dataclass(parameter.annotation)
        }

        def invoke_command(*, ctx: typer.Context, db: str | None, json: bool, **arguments: Any) -> None:
            store_global_options(ctx, db, json)
            context = CommandContext(ctx.meta.get("db"), json=ctx.meta["json"])
            try:
                if ctx.args:  # omitted from the message, because it may be part of a credential
                    raise UsageError("there is an extra argument", "put a value that has spaces or * in single quotes")
                for parameter, group in option_groups.items():
                    arguments[parameter] = group(**{name: arguments.pop(name) for name in group.__dataclass_fields__})
                function(context, **arguments)
                sys.stdout.flush()
            except HookctlError as error:
                print_message(f"error: {error.cause}", "red")
                if hint := hints.get_error_hint(error):
                    print_message(f"hint: {hint}")
                raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
            except BrokenPipeError:  # the reader, such as `head`, closed the pipe
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            except OSError as error:
                print_message(
                    f"error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""), "red"
                )
                raise typer.Exit(1) from None
            finally:
                context.close()

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for declared in [*own_parameters, *_GLOBAL_PARAMETERS]
            for parameter in (
                inspect.signature(declared.annotation).parameters.values()
                if declared.name in option_groups
                else [declared]
            )
        ]
        invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        help = inspect.cleandoc(function.__doc__ or "")
        settings = {"allow_extra_args": True}
        epilog = _format_epilog(example)
        app.command(name, cls=_Subcommand, help=help, epilog=epilog, context_settings=settings)(invoke_command)
        return function

    return decorate_function


def _format_epilog(example: str) -> str:
    return "\b\nExample:\n" + textwrap.indent(example, "  ")
