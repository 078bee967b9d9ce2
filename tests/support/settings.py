"""For each setting, a value that is not its default, as JSON would give it. A new setting needs a line here."""

import trustme

URL = "https://example.com"
SAMPLES = {
    "name": "other",
    "url": f"{URL}/other",
    "headers": {"X-A": "b"},
    "oauth2": {"token_url": f"{URL}/token?v=2", "client_id": "me", "client_secret": "open-sesame", "scope": "a b"},
    "events": ["a.*", "b"],
    "filter": {"data": {"total": {"$gte": 100}}},
    "body": {"total": "{data.total}"},
    "scheme": {"content": "{body}", "headers": {"Acme-Signature": "{signature}"}},
    "challenge": True,
    "timeout": "3s",
    "retry_schedule": ["1s", "2m"],
    "disable_after": "7m",
    "concurrency": 17,
    "rate_limit": 2.5,
    "locked": ["events", "url"],
    "allow_network": ["10.0.0.0/8"],
    "ca_file": "ca.pem",
    "client_cert": "cert.pem",
    "client_key": "key.pem",
}
# The settings that each setting depends on.
PREREQUISITES = {"client_key": {"client_cert": "cert.pem"}}


def write_sample_files(directory):
    authority = trustme.CA()
    client = authority.issue_cert("sender.test")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    client.private_key_and_cert_chain_pem.write_to_path(directory / "cert.pem")
    client.private_key_pem.write_to_path(directory / "key.pem")
