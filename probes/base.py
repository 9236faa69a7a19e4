"""What every probe has in common: its sites, its origin, and how it is saved."""

import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from layermix.core.errors import InputError, check_version
from layermix.core.processes import Processes
from layermix.core.sites import Origin, Pooling, Site, require_sites
from layermix.datamodules import ActivationDataModule
from layermix.datamodules.batches import Batch
from layermix.datamodules.module import Supply
from layermix.probes.configured import Configured, instantiate, plain
from layermix.probes.layer_scores import LayerScorer, Rank

FORMAT_VERSION = 1
PAPER_C = 0.001

Layer = int | Literal["first", "middle", "last"] | None


class Probe(Configured, LightningModule):
    """Maps raw (batch, site, width) states to (batch,) logits that rise with hallucination.

    A probe has no parameters until it meets its data: `attach` settles its sites, then `build`
    makes its layers. `Trainer.fit` does both if nobody has.

    Args:
        layer: The decoder block to read: a number from 0, `first`, `middle` or `last`. By default
            inner cross-validation chooses it.
        pooling: `last` is the last response token, `mean` the mean over the response.
    """

    cross_layer: ClassVar[bool] = False
    """Whether it reads several layers, by default all, instead of one."""
    learns_from_others: ClassVar[bool] = False
    """Whether the datasets of `--others` join its training rows."""
    epochs: int = 1
    """The default of `--trainer.max_epochs`."""
    batch_size: int | None = None
    """Rows per step and rank, or None for all training rows at once."""
    balanced: bool = False
    """Whether batches draw both classes equally often."""
    ranking_C: float = PAPER_C
    """The inverse penalty of the L2-LR that ranks layers for this probe."""

    def __init__(self, layer: Layer = None, pooling: Pooling = "last") -> None:
        super().__init__()
        self.hparams.update(self.init_args)
        self.layer, self.pooling = layer, pooling
        self.sites: list[Site] = []
        self.width = 0
        self.origin: Origin | None = None

    def build(self) -> None:
        """Create parameters and buffers for `self.sites` and `self.width`."""
        raise NotImplementedError

    def check(self, supply: Supply) -> None:
        """Raise `NotApplicable` if the data lacks something that this probe needs."""

    def candidates(self, available: list[Site]) -> list[Site]:
        """Every layer under this probe's pooling. Raises if what the probe reads is not there."""
        require_sites(
            [Site(self.layer if isinstance(self.layer, int) else 0, self.pooling)], available
        )
        return [site for site in available if site.pooling == self.pooling]

    def choose_sites(self, data: ActivationDataModule, rank: Rank) -> list[Site]:
        sites = self.candidates(data.activations.sites)
        if isinstance(self.layer, str):
            return [named_layers(sites)[self.layer]]
        if self.layer is not None:
            return [Site(self.layer, self.pooling)]
        return sites if self.cross_layer or len(sites) == 1 else rank(sites, self.ranking_C).best(1)

    def attach(self, data: ActivationDataModule, rank: Rank | None = None) -> None:
        """Settle the sites from the training rows, whose layers `rank` may have scored already."""
        self.check(data.supply)
        if rank is None:
            processes = Processes(
                self._trainer.strategy.root_device if self._trainer else self.device
            )
            rank = LayerScorer(data, lambda: [data.inner_folds()], processes).of(0)
        self.settle(data, rank)

    def settle(self, data: ActivationDataModule, rank: Rank) -> None:
        self.place(self.choose_sites(data, rank), data.activations.width, data.activations.origin)

    def place(self, sites: list[Site], width: int, origin: Origin | None) -> None:
        self.sites, self.width, self.origin = sites, width, origin
        self.build()

    @property
    def data(self) -> ActivationDataModule:
        """The data module of the current Trainer."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, ActivationDataModule):
            raise InputError("A probe runs on an ActivationDataModule. Pass one to the Trainer.")
        return data

    def setup(self, stage: str) -> None:
        data = self.data
        if stage == "fit":
            self.train()  # Lightning keeps the mode that it finds, and a loaded probe's is eval
        if not self.sites and stage == "fit":
            self.attach(data)
        elif not self.sites and not self.trainer.ckpt_path:
            raise InputError("This probe has not been trained. Fit it, or load a checkpoint.")
        elif self.sites:
            theirs, ours = data.activations.origin, self.origin
            other_model = ours and theirs and ours.weights != theirs.weights
            if other_model or data.activations.width != self.width:
                raise InputError("These activations come from another model than the probe's.")
            require_sites(self.sites, data.activations.sites)

    def predict_step(self, batch: Batch) -> Tensor:
        return self(batch["hidden"]).float()

    def describe(self) -> dict[str, Any]:
        """All that `restore` needs to make this probe again, weights aside."""
        origin = self.origin and asdict(self.origin)
        about = {"sites": self.sites, "width": self.width, "origin": origin}
        return plain({"format_version": FORMAT_VERSION, "probe": self, **about})

    def restore(self, description: dict[str, Any]) -> None:
        origin = description["origin"] and Origin(**description["origin"])
        self.place([Site(*site) for site in description["sites"]], description["width"], origin)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["layermix"] = self.describe()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        description = checkpoint["layermix"]
        check_version(description["format_version"], FORMAT_VERSION, "The checkpoint")
        # A resumed fit keeps its layers, which the trainer may already have wrapped.
        if description != self.describe():
            self.restore(description)


def named_layers(sites: list[Site]) -> dict[str, Site]:
    return {"first": sites[0], "middle": sites[len(sites) // 2], "last": sites[-1]}


def evenly_spaced(sites: list[Site], count: int) -> list[Site]:
    """At most `count` of them, ending with the last."""
    return sorted({sites[-1 - step * len(sites) // count] for step in range(count)})


def rebuild(description: dict[str, Any], source: str | Path) -> Probe:
    """An untrained probe of the described kind and shape."""
    check_version(description["format_version"], FORMAT_VERSION, str(source))
    probe = instantiate(description["probe"])
    probe.restore(description)
    return probe


def load_checkpoint(path: str | Path) -> Probe:
    """The probe in a Lightning checkpoint, whatever its class, on the CPU and ready to predict."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        description = checkpoint["layermix"]
    except (RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged, or is not the checkpoint of a probe.") from error
    probe = rebuild(description, path)
    probe.load_state_dict(checkpoint["state_dict"])
    return probe.eval()
