"""`hookctl serve`."""

import os
import sys
from contextlib import closing
from functools import partial
from typing import Annotated

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.options import declare_flag, declare_option
from hookctl.cli.sender import SenderOptions, run_sender
from hookctl.core.errors import UsageError
from hookctl.core.limits import CustomerLimits
lazy from hookctl.cli.display import worker_log
lazy from hookctl.cli.settings import read_settings
lazy from hookctl.net.loop import tune_garbage_collector
lazy from hookctl.web.portal.site import PortalConfig
lazy from hookctl.web.serving import ServerProcesses, run_api_server

app = create_typer_app()


@register_command(app, "serve", "hookctl tokens create --all-accounts\nhookctl serve --deliver")
def serve_http(
    context: CommandContext,
    port: options.Port = 8070,
    host: options.Host = "localhost",
    deliver: Annotated[bool, declare_flag("--deliver", "Send deliveries too, as `deliver --watch` does.")] = False,
    allow_network: Annotated[
        list[str] | None,
        declare_option(
            "CIDR|private", "Exempt these addresses from SSRF protection for endpoints created here. Repeatable."
        ),
    ] = None,
    max_endpoints: Annotated[
        int, declare_option("N", "The maximum number of endpoints per customer.", min=0)
    ] = CustomerLimits().endpoints,
    challenge: Annotated[
        bool, declare_flag("--challenge", "Require each customer URL to pass the ownership challenge.")
    ] = False,
    default_scheme: Annotated[
        str | None, declare_option("NAME|FILE", "The default signature scheme for endpoints created here.")
    ] = None,
    default_body: Annotated[
        str | None, declare_option("NAME|JSON|@FILE", "The default body format for endpoints created here.")
    ] = None,
    public_url: options.PublicUrl = None,
    brand_name: Annotated[str | None, declare_option("NAME", "The brand name on the portal's pages.")] = None,
    brand_logo: Annotated[str | None, declare_option("FILE", "The portal's logo: SVG, PNG, WebP or JPEG.")] = None,
    brand_color: Annotated[str | None, declare_option("HEX", "The portal's accent colour, such as '#0a7d55'.")] = None,
    frame_origin: Annotated[
        list[str] | None,
        declare_option("ORIGIN", "Allow this origin, or https://*.DOMAIN, to embed the portal. Repeatable."),
    ] = None,
    *,
    sender: SenderOptions,
) -> None:
    """Serve the HTTP API and the customer portal.

    The API requires a token, except for /health and /openapi.json, and the portal requires a sign-in link. The
    server uses plain HTTP, so put a TLS proxy in front of it unless it listens on loopback. --workers N runs N
    server processes on the port, and with --deliver also N delivery workers. --timeout and the options after it
    require --deliver.
    """
    # `serve` and `deliver` often share an environment, so values from environment variables are not an error.
    outbox = os.environ.get("HOOKCTL_OUTBOX") or None
    if not deliver and sender != SenderOptions(workers=sender.workers, proxy=sender.proxy, outbox=outbox):
        raise UsageError("--timeout and the options after it apply only to the sender", "add --deliver")
    defaults = read_settings({"scheme": default_scheme, "body": default_body})
    site = PortalConfig(brand_name, brand_logo, brand_color, frame_origin or ())
    processes = None
    if sender.workers > 1 and sys.platform != "win32":  # a child cannot inherit a socket there
        # A new context has no open client, so it can be pickled.
        processes = ServerProcesses(sender.workers, CommandContext(context.db, json=context.json).open_for_server)
    log = worker_log.JsonLog(stderr=False) if context.json else worker_log.WatchLog()
    with (
        context.trap_stop_signals() as stop,
        closing(log),
        tune_garbage_collector(),
        context.open_for_server() as hooks,
    ):
        run_background_sender = (
            partial(run_sender, context, sender, log.report_events, stop, watch=True) if deliver else None
        )
        limits = CustomerLimits(endpoints=max_endpoints, challenge=challenge)
        networks = allow_network or []
        run_api_server(
            hooks,
            host,
            port,
            networks,
            limits=limits,
            defaults=defaults,
            public_url=public_url,
            site=site,
            processes=processes,
            sender=run_background_sender,
            report=log.report_events,
            stop=stop,
        )
