"""All user-facing errors. Messages name no flag or command: the CLI adds its own hint, selected by `code`."""

import copy
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self


class ErrorLocation(NamedTuple):
    """Where in the input an error is: an array `index` from 0, an `event` or `line` number from 1, or a `name`."""

    unit: Literal["index", "event", "line", "name"]
    value: int | str

    def __str__(self) -> str:
        return str(self.value) if self.unit == "name" else f"{self.unit} {self.value}"


class HookctlError(Exception):
    """The base class of every error that hookctl raises to its users."""

    code = "error"
    location: tuple[ErrorLocation, ...] = ()  # outermost first

    def __init__(
        self,
        cause: str,
        hint: str | None = None,
        *,
        code: str | None = None,
        field: str | None = None,
        **values: object,
    ) -> None:
        """Set the error's fields.

        `cause` says what failed and `hint` how to fix it. `code` is a stable identifier, `field` names the invalid
        input, and `values` are the data from which an interface builds its own hint.
        """
        super().__init__(cause, hint)
        self.cause = cause
        self.hint = hint
        self.code = code or self.code
        self.field = field
        self.values = values

    def __str__(self) -> str:
        return f"{self.cause}; {self.hint}" if self.hint else self.cause

    def with_location(self, location: ErrorLocation | str) -> Self:
        """Return a copy with `location` prepended to its `location` and `cause`. A string names a file or a field."""
        located_error = copy.copy(self)
        located_error.location = (
            ErrorLocation("name", location) if isinstance(location, str) else location,
            *self.location,
        )
        located_error.cause = f"{location}: {self.cause}"
        return located_error

    def with_line_number(self, line_number: int) -> Self:
        return self.with_location(ErrorLocation("line", line_number))


class InvalidInput(HookctlError):
    """A value violates a rule or a limit."""

    code = "invalid_input"


class UsageError(InvalidInput):
    """Options are missing, malformed or mutually exclusive."""


class TooLarge(InvalidInput):
    """The input exceeds a size limit."""

    code = "too_large"


class NotFound(HookctlError):
    """The resource does not exist, or is not visible to the caller."""

    code = "not_found"


class Forbidden(HookctlError):
    """The caller's role does not allow this."""

    code = "forbidden"


class SessionEnded(Forbidden):
    """A portal link or session is unknown, used, expired or revoked.

    `values["return_url"]` links to the application.
    """

    code = "session_ended"


class Conflict(HookctlError):
    """The request conflicts with the stored state."""

    code = "conflict"


class KeyConflict(Conflict):
    """An event's idempotency key was already used with different content."""

    code = "key_conflict"


class RateLimited(HookctlError):
    """A customer exceeded a rate limit. `values["retry_after"]` is the number of seconds to wait."""

    code = "rate_limited"


class StoreError(HookctlError):
    """The store cannot be used without operator intervention."""

    code = "store_error"


class StoreUnavailable(StoreError):
    """The store is locked, full or unreachable. A retry may succeed."""

    code = "store_unavailable"


class LockTimeoutError(StoreUnavailable):
    """A lock was not acquired within the lock timeout, so nothing was written."""

    accounts: frozenset[str] = frozenset()  # the blocked accounts, if known


class CommitInDoubt(StoreUnavailable):
    """The connection was lost before the commit was acknowledged, so the transaction may have committed."""

    code = "commit_in_doubt"


class OutboxUnavailable(StoreUnavailable):
    """The application's database is unavailable, as opposed to hookctl's store."""

    code = "outbox_unavailable"


class VerificationError(HookctlError):
    """A received webhook has an invalid signature, or a timestamp outside the tolerance."""

    code = "not_verified"


def parse_field[T](field: str, parse: Callable[..., T], *arguments: Any) -> T:
    """Return `parse(*arguments)`, setting `field` on any HookctlError that does not already name one."""
    try:
        return parse(*arguments)
    except HookctlError as error:
        error.field = error.field or field
        raise


def make_read_error(source: object, error: OSError) -> InvalidInput:
    return InvalidInput(f"cannot read {source}: {error.strerror}", "check the path and its permissions")
