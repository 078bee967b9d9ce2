"""Match event types against glob patterns."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

_WILDCARD = re.compile(r"[*?\[]")
_TOKEN = re.compile(r"\[(!?+)(\]?+[^\]]*)\]|.", re.DOTALL)  # a character class, or a single character
_RANGE = re.compile(r"(.)(?:-(.))?", re.DOTALL)


def matches_any(text: str, patterns: Iterable[str]) -> bool:
    """Return whether `text` matches any of `patterns`, with the semantics of `fnmatchcase`.

    `fnmatchcase` itself is not used, because it takes milliseconds to compile each long pattern.
    """
    return any(_matches_pattern(pattern, text) for pattern in patterns)


def get_literal_prefix(pattern: str) -> str:
    """Return the part of `pattern` before its first wildcard. Every match starts with it."""
    return _WILDCARD.split(pattern, 1)[0]


@lru_cache(maxsize=16)
def _build_character_masks(text: str) -> dict[str, int]:
    """Map each character of `text` to a bitmask of its indexes."""
    return {
        character: sum(1 << index for index, candidate in enumerate(text) if candidate == character)
        for character in set(text)
    }


@lru_cache(maxsize=16)
def _build_prefix_masks(text: str) -> tuple[list[str], list[int]]:
    """Return the sorted characters of `text`, and for each one the union of the masks of all lower characters."""
    characters = sorted(masks := _build_character_masks(text))
    return characters, [0, *accumulate(masks[character] for character in characters)]


def _build_class_mask(character_class: str, text: str) -> int:
    """Return the bitmask of the indexes in `text` whose character is in `character_class`."""
    (characters, prefix_masks) = _build_prefix_masks(text)
    mask = 0
    for first, last in _RANGE.findall(character_class):
        mask |= prefix_masks[bisect_right(characters, last or first)] & ~prefix_masks[bisect_left(characters, first)]
    return mask


def _matches_pattern(pattern: str, text: str) -> bool:
    """Match `pattern` in one pass, without backtracking. Bit `i` of each mask represents index `i` of `text`."""
    masks = _build_character_masks(text)
    end_bit = 1 << len(text)
    reachable_mask = 1
    for token in _TOKEN.finditer(pattern):
        if token[0] == "*":
            reachable_mask = 2 * end_bit - (
                reachable_mask & -reachable_mask
            )  # the lowest reachable index and all higher ones
        elif token[2]:
            class_mask = _build_class_mask(token[2], text)
            reachable_mask = (reachable_mask & (end_bit - 1 - class_mask if token[1] else class_mask)) << 1
        else:
            reachable_mask = (reachable_mask & (end_bit - 1 if token[0] == "?" else masks.get(token[0], 0))) << 1
        if not reachable_mask:
            return False
    return reachable_mask >= end_bit
