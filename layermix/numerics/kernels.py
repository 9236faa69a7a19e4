"""Two things that torch does slowly on a CPU."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


_spare: deque[np.ndarray] = deque(maxlen=2)


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Tensor:
    """`torch.empty`, without the page faults that cost more than a copy into it.

    numpy asks for huge pages, and memory that no tensor uses any longer serves the next batch.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < 2**22 or torch.device(device).type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(0, np.uint8)
    memory = memory if len(memory) == size else np.empty(size, np.uint8)
    lent = memory[:]
    if size <= 2**27:
        weakref.finalize(lent, _spare.append, memory)
    return torch.from_numpy(lent).view(dtype).view(shape)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with no gradient. On AMD, oneDNN is twice as fast: MKL leaves AVX-512 unused."""
    rows, inner, columns = a.shape[-2], *b.shape[-2:]
    single = a.numel() == rows * inner and b.numel() == inner * columns
    # Each new shape costs oneDNN a compilation, which only a large product repays.
    large = min(rows, columns) >= 16 and rows * inner * columns >= 2**24
    if not (HAS_ONEDNN and a.is_cpu and a.dtype == b.dtype == torch.float32 and single and large):
        return a @ b
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns
    a, b = a.reshape(rows, inner), b.reshape(inner, columns)
    # It would copy a transposed first argument, and does not copy a transposed second one.
    result = _onednn(a, b) if a.is_contiguous() else _onednn(b.T, a.T).T
    return result.contiguous().view(shape)


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    b = b if b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, None, "none", [], "")


def raw_bytes(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's memory, whatever its dtype."""
    return tensor.view(torch.uint8).numpy().data
