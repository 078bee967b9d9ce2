"""Parsing and emitting event files with `emit --file`."""

import pytest

from support.sending import get_error_output

FIRST_EVENT = (
    '{"type": "invoice.paid", "data": {"t": "é\u2028", "p": 19.90}, "account": "acme", "resource": "r", "key": "k"}'
)
SECOND_EVENT = '{"type": "ping", "resource": null}'


def test_second_run_emits_only_events_without_idempotency_key(db, cli, tmp_path):
    for _ in range(2):
        cli("endpoints", "create", "http://127.0.0.1:9/", "--account", "acme")
    (file := tmp_path / "events.jsonl").write_text(f"{FIRST_EVENT}\n{SECOND_EVENT}\n{FIRST_EVENT}\n", "utf-8")

    summaries = [cli.run_json("emit", "--file", file), cli.run_json("emit", "--file", file, "--account", "acme")]

    assert [(summary["emitted"], summary["duplicates"], summary["deliveries"]) for summary in summaries] == [
        (2, 1, 2),
        (1, 2, 2),
    ]


@pytest.mark.parametrize("content", ["", "\n", "[ ]"])
def test_empty_file_emits_nothing(cli, content):
    assert cli.run_json("emit", "--file", "-", input=content)["emitted"] == 0


@pytest.mark.parametrize("layout", ["lines", "array"])
@pytest.mark.parametrize(
    ("invalid_line", "expected_text"),
    [
        ('{"type": "a", "resuorce": "r"}', "resuorce"),
        ('{"data": {}}', "type"),
        ('{"type": "a", "key": 7}', "key"),
        ('{"type": "a", "data": NaN}', "NaN}"),
        ('{"type": "a",}', '"a",}'),
        ("// exported today", "// exported"),
        ('{"type": "a", "data": 1, "key": "k"}', "'k'"),
    ],
)
def test_invalid_event_aborts_file_and_error_names_line(cli, layout, invalid_line, expected_text):
    lines = ['{"type": "a", "key": "k"}'] + ['{"type": "a"}'] * 898 + [invalid_line, '{"type": "a"}']
    content = "\n".join(lines) if layout == "lines" else "[" + ",\n".join(lines) + "]"

    output = get_error_output(cli("emit", "--file", "-", input=content, code=1))

    assert "line 900" in output and expected_text in output
    assert cli.run_json("events", "list") == []


def test_key_conflict_at_end_of_large_file_rolls_back_all_events(db, cli, hooks):
    hooks.emit("a", 1, key="k")

    cli("emit", "--file", "-", input='{"type": "a"}\n' * 2500 + '{"type": "a", "data": 2, "key": "k"}', code=1)

    assert hooks.emit("a").sequence == len(hooks.events.list()) == 2


def test_utf_16_file_or_stdin_is_accepted_unless_truncated(cli, tmp_path):
    (file := tmp_path / "events.jsonl").write_text(f"{SECOND_EVENT}\n" * 20_000, "utf-16")

    assert "UTF-16" in get_error_output(cli("emit", "--file", "-", input=file.read_bytes()[:-1], code=1))
    assert cli.run_json("events", "list") == []
    assert cli.run_json("emit", "--file", file)["emitted"] == 20_000
    assert cli.run_json("emit", "--file", "-", input=SECOND_EVENT.encode("utf-16"))["emitted"] == 1


@pytest.mark.parametrize("content", ['{"type": "é"}', '[{"type": "a", "data": "é"}]'])
def test_unsupported_encoding_is_rejected_with_hint(cli, content):
    assert "save it as UTF-8" in get_error_output(cli("emit", "--file", "-", input=content.encode("cp1252"), code=1))
