"""Any scikit-learn classifier as a probe."""

import pkgutil
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
lazy from sklearn.base import clone, is_classifier

from layermix.core.errors import InputError
from layermix.core.sites import Pooling
from layermix.datamodules.batches import Batch, States
from layermix.numerics.scaler import Scaler
from layermix.probes.base import Layer
from layermix.probes.linear import SolvedProbe


class Classifier(SolvedProbe):
    """A scikit-learn classifier on one layer's standardised states. It cannot be saved.

    Args:
        estimator: The import path of its class, such as `sklearn.svm.SVC`.
        arguments: Those of that class. A `random_state` that is left out follows the seed.
    """

    storable = False

    def __init__(
        self,
        estimator: str,
        arguments: dict[str, Any] | None = None,
        layer: Layer = None,
        pooling: Pooling = "last",
    ) -> None:
        super().__init__(layer, pooling)
        if (kind := estimator_class(estimator)) is None:
            raise InputError(f"{estimator} is not the import path of a scikit-learn classifier.")
        try:
            self.model = kind(**arguments or {})
        except TypeError as error:
            raise InputError(f"The arguments do not suit {estimator}: {error}") from error
        has_scores = any(hasattr(self.model, way) for way in ("decision_function", "predict_proba"))
        if not (is_classifier(self.model) and has_scores):
            raise InputError(
                f"{estimator} must be a classifier with `decision_function` or `predict_proba`."
            )

    @classmethod
    def like(cls, model: Any) -> Self:
        """With the class and the arguments of an estimator."""
        return cls(f"{type(model).__module__}.{type(model).__name__}", model.get_params(deep=False))

    def changed(self, options: Mapping[str, Any], C: float | None = None) -> Self:
        """With another `layer`, `pooling` or argument of the estimator, and `C` if it has one."""
        ours = {key: options[key] for key in options.keys() & {"layer", "pooling"}}
        theirs = dict(self.init_args["arguments"] or {})
        if C is not None and "C" in self.model.get_params():
            theirs["C"] = C
        theirs |= {key: value for key, value in options.items() if key not in ours}
        changed: dict[str, Any] = self.init_args | ours | {"arguments": theirs}
        return type(self)(**changed)

    def build(self) -> None:
        self.scaler = Scaler(1, self.width)

    def solve(self, states: States, batch: Batch) -> None:
        model = clone(self.model)
        if (self.init_args.get("arguments") or {}).get("random_state") is None:
            seeds = model.get_params().keys() & {"random_state"}
            model.set_params(**dict.fromkeys(seeds, self.data.seed))
        self.scaler.fit(states.chunks())
        self.model = model.fit(self._input(states.whole()), batch["labels"].cpu().numpy())

    def logits(self, hidden: Tensor) -> Tensor:
        x = self._input(hidden)
        if hasattr(self.model, "decision_function"):
            logits = torch.from_numpy(self.model.decision_function(x))
        else:
            # In logs, and bounded: a tree's probabilities reach 0 and 1.
            logs = torch.from_numpy(self.model.predict_proba(x)).double().clamp_min(1e-30).log()
            logits = logs[:, 1] - logs[:, 0]
        return logits.to(hidden.device, torch.float32)

    def get_extra_state(self) -> Any:
        """For the job's other processes. No file ever holds it."""
        return self.model

    def set_extra_state(self, state: Any) -> None:
        self.model = state

    def _input(self, hidden: Tensor) -> np.ndarray:
        return self.scaler(hidden)[:, 0].cpu().numpy()


def estimator_class(path: str) -> Any:
    """The class at an import path if it is an estimator of scikit-learn's kind, else None."""
    try:
        kind = pkgutil.resolve_name(path)
    except ImportError, AttributeError, ValueError:
        return None
    return kind if isinstance(kind, type) and is_estimator(kind) else None


def is_estimator(thing: object) -> bool:
    return hasattr(thing, "fit") and hasattr(thing, "get_params")
