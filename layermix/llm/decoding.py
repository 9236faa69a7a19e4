"""Running a model one token at a time over rows that finish at different times.

A batch takes rows of token ids in `add`, and each `step` reads one more token of every row: first
the last token of the row itself. The caller holds the model's lock for each call.
"""

import inspect
from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from layermix.core.rows import number
from layermix.llm.extractor import Extractor
from layermix.llm.tokens import shared_length

SPARE_COLUMNS = 32


class Batch(Protocol):
    def takes(self, rows: Sequence[np.ndarray], room: int) -> int:
        """How many of the first of `rows` should join now: at most `room`."""

    def add(self, rows: Sequence[np.ndarray]) -> None: ...

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Read a token of each row, and return the (row, vocabulary) logits of the next."""

    def keep(self, rows: Sequence[int]) -> None:
        """Go on with these rows only, in this order."""


class _Columns(transformers.DynamicLayer):
    """One layer's keys and values, with spare columns so that a step copies nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._store = torch.empty(2, 0, 0, 0, 0)  # (keys or values, row, head, column, width)

    @property
    def held(self) -> Tensor:
        return self._store[:, :, :, : self.get_seq_length()]

    def hold(self, store: Tensor, columns: int) -> None:
        self._store, self.is_initialized = store, True
        self.keys, self.values = store[:, :, :, :columns]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows, heads, count, width = key_states.shape
        start, store = self.get_seq_length(), self._store
        end = start + count
        if end > store.shape[3]:
            store = key_states.new_empty(2, rows, heads, end + SPARE_COLUMNS, width)
            if start:
                store[:, :, :, :start] = self.held  # a prefix of one row spreads over all
        store[0, :, :, start:end], store[1, :, :, start:end] = key_states, value_states
        self.hold(store, end)
        return store[0, :, :, :end], store[1, :, :, :end]

    def keep(self, targets: Tensor, sources: Tensor, count: int) -> None:
        """Move the rows `sources` to `targets`, and drop all past the first `count`."""
        if len(targets):
            held = self.held
            held[:, targets.to(held.device)] = held[:, sources.to(held.device)]
        self.hold(self._store[:, :count], self.get_seq_length())

    def join(
        self, joining: _Columns, sources: Sequence[int], lengths: Sequence[int], columns: int
    ) -> None:
        """Add the rows `sources`, which are padded on the right, so that all end at `columns`."""
        new, count = joining.held, self._store.shape[1]
        shape = 2, count + len(lengths), new.shape[2], columns + SPARE_COLUMNS, new.shape[4]
        store = new.new_zeros(shape)  # a masked NaN would still spread
        if count and (width := min(columns, self.get_seq_length())):
            store[:, :count, :, columns - width : columns] = self.held[:, :, :, -width:]
        for row, (source, length) in enumerate(zip(sources, lengths, strict=True), start=count):
            store[:, row, :, columns - length : columns] = new[:, source, :, :length]
        self.hold(store, columns)


class RollingBatch:
    """Computes the prefix of `prompts` once, and lets new rows take the place of finished ones.

    Equal rows that join together, as the samples of a prompt do, are read once. Only for models
    whose whole memory is keys and values, placed by position ids. Rows end at one column, as if
    padded on the left, so that a sliding window stays right.
    """

    def __init__(self, extractor: Extractor, prompts: Sequence[np.ndarray]) -> None:
        self.extractor, self.lengths = extractor, np.zeros(0, int)
        self._name, self._layers = cache_argument(extractor.model), self._empty()
        self._common = reduce(lambda a, b: a[: shared_length(a, b)], (p[:-1] for p in prompts))
        self._prefix: list[_Columns] = []

    def takes(self, rows: Sequence[np.ndarray], room: int) -> int:
        # Joining copies every key, so it waits until a quarter of the places are free.
        if 3 * room < len(self.lengths):
            return 0
        # Equal rows wait for each other, unless they would leave all the room empty.
        ends = range(room, 0, -1)
        whole = (n for n in ends if n == len(rows) or not np.array_equal(rows[n - 1], rows[n]))
        return next(whole, room)

    def add(self, rows: Sequence[np.ndarray]) -> None:
        if not self._prefix:
            self._prefix = self._read([self._common], self._empty())
        layers, shared = self._empty(), len(self._common)
        for layer, prefix in zip(layers, self._prefix, strict=True):
            layer.hold(prefix.held, shared)  # no spare columns, so the prefix is never written to
        unread = [tuple(row[shared:-1].tolist()) for row in rows]
        self._read([np.array(row, int) for row in dict.fromkeys(unread)], layers)
        sources = number(unread).tolist()
        lengths = [len(row) - 1 for row in rows]
        self.lengths = np.concatenate([self.lengths, lengths])
        for layer in self._layers:
            layer.join(layers.pop(0), sources, lengths, int(self.lengths.max()))

    def step(self, tokens: Sequence[int]) -> Tensor:
        device, columns = self.extractor.device, self._layers[0].get_seq_length()
        lengths = torch.tensor(self.lengths, device=device)[:, None]
        self.lengths = self.lengths + 1
        return self.extractor.model(
            input_ids=torch.tensor(tokens, device=device)[:, None],
            attention_mask=(torch.arange(columns + 1, device=device) >= columns - lengths).long(),
            position_ids=lengths,
            **self._cached(self._layers),
        ).logits[:, -1]

    def keep(self, rows: Sequence[int]) -> None:
        order = torch.tensor(rows, dtype=torch.long)
        moved = (order != torch.arange(len(rows))).nonzero()[:, 0]
        self.lengths = self.lengths[list(rows)]
        for layer in self._layers:
            layer.keep(moved, order[moved], len(rows))

    def _read(self, rows: Sequence[np.ndarray], layers: list[_Columns]) -> list[_Columns]:
        if width := max(map(len, rows)):
            # Padding on the right needs no mask: a causal model never looks at it.
            ids = np.stack([np.pad(row, (0, width - len(row))) for row in rows])
            inputs = torch.from_numpy(ids).long().to(self.extractor.device)
            self.extractor.decoder(input_ids=inputs, **self._cached(layers))
        return layers

    def _cached(self, layers: list[Any]) -> dict[str, Any]:
        return {str(self._name): transformers.Cache(layers=layers), "use_cache": True}

    def _empty(self) -> list[_Columns]:
        return [_Columns() for _ in self.extractor.blocks]


class PlainBatch:
    """For any model: rows start together, padded on the left, in the model's own kind of cache."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor, self._name = extractor, cache_argument(extractor.model)
        self._accepted = inspect.signature(extractor.model.forward).parameters
        # Nothing else promises that padding leaves a row as it is. RecurrentGemma reads it anyway.
        self._pads = (
            "position_ids" in self._accepted and extractor.config.model_type != "recurrent_gemma"
        )
        self._ids = self._mask = torch.zeros(0, 0, dtype=torch.long)
        self._cache: Any = None

    def takes(self, rows: Sequence[np.ndarray], room: int) -> int:
        if len(self._ids):
            return 0
        unlike = (n for n, row in enumerate(rows) if len(row) != len(rows[0]))
        return room if self._pads else next(unlike, room)

    def add(self, rows: Sequence[np.ndarray]) -> None:
        width, device = max(map(len, rows)), self.extractor.device
        ids = np.stack([np.pad(row, (width - len(row), 0)) for row in rows])
        mask = np.arange(width) >= np.array([[width - len(row)] for row in rows])
        self._ids, self._mask = (torch.from_numpy(x[:, :-1]).long().to(device) for x in (ids, mask))
        self._cache = None

    def step(self, tokens: Sequence[int]) -> Tensor:
        self._ids = torch.cat([self._ids, self._ids.new_tensor(tokens)[:, None]], dim=1)
        self._mask = F.pad(self._mask, (0, 1), value=1)
        unread = slice(None) if self._cache is None else slice(-1, None)
        inputs = {
            "attention_mask": self._mask if self._pads else None,
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, unread],
            "logits_to_keep": 1,
            "use_cache": self._name is not None,
            self._name: self._cache,
        }
        output = self.extractor.model(
            input_ids=self._ids[:, unread],
            **{name: value for name, value in inputs.items() if name and name in self._accepted},
        )
        # A model with no cache that rows can be dropped from reads them whole at each step.
        cache = output.get(self._name)
        self._cache = cache if isinstance(cache, transformers.Cache) else None
        return output.logits[:, -1]

    def keep(self, rows: Sequence[int]) -> None:
        order = self._ids.new_tensor(rows)
        self._ids, self._mask = self._ids[order], self._mask[order]
        if rows and self._cache is not None:
            self._cache.reorder_cache(order)


def cache_argument(model: Any) -> str | None:
    """Its name differs between families, and between releases of transformers."""
    accepted = inspect.signature(model.forward).parameters
    return next((n for n in ("cache", "past_key_values", "cache_params") if n in accepted), None)
