"""Things that torch does slowly on a CPU."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# The operator is private to torch. Without it, every product takes the public route.
HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
PREFERS_ONEDNN = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
FEWEST_ROWS = 16


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Tensor:
    """`torch.empty` on huge pages, which numpy asks for: small ones cost more than a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**22 or torch.device(device).type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def centred(rows: Tensor, centre: Tensor, out: Tensor) -> Tensor:
    """`rows - centre` in `out`. `sub` alone would widen narrow rows in a copy of its own."""
    if rows.itemsize > out.itemsize:  # rounded only after its offset is gone
        return torch.sub(rows, centre, out=out)
    return out.copy_(rows).sub_(centre)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with no gradient. On AMD, oneDNN is twice as fast: MKL leaves AVX-512 unused."""
    rows, inner, columns = a.shape[-2], *b.shape[-2:]
    single = a.numel() == rows * inner and b.numel() == inner * columns
    # Each new shape costs oneDNN a compilation, which only a large product repays.
    large = min(rows, columns) >= FEWEST_ROWS and rows * inner * columns >= 2**24
    # With AVX2 too, MKL is up to ten times slower on the transpose of a matrix 2,048 or 4,096 wide.
    pays = PREFERS_ONEDNN or (HAS_ONEDNN and a.stride(-1) % 1024 == 0)
    if not (pays and a.is_cpu and a.dtype == b.dtype == torch.float32 and single and large):
        return a @ b
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns
    a, b = a.reshape(rows, inner), b.reshape(inner, columns)
    # It would copy a transposed first argument, and does not copy a transposed second one.
    result = _onednn(a, b) if a.is_contiguous() else _onednn(b.T, a.T).T
    return result.contiguous().view(shape)


def _onednn(a: Tensor, b: Tensor) -> Tensor:
    b = b if b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, None, "none", [], "")


def bfloat16_pays(matrix: Tensor) -> bool:
    """Whether it is large, and on a CPU that multiplies bfloat16 natively, at twice the speed."""
    native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(native) and matrix.is_cpu and matrix.numel() >= 2**20


def raw_bytes(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's memory, whatever its dtype."""
    return tensor.view(torch.uint8).numpy().data
