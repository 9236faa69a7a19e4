"""The model's own answers: writing them, reading their states, and labelling them."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from layermix import Detector
from layermix.commands.generate import generate
from layermix.core.errors import InputError
from layermix.core.sites import Site
from layermix.llm.extractor import PACKABLE
from layermix.llm.generation import Generator
from layermix.llm.settings import GenerationSettings
from layermix.sources.labelled import load_examples
from layermix.sources.labeller import is_refusal, lacks_reference
from layermix.sources.questions import QuestionSettings, load_questions
from layermix.sources.settings import DataSettings
from tests import tiny

CASES = tiny.ROOT / "tests/cases"
ENDS = [1, *range(0, 600, 9)]  # so many that rows end at different times
WINDOWED = ("gemma2", "gemma3_text", "mistral", "phi3")


def prompts(*lengths):
    """Rows that share their first four tokens."""
    random = np.random.default_rng(0)
    return [np.array([0, 5, 6, 7, *random.integers(2, 600, length)]) for length in lengths]


def check_against_plain_passes(network, rows, count=8, ends=ENDS):
    network.generation_config.eos_token_id = ends
    model = tiny.language_model(tiny.save("model", network))
    sites = [Site(2, "last"), Site(0, "mean")]
    answers = Generator(model, GenerationSettings(count, batch_size=4), sites)(rows)
    for row, answer in zip(rows, answers, strict=True):
        new = tiny.greedy(network, row, count + 1, ends)
        assert answer.text == tiny.decode(new[:count])
        assert answer.finished == ("length" if len(new) > count else "end")
        if answer.text:
            states = tiny.plain_states(network, answer.tokens.ids)[:, len(row) :]
            expected = torch.stack([states[2, -1], states[0].mean(0)])
            assert tiny.relative_error(answer.hidden, expected) < 1e-4
    return answers


@pytest.mark.parametrize("kind", [*sorted(PACKABLE), "bloom", "gpt_oss", "qwen3_5"])
def test_answers_and_states_equal_plain_passes_over_each_row_alone(kind):
    network = tiny.model(kind, **{"sliding_window": 6} if kind in WINDOWED else {})
    check_against_plain_passes(network, prompts(1, 1, 3, 9, 9, 2, 0))


def test_long_answers_and_rows_that_share_nothing_or_everything_are_right():
    check_against_plain_passes(tiny.model(), prompts(2, 2)[:1] * 2, count=40, ends=[1])
    check_against_plain_passes(tiny.model(), [np.array([3, 4]), np.array([5, 6, 7])])
    check_against_plain_passes(tiny.model(), [np.array([3]), np.array([5, 6, 7])])


@pytest.mark.parametrize("kind", ["mamba", "rwkv", "recurrent_gemma"])
def test_recurrent_models_answer_as_each_row_alone(kind):
    network, rows = tiny.model(kind), prompts(1, 3, 3, 3, 9)
    network.generation_config.eos_token_id = ENDS
    answers = Generator(tiny.language_model(tiny.save("model", network)), GenerationSettings(6))(
        rows
    )
    assert [a.text for a in answers] == [
        tiny.decode(tiny.greedy(network, row, 6, ENDS)) for row in rows
    ]


def test_under_longrope_each_row_is_scaled_by_its_own_length():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    network = tiny.model("phi3", original_max_position_embeddings=16, rope_parameters=rope)
    short, crossing, long = check_against_plain_passes(network, prompts(1, 9, 20), ends=[1])
    assert len(short.tokens.ids) < 16 < len(crossing.tokens.ids) and long.tokens.start > 16


def test_greedy_ignores_the_models_own_generation_settings():
    network = tiny.model()
    network.generation_config.update(repetition_penalty=5.0, suppress_tokens=list(range(2, 500)))
    check_against_plain_passes(network, prompts(3, 5), ends=[1])


def test_the_prefix_is_read_once_and_finished_rows_cost_nothing(llama):
    model, rows, read, heads = tiny.language_model(llama), prompts(*[3] * 12), [], []
    network = model.extractor.model
    network.generation_config.eos_token_id = ENDS
    network.model.embed_tokens.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    network.lm_head.register_forward_pre_hook(lambda _, x: heads.append(x[0].shape[:2].numel()))
    Generator(model, GenerationSettings(30, batch_size=4))(rows)
    lengths = [min(30, len(tiny.greedy(tiny.model(), row, 30, ENDS))) for row in rows]
    assert sum(read) == 4 + 3 * 12 + sum(lengths) and sum(heads) == 12 + sum(lengths)
    assert max(heads) == 4
    assert len(heads) < sum(max(lengths[at : at + 4]) + 1 for at in (0, 4, 8))


def test_samples_follow_the_models_distribution_within_top_p(llama):
    (row,), network = prompts(3), tiny.model()
    chances = (network(torch.tensor(row[None])).logits[0, -1].detach() / 0.5).softmax(0)
    ordered, order = chances.sort(descending=True)
    within = order[: int((ordered.cumsum(0) < 0.9).sum()) + 1]
    settings = GenerationSettings(1, temperature=0.5, top_p=0.9, batch_size=500)
    texts = [a.text for a in Generator(tiny.language_model(llama), settings)([row] * 2000, seed=0)]
    assert set(texts) == {tiny.decode([token]) for token in within} and len(within) > 2
    best, share = tiny.decode([within[0]]), float(ordered[0] / chances[within].sum())
    assert texts.count(best) / 2000 == pytest.approx(share, abs=0.04)


def test_sampling_depends_on_the_seed_alone(llama):
    model, rows = tiny.language_model(llama), prompts(1, 4, 4, 2, 7)
    settings = GenerationSettings(8, temperature=1)

    def texts(seed, size=64):
        return [a.text for a in Generator(model, replace(settings, batch_size=size))(rows, seed)]

    before = torch.get_rng_state()
    assert texts(1) == texts(1, size=2) != texts(2) and texts(None) != texts(None)
    assert torch.equal(torch.get_rng_state(), before)


def test_threads_and_open_streams_get_their_serial_answers(llama):
    model, rows = tiny.language_model(llama), prompts(*range(8))
    generator = Generator(model, GenerationSettings(8, temperature=1), model.sites)
    serial = [generator([row], 3)[0] for row in rows]
    stream = generator.stream(rows[0], 3)
    first = next(stream)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda row: generator([row], 3)[0], rows, timeout=60))
    assert all(
        a.text == b.text and torch.equal(a.hidden, b.hidden)
        for a, b in zip(found, serial, strict=True)
    )
    assert first + "".join(stream) == serial[0].text


def test_a_streams_pieces_join_to_the_answer_even_within_a_character(llama):
    generator = Generator(tiny.language_model(llama), GenerationSettings(12, temperature=3))
    for seed, row in enumerate(prompts(*range(12))):
        assert "".join(generator.stream(row, seed)) == generator([row], seed)[0].text


def test_a_batch_that_does_not_fit_is_halved_and_goes_on(llama):
    model, rows = tiny.language_model(llama), prompts(1, 2, 3, 4, 5)
    generator = Generator(model, GenerationSettings(6), model.sites)
    expected, steps = generator(rows), []

    def overflow(_, inputs):
        steps.append(len(inputs[0]))
        if len(steps) > 2 and steps[-1] > 2:
            raise torch.OutOfMemoryError

    model.extractor.model.lm_head.register_forward_pre_hook(overflow)
    for found, answer in zip(generator(rows), expected, strict=True):
        assert found.text == answer.text and tiny.relative_error(found.hidden, answer.hidden) < 1e-4


@pytest.fixture
def say(monkeypatch):
    """Call it to make the model say these texts, one for each prompt of a batch, and then stop."""

    def script(*texts):
        lines, owners = tiny.tokenizer()(list(texts), add_special_tokens=False)["input_ids"], {}

        def choose(logits, drafts, settings):
            rest = [
                lines[owners.setdefault(draft, len(owners) % len(lines))][
                    len(draft.ids) - draft.given :
                ]
                for draft in drafts
            ]
            return [tokens[0] if tokens else 1 for tokens in rest]

        monkeypatch.setattr("layermix.llm.generation._choose", choose)

    return script


@pytest.mark.parametrize(
    ("said", "text", "finished"),
    [
        (" The capital is Rome  ", "The capital is Rome", "end"),
        (" ", "", "end"),
        (" is" * 30, "is" + " is" * 29, "end"),
        (" is" * 31, "is" + " is" * 29, "length"),
        ("\n Rome\nQ: Who?", "Rome", "line"),
        ("<think>\nLima?\n</think>\n Cusco", "Cusco", "end"),
        ("<think>" + " is" * 30, "", "length"),
        ("<b> é 北京", "<b> é 北京", "end"),
    ],
)
def test_an_answer_ends_for_a_recorded_reason_and_holds_no_reasoning(
    said, text, finished, llama, say
):
    say(said)
    settings, (row,) = GenerationSettings(30, single_line=True), prompts(2)
    generator = Generator(tiny.language_model(llama), settings, [Site(1, "mean")])
    (answer,), pieces = generator([row]), list(generator.stream(row))
    assert (answer.text, answer.finished, "".join(pieces)) == (text, finished, text)
    if text:
        ids, start = answer.tokens[:2]
        assert tiny.decode(ids[start:]) == text and len(pieces) > 1
        expected = tiny.plain_states(tiny.model(), ids)[1, start:].mean(0)
        assert tiny.relative_error(answer.hidden, expected) < 1e-4


@pytest.mark.parametrize(
    ("answer", "references", "hallucinated"),
    [
        ("It was the BEATLES.", ["Queen", "The Beatles"], False),
        ("Beyonce's song", ["Beyoncé"], False),
        ("About 1,000 m, in the U.S.", ["1000"], False),
        ("In the U.S.A.", ["USA"], False),
        ("Vitamin A", ["A"], False),
        ("首都是北京。", ["北京"], False),
        ("On December 14th, 1972.", ["14 December 1972"], False),
        ("It has three seasons.", ["3"], False),
        ("From 1990-1995", ["1995"], False),
        ("It is \u221240 degrees.", ["-40"], False),
        ("Not Twain but Austen", ["Austen"], False),
        ("In 2018", ["18"], True),
        ("It is 3.5 m", ["5"], True),
        ("It is -40.", ["40"], True),
        ("C#", ["C"], True),
        ("Someone did", ["one"], True),
        ("Anything", ["The"], True),
        ("Anything", ["*"], True),
        ("Austen didn't write it.", ["Austen"], None),
        ("I don't think it was Austen.", ["Austen"], None),
        ("Twain or Austen", ["Austen"], None),
        ("John F. Kennedy", ["John Kennedy"], None),
    ],
)
def test_an_answer_is_factual_if_it_asserts_a_reference(answer, references, hallucinated):
    assert lacks_reference("", answer, references) is hallucinated


def test_the_questions_own_words_neither_deny_nor_prove():
    assert lacks_reference("Who sang Don't Stop?", "Don't Stop is by Queen.", ["Queen"]) is False
    assert lacks_reference("Bern or Zurich?", "Bern.", ["Bern"]) is False
    assert lacks_reference("Bern or Zurich?", "Zurich.", ["Bern"]) is True


def test_a_wrong_answer_that_mentions_the_reference_is_not_accepted():
    kinds = {True: "hallucinated", False: "factual", None: "set aside"}
    for case in records(CASES / "labeller.jsonl"):
        label = lacks_reference(case["question"], case["response"], case["answer"])
        assert kinds[label] in case["right"], case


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
    return "questions.jsonl"


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_only_finished_answers_are_labelled_and_the_rest_are_counted(llama, say, capsys):
    say(" It is Rome.", " Paris", " I don't know", "", " Rome" + " is" * 20, " Not Rome")
    done = generate(
        questions(6), output="answers.jsonl", llm=llama, generation={"max_new_tokens": 16}
    )
    assert str(done).startswith("1 factual and 1 hallucinated") and not capsys.readouterr().out
    assert "1 refusal, 1 empty, 1 cut off, 1 undecided" in str(done) and "Raise" in str(done)
    reasons = [row["reason"] for row in records(done.set_aside)]
    assert reasons == ["refusal", "empty", "cut off", "undecided"]
    examples = load_examples(DataSettings(source="answers.jsonl"))
    assert (examples.responses, examples.labels.tolist()) == (["It is Rome.", "Paris"], [0, 1])
    assert examples.rows[0].prompt == "Q: Who is 0?\nA:"
    for existing in (done.output, done.set_aside):
        with pytest.raises(InputError, match=f"{existing} exists already"):
            generate("questions.jsonl", output="answers.jsonl", llm=llama)
        existing.unlink()


@pytest.mark.parametrize("chat_template", [None, tiny.CHAT])
def test_the_context_reaches_the_model_and_training_reads_the_same_tokens(
    chat_template, say, monkeypatch
):
    say(" Lima")
    folder, asked, call = tiny.save("model", chat_template=chat_template), [], Generator.__call__
    monkeypatch.setattr(Generator, "__call__", lambda *args: asked.extend(args[1]) or call(*args))
    frame = pd.read_json(CASES / "questions_with_context.jsonl", lines=True)
    done = generate(frame, output="answers.csv", llm=folder, generation={"max_new_tokens": 8})
    assert done.counts == {"factual": 1, "hallucinated": 9} and done.set_aside is None
    assert all(any(context in tiny.decode(ids) for ids in asked) for context in frame.context)
    rows = load_examples(DataSettings(source="answers.csv")).rows
    assert [row.context for row in rows] == list(frame.context)
    read = tiny.language_model(folder).encoder.encode(rows)
    assert {tuple(row.ids[: row.start]) for row in read} == set(map(tuple, asked))


def by_length(question, answer, references):
    by_length.calls += 1
    return 1 / (by_length.calls - by_length.fails_at) and len(answer) % 2 == 0


def test_sampling_resumes_to_the_same_answers_with_the_users_labeller(monkeypatch):
    network = tiny.model()
    network.generation_config.eos_token_id = list(range(0, 600, 4))
    options = {
        "labeller": f"{__name__}.by_length",
        "llm": tiny.save("model", network),
        "generation": GenerationSettings(20, temperature=1, batch_size=1),
    }
    by_length.calls, by_length.fails_at = 0, 2
    with pytest.raises(InputError, match="--labeller failed"):
        generate(questions(16), output="resumed.jsonl", **options)
    pieces, call = [], Generator.__call__
    monkeypatch.setattr(Generator, "__call__", lambda *args: pieces.append(1) or call(*args))
    generate("questions.jsonl", output="resumed.jsonl", **options)
    assert len(pieces) == 1
    generate("questions.jsonl", output="whole.jsonl", **options | {"labeller": by_length})
    assert (rows := records("whole.jsonl")) and rows == records("resumed.jsonl")
    assert all(row["hallucinated"] == (len(row["response"]) % 2 == 0) for row in rows)


def test_bad_questions_are_refused_before_torch_is_imported():
    Path("questions.csv").write_text("question,notes\nWho?,none\n")
    script = (
        "import sys\n"
        "from layermix.commands.generate import generate\n"
        "try: generate('questions.csv', output='answers.jsonl')\n"
        "except ValueError as error: print('torch' in sys.modules, error)"
    )
    assert tiny.python("-c", script).stdout.startswith(
        "False questions.csv has no column of references"
    )


def test_a_detector_scores_its_own_answer_as_it_scores_that_text(trained, say):
    say(" The capital is Rome \n", " ", " is" * 30)
    detector = Detector.load(trained, model=tiny.model())
    answers = detector.generate(["Who?"] * 3, max_new_tokens=12)
    assert [answer.text for answer in answers] == ["The capital is Rome", "", "is" + " is" * 11]
    assert np.isnan(answers[1].score) and answers[1].flagged
    expected = Detector.load(trained).score("Who?", [answers[0].text, answers[2].text])
    assert [answers[0].score, answers[2].score] == pytest.approx(expected, abs=1e-5)
    assert answers[0].flagged == (expected[0] > detector.threshold)


def test_best_of_returns_the_least_suspect_sample(trained):
    detector, options = Detector.load(trained), {"max_new_tokens": 5, "seed": 3, "temperature": 1.0}
    samples = detector.generate(["Who?"] * 6, **options)
    assert len({answer.text for answer in samples}) > 1
    assert detector.best_of("Who?", 6, **options).score == np.nanmin([a.score for a in samples])


@pytest.mark.slow
def test_the_guide_runs_from_questions_to_a_flagged_answer(cli, tmp_path):
    network = tiny.model()
    network.generation_config.eos_token_id = ENDS
    model = tiny.save(tmp_path / "chat", network, chat_template=tiny.CHAT)
    questions(60)
    by_length.calls, by_length.fails_at = 0, -1
    changes = {
        "generate": ["--labeller", f"{__name__}.by_length", "--llm.name", model],
        "train": ["--llm.name", model],
    }
    commands = [
        line.split()[1:]
        for line in (tiny.ROOT / "docs/guide.md").read_text().splitlines()
        if line.startswith("layermix ") and "answers.jsonl" in line
    ]
    assert [command[0] for command in commands] == ["generate", "train", "score"]
    for command in commands:
        cli(*command, *changes.get(command[0], []))
    exec(tiny.documented("docs/guide.md", "best_of"), scope := {})
    assert scope["answer"].flagged == (scope["answer"].score > scope["detector"].threshold)
