"""Print a Svix environment's endpoints, with their secrets, as a file for `hookctl apply`.

pip install svix
SVIX_AUTH_TOKEN=… python from_svix.py > endpoints.yaml      # SVIX_SERVER_URL too, if you host it yourself
"""

import json
import os
import sys
from functools import partial

from svix.api import ApplicationListOptions, EndpointListOptions, Svix, SvixOptions

svix = Svix(os.environ["SVIX_AUTH_TOKEN"], SvixOptions(server_url=os.environ.get("SVIX_SERVER_URL")))


def list_all_items(list_page, options):
    while True:
        page = list_page(options)
        yield from page.data
        if page.done:
            return
        options.iterator = page.iterator


entries = []
for app in list_all_items(svix.application.list, ApplicationListOptions(limit=250)):
    for endpoint in list_all_items(partial(svix.endpoint.list, app.id), EndpointListOptions(limit=250)):
        account = app.uid or app.id
        name = (endpoint.uid or endpoint.id).replace("ep_", "ep-", 1)
        headers = svix.endpoint.get_headers(app.id, endpoint.id)
        unsupported_features = {
            "it is disabled": endpoint.disabled,
            "it listens to channels": endpoint.channels,
            "it has a transformation": svix.endpoint.transformation.get(app.id, endpoint.id).enabled,
            f"Svix hides its headers {', '.join(headers.sensitive)}": headers.sensitive,
        }
        if reasons := [reason for reason, applies in unsupported_features.items() if applies]:
            print(f"Left out {account}/{name}: {'; '.join(reasons)}", file=sys.stderr)
            continue
        key = svix.endpoint.get_secret(app.id, endpoint.id).key
        entries.append(
            {
                "account": account,
                "name": name,
                "url": endpoint.url,
                "secret": key if "_" in key else f"whsec_{key}",
                "events": endpoint.event_types or ["*"],
                "headers": headers.headers,
                "rate_limit": endpoint.throttle_rate or 0,
                "scheme": "svix",
                "body": "data",
            }
        )

print(json.dumps({"endpoints": entries}, indent=2, ensure_ascii=False).replace("${", "$${"))  # JSON is YAML too
