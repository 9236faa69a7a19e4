"""How a row that is too long shares the model's window."""

import re
from collections import Counter
from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

import numpy as np

MOST_OVERLAP = 256
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")


class Shares(NamedTuple):
    """Numbers of tokens."""

    prompt: int
    context: int
    response: int


def share(free: int, wanted: Shares) -> Shares:
    """Divide `free` tokens. The context gives way first, then the prompt, then the response."""

    def reserved(floor: int) -> int:
        return min(wanted.prompt, floor) + min(wanted.context, floor)

    # Narrower windows would hold no evidence, and there would be no end to their number.
    least = max(free // 16, 1)
    response_fits = wanted.response + reserved(least) <= free
    most = free - reserved(least if response_fits else max(free // 4, 1))
    response = min(wanted.response, most)
    # Rounded up, so that the borders seldom move while a response grows.
    step = max(free // 8, 1)
    left = free - min(ceil(response / step) * step, most)
    narrowest = min(wanted.context, least)
    if wanted.prompt + narrowest + response <= free:
        return Shares(wanted.prompt, max(left - wanted.prompt, narrowest), response)
    context = min(wanted.context, max(left - wanted.prompt, left // 2))
    return Shares(left - context, context, response)


def spread(whole: range, width: int) -> list[range]:
    """The fewest evenly spaced windows that cover `whole` and overlap by a quarter."""
    if len(whole) <= width:
        return [whole]
    stride = width - min(ceil(width / 4), MOST_OVERLAP, width - 1)
    count = ceil((len(whole) - width) / stride) + 1
    starts = np.linspace(0, len(whole) - width, count).round().astype(int)
    return [whole[start : start + width] for start in starts]


def closest(windows: Iterable[str], text: str) -> int:
    """Which window shares most words with `text`. A word counts less the more windows have it."""
    words = set(_WORD.findall(text.casefold()))
    shared = [words.intersection(_WORD.findall(window.casefold())) for window in windows]
    holders = Counter(word for found in shared for word in found)
    # Sorted, since the order of a set, and so the rounding of a sum, differs between processes.
    return int(np.argmax([sum(1 / holders[word] for word in sorted(found)) for found in shared]))
