"""Prints endpoints as a table or in detail."""

from hookctl.cli.context import CommandContext
from hookctl.cli.display import formatters
from hookctl.cli.display.output import Column, Field, print_message, print_warnings
from hookctl.core.endpoints.settings import SETTINGS
lazy from hookctl.core import records

COLUMNS: list[Column[records.Endpoint]] = [
    Column("id", lambda endpoint: endpoint.id),
    Column("account", lambda endpoint: endpoint.account, min_width=8),
    Column("name", lambda endpoint: endpoint.name or "", min_width=8),
    Column("status", lambda endpoint: formatters.format_status(endpoint.status)),
    Column("url", lambda endpoint: endpoint.url, lambda endpoint: endpoint.url.partition("://")[2], min_width=16),
    Column("events", lambda endpoint: ",".join(endpoint.events), min_width=0),
]
RECOVERY_COLUMNS: list[Column[records.Recovered]] = [
    Column("endpoint", lambda recovered: recovered.endpoint),
    Column("retried", lambda recovered: str(recovered.retried)),
    Column("replayed", lambda recovered: str(recovered.replayed)),
    Column("reenabled", lambda recovered: "yes" if recovered.reenabled else "no"),
    Column("held by", lambda recovered: recovered.disabled_reason or ""),
]
_NEXT_STEPS = {
    "unverified": "It is challenged by `hookctl deliver`, or now by: hookctl endpoints verify {}",
    "": "Its deliveries are held. To resume them: hookctl endpoints enable {}",
}


def format_endpoint_label(endpoint: records.Endpoint) -> str:
    return f"{endpoint.account}/{endpoint.name}" if endpoint.name else endpoint.id


def print_next_step(endpoint_id: str, disabled_reason: str | None) -> None:
    if disabled_reason:
        print_message(_NEXT_STEPS.get(disabled_reason, _NEXT_STEPS[""]).format(endpoint_id))


def _build_summary_fields(endpoint: records.Endpoint) -> list[Field]:
    status, style = formatters.format_status(endpoint.status)
    activation_time = formatters.format_time_with_age(endpoint.new_secret_signs_at)
    return [
        ("Endpoint", endpoint.id),
        ("Name", endpoint.name),
        ("Account", endpoint.account),
        ("URL", endpoint.url),
        ("Events", ", ".join(endpoint.events)),
        ("Status", (f"{status} ({endpoint.disabled_reason})" if endpoint.disabled_reason else status, style)),
        ("Public key", endpoint.public_key),
        *(
            ("Old secret", f"signs until {formatters.format_time_with_age(at)}")
            for at in endpoint.old_secrets_expire_at
        ),
        ("New secret", activation_time and f"starts to sign for the scheme at {activation_time}"),
    ]


def print_secret(context: CommandContext, endpoint: records.EndpointWithSecret) -> None:
    secrets: list[Field] = [("Secret", (endpoint.secret, "bold")), ("Standard form", endpoint.standard_secret)]
    context.print_record(endpoint, [*_build_summary_fields(endpoint), *secrets])
    if endpoint.public_key:
        print_message(
            "Give the receiver the public key and the endpoint's id. The secret is not shown again: keep it private."
        )
    elif endpoint.new_secret_signs_at:
        print_message("The secret is not shown again. The receiver must accept the old one until this one signs.")
    elif not context.json:
        print_message("Give the secret to the receiver now: it is not shown again.")


def print_endpoint(context: CommandContext, endpoint: records.Endpoint) -> None:
    setting_texts = {name: setting.format_value(getattr(endpoint, name)) for name, setting in SETTINGS.items()}
    setting_texts |= dict.fromkeys(("name", "url", "events", "headers"))  # printed separately
    setting_texts["allow_network"] = ", ".join(
        ["public", *endpoint.allow_network, *["loopback"] * endpoint.allow_loopback]
    )
    setting_texts["challenge"] = setting_texts["challenge"] and ("passed" if endpoint.verified else "not passed")
    fields: list[Field] = [
        *_build_summary_fields(endpoint),
        ("Failing since", formatters.format_time_with_age(endpoint.failing_since)),
        ("Paused until", formatters.format_time_with_age(endpoint.paused_until)),
        ("Last error", endpoint.last_error),
        *(("Header", f"{name}: {value}") for name, value in endpoint.headers.items()),
        *((SETTINGS[name].label or name.replace("_", " ").capitalize(), text) for name, text in setting_texts.items()),
        ("Created", formatters.format_time_with_age(endpoint.created_at)),
    ]
    context.print_record(endpoint, fields)
    print_warnings(endpoint.warnings)
    print_next_step(endpoint.id, endpoint.disabled_reason)
