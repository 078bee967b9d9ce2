"""Sample data for an e-commerce platform: event types, event generators and mock receivers."""

import asyncio
from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

_PRODUCT_PRICES = {
    "Linen apron": 3400,
    "Cast iron pan": 5900,
    "Pour-over kettle": 7200,
    "Oak board": 4200,
    "Tea towel": 900,
}

JsonObject = dict[str, Any]

APPLICATION_PATH = "/app/webhooks"

_OK_RESPONSE = JSONResponse({"received": True})
_UNAVAILABLE_RESPONSE = JSONResponse({"error": "the database is busy; try again"}, 503)
_BAD_GATEWAY_RESPONSE = HTMLResponse("<html><body><h1>502 Bad Gateway</h1></body></html>", 502)
_UNAUTHORIZED_RESPONSE = JSONResponse({"error": "the signature does not match"}, 401)
_NOT_FOUND_RESPONSE = JSONResponse({"detail": "Not Found"}, 404)
_RATE_LIMITED_RESPONSE = JSONResponse({"error": "the hourly quota is used up"}, 429, {"retry-after": "3600"})
_GONE_RESPONSE = JSONResponse({"error": "this integration was removed"}, 410)
_RANDOM_FAILURE_RATE = 0.03


class SampleEventType(NamedTuple):
    description: str
    weight: int  # relative frequency
    generate: Callable[[Random], JsonObject]


def _generate_customer(random: Random) -> JsonObject:
    number = random.randrange(310, 330)
    return {"id": f"cus_{number}", "name": f"Customer {number}", "email": f"customer{number}@example.com"}


def _generate_order(random: Random) -> JsonObject:
    products = random.sample(sorted(_PRODUCT_PRICES), random.randint(1, 3))
    items: list[JsonObject] = [
        {"name": name, "quantity": random.randint(1, 3), "price": _PRODUCT_PRICES[name]} for name in products
    ]
    total = sum(item["quantity"] * item["price"] for item in items)
    return {
        "id": _generate_id("ord", random),
        "total": total,
        "currency": "EUR",
        "customer": _generate_customer(random),
        "items": items,
    }


def _generate_shipment(random: Random) -> JsonObject:
    carrier = random.choice(["DHL", "PostNL", "UPS"])
    return {
        "id": _generate_id("ord", random),
        "carrier": carrier,
        "tracking_number": f"JD{random.randrange(10**9, 10**10)}",
    }


def _generate_invoice(random: Random) -> JsonObject:
    total = random.randrange(1500, 48000, 50)
    return {
        "id": _generate_id("inv", random),
        "total": total,
        "currency": "EUR",
        "customer": _generate_customer(random),
    }


def _add_reason(generate: Callable[[Random], JsonObject], *reasons: str) -> Callable[[Random], JsonObject]:
    return lambda random: generate(random) | {"reason": random.choice(reasons)}


def _generate_id(prefix: str, random: Random) -> str:
    return f"{prefix}_{random.randrange(7000, 7400)}"


EVENT_TYPES = {
    "order.created": SampleEventType("A shopper placed an order.", 8, _generate_order),
    "order.shipped": SampleEventType("An order left the warehouse.", 5, _generate_shipment),
    "order.refunded": SampleEventType(
        "An order was paid back in full.", 1, _add_reason(_generate_order, "damaged", "wrong_size")
    ),
    "invoice.paid": SampleEventType("An invoice was settled.", 5, _generate_invoice),
    "invoice.payment_failed": SampleEventType(
        "A charge was declined.", 1, _add_reason(_generate_invoice, "card_expired", "no_funds")
    ),
    "customer.created": SampleEventType("A shopper opened an account.", 2, _generate_customer),
}
_FIELD_DESCRIPTIONS = {
    "carrier": "The shipping carrier.",
    "currency": "An ISO 4217 code.",
    "customer": "The shopper.",
    "email": "The address for receipts.",
    "id": "The immutable identifier.",
    "items": "The line items.",
    "name": "The display name.",
    "price": "The unit price in cents.",
    "quantity": "The number of units.",
    "reason": "The reason code.",
    "total": "The total in cents, including tax.",
    "tracking_number": "The carrier's tracking number.",
}


def generate_event(random: Random, account: str, type: str | None = None) -> JsonObject:
    """Return the keyword arguments of `emit` for a random event of `account`."""
    type = type or random.choices(list(EVENT_TYPES), [event_type.weight for event_type in EVENT_TYPES.values()])[0]
    data = EVENT_TYPES[type].generate(random)
    return {"type": type, "data": data, "account": account, "resource": data["id"]}


def infer_schema(example: object) -> JsonObject:
    if isinstance(example, dict):
        fields = {
            name: infer_schema(value) | {"description": _FIELD_DESCRIPTIONS[name]} for name, value in example.items()
        }
        return {"type": "object", "properties": fields, "required": list(fields)}
    if isinstance(example, list):
        return {"type": "array", "items": infer_schema(example[0])}
    return {"type": "integer" if isinstance(example, int) else "string"}


class SampleReceiver(NamedTuple):
    account: str
    name: str
    settings: Mapping[str, Any]
    failure_response: Response | None = None
    failure_hours_ago: tuple[float, float] = (0, 0)  # the start and end of the failure; an end of 0 means ongoing

    @property
    def path(self) -> str:
        return f"/{self.account}/{self.name}"


RECEIVERS = [
    SampleReceiver("acme", "production", {"headers": {"X-Api-Key": "sample"}}, _UNAUTHORIZED_RESPONSE, (15.5, 13.5)),
    SampleReceiver("acme", "warehouse", {"events": ["order.*"]}, _BAD_GATEWAY_RESPONSE, (5.5, 0)),
    SampleReceiver("acme", "accounting", {"events": ["invoice.*", "order.refunded"]}, _RATE_LIMITED_RESPONSE, (1.5, 0)),
    SampleReceiver("acme", "old-crm", {"events": ["customer.*", "invoice.paid"]}, _GONE_RESPONSE, (50, 0)),
    SampleReceiver("acme", "staging", {"events": ["order.*"]}, _NOT_FOUND_RESPONSE, (2.5, 0)),
    SampleReceiver(
        "acme", "large-orders", {"events": ["order.created"], "filter": {"data": {"total": {"$gte": 10000}}}}
    ),
    SampleReceiver("globex", "production", {}, _UNAVAILABLE_RESPONSE, (85, 80)),
    SampleReceiver("initech", "billing", {"events": ["invoice.*"]}),
    SampleReceiver("initech", "shipping", {"events": ["order.*"]}),
]


def create_receiver_app(get_hours_ago: Callable[[], float], random: Random) -> Starlette:
    """Create the mock receivers' app. `get_hours_ago` returns the offset of the sender's simulated clock."""

    def create_route(receiver: SampleReceiver) -> Route:
        async def handle_request(request: Request) -> Response:
            await request.body()
            failure_start, failure_end = receiver.failure_hours_ago
            # The user waits while the history is generated, so only live requests have realistic latency.
            await asyncio.sleep(random.uniform(0.004, 0.015) if get_hours_ago() else random.uniform(0.02, 0.15))
            if receiver.failure_response and failure_end <= get_hours_ago() <= failure_start:
                return receiver.failure_response
            return _UNAVAILABLE_RESPONSE if get_hours_ago() and random.random() < _RANDOM_FAILURE_RATE else _OK_RESPONSE

        return Route(receiver.path, handle_request, methods=["POST"])

    return Starlette(
        routes=[*map(create_route, RECEIVERS), Route(APPLICATION_PATH, _handle_forwarded_event, methods=["POST"])]
    )


async def _handle_forwarded_event(request: Request) -> Response:
    """Handle a forwarded event. Rejects `order.refunded`, so that the demo has a failed forward to inspect."""
    try:
        event = await request.json()
        type = event["type"]
        resource = event["data"]["id"]
    except ValueError, LookupError, TypeError:  # the body was edited before a replay
        return JSONResponse({"error": "expected JSON with a type and a data.id"}, 400)
    if type == "order.refunded":
        return JSONResponse({"error": f"there is no handler for {type}"}, 422)
    return JSONResponse({"handled": type, "id": resource})
