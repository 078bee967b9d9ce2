"""Declare the client's operations, and enforce their roles on every call."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, NamedTuple, cast

from hookctl.client.context import ClientContext
from hookctl.client.redaction import RoleRedactor
from hookctl.core.errors import HookctlError
from hookctl.core.roles import OPERATOR, Role
from hookctl.store.db.sessions import run_api_call

type RetrySafety = bool | Literal["with_ids"]


class OperationSpec(NamedTuple):
    """The arguments of `@operation`."""

    roles: tuple[Role, ...]
    retry_safe: RetrySafety
    audit: str | None


def operation[F: Callable[..., Any]](
    *, roles: tuple[Role, ...] = (), retry_safe: RetrySafety = False, audit: str | None = None
) -> Callable[[F], F]:
    """Declare a method of a class that has a `_context`. Its result and errors are redacted for a restricted role.

    `roles` may call it, in addition to the operator.
    `retry_safe` means that a server may run it with a short lock timeout and repeat it after `LockTimeoutError`. That
    is false if it waits for a receiver or is a bulk job, and "with_ids" if it is a bulk job only when given filters.
    `audit` is the action's name, such as "endpoint.updated", or None for a read or an emit.
    """

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def call_operation(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            function = method if self._context.actor.role is OPERATOR else call_as_actor
            # Operations call each other inside one transaction, which a call from outside the client must not join.
            caller = sys._getframe().f_back  # None if the method is a greenlet's entry point
            if caller and caller.f_globals.get("__name__", "").startswith("hookctl.client."):
                return function(self, *args, **kwargs)
            return run_api_call(function, self, *args, **kwargs)

        def call_as_actor(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            context: ClientContext = self._context
            context.actor.require_role(roles, "do this")
            if not context.actor.has_restricted_role:
                return method(self, *args, **kwargs)
            redactor = RoleRedactor(context.actor, context.db)
            try:
                return redactor.redact_result(method(self, *args, **kwargs))
            except HookctlError as error:
                redactor.redact_exception(error)
                raise

        call_operation.spec = OperationSpec(roles, retry_safe, audit)  # type: ignore[attr-defined]
        return cast(F, call_operation)

    return decorate


def deny_by_default[T: type](cls: T) -> T:
    """Restrict each public method and property of `cls` that has no `@operation` to the operator."""
    for name, member in list(vars(cls).items()):
        method = member.fget if isinstance(member, property) else member
        if not name.startswith("_") and isinstance(method, FunctionType) and not hasattr(method, "spec"):
            restricted_method = operation()(method)
            setattr(cls, name, member.getter(restricted_method) if isinstance(member, property) else restricted_method)
    return cls


def get_spec(method: Callable[..., Any]) -> OperationSpec:
    """Return what `@operation` declares for `method`."""
    return cast(OperationSpec, method.spec)  # type: ignore[attr-defined]


def is_retry_safe(method: Callable[..., Any], *, has_ids: bool) -> bool:
    """Return whether a server may repeat a call of `method`. `has_ids` is whether the call selects records by id."""
    retry_safe = get_spec(method).retry_safe
    return has_ids if retry_safe == "with_ids" else retry_safe
