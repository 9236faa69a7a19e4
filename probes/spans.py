"""The detector that says where."""

from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.errors import InputError, NotApplicable
from layermix.core.overlap import FEATURES
from layermix.core.sites import Site, evidence_layers
from layermix.datamodules.batches import Batch
from layermix.datamodules.module import Supply
from layermix.probes.base import one_a_layer
from layermix.probes.configured import require_fraction, require_positive
from layermix.probes.neural import NeuralProbe
from layermix.probes.response_head import ResponseHead
from layermix.probes.tagger import Tagger, max_by, mean_by, owners_of, sum_by

DEPTH = 0.8  # of the model
SCALER_ROWS, HEAD_ROWS = 256, 20_000
LIMIT = 8.0  # standard deviations
WRONG_WEIGHT = 3.0  # of a wrong token against a right one
TOKENS_A_ROW = 150  # what an unmarked row's one label counts as, and the scale of the loss
WARM_UP = 0.1


class LayerMixSpans(NeuralProbe):
    """Scores each token from states, attention and word overlap, and the response from those.

    Each member leaves out a share of the groups. So every training row has token logits from a
    network that did not see it, and the response's head is fitted to those.

    Args:
        members: Networks whose logits are averaged.
        width: Units in each.
        dropout: After each of its two hidden layers.
        input_dropout: The share of channels that a response loses in a step.
        batch_size: Responses per step on each rank.
    """

    cross_layer, validates, fixed_scale, locates = True, False, True, True
    fewest_steps = 40

    def __init__(
        self,
        members: int = 5,
        width: int = 32,
        dropout: float = 0.2,
        input_dropout: float = 0.55,
        lr: float = 3e-3,
        weight_decay: float = 0.1,
        batch_size: int = 8,
        epochs: int = 4,
        half_precision: bool = True,
    ) -> None:
        super().__init__(lr, weight_decay, batch_size, epochs, half_precision=half_precision)
        require_positive(width=width)
        require_fraction(dropout=dropout, input_dropout=input_dropout)
        if members < 2:
            raise InputError("members must be at least 2, since each judges the rows of another.")
        self.size, self.units = members, width
        self.dropout, self.input_dropout = dropout, input_dropout

    def candidates(self, available: list[Site]) -> list[Site]:
        return one_a_layer(available)

    def check(self, supply: Supply) -> None:
        if not supply.reader:
            raise NotApplicable("layermix_spans reads each token, so it needs text.")

    def extra_sites(self, supply: Supply) -> list[Site]:
        self.check(supply)
        assert supply.reader
        deepest = max(round(DEPTH * supply.reader.depth) - 1, 0)
        if supply.reader.attends:
            return [Site(deepest, "tokens", "evidence")]
        return [Site(layer, "tokens") for layer in evidence_layers(deepest)]

    def make_network(self, sites: int, width: int) -> nn.Module:
        return Tagger(sites * width, self.size, self.units, self.dropout)

    def build(self) -> None:
        super().build()
        self.head = ResponseHead(len(self.sites) * self.width + FEATURES)

    def judge(self, batch: Batch) -> tuple[Tensor, ...]:
        states = self._standardised(self._best_supported(batch))
        tokens = self.network(states, batch).mean(dim=1, keepdim=True)
        return self.head(*_summaries(tokens, states, batch)), tokens[:, 0]

    def prepare(self) -> None:
        self.scaler.fit(self.data.holding(self.sites).chunks(self.sites, self._sample(SCALER_ROWS)))

    def loss(self, batch: Batch) -> Tensor:
        owners, sentences, marks = batch["owners"], batch["sentences"], batch["token_labels"]
        states = self._standardised(self._best_supported(batch))
        kept = F.dropout(states.new_ones(len(batch["labels"]), states.shape[1]), self.input_dropout)
        for own, channels in zip(states.split(owners.bincount().tolist()), kept, strict=True):
            own *= channels
        tokens, is_marked = self.network(states, batch), ~marks.isnan()[:, None]
        losses = sum_by(
            _cross_entropy(tokens, marks.nan_to_num(), WRONG_WEIGHT) * is_marked, owners
        )
        # Where nobody marked a row, its label is that of its worst sentence.
        worst = max_by(mean_by(tokens, sentences), owners_of(sentences, owners))
        unmarked = 1 - mean_by(is_marked.float(), owners)
        losses = losses / TOKENS_A_ROW + unmarked * _cross_entropy(worst, batch["labels"].float())
        learns = self._unseen_by(batch)[:, None] != torch.arange(self.size, device=self.device)
        return (losses * learns).mean()

    def configure_optimizers(self) -> Any:
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches

        def rate(step: int) -> float:
            return max(min((step + 1) / (WARM_UP * steps), (steps - step) / steps), 0)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        """After the last epoch, and before its checkpoint, fit the response's head."""
        trainer, parts = self.trainer, []
        if not trainer.should_stop and trainer.global_step < trainer.estimated_stepping_batches:
            return
        self.eval()
        for batch in self.data.batches(self.sites, self._sample(HEAD_ROWS), self.device):
            batch = move_data_to_device(batch, self.device)
            states, unseen = self._standardised(self._best_supported(batch)), self._unseen_by(batch)
            tokens = self.network(states, batch).gather(1, unseen[batch["owners"], None])
            parts.append((*_summaries(tokens, states, batch), batch["labels"], unseen))
        self.head.fit(*map(torch.cat, zip(*parts, strict=True)))
        self.train()

    def _sample(self, most: int) -> np.ndarray:
        return np.sort(np.random.default_rng(0).permutation(self.data.train_rows)[:most])

    def _unseen_by(self, batch: Batch) -> Tensor:
        """(row,) the member that does not learn from it."""
        return batch["groups" if self.data.cv.split == "grouped" else "rows"] % self.size

    def _standardised(self, hidden: Tensor) -> Tensor:
        return self.scaler(hidden).flatten(1).clamp_(-LIMIT, LIMIT)

    @torch.no_grad()
    def _best_supported(self, batch: Batch) -> Tensor:
        """The states, with each sentence of a long row from the window that supports it best."""
        hidden = batch["hidden"].clone() if batch.get("windows") else batch["hidden"]
        for row, others in batch.get("windows", {}).items():
            own = batch["owners"] == row
            sentences, overlap = batch["sentences"][own], batch["overlap"][own]
            sentences = sentences - sentences[0]
            alone = {"sentences": sentences, "owners": 0 * sentences, "overlap": overlap}
            windows = torch.cat([hidden[own], others]).unflatten(0, (-1, len(sentences)))
            logits = [self.network(self._standardised(one), alone).mean(dim=1) for one in windows]
            chosen = max_by(torch.stack(logits, dim=1), sentences).argmin(dim=1)[sentences]
            hidden[own] = windows[chosen, torch.arange(len(chosen), device=chosen.device)]
        return hidden


def _summaries(tokens: Tensor, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """What the response's head reads of (token, 1) logits and (token, feature) states."""
    owners = batch["owners"]
    length = owners.bincount()[:, None].log()
    logits = torch.cat([max_by(tokens, owners), mean_by(tokens, owners), length], dim=1)
    return logits, torch.cat([mean_by(part, owners) for part in (states, batch["overlap"])], dim=1)


def _cross_entropy(logits: Tensor, labels: Tensor, weight: float = 1.0) -> Tensor:
    """Of (unit, member) logits and (unit,) labels, where a positive counts `weight` times."""
    labels = labels[:, None]
    return weight * labels * F.softplus(-logits) + (1 - labels) * F.softplus(logits)
