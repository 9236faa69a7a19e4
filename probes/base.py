"""What every probe has in common: its sites, its origin, and how it is saved."""

import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from layermix.datamodules import ActivationDataModule
from layermix.datamodules.activations import Origin, Pooling, Site, require_sites
from layermix.datamodules.batches import Batch
from layermix.datamodules.errors import InputError, check_version
from layermix.datamodules.ranks import Ranks
from layermix.probes.configured import Configured, instantiate, plain
from layermix.probes.selection import LayerScores, score_layers

FORMAT_VERSION = 1
PAPER_C = 0.001


class Probe(Configured, LightningModule):
    """Maps raw (batch, site, width) states to (batch,) logits that rise with hallucination.

    A probe has no parameters until it meets its data: `attach` settles its sites, then `build`
    makes its layers. `Trainer.fit` does both if nobody has.

    Args:
        layer: The decoder block to read, from 0. By default inner cross-validation chooses it.
        pooling: `last` is the last response token, `mean` the mean over the response.
    """

    cross_layer: ClassVar[bool] = False
    """Whether it reads every layer instead of one."""
    epochs: int = 1
    """The default of `--trainer.max_epochs`."""
    batch_size: int | None = None
    """Rows per step and rank, or None for all training rows at once."""
    balanced: bool = False
    """Whether batches draw both classes equally often."""
    C: float = PAPER_C
    """The inverse penalty of the L2-LR that ranks layers for this probe."""

    def __init__(self, layer: int | None = None, pooling: Pooling = "last") -> None:
        super().__init__()
        self.hparams.update(self.init_args)
        self.layer, self.pooling = layer, pooling
        self.sites: list[Site] = []
        self.width = 0
        self.origin: Origin | None = None

    def build(self) -> None:
        """Create parameters and buffers for `self.sites` and `self.width`."""
        raise NotImplementedError

    def candidates(self, available: list[Site]) -> list[Site]:
        """Every layer under this probe's pooling. Raises if what the probe reads is not there."""
        require_sites([Site(self.layer or 0, self.pooling)], available)
        return [site for site in available if site.pooling == self.pooling]

    def choose_sites(self, data: ActivationDataModule, scores: LayerScores | None) -> list[Site]:
        candidates = self.candidates(data.activations.sites)
        if self.layer is not None:
            return [Site(self.layer, self.pooling)]
        if self.cross_layer or len(candidates) == 1:
            return candidates
        return (scores or self.rank_layers(data)).best(1)

    def rank_layers(self, data: ActivationDataModule) -> LayerScores:
        sites = self.candidates(data.activations.sites)
        ranks = Ranks(self._trainer.strategy.root_device if self._trainer else self.device)
        folds = [data.inner_folds()]
        return score_layers(data.activations, data.labels, folds, sites, self.C, ranks)[0]

    def attach(self, data: ActivationDataModule, scores: LayerScores | None = None) -> None:
        """Settle the sites from the training rows, whose layer `scores` may be at hand already."""
        self.place(self.choose_sites(data, scores), data.activations.width, data.activations.origin)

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
        if description["sites"] != plain(self.sites):
            self.restore(description)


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
