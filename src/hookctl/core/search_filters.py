"""Declare the event and delivery filters. The client's keywords, the options and the API derive from them.

The command line imports this module at start-up, so it must not import msgspec or the records.
"""

from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from hookctl.core.times import TimeInput

DeliveryStatus = Literal["pending", "held", "delivered", "failed", "abandoned", "cancelled"]
MAX_STATUS_CODE = 999


class FilterSpec(NamedTuple):
    """The external form of one filter."""

    metavar: str  # the value's placeholder in `--help`
    description: str
    value_type: Any = str  # on the command line and in HTTP; `bool` is a flag that defaults to false
    max_value: int | None = None  # for an integer, whose minimum is then 0


class EventFilters(TypedDict, total=False):
    account: Annotated[str | None, FilterSpec("ACCOUNT", "Select only this account.")]
    type: Annotated[str | None, FilterSpec("TYPE", "Select only this event type, or a glob such as 'order.*'.")]
    resource: Annotated[str | None, FilterSpec("ID", "Select only events about this resource.")]
    since: Annotated[
        TimeInput | None, FilterSpec("TIME", "The start time: 2h, 2027-01-31, or a timestamp. The default zone is UTC.")
    ]
    until: Annotated[TimeInput | None, FilterSpec("TIME", "The end time, in the same formats as the start time.")]


class DeliveryFilters(EventFilters, total=False):
    status: Annotated[
        DeliveryStatus | None,
        FilterSpec(
            "STATUS",
            "Select only this status: pending, held, delivered, failed, abandoned or cancelled.",
            DeliveryStatus,
        ),
    ]
    dead: Annotated[
        bool, FilterSpec("", "Select only dead letters: failed or abandoned, and not replayed since.", bool)
    ]
    endpoint: Annotated[str | None, FilterSpec("ENDPOINT", "Select only this endpoint.")]
    event: Annotated[str | None, FilterSpec("EVENT", "Select only this event.")]
    status_code: Annotated[
        int | None,
        FilterSpec("CODE", "Select only deliveries whose last response had this status code.", int, MAX_STATUS_CODE),
    ]


def get_filter_specs(filters_type: type) -> dict[str, FilterSpec]:
    """Return the filters of `EventFilters` or `DeliveryFilters` by name, in declaration order."""
    return {name: annotation.__metadata__[0] for name, annotation in filters_type.__annotations__.items()}
