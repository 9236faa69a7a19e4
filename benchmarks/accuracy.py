"""`layermix_plus` against `layermix` on the same grouped folds, and calibration on unseen rows."""

import tempfile
from pathlib import Path

import numpy as np

import layermix
from benchmarks.harness import options

PROBES = ("layermix", "layermix_plus")
QUIET = {"mode": "disabled"}

if __name__ == "__main__":
    given = options(__doc__, seeds=3, held_out="")
    job = {"llm": layermix.LLMSettings(given.model, format="plain"), "wandb": QUIET}
    with tempfile.TemporaryDirectory() as root:
        errors = []
        for probe in PROBES:
            folders = [Path(root, f"{probe}{seed}") for seed in range(given.seeds)]
            runs = [
                layermix.train(given.source, probe=probe, seed=seed, output=folder, **job).results
                for seed, folder in enumerate(folders)
            ]
            errors.append(1 - np.mean([run["auroc"] for run in runs]))
            timings = [run["timings"] for run in runs]
            seconds = np.mean([own["cross_validation"] + own["final_fit"] for own in timings])
            print(f"{probe}: AUROC {1 - errors[-1]:.4f}, {seconds:.1f} s a run", flush=True)
            if given.held_out:
                found = layermix.evaluate(
                    given.held_out, detector=folders[0], output=Path(root, probe), wandb=QUIET
                ).results
                figures = {"auroc": found["auroc"], **found["held_out"]}
                print("  held out: " + ", ".join(f"{key} {x:.3f}" for key, x in figures.items()))
        print(f"{1 - errors[1] / errors[0]:.1%} less error")
