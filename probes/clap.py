"""CLAP, cross-layer attention probing (Suresh et al. 2025), as the paper's Appendix J sets it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch
from layermix.probes.configured import require_fraction, require_positive
from layermix.probes.dropout import Dropout
from layermix.probes.neural import NeuralProbe

WIDTH, HEADS, FEED_FORWARD, CONTRAST_WIDTH = 128, 16, 1024, 64
BASE_TEMPERATURE = 0.07


class CLAP(NeuralProbe):
    """A Transformer over the layers, trained by a supervised contrastive loss.

    Args:
        blocks: Encoder blocks.
        positions: Whether the encoder is told each layer's depth.
        temperature: Of the contrastive loss.
        dropout: Inside the encoder.
    """

    cross_layer = True
    balanced = True

    def __init__(
        self,
        blocks: int = 2,
        positions: bool = True,
        temperature: float = 0.1,
        dropout: float = 0.1,
        lr: float = 5e-4,
        weight_decay: float = 1e-5,
        batch_size: int = 128,
        epochs: int = 50,
        pooling: Pooling = "last",
        patience: int | None = 5,
        half_precision: bool = True,
    ) -> None:
        super().__init__(
            lr,
            weight_decay,
            batch_size,
            epochs,
            pooling=pooling,
            patience=patience,
            half_precision=half_precision,
        )
        require_positive(blocks=blocks, temperature=temperature)
        require_fraction(dropout=dropout)
        self.blocks, self.positions = blocks, positions
        self.temperature, self.dropout = temperature, dropout

    def make_network(self, sites: int, width: int) -> nn.Module:
        return _Network(sites, width, self.blocks, self.positions, self.dropout)

    def loss(self, batch: Batch) -> Tensor:
        embedding, labels = self.network.embed(self.scaler(batch["hidden"])), batch["labels"]
        # The classifier only reads the embedding; the contrastive term alone shapes it.
        logits = self.network.classifier(embedding.detach()).squeeze(1).float()
        contrast = contrastive_loss(self.network.contrast(embedding), labels, self.temperature)
        return contrast + F.binary_cross_entropy_with_logits(logits, labels.float())

    def configure_optimizers(self) -> Any:
        """Warm up for a tenth of the steps (5 of the published 50 epochs), then a cosine to 0."""
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches

        def factor(step: int) -> float:
            done = step / max(steps, 1)
            return (
                0.1 + 9 * done if done < 0.1 else (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2
            )

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def contrastive_loss(projections: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """The supervised contrastive loss of (batch, width). A row without positives adds 0."""
    with torch.autocast(projections.device.type, enabled=False):
        z = F.normalize(projections.float(), dim=1)
        itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
        log_odds = (z @ z.T / temperature).masked_fill(itself, -1e9).log_softmax(dim=1)
        positives = (labels[:, None] == labels) & ~itself
        per_row = (log_odds * positives).sum(dim=1) / positives.sum(dim=1).clamp_min(1)
        return -temperature / BASE_TEMPERATURE * per_row.mean()


class _Network(nn.Module):
    sinusoids: Tensor

    def __init__(
        self, sites: int, width: int, blocks: int, positions: bool, dropout: float
    ) -> None:
        super().__init__()
        self.project = nn.Linear(width, WIDTH)
        self.cls = nn.Parameter(0.02 * torch.randn(WIDTH))
        angles = torch.arange(sites + 1)[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        sinusoids = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        self.register_buffer("sinusoids", sinusoids * positions)
        self.blocks = nn.ModuleList(_Block(dropout) for _ in range(blocks))
        self.contrast = nn.Linear(WIDTH, CONTRAST_WIDTH, bias=False)
        self.classifier = nn.Linear(WIDTH, 1)

    def embed(self, hidden: Tensor) -> Tensor:
        """(batch, site, width) to unit-length (batch, 128)."""
        cls = self.cls.expand(len(hidden), 1, WIDTH)
        tokens = torch.cat([cls, self.project(hidden)], dim=1) + self.sinusoids
        *early, last = self.blocks
        for block in early:
            tokens = block(tokens, tokens)
        # Only CLS is read, so the last block computes no other token.
        return F.normalize(last(tokens[:, :1], tokens)[:, 0], dim=1)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.classifier(self.embed(hidden))


class _Block(nn.TransformerEncoderLayer):
    """torch's post-norm encoder block, with outputs for the `queries` only."""

    def __init__(self, dropout: float) -> None:
        super().__init__(WIDTH, HEADS, FEED_FORWARD, batch_first=True)
        self.dropout = self.dropout1 = self.dropout2 = Dropout(dropout)

    def forward(self, queries: Tensor, tokens: Tensor) -> Tensor:  # type: ignore[override]
        x = self.norm1(queries + self.dropout(self._attend(queries, tokens)))
        return self.norm2(x + self.dropout(self.linear2(self.dropout(self.linear1(x).relu_()))))

    def _attend(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Spelled out, since with dropout torch's own runs in float32 on a CPU."""
        weights, biases = self.self_attn.in_proj_weight, self.self_attn.in_proj_bias
        query, key, value = (
            F.linear(x, weight, bias).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for x, weight, bias in zip(
                (queries, tokens, tokens), weights.chunk(3), biases.chunk(3), strict=True
            )
        )
        attention = (query * (WIDTH // HEADS) ** -0.5 @ key.mT).softmax(dim=3)
        return self.self_attn.out_proj((self.dropout(attention) @ value).transpose(1, 2).flatten(2))
