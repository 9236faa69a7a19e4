"""Scoring against padded forward passes, a cold start, and what scoring adds to generation."""

import subprocess
import sys
import tempfile
from functools import partial

import torch

import layermix
from benchmarks import plain
from benchmarks.harness import options, race
from layermix import DataSettings, Detector, Row
from layermix.sources.labelled import load_examples

NEW_TOKENS = 64
PLAIN_START = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
_, _, name, dtype = sys.argv
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
inputs = AutoTokenizer.from_pretrained(name)("Who wrote Emma? Jane Austen", return_tensors="pt")
with torch.inference_mode():
    model(**inputs)
"""
DETECTOR_START = """
import sys
from layermix import Detector
_, folder, _, dtype = sys.argv
Detector.load(folder, "cpu", {"dtype": dtype}).score("Who wrote Emma?", "Jane Austen")
"""


def cold_start(folder: str, model: str, dtype: str) -> None:
    def run(script: str) -> None:
        command = [sys.executable, "-c", script, folder, model, dtype]
        subprocess.run(command, check=True, capture_output=True)

    contenders = {
        "loading the model, and one forward pass": partial(run, PLAIN_START),
        "Detector.load, and one score": partial(run, DETECTOR_START),
    }
    race("A new process, on the CPU", contenders, 5)


def scoring(detector: Detector, source: str) -> None:
    rows, model = load_examples(DataSettings(source=source, limit=200)).rows, detector.model

    def padded() -> None:
        plain.last_states(model.extractor.model, [row.ids for row in model.encoder.encode(rows)])

    contenders = {
        "Detector.score": lambda: detector.score(rows),
        "padded full forward passes": padded,
    }
    race(f"{len(rows)} paired rows, read to layer {detector.layers[-1]}", contenders, 2)


def generation(detector: Detector, count: int) -> None:
    network, tokenizer = detector.model.extractor.model, detector.model.encoder.tokenizer
    prompts = [Row(f"Tell me a long story about the number {10 + n}.") for n in range(count)]

    def bare() -> list[str]:
        leads = detector.model.encoder.encode_prompts(prompts, NEW_TOKENS)
        ids = torch.stack([torch.from_numpy(lead) for lead in leads])
        with torch.inference_mode():
            output = network.generate(
                ids.long().to(network.device), max_new_tokens=NEW_TOKENS, do_sample=False
            )
        texts = tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    contenders = {
        "model.generate": bare,
        "Detector.generate": lambda: detector.generate(prompts, max_new_tokens=NEW_TOKENS),
    }
    texts, answers = race(f"{count} answers of {NEW_TOKENS} tokens", contenders, 3).values()
    assert min(map(len, texts)) > 2 * NEW_TOKENS, "An answer ended early, so little was timed."
    assert texts == [answer.text for answer in answers]


if __name__ == "__main__":
    given = options(__doc__, probe="layermix_plus", dtype="float32", only="scoring generation")
    job = {"probe": given.probe, "wandb": {"mode": "disabled"}}
    with tempfile.TemporaryDirectory() as root:
        if "scoring" in given.only:
            folder, llm = f"{root}/plain", {"name": given.model, "format": "plain"}
            layermix.train(given.source, llm=llm, output=folder, **job)
            cold_start(folder, given.model, given.dtype)
            scoring(Detector.load(folder, llm={"dtype": given.dtype}), given.source)
        if "generation" in given.only:  # in the plain format, answers end at once
            layermix.train("facts", llm={"name": given.model}, output=f"{root}/chat", **job)
            detector = Detector.load(f"{root}/chat", llm={"dtype": given.dtype})
            for count in (1, 8):
                generation(detector, count)
