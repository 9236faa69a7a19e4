"""What every probe has in common: a plan of sites, the steps around it, and its description."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.classification import binary_average_precision

from layermix.core.errors import InputError
from layermix.core.files import digest
from layermix.core.formats import FORMAT_VERSION, migrated
from layermix.core.processes import Processes
from layermix.core.sites import Origin, Pooling, Site, require_origin, require_sites
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import Batch, across_windows
from layermix.datamodules.module import Order, Supply
from layermix.numerics.collector import Collector
from layermix.numerics.metrics import auroc, unit_ranks
from layermix.probes.configured import Configured, instantiate, plain
from layermix.probes.layer_scores import LayerScorer
from layermix.probes.seeds import seeded

PAPER_C = 0.001

Layer = int | Literal["first", "middle", "last"] | None


class Member(NamedTuple):
    """An untrained probe, with the sites that it is to read and its weight in the whole."""

    probe: Probe
    sites: list[Site]
    weight: float = 1.0


Plan = list[Member]
"""All that is chosen before a fit. A probe that is no ensemble is its own one member."""


class Probe(Configured, LightningModule):
    """Maps raw (batch, site, width) states to (batch,) logits that rise with hallucination.

    A probe has no parameters until it is fitted. Every `Trainer.fit` starts anew: `select` makes
    a plan from the training rows, and `follow` builds the layers for it.

    Args:
        layer: The decoder block to read: a number from 0, `first`, `middle` or `last`. By default
            inner cross-validation chooses it.
        pooling: `last` is the last response token and `mean` the mean over the response; `max` and
            `prompt`, the token before the response, are extracted when a probe asks for them.
    """

    cross_layer: ClassVar[bool] = False
    """Whether it reads several layers, by default all, instead of one."""
    learns_from_others: bool = False
    """Whether the datasets of `--others` join its training rows."""
    epochs: int = 1
    """The default of the Trainer's `max_epochs`."""
    batch_size: int | None = None
    """Rows per step and process, or None for a probe that is solved in one step."""
    fewest_steps: int = 0
    """In an epoch. A small dataset is repeated to fill them."""
    balanced: bool = False
    """Whether batches draw both classes equally often."""
    validates: bool = True
    """Whether a minibatch probe sets rows aside to choose its epoch."""
    ranking_C: float = PAPER_C
    """The inverse penalty of the L2-LR that ranks layers for this probe."""
    fixed_scale: bool = False
    """Whether its logits mean the same in every fit, so that calibration need not rescale them."""
    storable: bool = True
    """False if only a pickle could hold it. It is then never written to a file."""
    locates: bool = False
    """Whether `judge` gives logits for the tokens too."""
    chooses_precision: bool = True
    """False where the Trainer's precision was asked for, and is not just its default."""
    next_plan: Plan | None = None
    """Given by a caller that has selected already. It serves one fit."""
    data: ActivationDataModule
    """What it is being fitted to."""

    def __init__(self, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__()
        self.hparams.update(self.init_args)
        self.layer, self.pooling = layer, pooling
        self.sites: list[Site] = []
        self.width = 0
        self.depth: int | None = None
        self.origin: Origin | None = None
        self.trained_on: str | None = None
        self._seen = Collector("fq")

    def build(self) -> None:
        """Create parameters and buffers for `self.sites` and `self.width`."""
        raise NotImplementedError

    def check(self, supply: Supply) -> None:
        """Raise `NotApplicable` if the data lacks something that this probe needs."""

    def require_storable(self) -> None:
        """Raise if it cannot be saved as a detector."""
        if not self.storable:
            raise InputError(
                "This probe cannot be saved: only a pickle could hold it, and opening one can run "
                "any code. Evaluate it with `layermix compare`."
            )

    def extra_sites(self, supply: Supply) -> list[Site]:
        """What it reads beyond the pooled states that every run extracts."""
        return []

    def candidates(self, available: list[Site]) -> list[Site]:
        """Every layer under this probe's pooling. Raises if what the probe reads is not there."""
        layer = self.layer if isinstance(self.layer, int) else available[0].layer
        require_sites([Site(layer, self.pooling, available[0].signal)], available)
        return [site for site in available if site.pooling == self.pooling]

    def choose_sites(self, data: ActivationDataModule, scorer: LayerScorer) -> list[Site]:
        sites = self.candidates(data.activations.sites)
        if isinstance(self.layer, str):
            return [named_layers(sites)[self.layer]]
        if self.layer is not None:
            return [site for site in sites if site.layer == self.layer]
        if self.cross_layer or len(sites) == 1:
            return sites
        return scorer(sites, self.ranking_C).best(1)

    def select(self, data: ActivationDataModule, scorer: LayerScorer) -> Plan:
        """Choose from the training rows alone. It changes nothing."""
        self.check(data.supply)
        return [Member(self, self.extra_sites(data.supply) or self.choose_sites(data, scorer))]

    def follow(self, plan: Plan, data: ActivationDataModule) -> None:
        """Become the untrained probe of `plan`."""
        ((_, self.sites, _),) = plan
        held = data.holding(self.sites)
        self.width, self.origin, self.depth = held.width, held.origin, data.depth
        self.trained_on = digest(data.train_rows.tobytes() + data.labels[data.train_rows].tobytes())
        with seeded(torch.device("cpu"), data.seed, self.sites[0].layer):
            self.build()

    def judge(self, batch: Batch) -> tuple[Tensor, ...]:
        """(batch,) logits and, from a probe that locates, (token,) logits too."""
        return (across_windows(self, batch),)

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        # No hook comes before Lightning turns an unset `max_epochs` into 1,000.
        is_unbounded = trainer and trainer.max_epochs is None and trainer.max_steps < 0
        if trainer and is_unbounded and trainer.state.fn == "fit":
            trainer.fit_loop.max_epochs = self.epochs
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        data, trainer = self.trainer.datamodule, self.trainer
        if not isinstance(data, ActivationDataModule):
            raise InputError("A probe runs on an ActivationDataModule. Pass one to the Trainer.")
        if stage == "fit":
            processes = Processes(
                trainer.strategy.root_device, trainer.global_rank, trainer.world_size
            )
            plan = self.next_plan or self.select(data, LayerScorer(data, processes=processes))
            self.next_plan = None
            self.follow(plan, data)
            self.train()  # Lightning keeps the mode that it finds, and a loaded probe's is eval
        elif not self.sites and not trainer.ckpt_path:
            raise InputError("This probe has not been trained. Fit it, or load a checkpoint.")
        if self.sites:
            self._order(data)

    def _order(self, data: ActivationDataModule) -> None:
        held = data.holding(self.sites)
        require_origin(held.origin, held.width, self.origin, self.width)
        order = Order(
            self.sites,
            self.batch_size,
            self.balanced,
            self.learns_from_others,
            self.validates,
            self.fewest_steps,
        )
        served = data.serve(order)
        for probe in self.modules():
            if isinstance(probe, Probe):
                probe.data = served

    def teardown(self, stage: str) -> None:
        for probe in self.eval().modules():
            if isinstance(probe, Probe) and hasattr(probe, "data"):
                del probe.data

    def predict_step(self, batch: Batch) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.judge(batch)[0]

    def validation_step(self, batch: Batch) -> None:
        self._seen.add(self.predict_step(batch), batch["labels"])

    def test_step(self, batch: Batch) -> None:
        self._seen.add(self.predict_step(batch), batch["labels"])

    def on_validation_epoch_end(self) -> None:
        self.log_dict({f"val_{name}": x for name, x in self.measure().items()}, sync_dist=True)

    def on_test_epoch_end(self) -> None:
        self.log_dict({f"test_{name}": x for name, x in self.measure().items()}, sync_dist=True)

    def measure(self) -> dict[str, float]:
        """Of the rows that the steps have seen since the last call."""
        logits, labels = map(torch.from_numpy, self._seen.columns())
        self._seen = Collector("fq")
        if not logits.isfinite().all():
            raise InputError("Training diverged: scores are not finite. Lower the probe's lr.")
        return {
            "loss": float(F.binary_cross_entropy_with_logits(logits, labels.float())),
            "auroc": float(auroc(logits, labels)),
            "auprc": float(binary_average_precision(unit_ranks(logits), labels)),
        }

    def describe(self) -> dict[str, Any]:
        """All that `restore` needs to make this probe again, weights aside."""
        about = {name: getattr(self, name) for name in ("sites", "width", "depth", "trained_on")}
        origin = self.origin and asdict(self.origin)
        return plain({"format_version": FORMAT_VERSION, "probe": self, **about, "origin": origin})

    def restore(self, description: dict[str, Any]) -> None:
        self.require_storable()
        self.sites = [Site(*site) for site in description["sites"]]
        self.width, self.depth = description["width"], description["depth"]
        self.origin = description["origin"] and Origin(**description["origin"])
        self.trained_on = description["trained_on"]
        with seeded(torch.device("cpu")):
            self.build()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["layermix"] = self.describe()
        if not self.storable:
            checkpoint["state_dict"] = {}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        description = migrated(checkpoint["layermix"], "The checkpoint")
        trainer = self._trainer
        # Under SLURM, Lightning loads an `hpc_ckpt` unasked, whichever fit left it.
        resumes = trainer and (trainer.state.fn == "fit" or "hpc_ckpt" in str(trainer.ckpt_path))
        if trainer and resumes and description["trained_on"] not in (None, self.trained_on):
            raise InputError(
                f"{trainer.ckpt_path} was trained on other rows than this probe, which would leak "
                "them. Remove it, or give each fit its own `default_root_dir`."
            )
        self.restore(description)
        if trainer:
            self._order(trainer.datamodule)  # type: ignore[attr-defined]


def one_a_layer(sites: Sequence[Site]) -> list[Site]:
    """Every layer, under the first pooling."""
    return [site for site in sites if site.pooling == sites[0].pooling]


def named_layers(sites: Sequence[Site]) -> dict[str, Site]:
    return {"first": sites[0], "middle": sites[len(sites) // 2], "last": sites[-1]}


def evenly_spaced(sites: Sequence[Site], count: int) -> list[Site]:
    """At most `count` of them, ending with the last."""
    return sorted({sites[-1 - step * len(sites) // count] for step in range(count)})


def rebuild(description: dict[str, Any], source: str | Path) -> Probe:
    """An untrained probe of the described kind and shape."""
    description = migrated(description, source)
    probe = instantiate(description["probe"])
    probe.restore(description)
    return probe
