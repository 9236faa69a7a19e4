"""Samples of a model's answers, and the methods that read them."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.stats import entropy
from tokenizers import processors

import layermix
from layermix.core.errors import InputError, NotApplicable
from layermix.core.files import Journal
from layermix.core.processes import Processes
from layermix.core.rows import Row
from layermix.llm.entailment import Entailment
from layermix.llm.generation import Generator
from layermix.llm.meanings import cluster, inconsistency, lack_references, semantic_entropy
from layermix.llm.sampled import SampledEigenScore, SelfCheck, SemanticEntropy
from layermix.llm.sampling import answer_each
from layermix.llm.settings import ENTAILMENT_MODEL, GenerationSettings, SamplingSettings
from layermix.llm.training_free import Desk
from tests import tiny
from tests.test_generation import CASES, ENDS, prompts, questions, records, say  # noqa: F401

SAMPLED = ["semantic_entropy", "inside_sampled", "selfcheck"]


class Planted:
    """A text entails another if it has all of its words, and otherwise contradicts it."""

    def __init__(self):
        self.asked = []

    def entails(self, pairs):
        self.asked += pairs
        return np.array([set(a.split()) >= set(b.split()) for a, b in pairs], bool)

    def contradiction(self, pairs):
        return 1.0 - self.entails(pairs)


def classifier(folder, classes=("contradiction", "neutral", "ENTAILMENT"), seed=0):
    """A tiny random BART for pairs of texts."""
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
    }
    config = transformers.BartConfig(
        vocab_size=tiny.VOCABULARY,
        d_model=16,
        max_position_embeddings=96,
        init_std=0.5,
        id2label=dict(enumerate(classes)),
        pad_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    torch.manual_seed(seed)
    transformers.BartForSequenceClassification(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer(pad_token="<s>", model_input_names=["input_ids", "attention_mask"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A </s> $B </s>", special_tokens=[("</s>", 1)]
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("nli"))


@pytest.fixture
def no_classifier(monkeypatch):
    """Call it to make any later loading of the entailment model's weights fail the test."""
    return lambda: monkeypatch.setattr(
        "transformers.AutoModelForSequenceClassification.from_pretrained",
        lambda *args, **kwargs: pytest.fail("the entailment model was loaded"),
    )


def test_samples_share_their_prompt_and_have_the_models_log_probabilities(llama):
    model, network, read = tiny.language_model(llama), tiny.model(), []
    rows = [np.array([0, first, *range(10, 30)]) for first in range(2, 9)]
    model.extractor.model.generation_config.eos_token_id = ENDS
    model.extractor.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: read.append(len(ids[0])) if ids[0].shape[1] > 1 else None
    )
    settings = GenerationSettings(12, temperature=0.7, top_p=0.9, batch_size=16)
    asked = [row for row in rows for _ in range(3)]
    samples = Generator(model, settings, log_probabilities=True)(asked, seed=0)
    assert sum(read) == len(rows) and len(read) > 1
    assert len({sample.text for sample in samples}) > len(rows)
    for sample in samples:
        ids, start = torch.tensor(sample.tokens.ids).long(), sample.tokens.start
        log_q = network(ids[None]).logits[0, start - 1 : -1].detach().log_softmax(dim=1)
        expected = log_q.gather(1, ids[start:, None])[:, 0].tolist()
        assert sample.log_probabilities == pytest.approx(expected, abs=1e-3)


def test_top_k_keeps_the_likeliest_tokens_in_their_proportions(llama):
    (row,), network = prompts(3), tiny.model()
    logits, tokens = network(torch.tensor(row[None])).logits[0, -1].detach().topk(3)
    settings = GenerationSettings(1, temperature=1, top_k=3, batch_size=500)
    texts = [a.text for a in Generator(tiny.language_model(llama), settings)([row] * 1000, seed=0)]
    counts = np.array([texts.count(tiny.decode([token])) for token in tokens])
    assert counts.sum() == 1000
    assert counts / 1000 == pytest.approx(logits.softmax(0).numpy(), abs=0.05)


def test_a_single_sentence_ends_where_the_next_would_begin(llama, say):  # noqa: F811
    say(" Dr. No is 3.5 m tall. He is", " Rome")
    settings = GenerationSettings(40, single_sentence=True)
    answers = Generator(tiny.language_model(llama), settings)(prompts(2, 2))
    assert [(answer.text, answer.finished) for answer in answers] == [
        ("Dr. No is 3.5 m tall.", "sentence"),
        ("Rome", "end"),
    ]


def test_no_sample_repeats_the_random_numbers_of_the_answer(llama):
    model, settings = tiny.language_model(llama), GenerationSettings(8, temperature=2)
    texts = [
        one.text
        for n in (1, 3)
        for _, own in answer_each(model, prompts(2), settings, 0, Journal(Path("journal")), n)
        for one in own
    ]
    assert len(set(texts)) == 4


def test_semantic_entropy_is_right_on_planted_clusters():
    random, samples, expected = np.random.default_rng(0), [], []
    for _ in range(30):
        meanings = random.integers(0, random.integers(1, 6), random.integers(2, 11))
        # Any order of a meaning's words says the same, and the longer ones entail the shorter.
        samples.append([" ".join(random.permutation(list("abcdefg"[: 2 + m]))) for m in meanings])
        expected.append(entropy(np.bincount(meanings)))
    assert semantic_entropy(["Q?"] * 30, samples, Planted()) == pytest.approx(expected)


def test_exact_matches_and_pairs_that_fail_one_way_are_not_asked_about():
    judge = Planted()
    samples = [["Rome", "rome.", " ROME"], ["x < 5", "Paris", "x > 5", "paris"]]
    assert [own.tolist() for own in cluster(["A?", "B?"], samples, judge)] == [
        [0, 0, 0],
        [0, 1, 2, 1],
    ]
    assert judge.asked == [
        ("B? x < 5", "B? Paris"),
        ("B? x < 5", "B? x > 5"),
        ("B? Paris", "B? x > 5"),
    ]


def test_inconsistency_is_the_mean_over_sentences_and_samples():
    judge, answers = Planted(), ["It is Rome. It is old.", "Lima", "Bern"]
    samples = [["It is old. Truly.", "Surely It is Rome."], ["lima.", "Lima"], ["Basel", "Thun"]]
    assert inconsistency(answers, samples, judge) == pytest.approx([2 / 4, 0, 1])
    assert len(judge.asked) == 3 + 0 + 2


def test_the_entailment_labeller_sets_aside_what_the_words_dispute():
    judge = Planted()
    cases = [
        ("Who?", "jane austen.", ["Twain", "Jane Austen"]),
        ("Who?", "Austen , Jane", ["Twain", "Jane Austen"]),
        ("Who?", "Mark Twain", ["Jane Austen"]),
        ("Who?", "<think> Jane Austen </think> Twain", ["Jane Austen"]),
        ("Who?", "It is JANE AUSTEN", ["Jane Austen"]),
    ]
    assert lack_references(cases, judge) == [False, False, True, True, None]
    assert len(judge.asked) == 5


def test_verdicts_equal_a_plain_pass_of_each_pair_and_are_cached(nli, monkeypatch, no_classifier):
    monkeypatch.setattr("layermix.llm.entailment.fastest_dtype", lambda device: "float32")
    texts = ["Rome", "It is the capital of Peru", "Who is </s> that?", "Lima is a city. " * 2, "No"]
    pairs = [(a, b) for a in texts for b in texts]
    network = transformers.AutoModelForSequenceClassification.from_pretrained(nli)
    tokenizer = transformers.AutoTokenizer.from_pretrained(nli, split_special_tokens=True)
    logits = torch.cat([network(**tokenizer(*p, return_tensors="pt")).logits for p in pairs])
    entailed = (logits.argmax(dim=1) == 2).tolist()
    assert 0 < sum(entailed) < len(pairs)
    for _ in range(2):
        judge = Entailment(nli, Path("cache"), Processes())
        assert judge.entails(pairs).tolist() == entailed
        expected = logits[:, [0, 2]].softmax(dim=1)[:, 0].tolist()
        assert judge.contradiction(pairs) == pytest.approx(expected, abs=1e-4)
        no_classifier()
    with pytest.raises(pytest.fail.Exception):  # another model's verdicts are its own
        Entailment(classifier("other", seed=1), Path("cache"), Processes()).entails(pairs)


def test_a_pair_that_is_too_long_keeps_its_ends_and_says_so(nli, caplog):
    judge, filler = Entailment(nli, Path("cache"), Processes()), " is" * 200
    premises = f"A{filler} Rome", f"B{filler} Rome", f"A{filler} Lima"
    first, other_start, other_end = judge.contradiction([(text, "Rome") for text in premises])
    assert first == other_start != other_end and "3 pairs of texts fill the 96" in caplog.text


def desk(folder, samples):
    model = tiny.language_model(folder)
    rows = [Row("Who?", "Rome"), Row("Where is it?", "Lima", "It is in Peru.")]
    return Desk(model, rows, model.encoder.encode(rows), samples, Path("cache"), Processes())


@pytest.mark.parametrize(("layer", "block"), [(None, 1), (-1, 2)])
def test_inside_equals_a_plain_computation(layer, block, llama):
    samples = [["Rome", "It is Lima", "Rome", ""], ["Peru", "In the city of Cusco"]]
    given, network = desk(llama, {"samples": [samples[0], json.dumps(samples[1])]}), tiny.model()
    found = SampledEigenScore(layer=layer).scores(given)
    for row, own, score in zip(given.rows, samples, found, strict=True):
        tokens = given.model.encoder.encode([Row(row.prompt, t or ".", row.context) for t in own])
        states = np.stack([tiny.plain_states(network, one.ids)[block, -1] for one in tokens])
        values = np.linalg.eigvalsh(np.cov(states.astype(float)) + 1e-3 * np.eye(len(own)))
        assert score == pytest.approx(np.log10(values).mean(), abs=1e-3)


@pytest.mark.parametrize("cells", [None, [3, 4], [["a", "b"], ["a"]], [["a", "b"], [1, 2]]])
def test_without_samples_no_model_is_fetched(cells, llama, monkeypatch, no_weights):
    no_weights()
    monkeypatch.setattr("layermix.llm.sampled.Entailment", lambda *args: pytest.fail("fetched"))
    given = desk(llama, {"samples": cells} if cells else {})
    for method in (SemanticEntropy(), SelfCheck(), SampledEigenScore()):
        with pytest.raises(NotApplicable, match=r"layermix generate --sampling\.n 10"):
            method.scores(given)


@pytest.mark.parametrize(
    "options",
    [{"n": 1}, {"n": -2}, {"temperature": 0.5}, {"n": 2, "temperature": 0}, {"n": 2, "top_k": 0}],
)
def test_settings_that_give_no_useful_samples_are_refused(options):
    with pytest.raises(InputError, match=r"sampling\.n|temperature|top_k"):
        SamplingSettings(**options)


def test_an_unfit_entailment_model_is_refused_before_any_answer(llama, no_weights):
    no_weights()
    for name in (llama, classifier("reviews", classes=("good", "bad"))):
        with pytest.raises(InputError, match="`entailment` and `contradiction`"):
            layermix.generate(
                questions(2), output="a.jsonl", llm=llama, sampling={"n": 2}, entailment_model=name
            )


def test_generate_labels_by_entailment(llama, say, monkeypatch):  # noqa: F811
    monkeypatch.setattr("layermix.commands.generate.Entailment", lambda *args: Planted())
    say(" Not Paris but Rome", " Paris", " I don't know", "", " Rome" + " is" * 20, " Not Rome")
    options = {"llm": llama, "generation": {"max_new_tokens": 16}, "labeller": "entailment"}
    done = layermix.generate(questions(6), output="answers.jsonl", **options)
    # The planted judge knows no denial, so the last label can come from nothing else.
    assert [row["hallucinated"] for row in records(done.output)] == [False, True, False]
    assert [row["reason"] for row in records(done.set_aside)] == ["refusal", "empty", "cut off"]


def test_samples_alone_need_no_second_model_and_skip_the_rows_set_aside(llama, say, caplog):  # noqa: F811
    say(" Rome", "", " Lima is a city in the south")
    sampling = {"n": 3, "max_new_tokens": 6, "entropy": False}
    done = layermix.generate(
        questions(3), output="a.jsonl", llm=llama, sampling=sampling, entailment_model="./absent"
    )
    rows = records(done.output)
    assert [row["sample_cut_off"] for row in rows] == [[False, False, True]] * 2
    assert all(row["samples"][:2] == ["Rome", ""] and "entropy" not in row for row in rows)
    assert [len(values) for values in rows[0]["sample_log_probabilities"]][1:] == [0, 6]
    assert "samples" not in records(done.set_aside)[0] and "2 of 6 samples" in caplog.text


def by_checksum(question, answer, references):
    return zlib.crc32(question.encode()) % 2 == 0


def test_generated_samples_reach_sep_and_the_sampled_methods(nli, cli, no_classifier):
    network = tiny.model()
    network.generation_config.eos_token_id = list(range(0, 600, 6))
    llm = "--llm.name", tiny.save("model", network), "--llm.dtype=float32"
    cli(
        *("generate", "--data.source", questions(70), "--output=answers.csv", *llm),
        *("--labeller", f"{__name__}.by_checksum", "--generation.max_new_tokens=20"),
        *("--sampling.n=4", "--sampling.top_k=2", "--entailment_model", nli),
    )
    rows = tiny.read_csv("answers.csv")
    entropies = [float(row["entropy"]) for row in rows]
    assert min(entropies) < max(entropies) <= math.log(4) + 1e-9

    def compare(*methods):
        arguments = {name: {"model": nli} for name in methods if name in SAMPLED[::2]}
        return layermix.compare(
            "answers.csv",
            methods=methods,
            method_args=arguments,
            llm={"name": "model", "dtype": "float32"},
            cv={"folds": 2},
        )

    outcome = compare("sep", *SAMPLED)
    assert not outcome.failed and outcome.results["methods"].keys() >= {"sep", *SAMPLED}
    assert outcome.predictions["semantic_entropy"].tolist() == pytest.approx(entropies)
    no_classifier()
    again = compare("selfcheck").predictions
    assert again["selfcheck"].tolist() == outcome.predictions["selfcheck"].tolist()


@pytest.mark.parametrize(("first", "reason"), [(0.69, "not all equal"), (0, "both high and low")])
def test_equal_entropies_cost_a_comparison_nothing_but_sep(first, reason, llama):
    frame = pd.DataFrame({"text": [f"row {n}" for n in range(40)], "hallucinated": [0, 1] * 20})
    frame["entropy"] = [first, *[0.69] * 39]
    outcome = layermix.compare(frame, methods=["sep"], llm=llama)
    assert not outcome.failed and reason in outcome.results["not_applicable"]["sep"]


@pytest.mark.slow
def test_the_real_entailment_model_knows_denials_and_paraphrases():
    judge = Entailment(ENTAILMENT_MODEL, Path("cache"), Processes())
    cases = records(CASES / "labeller.jsonl")
    found = lack_references([(c["question"], c["response"], c["answer"]) for c in cases], judge)
    assert found == [case["right"] != "factual" for case in cases]
    samples = ["Jane Austen wrote it.", "Mark Twain wrote it.", "It was written by Jane Austen."]
    assert cluster(["Who wrote Emma?"], [samples], judge)[0].tolist() == [0, 1, 0]
