"""Implement `hooks.inbox`."""

import builtins
from collections.abc import Iterator
from functools import partial
from itertools import batched

from hookctl.client.context import ClientContext
from hookctl.client.operation import deny_by_default, operation
from hookctl.client.paging import paginate
from hookctl.core.errors import InvalidInput, NotFound, TooLarge, UsageError
from hookctl.core.inbox import InboxDetail, InboxItem, InboxStatus
from hookctl.core.limits import MAX_BODY_BYTES
lazy from hookctl.store.inbox import requests

_REPLAY_BATCH_SIZE = 1000


@deny_by_default
class Inbox:
    """Inspect and replay received requests. A reference is a request id or a webhook id, or it raises `NotFound`."""

    def __init__(self, context: ClientContext) -> None:
        self._context = context

    @operation(retry_safe=True)
    def list(
        self, *, status: InboxStatus | None = None, limit: int = 50, cursor: str | None = None
    ) -> builtins.list[InboxItem]:
        """Return up to `limit` requests (0 for all) with `status`, newest first, after the id `cursor`."""
        return list(self.stream(status=status, limit=limit, cursor=cursor))

    @operation(retry_safe=True)
    def stream(
        self, *, status: InboxStatus | None = None, limit: int = 0, cursor: str | None = None
    ) -> Iterator[InboxItem]:
        """Iterate over the result of `list` for `status`, `limit` and `cursor`, in constant memory."""
        return paginate(partial(requests.fetch_page, self._context.db, status), limit, cursor)

    @operation(retry_safe=True)
    def show(self, reference: str) -> InboxDetail:
        """Return the newest request that matches `reference`."""
        if request := requests.get_request(self._context.db, self._resolve_reference(reference)[-1]):
            return request
        raise _create_not_found_error(reference)

    @operation(audit="inbox.replayed")
    def replay(self, *references: str, failed: bool = False) -> builtins.list[InboxItem]:
        """Queue all requests that match `references`, or all `failed` ones, to be forwarded again, and return them.

        Raise `UsageError` unless exactly one of the two is given.
        """
        if bool(references) == failed:
            raise UsageError("replay takes either ids or all that failed", code="requests_unclear")
        explicit_ids = dict.fromkeys(
            request_id for reference in references for request_id in self._resolve_reference(reference)
        )
        request_ids = (item.id for item in self.stream(status="failed")) if failed else iter(explicit_ids)
        replayed_items = []
        for batch in batched(request_ids, _REPLAY_BATCH_SIZE, strict=False):
            replayed_items += requests.replay_requests(self._context.db, list(batch))
        return replayed_items

    @operation(retry_safe=True, audit="inbox.replayed")
    def replay_edited(self, reference: str, body: bytes) -> InboxItem:
        """Store and return a copy of `reference` with `body` and a new webhook id, for a listener to sign and forward.

        If the listener cannot sign it, the copy fails with the reason in `last_error`. Raise `InvalidInput` if `body`
        is not bytes or exceeds 32 MiB.
        """
        if not isinstance(body, bytes):
            raise InvalidInput("the body must be bytes", field="body")
        if len(body) > MAX_BODY_BYTES:
            raise TooLarge("the body is over the limit of 32 MiB", field="body")
        if copied_item := requests.copy_request(self._context.db, self._resolve_reference(reference)[-1], body):
            return copied_item
        raise _create_not_found_error(reference)

    def _resolve_reference(self, reference: str) -> builtins.list[str]:
        if request_ids := requests.find_request_ids(self._context.db, reference):
            return request_ids
        raise _create_not_found_error(reference)


def _create_not_found_error(reference: str) -> NotFound:
    return NotFound(f"the inbox has no request {reference!r}", code="request_not_found")
