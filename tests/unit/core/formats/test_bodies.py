"""Body rendering, compared with a reference implementation and tested on adversarial payloads."""

import html
import json
import re
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookctl import InvalidInput
from hookctl.core.events import payload
from hookctl.core.events.event import ValidatedEvent, build_envelope
from hookctl.core.formats import bodies

SPECIAL_STRINGS = [
    '"',
    "\\",
    '","x":"',
    "{data}",
    "}}",
    "\n",
    "```",
    "<!channel>",
    "@everyone",
    "<http://a.b|c>",
    "&",
    "🙂",
]
TEXTS = st.lists(st.sampled_from(SPECIAL_STRINGS) | st.text(max_size=4), max_size=5).map("".join)
NAMES = st.sampled_from(["a", "b", "é ü"])


def build_json_strategy(leaves):
    return st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES | TEXTS, inner, max_size=4),
        max_leaves=10,
    )


DATA = st.dictionaries(NAMES, build_json_strategy(TEXTS | st.just("long " * 1000)), min_size=1) | build_json_strategy(
    TEXTS
)
PATHS = st.sampled_from(["id", "sequence", "resource"]) | st.lists(NAMES, max_size=3).map(
    lambda names: ".".join(["data", *names])
)
FRAGMENTS = PATHS.map("{{{}}}".format) | TEXTS.map(lambda text: text.replace("{", "{{").replace("}", "}}"))
TEMPLATES = st.lists(
    build_json_strategy(st.lists(FRAGMENTS, min_size=1, max_size=3).map("".join)), min_size=1, max_size=3
)


def build_sample_envelope(data, type="a.b", account="acme", resource=None):
    validated_event = ValidatedEvent(type, payload.to_json(data), account, resource)
    return build_envelope(validated_event, "evt_1", 7, "2026-01-02T03:04:05.000Z")


def render_body(body, data, **labels):
    body_format = bodies.load_body_format(bodies.parse_body_setting(body))
    event = build_sample_envelope(data, **labels)
    rendered = body_format.render(event)
    assert len(rendered) <= body_format.estimate_size(len(event))
    return rendered


def render_reference(template, event):
    def resolve_path(path):
        value = event
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def replace_placeholder(match):
        if not match[1]:
            return match[0][0]
        if (value := resolve_path(match[1])) is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))

    if isinstance(template, dict):
        return {key: render_reference(child, event) for key, child in template.items()}
    if isinstance(template, list):
        return [render_reference(child, event) for child in template]
    if not isinstance(template, str):
        return template
    if re.fullmatch(r"\{[^{}]+\}", template):
        return resolve_path(template[1:-1])
    return re.sub(r"\{\{|\}\}|\{([^{}]+)\}", replace_placeholder, template)


@given(TEMPLATES, DATA, st.none() | TEXTS)
def test_rendering_matches_reference_implementation(template, data, resource):
    event = json.loads(build_sample_envelope(data, resource=resource))
    assert json.loads(render_body(template, data, resource=resource)) == render_reference(template, event)


@given(TEXTS)
def test_interpolated_text_cannot_inject_json(text):
    rendered = render_body({"whole": "{data.a}", "within": "<{data.a}>"}, {"a": text})
    assert json.loads(rendered, object_pairs_hook=list) == [("whole", text), ("within", f"<{text}>")]


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (b'"a":19.90', b"19.90"),
        (b'"a":1e999', b"1e999"),
        (b'"a":' + b"9" * 5000, b"9" * 5000),
        (b'"a":1,"a":2', b"2"),
        (b'"\\u0061":1', b"1"),
        (b'"a":' + b"[" * 199 + b"]" * 199, b"[" * 199 + b"]" * 199),
    ],
    ids=["digits", "overflow", "long", "repeated", "escaped", "deep"],
)
def test_edge_case_json_values_are_copied_verbatim(members, expected, padding):
    data = b'{%s,"z":"%s"}' % (members, b"z" * padding)
    assert render_body('[1.50,"{data.a}","={data.a}","{data.a.b}"]', data) == b'[1.50,%s,"=%s",null]' % (
        expected,
        expected,
    )
    for name in "data", "slack", "discord", "cloudevents":
        json.loads(render_body(name, data), parse_int=str)


@pytest.mark.parametrize("surrogate", [rb"\ud800", rb"\udc00", rb"\ud800\u0041", rb"\udc00\ud800"])
def test_lone_surrogate_is_rejected_before_rendering(surrogate):
    for data in b'{"%s":1}', b'{"a":"%s"}':
        with pytest.raises(InvalidInput):
            payload.to_json(data % surrogate)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("teams", "no body format 'teams'"),
        (7, "no body format"),
        ("{data}", "the template is not valid JSON"),
        ('["\ud800"]', "not UTF-8"),
        (["{total}"], "no field '{total}'"),
        (["{type.name}"], "no field"),
        (["a { b"], "not a placeholder"),
        (["{data..a}"], "not a placeholder"),
        (["{}"], "not a placeholder"),
        (["{id}"] * 101, "100 placeholders"),
        (["{data" + ".a" * 8 + "}"], "8 names"),
        (["a" * 17_000], "16 KiB"),
        ([float("nan")], "cannot be written as JSON"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_template_is_rejected(template, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        bodies.parse_body_setting(template)


@pytest.mark.parametrize("template", [["{data}"] * 100, [f"{{data.k{n}}}" for n in range(100)]], ids=["copies", "keys"])
def test_rendering_large_event_allocates_less_than_event_size(template):
    body = bodies.load_body_format(bodies.parse_body_setting(template))
    event = build_sample_envelope({f"k{n}": n for n in range(50_000)})
    tracemalloc.start()
    with suppress(InvalidInput):
        body.render(event)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(event)


LONG_TEXTS = st.builds(str.__mul__, TEXTS, st.sampled_from([1, 300]))
CHAT_DATA = DATA | st.dictionaries(TEXTS, LONG_TEXTS, max_size=12) | st.fixed_dictionaries({"message": LONG_TEXTS})
LABELS = st.fixed_dictionaries({"type": TEXTS, "resource": TEXTS, "account": st.just("hookctl") | TEXTS})


def count_utf16_units(text):
    return len(text.encode("utf-16-le")) // 2


@given(CHAT_DATA, LABELS)
def test_slack_text_is_escaped_and_within_length_limit(data, labels):
    message = json.loads(render_body("slack", data, **labels))
    text = message["text"]
    assert message["blocks"] == [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}]
    assert message["mrkdwn"] is False and 0 < count_utf16_units(text) <= 3000
    assert html.escape(html.unescape(text), quote=False) == text


@given(CHAT_DATA, LABELS)
def test_discord_text_is_fenced_and_within_length_limit(data, labels):
    message = json.loads(render_body("discord", data, **labels))
    assert re.fullmatch("```\n[^`]+\n```", message["content"]) and count_utf16_units(message["content"]) <= 2000
    assert message["allowed_mentions"] == {"parse": []}


def test_chat_message_lists_first_10_fields():
    data = {"note": "two\nlines", "lines": [1], "long": "x" * 500} | {f"k{n}": n for n in range(9)}
    lines = json.loads(render_body("slack", data, resource="order_7"))["text"].splitlines()
    assert lines[:4] == ["a.b (acme, order_7)", "note: two lines", "lines: [1]", f"long: {'x' * 119}…"]
    assert lines[-2:] == ["k6: 6", "and 2 more"]


@pytest.mark.parametrize("element_count", [3, 3000])
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("items[0].sku", "s0"),
        ("items.0.sku", "s0"),
        ("items[2].sku", "s2"),
        ("items[-1].last", True),
        ("items.-1.last", True),
        ("items[3000].sku", None),
        ("items[-3001].sku", None),
        ("items.sku", None),
        ("items[0].sku[0]", None),
        ("matrix[1][0]", 3),
        ("matrix.1[1]", 4),
        ("matrix[2]", None),
        ("by_number.0", "zero"),
        ("form[0]", "literal key"),
        ("user[name]", "Ada"),
    ],
)
def test_placeholder_indexes_arrays(path, expected, element_count):
    items = [{"sku": f"s{index}", "last": index == element_count - 1} for index in range(element_count)]
    data = {"items": items, "matrix": [[1, 2], [3, 4]], "by_number": {"0": "zero"}}
    data |= {"form[0]": "literal key", "form": ["element"], "user[name]": "Ada"}
    assert json.loads(render_body([f"{{data.{path}}}"], data)) == [expected]


def test_placeholder_indexes_top_level_array():
    assert render_body(["{data[0]}", "<{data.1}>", "{data[1500]}"], list(range(2000))) == b'[0,"<1>",1500]'


def test_size_estimate_covers_element_selected_from_both_ends():
    assert len(render_body(["{data[0]}"] * 9 + ["{data[-1]}"] * 9, ["x" * 100_000])) > 1_800_000


@pytest.mark.parametrize("path", ["items[*].sku", "items[0:2]", "items[?(@)]", "items['sku']", "items[01]"])
def test_unsupported_subscript_is_rejected(path):
    with pytest.raises(InvalidInput, match="not an array index"):
        bodies.parse_body_setting({"sku": f"{{data.{path}}}"})
