"""Which rows must stay in one fold, since a probe that saw one would know the others."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.spatial import KDTree
lazy from scipy.spatial.distance import pdist

from layermix.core.rows import Row, number
from layermix.sources.arrays import row_digests, row_floats

Link = Sequence[Hashable | None]
"""One key a row. Rows with equal keys belong together, and None ties a row to nothing."""

# A prompt is an instruction if it comes with many contexts, or with several that would fill a fold.
MANY_CONTEXTS, SEVERAL_CONTEXTS, FOLD_SHARE = 20, 5, 0.2
# Activations are near duplicates within this share of the usual distance between rows.
NEAR = 0.02
SKETCH_WIDTH, SAMPLE_ROWS, FEWEST_FEATURES = 16, 256, 4

# Signs such as + and - can be all that a question is about, so they stay.
_PUNCTUATION = re.compile(r"""[.,;:!?"()\u00a1\u00bf\u00ab\u00bb\u201c-\u201e\u3001\u3002\u061f]""")
_UNSEEN = re.compile("['\u2018\u2019\u00ad\u200b\ufeff]")


def normalised(text: str) -> str:
    """Without the case, spacing and punctuation that people type either way."""
    text = _UNSEEN.sub("", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(_PUNCTUATION.sub(" ", text).split()) or text


def contents(rows: Sequence[Row]) -> list[tuple[str, str, str]]:
    """Each row's normalised question, context and answer."""
    once = cache(normalised)
    return [(once(row.question), once(row.context), once(row.answer)) for row in rows]


def topic_links(texts: Sequence[tuple[str, str, str]]) -> list[Link]:
    """By context, and by question unless it is an instruction. What all rows share ties none."""
    questions, contexts = [text[0] for text in texts], [text[1] for text in texts]
    pairs = set(zip(questions, contexts, strict=True))
    spread = Counter(question for question, context in pairs if context)
    most = min(MANY_CONTEXTS, max(SEVERAL_CONTEXTS, FOLD_SHARE * len(set(contexts))))
    return [
        [key or None for key in contexts] if len(set(contexts)) > 1 else [None] * len(texts),
        [key if key and spread[key] < most else None for key in questions]
        if len(set(questions)) > 1
        else [None] * len(texts),
    ]


def join(links: Sequence[Link]) -> np.ndarray:
    """(row,) the groups that the links make, numbered from 0 in order of first appearance."""
    edges = []
    for link in links:
        first: dict[Hashable, int] = {}
        edges += [(n, first.setdefault(key, n)) for n, key in enumerate(link) if key is not None]
    return _components(edges, len(links[0]))


def merge_named(groups: list[str], identities: Link) -> list[str]:
    """Join the groups that share a row, under the name of the first."""
    names: dict[int, str] = {}
    joined = join([groups, identities]).tolist()
    return [names.setdefault(*pair) for pair in zip(joined, groups, strict=True)]


def _components(edges: Sequence[tuple[int, int]], rows: int) -> np.ndarray:
    ends = np.array(edges, dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(ends)), shape=(rows, rows))
    return number(connected_components(graph, directed=False)[1].tolist())


def near_duplicates(*parts: Any) -> np.ndarray:
    """(row,) equal for rows of these activations, taken in turn, that are all but the same.

    Rows are projected to a few random directions, which keeps distances roughly, and a k-d tree
    finds the close ones there without comparing all pairs.
    """
    exact = number([digest for part in parts for digest in row_digests(part)])
    distinct = np.unique(exact, return_index=True)[1]
    # With very few features, unrelated rows lie close by chance.
    if len(distinct) < 3 or np.prod(parts[0].shape[1:]) < FEWEST_FEATURES:
        return exact
    random = np.random.default_rng(0)
    sketch = _sketch(parts, random)[distinct]
    radius = NEAR * np.quantile(pdist(random.permutation(sketch)[:SAMPLE_ROWS]), 0.25)
    tree = KDTree(sketch)
    crowded = np.isfinite(tree.query(sketch, [2], distance_upper_bound=radius)[0][:, 0])
    edges = []
    for row in np.flatnonzero(crowded).tolist():
        if crowded[row]:  # one search a cluster, however large it is
            near = tree.query_ball_point(sketch[row], radius)
            crowded[near] = False
            edges += [(row, other) for other in near]
    return _components(edges, len(distinct))[exact]


def _sketch(parts: Sequence[Any], random: np.random.Generator) -> np.ndarray:
    largest = max(parts, key=len)
    sample = np.nan_to_num(row_floats(largest[random.permutation(len(largest))[:SAMPLE_ROWS]]))
    low, middle, high = np.quantile(sample, [0.05, 0.5, 0.95], axis=0).astype(np.float32)
    # A few massive features must not hide the rest, nor may the noise of constant ones grow.
    spread = np.maximum(high - low, np.median(high - low) or 1)
    directions = random.standard_normal((len(spread), SKETCH_WIDTH), np.float32) / spread[:, None]
    with np.errstate(all="ignore"):  # values that are not finite are refused later, by row
        sketches = [
            (row_floats(part[start : start + SAMPLE_ROWS]) - middle) @ directions
            for part in parts
            for start in range(0, len(part), SAMPLE_ROWS)
        ]
    return np.nan_to_num(np.concatenate(sketches)).astype(np.float64)
