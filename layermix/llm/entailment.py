"""A model that says whether one text follows from another. Its verdicts are cached."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from layermix.core.devices import fastest_dtype
from layermix.core.errors import InputError
from layermix.core.processes import Processes
from layermix.core.sites import Origin, Site
from layermix.datamodules.cache import ActivationCache
from layermix.llm.caching import distinct_rows, in_shards
from layermix.llm.meanings import Pair
from layermix.llm.tokens import Tokens
from layermix.llm.weights import ModelFiles

LOGITS = [Site(0)]  # they are stored as a state, with a number for each class
MAX_TOKENS = 1024

log = logging.getLogger(__name__)


class Entailment:
    """A classifier of text pairs, such as one trained on MNLI.

    Making one fetches and checks the files. The weights load only for a pair that is not cached.
    """

    def __init__(self, name: str, root: Path, processes: Processes) -> None:
        self.name, self.processes = str(Path(name).expanduser()), processes
        try:
            self._files = ModelFiles(self.name, None)
            config = self._load(transformers.AutoConfig)
            # A long pair loses its start, where the question stands, and keeps the answers.
            self._tokenizer = self._load(
                transformers.AutoTokenizer, truncation_side="left", split_special_tokens=True
            )
            classes = {label.lower(): number for number, label in config.id2label.items()}
            if not {"entailment", "contradiction"} <= classes.keys():
                raise InputError(f"Its classes are {', '.join(classes)}.")
            weights = self._files.digest(root / "digests")
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot use {name} as the entailment model. Name a hub id or a folder with the "
                f"classes `entailment` and `contradiction`, and check the connection.\n{error}"
            ) from error
        self._entailment, self._contradiction = classes["entailment"], classes["contradiction"]
        positions = getattr(config, "max_position_embeddings", MAX_TOKENS)
        self._limit = min(self._tokenizer.model_max_length, positions)
        self._dtype = fastest_dtype(processes.device)
        origin = Origin(
            name, self._files.commit, weights, "", self._dtype, "plain", "", self._limit
        )
        self._cache = ActivationCache(root, origin)

    def entails(self, pairs: Sequence[Pair]) -> np.ndarray:
        """(pair,) whether entailment is the likeliest class."""
        if not pairs:
            return np.zeros(0, bool)
        return (self._logits(pairs).argmax(dim=1) == self._entailment).numpy()

    def contradiction(self, pairs: Sequence[Pair]) -> np.ndarray:
        """(pair,) the probability of contradiction, if it is either that or entailment."""
        if not pairs:
            return np.zeros(0)
        logits = self._logits(pairs).double()
        return (logits[:, self._contradiction] - logits[:, self._entailment]).sigmoid().numpy()

    def _logits(self, pairs: Sequence[Pair]) -> Tensor:
        premises, hypotheses = map(list, zip(*pairs, strict=True))
        encoded = self._tokenizer(premises, hypotheses, truncation=True, max_length=self._limit)
        ids = encoded["input_ids"]
        if long := sum(len(row) == self._limit for row in ids):
            log.warning(
                "%d pairs of texts fill the %d tokens of %s, which reads only their ends.",
                long,
                self._limit,
                self.name,
            )
        keys = [Tokens(np.array(row), 0).key() for row in ids]
        missing = self.processes.on_first(lambda: self._cache.missing(keys, LOGITS, verify=True))
        needed = [row for row in distinct_rows(keys) if missing[row]]
        own = self.processes.share(sorted(needed, key=lambda row: -len(ids[row])))

        def fill() -> None:
            for rows, found in in_shards(self._classify(encoded, own)):
                self._cache.write([keys[row] for row in rows], LOGITS, found["logits"][None])

        self.processes.each(fill)
        return self._cache.open(keys, LOGITS).read(LOGITS)[:, 0]

    def _classify(
        self, encoded: Any, rows: Sequence[int]
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """The logits of `rows`, which come longest first, a batch at a time."""
        device, quiet = self.processes.device, not self.processes.is_first
        batch_tokens = 1024 if device.type == "cpu" else 16384
        with tqdm(
            desc="Entailment", total=len(rows), unit="pair", delay=3, mininterval=1, disable=quiet
        ) as bar:
            while rows:
                size = max(1, batch_tokens // len(encoded["input_ids"][rows[0]]))
                batch, rows = list(rows[:size]), rows[size:]
                inputs = {name: [cells[row] for row in batch] for name, cells in encoded.items()}
                padded = self._tokenizer.pad(inputs, return_tensors="pt").to(device)
                with torch.inference_mode():
                    logits = self._network(**padded).logits.float()
                if not logits.isfinite().all():
                    raise FloatingPointError(f"The logits of {self.name} are not finite.")
                yield batch, {"logits": logits}
                bar.update(len(batch))

    @cached_property
    def _network(self) -> Any:
        network, report = self._load(
            transformers.AutoModelForSequenceClassification,
            dtype=getattr(torch, self._dtype),
            device_map={"": self.processes.device},
            output_loading_info=True,
        )
        # transformers fills a missing weight with noise and carries on.
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks the weight {missing[0]}. Save or fetch it again.")
        network.config.use_cache = False
        return network.eval()

    def _load(self, kind: Any, **options: Any) -> Any:
        return kind.from_pretrained(self.name, **self._files.options, **options)
