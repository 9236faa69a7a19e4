"""Extraction into a cache against lmprobe. First: pip install lmprobe==0.10.3"""

import os
import tempfile
from functools import partial

from benchmarks.harness import options, race
from layermix import DataSettings, LLMSettings, load_data
from layermix.sources.labelled import load_examples

if __name__ == "__main__":
    given = options(__doc__, dtype="float32", questions=100)
    source = DataSettings(source=given.source, limit=given.questions)
    examples = load_examples(source)
    texts = [f"{examples.template.format(prompt=r.question)} {r.answer}" for r in examples.rows]

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            load_data(
                source,
                LLMSettings(given.model, dtype=given.dtype, format="plain"),
                cache_dir=folder,
            )

    def theirs(batch_size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LMPROBE_CACHE_DIR"] = folder
            lmprobe.set_cache_backend(None)
            settings = {"compute_perplexity": False, "batch_size": batch_size, "dtype": given.dtype}
            stats = lmprobe.UnifiedCache(given.model, "all", **settings).warmup(texts)
            assert stats.activations_extracted == len(texts)

    import lmprobe

    contenders = {f"lmprobe, batches of {size}": partial(theirs, size) for size in (8, 32)}
    race(f"{len(texts)} rows, all layers, {given.dtype}", {"layermix": ours} | contenders, 2)
