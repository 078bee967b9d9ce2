"""Commands decode UTF-16 and UTF-32 input files, but sign a body's raw bytes."""

import json

import pytest

import hookctl
from support.header_text import format_headers
from support.listener import SECRET


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_utf_16_and_utf_32_text_is_decoded_and_body_is_signed_unchanged(cli, tmp_path, receiver, encoding):
    def write_encoded_file(name, text):
        (tmp_path / name).write_bytes(f"\ufeff{text}\r\n".encode(encoding))
        return tmp_path / name

    data_file = write_encoded_file("data", '{"note": "żółć 🙂"}')
    secret = write_encoded_file("secret", SECRET).read_bytes()

    headers = cli.run_json("sign", data_file, "--secret", "-", input=secret)
    hookctl.verify(data_file.read_bytes(), headers, SECRET)
    for text in (format_headers(headers), json.dumps(headers)):
        cli("verify", data_file, "--secret", SECRET, "--headers", write_encoded_file("headers", text))
    for source in (f"@{data_file}", "-"):
        event = cli.run_json("emit", "note.made", "--data", source, input=data_file.read_bytes())
        assert "żółć 🙂" in cli("events", "show", event["id"]).stdout
    cli("probe", receiver.url, "--secret", SECRET, "--data", f"@{data_file}", code=1)
    assert receiver.requests[0].json["data"] == {"note": "żółć 🙂"}
