import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import layermix
from layermix import Detector, InputError, Row
from layermix.core.overlap import overlap
from layermix.core.sentences import sentences
from layermix.probes import LayerMixSpans
from tests import grounded, tiny

QUICK = {"members": 3, "width": 8, "epochs": 2, "lr": 0.02, "batch_size": 4}
FLAGS = [f"--probe.{name}={value}" for name, value in QUICK.items()]
ODD = [
    "Ann",
    " ",
    " ",
    "Oslo",
    ". ",
    "\r\n",
    "\n\n",
    "😀",
    "東京",
    "。",
    "é",
    "  ",
    "Dr. B",
    "3.5",
    "!",
]


def train(frame, model, folder, **options):
    return layermix.train(
        frame,
        probe=LayerMixSpans(**QUICK),
        llm={"name": model, "dtype": "float32", "max_length": 200},
        cv={"folds": 2, "inner_folds": 2},
        output=folder / "run",
        cache_dir=folder / "cache",
        wandb={"mode": "disabled"},
        **options,
    )


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    return train(grounded.rows(), llama, tmp_path_factory.mktemp("spans"), slices=["half"])


@pytest.fixture(scope="module")
def detector(run):
    return Detector.load(run.folder)


def odd_texts(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        yield "".join(random.choice(ODD, random.integers(1, 14))) + " Eli lives in Bern."


def located(detector, frame):
    return [
        [span.text for span in detector.locate(row.prompt, row.response, row.context)]
        for row in frame.itertuples()
    ]


def test_a_planted_wrong_word_is_located(detector):
    new = grounded.rows(10, seed=1)
    assert located(detector, new) == grounded.wrong_words(new)
    assert roc_auc_score(new["spans"].map(bool), detector.score(new)) == 1


def test_evidence_in_the_last_of_three_windows_counts(detector):
    new = grounded.rows(5, seed=2, padding="What is the capital of France? " * 34)
    row = Row(new.prompt[0], new.response[0], new.context[0])
    (tokens,) = detector.model.encoder.encode([row])
    assert len(tokens.windows) >= 2 and not tokens.cut
    assert located(detector, new) == grounded.wrong_words(new)


def test_each_sentence_is_read_in_the_window_that_supports_it_best(detector):
    probe, random = detector.probe, torch.Generator().manual_seed(0)
    noise = torch.randn(3, 8, 1, probe.width, generator=random)
    windows = probe.scaler.mean + 3 * probe.scaler.scale * noise
    numbers = torch.arange(8) // 4
    batch = {"owners": 0 * numbers, "sentences": numbers, "overlap": torch.zeros(8, 23)}
    with torch.no_grad():
        alone = torch.stack([probe.judge(batch | {"hidden": one})[1] for one in windows])
        best = alone.view(3, 2, 4).amax(dim=2).argmin(dim=0)
        spliced = torch.cat([windows[best[0], :4], windows[best[1], 4:]])
        expected = probe.judge(batch | {"hidden": spliced})
        found = probe.judge(
            batch | {"hidden": windows[0], "windows": {0: windows[1:].flatten(0, 1)}}
        )
    assert best.any()
    torch.testing.assert_close(found, expected)


def test_the_reported_span_f1_is_that_of_the_predictions(run):
    frame, both, marked, true = grounded.rows(), 0, 0, 0
    for row in tiny.read_csv(run.folder / "predictions.csv"):
        ours = {at for s in json.loads(row["spans"]) for at in range(s["start"], s["end"])}
        theirs = {at for span in frame["spans"][int(row["row"])] for at in range(*span)}
        both, marked, true = both + len(ours & theirs), marked + len(ours), true + len(theirs)
    assert run.results["span_f1"] == pytest.approx(2 * both / (marked + true))
    assert run.results["span_f1"] > 0.9 and "overlap" in run.results["controls"]
    assert {"a", "b"} <= set(run["slices"]["value"])


def test_shuffled_spans_teach_nothing(llama, tmp_path):
    frame, random = grounded.rows(60), np.random.default_rng(0)
    starts = random.integers(0, 40, len(frame))
    frame["spans"] = [[[int(at), int(at) + 5]] if random.random() < 0.5 else [] for at in starts]
    results = train(frame, llama, tmp_path).results
    assert results["span_f1"] < 0.25 and abs(results["auroc"] - 0.5) < 0.17


def test_a_span_is_a_slice_of_the_response_as_it_was_given(detector):
    found = 0
    for text in odd_texts(40):
        spans = detector.locate("Who?", text, "Bob lives in Lima.")
        assert all(text[s.start : s.end] == s.text == s.text.strip() != "" for s in spans)
        assert all(a.end <= b.start for a, b in pairwise(spans))
        found += any("Bern" in span.text for span in spans)
    assert found > 30


def test_a_row_is_judged_the_same_among_others(detector):
    new = grounded.rows(6, seed=3)
    alone = [detector.score(new[n : n + 1])[0] for n in range(len(new))]
    np.testing.assert_allclose(detector.score(new), alone, atol=1e-4)


def test_response_labels_alone_mark_whole_sentences_and_say_so(llama, tmp_path):
    frame = grounded.rows(60)
    frame["hallucinated"] = frame.pop("spans").map(bool)
    run, new = train(frame, llama, tmp_path), grounded.rows(8, seed=1, wrong_share=1)
    assert "unchecked" in run.headline and "span_f1" not in run.results
    pairs = zip(located(run.detector, new), grounded.wrong_words(new), strict=True)
    right = [len(ours) == 1 and ours[0].endswith(f" lives in {word}.") for ours, (word,) in pairs]
    assert np.mean(right) > 0.8


def test_a_hallucinated_row_with_no_span_is_not_taken_as_clean(llama):
    frame = grounded.rows(3, wrong_share=1).assign(hallucinated=[1, 1, 1, 1, 1, 0])
    frame["spans"] = [*frame["spans"][:4], [], []]
    units = layermix.load_data(frame, llama).reader.units
    assert np.isnan(units.labels[units.span(4)]).all() and not units.labels[units.span(5)].any()


def test_it_needs_no_context_and_no_attention(tmp_path):
    frame = grounded.rows(20)
    frame["prompt"] = frame.pop("context")
    run = train(frame, tiny.save(tmp_path / "bloom", tiny.model("bloom")), tmp_path)
    assert run.detector.sites[0].signal == "output" and run.results["span_f1"] > 0.8
    assert "attention" in run.headline


def test_a_file_with_a_span_in_every_row_trains(llama, tmp_path):
    run, new = train(grounded.rows(wrong_share=1), llama, tmp_path), grounded.rows(8, seed=1)
    assert run.results["auroc"] is None and run.results["span_f1"] > 0.9
    detector = Detector.load(run.folder)
    assert located(detector, new) == grounded.wrong_words(new)
    assert detector.flags(detector.score(new)).tolist() == new["spans"].map(bool).tolist()
    detector.target = layermix.Target(false_positive_rate=0.2)
    with pytest.raises(InputError, match="too few factual"):
        detector.flags(np.zeros(1))


def test_activations_are_refused_before_any_work(cli):
    assert "needs text" in cli(
        "--data.source", tiny.save_planted(), "--probe=layermix_spans", status=2
    )


def test_score_writes_spans_and_a_page_in_which_text_stays_text(run, cli, tmp_path):
    new = grounded.rows(3, seed=1, wrong_share=1)
    words = grounded.wrong_words(new)
    new["context"] += " <script>alert(1)</script>"
    new.drop(columns="spans").to_csv("new.csv", index=False)
    for output in ("scored.csv", "review.html"):
        cli("score", "--detector", run.folder, "--input=new.csv", "--output", output)
    written = [json.loads(row["spans"]) for row in tiny.read_csv("scored.csv")]
    assert [[span["text"] for span in own] for own in written] == words
    page = (tmp_path / "review.html").read_text()
    assert "<script>alert" not in page and "&lt;script&gt;alert" in page and "<mark" in page


def test_the_guides_first_job_and_the_stream_example_run(llama, cli):
    frame = grounded.rows(30)
    frame["spans"] = grounded.wrong_words(frame)
    frame = frame.rename(
        columns={"prompt": "question", "context": "contexts", "response": "answer"}
    )
    frame.to_json("labelled.jsonl", orient="records", lines=True)
    frame.drop(columns="spans").to_json("log.jsonl", orient="records", lines=True)
    guide = (tiny.ROOT / "docs/guide.md").read_text().splitlines()
    training, scoring = (line.split()[1:] for line in guide if "runs/rag" in line and " --" in line)
    cli(*training, f"--llm.name={llama}", "--cv.folds=2", "--cv.inner_folds=2", *FLAGS)
    cli(*scoring)
    exec(tiny.documented("docs/guide.md", "locate"), scope := {})
    exec(tiny.documented("docs/spans.md", "watch"), scope)
    for spans in scope["spans"], scope["result"].spans:
        assert any("Rome" in span.text for span in spans)


@pytest.mark.slow
def test_two_processes_train_it(llama, tmp_path):
    grounded.rows().to_json("rows.jsonl", orient="records", lines=True)
    options = [*FLAGS, "--cv.folds=2", "--cv.inner_folds=2", "--trainer.devices=2", "--output=run"]
    tiny.train_py(
        "--data.source=rows.jsonl", f"--llm.name={llama}", "--probe=layermix_spans", *options
    )
    assert tiny.results("run")["span_f1"] > 0.9


def test_a_records_fields_tell_denied_words_from_unstated_ones():
    record = '{"OutdoorSeating": false, "Music": null, "valet": true, "hours": "9:0-17:0"}'
    text = "Outdoor seats, music and valet until 5, but no outdoor bar or 7 valet."
    starts = np.array([0, 15, 25, 37, 47, 62, 64])
    found = overlap(Row("", text, record), np.c_[starts, starts + 1])
    unstated, denied, rightly_denied, affirmed, wrongly_denied = found[:, -5:].T
    assert denied[0] and unstated[1] and affirmed[2] and rightly_denied[4] and wrongly_denied[6]
    assert found[:, -5:].sum() == 5 and found[[3, 5], 5].tolist() == [0, 1]


class TestStreams:
    @staticmethod
    def pieces(text, random):
        cuts = np.flatnonzero(random.random(len(text)) < random.choice([0.05, 0.3, 1]))
        return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    @pytest.mark.parametrize("padding", ["", "What is the capital of France? " * 34])
    def test_any_cutting_ends_in_the_one_shot_result(self, detector, padding):
        early_spans = 0
        random, context = np.random.default_rng(0), f"{padding}Ann lives in Oslo."
        for text in odd_texts(6 if padding else 30):
            text = f"Ann lives in Rome. {text}"
            stream = detector.watch("Who?", context=context)
            settled = [stream.feed(piece) for piece in self.pieces(text, random)]
            result, spans = stream.finish(), detector.locate("Who?", text, context)
            assert result.score == pytest.approx(detector.score("Who?", text, context)[0], abs=1e-4)
            assert [s[:3] for s in result.spans] == [s[:3] for s in spans]
            assert [s.score for s in result.spans] == pytest.approx(
                [s.score for s in spans], abs=1e-4
            )
            if padding:  # the windows narrow as an answer grows, which can revise a span
                continue
            last = sentences(text)[-1].start
            assert [s[:3] for s in settled[-1]] == [s[:3] for s in spans if s.end <= last]
            early_spans += len(settled[-1])
            for early in settled:
                assert [s[:3] for s in early] == [s[:3] for s in spans[: len(early)]]
        assert padding or early_spans > 20

    def test_each_token_is_computed_about_once(self, detector):
        row = grounded.rows(1).iloc[0]
        (tokens,), counts = (
            detector.model.encoder.encode([Row(row.prompt, row.response, row.context)]),
            [],
        )
        table = detector.model.extractor.model.get_input_embeddings()
        with table.register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel())):
            stream = detector.watch(row.prompt, context=row.context)
            for character in row.response:
                stream.feed(character)
            stream.finish()
        assert len(counts) == 4 and sum(counts) <= len(tokens.ids) + 2 * len(counts)

    def test_a_detector_of_whole_responses_streams_too(self, trained):
        detector = Detector.load(trained)
        stream = detector.watch("Who?")
        assert [stream.feed(piece) for piece in ("Ann. B", "ob.")] == [[], []]
        assert stream.finish().score == pytest.approx(
            detector.score("Who?", "Ann. Bob.")[0], abs=1e-4
        )
        with pytest.raises(InputError, match="finished"):
            stream.feed("More")

    def test_an_empty_answer_is_flagged_without_a_score(self, detector):
        stream = detector.watch("Who?", context="Ann.")
        stream.feed(" \n")
        assert np.isnan(stream.finish().score) and stream.finish().flagged

    def test_generate_streams_its_own_answer(self, detector):
        asked = {"contexts": "Ann lives in Oslo.", "max_new_tokens": 12}
        *updates, last = detector.generate("Who?", stream=True, **asked)
        (answer,) = detector.generate("Who?", **asked)
        assert "".join(update.text for update in updates).strip() == answer.text != ""
        assert last.result.score == pytest.approx(answer.score, abs=1e-4)
