"""`HookctlError.location` identifies the invalid part of the input."""

import io
import pickle

import pytest

from hookctl import HookctlError

VALID_EVENT = {"type": "a.b"}


def capture_error(function, *args, **options):
    with pytest.raises(HookctlError) as raised:
        function(*args, **options)
    return raised.value


def test_single_event_error_has_no_location(hooks):
    assert capture_error(hooks.emit, "").location == ()


@pytest.mark.parametrize("invalid_event", [{"type": ""}, {"type": "c.d", "key": "used"}], ids=["type", "key"])
def test_emit_many_numbers_events_from_1(hooks, invalid_event):
    hooks.emit("a.b", key="used")

    error = capture_error(hooks.emit_many, [VALID_EVENT, VALID_EVENT, invalid_event])

    assert error.location == (("event", 3),)
    assert error.cause.startswith("event 3: ")
    assert pickle.loads(pickle.dumps(error)).location == error.location


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "invalid_line",
    [b"{", b'{"type": "", "data": 1}', b'{"type": "c.d", "key": "used", "data": 1}'],
    ids=["syntax", "type", "key"],
)
def test_emit_file_counts_blank_lines(hooks, invalid_line):
    hooks.emit("a.b", key="used")

    error = capture_error(hooks.emit_file, io.BytesIO(b'{"type": "a.b", "data": 1}\n\n' + invalid_line))

    assert error.location == (("line", 3),)


@pytest.mark.sqlite_only
def test_schema_mismatch_location_is_event_number(hooks):
    hooks.types.add("a.b", schema={"type": "object"})
    hooks.types.strict(True)

    error = capture_error(hooks.emit_many, [VALID_EVENT, {"type": "a.b", "data": 1}])

    assert error.location == (("event", 2),)


@pytest.mark.sqlite_only
def test_nested_setting_location_is_setting_name(hooks, receiver):
    oauth2 = {"token_url": "not a URL", "client_id": "client", "client_secret": "open-sesame"}

    error = capture_error(hooks.endpoints.create, receiver.url, oauth2=oauth2)

    assert (error.field, error.location) == ("oauth2", (("name", "token_url"),))
