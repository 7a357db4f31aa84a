"""Matches a GPU's model against lists that can have thousands of entries."""

import re
from collections.abc import Sequence

_WORD = re.compile(r"[^\W_]+")
_SEPARATOR = re.compile(r"[^\w, ]|_")


def model_words(model: str) -> frozenset[str]:
    return frozenset(_WORD.findall(model.casefold()))


class WordLists:
    """Whole words, so that A10 does not match A100."""

    def __init__(self, entries: Sequence[str]) -> None:
        text = ",".join(entries)
        if text.count(",") >= len(entries):
            text = ",".join(entry.replace(",", " ") for entry in entries)
        cleaned = _SEPARATOR.sub(" ", text.casefold()).split(",") if entries else []
        # Most entries are one word, which takes a single lookup.
        self._single = frozenset(cleaned)
        self._several = [entry.split() for entry in self._single if " " in entry or not entry]

    def any_within(self, words: frozenset[str]) -> bool:
        return not self._single.isdisjoint(words) or any(map(words.issuperset, self._several))
