"""Timing contenders side by side."""

import argparse
import logging
import os
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def options(description: str | None, **extra: Any) -> argparse.Namespace:
    """`--source` and `--model`, and a flag for each of `extra` with that default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--source", default="truthfulqa", help="TruthfulQA, or a local copy of it.")
    parser.add_argument("--model", default=MODEL)
    for name, default in extra.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(
        f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, torch "
        f"{torch.__version__}"
    )
    return parser.parse_args()


def race(
    title: str, contenders: Mapping[str, Callable[[], Any]], rounds: int = 3
) -> dict[str, Any]:
    """Print each one's best time, and its ratio to the first's. Returns their last results.

    They take turns, so that a drift in the machine's speed falls on all alike.
    """
    best, results = dict.fromkeys(contenders, float("inf")), {}
    for _ in range(rounds):
        for name, contender in contenders.items():
            start = time.perf_counter()
            results[name] = contender()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            best[name] = min(best[name], time.perf_counter() - start)
    print(f"\n{title} (best of {rounds})")
    for name, seconds in best.items():
        print(f"  {name:44}{seconds:9.3f} s{seconds / next(iter(best.values())):8.2f}×", flush=True)
    return results
