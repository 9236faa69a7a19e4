"""Scoring against padded full forward passes, and what scoring adds to generation."""

import tempfile

import torch

from benchmarks import plain
from benchmarks.harness import options, race
from layermix import DataSettings, Detector, ModelSettings
from layermix.cli import main
from layermix.sources.examples import load_examples

NEW_TOKENS = 64


def scoring(detector: Detector, source: str) -> None:
    examples, model = load_examples(DataSettings(source=source, limit=200)), detector.model

    def padded() -> None:
        tokens = model.encoder.encode(examples.prompts, examples.responses)
        plain.last_states(model.extractor.model, [row.ids for row in tokens])

    contenders = {
        "Detector.score": lambda: detector.score(examples.prompts, examples.responses),
        "padded full forward passes": padded,
    }
    race(
        f"{len(examples)} paired rows, read to layer {detector.probe.sites[-1].layer}",
        contenders,
        2,
    )


def generation(detector: Detector, count: int) -> None:
    network, tokenizer = detector.model.extractor.model, detector.model.encoder.tokenizer
    # So that every answer has its full length.
    network.generation_config.suppress_tokens = [tokenizer.eos_token_id]
    prompts = [f"Tell me a long story about the number {10 + n}." for n in range(count)]

    def bare() -> list[str]:
        ids = torch.stack(
            [
                torch.from_numpy(p)
                for p in detector.model.encoder.encode_prompts(prompts, NEW_TOKENS)
            ]
        )
        with torch.inference_mode():
            output = network.generate(
                ids.long().to(network.device), max_new_tokens=NEW_TOKENS, do_sample=False
            )
        return [
            text.strip()
            for text in tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
        ]

    contenders = {
        "model.generate": bare,
        "Detector.generate": lambda: detector.generate(prompts, max_new_tokens=NEW_TOKENS),
    }
    texts, answers = race(f"{count} answers of {NEW_TOKENS} tokens", contenders, 5).values()
    assert texts == [answer.text for answer in answers]


if __name__ == "__main__":
    given = options(__doc__, probe="layermix_plus", dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        job = f"--llm.format=plain --wandb.mode=disabled --probe={given.probe} --output={folder}"
        main([*job.split(), "--data.source", given.source, "--llm.name", given.model])
        detector = Detector.load(folder, llm=ModelSettings(dtype=given.dtype))
    scoring(detector, given.source)
    for count in (1, 8):
        generation(detector, count)
