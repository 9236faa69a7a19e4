"""Span labels in the forms that files have, and RAGTruth's folder."""

import json
from pathlib import Path

import numpy as np
import pytest

from layermix import DataSettings, InputError
from layermix.sources.labelled import load_examples
from layermix.sources.unlabelled import Unlabelled
from layermix.sources.writing import write_table

RESPONSE = " 😀 It is in Lima.\r\nIt is 東京. It is old. "


def load(cells, name="rows.jsonl", column="marks", **others):
    responses = [RESPONSE + "!" * n for n in range(len(cells))]
    write_table(Path(name), {"answer": responses, column: cells, **others})
    return load_examples(DataSettings(source=name, spans_column=column))


def marked(row):
    return [row.response[start:end] for start, end in row.spans]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx", ".parquet"])
@pytest.mark.parametrize(
    ("cell", "texts"),
    [
        ([{"start": 25, "end": 27, "text": "東京"}, {"start": 12, "end": 16}], ["Lima", "東京"]),
        ([{"start": 12, "end": 16, "label": "Evident Conflict"}], ["Lima"]),
        ([[14, 16], [9, 15], [10, 11]], ["in Lima"]),
        ("[(12, 16)]", ["Lima"]),
        ({"start": [12], "end": [16]}, ["Lima"]),
        (["old", "Lima"], ["Lima", "old"]),
        ("in Lima", ["in Lima"]),
        ([0, 1, 0], ["It is 東京."]),
        (["supported", "supported", "unsupported"], ["It is old."]),
        ([{"text": "It is", "correct": 1}, {"text": "It is", "correct": 0}], ["It is"]),
    ],
)
def test_every_form_marks_the_same_characters(cell, texts, suffix):
    examples = load([cell, None], f"rows{suffix}")
    assert examples.rows[0].response == RESPONSE
    assert [marked(row) for row in examples.rows] == [texts, []]
    assert (examples.labels.tolist(), examples.extras) == ([1, 0], {})


def test_a_columns_name_can_turn_its_sentence_labels_round():
    assert marked(load([[1, 1, 0]], column="sentence_supported").rows[0]) == ["It is old."]


def test_spans_in_any_order_cover_their_union_and_stand_apart():
    random = np.random.default_rng(0)
    starts = random.integers(30, size=(100, 4))
    cells = np.stack([starts, starts + random.integers(1, 8, starts.shape)], axis=2).tolist()
    examples = load(cells)
    assert examples.labels.all()
    for row, given in zip(examples.rows, cells, strict=True):
        covered = [at for span in row.spans for at in range(*span)]
        assert covered == sorted({at for pair in given for at in range(*pair)})
        assert (np.diff(np.ravel(row.spans)) > 0).all()


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([{"start": 13, "end": 17, "text": "Lima"}], "are 'ima.', not 'Lima'"),
        ([[12, 99]], "not a range"),
        ([[-4, 16]], "not offsets"),
        ([12, 16], r"\[\[start, end\]\]"),
        (["It is"], "more than once"),
        (["Riga"], "not in the response"),
        ([0, 1], "2 labels for 4 sentences"),
        ([{"sentence": "It is old.", "label": "B"}], "'B' does not say"),
        ([{"why": "wrong"}], "neither offsets nor text"),
    ],
)
def test_a_span_that_does_not_fit_is_named_with_its_row(cell, message):
    with pytest.raises(InputError, match=f"line 2, column 'marks': .*{message}"):
        load([[], cell])


def test_labels_beside_spans_must_agree_with_them(caplog):
    assert load([["Lima"], ["old"]], hallucinated=[1, 1]).labels.tolist() == [1, 1]
    assert load([["Lima"], [], []], hallucinated=[1, 1, 0]).labels.tolist() == [1, 1, 0]
    assert "1 hallucinated rows have no span" in caplog.text
    with pytest.raises(InputError, match="line 1: 'hallucinated' says factual"):
        load([["Lima"], []], hallucinated=[0, 1])


def test_a_detectors_own_spans_are_not_taken_for_labels():
    def spans(**more):
        write_table(Path("t.csv"), {"text": "ab", "spans": [[{"start": 0, "end": 1, **more}], []]})
        return load_examples(DataSettings(source="t.csv")).labels.tolist()

    assert spans() == [1, 0]
    with pytest.raises(InputError, match="no column of labels"):
        spans(score=0.9)


def test_ragtruths_folder_is_a_source_and_its_explanations_go_nowhere():
    sources = {
        "QA": {"question": "Where?", "passages": "In Riga."},
        "Summary": "An article.",
        "Data2txt": {"name": "Zoë"},
    }
    label = {"start": 3, "end": 7, "text": "Lima", "meta": "SECRET", "label_type": "SECRET"}
    about = {"model": "m", "split": "test", "quality": "good"}
    files = {
        "source_info": [
            {"source_id": task, "task_type": task, "source_info": source, "prompt": "Do it."}
            for task, source in sources.items()
        ],
        "response": [
            {"source_id": task, "response": f"In Lima {n}", "labels": [label] * n, **about}
            for task in sources
            for n in (0, 1)
        ],
    }
    Path("set").mkdir()
    for name, records in files.items():
        Path(f"set/{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    examples = load_examples(DataSettings(source="set"))
    assert [(row.prompt, row.context, marked(row)) for row in examples.rows[1::2]] == [
        ("Where?", "In Riga.", ["Lima"]),
        ("", "An article.", ["Lima"]),
        ("", '{"name": "Zoë"}', ["Lima"]),
    ]
    assert examples.groups == examples.extras["source_id"]
    assert list(examples.extras) == ["group", "task_type", "model", "source_id", "split", "quality"]
    ((table, rows),) = Unlabelled("set").pieces()
    assert [(r.prompt, r.context, r.answer) for r in rows] == examples.identities()
    assert "SECRET" not in repr((examples, table))


def test_ragtruth_has_its_known_sizes(real_data):
    examples = load_examples(DataSettings(source=str(real_data / "ragtruth")))
    lines = (real_data / "ragtruth/response.jsonl").read_text().splitlines()
    assert examples.labels.tolist() == [bool(json.loads(line)["labels"]) for line in lines]
    assert (len(examples), len(set(examples.groups))) == (2574, 429)
