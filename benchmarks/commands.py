"""Every command and the Python API, as whole processes, cold and cached.

`--only job` is the main job and the studies against a plain script. `small` and `large` time each
command, on generated rows that nothing was tuned to. `growth` is time and memory by rows.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import options
from layermix import DataSettings
from layermix.core.devices import fastest_dtype
from layermix.datamodules.folds import CrossValidation
from layermix.fitting.statistics import bootstrap_auroc
from layermix.sources.labelled import load_examples
from layermix.sources.named import bundled_facts
from layermix.sources.writing import write_table

ROOT = Path(__file__).parents[1]
CACHED_STUDIES = (
    "geometry layers regularization sparsity linearity label_efficiency controls transfer"
)
API = """
from layermix import Detector
Detector.load("run").score(["Who wrote Emma?"], ["Jane Austen"])
"""


def timed(title: str, *args: object, status: int = 0) -> float:
    """Run Python in a new process, and print its time and peak memory."""
    start = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(ROOT), "LAYERMIX_CACHE": "cache"}
    with Path("log").open("w") as log:
        child = subprocess.Popen(
            [sys.executable, *map(str, args)], stdout=log, stderr=log, env=environment
        )
        # Reaped here for its own resource usage. A child's peak is never below this process's.
        _, code, usage = os.wait4(child.pid, 0)
    child.returncode, seconds = os.waitstatus_to_exitcode(code), time.perf_counter() - start
    assert child.returncode == status, Path("log").read_text()
    print(f"  {title:44}{seconds:8.1f} s{usage.ru_maxrss / 2**20:7.2f} GiB", flush=True)
    return seconds


def layermix(title: str, *args: object, status: int = 0) -> float:
    return timed(title, "-m", "layermix", *args, status=status)


def write_rows(path: str, count: int, words: int) -> None:
    """Pairs of answers to prompts of up to `words` words, from the bundled set's vocabulary."""
    pick = random.Random(count)
    vocabulary = sorted(set(" ".join(bundled_facts().columns["response"]).split()))

    def text(most: int) -> str:
        return " ".join(pick.choices(vocabulary, k=pick.randint(2, most)))

    prompts = [prompt for _ in range(count // 2) for prompt in [text(words)] * 2]
    columns = {
        "prompt": prompts,
        "response": [text(6) for _ in prompts],
        "hallucinated": [0, 1] * (count // 2),
    }
    write_table(Path(path), columns | {"reference": [text(2) for _ in prompts]})


def job(source: str, model: str) -> None:
    examples = load_examples(DataSettings(source=source))
    prompts = [examples.template.format(prompt=row.question) for row in examples.rows]
    columns = {"prompt": prompts, "response": examples.responses, "group": examples.groups}
    write_table(Path("rows.jsonl"), columns | {"hallucinated": examples.labels.tolist()})
    dtype = fastest_dtype(torch.device("cpu"))
    llm = "--llm.name", model, "--llm.format=plain", "--trainer.accelerator=cpu"
    script = "-m", "benchmarks.plain", "rows.jsonl", model, dtype, "states.npy"
    for state in ("cold", "cached"):
        ours = layermix(f"train, {state}", "--data.source", source, *llm)
        theirs = timed(f"plain script, {state}", *script)
        auroc = Path("log").read_text().splitlines()[-1]
        print(f"  {theirs / ours:.1f}× in {dtype}; the script's {auroc}")
    layermix("extract a second dataset, for transfer", "extract", *llm)
    studies = "study", *CACHED_STUDIES.split(), "--data.source", source, "--others+=facts"
    print(f"  {theirs / layermix('the studies that need only the cache', *studies, *llm):.1f}×")


def commands(model: str, rows: int, words: int) -> None:
    write_rows("rows.csv", rows, words)
    data = "--data.source", "rows.csv", "--llm.name", model, "--llm.format=plain"
    layermix("--help", "--help")
    layermix("a mistyped option", "--data.sorce=x", status=2)
    layermix("a missing file", "--data.source=missing.csv", status=2)
    layermix("extract, cold", "extract", *data)
    layermix("extract, cached", "extract", *data)
    layermix("train, cached", *data, "--output=run")
    layermix("train layermix_plus, cached", *data, "--probe=layermix_plus")
    layermix(
        "compare four linear methods, cached", "compare", *data, "--methods", "l2lr,lda,pls,svd"
    )
    layermix("train with three seeds, cached", *data, "--seeds", 0, 1, 2)
    layermix("study layers, cached", "study", "layers", *data)
    layermix("adapt, cached", "adapt", "--detector=run", "--data.source=rows.csv")
    layermix("score", "score", "--detector=run", "--input=rows.csv", "--output=scored.csv")
    layermix("evaluate", "evaluate", "--detector=run", "--data.source=rows.csv")
    answers = "--data.limit", rows // 10, "--generation.max_new_tokens=16", "--output=answers.jsonl"
    layermix(f"generate {rows // 10} answers of 16 tokens", "generate", *data, *answers)
    layermix("cache list", "cache", "list")
    timed("Python: load a detector, score a row", "-c", API)


def growth() -> None:
    """A random model of 4 layers × 64, so that all the time is ours."""
    timed(
        "make the model",
        "-c",
        "from tests import tiny; tiny.save('m', tiny.model(hidden_size=64, num_hidden_layers=4))",
    )
    for rows in (4000, 40_000):
        write_rows(f"{rows}.csv", rows, 12)
        data = f"--data.source={rows}.csv", "--llm.name=m"
        layermix(f"train, cold, {rows} rows", *data, f"--output=run{rows}")
        files = f"--input={rows}.csv", f"--output=scored{rows}.csv"
        layermix(f"score, {rows} rows", "score", "--detector=run4000", *files)
    for count in (10_000, 100_000):
        labels = np.arange(2 * count) % 2
        groups = np.arange(2 * count) // 2
        start = time.perf_counter()
        folds, middle = CrossValidation().assign(labels, groups, 5, 0), time.perf_counter()
        bootstrap_auroc(np.random.default_rng(0).random((1, 2 * count)), labels, groups, folds, 0)
        print(
            f"  {count} groups: folds {middle - start:.2f} s, 1,000 resamples "
            f"{time.perf_counter() - middle:.2f} s"
        )


if __name__ == "__main__":
    given = options(__doc__, only="job small large growth")
    source = str(Path(given.source).resolve()) if Path(given.source).exists() else given.source
    parts = {
        "job": lambda: job(source, given.model),
        "small": lambda: commands(given.model, 100, 10),
        "large": lambda: commands(given.model, 2000, 30),
        "growth": growth,
    }
    for name in given.only.split():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            print(f"\n{name}")
            parts[name]()
            os.chdir(ROOT)
