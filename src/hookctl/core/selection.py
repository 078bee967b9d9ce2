"""Define the store's query for events or deliveries."""

import msgspec

from hookctl.core.search_filters import DeliveryStatus


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """`EventFilters` or `DeliveryFilters`, with names, globs and times resolved."""

    ids: list[str] | None = None
    status: DeliveryStatus | None = None
    dead: bool = False
    waiting: bool = False  # pending or held
    endpoint: str | None = None
    event: str | None = None
    account: str | None = None
    types: list[str] | None = None
    resource: str | None = None
    status_code: int | None = None
    since: float | None = None
    until: float | None = None
