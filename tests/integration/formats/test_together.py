"""A scheme, a template and OAuth2 on one endpoint, created through the API in an encrypted store."""

import hmac

import httpx

from hookctl import Hookctl
from support.network import wait_for_value
from support.receiver import Receiver, Response
from support.sending import is_signed_with


def test_both_signatures_cover_rendered_template_and_credentials_are_masked(db, cli, spawn, receiver, monkeypatch):
    monkeypatch.setenv("HOOKCTL_KEY", Hookctl().generate_key())
    token = cli.run_json("tokens", "create", "--account=acme")["token"]
    defaults = ("--default-scheme", "github", "--default-body", '{"n": "{data.n}", "say": "<{data.say}>"}')
    server = spawn("serve", "--port", 0, "--deliver", "--allow-network", "127.0.0.0/8", *defaults)
    api = httpx.Client(base_url=server.wait_for_url(), headers={"authorization": f"Bearer {token}"}, trust_env=False)
    receiver.set_responses(401, lambda request: Response(body=request.headers["authorization"].encode()))

    with api, Receiver() as token_server:
        token_server.set_responses(Response(body=b'{"access_token": "sesame-token"}'))
        client = {"token_url": token_server.url, "client_id": "me", "client_secret": "sesame-client"}
        endpoint = {"url": receiver.url, "secret": "sesame é", "oauth2": client}
        created = api.post("/webhooks/endpoints", json=endpoint).json()
        [delivery] = cli.run_json("emit", "a.b", "--account=acme", "--data", r'{"n": 1.50, "say": "\",\"n"}')[
            "deliveries"
        ]
        wait_for_value(lambda: api.get(f"/webhooks/deliveries/{delivery}").json()["status"], "delivered")
        api_output = api.get(f"/webhooks/deliveries/{delivery}").text + api.get("/webhooks/endpoints").text
    process = server.stop()

    assert len(receiver.requests) == len(token_server.requests) == 2
    for request in receiver.requests:
        assert request.body == rb'{"n":1.50,"say":"<\",\"n>"}' and is_signed_with(request, created["standard_secret"])
        signature = hmac.new("sesame é".encode(), request.body, "sha256").hexdigest()
        assert request.headers["x-hub-signature-256"] == f"sha256={signature}"
    assert "Bearer ***" in api_output and "sesame" not in api_output + process.out + process.err + cli("export").stdout
