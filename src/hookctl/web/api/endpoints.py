"""Routes under /webhooks/endpoints."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from hookctl.client.endpoints import Endpoints
from hookctl.client.hookctl import Hookctl
from hookctl.core.errors import UsageError
from hookctl.core.formats.signatures import Signing
from hookctl.core.records import Endpoint, EndpointWithSecret, Recovered, TestResult
from hookctl.web.api.routing import Operation
from hookctl.web.api.schemas import AccountQuery, Duration, Page, Time, fetch_api_page
from hookctl.web.api.setting_bodies import define_settings_struct, to_client_arguments

_Account = Annotated[str, Meta(description="Required with an all-accounts token, once named accounts exist.")]

NewEndpoint: Any = define_settings_struct(
    "NewEndpoint",
    ("url", Annotated[str, Meta(examples=["https://example.com/hooks"])]),
    ("account", _Account | UnsetType, UNSET),
    ("secret", str | UnsetType, UNSET),
    ("signing", Signing | UnsetType, UNSET),
)
EndpointChanges: Any = define_settings_struct(
    "EndpointChanges", ("status", Literal["enabled", "disabled"] | UnsetType, UNSET)
)


class Rotation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    overlap: Duration | None = None
    secret: str | None = None


class TestRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    type: Annotated[str, Meta(description="A type in the catalogue, whose example is sent.")] | None = None


class Recovery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    since: Time | None = None
    until: Time | None = None
    dry_run: bool = False


class BulkRecovery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`account` must not be null, since ignoring it would recover every account's endpoints."""

    all: bool = False
    account: str | UnsetType = UNSET
    since: Time | None = None
    until: Time | None = None
    dry_run: bool = False


def create_endpoint(hooks: Hookctl, body: NewEndpoint) -> EndpointWithSecret:
    """Create an endpoint. Only this response shows its secret."""
    return hooks.endpoints.create(**to_client_arguments(body))


def list_endpoints(hooks: Hookctl, query: AccountQuery) -> Page[Endpoint]:
    """List endpoints, oldest first."""
    return fetch_api_page(hooks.endpoints.list, query)


def show_endpoint(hooks: Hookctl, id: str) -> Endpoint:
    """Return the endpoint whose id or name is `id`."""
    return hooks.endpoints.show(id)


def update_endpoint(hooks: Hookctl, id: str, body: EndpointChanges) -> Endpoint:
    """Update the endpoint atomically. Changing the URL's origin clears its headers and allowed networks."""
    endpoints = hooks.endpoints
    changes = to_client_arguments(body)
    endpoint = endpoints.show(id)
    status = changes.pop("status", None)
    with hooks.atomic():
        if changes:
            endpoint = endpoints.update(endpoint.id, **changes)
        if status:
            endpoint = (endpoints.enable if status == "enabled" else endpoints.disable)(endpoint.id)
    return endpoint


def delete_endpoint(hooks: Hookctl, id: str) -> None:
    """Delete the endpoint and cancel its queued deliveries. Its delivery history is retained."""
    hooks.endpoints.delete(id)


def rotate_secret(hooks: Hookctl, id: str, body: Rotation = Rotation()) -> EndpointWithSecret:  # noqa: B008
    """Rotate the signing secret. The old secret also signs during `overlap`, 24 hours by default.

    If the scheme carries only one signature, `overlap` is required, and only the old secret signs until
    `new_secret_signs_at`.
    """
    return hooks.endpoints.rotate_secret(id, overlap=body.overlap, secret=body.secret)


def test_endpoint(hooks: Hookctl, id: str, body: TestRequest = TestRequest()) -> TestResult:  # noqa: B008
    """Send one signed test request, which is not stored or retried. If the receiver fails, `ok` is false."""
    return hooks.endpoints.test(id, type=body.type)


def verify_endpoint(hooks: Hookctl, id: str) -> Endpoint:
    """Run the ownership verification handshake. On failure, the 409 response gives the reason."""
    return hooks.endpoints.verify(id)


def recover_endpoint(hooks: Hookctl, id: str, body: Recovery = Recovery()) -> Recovered:  # noqa: B008
    """Make queued deliveries due and replay dead letters, optionally only from `since` to `until`. Idempotent.

    An automatically disabled endpoint is enabled. A manually disabled one stays disabled: see `disabled_reason`.
    """
    return hooks.endpoints.recover(id, since=body.since, until=body.until, dry_run=body.dry_run)


def recover_endpoints(hooks: Hookctl, body: BulkRecovery) -> Page[Recovered]:
    """Recover every endpoint that needs it, and return the results in one page. Requires `all` or `account`."""
    account = None if body.account is UNSET else body.account
    if account is None and not body.all:
        raise UsageError("no endpoints are selected", 'give "all": true, or an account', code="recovery_unclear")
    results = hooks.endpoints.recover(
        all=True, account=account, since=body.since, until=body.until, dry_run=body.dry_run
    )
    return Page(results, None)


ROUTES = [
    Operation("POST", "/webhooks/endpoints", create_endpoint, 201, calls=Endpoints.create),
    Operation("GET", "/webhooks/endpoints", list_endpoints),
    Operation("POST", "/webhooks/endpoints/recover", recover_endpoints, calls=Endpoints.recover),
    Operation("GET", "/webhooks/endpoints/{id}", show_endpoint),
    Operation("PATCH", "/webhooks/endpoints/{id}", update_endpoint, calls=Endpoints.update),
    Operation("DELETE", "/webhooks/endpoints/{id}", delete_endpoint, 204, calls=Endpoints.delete),
    Operation("POST", "/webhooks/endpoints/{id}/rotate-secret", rotate_secret, calls=Endpoints.rotate_secret),
    Operation("POST", "/webhooks/endpoints/{id}/test", test_endpoint, calls=Endpoints.test),
    Operation("POST", "/webhooks/endpoints/{id}/verify", verify_endpoint, calls=Endpoints.verify),
    Operation("POST", "/webhooks/endpoints/{id}/recover", recover_endpoint, calls=Endpoints.recover),
]
