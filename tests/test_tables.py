import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

from layermix import InputError
from layermix.sources.reading import read_table
from layermix.sources.tables import join_columns
from layermix.sources.writing import write_table, write_tables
from tests import tiny

HEADER = ["question", "answer", "hallucinated"]
ROWS = [
    ["Où est le café, Zoë?", "None", "0"],
    ['Say "hi"; twice\nplease', "NA", "1"],
    ["€5 – enough?", "null", "0"],
    ["Agent?", "007", "1"],
]
EXPECTED = dict(zip(HEADER, map(list, zip(*ROWS, strict=True)), strict=True))


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(content, name="table.csv", encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return read_table(Path(name), HEADER)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("above", [[], [["Answers, March"], []], [["Export", "", ""]]])
def test_a_table_reads_the_same_however_it_was_saved(encoding, delimiter, above):
    text = delimited([*above, HEADER, *ROWS[:2], [], ["", "", ""], *ROWS[2:]], delimiter=delimiter)
    assert read(text, encoding=encoding).columns == EXPECTED


@pytest.mark.parametrize("name", ["table.json", "table.jsonl"])
@pytest.mark.parametrize("form", ["array", "lines"])
def test_json_is_read_by_its_content(name, form):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    text = (
        json.dumps(records, indent=1)
        if form == "array"
        else "\r\n\n".join(map(json.dumps, records))
    )
    assert read(text, name, "utf-8-sig").columns == EXPECTED


def test_spaces_after_commas_and_spare_columns_are_dropped():
    table = read('question, answer, hallucinated,,\nWho?, "Me, I", 0,,\n')
    assert table.columns == {"question": ["Who?"], "answer": ["Me, I"], "hallucinated": ["0"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "question,answer\na,b\nc,d,e\n", "line 3: 3 fields"),
        ("t.csv", 'question,answer\n"a\nb",c\nd\n', "line 4: 1 fields"),
        ("t.csv", 'question,answer\na,"b\nc,d\n', "line 2: broken quoting"),
        ("t.csv", "answer,answer\na,b\n", "two columns named"),
        ("t.csv", "question,answer\n", "no rows"),
        ("t.csv", "", "no rows"),
        ("t.jsonl", '{"a": 1}\n{"a": \n', "line 3: invalid JSON"),
        ("t.jsonl", '{"a": 1}\n\n[1]\n', "line 3: expected an object"),
        ("t.parquet", "text", "not a readable Parquet"),
        ("t.docx", "text", "must end in"),
    ],
)
def test_a_broken_table_is_refused_at_its_line(name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
@pytest.mark.parametrize("seed", range(8))
def test_random_text_survives_writing_and_reading(suffix, seed):
    random = np.random.default_rng(seed)
    pieces = [*",;\t|\"'\n\\ é€日😀\u2028", "\r\n", "NA", "007", "answer"]
    columns = {
        name: ["x" + "".join(random.choice(pieces, random.integers(6))) for _ in range(12)]
        for name in HEADER
    }
    write_table(Path(f"t{suffix}"), columns)
    assert read_table(Path(f"t{suffix}"), HEADER).columns == columns


def test_text_cannot_become_a_formula_in_csv_and_stays_exact_in_jsonl():
    columns = {"=name": ["=1+1", "+SUM(A1)", "-2+3", "@x", " =1", "\tx", "-1.5", "a=b"]}
    write_table(Path("t.csv"), columns)
    write_table(Path("t.jsonl"), columns)
    cells = [row["'=name"] for row in tiny.read_csv("t.csv")]
    assert cells == ["'=1+1", "'+SUM(A1)", "'-2+3", "'@x", "' =1", "'\tx", "-1.5", "a=b"]
    assert read_table(Path("t.jsonl")).columns == columns


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_what_we_write_for_a_spreadsheet_reads_back_exactly(suffix):
    random = np.random.default_rng(0)
    pieces = [*"''=+-@ \t\r\n1x\x0b\x1b", "1.5", "_x000D_", "_x0041", "x005F_"]
    texts = ["".join(random.choice(pieces, random.integers(1, 5))) for _ in range(500)]
    columns = {"question": ["q"] * 500, "answer": texts, "=name": texts}
    write_table(Path(f"t{suffix}"), columns)
    assert read_table(Path(f"t{suffix}"), HEADER).columns == columns


def test_a_workbook_keeps_every_digit_of_a_long_id():
    write_table(Path("t.xlsx"), {"id": [1234567890123456789, 7]})
    assert read_table(Path("t.xlsx")).columns == {"id": ["1234567890123456789", "7"]}


@pytest.mark.parametrize(
    ("cells", "stored"),
    [
        ([{}, None], ["{}", None]),
        ([[{"a": {}}], []], ['[{"a": {}}]', "[]"]),
        (["half \ud83d", "x"], ["half \\ud83d", "x"]),
        ([2**60 + 1, 0.5], [str(2**60 + 1), "0.5"]),
    ],
)
def test_parquet_holds_as_text_what_it_has_no_type_for(cells, stored):
    write_tables(Path("t.parquet"), lambda: [{"a": [cell]} for cell in cells])
    assert read_table(Path("t.parquet")).columns == {"a": stored}


def test_a_missing_score_is_null_in_json():
    write_table(Path("t.jsonl"), {"score": [float("nan")]})
    assert Path("t.jsonl").read_text() == '{"score": null}\n'


def test_a_long_field_is_read_and_the_csv_modules_limit_is_left_as_it_was():
    before = csv.field_size_limit(100_000)
    try:
        assert len(read("answer\n" + "x" * 200_000).columns["answer"][0]) == 200_000
        assert csv.field_size_limit() == 100_000
    finally:
        csv.field_size_limit(before)


def test_a_users_column_is_never_replaced_by_ours():
    joined = join_columns({"score": [1], "input_score": [2]}, {"score": [3]})
    assert joined == {"input_input_score": [1], "input_score": [2], "score": [3]}
