"""Laying rows out for the model so that a shared prefix is computed once.

Sorted by token ids, neighbours share their longest prefixes. A pack is a run of neighbours stored
as a tree: each row adds only its new suffix, a token's position is its depth, and a mask lets it
see its ancestors alone. A pack of one row is that row, so plain padded batches are a special case.
A mask costs the square of a pack, so a pack of long rows has none, and attends row by row.
"""

from collections.abc import Container, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from layermix.llm.tokens import Tokens, shared_length


class Pack(NamedTuple):
    """Row numbers in tree order, how many tokens each shares with the one before, and the total."""

    rows: list[int]
    shared: list[int]
    length: int
    by_row: bool = False


class Branch(NamedTuple):
    """A row in its pack. Its first `shared` tokens were computed before; the rest lie at `new`."""

    row: Tokens
    shared: int
    new: slice
    path: np.ndarray
    """Where each of its tokens lies, or -1 for one that an earlier pass computed."""


class Layout(NamedTuple):
    """A batch of packs, padded on the right."""

    ids: np.ndarray
    """(pack, token)"""
    depths: np.ndarray
    """(pack, token): each token's position in its own rows."""
    ends: np.ndarray
    """(pack, token): token i is an ancestor of tokens i to ends[i] - 1, and of no others."""
    responses: list[np.ndarray]
    """For each row, where its response lies among the flattened tokens."""
    parents: np.ndarray
    """(pack × token,): where each token's predecessor lies, or -1 for the first of a row."""
    is_tree: bool
    branches: list[Branch]
    """Each row, if the batch attends row by row. It is then a single pack."""


def response_start(row: Tokens) -> int:
    """Where the response begins, which is before `start` if only a later part of it is read."""
    return min(row.start, len(row.ids) - len(row.offsets))


def pack_trees(
    tokens: Sequence[Tokens], rows: Sequence[int], limit: int, attention_cost: float
) -> list[Pack]:
    """Cut the sorted rows into the packs that cost least.

    A pack of n tokens costs n + attention_cost * n², so a cut pays for repeating one prefix and
    saves on attention. Only a pack of one row may pass `limit` tokens.
    """
    if not rows:
        return []
    rows = sorted(rows, key=lambda row: tokens[row].ids.astype(">u4").tobytes())
    shared = np.array(
        [0, *(shared_length(tokens[a].ids, tokens[b].ids) for a, b in pairwise(rows))]
    )
    lengths = np.array([len(tokens[row].ids) for row in rows])
    # A pack of rows i to j - 1 holds total[j] - base[i] tokens.
    total = np.concatenate([[0], np.cumsum(lengths - shared)])
    base = total[:-1] - shared
    earliest = np.searchsorted(total[1:], total[1:] - limit)

    cost, cut = np.zeros(len(rows) + 1), np.zeros(len(rows) + 1, int)
    for end in range(1, len(rows) + 1):
        first = earliest[end - 1]
        size = total[end] - base[first:end]
        options = cost[first:end] + size + attention_cost * size**2
        options[:-1][size[:-1] > limit] = np.inf
        best = options.argmin()
        cost[end], cut[end] = options[best], first + best

    packs, end = [], len(rows)
    while end:
        start = int(cut[end])
        overlaps = [0, *shared[start + 1 : end].tolist()]
        packs.append(Pack(rows[start:end], overlaps, int(total[end] - base[start])))
        end = start
    return packs


def pack_singly(tokens: Sequence[Tokens], rows: Sequence[int]) -> list[Pack]:
    """One pack per row, in an order that does not depend on the input's."""
    ordered = sorted(rows, key=lambda row: tokens[row].key())
    return [Pack([row], [0], len(tokens[row].ids)) for row in ordered]


def batch_packs(packs: Sequence[Pack], batch_tokens: int) -> Iterator[list[Pack]]:
    """Batch packs of similar length, longest first so that memory fails early. Trees go apart."""
    ordered = sorted(packs, key=lambda pack: (len(pack.rows) > 1, -pack.length))
    for _, similar in groupby(ordered, key=lambda pack: len(pack.rows) > 1):
        batch: list[Pack] = []
        for pack in similar:
            if batch and (len(batch) + 1) * batch[0].length > batch_tokens:
                yield batch
                batch = []
            batch.append(pack)
        yield batch


def join_packs(packs: Sequence[Pack], batch_tokens: int) -> Iterator[list[Pack]]:
    """Batches that attend row by row: packs end to end, with no padding, longest first."""
    joined = Pack([], [], 0, True)
    for rows, shared, length, _ in sorted(packs, key=lambda pack: -pack.length):
        if joined.rows and joined.length + length > batch_tokens:
            yield [joined]
            joined = Pack([], [], 0, True)
        joined = Pack(joined.rows + rows, joined.shared + shared, joined.length + length, True)
    if joined.rows:
        yield [joined]


def reshare(tokens: Sequence[Tokens], pack: Pack, shared: list[int]) -> Pack:
    length = sum(len(tokens[row].ids) for row in pack.rows) - sum(shared)
    return pack._replace(shared=shared, length=length)


def rows_of(batch: Sequence[Pack]) -> list[int]:
    return [row for pack in batch for row in pack.rows]


def size_of(batch: Sequence[Pack]) -> int:
    """Tokens, padding included."""
    return len(batch) * max(pack.length for pack in batch)


def halve(tokens: Sequence[Tokens], batch: Sequence[Pack]) -> list[list[Pack]]:
    """Split a batch of several rows in two."""
    if len(batch) > 1:
        return [list(batch[: len(batch) // 2]), list(batch[len(batch) // 2 :])]
    (pack,), halves = batch, []
    middle = len(pack.rows) // 2
    for part in (slice(middle), slice(middle, None)):
        rows, shared = pack.rows[part], [0, *pack.shared[part][1:]]
        halves.append([reshare(tokens, pack._replace(rows=rows), shared)])
    return halves


def lay_out(tokens: Sequence[Tokens], batch: Sequence[Pack], kept: Container[int] = ()) -> Layout:
    """Write out the tokens of a batch. Padding is token 0, and no other token sees it.

    The `kept` rows share their prefix with an earlier pass, and not with the row before.
    """
    width = max(pack.length for pack in batch)
    ids, depths = np.zeros((2, len(batch), width), dtype=np.int64)
    ends = np.tile(np.arange(1, width + 1), (len(batch), 1))
    responses, branches, parents = [], [], np.full(ids.size, -1)
    for line, pack in enumerate(batch):
        path, filled = np.empty(0, dtype=np.int64), 0
        for row, shared in zip(pack.rows, pack.shared, strict=True):
            suffix = tokens[row].ids[shared:]
            slots = np.arange(filled, filled + len(suffix))
            path = np.concatenate([np.full(shared, -1) if row in kept else path[:shared], slots])
            filled += len(suffix)
            ids[line, slots] = suffix
            depths[line, slots] = np.arange(shared, len(path))
            if pack.by_row:
                branches.append(
                    Branch(tokens[row], shared, slice(filled - len(slots), filled), path)
                )
            else:
                ends[line, path] = filled
            responses.append(line * width + path[tokens[row].start :])
            first = max(shared, 1)
            parents[line * width + path[first:]] = line * width + path[first - 1 : -1]
    is_tree = any(len(pack.rows) > 1 for pack in batch)
    return Layout(ids, depths, ends, responses, parents, is_tree, branches)
