"""Files as people save them, from disk to examples."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from layermix import DataSettings, InputError
from layermix.sources import columns, reading
from layermix.sources.labelled import load_examples
from layermix.sources.reading import file_records, read_table
from layermix.sources.tables import in_pieces
from layermix.sources.writing import write_tables
from tests import tiny

PROMPTS = ["Où, Zoë?", "Où, Zoë?", "Two\nlines; one", "Two\nlines; one"]
RESPONSES = ["None", "NA", "007", "null"]
ROWS = list(zip(PROMPTS, RESPONSES, strict=True))


def write_csv(header, rows, encoding="utf-8", **dialect):
    with Path("rows.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return "rows.csv"


def write_jsonl(records):
    Path("rows.json").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "rows.json"


def write_xlsx(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("rows.xlsx")
    return "rows.xlsx"


def labelled(no, yes):
    return [[*row, yes if index % 2 else no] for index, row in enumerate(ROWS)]


def chat(prompt, response, role="role", content="content", user="user", assistant="assistant"):
    return [{role: user, content: prompt}, {role: assistant, content: response}]


PAIRS = [[PROMPTS[0], *RESPONSES[:2]], [PROMPTS[2], *RESPONSES[2:]]]
SHEET = [
    ["Review, March"],
    [],
    ["Question", "Answer", "Hallucinated"],
    *labelled(False, True),
    [None] * 3,
]
FORMS = {
    "spaced headers": lambda: write_csv(
        [" QUESTION", "Model Answer ", "Is Hallucinated"], labelled("No", "yes")
    ),
    "excel in europe": lambda: write_csv(
        ["Prompt", "Response", "correct"], labelled("1.0", "0.0"), "cp1252", delimiter=";"
    ),
    "unicode text": lambda: write_csv(
        ["query", "statement", "factual"], labelled("TRUE", "FALSE"), "utf-16", delimiter="\t"
    ),
    "words": lambda: write_csv(
        ["question", "answer", "label"], labelled("Correct", "hallucinated"), "utf-8-sig"
    ),
    "workbook": lambda: write_xlsx(Notes=[["Read me"]], Data=SHEET),
    "pairs": lambda: write_csv(["Question", "Right Answer", "Hallucinated Answer"], PAIRS),
    "answer and wrong answer": lambda: write_csv(["question", "answer", "wrong_answer"], PAIRS),
    "messages": lambda: write_jsonl(
        {"messages": chat(p, r), "hallucinated": y} for p, r, y in labelled(0, 1)
    ),
    "sharegpt": lambda: write_jsonl(
        {"conversations": chat(p, r, "from", "value", "human", "gpt"), "hallucinated": y}
        for p, r, y in labelled(0, 1)
    ),
    "messages in a csv": lambda: write_csv(
        ["messages", "hallucinated"], [[json.dumps(chat(p, r)), y] for p, r, y in labelled(0, 1)]
    ),
    "messages and a response": lambda: write_jsonl(
        {"messages": chat([{"type": "text", "text": p}], "")[:1], "response": r, "hallucinated": y}
        for p, r, y in labelled(0, 1)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_files_rows(form):
    examples = load_examples(DataSettings(source=FORMS[form]()))
    assert ([row.prompt for row in examples.rows], examples.responses) == (PROMPTS, RESPONSES)
    assert (examples.labels.tolist(), examples.groups) == ([0, 1, 0, 1], ["0", "0", "1", "1"])


def test_a_pair_without_a_prompt_is_one_group():
    settings = DataSettings(
        source=write_csv(["a", "b"], [pair[1:] for pair in PAIRS]),
        right_column="a",
        wrong_column="b",
    )
    assert load_examples(settings).groups == ["0", "0", "1", "1"]


def test_identical_activations_are_one_group():
    hidden, labels = tiny.planted(rows=6)
    np.savez("x.npz", hidden=hidden[[0, 1, 2, 3, 4, 1]], labels=labels)
    assert load_examples(DataSettings(source="x.npz")).groups == ["0", "1", "2", "3", "4", "1"]


def test_a_conversation_keeps_its_turns_and_its_answer_exactly():
    messages = [
        {"role": "developer", "content": "Be brief "},
        *chat("Hi", "Ho"),
        *chat("Who?", " Me"),
    ]
    source = write_jsonl({"messages": messages, "hallucinated": y} for y in (0, 1))
    row = load_examples(DataSettings(source=source)).rows[0]
    turns = ("system", "Be brief"), ("user", "Hi"), ("assistant", "Ho"), ("user", "Who?")
    assert (row.prompt, row.response) == (turns, " Me")


@pytest.mark.parametrize(
    "call",
    [
        {"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"to":"Zo\\u00eb"}'}}]},
        {"content": None, "function_call": {"name": "f", "arguments": {"to": "Zoë"}}},
        {"content": [{"type": "tool_use", "name": "f", "input": {"to": "Zoë"}}]},
    ],
)
def test_tool_calls_become_text_in_the_prompt_and_in_the_answer(call):
    turn = {"role": "assistant", **call}
    messages = [chat("Mail", "")[0], turn, {"role": "tool", "content": "No"}, turn]
    source = write_jsonl({"messages": messages, "hallucinated": y} for y in (0, 1))
    row = load_examples(DataSettings(source=source)).rows[0]
    assert row.response == row.prompt[1].content == '{"name": "f", "arguments": {"to": "Zoë"}}'


@pytest.mark.parametrize(("encoding", "word"), [("shift_jis", "東京"), ("cp1251", "Москва")])
def test_an_encoding_other_than_utf8_is_named_and_can_be_stated(encoding, word, caplog):
    header, rows = ["text", "hallucinated"], [[word, 0], [word * 2, 1]]
    load_examples(DataSettings(source=write_csv(header, rows)))
    assert not caplog.text
    source = write_csv(header, rows, encoding)
    load_examples(DataSettings(source=source))
    assert "read as cp1252" in caplog.text and "--data.encoding" in caplog.text
    assert load_examples(DataSettings(source=source, encoding=encoding)).responses[0] == word
    with pytest.raises(InputError, match="not all in utf-8"):
        load_examples(DataSettings(source=source, encoding="utf-8"))
    with pytest.raises(InputError, match="not a text encoding"):
        DataSettings(encoding="japanese")


def test_one_of_several_sheets_can_be_chosen_and_the_others_are_counted(caplog):
    source = write_xlsx(Train=SHEET, Test=SHEET[:5])
    with pytest.raises(InputError, match=r"--data\.sheet"):
        load_examples(DataSettings(source=source))
    assert len(load_examples(DataSettings(source=source, sheet="Test"))) == 2
    assert "left out 'Train' with 4 rows" in caplog.text
    with pytest.raises(InputError, match="no sheet 'Dev'"):
        load_examples(DataSettings(source=source, sheet="Dev"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: write_xlsx(Train=SHEET, Test=SHEET), "several sheets of data: Train, Test"),
        (lambda: write_xlsx(Data=[*SHEET, ["Who?", "Me"]]), "row 9: no label"),
        (
            lambda: write_jsonl([{"messages": chat("q", "a")[:1], "hallucinated": 1}]),
            "line 1: the messages must end",
        ),
        (
            lambda: write_jsonl([{"messages": ["q", "a"], "hallucinated": 1}]),
            "line 1: expected text, or a list",
        ),
        (
            lambda: write_csv(["text", "hallucinated"], [["a", 0], ["b" * 101, 1]]),
            "line 3: a text of 101 characters",
        ),
        (
            lambda: write_csv(["text", "hallucinated"], [["a", 0], ["b" * 2**22, 1]]),
            "line 3: longer than",
        ),
        (lambda: write_jsonl([{"text": "a"}, {"text": "b" * 2**22}]), "line 2: longer than"),
    ],
)
def test_what_is_ambiguous_or_past_a_limit_is_named(write, message, monkeypatch):
    monkeypatch.setattr(columns, "MAX_CHARACTERS", 100)
    monkeypatch.setattr(reading, "MAX_LINE", 2**20)
    with pytest.raises(InputError, match=message):
        load_examples(DataSettings(source=write()))


@pytest.mark.parametrize("name", ["t.json", "t.jsonl", "t.csv", "t.parquet"])
@pytest.mark.parametrize("seed", range(2))
def test_a_file_larger_than_the_readers_buffers_survives_in_pieces(name, seed, monkeypatch):
    monkeypatch.setattr(reading, "SAMPLE_BYTES", 1000 + 2 * seed)
    random = np.random.default_rng(seed)
    texts = [
        "x" + "".join(random.choice(list('é€😀",]}\n ab'), random.integers(9000)))
        for _ in range(500)
    ]
    write_tables(
        Path(name),
        lambda: (
            {"text": texts[n : n + 99], "id": ["x"] * len(texts[n : n + 99])}
            for n in range(0, 500, 99)
        ),
    )
    pieces = list(in_pieces(name, file_records(Path(name), ["text"]), 64, 2**30))
    assert [text for piece in pieces for text in piece.columns["text"]] == texts and len(
        pieces
    ) == 8


def test_a_json_array_that_was_cut_short_is_refused():
    Path("t.json").write_text('[{"text": "a"},\n{"text": "b"},\n')
    with pytest.raises(InputError, match="line 3"):
        read_table(Path("t.json"))


def test_parquet_settles_types_over_all_pieces():
    write_tables(
        Path("t.parquet"),
        lambda: [{"a": [None], "b": [1], "c": [1]}, {"a": ["x"], "b": [1.5], "c": ["y"]}],
    )
    assert read_table(Path("t.parquet")).columns == {
        "a": [None, "x"],
        "b": [1, 1.5],
        "c": ["1", "y"],
    }


def test_a_prompt_typed_twice_is_one_group():
    rows = [["Who is it?", "a", 0], ["who  is\u00a0it? ", "b", 1], ["Where?", "c", 0]]
    source = write_csv(["prompt", "response", "hallucinated"], rows)
    assert load_examples(DataSettings(source=source)).groups == ["0", "0", "1"]
