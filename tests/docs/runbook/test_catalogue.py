import shutil

import yaml

from support.manual import ROOT


def test_runbook_imports_lists_and_exports_event_types(run_runbook_block, hooks):
    hooks.types.add("retired")
    shutil.copy(ROOT / "tests/integration/catalogue/shop.yaml", "openapi.yaml")

    _, list_result, export_result = run_runbook_block("What events are there?")

    names = ["category.moved", "file.uploaded", "order.paid", "ping"]
    assert [line.split("\t")[0] for line in list_result.stdout.splitlines()] == names
    assert list(yaml.safe_load(export_result.stdout)["webhooks"]) == names
