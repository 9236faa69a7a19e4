"""Which rows stay in one fold."""

from pathlib import Path

import numpy as np
import pytest

from layermix import DataSettings
from layermix.sources.examples import shared_groups
from layermix.sources.labelled import load_examples
from layermix.sources.writing import write_table


def load(**columns):
    rows = len(next(iter(columns.values())))
    columns.setdefault("answer", [f"answer {n}" for n in range(rows)])
    write_table(Path("rows.jsonl"), columns | {"hallucinated": [n % 2 for n in range(rows)]})
    return load_examples(DataSettings(source="rows.jsonl"))


def load_hidden(hidden):
    np.savez("rows.npz", hidden=hidden, labels=np.arange(len(hidden)) % 2)
    return load_examples(DataSettings(source="rows.npz"))


def firsts(examples):
    """Each row's group, as the index of its first row."""
    first = {}
    return [first.setdefault(group, row) for row, group in enumerate(examples.groups)]


def test_groups_follow_the_context_and_the_question():
    assert firsts(load(question=list("abbcd"), context=list("wwxyz"))) == [0, 0, 0, 3, 4]


@pytest.mark.parametrize("instructions", [1, 3])
def test_an_instruction_that_many_contexts_share_is_no_group(instructions):
    prompts = [f"Summarise in style {n % instructions}" for n in range(60)]
    examples = load(prompt=prompts, context=[f"Article {n // 2}" for n in range(60)])
    assert firsts(examples) == [n - n % 2 for n in range(60)]


def test_a_question_asked_of_several_retrievers_is_still_a_group():
    examples = load(question=[f"Q{n // 6}" for n in range(60)], context=list(map(str, range(60))))
    assert firsts(examples) == [n - n % 6 for n in range(60)]


def test_a_prompt_or_a_context_that_every_row_shares_is_no_group():
    assert firsts(load(prompt=["State a fact."] * 4, answer=list("abca"))) == [0, 1, 2, 0]
    assert firsts(load(question=list("aabc"), context=["The manual"] * 4)) == [0, 0, 2, 3]


def test_prompts_that_differ_in_punctuation_alone_are_one_group():
    prompts = ["What's 2+2?", "what\u2019s 2+2", "Whats 2+2 ?!", "What's 2-2?", "誰\uff1f", "誰"]
    assert firsts(load(prompt=prompts)) == [0, 0, 0, 3, 4, 4]


@pytest.mark.parametrize("kind", ["plain", "massive feature", "constant layer", "huge row"])
def test_activations_repeated_with_noise_are_one_group_and_no_others_are(kind):
    random = np.random.default_rng(0)
    source = np.concatenate([np.arange(1500), random.integers(1500, size=1000), [7] * 500])
    distinct = random.normal(size=(1500, 3, 24))
    if kind == "massive feature":
        distinct[:, 1, 0] *= 1e4
    if kind == "constant layer":
        distinct[:, 0] = 1
    hidden = distinct[source] + 1e-3 * random.normal(size=(3000, 3, 24))
    if kind == "huge row":
        hidden[1499], source[1500:][source[1500:] == 1499] = 1e30, -1
        hidden, source = hidden[source >= 0], source[source >= 0]
    assert firsts(load_hidden(hidden.astype(np.float32))) == source.tolist()


def test_rows_of_another_set_are_known_by_question_or_context_whatever_the_answer():
    a = load(question=["Who?", "Why?", "When?", "How?"], context=list("wxyz"))
    b = load(question=["who", "Where?"], context=list("vy"), answer=list("no"))
    assert shared_groups(a, b).tolist() == [True, False, True, False]


def test_sets_that_share_only_an_instruction_share_no_group():
    a, b = (load(prompt=["State a fact."] * 2, answer=list(texts)) for texts in ("xy", "yz"))
    assert shared_groups(a, b).tolist() == [False, True]
    assert np.isin(a.fingerprints(), b.fingerprints()).tolist() == [False, True]


def test_activations_of_another_set_are_known_through_noise():
    hidden = np.random.default_rng(0).normal(size=(40, 2, 8))
    a, b = load_hidden(hidden[:25]), load_hidden(hidden[20:] + 1e-4)
    assert shared_groups(a, b).tolist() == [False] * 20 + [True] * 5
    assert not shared_groups(a, load(question=list("ab"))).any()


def test_a_fingerprint_follows_question_and_context_and_survives_taking_rows():
    examples = load(question=["Who?", "who", "Who?", "Why?"], context=list("xxyx"))
    prints = examples.fingerprints()
    assert prints.dtype == np.uint64 and prints[0] == prints[1] and len(set(prints)) == 3
    assert examples.take([2]).fingerprints() == prints[2]
