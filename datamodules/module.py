"""The LightningDataModule over cached activations."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.rows import number
from layermix.core.sites import Pooling, Site, require_sites
from layermix.datamodules.activations import Activations, cut
from layermix.datamodules.batches import Batch, Batches, OneBatch, States, columns_of
from layermix.datamodules.folds import CrossValidation
from layermix.datamodules.units import Units
from layermix.numerics.outliers import FAR, wild_rows

DATASET = "__dataset"
OWN = ("hidden", "windows", "owners", "sentences", "overlap", "token_labels")  # of a batch

log = logging.getLogger(__name__)


class Reader(Protocol):
    """The language model behind a data module, for probes that need more than its states."""

    depth: int
    attends: bool
    """Whether its attention weights can be read."""
    has_context: bool

    @property
    def units(self) -> Units: ...

    def read(self, sites: Sequence[Site]) -> Activations: ...

    def unembedding(self) -> Tensor: ...


class Supply(NamedTuple):
    """What the data offers a probe. It is known before extraction."""

    sites: list[Site]
    columns: Mapping[str, Tensor]
    reader: Reader | None
    has_others: bool


class Order(NamedTuple):
    """What a probe asks of the loaders. With no `batch_size`, it reads its training rows itself."""

    sites: list[Site]
    batch_size: int | None = None
    balanced: bool = False
    with_others: bool = False
    validates: bool = True
    fewest_steps: int = 0


class ActivationDataModule(LightningDataModule):
    """Streams the sites that it is told to.

    A batch holds `hidden` (batch, site, width), `labels`, `groups`, `rows` and the extra columns.
    `test` and `predict` run on the held-out rows of `subset`.

    Args:
        activations: From the cache, or a (row, layer, width) array.
        labels: (row,) 1 for hallucinated and 0 for factual.
        groups: (row,) rows that must not be split apart. The default is one group a row.
        extras: Named (row,) columns. Numbers arrive as floats, anything else as category numbers.
        cv: How the training rows are split to choose layers and epochs.
        seed: Seeds the splits, the order of batches, and a probe's weights and dropout.
        reader: The model, where the states came from text.
        others: More datasets from the same model, for probes that learn from several.
        validation: (row,) True for the rows that choose layers and epochs, in place of inner folds.
    """

    def __init__(
        self,
        activations: Activations | Tensor | np.ndarray,
        labels: Any,
        groups: Any = None,
        extras: Mapping[str, Any] | None = None,
        cv: CrossValidation | None = None,
        seed: int = 0,
        reader: Reader | None = None,
        others: Sequence[ActivationDataModule] = (),
        validation: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(activations, Activations):
            activations = Activations.from_array(activations)
        self.activations, self.cv, self.seed = activations, cv or CrossValidation(), seed
        self.reader, self.others, self.validation = reader, others, validation
        self.train_rows = self.predict_rows = np.arange(len(activations))
        groups, extras = self.train_rows if groups is None else groups, extras or {}
        for name, column in [("labels", labels), ("groups", groups), *extras.items()]:
            if len(column) != len(activations):
                raise InputError(f"There are {len(column)} {name} for {len(activations)} rows.")
        if np.ndim(labels) != 1 or not np.isin(labels, (0, 1)).all():
            raise InputError("Labels must be one a row: 1 for hallucinated, 0 for factual.")
        self.columns = make_columns(labels, groups, extras)
        self.labels, self.groups = self.columns["labels"].numpy(), self.columns["groups"].numpy()
        self._order = Order(activations.sites)
        self._joined: ActivationDataModule | None = None
        self._split: tuple[np.ndarray, np.ndarray] | None = None
        self._reported: set[int] = set()  # shared by all subsets, so that a row is named once

    @property
    def supply(self) -> Supply:
        return Supply(self.activations.sites, self.columns, self.reader, bool(self.others))

    @property
    def depth(self) -> int:
        """How many layers the model has."""
        return self.reader.depth if self.reader else self.activations.layers[-1] + 1

    def to_numpy(
        self, layers: Sequence[int] | None = None, pooling: Pooling = "last"
    ) -> np.ndarray:
        """Every row's states as a float32 (row, layer, width) array. The default is all layers."""
        signal = self.activations.sites[0].signal
        sites = [Site(k, pooling, signal) for k in (layers or self.activations.layers)]
        return self.holding(sites).read(sites).float().numpy()

    def holding(self, sites: Sequence[Site]) -> Activations:
        """The activations with these sites, which are extracted if the cache lacks them."""
        if self.reader and not set(sites) <= set(self.activations.sites):
            return self.reader.read(sites)
        require_sites(sites, self.activations.sites)
        return self.activations

    def subset(self, train_rows: Any, predict_rows: Any = None) -> Self:
        """The same data, training on `train_rows` and predicting `predict_rows`, else the rest."""
        other, rows = copy.copy(self), np.arange(len(self.labels))
        other.train_rows, other._split = rows[train_rows], None
        rest = predict_rows is None
        other.predict_rows = np.delete(rows, other.train_rows) if rest else rows[predict_rows]
        return other

    def with_others(self) -> ActivationDataModule:
        """The same rows, and after them all rows of `others` as more training rows."""
        if not self.others:
            return self
        parts, activations = [self, *self.others], self.activations
        for other in self.others:
            activations = activations.followed_by(other.activations)
        dataset = np.repeat(np.arange(len(parts)), [len(part.labels) for part in parts])
        labels = np.concatenate([part.labels for part in parts])
        groups = np.concatenate([part.groups for part in parts]) * len(parts) + dataset
        joined = ActivationDataModule(
            activations, labels, groups, {DATASET: dataset}, self.cv, self.seed, self.reader
        )
        joined._reported = self._reported
        return joined.subset(np.r_[self.train_rows, np.flatnonzero(dataset)], self.predict_rows)

    def inner_folds(self) -> np.ndarray:
        """(row,) the fold that tests each training row, and -1 where none does."""
        return inner_folds(
            self.labels, self.groups, self.train_rows, self.cv, self.seed, self.validation
        )

    def tame_rows(self, sites: Sequence[Site]) -> np.ndarray:
        """The training rows, less any whose states at `sites` are wild."""
        rows = self.train_rows
        if sites[0].pooling == "tokens":
            return rows
        chunks = self.holding(sites).chunks(sites, rows)
        is_wild = wild_rows(chunks, torch.from_numpy(self.labels[rows])).numpy()
        if new := sorted(set(rows[is_wild].tolist()) - self._reported):
            self._reported.update(new)
            log.warning(
                "No probe learns from row%s %s (counted from 0): the states there lie over %d "
                "times as far out as the others'. Such rows are still tested.",
                "s" * (len(new) > 1),
                ", ".join(map(str, new[:10])) + (f" and {len(new) - 10} more" if new[10:] else ""),
                FAR,
            )
        return rows[~is_wild]

    def serve(self, order: Order) -> ActivationDataModule:
        """Set what the loaders give. Returns the data that the training batches come from."""
        self._joined = self.with_others() if order.with_others and self.others else None
        self._order = self._training._order = order
        self._split = None
        return self._training

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the served probe learns from, and those that choose its epoch."""
        if self._split is None:
            rows = self.tame_rows(self._order.sites)
            is_chosen = np.zeros(len(rows), bool)
            if self._order.batch_size and self._order.validates:
                is_chosen = self.inner_folds()[rows] == 0
            self._split = rows[~is_chosen], rows[is_chosen]
        return self._split

    def batches(
        self,
        sites: Sequence[Site],
        rows: np.ndarray,
        device: torch.device,
        schedule: Callable[[], list[np.ndarray]] | None = None,
        reused: bool = False,
    ) -> Batches:
        """Batches of `rows`: in order, unless a `schedule` gives positions among them."""
        states = States(self.holding(sites), sites, rows, device)
        in_order = cut(np.arange(len(rows)), states.activations.chunk_rows(sites))
        units = self.reader.units if self.reader and sites[0].pooling == "tokens" else None
        return Batches(states, self.columns, schedule or in_order.copy, units, reused)

    def train_dataloader(self) -> Batches | OneBatch:
        data, (rows, _) = self._training, self._training.split()
        if len(np.unique(data.labels[rows])) < 2:
            raise InputError("The training rows must include both hallucinated and factual ones.")
        if self._order.batch_size is None:
            return OneBatch(columns_of(data.columns, rows))
        labels = data.labels[rows]
        return data.batches(
            self._order.sites, rows, self._device, lambda: self._shuffled(labels), reused=True
        )

    def val_dataloader(self) -> Batches | list[Batch]:
        # Every process gets all of it: shares padded to equal length would repeat rows.
        if self._order.batch_size and len(rows := self._training.split()[1]):
            return self._training.batches(self._order.sites, rows, self._device, reused=True)
        return [] if self.trainer and self.trainer.state.fn == "fit" else self.test_dataloader()

    def test_dataloader(self) -> Batches:
        return self.batches(self._order.sites, self.predict_rows, self._device)

    def predict_dataloader(self) -> Batches:
        rank, count = self._place
        return self.batches(self._order.sites, self.predict_rows[rank::count].copy(), self._device)

    def _shuffled(self, labels: np.ndarray) -> list[np.ndarray]:
        """This process's batches for the current epoch."""
        (rank, count), size = self._place, len(labels)
        random = np.random.default_rng(
            [self.seed, self.trainer.current_epoch if self.trainer else 0]
        )
        if self._order.balanced:
            order = random.choice(size, size, p=0.5 / np.bincount(labels)[labels])
        else:
            order = random.permutation(size)
        # Processes must take equally many steps, so a few rows repeat.
        size = max(size, self._order.fewest_steps * (self._order.batch_size or 0) * count)
        order = np.resize(order, size + -size % count)
        return cut(order[rank::count].copy(), self._order.batch_size or size)

    @property
    def _training(self) -> ActivationDataModule:
        return self._joined or self

    @property
    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")


def inner_folds(
    labels: np.ndarray,
    groups: np.ndarray,
    rows: np.ndarray,
    cv: CrossValidation,
    seed: int,
    validation: np.ndarray | None,
) -> np.ndarray:
    """Folds of the training `rows`, or just one if some of them are marked for `validation`."""
    if validation is None or not validation[rows].any():
        return cv.inner(labels, groups, rows, seed)
    return np.where(validation & np.isin(np.arange(len(labels)), rows), 0, -1)


def make_columns(labels: Any, groups: Any, extras: Mapping[str, Any]) -> dict[str, Tensor]:
    """The (row,) tensors that a batch draws on."""
    return {name: _as_tensor(column) for name, column in extras.items() if name not in OWN} | {
        "labels": torch.from_numpy(np.asarray(labels).astype(np.int64)),
        "groups": torch.from_numpy(
            number(groups.tolist() if hasattr(groups, "tolist") else groups)
        ),
    }


def _as_tensor(column: Any) -> Tensor:
    cells = column.tolist() if hasattr(column, "tolist") else column
    try:
        return torch.tensor([np.nan if cell in (None, "") else float(cell) for cell in cells])
    except TypeError, ValueError:
        return torch.from_numpy(number([str(cell) for cell in cells]))
