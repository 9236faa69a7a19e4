"""The probe that the studies take apart, against the text alone."""

from scipy.special import expit

from layermix.reporting.findings import Findings
from layermix.reporting.tables import worst_errors
from layermix.reporting.verdict import verdict
from layermix.studies.lab import Lab


def errors(lab: Lab) -> Findings:
    logits, evaluation = lab.view.held_out(lab.view.l2lr()), lab.evaluation
    measured = evaluation.measure({"probe": logits} | evaluation.text_controls(lab.examples.rows))
    headline = verdict(measured, "probe", f"At {lab.where}, L2-LR")
    return Findings("Errors", headline, [worst_errors(lab.examples, expit(logits), "L2-LR")])
