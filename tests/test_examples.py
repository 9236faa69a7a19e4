import json
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from layermix import DataSettings, InputError, load_data
from layermix.sources.examples import load_examples
from layermix.sources.writing import write_table
from tests import tiny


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
    assert (examples.prompts, examples.responses) == (list("aabb"), answers)
    assert examples.groups == list("0011")
    assert examples.extras == {"topic": list("wxyz")}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": ["a", " "]}, "line 3: 'answer' is empty"),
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
    assert len(facts) == 1000 and len(set(facts.prompts)) == 500
    assert set(Counter(facts.groups).values()) == {4}
    for start in range(0, 1000, 4):
        right, wrong = (
            Counter(
                word
                for row in range(start, start + 4)
                if facts.labels[row] == label
                for word in f"{facts.prompts[row]} {facts.responses[row]}".split()
            )
            for label in (0, 1)
        )
        assert right == wrong


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub: maps (id, config) to its splits."""
    repositories = {}

    def load_dataset(name, config):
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
        assert examples.template.format(prompt=examples.prompts[0]) == "Q: Why?\nA:"
        assert examples.extras == {"category": ["Law"] * 3}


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
        prompt = examples.template.format(prompt=examples.prompts[1])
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
        assert examples.prompts[0] == "Knowledge: K\nDialogue: [Human]: a [Assistant]: b [Human]: c"
    tagged = load_examples(DataSettings(source="faithdial", begin_tags=("Hallucination",)))
    assert tagged.responses == ["new 0", "old 0"]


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
    data = load_data(DataSettings(source="own.safetensors", hallucinated_label=0, limit=3))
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
        load_data(DataSettings(source="own.npz"))
