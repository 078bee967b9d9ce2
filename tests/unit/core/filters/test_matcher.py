"""Filter semantics, validation and evaluation cost."""

import json
import operator
import random
from fractions import Fraction

import pytest

from hookctl import InvalidInput
from hookctl.core.events.event import ValidatedEvent
from hookctl.core.events.routing import Subscription
from hookctl.core.filters import values
from hookctl.core.filters.conditions import EvaluationState
from hookctl.core.filters.filter import load_filter, parse_filter

ABSENT = sentinel("ABSENT")
NO_ELEMENT = sentinel("NO_ELEMENT")
SCALARS = [0, 1, 1.0, 1.5, -2, 2**53, 2**53 + 1, 10**120, True, False, None, "", "1", "a", "ab", "ba"]
COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def flatten_arrays(value):
    return [leaf for element in value for leaf in flatten_arrays(element)] if isinstance(value, list) else [value]


def matches_reference(condition, value):
    return any(matches_element(condition, element, value) for element in flatten_arrays(value) or [NO_ELEMENT])


def matches_element(condition, element, field_value):
    if isinstance(condition, list):
        return all(matches_reference(subcondition, field_value) for subcondition in condition)
    pairs = condition.items() if isinstance(condition, dict) else [("$eq", condition)]
    return all(matches_operator(key, operand, element, field_value) for key, operand in pairs)


def matches_operator(key, operand, element, field_value):
    def equals_any(value, candidates):
        return any(type(value) is type(candidate) and value == candidate for candidate in candidates)

    operands = operand if isinstance(operand, list) else [operand]
    match key:
        case "$eq" | "$in":
            return equals_any(element, operands)
        case "$neq" | "$nin":
            return field_value is not ABSENT and not any(
                equals_any(leaf, operands) for leaf in flatten_arrays(field_value)
            )
        case "$gt" | "$gte" | "$lt" | "$lte":
            element = Fraction(1) if element == "1" and type(operand) is Fraction else element
            return type(element) is type(operand) and COMPARISONS[key](element, operand)
        case "$startsWith" | "$endsWith":
            return isinstance(element, str) and getattr(element, key[1:].lower())(operand)
        case "$exist":
            return (field_value is not ABSENT) == operand
        case "$not":
            return not matches_reference(operand, field_value)
        case "$and" | "$or":
            return (all if key == "$and" else any)(
                matches_element(subcondition, element, field_value) for subcondition in operand
            )
    return element is not NO_ELEMENT and matches_reference(
        operand, element.get(key, ABSENT) if isinstance(element, dict) else ABSENT
    )


def generate_value(rng, depth):
    kind = rng.randrange(3) if depth else 0
    if kind == 1:
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return (
        {key: generate_value(rng, depth - 1) for key in rng.sample("xy", rng.randrange(3))}
        if kind
        else rng.choice(SCALARS)
    )


def generate_condition(rng, depth):
    def generate_conditions():
        return [generate_condition(rng, depth - 1) for _ in range(rng.randint(1, 2))]

    if not depth or rng.random() < 0.1:
        return generate_conditions() if depth and rng.random() < 0.5 else rng.choice(SCALARS)
    operands = {
        **dict.fromkeys(("$eq", "$neq"), lambda: rng.choice(SCALARS)),
        **dict.fromkeys(("$in", "$nin"), lambda: rng.sample(SCALARS, rng.randrange(8))),
        **dict.fromkeys(COMPARISONS, lambda: rng.choice([1, 1.5, 2**53, "a"])),
        **dict.fromkeys(("$startsWith", "$endsWith"), lambda: rng.choice(["", "a", "1"])),
        **dict.fromkeys(("x", "y", "$not"), lambda: generate_condition(rng, depth - 1)),
        **dict.fromkeys(("$and", "$or"), generate_conditions),
        "$exist": lambda: rng.random() < 0.5,
    }
    return {key: operands[key]() for key in rng.choices([*operands, *"xyxy"], k=rng.randint(1, 2))}


def parse_exact_json(text):
    return json.loads(text, parse_int=Fraction, parse_float=Fraction)


def parse_fields(data):
    return values.parse_event_fields(ValidatedEvent("a.b", data.encode(), "default"))


def test_matcher_agrees_with_reference_implementation():
    rng = random.Random(15)
    match_count = 0
    events = [json.dumps(generate_value(rng, 3)) for _ in range(300)]
    events = [(text, parse_fields(text), parse_exact_json(text)) for text in events]
    for _ in range(1500):
        text = parse_filter({"data": generate_condition(rng, 3)})
        compiled = load_filter(text)
        condition = parse_exact_json(text)["data"]
        assert compiled.size <= Subscription(("*",), text).estimate_filter_size()
        for data, event_fields, reference_value in rng.sample(events, 20):
            expected = matches_reference(condition, reference_value)
            assert compiled.matches_fields(event_fields) == expected, (text, data)
            assert expected or compiled.describe_mismatch(event_fields).startswith("data")
            match_count += expected
    assert 4000 < match_count < 26_000


@pytest.mark.parametrize(
    ("condition", "matching", "non_matching"),
    [
        ("1", ["1.0", "10e-1", "[2,1]"], ["true", '"1"', "1.0000000000000000000000000000000000001"]),
        ("9007199254740993", ["9007199254740993.0"], ["9007199254740992"]),
        ("18446744073709551617", ["18446744073709551617"], ["18446744073709551616"]),
        ('{"$gt":1e999999999}', ["2e999999999", "1e" + "9" * 5000], ["9" * 5000, "-1e" + "9" * 30]),
        ('{"$gt":0,"$lt":1e-999999999}', ["1e-" + "9" * 30], ["0e" + "9" * 30, "-1e-" + "9" * 30]),
        ('{"$gt":1,"$lt":5}', ["[0,3]"], ["[0,10]", "[]"]),
        ('{"a":1,"b":2}', ['[{"a":1,"b":2}]'], ['[{"a":1},{"b":2}]']),
        ('{"a":{"$neq":1}}', ['{"a":[2]}', '{"a":[]}', '{"a":null}'], ['{"a":[1,2]}', "{}"]),
        ('{"a":{"$not":1}}', ["{}", '{"a":[2]}'], ['{"a":[1,2]}']),
        ('{"a":{"$exist":false}}', ["{}", "7"], ['{"a":null}', '{"a":[]}']),
        ('["a","b"]', ['["b","c","a"]'], ['["a"]', '"a"']),
        ("7", ["[" * 200 + "7" + "]" * 200], ["[" * 200 + "]" * 200]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_matcher_handles_numeric_array_and_missing_field_edge_cases(condition, matching, non_matching):
    compiled = load_filter(parse_filter(f'{{"data":{condition}}}'))
    assert [compiled.matches_fields(parse_fields(data)) for data in matching + non_matching] == [True] * len(
        matching
    ) + [False] * len(non_matching)


def build_nested_filter(depth):
    return '{"data":' * depth + "1" + "}" * depth


def build_wide_filter(count):
    return {"data": {f"k{index}": 1 for index in range(count)}}


def test_filter_at_size_limits_is_accepted():
    assert all(map(parse_filter, [build_nested_filter(8), build_wide_filter(64), {"type": "x" * 4085}]))


@pytest.mark.parametrize(
    ("raw_filter", "expected_text"),
    [
        ({"data": {"a": {"$regex": "x"}}}, "data.a.$regex is not an operator"),
        ({"total": 1}, "total is not a field"),
        ({"$or": [{"type": "a"}, {"id": 1}]}, "$or[1].id is not a field"),
        ({"data": {"$in": "x"}}, "data.$in must be a list"),
        ({"data": {"$in": [1, {}]}}, "data.$in[1] must be text"),
        ({"data": {"$gt": True}}, "data.$gt must be a number or text"),
        ({"data": {"$exist": 1}}, "true or false"),
        ({"data": {"$startsWith": 1}}, "must be text"),
        ({"data": {}}, "data is empty"),
        ({"$and": []}, "one condition or more"),
        ("[]", "must be an object"),
        ("{", "the filter is not valid JSON"),
        ('{"type":"a","type":"b"}', "twice"),
        ('{"data":1e9999999999999999999999}', "exponent"),
        ({"data": float("nan")}, "cannot be written as JSON"),
        (build_nested_filter(9), "8 deep"),
        ('{"data":' + "[" * 150 + "1" + "]" * 150 + "}", "8 deep"),
        (build_wide_filter(65), "64 conditions"),
        ({"type": "x" * 4086}, "4 KiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_filter_is_rejected_with_its_path(raw_filter, expected_text):
    with pytest.raises(InvalidInput) as raised:
        parse_filter(raw_filter)
    assert expected_text in raised.value.cause


def test_long_array_is_evaluated_completely_under_not():
    long_array = parse_fields(json.dumps([0] * 100_001))
    for condition in 1, {"$not": {"$neq": 1}}, {"$not": {"$not": 1}}:
        assert not load_filter(parse_filter({"data": condition})).matches_fields(long_array)


def test_array_level_operator_is_evaluated_once_per_array():
    compiled = load_filter(parse_filter({"data": {"$neq": 1, "$gt": 5}}))
    state = EvaluationState()
    assert not compiled.matches_fields(parse_fields(json.dumps([0] * 10_000)), state)
    assert state.steps == 50_000 + compiled.size
