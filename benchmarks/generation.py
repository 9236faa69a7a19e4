"""Answering short questions: our decoding loop against batched `model.generate`, in float32."""

import torch

from benchmarks.harness import options, race
from layermix.llm.generation import Generator, plan_prompts
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings, LLMSettings
from layermix.sources.questions import QuestionSettings, load_questions

if __name__ == "__main__":
    usual = GenerationSettings()
    given = options(
        __doc__,
        questions="google-research-datasets/nq_open",
        limit=256,
        batch_size=usual.batch_size,
        max_new_tokens=usual.max_new_tokens,
        rounds=2,
        device="cpu",
    )
    model = LanguageModel(LLMSettings(given.model, dtype="float32"), torch.device(given.device))
    rows = load_questions(QuestionSettings(given.questions, given.limit)).rows
    prompts = model.encoder.encode_prompts(rows, given.max_new_tokens)
    network, tokenizer = model.extractor.model, model.encoder.tokenizer

    def ours() -> list[str]:
        settings = GenerationSettings(given.max_new_tokens, batch_size=given.batch_size)
        return [answer.text for answer in Generator(model, settings)(prompts)]

    def theirs() -> list[str]:
        texts = {}
        for batch in plan_prompts(prompts, given.batch_size):  # sorted, to pad least
            ids = {"input_ids": [prompts[row].tolist() for row in batch]}
            inputs = tokenizer.pad(ids, padding_side="left", return_tensors="pt").to(given.device)
            with torch.inference_mode():
                output = network.generate(
                    **inputs, max_new_tokens=given.max_new_tokens, do_sample=False
                )
            new = output[:, inputs["input_ids"].shape[1] :]
            texts |= zip(batch, tokenizer.batch_decode(new, skip_special_tokens=True), strict=True)
        return [texts[row].strip() for row in range(len(prompts))]

    title = f"{len(prompts)} questions, {given.batch_size} at a time"
    found = race(title, {"layermix": ours, "model.generate": theirs}, given.rounds)
    same = sum(a == b for a, b in zip(*found.values(), strict=True))
    print(f"  {same} of {len(prompts)} answers are the same")
