"""What a result amounts to, in a sentence or two."""

from layermix.fitting.statistics import CHANCE, Measured

CONTROLS = {
    "length": "Length alone",
    "tfidf": "TF-IDF of the response",
    "overlap": "Word overlap with the context",
}


def verdict(measured: Measured, key: str, name: str) -> str:
    """The AUROC of `key`, and whether it beats chance and the strongest text-only control."""
    own = measured.metrics[key]
    said = f"{name} reaches an AUROC of {own.auroc:.3f}"
    present = [control for control in CONTROLS if control in measured.metrics]
    best = max(present, key=lambda control: measured.metrics[control].auroc, default=None)
    control = best and (
        f"the text-only control ({CONTROLS[best]}, {measured.metrics[best].auroc:.3f})"
    )
    if measured.no_interval:
        rivals = f"chance or from {control}" if control else "chance"
        return f"{said}, which these rows cannot tell from {rivals}. {measured.no_interval}"

    said += f" (95% interval {own.auroc_low:.3f} to {own.auroc_high:.3f})."
    if own.auroc_high < CHANCE:
        return f"{said} That is worse than chance: it ranks factual rows above hallucinated ones."
    if not measured.has_skill(key):
        return f"{said} That is no better than chance."
    if best is None:
        return said
    gap = measured.difference(key, best)
    if measured.beats(key, best):
        return f"{said} It beats {control} by {gap.difference:.3f}."
    # A control that finds nothing in the wording is no reason to suspect the wording.
    doubt = ", so it may be reading only the wording" if measured.has_skill(best) else ""
    return (
        f"{said} It does not beat {control}: the difference is {gap.difference:+.3f} "
        f"({gap.difference_low:+.3f} to {gap.difference_high:+.3f}){doubt}."
    )
