"""This checkout against an earlier one, on cached rows, as whole processes that take turns.

python -m benchmarks.released --checkout ../layermix-earlier --source TruthfulQA.csv
"""

import csv
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import options

JOBS = {
    "main": ["train"],
    "plus": ["train", "--probe", "layermix_plus"],
    "compare": ["compare"],
}
SLOWEST = ["clap", "node", "haloscope", "ccs"]


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    auroc: dict[str, float]
    method_seconds: dict[str, float]


def run(checkout: Path, folder: Path, args: list[str]) -> Run:
    """One command of a checkout, with the cache that `folder` keeps for it."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / "run", ignore_errors=True)
    environment = os.environ | {"PYTHONPATH": str(checkout), "LAYERMIX_CACHE": "cache"}
    command = [sys.executable, "-m", "layermix", *args, "--wandb.mode=disabled", "--output=run"]
    start, used = time.perf_counter(), _cpu_seconds()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    times = time.perf_counter() - start, _cpu_seconds() - used
    if done.returncode:
        sys.exit(f"{' '.join(args)} failed in {checkout}:\n{done.stderr[-3000:]}")
    if args[0] != "compare":
        results = json.loads((folder / "run/results.json").read_text())
        return Run(*times, {results["probe"]: results["auroc"]}, {})
    with (folder / "run/tables/methods.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["auroc"]]
    auroc = {row["method"]: float(row["auroc"]) for row in rows}
    return Run(*times, auroc, {row["method"]: float(row["seconds"] or 0) for row in rows})


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def report(title: str, old: Run, new: Run) -> None:
    print(
        f"\n{title}: {old.seconds:.1f} s then, {new.seconds:.1f} s now, "
        f"{old.seconds / new.seconds:.2f}×; in CPU time {old.cpu_seconds:.1f} s and "
        f"{new.cpu_seconds:.1f} s, {old.cpu_seconds / new.cpu_seconds:.2f}×"
    )
    for name, area in new.auroc.items():
        before = f"{old.auroc[name]:.3f}" if name in old.auroc else "  new"
        line = f"  {name:24}AUROC {before} → {area:.3f}"
        if new.method_seconds:
            line += f"{old.method_seconds.get(name, 0):9.1f} s →{new.method_seconds[name]:7.1f} s"
        has_fallen = area < old.auroc.get(name, 0) - 0.01
        print(line + "  fell by more than 0.01" * has_fallen, flush=True)


def main() -> None:
    given = options(__doc__, checkout="", only="main plus compare", rounds=3, caches="")
    checkouts = {"then": Path(given.checkout).resolve(), "now": Path(__file__).parents[1].resolve()}
    if not (given.checkout and (checkouts["then"] / "train.py").is_file()):
        sys.exit("Name a checkout of the earlier version with --checkout.")
    source = str(Path(given.source).resolve()) if Path(given.source).exists() else given.source
    job = ["--data.source", source, "--llm.name", given.model]
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(given.caches or temporary)

        def both(args: list[str]) -> list[Run]:
            return [run(path, root / name, [*args, *job]) for name, path in checkouts.items()]

        for title in given.only.split():
            # An untimed run caches the states, and the scores of methods that need no training.
            both(["compare", "--skip", *SLOWEST] if title == "compare" else JOBS["main"])
            rounds = [both(JOBS[title]) for _ in range(1 if title == "compare" else given.rounds)]
            old, new = (min(own, key=lambda one: one.seconds) for own in zip(*rounds, strict=True))
            report(title, old, new)


if __name__ == "__main__":
    main()
