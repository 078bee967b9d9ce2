"""`hookctl endpoints`."""

from dataclasses import asdict
from typing import Annotated, Literal

import typer

from hookctl.cli import options
from hookctl.cli.command import create_command_group, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.display.deliveries import print_attempt
from hookctl.cli.display.endpoints import (
    COLUMNS,
    RECOVERY_COLUMNS,
    format_endpoint_label,
    print_endpoint,
    print_next_step,
    print_secret,
)
from hookctl.cli.display.output import print_json, print_message, print_warnings
from hookctl.cli.display.progress import show_progress
from hookctl.cli.options import Endpoint, declare_flag, declare_option
from hookctl.cli.settings import SettingOptions, read_settings
from hookctl.core.errors import UsageError
from hookctl.core.formatting import format_count, format_delivery_count

app, group = create_command_group("endpoints", "hookctl endpoints list")

Secret = Annotated[
    str | None, declare_option("SECRET", "The signing secret: whsec_…, any text if a scheme is set, or - for stdin.")
]


@register_command(group, "create", "hookctl endpoints create https://example.com/hooks --events 'invoice.*'")
def create_endpoint(
    context: CommandContext,
    url: Annotated[str, typer.Argument(metavar="URL", help="The URL that webhooks are posted to.")],
    account: Annotated[
        str, declare_option("ACCOUNT", "The account (tenant) whose events the endpoint receives.")
    ] = "default",
    secret: Secret = None,
    signing: Annotated[
        Literal["hmac", "ed25519"] | None, typer.Option(help="The signature algorithm. [default: hmac]")
    ] = None,
    *,
    setting_options: SettingOptions,
) -> None:
    """Create an endpoint, and show its secret once."""
    created_endpoint = context.hooks.endpoints.create(
        url,
        account=account,
        secret=options.read_secret(secret),
        signing=signing,
        **read_settings(asdict(setting_options)),
    )
    print_secret(context, created_endpoint)
    print_warnings(created_endpoint.warnings)
    print_next_step(created_endpoint.id, created_endpoint.disabled_reason)


@register_command(group, "list", "hookctl endpoints list --account acme")
def list_endpoints(context: CommandContext, account: options.Account = None) -> None:
    """List endpoints."""
    context.print_list("endpoints", context.hooks.endpoints.stream(account=account), COLUMNS)


@register_command(group, "show", "hookctl endpoints show acme/billing")
def show_endpoint(context: CommandContext, endpoint: Endpoint) -> None:
    """Show an endpoint's settings and state."""
    print_endpoint(context, context.hooks.endpoints.show(endpoint))


@register_command(group, "update", "hookctl endpoints update billing --url https://example.com/v2/hooks")
def update_endpoint(
    context: CommandContext,
    endpoint: Endpoint,
    url: Annotated[str | None, declare_option("URL", "The URL that webhooks are posted to.")] = None,
    remove_header: Annotated[list[str] | None, declare_option("NAME", "Stop sending this header.")] = None,
    *,
    setting_options: SettingOptions,
) -> None:
    """Update an endpoint. Pending retries use the new settings.

    Omitted settings are unchanged: the defaults below apply only to new endpoints. Headers are added to the
    existing ones. A list replaces the previous list, and 'none' empties it. An empty name or file removes that
    setting.
    """
    settings = read_settings(asdict(setting_options))
    if remove_header:
        settings["headers"] = dict.fromkeys(remove_header) | settings.get("headers", {})
    if url is None and not settings:
        raise UsageError("there is nothing to change", "see: hookctl endpoints update --help")
    print_endpoint(context, context.hooks.endpoints.update(endpoint, url=url, **settings))


@register_command(group, "enable", "hookctl endpoints enable billing")
def enable_endpoint(
    context: CommandContext,
    endpoint: Endpoint,
    discard_held: Annotated[
        bool, declare_flag("--discard-held", "Cancel its held deliveries instead of resuming them.")
    ] = False,
) -> None:
    """Enable an endpoint, and resume its held deliveries."""
    enabled = context.hooks.endpoints.enable(endpoint, discard_held=discard_held)
    pending_count = context.hooks.deliveries.count(endpoint=enabled.id, status="pending")
    context.print_result(
        enabled,
        f"{format_endpoint_label(enabled)} is {enabled.status}, with {format_delivery_count(pending_count)} to send.",
    )
    print_next_step(enabled.id, enabled.disabled_reason)


@register_command(group, "disable", "hookctl endpoints disable billing")
def disable_endpoint(context: CommandContext, endpoint: Endpoint) -> None:
    """Stop sending to an endpoint, and hold its deliveries."""
    disabled = context.hooks.endpoints.disable(endpoint)
    context.print_result(disabled, f"{format_endpoint_label(disabled)} is disabled.")
    print_next_step(disabled.id, disabled.disabled_reason)


@register_command(group, "delete", "hookctl endpoints delete billing --yes")
def delete_endpoint(context: CommandContext, endpoint: Endpoint, yes: options.Yes = False) -> None:
    """Delete an endpoint and cancel its waiting deliveries.

    Its history is kept.
    """
    target_endpoint = context.hooks.endpoints.show(endpoint)
    context.require_confirmation(
        f"Delete {format_endpoint_label(target_endpoint)} ({target_endpoint.url}) and cancel its waiting deliveries?",
        yes=yes,
    )
    cancelled_count = context.hooks.endpoints.delete(target_endpoint.id)
    record = {"id": target_endpoint.id, "deleted": True, "cancelled": cancelled_count}
    context.print_result(
        record,
        f"Deleted {format_endpoint_label(target_endpoint)}, and cancelled {format_delivery_count(cancelled_count)}.",
    )


@register_command(group, "rotate-secret", "hookctl endpoints rotate-secret billing --overlap 1h")
def rotate_secret(
    context: CommandContext,
    endpoint: Endpoint,
    overlap: Annotated[
        str | None,
        declare_option(
            "DURATION", "How long the old secret remains active; 0s expires all old secrets. [default: 24h]"
        ),
    ] = None,
    secret: Secret = None,
) -> None:
    """Rotate an endpoint's secret, and show the new one once.

    If the scheme allows only one signature, --overlap is required, and only the old secret signs the scheme's
    header until the overlap ends.
    """
    print_secret(
        context, context.hooks.endpoints.rotate_secret(endpoint, overlap=overlap, secret=options.read_secret(secret))
    )


@register_command(group, "expire-secrets", "hookctl endpoints expire-secrets billing")
def expire_secrets(context: CommandContext, endpoint: Endpoint) -> None:
    """Stop signing with an endpoint's old secrets now."""
    updated_endpoint = context.hooks.endpoints.expire_secrets(endpoint)
    context.print_result(
        updated_endpoint, f"{format_endpoint_label(updated_endpoint)} now signs with its newest secret alone."
    )


@register_command(group, "test", "hookctl endpoints test billing")
def test_endpoint(
    context: CommandContext,
    endpoint: Endpoint,
    type: Annotated[
        str | None, declare_option("TYPE", "Send this type's example.", "--type", autocompletion=options.complete_type)
    ] = None,
    proxy: options.Proxy = None,
) -> None:
    """Send one signed test request now.

    It is not retried, and is not counted in the endpoint's statistics.
    """
    result = context.hooks.endpoints.test(endpoint, type=type, proxy=proxy)
    if context.json:
        print_json(result)
    else:
        print_attempt("Test", result)
    raise typer.Exit(0 if result.ok else 1)


@register_command(group, "verify", "hookctl endpoints verify billing")
def verify_endpoint(context: CommandContext, endpoint: Endpoint, proxy: options.Proxy = None) -> None:
    """Send the ownership challenge now."""
    verified = context.hooks.endpoints.verify(endpoint, proxy=proxy)
    context.print_result(verified, f"{format_endpoint_label(verified)} passed its challenge, and is {verified.status}.")


@register_command(
    group, "recover", "hookctl endpoints recover billing --since 7h\nhookctl endpoints recover --all --dry-run"
)
def recover_endpoints(
    context: CommandContext,
    endpoint: Annotated[
        str | None,
        typer.Argument(
            metavar="ENDPOINT",
            help="The endpoint's id, name or account/name. Omit it with --all.",
            autocompletion=options.complete_endpoint,
        ),
    ] = None,
    all: Annotated[bool, declare_flag("--all", "Recover every endpoint that needs it.")] = False,
    account: Annotated[str | None, declare_option("ACCOUNT", "With --all, select only this account.")] = None,
    since: Annotated[
        str | None, declare_option("TIME", "Replay only dead letters from this time on: 2h, a date or a timestamp.")
    ] = None,
    until: Annotated[str | None, declare_option("TIME", "Replay only dead letters up to this time.")] = None,
    dry_run: options.DryRun = False,
) -> None:
    """Retry waiting deliveries now, and replay dead letters.

    It resets the circuit breaker, which ends a pause, and enables an endpoint that was disabled automatically, but
    not one that was disabled manually. The command is idempotent.
    """
    if (endpoint is None) != all or (account is not None and not all):
        raise UsageError(
            "recover takes either one ENDPOINT or --all", "--account requires --all", code="recovery_unclear"
        )
    if endpoint is None:
        with show_progress() as progress:
            results = context.hooks.endpoints.recover(
                all=True, account=account, since=since, until=until, dry_run=dry_run, progress=progress
            )
        context.print_list("endpoints to recover", iter(results), RECOVERY_COLUMNS)
        if results:
            print_message(f"{'Would recover' if dry_run else 'Recovered'} {format_count(len(results), 'endpoint')}.")
        return
    with show_progress() as progress:
        recovered = context.hooks.endpoints.recover(
            endpoint, since=since, until=until, dry_run=dry_run, progress=progress
        )
    enabled, retried, replayed = ("enable", "retry", "replay") if dry_run else ("enabled", "retried", "replayed")
    steps = f"{enabled} it, " * recovered.reenabled
    steps += f"{retried} {format_delivery_count(recovered.retried)} and {replayed} {recovered.replayed:,}."
    context.print_result(recovered, f"Would {steps}" if dry_run else steps.capitalize())
    print_next_step(recovered.endpoint, recovered.disabled_reason)
