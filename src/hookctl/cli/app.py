"""The root command. Imports a subcommand's module only when that subcommand is used."""

import io
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from hookctl.cli.command import GROUP_SUMMARIES, Db, Json, create_typer_app, store_global_options
from hookctl.core.version import __version__

_HELP_SECTIONS = {
    "Everyday commands": ("endpoints", "emit", "deliver", "listen"),
    "Inspection commands": ("ui", "status", "events", "deliveries", "accounts", "inbox"),
    "Testing commands": ("demo", "probe", "sign", "verify"),
    "Integration commands": ("types", "outbox", "serve", "tokens", "portal"),
    "Administration commands": ("apply", "export", "prune", "backup", "restore", "migrate", "keys"),
}
_MODULE_OVERRIDES = {  # for commands whose module has a different name
    **dict.fromkeys(("sign", "verify"), "signing"),
    **dict.fromkeys(("apply", "export"), "config"),
    **dict.fromkeys(("prune", "backup", "restore", "migrate"), "maintenance"),
}
_MODULES = {name: _MODULE_OVERRIDES.get(name, name) for names in _HELP_SECTIONS.values() for name in names}


@cache
def _load_commands(module: str) -> Mapping[str, Any]:
    return typer.main.get_group(import_module(f"hookctl.cli.commands.{module}").app).commands


class _LazyCommands(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return _load_commands(_MODULES[name])[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _RootGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _LazyCommands()
        super().__init__(**settings)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULES)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _MODULES))
        for title, names in _HELP_SECTIONS.items():
            max_help_width = formatter.width - 6 - width
            summaries = [
                GROUP_SUMMARIES.get(name) or self.commands[name].get_short_help_str(max_help_width) for name in names
            ]
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), summary) for name, summary in zip(names, summaries, strict=True)]
                )


app = create_typer_app(cls=_RootGroup, name="hookctl", context_settings={"help_option_names": ["--help", "-h"]})


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"hookctl {__version__}")
        raise typer.Exit


@app.callback(
    epilog="""\b
Example, with `listen` and `deliver` each in a separate terminal:
  hookctl endpoints create http://localhost:8080/hooks
  hookctl listen
  hookctl deliver --watch
  hookctl emit invoice.paid --data '{"total": 4200}'"""
)
def read_root_options(
    ctx: typer.Context,
    db: Db = None,
    json: Json = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Send webhooks reliably, and receive them for testing."""
    store_global_options(ctx, db, json)


def main() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # the parent process closed it, as with `>&-`
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # print an escape for a character that the locale cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    if "_HOOKCTL_COMPLETE" in os.environ:  # typer wraps descriptions at COLUMNS; fish treats each line as a candidate
        os.environ["COLUMNS"] = "1000"
    app(prog_name="hookctl")
