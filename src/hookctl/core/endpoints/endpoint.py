"""The stored endpoint, and the rules for changing its settings, state and secrets."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import msgspec

from hookctl.core.deliveries.health import EndpointHealth
from hookctl.core.deliveries.outcome import DEFAULT_SCHEDULE
from hookctl.core.endpoints.settings import (
    FILE_SETTINGS,
    REDACTED_SETTINGS,
    SETTINGS,
    CredentialSettings,
    NameSetting,
    Settings,
)
from hookctl.core.errors import Conflict, Forbidden, InvalidInput
from hookctl.core.formats import endpoint_scheme, oauth2
from hookctl.core.formats.oauth2 import TokenAccess
from hookctl.core.limits import CustomerLimits
from hookctl.core.network import addresses, urls
from hookctl.core.roles import APPLICATION, CUSTOMER, OPERATOR, Actor, Role

# Users see `unverified` as a `disabled_reason`, and never see a deleted endpoint.
State = Literal["enabled", "unverified", "disabled", "deleted"]

BY_OPERATOR = "operator"  # or by the operator's application
BY_CUSTOMER = "customer"

_MIN_CHALLENGE_INTERVAL_SECONDS = 1.0
# Settings that combine credentials with the parameters that determine their use.
_PARAMETERIZED_CREDENTIALS = ("url", "oauth2")
_PRIVILEGE_LEVELS = {CUSTOMER: 0, APPLICATION: 1, OPERATOR: 2}


class SigningSecret(msgspec.Struct, frozen=True):
    text: str
    expires_at: float | None = None


class Credentials(CredentialSettings):
    """The values that are never displayed, and that are encrypted if the store has a key."""

    secrets: list[SigningSecret] = msgspec.field(default_factory=list)  # newest first
    token_access: TokenAccess = TokenAccess()
    # Who last changed each of _PARAMETERIZED_CREDENTIALS. A missing entry means the operator.
    authors: dict[str, Role] = msgspec.field(default_factory=dict)
    # The endpoint's revision at each setting's last edit. A digest of the value would let a caller test guesses.
    setting_revisions: dict[str, int] = msgspec.field(default_factory=dict)

    @property
    def token_url(self) -> str | None:
        return self.oauth2["token_url"] if self.oauth2 else None

    def get_active_secrets(self, now: float) -> list[SigningSecret]:
        return [secret for secret in self.secrets if secret.expires_at is None or secret.expires_at > now]

    def rotate_secret(self, secret: str, overlap: float, now: float) -> None:
        """Make `secret` current, and expire the previous one in `overlap` seconds.

        Older secrets keep their expiry times.
        """
        current, *older = self.get_active_secrets(now)
        expiring_secrets = [SigningSecret(current.text, now + overlap), *older] if overlap else []
        self.secrets = [
            SigningSecret(secret),
            *(old_secret for old_secret in expiring_secrets if old_secret.text != secret),
        ]


def get_locked_settings(settings: Settings, actor: Actor) -> tuple[str, ...]:
    """Return the names of the settings that are locked for `actor`.

    `body` is locked if the endpoint has network access or TLS files that the actor's own endpoints lack, because a body
    that the actor chooses could then be a command to an internal service.
    """
    extra_networks = set(settings.allow_network).difference(actor.networks)
    if extra_networks or settings.allow_loopback or any(getattr(settings, name) for name in FILE_SETTINGS):
        return tuple(sorted({*settings.locked, "body"}))
    return settings.locked


def may_enable(disabled_reason: str | None, actor: Actor) -> bool:
    return actor.role is not CUSTOMER or disabled_reason != BY_OPERATOR


def get_redacted_settings(settings: Settings, actor: Actor) -> dict[str, Any]:
    """Return the values that `actor` sees instead of the operator-only settings, and the locks that those imply."""
    return REDACTED_SETTINGS | {"locked": get_locked_settings(settings, actor)}


class StoredEndpoint(NameSetting, kw_only=True):
    """The complete endpoint, including credentials. Users receive `records.Endpoint` instead."""

    id: str
    account: str
    settings: Settings = Settings()
    credentials: Credentials = msgspec.field(default_factory=Credentials)
    state: State = "enabled"
    disabled_reason: str | None = None
    verified: bool = False
    managed: bool = False  # created by `apply`
    revision: int = 0  # incremented by any change that invalidates a worker's prefetched deliveries
    challenge_at: float | None = 0.0  # the time of the next challenge while unverified; None once exhausted
    challenge_count: int = 0
    health: EndpointHealth = msgspec.field(default_factory=EndpointHealth)

    @property
    def token_allowed_networks(self) -> tuple[str, ...]:
        access = self.credentials.token_access
        return (
            tuple(dict.fromkeys(access.grants + self.settings.allowed_networks))
            if access.by_operator
            else access.grants
        )

    def get_setting(self, name: str) -> Any:
        """Return the value of the setting `name`, from whichever struct holds it."""
        return getattr(
            self if name == "name" else self.credentials if SETTINGS[name].credential else self.settings, name
        )

    def apply_settings(self, options: Mapping[str, Any], actor: Actor) -> None:
        """Apply the `options` that are not None.

        Raises InvalidInput, or Forbidden for a setting that `actor` may not set.
        """
        if unknown_names := options.keys() - SETTINGS.keys():
            raise InvalidInput(f"endpoints have no option {min(unknown_names)!r}", f"use {', '.join(SETTINGS)}")
        changes = {
            name: new_value
            for name, new_value in options.items()
            if new_value is not None and self._authorize_change(name, new_value, actor)
        }
        old_url = self.credentials.url
        old_settings = self.settings
        if old_url and "url" in changes and actor.role is not OPERATOR:
            old_header_names = {name.lower() for name in self.credentials.headers}
            self._revoke_on_origin_change(self._resolve_setting_value("url", changes["url"], actor), actor)
            if not self.credentials.headers and isinstance(headers := changes.get("headers"), Mapping):
                # Ignore the removal of a header that the origin change has already dropped.
                changes["headers"] = {
                    name: value
                    for name, value in headers.items()
                    if value is not None or name.lower() not in old_header_names
                }
        old_token_url = self.credentials.token_url
        old_client = self.credentials.oauth2
        self._assign_values(
            {name: self._resolve_setting_value(name, new_value, actor) for name, new_value in changes.items()}
        )
        url = urls.parse_url(self.credentials.url)
        if self.credentials.url != old_url:
            has_same_login = (
                old_url and url.authorization and url.authorization == urls.parse_url(old_url).authorization
            )
            if (
                not has_same_login
                or _PRIVILEGE_LEVELS[actor.role] > _PRIVILEGE_LEVELS[self.credentials.authors.get("url", OPERATOR)]
            ):
                self.credentials.authors["url"] = actor.role
            self.verified = False
            self._assign_values({"allow_loopback": actor.trust_local and addresses.is_local(url.host)})
        if self.credentials.oauth2 != old_client:
            self._record_oauth2_author(old_client, actor)
        if self.credentials.token_url != old_token_url:
            self._update_token_access(actor)
        if actor.role is CUSTOMER:
            self._enforce_customer_limits(actor.limits, old_settings, has_url_changed=self.credentials.url != old_url)
        else:
            self._lock_rate_limit(old_settings, has_explicit_locks="locked" in changes)
        self._check_consistency(url)
        self._check_oauth2(url)
        if self.settings.scheme:
            custom_header_names = [
                *self.credentials.headers,
                *["authorization"] * bool(url.authorization or self.credentials.oauth2),
            ]
            endpoint_scheme.check_headers(
                self.settings.scheme, custom_header_names, "scheme" if "scheme" in changes else "headers"
            )
        if self.state != "disabled":
            self.mark_enabled()

    def check_secrets(self, now: float) -> None:
        """Raise InvalidInput unless the scheme can sign with every active secret, which may predate the scheme."""
        if self.settings.scheme:
            for secret in self.credentials.get_active_secrets(now):
                endpoint_scheme.check_secret(self.settings.scheme, secret.text)

    def require_unchanged(self, names: Iterable[str], base_revision: int) -> None:
        for name in names:
            if self.credentials.setting_revisions.get(name, -1) > base_revision:
                cause = f"someone else changed this endpoint's {name} after you loaded it, so nothing was saved"
                raise Conflict(cause, "reload it to see their change", code="edit_conflict", field=name)

    def require_unlocked(self, name: str, actor: Actor) -> None:
        if actor.role is CUSTOMER and name in get_locked_settings(self.settings, actor):
            raise Forbidden(f"the operator has locked this endpoint's {name}", "ask them", code="locked", field=name)

    def _authorize_change(self, name: str, new_value: Any, actor: Actor) -> bool:
        """Return whether `actor` may set `name`.

        If not, return False for an unchanged value, and else raise Forbidden.
        """
        setting = SETTINGS[name]
        try:
            actor.require_role(setting.roles, f"set {name}", name)
            self.require_unlocked(name, actor)
        except Forbidden:
            # Compare the masked value, so that the result does not reveal whether a guess at a credential is correct.
            redacted_settings = get_redacted_settings(self.settings, actor) if actor.has_restricted_role else {}
            visible_value = (
                redacted_settings[name] if name in redacted_settings else setting.mask_value(self.get_setting(name))
            )
            with suppress(InvalidInput):
                if setting.parse_value(new_value, visible_value) == visible_value:
                    return False
            raise
        return True

    def _resolve_setting_value(self, name: str, new_value: Any, actor: Actor) -> Any:
        """Return the value to store. A role below the value's author may reuse its credentials only unchanged."""
        setting = SETTINGS[name]
        stored_value = self.get_setting(name)
        author = self.credentials.authors.get(name, OPERATOR)
        if (
            name not in _PARAMETERIZED_CREDENTIALS
            or not stored_value
            or _PRIVILEGE_LEVELS[actor.role] >= _PRIVILEGE_LEVELS[author]
        ):
            return setting.parse_value(new_value, stored_value)
        # Compare masked values, so that the result does not reveal whether a guess at a credential is correct.
        masked_value = setting.mask_value(stored_value)
        if setting.parse_value(new_value, masked_value) == masked_value:
            return stored_value
        # Userinfo becomes an Authorization header, which like the other headers applies to the whole origin.
        reusable_value = urls.get_reusable_login(str(new_value), stored_value) if name == "url" else None
        try:
            return setting.parse_value(new_value, reusable_value)
        except InvalidInput:
            cause = f"no stored credential is reused in a changed {name}, because the role {author} set it"
            raise InvalidInput(cause, f"give the real value in place of each {urls.MASK}", field=name) from None

    def _record_oauth2_author(self, old_client: Mapping[str, Any] | None, actor: Actor) -> None:
        credentials = self.credentials
        credentials.authors["oauth2"] = actor.role
        is_foreign = actor.role is not OPERATOR
        if not (is_foreign and oauth2.is_same_request(old_client or {}, credentials.oauth2 or {})):
            credentials.token_access = msgspec.structs.replace(
                credentials.token_access, has_foreign_parameters=is_foreign
            )

    def _assign_values(self, changes: Mapping[str, Any]) -> None:
        for name, value in changes.items():
            if name in Settings.__struct_fields__:
                self.settings = msgspec.structs.replace(self.settings, **{name: value})
            else:
                setattr(self if name == "name" else self.credentials, name, value)

    def _revoke_on_origin_change(self, url: str, actor: Actor) -> None:
        """If `url` has another origin, drop the credentials and the access that the operator set for the old one."""
        if urls.parse_url(url).origin == urls.parse_url(self.credentials.url).origin:
            return
        default_credentials = msgspec.structs.asdict(CredentialSettings())
        for name in default_credentials.keys() & self.settings.locked:
            if actor.role is CUSTOMER and self.get_setting(name):
                cause = f"another origin would drop this endpoint's {name}, which the operator has locked"
                raise Forbidden(cause, "ask the operator", code="locked", field="url")
        self._assign_values(
            default_credentials
            | dict.fromkeys(FILE_SETTINGS)
            | {"allow_network": actor.networks, "allow_loopback": False}
        )

    def _update_token_access(self, actor: Actor) -> None:
        url = self.credentials.token_url
        is_trusted_local = url and actor.trust_local and addresses.is_local(urls.parse_url(url).host)
        allowed_networks = actor.networks + (addresses.LOOPBACK if is_trusted_local else ())
        self.credentials.token_access = TokenAccess(allowed_networks, actor.role is OPERATOR) if url else TokenAccess()

    def _enforce_customer_limits(
        self, limits: CustomerLimits, old_settings: Settings, *, has_url_changed: bool
    ) -> None:
        if self.settings.events != old_settings.events and len(self.settings.events) > limits.patterns:
            cause = f"an endpoint may have at most {limits.patterns} patterns"
            raise InvalidInput(cause, "use a glob, such as 'invoice.*'", code="too_many_patterns", field="events")
        if has_url_changed and limits.challenge:
            self._assign_values({"challenge": True})

    def _lock_rate_limit(self, old_settings: Settings, *, has_explicit_locks: bool) -> None:
        """Keep `rate_limit` locked for as long as a limit that the customer did not set is in effect."""
        limit = self.settings.rate_limit
        locked = set(self.settings.locked)
        if limit and (limit != old_settings.rate_limit or "rate_limit" in old_settings.locked):
            locked.add("rate_limit")
        elif old_settings.rate_limit and not limit and not has_explicit_locks:
            locked.discard("rate_limit")
        self._assign_values({"locked": tuple(sorted(locked))})

    def _check_consistency(self, url: urls.Url) -> None:
        addresses.check_literal(url.host, self.settings.allowed_networks, "url")
        if url.authorization and any(name.lower() == "authorization" for name in self.credentials.headers):
            cause = "the URL has credentials and there is an Authorization header"
            raise InvalidInput(cause, "keep one of them", field="headers")
        if self.settings.client_key and not self.settings.client_cert:
            raise InvalidInput("a client key needs its certificate", code="client_cert_missing", field="client_cert")

    def _check_oauth2(self, url: urls.Url) -> None:
        if not (token_url := self.credentials.token_url):
            return
        if url.authorization or "authorization" in map(str.lower, self.credentials.headers):
            conflicting_credential = "the URL's credentials" if url.authorization else "the Authorization header"
            raise InvalidInput(
                f"oauth2's token would replace {conflicting_credential}", "keep one of them", field="oauth2"
            )
        try:
            addresses.check_literal(urls.parse_url(token_url).host, self.token_allowed_networks, "oauth2")
        except InvalidInput as error:
            raise error.with_location("token_url") from None

    def mark_enabled(self) -> None:
        self.state = "unverified" if self.settings.challenge and not self.verified else "enabled"
        self.disabled_reason = None

    def resume_delivery(self) -> None:
        """Enable the endpoint on a user's request, and reset its failure history."""
        self.mark_enabled()
        self.health.reset(self.revision)

    def reset_after_edit(self, previous: StoredEndpoint) -> None:
        """Schedule an early retry after an edit of `previous`, because the edit is probably a fix."""
        self.challenge_at = 0.0
        self.challenge_count = 0
        if has_url_changed := self.credentials.url != previous.credentials.url:
            self.health.http1_only = 0
        if self.state == "unverified" and previous.state != "unverified":  # `last_error` now refers to the challenge
            self.health.last_error = self.health.last_error_kind = self.health.last_error_status = None
        if has_url_changed or "unverified" in (previous.state, self.state):
            self.health.reset(self.revision)
        elif (self.settings, self.credentials) != (previous.settings, previous.credentials):
            self.health.paused_until = self.health.throttled_until
        self._record_setting_revisions(previous)

    def _record_setting_revisions(self, previous: StoredEndpoint) -> None:
        changed_names = [name for name in SETTINGS if self.get_setting(name) != previous.get_setting(name)]
        if urls.parse_url(self.credentials.url).origin != urls.parse_url(previous.credentials.url).origin:
            # A credential that was entered for one origin must not be applied to another.
            changed_names += CredentialSettings.__struct_fields__
        self.credentials.setting_revisions |= dict.fromkeys(changed_names, self.revision)

    def schedule_challenge(self, now: float) -> None:
        """Schedule the next challenge.

        Retries stop when the retry schedule ends, as the URL's owner has not consented.
        """
        remaining_delays = (self.settings.retry_schedule or DEFAULT_SCHEDULE)[self.challenge_count :]
        self.challenge_at = (
            now + max(remaining_delays[0], _MIN_CHALLENGE_INTERVAL_SECONDS) if remaining_delays else None
        )
        self.challenge_count += 1
