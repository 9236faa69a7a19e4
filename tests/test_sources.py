"""Frames, folders and Python's arguments as rows, and the input of scoring."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from layermix import InputError
from layermix.core.rows import Message, Row
from layermix.sources import unlabelled
from layermix.sources.arguments import prompts_from, rows_from
from layermix.sources.labelled import load_examples
from layermix.sources.settings import DataSettings, TextColumns, as_settings
from layermix.sources.unlabelled import Unlabelled
from layermix.sources.writing import write_table
from tests import tiny

COLUMNS = {
    "question": ["Who?", "Why?", None],
    "contexts": [["a", "b"], ["c"], []],
    "answer": [" Me", "So", None],
    "hallucinated": [True, False, False],
}
ROWS = [Row("Who?", " Me", "a\n\nb"), Row("Why?", "So", "c"), Row()]
ASK, ANSWER = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": " Me"}


def saved(dataset):
    dataset.save_to_disk("saved")
    return Path("saved")


def written(columns, name="rows.jsonl"):
    write_table(Path(name), columns)
    return name


FORMS = {
    "frame": lambda: pd.DataFrame(COLUMNS),
    "frame with an index": lambda: pd.DataFrame(COLUMNS).set_index("question"),
    "frame of nullable types": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "frame from parquet": lambda: pd.read_parquet(written(COLUMNS, "t.parquet")),
    "dataset": lambda: datasets.Dataset.from_dict(COLUMNS).with_format("numpy"),
    "folder": lambda: saved(datasets.Dataset.from_dict(COLUMNS)),
    "splits": lambda: saved(datasets.DatasetDict(dev=datasets.Dataset.from_dict(COLUMNS))),
    "options": lambda: {"source": Path(written(COLUMNS)), "response_column": "answer"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_source_gives_the_same_rows(form):
    data = FORMS[form]()
    examples = load_examples(as_settings(data))
    assert (examples.rows, examples.labels.tolist()) == (ROWS[:2], [1, 0])
    source = Unlabelled(data)
    assert [row for _, rows in source.pieces() for row in rows] == ROWS
    assert (source.count, source.unused) == (3, ["hallucinated"])
    assert source.fields == {"prompt", "context"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1, 2], "type list. Pass a path, a pandas DataFrame"),
        (COLUMNS, "'question' is not a data option"),
        ("data/rows.csv", "is not a file"),
        ("rows", "is not a file"),
        (".", "neither one that `save_to_disk` wrote"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named"),
        (pd.DataFrame({"text": ["a", ["b"]]}), "DataFrame, position 1"),
    ],
)
def test_what_is_no_source_is_told_what_to_pass(data, message):
    with pytest.raises(InputError, match=message):
        load_examples(as_settings(data))


def test_settings_and_tables_load_nothing_heavy():
    script = f"""
import csv, sys
limit = csv.field_size_limit()
from layermix.sources import arguments, labelled, settings, unlabelled
assert not {{"torch", "scipy", "pandas", "datasets"}} & set(sys.modules)
labelled.load_examples(settings.as_settings({written(COLUMNS, "t.csv")!r}))
assert "torch" not in sys.modules and csv.field_size_limit() == limit
print("light")
"""
    assert "light" in tiny.python("-c", script).stdout


def test_pieces_are_bounded_by_rows_and_by_characters(monkeypatch):
    monkeypatch.setattr(unlabelled, "PIECE_ROWS", 10)
    monkeypatch.setattr(unlabelled, "PIECE_CHARACTERS", 2500)
    texts = ["x" * 1000] * 6 + ["y"] * 25
    source = Unlabelled(written({"words": texts}), TextColumns(text_column="words"))
    assert [len(rows) for _, rows in source.pieces()] == [3, 3, 10, 10, 5]
    assert source.fields == set()


def test_all_pieces_read_the_same_columns(monkeypatch):
    monkeypatch.setattr(unlabelled, "PIECE_ROWS", 1)
    Path("t.jsonl").write_text('{"answer": "a", "document": "7"}\n{"answer": "b", "context": "c"}')
    pieces = list(Unlabelled("t.jsonl").pieces())
    assert [rows[0].context for _, rows in pieces] == ["", "c"]
    assert list(pieces[0][0].columns) == list(pieces[1][0].columns)


@pytest.mark.parametrize("texts", ["ab", "abcd"])
def test_an_input_that_changes_length_while_it_is_scored_is_an_error(texts):
    source = Unlabelled(written({"text": "abc"}))
    written({"text": texts})
    with pytest.raises(InputError, match="changed while"):
        list(source.pieces())


def test_a_cell_too_long_for_a_workbook_is_found_before_scoring():
    source = Unlabelled(written({"text": "ab", "notes": ["\x0b", "x" * 40_000]}))
    source.check_writable(Path("out.csv"))
    with pytest.raises(InputError, match="line 2: 'notes' has 40,000 characters"):
        source.check_writable(Path("out.xlsx"))


def test_activations_are_an_input_too():
    np.savez("t.npz", hidden=np.ones((3, 2, 4)), id=[5, 6, 7])
    source = Unlabelled("t.npz")
    ((table, rows),) = source.pieces()
    assert (source.count, source.hidden.shape) == (3, (3, 2, 4))
    assert (table.columns, rows) == ({"id": [5, 6, 7]}, [])


CHAT = (Message("user", "Who?"), Message("assistant", "Me"), Message("user", "Who?"))


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (("x",), [Row("", "x")]),
        ((None, np.array(["x", ""])), [Row("", "x"), Row()]),
        ((" p ", ("x", "y"), "c"), [Row("p", "x", "c"), Row("p", "y", "c")]),
        (("Who?", " Me", ["a", "b"]), ROWS[:1]),
        (("p", "x", {"a": 1}), [Row("p", "x", '{"a": 1}')]),
        ([pd.Series(COLUMNS[c], [9, 0, 4]) for c in ("question", "answer", "contexts")], ROWS),
        ((pd.DataFrame(COLUMNS),), ROWS),
        ((datasets.Dataset.from_dict(COLUMNS),), ROWS),
        ((pd.DataFrame(COLUMNS).to_dict("records"),), ROWS),
        ((pd.DataFrame(COLUMNS)[:0],), []),
        ((ROWS,), ROWS),
        ((ROWS[0],), ROWS[:1]),
        (([ASK, ANSWER],), [Row("Who?", " Me")]),
        (([[ASK, ANSWER], [ASK, ANSWER] * 2],), [Row("Who?", " Me"), Row(CHAT, " Me")]),
        (([ASK, ANSWER, ASK], ["x", "y"]), [Row(CHAT, "x"), Row(CHAT, "y")]),
        (([CHAT, "p"], iter("xy")), [Row(CHAT, "x"), Row("p", "y")]),
        (([],), []),
    ],
)
def test_a_calls_arguments_become_rows(arguments, rows):
    assert rows_from(*arguments) == rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["p", "q"], ["x", "y", "z"]), "2 prompts for 3 responses"),
        (("p", ["x", "y", "z"], ["a", "b"]), "2 contexts for 3 responses"),
        (("p", ["x", 3]), "Row 1 .* must be text"),
        (([ASK],), "must end with the assistant's answer"),
        ((7,), "type int"),
        (("p", "x", b"c"), "type bytes"),
        (("p", pd.DataFrame(COLUMNS)), "the only argument"),
    ],
)
def test_arguments_that_do_not_fit_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        rows_from(*arguments)


def test_prompts_to_answer_carry_their_contexts():
    asked = [Row(row.prompt, "", row.context) for row in ROWS]
    assert prompts_from(pd.DataFrame(COLUMNS)) == asked
    assert prompts_from(COLUMNS["question"], COLUMNS["contexts"]) == asked
    assert prompts_from([ASK], ["a", "b"]) == asked[:1]


def test_a_frame_is_named_by_its_type():
    settings = DataSettings(source=pd.DataFrame(COLUMNS))
    assert (settings.in_memory, settings.title) == (True, "DataFrame")
    assert (as_settings("a/b.csv").in_memory, as_settings("a/b.csv").title) == (False, "b")
