"""What can be looked up without a model: whether, and where, a response's words are in its context.

A word's features depend on nothing past the end of its sentence, so a stream can settle them.
"""

import math
import re
from collections import Counter, defaultdict
from functools import lru_cache

import numpy as np

from layermix.core.rows import Row
from layermix.core.sentences import sentences

# Scripts that are written without spaces are read a character at a time.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_TERM = re.compile(rf"\d+(?:[.,]\d+)*|[{UNSPACED}]|[^\W\d_{UNSPACED}]+(?:['\u2019]t\b)?")
_FIELD = re.compile(r'"([^"\n]{1,60})": (null|false|true|"no"|"none"|"yes"|"free")')
_HUMP = re.compile(r"[A-Z]?[a-z]+")
_STANCES = {"null": 0, "false": 1, '"no"': 1, '"none"': 1}  # any other value affirms: 2
_NEGATIONS = {"no", "not", "never", "without", "nor", "neither", "lack", "lacks", "cannot"}
_TURNS = {"but", "however", "although", "though", "while"}
_CLOCK = re.compile(r"\b(\d\d?):\d\d?\b")

NGRAMS = (2, 3, 5)
FEATURES = 23


class _Index:
    """A context's words, phrases, sentences and yes-or-no fields."""

    def __init__(self, question: str, context: str) -> None:
        self.asked = set(map(_stem, _terms(question)))
        words = _terms(context)
        self.words, self.stems = set(words), Counter(map(_stem, words))
        # A record's 17:00 is an answer's 5 pm.
        self.words |= {str(int(hour) % 12 or 12) for hour in _CLOCK.findall(context)}
        self.phrases = {
            tuple(words[at : at + n]) for n in NGRAMS for at in range(len(words) - n + 1)
        }
        self.places: dict[str, set[int]] = defaultdict(set)
        for place, (start, end) in enumerate(sentences(context)):
            for word in _terms(context[start:end]):
                self.places[_stem(word)].add(place)
        self.stances: dict[str, set[int]] = defaultdict(set)
        for key, value in _FIELD.findall(context):
            humps = [hump.casefold() for hump in _HUMP.findall(key)]
            for word in {*humps, *map(str.__add__, humps, humps[1:], strict=False)}:
                self.stances[_stem(word)].add(_STANCES.get(value, 2))

    def closest(self, stems: set[str]) -> tuple[int, float]:
        """The sentence that has most of these stems, rare ones counting more, and its share."""
        votes, total = Counter[int](), 0.0
        for stem in sorted(stems):
            places = self.places.get(stem, ())
            total += (weight := 1 / max(len(places), 1))
            for place in places:
                votes[place] += weight  # type: ignore[assignment]
        place, most = max(votes.items(), key=lambda vote: (vote[1], -vote[0]), default=(-1, 0))
        return place, most / max(total, 1e-9)


# Responses to one context usually stand together. An index is some 60 times the size of its text.
_remembered, REMEMBERED_CHARACTERS = lru_cache(maxsize=16)(_Index), 50_000


def overlap(row: Row, ranges: np.ndarray) -> np.ndarray:
    """(token, FEATURES) of the word in each of the (token, 2) character `ranges`, else zeros."""
    is_small = len(row.question) + len(row.context) <= REMEMBERED_CHARACTERS
    index = (_remembered if is_small else _Index)(row.question, row.context or row.question)
    said: set[str] = set()
    places, found = [(-1, -1)], [[0.0] * FEATURES]
    for start, end in sentences(row.response):
        matches = list(_TERM.finditer(row.response, start, end))
        places += [match.span() for match in matches]
        found += _sentence([match[0] for match in matches], index, said)
    starts, ends = np.array(places).T
    words = np.searchsorted(starts, ranges[:, 1]) - 1
    return np.array(found, np.float32)[np.where(ends[words] > ranges[:, 0], words, 0)]


def _sentence(written: list[str], index: _Index, said: set[str]) -> list[list[float]]:
    """Each word's features. `said` holds the stems so far, and gains this sentence's."""
    words = list(map(_plain, written))
    closest, share = index.closest(set(map(_stem, words)))
    found, negated = [], False
    for at, word in enumerate(words):
        stem, is_number = _stem(word), word[0].isdigit()
        unknown = word not in index.words and stem not in index.stems
        negated = word in _NEGATIONS or word.endswith("n't") or (negated and word not in _TURNS)
        stances = index.stances.get(stem, ())
        unstated, denied, affirmed = (
            stance in stances and len(stances) == 1 for stance in range(3)
        )
        found.append(
            [
                True,
                word not in index.words,
                unknown,
                unknown and len(word) > 4,
                unknown and at > 0 and written[at][0].isupper(),
                unknown and is_number,
                unknown and stem not in said,
                is_number,
                *(tuple(words[max(at + 1 - n, 0) : at + 1]) in index.phrases for n in NGRAMS),
                math.log1p(index.stems[stem]) / 3,
                stem in index.asked,
                stem in said,
                share,
                not unknown and closest not in index.places.get(stem, ()),
                is_number and closest not in index.places.get(stem, ()),
                negated,
                unstated,
                denied and not negated,
                denied and negated,
                affirmed and not negated,
                affirmed and negated,
            ]
        )
        said.add(stem)
    return found


def _terms(text: str) -> list[str]:
    return list(map(_plain, _TERM.findall(text)))


def _plain(term: str) -> str:
    if term[0].isdigit():
        return term.replace(",", "").removesuffix(".0").lstrip("0") or "0"
    return term.casefold().replace("\u2019", "'")


def _stem(word: str) -> str:
    return word if word[0].isdigit() else word.removesuffix("s")[:5]
