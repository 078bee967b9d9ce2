"""`hookctl listen`."""

from contextlib import closing
from typing import Annotated

from hookctl.cli import options
from hookctl.cli.command import create_typer_app, register_command
from hookctl.cli.context import CommandContext
from hookctl.cli.options import declare_option
from hookctl.core.errors import HookctlError, UsageError
lazy from hookctl.cli.display.listener_log import ListenerLog
lazy from hookctl.client.deadline import stop_after_timeout
lazy from hookctl.core.deliveries.outcome import DEFAULT_SCHEDULE
lazy from hookctl.net.loop import tune_garbage_collector

app = create_typer_app()


@register_command(app, "listen", "hookctl listen --forward http://localhost:3000/webhooks")
def run_listener(
    context: CommandContext,
    port: options.Port = 8080,
    host: options.Host = "localhost",
    secret: options.Secrets = None,
    scheme: options.Scheme = "standard",
    endpoint_id: options.EndpointId = None,
    tolerance: options.Tolerance = "5m",
    public_url: Annotated[
        str | None, declare_option("URL", "The public URL that senders use, which Twilio signatures cover.")
    ] = None,
    respond: Annotated[
        str, declare_option("CODES", "The status codes for successive verified requests; the last one repeats.")
    ] = "200",
    delay: Annotated[str, declare_option("DURATION", "Wait this long before responding.")] = "0s",
    forward: Annotated[
        str | None, declare_option("URL", "Forward accepted requests to this URL after responding, with retries.")
    ] = None,
    retry_schedule: Annotated[
        str | None, declare_option("WAITS", "The backoff delays for --forward. [default: the same as for endpoints]")
    ] = None,
    ca_file: Annotated[
        str | None, declare_option("FILE", "With --forward, trust only these certificate authorities.")
    ] = None,
    count: Annotated[int | None, declare_option("N", "Exit after accepting this many requests.", min=1)] = None,
    timeout: Annotated[str | None, declare_option("DURATION", "Exit with code 1 after this long.")] = None,
) -> None:
    """Receive, verify, store and print webhooks.

    Without --secret, it uses the secrets of the store's endpoints whose URLs point to this listener. It never
    accepts a request that it cannot verify.
    """
    if not all(code.strip().isdecimal() for code in respond.split(",")):
        raise UsageError("--respond takes status codes, such as 500,500,200")
    secrets = options.read_secrets(secret)
    log = ListenerLog(json=context.json, from_store=not secrets)
    with (
        context.trap_stop_signals() as stop,
        stop_after_timeout(timeout, stop) as expired,
        closing(log),
        tune_garbage_collector(),
    ):
        verdicts = context.hooks.listen(
            host=host,
            port=port,
            secret=secrets or None,
            scheme=options.read_scheme(scheme),
            endpoint_id=endpoint_id,
            tolerance=tolerance,
            public_url=public_url,
            respond=[int(code) for code in respond.split(",")],
            delay=delay,
            forward=forward,
            retry_schedule=DEFAULT_SCHEDULE if retry_schedule is None else retry_schedule,
            ca_file=ca_file,
            count=count,
            report=log.report_event,
            flush=log.flush,
            stop=stop,
        )
    accepted = verdicts["accepted"]
    if expired.is_set() and (count is None or accepted < count):
        raise HookctlError(f"--timeout expired with {accepted}{f' of {count}' if count else ''} accepted")
