"""The paper's analyses. Each is a function from a `Lab` to `Findings`."""

from collections.abc import Callable, Sequence

from layermix.core.errors import NotApplicable
from layermix.llm.model import require_reachable
from layermix.reporting.findings import Findings
from layermix.sources.examples import Examples
from layermix.studies.controls import controls
from layermix.studies.geometry import geometry
from layermix.studies.lab import Lab, StudySettings
from layermix.studies.layers import layers
from layermix.studies.scaling import scaling
from layermix.studies.steering import multiple_choice, steering
from layermix.studies.sweeps import label_efficiency, linearity, regularization, sparsity
from layermix.studies.transfer import transfer

STUDIES: dict[str, Callable[[Lab], Findings]] = {
    "geometry": geometry,
    "layers": layers,
    "regularization": regularization,
    "sparsity": sparsity,
    "linearity": linearity,
    "label_efficiency": label_efficiency,
    "controls": controls,
    "transfer": transfer,
    "steering": steering,
    "scaling": scaling,
}

__all__ = ["STUDIES", "Lab", "StudySettings", "require"]


def require(name: str, examples: Sequence[Examples], settings: StudySettings) -> None:
    """Raise, before any slow work, if a study lacks what it needs."""
    if name == "transfer" and len(examples) < 2:
        raise NotApplicable("It needs a second dataset: add one with --others+.")
    if name == "steering":
        multiple_choice(examples[0])
    if name == "scaling":
        if not settings.models or not all(dataset.responses for dataset in examples):
            raise NotApplicable("It needs text, and models named with --study.models.")
        for model in settings.models:
            require_reachable(model)
