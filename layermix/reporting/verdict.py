"""What a result amounts to, in a sentence or two."""

from layermix.fitting.statistics import Measured
from layermix.reporting.tables import TITLES


def verdict(measured: Measured, key: str, name: str) -> str:
    """The AUROC of `key`, and whether it beats the better of the text-only controls."""
    own = measured.metrics[key]
    interval = f"{own.auroc_low:.3f} to {own.auroc_high:.3f}"
    said = f"{name} reaches an AUROC of {own.auroc:.3f} (95% interval {interval})."
    controls = [control for control in ("length", "tfidf") if control in measured.metrics]
    if not controls:
        return said + ("" if own.auroc_low > 0.5 else " That is no better than chance.")
    best = max(controls, key=lambda control: measured.metrics[control].auroc)
    gap = measured.difference(key, best)
    control = f"the text-only control ({TITLES[best]}, {measured.metrics[best].auroc:.3f})"
    if gap.difference_low > 0:
        return f"{said} It beats {control} by {gap.difference:.3f}."
    return (
        f"{said} It does not beat {control}: the difference is {gap.difference:+.3f} "
        f"({gap.difference_low:+.3f} to {gap.difference_high:+.3f}), so it may be reading only the "
        "wording."
    )
