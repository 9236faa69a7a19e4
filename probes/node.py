"""NODE-Probe: a continuous-depth model that treats layers as time (the paper's Appendix K)."""

from typing import Literal

import torch
from torch import Tensor, nn

from layermix.core.sites import Pooling
from layermix.probes.configured import require_fraction, require_positive
from layermix.probes.neural import NeuralProbe

Method = Literal["euler", "midpoint", "rk4", "dopri5"]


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
        from torchdiffeq import odeint  # no other probe should wait for it

        inputs = self.project(hidden)  # (batch, site, state)
        if inputs.shape[1] == 1:
            inputs = inputs.expand(-1, 2, -1)  # one layer is a constant path
        steps = inputs.shape[1] - 1
        times = torch.linspace(0, 1, steps + 1, device=hidden.device)
        # f's first layer is linear in u and t, so it is applied once a layer and interpolated.
        drives = (self.from_input(inputs) + (times[:, None] - 0.5) * self.from_time).unbind(dim=1)

        def field(t: Tensor, z: Tensor) -> Tensor:
            depth = min(float(t.detach()) * steps, steps)
            below = min(int(depth), steps - 1)
            drive = torch.lerp(drives[below], drives[below + 1], depth - below)
            return self.velocity(torch.tanh(drive + self.from_state(z))).float()

        start = self.start(inputs[:, 0]).float()
        path = odeint(field, start, times, method=self.method, rtol=1e-4, atol=1e-5)
        return self.classifier(path[-1])
