"""Every way to judge the model's own answers, with its AUROC and its CPU seconds an answer.

`--answers` is the output of `layermix generate`. Each stage is kept in `--work`, so that a killed
run resumes. Use a new folder for new options, as a stage that finds its rows cached looks free.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import layermix
from benchmarks.harness import options
from layermix import DataSettings, Detector, LLMSettings
from layermix.core.files import Journal
from layermix.core.processes import Processes
from layermix.llm.model import LanguageModel
from layermix.llm.sampling import answer_each
from layermix.llm.settings import GenerationSettings, SamplingSettings
from layermix.llm.training_free import TRAINING_FREE, Desk
from layermix.probes import L2LR, LayerMix
from layermix.sources.labelled import load_examples

SAMPLED = ("inside_sampled", "semantic_entropy", "selfcheck")
FREE = ("perplexity", *SAMPLED)
# A chat model's sentences restate the question, which would be a third of each pair's tokens.
METHOD_ARGS = {"semantic_entropy": {"with_question": False}}
PROBES: dict[str, Any] = {
    "layermix": "layermix",
    "layermix_plus": "layermix_plus",
    "sep": "sep",
    "last_prompt_token": LayerMix(L2LR(pooling="prompt")),
}
FIGURES = ["auroc", "auroc_low", "auroc_high"]
TIMED_ROWS, PAIRED_QUESTIONS = 64, 400


class Stages:
    """Runs each named piece of work once, and keeps its result and its CPU seconds an answer."""

    def __init__(self, folder: Path) -> None:
        self.journal, self.seconds = Journal(folder), dict[str, float]()

    def run(self, name: str, answers: int, work: Callable[[], Any]) -> Any:
        def timed() -> tuple[Any, float]:
            start = time.process_time()
            return work(), (time.process_time() - start) / answers

        result, self.seconds[name] = self.journal.recall(name, timed)
        print(f"{name}: {self.seconds[name]:.4f} s an answer", flush=True)
        return result


def draw(desk: Desk, sampling: SamplingSettings, journal: Journal) -> list[Any]:
    settings = sampling.applied_to(GenerationSettings())
    prompts = desk.model.encoder.encode_prompts(desk.rows, settings.max_new_tokens)
    drawn = dict(answer_each(desk.model, prompts, settings, 0, journal, sampling.n))
    return [drawn[row] for row in range(len(prompts))]


def without_labels(desk: Desk, sampling: SamplingSettings, stages: Stages) -> dict[str, Any]:
    """Time the training-free methods, which fills the cache. Returns the sampled columns."""
    count = len(desk.rows)
    drawn = stages.run("sampling", count, partial(draw, desk, sampling, stages.journal))
    cut_off = np.mean([[sample[1] for sample in own] for own in drawn])
    print(f"{cut_off:.1%} of the samples were cut off")
    desk = replace(desk, extras={"samples": [[sample[0] for sample in own] for own in drawn]})

    def scores(name: str) -> list[float]:
        return replace(TRAINING_FREE[name], **METHOD_ARGS.get(name, {})).scores(desk).tolist()

    found = {name: stages.run(name, count, partial(scores, name)) for name in FREE}
    return {"samples": desk.extras["samples"], "entropy": found["semantic_entropy"]}


def compared(frame: pd.DataFrame, job: dict[str, Any], work: Path) -> list[dict[str, Any]]:
    outcome = layermix.compare(
        frame,
        methods=["layermix_plus", "sep", *FREE],
        method_args=METHOD_ARGS,
        probe=PROBES["last_prompt_token"],
        name="last_prompt_token",
        output=work / "compare",
        **job,
    )
    return outcome["methods"][["method", *FIGURES, "difference", "p_holm"]].to_dict("records")


def trained(data: Any, probe: Any, job: dict[str, Any], folder: Path) -> float:
    return layermix.train(data, probe=probe, output=folder, **job).results["auroc"]


def evaluated(frame: pd.DataFrame, detector: Path, job: dict[str, Any]) -> list[float]:
    output = detector.with_name("pairs_on_answers")
    results = layermix.evaluate(frame, detector=detector, output=output, wandb=job["wandb"]).results
    return [results["auroc"], *results["auroc_interval"]]


def time_detector(name: str, frame: pd.DataFrame, work: Path, stages: Stages) -> None:
    """One pass over a finished answer, down to the detector's deepest layer."""
    detector, rows = Detector.load(work / name, device="cpu"), frame.head(TIMED_ROWS)
    detector.score("Who?", "Nobody.")  # loads the weights
    prompts, responses = list(rows.prompt), list(rows.response)
    stages.run(name, len(rows), lambda: len(detector.score(prompts, responses)))


def main() -> None:
    given = options(
        __doc__, answers="answers.jsonl", work="runs/own_answers", limit=500, n=5, sample_tokens=48
    )
    torch.set_num_threads(1)
    work = Path(given.work)
    stages, cache = Stages(work / "stages"), work / "cache"
    frame = pd.read_json(given.answers, lines=True, dtype=False).head(given.limit)
    rows = load_examples(DataSettings(frame)).rows
    llm = LLMSettings(given.model, poolings=("last", "mean", "prompt"))
    model = LanguageModel(llm, torch.device("cpu"), cache_dir=cache)
    print(f"{len(rows)} answers, {frame.hallucinated.sum()} hallucinated, {model.extractor.dtype}")
    desk = Desk(model, rows, model.encoder.encode(rows), {}, cache, Processes())
    sampling = SamplingSettings(given.n, max_new_tokens=given.sample_tokens, single_sentence=True)
    frame = frame.assign(**without_labels(desk, sampling, stages))
    print(f"{np.isclose(frame.entropy, np.log(given.n)).mean():.1%} have no two samples alike")

    job = {
        "llm": llm,
        "cache_dir": cache,
        "wandb": {"mode": "disabled"},
        "trainer": {"accelerator": "cpu"},
    }
    once = stages.journal.recall
    table = pd.DataFrame(once("compare", partial(compared, frame, job, work))).set_index("method")
    for name, probe in PROBES.items():
        once(f"train {name}", partial(trained, frame, probe, job, work / name))
        time_detector(name, frame, work, stages)
    pairs = DataSettings(given.source, limit=PAIRED_QUESTIONS)
    on_pairs = once("train pairs", partial(trained, pairs, "layermix", job, work / "pairs"))
    print(f"Trained on written pairs, layermix reaches {on_pairs:.3f} on those")
    table.loc["pairs", FIGURES] = once("evaluate", partial(evaluated, frame, work / "pairs", job))
    time_detector("pairs", frame, work, stages)

    table["seconds"] = pd.Series(stages.seconds)
    table.loc[list(SAMPLED), "seconds"] += stages.seconds["sampling"]
    print(table.sort_values("auroc", ascending=False).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
