"""`layermix_plus` against `layermix` on the same grouped folds, and calibration on unseen rows."""

import json
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness import options
from layermix import DataSettings, Detector, LLMSettings, load_data
from layermix.cli import main
from layermix.detection.calibration import rates

PROBES = ("layermix", "layermix_plus")


def train(folder: Path, *args: object) -> dict:
    with redirect_stdout(StringIO()):
        main([*map(str, args), "--wandb.mode=disabled", f"--output={folder}"])
    return json.loads((folder / "results.json").read_text())


def held_out(run: Path, source: str, llm: LLMSettings) -> dict[str, float]:
    """A finished detector's figures on another file, from its cached states."""
    detector, data = Detector.load(run), load_data(DataSettings(source=source), llm)
    logits = detector.probe(data.activations.read(detector.probe.sites).to(detector.device))
    scores = detector.calibration(logits.detach().cpu().numpy())
    return {"auroc": roc_auc_score(data.labels, scores)} | rates(
        scores, scores > detector.threshold, data.labels
    )


if __name__ == "__main__":
    given = options(__doc__, seeds=3, held_out="")
    with tempfile.TemporaryDirectory() as root:
        job = ("--data.source", given.source, "--llm.name", given.model, "--llm.format=plain")
        errors = []
        for probe in PROBES:
            runs = [
                train(Path(root, f"{probe}{n}"), *job, "--probe", probe, "--seed", n)
                for n in range(given.seeds)
            ]
            errors.append(1 - np.mean([run["auroc"] for run in runs]))
            seconds = np.mean(
                [run["timings"]["cross_validation"] + run["timings"]["final_fit"] for run in runs]
            )
            print(f"{probe}: AUROC {1 - errors[-1]:.4f}, {seconds:.1f} s a run", flush=True)
            if given.held_out:
                found = held_out(
                    Path(root, f"{probe}0"),
                    given.held_out,
                    LLMSettings(given.model, format="plain"),
                )
                print(
                    "  held out: "
                    + ", ".join(f"{name} {value:.3f}" for name, value in found.items())
                )
        print(f"{1 - errors[1] / errors[0]:.1%} less error")
