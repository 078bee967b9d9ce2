"""Reconcile the store's endpoints with those declared in a file, for `Hookctl.apply`."""

import copy
import re
from typing import Any, Literal, NamedTuple

import msgspec

from hookctl.client.context import ClientContext
from hookctl.client.endpoints import Endpoints, finish_backlog_job, resolve_secret
from hookctl.client.files import tls_files
from hookctl.core.endpoints import setting_values
from hookctl.core.endpoints.endpoint import StoredEndpoint
from hookctl.core.endpoints.settings import FILE_SETTINGS, RESET, SETTINGS
from hookctl.core.errors import Conflict, HookctlError, InvalidInput
from hookctl.core.events.event import check_label
from hookctl.core.formats import signatures
from hookctl.core.network import urls
from hookctl.core.roles import Actor
from hookctl.store import accounts, catalogue, endpoints
from hookctl.store.db.database import Database
from hookctl.store.queue import backlog_jobs
lazy from hookctl.client.files.endpoint_file import DeclaredEndpoint

_FILE_ACTOR = Actor(trust_local=True)  # URLs in the file are trusted like those on the operator's command line


class Change(msgspec.Struct, kw_only=True):
    action: Literal["create", "update", "delete", "unchanged"]
    account: str
    name: str | None
    id: str | None
    url: str
    changes: dict[str, tuple[Any, Any]] = {}  # each field's old and new value, with credentials masked
    secret: str | None = None  # set only if this change generated it
    public_key: str | None = None
    warnings: list[str] = []  # about patterns and paths that match no type in the catalogue


class _PlanStep(NamedTuple):
    change: Change
    declaration: DeclaredEndpoint | None  # None for a deletion
    options: dict[str, Any]


def apply_declarations(
    context: ClientContext, declarations: list[DeclaredEndpoint], *, dry_run: bool, prune: bool
) -> list[Change]:
    """Create, update and (with `prune`) delete endpoints in one transaction, so that they match `declarations`."""
    db = context.db
    if declarations and not dry_run:
        db.suppress_missing_message()
    changes = [step.change for step in _build_plan(context, declarations, prune)]
    if not dry_run and any(change.action != "unchanged" for change in changes):
        # Warnings can be slow to compute, so they are added after the locks are released.
        resource = Endpoints(context.with_actor(_FILE_ACTOR), include_warnings=False)
        with db.write() as connection:
            accounts.lock_accounts(connection, {change.account for change in changes})
            # Plan again, because the endpoints may have changed before the accounts were locked.
            changes = [_execute_step(resource, step) for step in _build_plan(context, declarations, prune)]
        for endpoint_id in backlog_jobs.list_unfinished(db).keys() & {change.id for change in changes}:
            finish_backlog_job(context, endpoint_id)
    _add_warnings(db, changes, declarations)
    return changes


def _build_plan(context: ClientContext, declarations: list[DeclaredEndpoint], prune: bool) -> list[_PlanStep]:
    endpoint_ids = [endpoint.id for endpoint in Endpoints(context).stream()]
    unmatched_endpoints = {
        (endpoint.account, endpoint.name or endpoint.id): endpoint
        for endpoint in endpoints.load_endpoints(context.db, endpoint_ids)
    }
    now = context.db.get_time()
    plan = []
    for declaration in declarations:
        try:
            key = (declaration.account, declaration.name)
            if key not in unmatched_endpoints:
                key = (declaration.account, _convert_id_to_name(declaration.name))
            plan.append(_plan_step(declaration, unmatched_endpoints.pop(key, None), now))
        except HookctlError as error:
            input_error = InvalidInput(error.cause, error.hint, code=error.code, field=error.field, **error.values)
            raise input_error.with_line_number(declaration.line) from None
    return plan + [
        _PlanStep(_create_change("delete", endpoint), None, {})
        for endpoint in unmatched_endpoints.values()
        if prune and endpoint.managed
    ]


def _plan_step(declaration: DeclaredEndpoint, current_endpoint: StoredEndpoint | None, now: float) -> _PlanStep:
    options: dict[str, Any] = {name: RESET for name in SETTINGS if name != "name"} | declaration.options
    for path in filter(None, map(declaration.options.get, FILE_SETTINGS)):
        tls_files.resolve_file_path(path)
    signatures.check_signing(declaration.signing)
    if current_endpoint is None:
        options["name"] = check_label("name", _convert_id_to_name(declaration.name))
        desired_endpoint = StoredEndpoint(id="", account=check_label("account", declaration.account))
        desired_endpoint.apply_settings(options, _FILE_ACTOR)
        resolve_secret(declaration.secret, declaration.signing, desired_endpoint.settings)
        return _PlanStep(_create_change("create", desired_endpoint), declaration, options)
    options["headers"] = setting_values.build_header_replacement(
        current_endpoint.credentials.headers, declaration.options.get("headers", {})
    )
    desired_endpoint = copy.deepcopy(current_endpoint)
    desired_endpoint.apply_settings(options, _FILE_ACTOR)
    desired_endpoint.check_secrets(now)
    _check_same_secret(declaration, desired_endpoint)
    change = _create_change("update", desired_endpoint)
    change.changes = _diff_settings(current_endpoint, desired_endpoint)
    change.action = "update" if change.changes else "unchanged"
    return _PlanStep(change, declaration, options)


def _execute_step(resource: Endpoints, step: _PlanStep) -> Change:
    change, declaration, options = step
    if declaration is None:
        resource.delete(change.id or "")
    elif change.action == "update":
        resource.update(change.id or "", **options)
    elif change.action == "create":
        created_endpoint = resource.create(
            account=declaration.account, secret=declaration.secret, signing=declaration.signing, managed=True, **options
        )
        change.id = created_endpoint.id
        change.public_key = created_endpoint.public_key
        change.secret = None if declaration.secret else created_endpoint.secret
    return change


def _add_warnings(db: Database, changes: list[Change], declarations: list[DeclaredEndpoint]) -> None:
    if not catalogue.list_names(db):
        return
    options_by_name = {(endpoint.account, endpoint.name): endpoint.options for endpoint in declarations}
    for change in changes:
        if options := options_by_name.get((change.account, change.name or change.id or "")):
            settings = [
                SETTINGS[name].parse_value(options.get(name, RESET), None) for name in ("events", "filter", "body")
            ]
            change.warnings = catalogue.get_endpoint_warnings(db, change.account, *settings)


def _check_same_secret(declaration: DeclaredEndpoint, endpoint: StoredEndpoint) -> None:
    """Reject a different secret instead of applying it, because an outdated file could restore a leaked one."""
    current_secret = endpoint.credentials.secrets[0].text
    is_same = declaration.secret in (None, current_secret)
    if not is_same and not endpoint.settings.scheme:  # without a scheme, two encodings of one key are equivalent
        declared_secret = signatures.to_standard_secret(declaration.secret or "")
        is_same = declared_secret == signatures.to_standard_secret(current_secret)
    if not is_same or declaration.signing not in (None, signatures.get_signing_algorithm(current_secret)):
        cause = "the secret or its signing method is not the endpoint's current one"
        hint = "correct the file, or rotate the secret first"
        raise Conflict(cause, hint, code="secret_differs", endpoint=endpoint.id)


def _convert_id_to_name(name: str) -> str:
    """Convert an id to a valid name. An unnamed endpoint is exported under its id, which another store lacks."""
    return re.sub(r"\Aep_(?=\w{20})", "ep-", name)


def _create_change(action: Literal["create", "update", "delete"], endpoint: StoredEndpoint) -> Change:
    url = urls.mask_url(endpoint.credentials.url)
    return Change(action=action, account=endpoint.account, name=endpoint.name, id=endpoint.id or None, url=url)


def _diff_settings(old: StoredEndpoint, new: StoredEndpoint) -> dict[str, tuple[Any, Any]]:
    differences: dict[str, tuple[Any, Any]] = {}
    for name, setting in SETTINGS.items():
        if name != "headers" and (old_value := old.get_setting(name)) != (new_value := new.get_setting(name)):
            differences[name] = (
                setting.to_yaml_value(setting.mask_value(old_value)),
                setting.to_yaml_value(setting.mask_value(new_value)),
            )
    for name in old.credentials.headers | new.credentials.headers:
        if (old_value := old.credentials.headers.get(name)) != (new_value := new.credentials.headers.get(name)):
            differences[f"header {name}"] = (
                None if old_value is None else urls.MASK,
                None if new_value is None else urls.MASK,
            )
    return differences
