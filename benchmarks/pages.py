"""Time every page of the portal and the console, on a small and a large store."""

import json
import os
import subprocess
from contextlib import contextmanager
from functools import partial

import httpx
from bench import HOOKCTL_COMMAND, BenchmarkEnvironment, print_result, register_benchmark
from calls import format_label, make_route_case, prepare_request
from intake import start_server
from sweep import (
    NON_MATCHING_FILTER,
    SampleStore,
    print_summary,
    report_untimed_operations,
    time_cases,
    time_fastest_run,
)

from hookctl.web.portal.pages import ROUTES

ENDPOINT_COUNT = 21  # Each account then has 5% of the deliveries.
SEARCHES = [
    *({"status": status} for status in ("dead", "pending", "delivered", "cancelled")),
    *({}, {"cursor": "{delivery}"}, {"endpoint": "{endpoint}"}, {"q": "rare"}, {"until": "1d"}),
    *({"type": "invoice.paid"}, {"type": "rare.type"}),
]
# Mutating requests come last, so that the other requests read the unmodified store.
SHARED_ROUTES = [
    *(make_route_case("GET /deliveries", **search) for search in SEARCHES),
    *map(make_route_case, ("GET /", "GET /endpoints", "GET /endpoints/new", "GET /catalogue")),
    make_route_case("GET /catalogue/type", name="invoice.paid"),
    *(make_route_case(f"GET /endpoints/{{id}}{suffix}", id="{endpoint}") for suffix in ("", "/edit")),
    *(make_route_case(f"GET /deliveries/{{id}}{suffix}", id="{delivery}") for suffix in ("", "/body")),
    make_route_case("POST /endpoints/preview", {"account": "{account}", "filter": "{non_matching_filter}"}),
    *(make_route_case(f"POST /deliveries/{verb}", {"q": "{event}"}) for verb in ("count", "replay")),
    make_route_case("POST /deliveries/{id}/replay", id="{delivery}"),
    *(make_route_case(f"POST /deliveries/{{id}}/{verb}", id="{new_pending_delivery}") for verb in ("retry", "cancel")),
    make_route_case("POST /endpoints", {"url": "https://example.com", "account": "{account}"}),
    make_route_case("POST /endpoints/{id}", {"rate_limit": "9"}, id="{endpoint}"),
    *(
        make_route_case(f"POST /endpoints/{{id}}/{verb}", id="{new_endpoint}")
        for verb in ("test", "verify", "recover", "disable", "enable", "rotate", "expire", "delete")
    ),
]
OPERATOR_ROUTES = [
    *map(make_route_case, ("GET /overview", "GET /inbox")),
    *(make_route_case(name, id="{request}") for name in ("GET /inbox/{id}", "POST /inbox/{id}/replay")),
    make_route_case("POST /inbox/{id}/edit", {"body": "[]"}, id="{request}"),
]


def sign_in(link):
    base, _, token = link.strip().partition("#link=")
    client = httpx.Client(base_url=base, trust_env=False, timeout=60)
    session = client.post("sign-in", headers={"authorization": f"Bearer {token}"}).json()["session"]
    client.headers["authorization"] = f"Bearer {session}"
    client.base_url = f"{base}pages"
    return client


@contextmanager
def open_page_cases(delivery_count, postgres):
    """Yield a mapping from each page's label to a function that prepares its request."""
    with BenchmarkEnvironment(postgres=postgres) as bench:
        store = SampleStore(bench, ENDPOINT_COUNT, delivery_count)
        store.non_matching_filter = json.dumps(NON_MATCHING_FILTER)
        port = start_server(bench, *HOOKCTL_COMMAND, "serve", "--port")[1]
        ui = bench.start_process(*HOOKCTL_COMMAND, "ui", "--no-open", "--port", "0", stdout=subprocess.PIPE, text=True)
        customer = sign_in(bench.hooks.portal.link(account=store.account, public_url=f"http://localhost:{port}").url)
        operator = sign_in(ui.stdout.readline())
        # Send mutating requests as the operator, because a customer's are rate limited.
        requests = [("customer", customer, page) for page in SHARED_ROUTES if page[0].startswith("GET")]
        requests += [("operator", operator, page) for page in OPERATOR_ROUTES + SHARED_ROUTES]
        yield {
            f"{role}: {format_label(name, parameters)}": partial(
                prepare_request, store, client, name, form, parameters, "data"
            )
            for role, client, (name, form, parameters) in requests
        }


def time_interleaved(cases):
    """Return the minimum duration of each of `cases`. Interleave the runs, because the machine's speed drifts."""
    rounds = [[time_fastest_run(1, case) for case in cases] for _ in range(7)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def compare_store_sizes(postgres):
    with (
        open_page_cases(1000, postgres) as small_cases,
        open_page_cases(int(os.environ.get("DELIVERIES", 1_000_000)), postgres) as large_cases,
    ):
        results = time_cases({name: (small_cases[name], large_cases[name]) for name in large_cases}, time_interleaved)
    print_summary("a page of the large store", {name: large * 1e3 for name, (_, large) in results.items()}, "{:.1f} ms")
    ratios = {name: large / small for name, (small, large) in results.items()}
    print_summary("against the small store", ratios, "{:.2f} times")
    print_result(
        "  pages that take over twice as long", f"{sum(ratio > 2 for ratio in ratios.values())} of {len(ratios)}"
    )
    report_untimed_operations(
        [f"{route.method} {route.path}" for route in ROUTES], [page[0] for page in SHARED_ROUTES + OPERATOR_ROUTES]
    )


@register_benchmark
def measure_pages():
    """Time each page at 1,000,000 deliveries, against 1,000. DELIVERIES sets the size."""
    compare_store_sizes(postgres=False)


@register_benchmark
def measure_pages_postgres():
    """Run `pages` on PostgreSQL."""
    compare_store_sizes(postgres=True)
