"""Payload validation, and the exact bytes of the request body."""

import re
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from hookctl import InvalidInput
from support.sending import deliver_event, get_error_output

MIB = 1024 * 1024


def extract_raw_data(request):
    return request.body.partition(b',"data":')[2][:-1]


@pytest.mark.sqlite_only
def test_envelope_has_fixed_field_order_and_omits_idempotency_key(timed_hooks, clock, receiver):
    clock.now = datetime(2027, 1, 2, 12, tzinfo=UTC).timestamp()
    timed_hooks.endpoints.create(receiver.url, account="acme")

    first_id = deliver_event(timed_hooks, data={"total": 4200}, account="acme", resource="inv_7", key="private").event
    second_id = deliver_event(timed_hooks, account="acme").event

    common_fields = '"type":"invoice.paid","timestamp":"2027-01-02T12:00:00.000Z","account":"acme"'
    assert [request.body.decode() for request in receiver.requests] == [
        f'{{"id":"{first_id}",{common_fields},"sequence":1,"resource":"inv_7","data":{{"total":4200}}}}',
        f'{{"id":"{second_id}",{common_fields},"sequence":2,"data":{{}}}}',
    ]


def test_number_precision_key_order_and_escapes_are_preserved(db, cli, receiver):
    payloads = [
        '{"n":18446744073709551617,"d":0.12345678901234567890123,"p":19.90,"e":1E+400,"z":-0.0}',
        '{"z":1,"a":2,"10":3,"2":4,"z":5}',
        r'{"s":"a\u0000b","t":"\u00e9é\/ \ud83d\ude42🙂\u2028"}',
        *("null", "[]", '"text"', "9" * 5000),
    ]
    cli("endpoints", "create", receiver.url, "--concurrency", 1)
    for data in payloads:
        cli("emit", "a", "--data", " " + data.replace(",", " ,\n\t"))
    cli("emit", "--file", "-", input="\n".join(f'{{"type":"a","data":{data}}}' for data in payloads))
    cli("emit", "--file", "-", input="[" + ",".join(f'{{"type":"a","data":{data}}}' for data in payloads) + "]")

    cli("deliver")

    assert [extract_raw_data(request).decode() for request in receiver.requests] == payloads * 3


@pytest.mark.sqlite_only
def test_stdin_is_decoded_as_utf_8_regardless_of_locale(hooks, receiver, spawn, tmp_path):
    secret = hooks.endpoints.create(receiver.url).secret
    (tmp_path / "data").write_text('{"t":"żółć 🙂"}', "utf-8")
    ascii_environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    with (tmp_path / "data").open() as stdin:
        spawn("emit", "a", "--data", "-", stdin=stdin, env=ascii_environment).wait_for_exit()
    hooks.deliver()

    [request] = receiver.requests
    assert extract_raw_data(request) == '{"t":"żółć 🙂"}'.encode()
    assert Webhook(secret).verify(request.body, dict(request.headers))
    assert '{"t":"' in spawn("events", "show", request.json["id"], env=ascii_environment).wait_for_exit().out


@pytest.mark.parametrize(
    "data",
    [
        *(b'{"x":NaN}', b"[Infinity]", b"[01]", b"[1.]", b"[1,]", b"{} {}", b"", b"{'a':1}", b'{"a":1} // note'),
        *(rb'{"s":"\ud83d"}', rb'"\x41"', b'"a\nb"', b'"a\x00b"', b'"caf\xe9"', b'"\xed\xa0\xbd"'),
    ],
)
def test_invalid_json_is_rejected_with_hint(cli, data):
    assert "hint:" in get_error_output(cli("emit", "a", "--data", "-", input=data, code=1))


@pytest.mark.parametrize(
    ("data", "expected_pattern"), [("\n", "it is empty"), ('{\n  "total": 1,\n  "rate": NaN\n}', "NaN.*, on line 3")]
)
def test_invalid_json_error_reports_cause_and_line(cli, data, expected_pattern):
    assert re.search(expected_pattern, cli("emit", "a", "--data", "-", input=data, code=1).stderr.splitlines()[0])


@pytest.mark.sqlite_only
def test_data_file_with_bom_and_crlf_is_accepted(cli, hooks, tmp_path):
    (tmp_path / "data.json").write_bytes('\ufeff{\r\n  "t": "é"\r\n}\r\n'.encode())

    event = cli.run_json("emit", "a", "--data", f"@{tmp_path / 'data.json'}")

    assert bytes(hooks.events.show(event["id"]).data) == '{"t":"é"}'.encode()


def test_data_size_is_limited_to_4_mib(hooks, receiver):
    hooks.endpoints.create(receiver.url)
    text = "é" * (2 * MIB - 1)

    assert deliver_event(hooks, data=text).status == "delivered"

    assert receiver.requests[0].json["data"] == text
    with pytest.raises(InvalidInput, match="4 MiB"):
        hooks.emit("a", text + "x")


def test_data_nesting_is_limited_to_200_levels(cli):
    cli("emit", "a", "--data", "[" * 200 + '"[[[\\"{{{"' + "]" * 200)

    for depth in 201, 100_000:
        data = "[" * depth + "]" * depth
        assert "200 deep" in get_error_output(cli("emit", "a", "--data", "-", input=data, code=1))
        for layout in "{}", "[{}]":
            content = layout.format(f'{{"type":"a","data":{data}}}')
            assert "200 deep" in get_error_output(cli("emit", "--file", "-", input=content, code=1))
