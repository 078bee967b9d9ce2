"""Validate the conditions of a filter and compile them to closures."""

import operator
import sys
import time
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from hookctl.core.errors import InvalidInput
from hookctl.core.filters.values import MAX_EXPONENT, parse_decimal_string

MAX_DEPTH = 8
MAX_CONDITIONS = 64
MISSING: Any = sentinel("MISSING")

_FIRST_YIELD_STEPS = 10_000  # about 1 ms, so that an ordinary event never yields
_YIELD_INTERVAL_STEPS = 1_000
_LONG_STRING_LENGTH = 100
_NO_ELEMENT: Any = sentinel("_NO_ELEMENT")  # represents an empty array, which can satisfy $neq, $nin, $exist and $not
_ENVELOPE_FIELDS = ("type", "resource", "data")
_NUMBER_TYPES = (int, Decimal)  # compared by exact type, because bool is a subclass of int
_COMPARISON_OPERATORS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_AFFIX_OPERATORS = {"$startsWith": str.startswith, "$endsWith": str.endswith}
_LOGICAL_OPERATORS = ("$and", "$or", "$not")
_OPERATORS = ("$eq", "$neq", *_COMPARISON_OPERATORS, "$in", "$nin", *_AFFIX_OPERATORS, "$exist", *_LOGICAL_OPERATORS)


class EvaluationState:
    """Tracks the evaluation of filters on one event. `steps` is at most filter size times event size."""

    __slots__ = ("_long_decimals", "_next_yield_step", "array_results", "steps")

    def __init__(self) -> None:
        self.steps = 0
        self.array_results: dict[Condition, bool] = {}  # cached results for the array being iterated
        self._next_yield_step = _FIRST_YIELD_STEPS
        self._long_decimals: dict[str, Decimal | None] = {}

    def add_steps(self, step_count: int) -> None:
        """Add `step_count` to `steps`, and release the GIL periodically."""
        self.steps += step_count
        if self.steps > self._next_yield_step:
            self._yield_to_other_threads()

    def _yield_to_other_threads(self) -> None:
        """Release the GIL. Otherwise another account's request waits a 5 ms switch interval after each system call."""
        start_time = time.monotonic()
        time.sleep(1e-6)
        # Beside a CPU-bound thread the sleep lasts a switch interval, so the next run is longer, to avoid starvation.
        is_starved = time.monotonic() - start_time > sys.getswitchinterval()
        self._next_yield_step = self.steps + (_FIRST_YIELD_STEPS if is_starved else _YIELD_INTERVAL_STEPS)

    def parse_decimal(self, text: str) -> Decimal | None:
        """Return `parse_decimal_string(text)`. Results for long strings are cached across conditions."""
        if len(text) < _LONG_STRING_LENGTH:
            self.steps += 4
            return parse_decimal_string(text)
        if text not in self._long_decimals:
            self._long_decimals[text] = parse_decimal_string(text)
        return self._long_decimals[text]

    def iterate_elements(self, array: list[Any], cost: int) -> Iterator[Any]:
        """Yield the elements of `array`, flattening nested arrays. Each element adds `cost` steps."""
        iterator_stack = [iter(array)]
        while iterator_stack:
            for element in iterator_stack[-1]:
                self.steps += cost  # `add_steps`, inlined
                if self.steps > self._next_yield_step:
                    self._yield_to_other_threads()
                if type(element) is list:
                    iterator_stack.append(iter(element))
                    break
                yield element
            else:
                iterator_stack.pop()


type Condition = Callable[[Any, EvaluationState], bool]  # evaluated on a field's value
# A predicate receives one element and the field's value. They are identical unless the value is an array.
type _Predicate = Callable[[Any, Any, EvaluationState], bool]


class ConditionCompiler:
    """Compiles decoded JSON in which every number is a `Decimal`. `path` parameters are used in error messages."""

    def __init__(self) -> None:
        self.size = 0  # the closure count, which is the cost of one evaluation
        self._condition_count = 0

    def compile_condition(self, definition: Any, path: str, depth: int = 1, *, is_envelope: bool = False) -> Condition:
        """Return the closure for `definition`, located at `path` and nesting level `depth`. Raises `InvalidInput`.

        With `is_envelope`, its keys must be envelope fields.
        """
        initial_size = self.size
        return self._match_any_element(
            self._compile_predicate(definition, path, depth, is_envelope), self.size - initial_size
        )

    def _compile_predicate(self, definition: Any, path: str, depth: int, is_envelope: bool) -> _Predicate:
        if not isinstance(definition, dict):
            if is_envelope:
                raise _make_filter_error(path, "must be an object", 'write it as {"data": {"total": {"$gte": 100}}}')
            if isinstance(definition, list):
                if depth > MAX_DEPTH + 1:
                    raise _make_filter_error(path, f"is over the limit of {MAX_DEPTH} deep")
                conditions = [self.compile_condition(*item, depth + 1) for item in _parse_items(definition, path)]
                return _match_field_value(lambda value, state: all(condition(value, state) for condition in conditions))
            return self._compile_operator("$eq", definition, path)
        if depth > MAX_DEPTH:
            raise _make_filter_error(path, f"is over the limit of {MAX_DEPTH} deep")
        if not definition:
            raise _make_filter_error(path, "is empty", 'give it a condition, such as {"$exist": true}')
        return _match_all(
            [
                self._compile_entry(key, operand, join_path(path, key), depth, is_envelope)
                for key, operand in definition.items()
            ]
        )

    def _compile_entry(self, key: str, definition: Any, path: str, depth: int, is_envelope: bool) -> _Predicate:
        self.size += 1
        if key == "$not":
            negated = self.compile_condition(definition, path, depth + 1, is_envelope=is_envelope)
            return _match_field_value(lambda value, state: not negated(value, state))
        if key in _LOGICAL_OPERATORS:
            predicates = [
                self._compile_predicate(*item, depth + 1, is_envelope) for item in _parse_items(definition, path)
            ]
            return _match_all(predicates) if key == "$and" else _match_any(predicates)
        if key.startswith("$") and key not in _OPERATORS:
            raise _make_filter_error(path, "is not an operator", f"use {', '.join(_OPERATORS)}")
        if is_envelope and key not in _ENVELOPE_FIELDS:
            raise _make_filter_error(
                path,
                "is not a field that a filter can reference",
                f"use {', '.join(_ENVELOPE_FIELDS)}; a payload is under data",
            )
        if key in _OPERATORS:
            return self._compile_operator(key, definition, path)
        member_condition = self.compile_condition(definition, path, depth + 1)

        def evaluate_member(element: Any, field_value: Any, state: EvaluationState) -> bool:
            if type(element) is dict:
                return member_condition(element.get(key, MISSING), state)
            return element is not _NO_ELEMENT and member_condition(MISSING, state)

        return evaluate_member

    def _compile_operator(self, operator_name: str, operand: Any, path: str) -> _Predicate:
        self.size += 1
        self._condition_count += 1
        if self._condition_count > MAX_CONDITIONS:
            raise _make_filter_error(
                path,
                f"is over the limit of {MAX_CONDITIONS} conditions",
                "$in counts as one condition for any number of values",
            )
        if operator_name == "$exist":
            if not isinstance(operand, bool):
                raise _make_filter_error(path, "must be true or false")
            return lambda element, field_value, state: (field_value is not MISSING) is operand
        if operator_name in _COMPARISON_OPERATORS:
            return _compile_comparison(_COMPARISON_OPERATORS[operator_name], _check_scalar(operand, path), path)
        if operator_name in _AFFIX_OPERATORS:
            has_affix = _AFFIX_OPERATORS[operator_name]
            affixes = tuple(operand) if isinstance(operand, list) else (operand,)
            if not affixes or not all(isinstance(affix, str) for affix in affixes):
                raise _make_filter_error(path, "must be text, or a list of strings")
            self.size += len(affixes) // 8
            return lambda element, field_value, state: type(element) is str and has_affix(element, affixes)
        items = _parse_items(operand, path, allow_empty=True) if operator_name in ("$in", "$nin") else [(operand, path)]
        is_equal = _match_values([_check_scalar(*item) for item in items])
        if operator_name in ("$eq", "$in"):
            return is_equal
        has_equal_element = self._match_any_element(is_equal, 1)
        return _match_field_value(lambda value, state: value is not MISSING and not has_equal_element(value, state))

    @staticmethod
    def _match_any_element(predicate: _Predicate, cost: int) -> Condition:
        def evaluate_elements(value: Any, state: EvaluationState) -> bool:
            if type(value) is not list:
                return predicate(value, value, state)
            outer_results = state.array_results
            state.array_results = {}
            try:
                element = _NO_ELEMENT
                for element in state.iterate_elements(value, cost):
                    if predicate(element, value, state):
                        return True
                return element is _NO_ELEMENT and predicate(element, value, state)
            finally:
                state.array_results = outer_results

        return evaluate_elements


def join_path(path: str, key: str) -> str:
    name = key if key.isprintable() and key and "." not in key else repr(key)
    return f"{path}.{name}" if path else name


def _match_field_value(condition: Condition) -> _Predicate:
    """Adapt `condition` to a predicate on the field's value, evaluated once per array instead of per element."""

    def evaluate_cached(element: Any, field_value: Any, state: EvaluationState) -> bool:
        if element is field_value:
            return condition(field_value, state)
        if condition not in state.array_results:
            state.array_results[condition] = condition(field_value, state)
        return state.array_results[condition]

    return evaluate_cached


def _match_all(predicates: list[_Predicate]) -> _Predicate:
    first, *others = predicates
    if not others:
        return first
    remainder = _match_all(others)
    return lambda element, field_value, state: (
        first(element, field_value, state) and remainder(element, field_value, state)
    )


def _match_any(predicates: list[_Predicate]) -> _Predicate:
    first, *others = predicates
    if not others:
        return first
    remainder = _match_any(others)
    return lambda element, field_value, state: (
        first(element, field_value, state) or remainder(element, field_value, state)
    )


def _match_values(values: list[Any]) -> _Predicate:
    value_types: list[type] = [str, bool, type(None), Decimal]
    values_by_type = {
        value_type: {value for value in values if type(value) is value_type} for value_type in value_types
    }
    values_by_type[int] = values_by_type[Decimal]
    return lambda element, field_value, state: (
        type(element) in values_by_type and element in values_by_type[type(element)]
    )


def _compile_comparison(compare: Callable[[Any, Any], bool], operand: Any, path: str) -> _Predicate:
    if not isinstance(operand, str | Decimal):
        raise _make_filter_error(path, "must be a number or text")
    bound = parse_decimal_string(operand) if isinstance(operand, str) else operand
    if bound is None:
        return lambda element, field_value, state: type(element) is str and compare(element, operand)

    def compare_by_value(element: Any, field_value: Any, state: EvaluationState) -> bool:
        value = state.parse_decimal(element) if type(element) is str else element
        return type(value) in _NUMBER_TYPES and compare(value, bound)

    return compare_by_value


def _check_scalar(value: Any, path: str) -> Any:
    if isinstance(value, dict | list):
        raise _make_filter_error(path, "must be text, a number, true, false or null")
    if isinstance(value, Decimal) and abs(value.adjusted()) > MAX_EXPONENT:
        raise _make_filter_error(path, "has an exponent over the limit of 15 digits")
    return value


def _parse_items(definition: Any, path: str, *, allow_empty: bool = False) -> list[tuple[Any, str]]:
    if not isinstance(definition, list) or not (definition or allow_empty):
        raise _make_filter_error(path, "must be a list" if allow_empty else "must be a list of one condition or more")
    return [(item, f"{path}[{index}]") for index, item in enumerate(definition)]


def _make_filter_error(path: str, violation: str, hint: str | None = None) -> InvalidInput:
    return InvalidInput(f"in the filter, {path} {violation}" if path else f"the filter {violation}", hint)
