"""Dropout that is quick on a CPU, where drawing torch's mask takes a fifth of a step."""

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 2**16


class Dropout(nn.Dropout):
    """Each 64 random bits decide four units. It follows torch's seed, like torch's own."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        source = np.random.SFC64(int(torch.randint(2**62, ())))
        draws = source.random_raw(input.numel() // 4 + 1).view(np.uint16)[: input.numel()]
        kept = torch.from_numpy((draws >= int(self.p * LEVELS)).view(np.uint8))
        return input * kept.view(input.shape).to(input.dtype).mul_(1 / (1 - self.p))
