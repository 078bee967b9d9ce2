"""Define roles and actors. Each operation and each setting declares which roles may use it."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any, Self

import msgspec

from hookctl.core.errors import Forbidden
from hookctl.core.events.event import ALERTS_ACCOUNT, check_label
from hookctl.core.limits import CustomerLimits
lazy from hookctl.core.records import Token


class Role(StrEnum):
    OPERATOR = "operator"  # passes every role check, so declarations omit it
    APPLICATION = "application"
    CUSTOMER = "customer"
    VIEWER = "viewer"


OPERATOR, APPLICATION, CUSTOMER, VIEWER = Role
WRITERS = (APPLICATION, CUSTOMER)
READERS = (*WRITERS, VIEWER)


class Actor(msgspec.Struct, frozen=True):
    role: Role = OPERATOR
    account: str | None = None  # the only account that it can access; None means all accounts
    token: str | None = None  # the id of the token that authenticated it
    networks: tuple[str, ...] = ()  # the allowed networks of the endpoints whose URLs it sets
    trust_local: bool = False  # its URLs come from the operator, so `localhost` may resolve to loopback
    limits: CustomerLimits = CustomerLimits()
    defaults: tuple[tuple[str, Any], ...] = ()  # the operator's default settings for endpoints that it creates

    @classmethod
    def from_token(
        cls,
        token: Token,
        networks: tuple[str, ...] = (),
        limits: CustomerLimits = CustomerLimits(),  # noqa: B008
        defaults: Mapping[str, Any] | None = None,
    ) -> Self:
        role = VIEWER if token.read_only else APPLICATION if token.account is None else CUSTOMER
        return cls(role, token.account, token.id, networks, limits=limits, defaults=tuple((defaults or {}).items()))

    @property
    def has_restricted_role(self) -> bool:
        """Return whether the operator's file paths and allowed networks are redacted for this actor."""
        return self.role not in (OPERATOR, APPLICATION)

    def has_role(self, roles: Collection[Role]) -> bool:
        return self.role is OPERATOR or self.role in roles

    def require_role(self, roles: Collection[Role], action: str, field: str | None = None) -> None:
        if not self.has_role(roles):
            raise Forbidden(f"the role {self.role} cannot {action}", field=field)

    def resolve_account(self, account: str | None) -> str | None:
        """Return the account to query, or None for all. Raise `Forbidden` if the actor cannot access `account`."""
        if account is not None:
            check_label("account", account)
        if self.account is not None and account not in (None, self.account):
            raise Forbidden(f"this token is for the account {self.account!r} alone", field="account")
        return self.account or account

    def can_modify_account(self, account: str) -> bool:
        return self.role is not APPLICATION or account != ALERTS_ACCOUNT

    def require_write_access(self, account: str) -> None:
        if not self.can_modify_account(account):
            raise Forbidden(f"the account {account!r} is reserved for the operator's alerts", field="account")
