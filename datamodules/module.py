"""The LightningDataModule over cached activations."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.rows import number
from layermix.datamodules.activations import Activations, cut
from layermix.datamodules.batches import Batches
from layermix.datamodules.folds import CrossValidation

DATASET = "__dataset"


class Supply(NamedTuple):
    """What the data offers a probe besides states. It is known before extraction."""

    columns: Mapping[str, Tensor]
    has_model: bool
    has_others: bool


class ActivationDataModule(LightningDataModule):
    """Streams the sites that the trainer's probe reads.

    A batch holds `hidden` (batch, site, width), `labels`, `groups`, `rows` and the extra columns.
    A minibatch probe gets a validation split of the training rows; any other gets them all at once.

    Args:
        activations: From the cache, or a (row, layer, width) array.
        labels: (row,) 1 for hallucinated and 0 for factual.
        groups: (row,) rows that must not be split apart. The default is one group a row.
        extras: Named (row,) columns. Numbers arrive as floats, anything else as category numbers.
        cv: How the training rows are split to choose layers and epochs.
        seed: Seeds the splits and the order of batches.
        unembedding: Returns the model's (vocabulary, width) matrix, for probes that need it.
        others: More datasets from the same model, for probes that learn from several.
    """

    def __init__(
        self,
        activations: Activations | Tensor | np.ndarray,
        labels: Any,
        groups: Any = None,
        extras: Mapping[str, Any] | None = None,
        cv: CrossValidation | None = None,
        seed: int = 0,
        unembedding: Callable[[], Tensor] | None = None,
        others: Sequence["ActivationDataModule"] = (),
    ) -> None:
        super().__init__()
        if not isinstance(activations, Activations):
            activations = Activations.from_array(activations)
        self.activations, self.cv, self.seed = activations, cv or CrossValidation(), seed
        self.unembedding, self.others = unembedding, others
        self.train_rows = self.predict_rows = np.arange(len(activations))
        groups, extras = self.train_rows if groups is None else groups, extras or {}
        for name, column in [("labels", labels), ("groups", groups), *extras.items()]:
            if len(column) != len(activations):
                raise InputError(f"There are {len(column)} {name} for {len(activations)} rows.")
        if np.ndim(labels) != 1 or not np.isin(labels, (0, 1)).all():
            raise InputError("Labels must be one a row: 1 for hallucinated, 0 for factual.")
        self.columns = make_columns(labels, groups, extras)
        self.labels, self.groups = self.columns["labels"].numpy(), self.columns["groups"].numpy()

    @property
    def supply(self) -> Supply:
        return Supply(self.columns, self.unembedding is not None, bool(self.others))

    def with_others(self) -> "ActivationDataModule":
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
            activations, labels, groups, {DATASET: dataset}, self.cv, self.seed, self.unembedding
        )
        return joined.subset(np.r_[self.train_rows, np.flatnonzero(dataset)], self.predict_rows)

    def subset(self, train_rows: Any, predict_rows: Any = None) -> Self:
        """The same data, training on `train_rows` and predicting `predict_rows`, else the rest."""
        other, rows = copy.copy(self), np.arange(len(self.labels))
        other.train_rows = rows[train_rows]
        rest = predict_rows is None
        other.predict_rows = np.delete(rows, other.train_rows) if rest else rows[predict_rows]
        return other

    def inner_folds(self) -> np.ndarray:
        """(row,) folds of the training rows, and -1 for all others."""
        return self.cv.inner(self.labels, self.groups, self.train_rows, self.seed)

    def validation_split(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows that a minibatch probe learns from, and those that choose its epoch."""
        folds = self.inner_folds()
        return np.flatnonzero(folds > 0), np.flatnonzero(folds == 0)

    def train_dataloader(self) -> Batches:
        if len(np.unique(self.labels[self.train_rows])) < 2:
            raise InputError("The training rows must include both hallucinated and factual ones.")
        if self._probe.batch_size is None:
            return self._in_order(self.train_rows, len(self.train_rows))
        rows, _ = self.validation_split()
        return self._batches(rows, lambda: self._shuffled(rows), reused=True)

    def val_dataloader(self) -> Batches | list[Any]:
        if self._probe.batch_size is None:
            return []
        # Every rank gets all of it: shares padded to equal length would repeat rows.
        return self._in_order(self.validation_split()[1], reused=True)

    def predict_dataloader(self) -> Batches:
        trainer = self._trainer
        return self._in_order(self.predict_rows[trainer.global_rank :: trainer.world_size].copy())

    def _shuffled(self, rows: np.ndarray) -> list[np.ndarray]:
        """This rank's batches for the current epoch."""
        probe, trainer = self._probe, self._trainer
        random = np.random.default_rng([self.seed, trainer.current_epoch])
        if probe.balanced:
            labels = self.labels[rows]
            order = random.choice(len(rows), len(rows), p=0.5 / np.bincount(labels)[labels])
        else:
            order = random.permutation(len(rows))
        # Processes must take equally many steps, so a few rows repeat.
        order = np.resize(order, len(order) + -len(order) % trainer.world_size)
        return cut(order[trainer.global_rank :: trainer.world_size].copy(), probe.batch_size)

    def _in_order(self, rows: np.ndarray, size: int | None = None, reused: bool = False) -> Batches:
        size = size or self.activations.chunk_rows(self._probe.sites)
        return self._batches(rows, lambda: cut(np.arange(len(rows)), size), reused)

    def _batches(
        self, rows: np.ndarray, schedule: Callable[[], list[np.ndarray]], reused: bool
    ) -> Batches:
        sites, device = self._probe.sites, self._trainer.strategy.root_device
        return Batches(self.activations, sites, self.columns, rows, schedule, device, reused)

    @property
    def _trainer(self) -> Any:
        if self.trainer is None:
            raise RuntimeError("The loaders follow the probe: pass this module to a Trainer.")
        return self.trainer

    @property
    def _probe(self) -> Any:
        return self._trainer.lightning_module


def make_columns(labels: Any, groups: Any, extras: Mapping[str, Any]) -> dict[str, Tensor]:
    """The (row,) tensors that a batch draws on."""
    return {name: _as_tensor(column) for name, column in extras.items()} | {
        "labels": torch.from_numpy(np.asarray(labels).astype(np.int64)),
        "groups": torch.from_numpy(
            number(groups.tolist() if hasattr(groups, "tolist") else groups)
        ),
    }


def _as_tensor(column: Any) -> Tensor:
    cells = column.tolist() if hasattr(column, "tolist") else column
    try:
        return torch.tensor([np.nan if cell in (None, "") else float(cell) for cell in cells])
    except (TypeError, ValueError):
        return torch.from_numpy(number([str(cell) for cell in cells]))
