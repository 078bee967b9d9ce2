"""Event type patterns, compared with `fnmatchcase`."""

import re
from fnmatch import fnmatchcase
from itertools import product

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hookctl.core.events.event import ValidatedEvent
from hookctl.core.events.routing import Subscription

CHARACTERS = st.sampled_from("ab.z-!^[]\\*?é")
CHARACTER_CLASSES = st.text(CHARACTERS, max_size=5).map("[{}]".format)
GLOBS = st.lists(st.sampled_from("**?ab") | CHARACTERS | CHARACTER_CLASSES, max_size=6).map("".join)


def matches_pattern(pattern, event_type):
    return Subscription((pattern,)).matches_event(ValidatedEvent(event_type, b"{}", "default"))


@settings(max_examples=400)
@given(GLOBS, st.lists(st.text(CHARACTERS, max_size=6), max_size=10))
def test_pattern_matching_agrees_with_fnmatchcase(pattern, texts):
    # fnmatch drops a reversed range, and then parses a following `!` as negation.
    assume(not any(first > last for first, last in re.findall(r"(?=(.)-(.)!)", pattern)))
    for text in *texts, *"ab.z-!^[]\\", pattern, pattern.replace("*", "ab").replace("?", "é"):
        assert matches_pattern(pattern, text) == fnmatchcase(text, pattern), text


def test_all_short_patterns_agree_with_fnmatchcase():
    texts = ["".join(symbols) for length in range(3) for symbols in product("a-]![", repeat=length)]
    for pattern in ("".join(symbols) for length in range(5) for symbols in product("a-]![*?", repeat=length)):
        assert [matches_pattern(pattern, text) for text in texts] == [fnmatchcase(text, pattern) for text in texts], (
            pattern
        )
