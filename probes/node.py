"""NODE-Probe: a continuous-depth model that treats layers as time (the paper's Appendix K)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
lazy from torchdiffeq import odeint  # no other probe should wait for it

from layermix.core.sites import Pooling
from layermix.probes.configured import require_fraction, require_positive
from layermix.probes.neural import NeuralProbe

Method = Literal["euler", "midpoint", "rk4", "dopri5"]
# Butcher's tableaus: each stage's shares of the earlier slopes, and the step's shares of them all.
TABLEAUS: dict[str, tuple[list[list[float]], list[float]]] = {
    "euler": ([[]], [1]),
    "midpoint": ([[], [1 / 2]], [0, 1]),
    "rk4": ([[], [1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]),
}


class NODE(NeuralProbe):
    """Integrates dz/dt = f(z, u(t), t) from the first layer to the last, and classifies z(1).

    The paper gives one sentence, so the form is ours. u(t) interpolates linearly between the
    layers' states under one shared projection, z(0) is linear in u(0), and f is a tanh network.

    Args:
        state: The width of z and u.
        field: Hidden units of f.
        method: The ODE method. The fixed-step ones take one step a layer; `dopri5` adapts.
        dropout: Dropout on the projected states.
    """

    cross_layer = True

    def __init__(
        self,
        state: int = 64,
        field: int = 128,
        method: Method = "rk4",
        dropout: float = 0.1,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        batch_size: int = 128,
        epochs: int = 20,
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
        require_positive(state=state, field=field)
        require_fraction(dropout=dropout)
        self.state, self.field, self.method, self.dropout = state, field, method, dropout

    def make_network(self, sites: int, width: int) -> nn.Module:
        return _Flow(width, self.state, self.field, self.method, self.dropout)


class _Flow(nn.Module):
    def __init__(self, width: int, state: int, field: int, method: Method, dropout: float) -> None:
        super().__init__()
        self.method = method
        self.project = nn.Sequential(nn.Linear(width, state), nn.Dropout(dropout))
        self.start = nn.Linear(state, state)
        self.from_input = nn.Linear(state, field)
        self.from_time = nn.Parameter(torch.randn(field))
        self.from_state = nn.Linear(state, field, bias=False)
        self.velocity = nn.Linear(field, state)
        self.classifier = nn.Linear(state, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        inputs = self.project(hidden).transpose(0, 1)  # (site, batch, state)
        if len(inputs) == 1:
            inputs = inputs.expand(2, -1, -1)  # one layer is a constant path
        times = torch.linspace(0, 1, len(inputs), device=hidden.device)
        # f's first layer is linear in u and t, so it is applied once a layer and interpolated.
        drives = self.from_input(inputs) + (times[:, None, None] - 0.5) * self.from_time
        start = self.start(inputs[0]).float()
        integrate = self._stepped if self.method in TABLEAUS else self._adaptive
        return self.classifier(integrate(start, drives.float().unbind()))

    def _stepped(self, start: Tensor, drives: Sequence[Tensor]) -> Tensor:
        """z(1), by one Runge-Kutta step a layer.

        Both z and f's first layer are linear in f's hidden units, so it is those that are summed.
        That leaves one product for each evaluation of f.
        """
        (stages, shares), size = TABLEAUS[self.method], 1 / (len(drives) - 1)
        into, out = self.from_state.weight, self.velocity
        loop, drift = size * (into @ out.weight).T, size * (into @ out.bias).float()
        origin, total = self.from_state(start), torch.zeros_like(drives[0])
        levels = [origin + drive + step * drift for step, drive in enumerate(drives)]
        for before, after in pairwise(levels):
            slopes: list[Tensor] = []
            for stage in stages:
                level = torch.lerp(before, after, float(sum(stage)))
                slopes.append((level + _plus(total, stage, slopes) @ loop).tanh_())
            total = _plus(total, shares, slopes)
        return start + out(size * total)

    def _adaptive(self, start: Tensor, drives: Sequence[Tensor]) -> Tensor:
        steps = len(drives) - 1

        def field(t: Tensor, z: Tensor) -> Tensor:
            depth = min(float(t.detach()) * steps, steps)
            below = min(int(depth), steps - 1)
            drive = torch.lerp(drives[below], drives[below + 1], depth - below)
            return self.velocity(torch.tanh(drive + self.from_state(z))).float()

        times = torch.linspace(0, 1, steps + 1, device=start.device)
        return odeint(field, start, times, method=self.method, rtol=1e-4, atol=1e-5)[-1]


def _plus(total: Tensor, shares: Sequence[float], slopes: Sequence[Tensor]) -> Tensor:
    for share, slope in zip(shares, slopes, strict=True):
        total = total.add(slope, alpha=share)
    return total
