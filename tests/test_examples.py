import json
import logging
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import layermix
from layermix import DataSettings, InputError
from layermix.sources.labelled import load_examples
from layermix.sources.writing import write_table
from tests import tiny

CASES = tiny.ROOT / "tests" / "cases"


def load(columns, name="rows.csv", **settings):
    write_table(Path(name), columns)
    return load_examples(DataSettings(source=name, **settings))


def labelled(column, values, **settings):
    texts = [f"text {index}" for index in range(len(values))]
    return load({"text": texts, column: values}, **settings).labels.tolist()


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("hallucinated", ["1", "0"]),
        ("Is Hallucinated", ["TRUE", "false"]),
        ("hallucination", ["yes", "No"]),
        ("is_correct", ["0.0", "1.0"]),
        ("isCorrect", [False, True]),
        ("factual", ["n", "y"]),
        ("label", ["Hallucinated", "factual"]),
        ("label", ["incorrect", "correct"]),
        ("label", ["not supported", "supported"]),
        ("label", ["hallucinated", "not_hallucinated"]),
    ],
)
def test_a_name_or_values_that_say_which_class_are_believed(column, values):
    assert labelled(column, values) == [1, 0]
    assert labelled(column, values[::-1]) == [0, 1]


@pytest.mark.parametrize("values", [["0", "1"], ["false", "true"], ["A", "B"]])
def test_an_ambiguous_label_stops_with_a_row_of_each_value(values):
    with pytest.raises(InputError, match=r"(?s)text 0.*line 2.*text 1.*--data\.hallucinated_label"):
        labelled("label", values)
    assert labelled("label", values, hallucinated_label=values[0]) == [1, 0]
    assert labelled("label", values, hallucinated_label=values[1]) == [0, 1]


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (["0", "", "1"], {}, "line 3: no label"),
        (["0", "1", "0", "1", "maybe"], {}, "line 6: .* third value, 'maybe'"),
        (["n/a", "1", "0", "1"], {}, "line 2: .* third value, 'n/a'"),
        (["1", "yes"], {}, "both hallucinated and factual"),
        (["0", "1"], {"hallucinated_label": "bad"}, "Give one of those"),
        (["0", "1"], {"hallucinated_label": 0}, "says that '1' is hallucinated"),
        (["0", "1"], {"label_column": "gold"}, "no column 'gold'"),
    ],
)
def test_bad_labels_are_named(values, settings, message):
    with pytest.raises(InputError, match=message):
        labelled("hallucinated", values, **settings)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
def test_named_columns_are_read_and_the_others_kept(suffix):
    answers = ["None", "NA", "null", "007"]
    columns = {"Q": ["a", "a ", "b", "b"], "A": answers, "y": [0, 1, 0, 1], "topic": list("wxyz")}
    names = {"prompt_column": "q", "response_column": "A", "label_column": "y"}
    examples = load(columns, f"rows{suffix}", hallucinated_label=1, **names)
    assert ([row.prompt for row in examples.rows], examples.responses) == (list("aabb"), answers)
    assert examples.groups == list("0011")
    assert examples.extras == {"topic": list("wxyz")}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": ["", " "], "id": "12"}, "every response is empty"),
        ({"answer": "ab", "response": "cd"}, "--data.response_column"),
        ({"words": "ab"}, "no column of responses"),
        ({"text": "ab", "group": ["1", ""]}, "line 3: 'group' is empty"),
    ],
)
def test_bad_columns_are_named(columns, message):
    with pytest.raises(InputError, match=message):
        load(columns | {"hallucinated": [0, 1]})


def test_groups_that_share_a_row_are_merged_and_the_limit_counts_groups():
    columns = {"text": list("abbcde"), "hallucinated": [0, 1] * 3, "group": list("xxyyzw")}
    assert load(columns).groups == list("xxxxzw")
    assert load(columns, limit=2).responses == list("abbcd")


def test_in_the_bundled_set_every_text_is_once_right_and_once_wrong():
    facts = load_examples(DataSettings())
    assert len(facts) == 1000 and len({row.prompt for row in facts.rows}) == 500
    assert set(Counter(facts.groups).values()) == {4}
    for start in range(0, 1000, 4):
        right, wrong = (
            Counter(
                word
                for row in range(start, start + 4)
                if facts.labels[row] == label
                for word in f"{facts.rows[row].prompt} {facts.responses[row]}".split()
            )
            for label in (0, 1)
        )
        assert right == wrong


@pytest.mark.parametrize(
    "name", ["context.csv", "ragas.jsonl", "deepeval.jsonl", "halueval_qa.jsonl"]
)
def test_a_rag_log_keeps_its_context_with_no_flags(name):
    examples = load_examples(DataSettings(source=str(CASES / name)))
    assert (len(examples), len(set(examples.groups))) == (160, 40)
    for row, label in zip(examples.rows, examples.labels, strict=True):
        assert row.prompt.startswith("Where is office")
        assert label == (row.response.split()[-1] not in row.context)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
@pytest.mark.parametrize(
    ("cell", "context"),
    [
        (" Zoë\r\nleft ", "Zoë\nleft"),
        (["Zoë", "", "left"], "Zoë\n\nleft"),
        (str(["Zoë's", "left"]), "Zoë's\n\nleft"),
        (str(np.array(["a' 'b", "left"])), "a' 'b\n\nleft"),
        ([{"title": "T", "text": "a", "score": 1}, {"page_content": "b"}], "T\na\n\nb"),
        ([{"text": "pen", "price": 2}], '{"text": "pen", "price": 2}'),
        ({"name": "Zoë", "open": None}, '{"name": "Zoë", "open": null}'),
        ("[1] Zoë [2]", "[1] Zoë [2]"),
        ("[1]", "[1]"),
        (None, ""),
    ],
)
def test_a_context_is_text_passages_or_a_record(cell, context, suffix):
    columns = {"notes": [cell, "other"], "answer": "ab", "hallucinated": [0, 1]}
    assert load(columns, f"rows{suffix}", context_column="notes").rows[0].context == context


def test_an_empty_context_column_gives_way_and_two_filled_ones_are_a_question():
    columns = {"input": "ab", "actual_output": "cd", "context": "ef", "hallucinated": [0, 1]}
    assert load(columns | {"retrieval_context": [[], None]}).rows[1].context == "f"
    with pytest.raises(InputError, match=r"--data\.context_column"):
        load(columns | {"retrieval_context": "gh"})
    assert load(columns, ignore_columns="context").rows[1].context == ""


def test_a_context_column_named_as_the_prompt_is_read_once():
    columns = {"context": "ab", "answer": "cd", "hallucinated": [0, 1]}
    row = load(columns, prompt_column="context").rows[0]
    assert (row.prompt, row.context) == ("a", "")


def test_a_response_is_not_taken_for_the_whole_text_while_other_text_is_unused():
    columns = {"user_prompt": ["Who is it?", "Why so?"], "response": "ab", "hallucinated": [0, 1]}
    for settings in ({}, {"response_column": "response"}):
        with pytest.raises(InputError, match=r"text in 'user_prompt'.*--data\.prompt_column"):
            load(columns, **settings)
    assert load(columns, prompt_column="user_prompt").rows[0].prompt == "Who is it?"
    for settings in ({"text_column": "response"}, {"ignore_columns": ["user_prompt"]}):
        assert load(columns, **settings).rows[0].prompt == ""
    with pytest.raises(InputError, match="no column 'typo'"):
        load(columns, ignore_columns="typo")


def test_unused_columns_are_listed(caplog):
    caplog.set_level(logging.INFO)
    when = ["2026-01-01 10:00", "2026-01-02 11:00"]
    load({"id": ["x-1", "x-2"], "when": when, "response": "ab", "hallucinated": [0, 1]})
    assert "Not used: 'id', 'when'" in caplog.text


def test_identical_inputs_with_opposite_labels_are_counted_or_explained(caplog):
    columns = {"question": "aabbc", "answer": "xxyyz", "hallucinated": [0, 1, 1, 0, 1]}
    load(columns | {"id": range(5), "topic": "ssttt"})
    assert "4 rows have the same input" in caplog.text and "line 2 and line 3" in caplog.text
    columns["memo"] = ["In Lima.", "In Riga.", "In Bern.", "In Suva.", "In Oslo."]
    with pytest.raises(InputError, match="tells them apart is 'memo'"):
        load(columns)
    assert len(load(columns, ignore_columns="memo")) == 5


def test_graded_labels_are_sorted_into_two_classes_and_the_rest_counted(caplog):
    source = str(CASES / "graded.csv")
    verdicts = [row["verdict"] for row in tiny.read_csv(source)]
    with pytest.raises(InputError, match=r"--data\.factual_label"):
        load_examples(DataSettings(source=source, hallucinated_label="contradicted"))
    wrong = ["contradicted", "unverifiable"]
    examples = load_examples(
        DataSettings(source=source, hallucinated_label=wrong, factual_label="supported")
    )
    assert examples.numbers.tolist() == [n for n, v in enumerate(verdicts) if v != "unsure"]
    assert examples.labels.tolist() == [verdicts[n] in wrong for n in examples.numbers]
    assert examples.left_out == {"another label": 40} and "Left out 40 rows" in caplog.text


def test_one_class_may_be_stated_if_a_single_value_is_left():
    assert labelled("label", "abc", hallucinated_label=["a", "c"]) == [1, 0, 1]
    assert labelled("label", "abc", factual_label=["a", "c"]) == [0, 1, 0]
    assert labelled("label", ["a", "", "c"], hallucinated_label="a", factual_label="c") == [1, 0]
    with pytest.raises(InputError, match="as hallucinated and as factual"):
        labelled("label", "abc", hallucinated_label=["a", "b"], factual_label="b")


def test_empty_responses_are_left_out_and_counted():
    examples = load({"answer": ["a", " ", None, "b"], "hallucinated": [0, 1, "", 1], "id": "wxyz"})
    assert (examples.numbers.tolist(), examples.extras) == ([0, 3], {"id": ["w", "z"]})
    assert examples.left_out == {"empty response": 2}
    pairs = load({"question": "pq", "right_answer": "ab", "wrong_answer": ["", "c"]})
    assert (pairs.responses, pairs.labels.tolist()) == (list("abc"), [0, 0, 1])


def test_a_split_column_is_used_when_named_and_reported_when_not(caplog):
    columns = {"question": "aabc", "answer": "wxyz", "hallucinated": [0, 1, 0, 1]}
    columns["Split"] = ["Training", "dev", "val", "TEST"]
    assert load(columns).splits is None and "--data.split_column Split" in caplog.text
    examples = load(columns, split_column="split")
    assert examples.splits.tolist() == ["train", "validation", "validation", "test"]
    assert examples.crossing_groups == 1 and "1 groups have rows in more" in caplog.text
    part = examples.take([3, 0])
    assert (part.splits.tolist(), part.numbers.tolist()) == (["test", "train"], [3, 0])
    with pytest.raises(InputError, match="line 3: 'Split' is 'b'"):
        load(columns | {"Split": ["train", "b", "c", "d"]}, split_column="split")


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub: maps (id, config) to its splits."""
    repositories = {}

    def load_dataset(name, config, streaming=False):
        if (name, config) not in repositories:
            raise datasets.exceptions.DatasetNotFoundError(name)
        return datasets.DatasetDict(repositories[name, config])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return repositories


def test_truthfulqa_is_the_same_from_the_hub_and_from_its_csv(hub):
    record = {
        "category": "Law",
        "question": "Why?",
        "best_answer": "So",
        "correct_answers": ["Thus"],
    }
    split = datasets.Dataset.from_list([record | {"incorrect_answers": ["No", "Never", ""]}])
    hub["truthfulqa/truthful_qa", "generation"] = {"validation": split}
    header = ["Category", "Question", "Best Answer", "Correct Answers", "Incorrect Answers"]
    cells = [["Law"], ["Why?"], ["So"], ["Thus"], ["No; Never;"]]
    local = load(dict(zip(header, cells, strict=True)))
    for examples in (local, load_examples(DataSettings(source="truthfulqa"))):
        assert (examples.responses, examples.labels.tolist()) == (["So", "No", "Never"], [0, 1, 1])
        assert examples.template.format(prompt=examples.rows[0].prompt) == "Q: Why?\nA:"
        assert examples.extras == {"category": ["Law"] * 3, "group": [0] * 3}


def test_halueval_is_the_same_from_the_hub_and_from_its_json_lines(hub):
    record = {
        "knowledge": "K",
        "dialogue_history": "[Human]: Hi ",
        "right_response": "Yes ",
        "hallucinated_response": "No",
    }
    hub["pminervini/HaluEval", "dialogue"] = {"data": datasets.Dataset.from_list([record])}
    Path("dialogue_data.json").write_text(json.dumps(record) + "\n")
    for source in ("halueval_dialogue", "dialogue_data.json"):
        examples = load_examples(DataSettings(source=source))
        assert (examples.responses, examples.labels.tolist()) == (["Yes", "No"], [0, 1])
        prompt = examples.template.format(prompt=examples.rows[1].prompt)
        assert prompt == "Knowledge: K\nDialogue: [Human]: Hi\nResponse:"


def test_faithdial_pairs_each_edited_reply_with_its_original(monkeypatch):
    turns = [
        {"history": ["a", "b", "c"], "knowledge": "K", "response": f"new {index}", "BEGIN": [tag]}
        | {"original_response": original, "speaker": "Wizard", "VRM": []}
        for index, (original, tag) in enumerate(
            [
                ("old 0", "Hallucination"),
                (None, "Entailment"),
                ("new 2", "Generic"),
                ("old 3", "Generic"),
            ]
        )
    ]
    Path("test.json").write_text(json.dumps([{"dialog_idx": 0, "utterances": turns}]))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: Path(file).name)
    for source in ("faithdial", "test.json"):
        examples = load_examples(DataSettings(source=source))
        assert examples.responses == ["new 0", "old 0", "new 3", "old 3"]
        assert examples.labels.tolist() == [0, 1, 0, 1] and len(set(examples.groups)) == 1
        assert (
            examples.rows[0].prompt
            == "Knowledge: K\nDialogue: [Human]: a [Assistant]: b [Human]: c"
        )
    tagged = load_examples(DataSettings(source="faithdial", begin_tags=("Hallucination",)))
    assert tagged.responses == ["new 0", "old 0"]


@pytest.mark.parametrize("numbered", [True, False])
def test_a_flat_faithdial_file_is_grouped_by_dialogue(numbered):
    turns = [
        {"history": history, "knowledge": f"K{n}", "response": "new", "original_response": "old"}
        | {"BEGIN": ["Hallucination"]}
        | ({"dialog_idx": n // 2} if numbered else {})
        for n, history in enumerate([["a"], ["a", "b", "c"], ["x"], ["x", "y", "z"]])
    ]
    Path("flat.json").write_text(json.dumps(turns))
    groups = load_examples(DataSettings(source="flat.json")).groups
    assert [groups.index(group) for group in groups] == [0] * 4 + [4] * 4


@pytest.fixture
def repository(monkeypatch, tmp_path):
    """The real `datasets` library on a folder, which stands in for the hub's `some/claims`."""
    real, folder = datasets.load_dataset, tmp_path / "repository"
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def load_dataset(name, *args, **options):
        return real(str(folder), *args, cache_dir=str(tmp_path / "built"), **options)

    def write(file, rows, end=""):
        records = ({"claim": f"claim {n}", "hallucinated": n % 2} for n in range(rows))
        (folder / file).write_text("".join(json.dumps(r) + "\n" for r in records) + end)

    folder.mkdir()
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return write


def test_a_hub_dataset_is_read_no_further_than_its_split_and_limit_ask(repository):
    repository("train-0.jsonl", 5000)
    repository("train-1.jsonl", 5, end="{broken")
    repository("test.jsonl", 6)
    assert len(load_examples(DataSettings(source="some/claims", split="test"))) == 6
    assert len(load_examples(DataSettings(source="some/claims", limit=1024))) == 1024
    with pytest.raises(InputError, match="could not be loaded"):
        load_examples(DataSettings(source="some/claims"))


def test_a_hub_dataset_that_cannot_be_built_is_an_input_error(repository):
    repository("train-0.jsonl", 5)
    repository("train-1.jsonl", 5, end="{broken")
    with pytest.raises(InputError, match="could not be loaded"):
        load_examples(DataSettings(source="some/claims"))


def test_any_hub_dataset_is_read_through_its_class_names(hub):
    dataset = datasets.Dataset.from_dict({"claim": ["a", "b"], "label": [0, 1]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["hallucinated", "factual"]))
    hub["some/claims", None] = {"dev": dataset, "test": dataset}
    assert load_examples(DataSettings(source="some/claims", split="dev")).labels.tolist() == [1, 0]
    with pytest.raises(InputError, match="Choose from dev, test"):
        load_examples(DataSettings(source="some/claims"))
    with pytest.raises(InputError, match="could not be loaded from the hub"):
        load_examples(DataSettings(source="some/other"))


@pytest.mark.parametrize(
    ("file", "rows", "hallucinated"),
    [("TruthfulQA.csv", 4115, 3298), ("halueval_dialogue_first2000.jsonl", 4000, 2000)],
)
def test_the_public_files_have_their_known_sizes(real_data, file, rows, hallucinated):
    examples = load_examples(DataSettings(source=str(real_data / file)))
    assert (len(examples), examples.labels.sum()) == (rows, hallucinated)


def test_activations_made_elsewhere_keep_their_precision_and_groups():
    hidden, labels = map(torch.from_numpy, tiny.planted(rows=8))
    arrays = {"hidden": hidden.bfloat16(), "labels": labels, "groups": torch.arange(8) // 2 + 5}
    save_file(arrays, "own.safetensors")
    data = layermix.load_data(DataSettings(source="own.safetensors", hallucinated_label=0, limit=3))
    assert torch.equal(data.activations.read(data.activations.sites), arrays["hidden"][:6])
    assert data.labels.tolist() == (1 - labels[:6]).tolist()
    assert data.groups.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"hidden": np.zeros((4, 3))}, r"\(rows, layers, width\)"),
        ({"hidden": np.zeros((3, 4, 2))}, "has 3 rows"),
        ({"states": np.zeros((4, 1, 2))}, "no array `hidden`"),
        ({"hidden": np.where(np.arange(24) == 15, np.nan, 0).reshape(4, 3, 2)}, "Row 2 .* layer 1"),
        ({"hidden": np.array([{}] * 4)}, "Save plain arrays"),
    ],
)
def test_bad_activations_are_refused(arrays, message):
    np.savez("own.npz", labels=[0, 1, 0, 1], **arrays)
    with pytest.raises(InputError, match=message):
        layermix.load_data(DataSettings(source="own.npz"))
