"""Lookback Lens (Chuang et al. 2024)."""

from layermix.core.errors import NotApplicable
from layermix.core.sites import Site
from layermix.datamodules.module import Supply
from layermix.probes.base import one_a_layer
from layermix.probes.linear import FeatureProbe


class LookbackLens(FeatureProbe):
    """Logistic regression on how much each head looks at the context, against the response so far.

    A head's ratio is of its mean weight on a context token to that plus its mean weight on a
    response token, averaged over the response. Where a row has no context, its prompt stands in.
    """

    cross_layer = True

    def __init__(self, C: float = 0.01) -> None:
        super().__init__(C)

    def candidates(self, available: list[Site]) -> list[Site]:
        return one_a_layer(available)

    def check(self, supply: Supply) -> None:
        if not (supply.reader and supply.reader.attends):
            raise NotApplicable(
                "Lookback Lens needs text, and a model whose attention can be read."
            )
        if not supply.reader.has_context:
            raise NotApplicable("Lookback Lens needs rows with a context.")

    def extra_sites(self, supply: Supply) -> list[Site]:
        self.check(supply)
        assert supply.reader
        return [Site(layer, "mean", "lookback") for layer in range(supply.reader.depth)]
