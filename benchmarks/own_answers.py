"""Three ways to judge the model's own answers: `--answers` is the output of `layermix generate`."""

import tempfile
from pathlib import Path

import torch

from benchmarks.accuracy import PROBES, train
from benchmarks.harness import options
from layermix import DataSettings, Detector, LLMSettings, load_data
from layermix.numerics.directions import mean_shift
from layermix.numerics.scaler import Scaler

if __name__ == "__main__":
    given = options(__doc__, answers="answers.jsonl")
    with tempfile.TemporaryDirectory() as root:
        own, model = ("--data.source", given.answers), ("--llm.name", given.model)
        found = train(Path(root, "free"), "compare", *own, *model, "--methods=perplexity")[
            "methods"
        ]
        print(", ".join(f"{name} {found[name]:.3f}" for name in ("perplexity", "tfidf", "length")))
        for probe in PROBES:
            pairs = Path(root, f"pairs-{probe}")
            on_pairs = train(pairs, "--data.source", given.source, *model, "--probe", probe)
            after = train(Path(root, probe), "adapt", "--detector", pairs, *own)
            low, high = after["auroc_interval"]
            print(
                f"{probe}: trained on the answers {after['auroc']:.3f} ({low:.3f} to {high:.3f}), "
                f"on the pairs {after['baselines']['before']:.3f} ({on_pairs['auroc']:.3f} on "
                "those)"
            )
        sites, shifts = Detector.load(Path(root, "pairs-layermix")).probe.sites, []
    for source in (given.answers, given.source):
        data = load_data(DataSettings(source=source), LLMSettings(given.model))
        x = data.activations.read(sites)
        shifts.append(mean_shift(Scaler.of(x)(x).flatten(1), data.columns["labels"]))
    layers = [site.layer for site in sites]
    print(
        f"cosine of the standardised mean shifts at layers {layers}: "
        f"{torch.cosine_similarity(*shifts, dim=0):.3f}"
    )
