"""Two ideas that `layermix_spans` does not use, on half of the sources that served its design.

Synthetic errors: each factual training answer comes again with one word made wrong.
Re-reading: the answer also stands before itself, so that its early words see its later ones.
"""

import re
from dataclasses import replace

import numpy as np

from benchmarks.harness import options
from benchmarks.ragtruth import HEADER, as_frame, held_out
from layermix import DataSettings, Row, load_data
from layermix.core.rows import Span, number
from layermix.datamodules.folds import CrossValidation
from layermix.sources.labelled import load_examples

NUMBER, NAME = re.compile(r"(?<=[a-z] )\d+\b"), re.compile(r"(?<=[a-z] )[A-Z][a-z]{2,}\b")
VERB = re.compile(r"\b(is|are|was|were|can|will)\b(?! not|\W?t\b)")


def corrupted(row: Row, names: list[str], random: np.random.Generator) -> Row | None:
    """With another number, another name or a negation, if it has a place for one."""
    places = {kind: list(kind.finditer(row.response)) for kind in (NUMBER, NAME, VERB)}
    if not (kinds := [kind for kind in places if places[kind]]):
        return None
    kind = kinds[random.integers(len(kinds))]
    old = places[kind][random.integers(len(places[kind]))]
    if kind is VERB:
        new = f"{old[0]} not"
    else:
        new = str(int(old[0]) + random.integers(1, 10) if kind is NUMBER else random.choice(names))
    text = row.response[: old.start()] + new + row.response[old.end() :]
    wrong = replace(row, response=text, spans=(Span(old.start(), old.start() + len(new)),))
    return wrong if new != old[0] else None


if __name__ == "__main__":
    given = options(__doc__, only="neither synthetic rereading")
    examples = load_examples(DataSettings(given.source))
    examples = examples.take(np.array(examples.extras["source_id"], int) % 3 == 1)
    rows, random = examples.rows, np.random.default_rng(0)
    folds = CrossValidation().assign(examples.labels, number(examples.groups), 5, 0)
    names = sorted({name for row in rows for name in NAME.findall(row.response)})
    wrong = {n: corrupted(rows[n], names, random) for n in np.flatnonzero(examples.labels == 0)}
    wrong = {n: row for n, row in wrong.items() if row}
    variants = {
        "neither": rows,
        "synthetic": [*rows, *wrong.values()],
        "rereading": [replace(r, prompt=f"{r.prompt}\n\nA draft:\n{r.answer}") for r in rows],
    }
    print(HEADER)
    for name in given.only.split():
        parents = [*range(len(rows)), *wrong][: len(variants[name])]
        frame = as_frame(variants[name], examples.take(parents).groups)
        data = load_data(frame, given.model, probe="layermix_spans")
        trains = [folds[parents] != fold for fold in range(5)]
        print(f"{name} | {held_out(examples, data, folds, trains)}", flush=True)
