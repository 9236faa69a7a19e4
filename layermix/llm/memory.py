"""Carrying on when a batch does not fit in memory."""

import logging
import re
from collections.abc import Callable

import torch

from layermix.core.errors import InputError

log = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA has an exception class for it.
    said = re.search("out of memory|allocate memory", str(error))
    return bool(said) or isinstance(error, torch.OutOfMemoryError | MemoryError)


def unless_out_of_memory[T](compute: Callable[[], T], rows: int) -> T | None:
    """The result, or None if it is worth trying again with fewer rows."""
    try:
        return compute()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if rows == 1:
            raise InputError(
                "One row alone does not fit in memory. Lower --llm.max_length, or use "
                "--llm.dtype bfloat16 or --llm.device_map auto."
            ) from error
    torch.cuda.empty_cache()
    log.warning("Out of memory with %d rows at once: halving the batch.", rows)
    return None
