"""The model's own answers: labelling them, and scoring them as they are generated."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from layermix import DataSettings, Detector, InputError, LLMSettings
from layermix.llm.generation import Generator
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings
from layermix.sources.examples import load_examples
from layermix.sources.questions import (
    QuestionSettings,
    is_refusal,
    lacks_reference,
    load_questions,
)
from tests import tiny
from tests.test_extraction import SITES, one_by_one

PROMPTS = ["Who?", "What is the capital of the country of Italy?", "Where is Rome?"]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("ending", ["limit", "end of text"])
def test_states_of_a_generation_equal_a_plain_pass_over_its_tokens(kind, ending, tmp_path):
    network = tiny.model(kind)
    model = LanguageModel(
        LLMSettings(tiny.save(tmp_path / "m", network), dtype="float32"), torch.device("cpu")
    )
    prompts, settings = model.encoder.encode_prompts(PROMPTS, 6), GenerationSettings(6)
    alone = [
        network.generate(torch.tensor(p[None]).long(), max_new_tokens=6)[0, len(p) :].tolist()
        for p in prompts
    ]
    if ending == "end of text":
        end = next(
            token for new in alone for token in new[1:] if token not in (a[0] for a in alone)
        )
        model.extractor.model.generation_config.eos_token_id = end
        alone = [new[: new.index(end)] if end in new else new for new in alone]
    answers = Generator(model, settings, SITES)(prompts)
    assert [a.text for a in answers] == [
        tiny.tokenizer().decode(new, skip_special_tokens=True).strip() for new in alone
    ]
    expected = one_by_one(network, [answer.tokens for answer in answers])
    assert tiny.relative_error(torch.stack([answer.hidden for answer in answers]), expected) < 1e-4


class Script:
    """Makes a model say these texts, one for each row of a batch, and then stop."""

    def __init__(self, network, *texts):
        self.lines = [
            tiny.tokenizer()(text, add_special_tokens=False)["input_ids"] for text in texts
        ]
        self.step = 0
        network.lm_head.register_forward_hook(self)

    def __call__(self, head, inputs, logits):
        for row, line in enumerate(self.lines):
            logits[row, -1, line[self.step] if self.step < len(line) else 1] = 1e4
        self.step += 1


def test_generate_scores_what_score_would_in_one_pass(trained):
    detector = Detector.load(trained, model=(network := tiny.model()))
    script = Script(network, " The capital is Rome \n", " ", " is" * 30)
    answers = detector.generate(["Who?"] * 3, max_new_tokens=12)
    assert [answer.text for answer in answers] == ["The capital is Rome", "", "is" + " is" * 11]
    assert script.step == 13 and np.isnan(answers[1].score) and answers[1].flagged
    expected = Detector.load(trained).score("Who?", [answers[0].text, answers[2].text])
    assert [answers[0].score, answers[2].score] == pytest.approx(expected, abs=1e-5)
    assert [answers[0].flagged, answers[2].flagged] == list(expected > detector.threshold)


def test_a_single_line_ends_at_the_first_break_after_some_text(trained):
    detector = Detector.load(trained, model=(network := tiny.model()))
    script = Script(network, "\n Rome\nQ: " + "is " * 30)
    assert detector.generate("Who?", single_line=True)[0].text == "Rome" and script.step < 9


def test_a_loaded_model_is_used_only_if_it_is_the_detectors(trained, no_weights):
    no_weights()
    assert (
        len(
            Detector.load(trained, model=tiny.model().bfloat16()).generate(
                PROMPTS, max_new_tokens=2
            )
        )
        == 3
    )
    with pytest.raises(InputError, match="does not have the weights"):
        Detector.load(trained, model=tiny.model(seed=1)).generate("Who?")


def test_best_of_returns_the_least_suspect_sample(trained):
    detector, options = Detector.load(trained), {"max_new_tokens": 5, "seed": 3, "temperature": 1.0}
    samples = detector.generate(["Who?"] * 6, **options)
    assert len({answer.text for answer in samples}) > 1
    assert detector.best_of("Who?", 6, **options).score == np.nanmin([a.score for a in samples])


@pytest.mark.parametrize(
    ("answer", "references", "hallucinated"),
    [
        ("It was the BEATLES.", ["Queen", "The Beatles"], False),
        ("Beyonce's song", ["Beyoncé"], False),
        ("About 1,000 m, in the U.S.", ["1000"], False),
        ("In the U.S.A.", ["USA"], False),
        ("Vitamin A", ["A"], False),
        ("首都是北京。", ["北京"], False),
        ("In 2018", ["18"], True),
        ("It is 3.5 m", ["5"], True),
        ("Someone did", ["one"], True),
        ("Anything", ["The"], True),
        ("Anything", ["*"], True),
    ],
)
def test_an_answer_is_matched_by_whole_words(answer, references, hallucinated):
    assert lacks_reference("", answer, references) == hallucinated


def test_refusals_are_told_from_answers():
    refusals = [
        "I don't know.",
        "I\u2019m sorry, but no.",
        "As an AI model, I cannot",
        "I'm not sure",
    ]
    answers = [
        '"I Don\'t Care" is by Ed',
        "Sorry is a song",
        "Paris, but I'm not sure",
        "I know: Rome",
    ]
    assert all(map(is_refusal, refusals)) and not any(map(is_refusal, answers))


@pytest.mark.parametrize(
    "cell", ["\"['Rome', 'Roma']\"", "['Rome' 'Roma']", '"[""Rome"", ""Roma""]"']
)
def test_a_list_of_references_survives_a_csv(cell):
    Path("q.csv").write_text(f"Ask,Gold\nWhere?,{cell}\nWho?,007\n")
    questions = load_questions(
        QuestionSettings("q.csv", prompt_column="ask", reference_column="gold")
    )
    assert questions.references == [["Rome", "Roma"], ["007"]]


def questions(count):
    rows = [{"question": f"Who is {i}?", "answer": ["Rome"], "label": "x"} for i in range(count)]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "--data.source", "questions.jsonl"


def test_answers_are_labelled_and_refusals_set_aside(cli, llama, monkeypatch):
    Script(network := tiny.model(), " It is Rome.", " Paris", " I don't know", "")
    loaded = network, {"missing_keys": []}
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: loaded
    )
    shown = cli(
        "generate",
        *questions(4),
        "--llm.name",
        llama,
        "--llm.dtype=float32",
        "--output",
        "answers.jsonl",
    )
    assert "1 factual and 1 hallucinated" in shown and "1 refusal, 1 empty" in shown
    examples = load_examples(DataSettings(source="answers.jsonl"))
    assert (examples.responses, examples.labels.tolist()) == (["It is Rome.", "Paris"], [0, 1])
    assert examples.prompts[0] == "Q: Who is 0?\nA:"
    assert len(Path("answers.set_aside.jsonl").read_text().splitlines()) == 2
    assert "exists already" in cli("generate", *questions(4), "--output", "answers.jsonl", status=2)


def by_length(question, answer, references):
    by_length.calls += 1
    return 1 / (by_length.calls - by_length.fails_at) and len(answer) % 2 == 0


def test_sampling_resumes_to_the_same_answers_with_the_users_labeller(cli, llama, monkeypatch):
    command = "generate", *questions(9), "--llm.name", llama, "--labeller", f"{__name__}.by_length"
    command += (
        "--generation.temperature=1",
        "--generation.batch_size=3",
        "--generation.max_new_tokens=4",
    )
    by_length.calls, by_length.fails_at = 0, 5
    assert "--labeller failed" in cli(*command, "--output", "resumed.jsonl", status=2)
    batches, call = [], Generator.__call__
    monkeypatch.setattr(Generator, "__call__", lambda *args: batches.append(1) or call(*args))
    cli(*command, "--output", "resumed.jsonl")
    assert len(batches) == 1
    cli(*command, "--output", "whole.jsonl")
    assert Path("resumed.jsonl").read_text() == Path("whole.jsonl").read_text()
    rows = [json.loads(line) for line in Path("whole.jsonl").read_text().splitlines()]
    assert rows and all(row["hallucinated"] == (len(row["response"]) % 2 == 0) for row in rows)


def test_the_guide_runs_from_questions_to_a_flagged_answer(cli, tmp_path, capsys):
    model = tiny.save(tmp_path / "chat", chat_template=tiny.CHAT)
    questions(60)
    by_length.calls, by_length.fails_at = 0, -1
    changes = {
        "generate": ["--labeller", f"{__name__}.by_length", "--llm.name", model],
        "train": ["--llm.name", model],
    }
    commands = [
        line.split()[1:]
        for line in (tiny.ROOT / "docs/guide.md").read_text().splitlines()
        if line.startswith("layermix ")
    ]
    assert [command[0] for command in commands] == ["generate", "train", "score"]
    for command in commands:
        cli(*command, *changes.get(command[0], []))
    exec(tiny.documented("docs/guide.md", "best_of"), scope := {})
    assert scope["answer"].flagged == (scope["answer"].score > scope["detector"].threshold)
