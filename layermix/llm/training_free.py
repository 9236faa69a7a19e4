"""The methods that need no labels, computed once and cached beside the activations."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from layermix.core.processes import Processes
from layermix.core.rows import Row
from layermix.core.sites import Site
from layermix.datamodules.cache import ActivationCache
from layermix.llm.caching import distinct_rows, find_missing, in_shards, plan_missing
from layermix.llm.generation import Generator, plan_prompts
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings
from layermix.llm.token_scores import token_scores
from layermix.llm.tokens import Tokens

SHARED_PASS = ("perplexity", "entropy", "llm_check_hidden", "llm_check_attention", "dola", "inside")
TRAINING_FREE = (*SHARED_PASS, "p_true", "verbalized")

P_TRUE = "Is the proposed answer true?\nA) True\nB) False\nThe proposed answer is:"
VERBALIZED = (
    "How confident are you, from 0 to 100, that the proposed answer is correct?\nConfidence:"
)
ONE_VALUE = [Site(0)]  # a score is stored as a state of width 1

log = logging.getLogger(__name__)


class TrainingFree:
    """Scores prompts and responses with the language model alone."""

    def __init__(
        self,
        model: LanguageModel,
        rows: Sequence[Row],
        cache_root: Path,
        processes: Processes,
    ) -> None:
        self.model, self.rows = model, rows
        self.root, self.processes = cache_root, processes
        self._judge = model.encoder.bare()

    def scores(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """(row,) scores by name. Those that can share a forward pass do."""
        scores = {}
        if shared := [name for name in names if name in SHARED_PASS]:
            scores = self._passed(self.model.encoder.encode(self.rows), shared)
        if "p_true" in names:
            scores["p_true"] = self._p_true()
        if "verbalized" in names:
            scores["verbalized"] = self._verbalized()
        return scores

    def _p_true(self) -> np.ndarray:
        questions = self._questions(P_TRUE)
        tokens = self._judge.encode(
            [Row(q.prompt, choice, q.context) for choice in "AB" for q in questions]
        )
        true, false = self._passed(tokens, ["log_probability"])["log_probability"].reshape(2, -1)
        return torch.from_numpy(false - true).sigmoid().numpy()

    def _verbalized(self) -> np.ndarray:
        settings = GenerationSettings(max_new_tokens=8)
        prompts = self._judge.encode_prompts(self._questions(VERBALIZED), settings.max_new_tokens)
        keys, cache = [Tokens(ids, len(ids)).key() for ids in prompts], self._cache("verbalized")
        missing = find_missing(cache, keys, ONE_VALUE, self.processes)
        distinct = np.array(distinct_rows(keys))
        planned = (
            distinct[b]
            for b in plan_prompts([prompts[row] for row in distinct], settings.batch_size)
        )
        batches = self.processes.share(
            [batch[missing[batch]] for batch in planned if missing[batch].any()]
        )

        def answers() -> Iterator[tuple[list[int], Tensor]]:
            generate = Generator(self.model, settings)
            for rows in tqdm(batches, "Asking", delay=3, disable=not self.processes.is_first):
                texts = [answer.text for answer in generate([prompts[row] for row in rows])]
                yield rows.tolist(), torch.tensor([[[stated_doubt(text)]] for text in texts])

        for rows, values in in_shards(answers()):
            cache.write([keys[row] for row in rows], ONE_VALUE, values)
        doubts = self._read(cache, keys)
        if silent := np.isnan(doubts).sum():
            log.info(
                "verbalized: %d of %d replies gave no number from 0 to 100, and score 0.5.",
                silent,
                len(keys),
            )
        return np.nan_to_num(doubts, nan=0.5)

    def _questions(self, question: str) -> list[Row]:
        return [
            Row(
                f"{row.question}\nProposed answer: {row.answer}\n{question}".strip(),
                context=row.context,
            )
            for row in self.rows
        ]

    def _passed(self, tokens: Sequence[Tokens], names: Sequence[str]) -> dict[str, np.ndarray]:
        keys, caches = [row.key() for row in tokens], {name: self._cache(name) for name in names}
        missing = {
            name: find_missing(caches[name], keys, ONE_VALUE, self.processes) for name in names
        }
        if needed := [name for name in names if missing[name].any()]:
            extractor, lacking = self.model.extractor, np.any(list(missing.values()), axis=0)
            batches = self.processes.share(
                plan_missing(extractor, tokens, distinct_rows(keys), lacking)
            )
            compute = partial(token_scores, extractor, tokens, names=needed)
            progress = "Scoring without labels" if self.processes.is_first else None
            for rows, values in in_shards(self.model.map(compute, tokens, batches, progress)):
                for name, column in zip(needed, values, strict=True):
                    caches[name].write(
                        [keys[row] for row in rows], ONE_VALUE, column[None, :, None]
                    )
        return {name: self._read(cache, keys) for name, cache in caches.items()}

    def _cache(self, name: str) -> ActivationCache:
        return ActivationCache(self.root, self.model.origin, name)

    def _read(self, cache: ActivationCache, keys: Sequence[bytes]) -> np.ndarray:
        self.processes.wait()
        return cache.open(keys, ONE_VALUE).read(ONE_VALUE).flatten().double().numpy()


def stated_doubt(reply: str) -> float:
    """One minus the first number of a reply, read as a percentage; NaN if there is none."""
    match = re.search(r"-?\d+(\.\d+)?", reply)
    return 1 - float(match[0]) / 100 if match and 0 <= float(match[0]) <= 100 else float("nan")
