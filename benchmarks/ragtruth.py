"""`layermix_spans` on RAGTruth by task: from a finished run, or with fewer labelled sources.

With --study geometry, that study within each task, on the responses' mean states.
The probe was designed on the sources whose id is no multiple of 3. The others confirm it.
"""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.harness import options
from layermix import DataSettings, Row, load_data
from layermix.datamodules import ActivationDataModule
from layermix.detection.calibration import cross_flags
from layermix.detection.marking import Suspect, cross_mark, span_counts
from layermix.fitting.fitter import Fitter
from layermix.llm.passes import units_of
from layermix.probes import LayerMixSpans
from layermix.sources.examples import Examples
from layermix.sources.labelled import load_examples
from layermix.studies import STUDIES, Lab, StudySettings

TASKS = ("QA", "Summary", "Data2txt")
HEADER = "Rows | AUROC: QA / summary / data / mean | F1: by task / all | Span F1: by task / all"


def figures(
    examples: Examples, scores: np.ndarray, folds: np.ndarray, found: list, among: np.ndarray
) -> str:
    """Thresholds are those of the other folds."""
    labels, tasks = examples.labels, np.array(examples.extras["task_type"])
    flags, counts = cross_flags(scores, labels, folds), span_counts(examples.rows, found)
    parts = [among & (tasks == task) for task in TASKS]
    areas = [roc_auc_score(labels[rows], scores[rows]) for rows in parts]
    of_responses = [f1_score(labels[rows], flags[rows]) for rows in (*parts, among)]
    of_spans = [2 * counts[rows, 0].sum() / counts[rows, 1:].sum() for rows in (*parts, among)]
    return " | ".join(
        [
            " / ".join(f"{area:.3f}" for area in (*areas, np.mean(areas))),
            *(" / ".join(f"{100 * f1:.1f}" for f1 in own) for own in (of_responses, of_spans)),
        ]
    )


def of_run(examples: Examples, run: Path) -> None:
    table = pd.read_csv(run / "predictions.csv")
    found = [[Suspect(**span) for span in json.loads(cell)] for cell in table["spans"]]
    unseen = table["source_id"].to_numpy() % 3 == 0
    for name, among in ("all", unseen | True), ("design", ~unseen), ("confirmation", unseen):
        scores, folds = table["score"].to_numpy(), table["fold"].to_numpy()
        print(f"{name} | {figures(examples, scores, folds, found, among)}")


def held_out(
    examples: Examples, data: ActivationDataModule, folds: np.ndarray, trains: list[np.ndarray]
) -> str:
    """The figures of `examples`, which are the first rows of `data`, from a mask for each fold."""
    fitter, units = Fitter(), units_of(examples.rows, data.reader.tokens[: len(examples)])
    scores, tokens = np.zeros(len(folds)), np.zeros(len(units.ranges))
    for fold, train in enumerate(trains):
        part = data.subset(train, test := np.flatnonzero(folds == fold))
        predicted = fitter.predict(fitter.fit(LayerMixSpans(), part), part)
        scores[test], tokens[units.tokens(test)] = predicted
    found = cross_mark(examples.rows, units, tokens, examples.labels, folds)
    return figures(examples, scores, folds, found, folds >= 0)


def as_frame(rows: list[Row], groups: list[str]) -> pd.DataFrame:
    texts = [{"prompt": r.prompt, "context": r.context, "response": r.response} for r in rows]
    return pd.DataFrame(texts).assign(spans=[list(map(list, r.spans)) for r in rows], group=groups)


def with_sources(examples: Examples, source: str, model: str, size: int) -> None:
    """Each fold trains on `size` of the other folds' sources. Larger sizes take more folds."""
    data = load_data(source, model, probe="layermix_spans")
    total = data.groups.max() + 1
    folds = data.cv.assign(data.labels, data.groups, max(5, math.ceil(total / (total - size))), 0)
    order = np.random.default_rng(0).permutation(total)[data.groups]
    trains = [np.isin(order, np.unique(order[folds != n])[:size]) for n in range(folds.max() + 1)]
    print(f"{size} sources | {held_out(examples, data, folds, trains)}", flush=True)


def by_task(examples: Examples, model: str, study: str) -> None:
    frame = as_frame(examples.rows, examples.groups)
    for task, part in frame.groupby(np.array(examples.extras["task_type"])):
        lab = Lab.of(load_data(part, model), StudySettings(pooling="mean"))
        print(f"{task}: {STUDIES[study](lab)}", flush=True)


if __name__ == "__main__":
    given = options(__doc__, run="", study="", sizes="50 100 200 400")
    examples = load_examples(DataSettings(given.source))
    if given.study:
        by_task(examples, given.model, given.study)
    elif given.run:
        print(HEADER)
        of_run(examples, Path(given.run))
    else:
        print(HEADER)
        for size in map(int, given.sizes.split()):
            with_sources(examples, given.source, given.model, size)
