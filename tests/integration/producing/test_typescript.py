"""A client generated from the OpenAPI document compiles without casts and calls the API."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.manual import find_code_blocks

# openapi-typescript requires TypeScript 5.
PACKAGES = ["openapi-typescript@7.13.0", "openapi-fetch@0.17.0", "typescript@5.9.3", "@types/node@26.6.13"]
TSC_OPTIONS = ["--strict", "--skipLibCheck", "--module", "nodenext", "--lib", "es2022"]


@pytest.mark.sqlite_only
def test_manual_client_compiles_in_strict_mode_and_runs(require_dependency, hooks, spawn, tmp_path):
    node, npm = (require_dependency(shutil.which(name), "Node.js and npm") for name in ("node", "npm"))
    token = hooks.tokens.create(all_accounts=True).token
    server = spawn("serve", "--host", "127.0.0.1", "--port", 0)

    def run_command(*command):
        env = os.environ | {"HOOKCTL_TOKEN": token}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    (tmp_path / "package.json").write_text('{"type": "module"}')
    run_command(npm, "install", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund", *PACKAGES)
    url = server.wait_for_url().rstrip("/")
    [example] = find_code_blocks("docs/producing.md", "ts")
    source = example.replace("http://localhost:8070", url) + Path(__file__).with_name("client.ts").read_text()
    (tmp_path / "main.ts").write_text(source)

    run_command(node, "node_modules/.bin/openapi-typescript", f"{url}/openapi.json", "-o", "hookctl.d.ts")
    run_command(node, "node_modules/.bin/tsc", *TSC_OPTIONS, "main.ts")
    event_id, result = run_command(node, "main.js").splitlines()

    result = json.loads(result)
    assert hooks.events.show(event_id).key == "inv_9:paid"
    assert result.pop("secret").startswith("whsec_") and "#" in result.pop("url")
    assert result == {"sequence": 1, "deliveries": [0, 1], "field": "type"}
