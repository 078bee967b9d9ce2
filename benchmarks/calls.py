"""Time every Python method and HTTP route, as part of the `everything` benchmark."""

import asyncio
import inspect
from functools import partial, reduce

import httpx
from bench import HOOKCTL_COMMAND
from intake import start_server
from sweep import NON_MATCHING_FILTER, print_summary, report_untimed_operations, time_cases, time_in_milliseconds

from hookctl import Hookctl
from hookctl.core.errors import Conflict
from hookctl.core.events.event import ValidatedEvent
from hookctl.core.roles import Actor
from hookctl.web.api.app import create_app
from support.client_members import list_public_members

EVENT = {"type": "invoice.paid", "account": "{account}"}
SEARCHES = {
    "endpoints": [{}, {"account": "rare"}, {"cursor": "{endpoint}"}],
    "events": [
        *({}, {"cursor": "{rare_event}"}, {"account": "rare"}, {"type": "rare.type"}, {"type": "*.type"}),
        *({"resource": "rare"}, {"until": "1d"}, {"since": "1s"}),
    ],
    "deliveries": [
        *({"status": status} for status in ("pending", "held", "delivered", "failed", "cancelled")),
        *({"status_code": code} for code in (200, 204, 404, 418)),
        *({}, {"cursor": "{delivery}"}, {"type": "rare.type"}, {"type": "invoice.paid"}, {"dead": True}),
        *({"account": "rare"}, {"account": "{account}"}, {"endpoint": "rare"}, {"event": "{rare_event}"}),
        *({"resource": "rare"}, {"since": "1s"}, {"since": "1d"}, {"until": "1d"}),
    ],
}


def make_call_case(name, /, *args, **options):
    return name, args, options


METHODS = [
    *(make_call_case(f"{resource}.list", **search) for resource, searches in SEARCHES.items() for search in searches),
    *(
        make_call_case(f"{resource}.stream", limit=50)
        for resource in ("accounts", "deliveries", "endpoints", "events", "inbox")
    ),
    *(make_call_case(f"{resource}.list") for resource in ("accounts", "inbox", "tokens", "types")),
    *map(
        make_call_case,
        [
            "status",
            "check",
            "initialize_store",
            "close",
            "generate_key",
            "outbox_schema",
            "deliveries.backlog",
            "deliveries.count",
        ],
    ),
    *map(make_call_case, ["endpoints.names", "types.names", "types.export", "types.strict"]),
    *(
        make_call_case(f"endpoints.{verb}", "{endpoint}")
        for verb in ("show", "activity", "test", "verify", "disable", "enable")
    ),
    *(
        make_call_case(f"endpoints.{verb}", "{new_endpoint}")
        for verb in ("rotate_secret", "expire_secrets", "recover", "delete")
    ),
    make_call_case("endpoints.create", "{url}", account="spare"),
    make_call_case("endpoints.update", "{endpoint}", timeout=9),
    *(make_call_case(name, **EVENT) for name in ("emit", "aemit")),
    make_call_case("emit_many", [EVENT]),
    make_call_case("emit_each", [[ValidatedEvent("invoice.paid", b"{}", "nobody")]]),
    make_call_case("emit_file", "{directory}/one.jsonl"),
    make_call_case("events.show", "{event}"),
    make_call_case("events.preview", NON_MATCHING_FILTER, account="{account}"),
    make_call_case("events.send", "{event}", endpoint="{new_endpoint}"),
    make_call_case("events.send_in_batches", endpoint="{new_endpoint}", since="1m"),
    make_call_case("events.erase", account="{new_account}", resource="r", dry_run=True),
    *(make_call_case(f"deliveries.{verb}", "{delivery}") for verb in ("show", "request", "replay")),
    *(make_call_case(f"deliveries.{verb}", "{new_pending_delivery}") for verb in ("retry", "cancel")),
    make_call_case("deliveries.count", dead=True),
    make_call_case("deliveries.count", max_count=1000, type="rare.type"),
    make_call_case("deliveries.in_batches", "retry", endpoint="rare"),
    make_call_case("accounts.show", "{account}"),
    make_call_case("accounts.erase", "{new_account}", dry_run=True),
    *(make_call_case(f"inbox.{verb}", "{request}") for verb in ("show", "replay")),
    make_call_case("inbox.replay_edited", "{request}", b"[]"),
    make_call_case("tokens.create", account="spare"),
    make_call_case("tokens.look_up", ["{new_link}"]),
    make_call_case("tokens.revoke", "{new_token}"),
    *(make_call_case(f"portal.{verb}", account="{account}") for verb in ("link", "revoke")),
    make_call_case("portal.sign_in", "{new_link}"),
    *(make_call_case(f"portal.{verb}", "{new_session}") for verb in ("session", "sign_out")),
    *(make_call_case(f"types.{verb}", "invoice.paid") for verb in ("show", "example")),
    make_call_case("types.add", "spare.type"),
    make_call_case("types.remove", "{new_type}"),
    make_call_case("types.import_", "{directory}/types.yaml"),
    make_call_case("probe", "{url}", "{secret}"),
    make_call_case("outbox_forget", "{outbox}", dry_run=True),
    make_call_case("prune", "9d"),
    make_call_case("within", Actor()),
    *map(make_call_case, ("atomic", "with_short_lock_timeout")),
]
# These methods are timed through the command of the same name.
METHODS_TIMED_AS_COMMANDS = [
    "deliver",
    "listen",
    "apply",
    "export",
    "backup",
    "restore",
    "lift_sequences",
    "migrate",
    "encrypt",
]


def make_route_case(name, body=None, /, **parameters):
    """Describe a request. `parameters` fill the path's placeholders, and the remaining ones form the query string."""
    return name, body, parameters


ROUTES = [
    *(
        make_route_case(f"GET /webhooks/{resource}", **search)
        for resource, searches in SEARCHES.items()
        for search in searches
    ),
    *map(make_route_case, ("GET /health", "GET /openapi.json", "GET /webhooks/tokens", "GET /webhooks/types")),
    make_route_case("GET /webhooks/types/{name}", name="invoice.paid"),
    make_route_case("POST /webhooks/events", EVENT),
    make_route_case("POST /webhooks/events/batch", [EVENT]),
    make_route_case("GET /webhooks/events/{id}", id="{event}"),
    make_route_case("GET /webhooks/deliveries/{id}", id="{delivery}"),
    make_route_case("POST /webhooks/deliveries/{id}/replay", id="{delivery}"),
    *(
        make_route_case(f"POST /webhooks/deliveries/{{id}}/{verb}", id="{new_pending_delivery}")
        for verb in ("retry", "cancel")
    ),
    make_route_case("POST /webhooks/deliveries/replay", {"endpoint": "rare"}),
    make_route_case("POST /webhooks/endpoints", {"url": "https://example.com", "account": "spare", "challenge": False}),
    make_route_case("GET /webhooks/endpoints/{id}", id="{endpoint}"),
    make_route_case("PATCH /webhooks/endpoints/{id}", {"timeout": 9}, id="{endpoint}"),
    *(
        make_route_case(f"POST /webhooks/endpoints/{{id}}/{verb}", {}, id="{new_endpoint}")
        for verb in ("test", "verify", "recover", "rotate-secret")
    ),
    make_route_case("DELETE /webhooks/endpoints/{id}", id="{new_endpoint}"),
    make_route_case("POST /webhooks/tokens", {"account": "spare"}),
    make_route_case("DELETE /webhooks/tokens/{id}", id="{new_token}"),
    make_route_case("POST /webhooks/portal-links", {"account": "spare"}),
    make_route_case("DELETE /webhooks/accounts/{account}", account="{new_account}"),
]


def time_methods(store):
    def invoke_method(name, args, options):
        try:
            result = reduce(getattr, name.split("."), store.hooks)(*args, **options)
        except Conflict:
            if name != "endpoints.verify":  # The sink does not respond to challenges.
                raise
            return None
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def prepare_call(*case):
        return partial(invoke_method, *store.expand_placeholders(case))

    cases = {format_label(name, options): partial(prepare_call, name, args, options) for name, args, options in METHODS}
    print_summary("Python calls", time_cases(cases, time_in_milliseconds), "{:.1f} ms")
    methods = [
        name for name, service, _ in list_public_members() if callable(getattr(service, name.rpartition(".")[2]))
    ]
    report_untimed_operations(methods, [*METHODS_TIMED_AS_COMMANDS, *(name for name, _, _ in METHODS)])


def time_routes(store):
    server, port = start_server(store.bench, *HOOKCTL_COMMAND, "serve", "--port")
    headers = {"authorization": f"Bearer {store.hooks.tokens.create(all_accounts=True).token}"}
    with httpx.Client(base_url=f"http://localhost:{port}", headers=headers, trust_env=False, timeout=60) as api:
        cases = {
            format_label(name, parameters): partial(prepare_request, store, api, name, body, parameters)
            for name, body, parameters in ROUTES
        }
        print_summary("HTTP routes", time_cases(cases, time_in_milliseconds), "{:.1f} ms")
    server.kill()
    served_routes = [
        f"{method} {route.path_format}" for route in create_app(Hookctl()).routes for method in route.methods
    ]
    report_untimed_operations(served_routes, [name for name, _, _ in ROUTES])


def prepare_request(store, client, name, body, parameters, body_argument="json"):
    """Build the request, and return a function that sends it."""
    (method, path) = name.split()
    parameters = store.expand_placeholders(parameters)
    query = {parameter: value for parameter, value in parameters.items() if f"{{{parameter}}}" not in path}
    request = client.build_request(
        method, path.format(**parameters), params=query, **{body_argument: store.expand_placeholders(body)}
    )

    def send_request():
        response = client.send(request)
        assert response.is_success or (path.endswith("/verify") and response.status_code == 409), (name, response.text)

    return send_request


def format_label(name, options):
    option_labels = [f"{option}={value}" for option, value in options.items() if option != "id"]
    return " ".join([name.replace("/webhooks/", ""), *option_labels])
