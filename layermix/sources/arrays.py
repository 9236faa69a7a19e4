"""Activations made elsewhere, from .npz or .safetensors."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from layermix.core.errors import InputError
from layermix.numerics.kernels import raw_bytes
from layermix.sources.tables import Table

SUFFIXES = (".npz", ".safetensors")


def holds_arrays(source: str | Path) -> bool:
    return Path(source).suffix.lower() in SUFFIXES


def row_digests(hidden: Tensor | np.ndarray) -> list[bytes]:
    """Equal for identical rows."""
    rows = torch.as_tensor(hidden).contiguous().reshape(len(hidden), -1)
    return [xxhash.xxh3_128_digest(raw_bytes(row)) for row in rows]


def read_arrays(path: Path) -> tuple[Tensor | np.ndarray, Table]:
    """`hidden`, and a table of the arrays that hold one value a row."""
    try:
        arrays = dict(np.load(path)) if path.suffix.lower() == ".npz" else load_file(path)
    except (OSError, ValueError, TypeError, EOFError, BadZipFile, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Save plain arrays with numpy.savez or safetensors."
        ) from error
    if "hidden" not in arrays or not arrays["hidden"].ndim:
        raise InputError(
            f"{path} has no array `hidden` of shape (rows, layers, width). "
            f"It holds: {', '.join(arrays)}."
        )
    hidden = arrays.pop("hidden")
    if isinstance(hidden, np.ndarray) and hidden.dtype.kind != "f":
        raise InputError(f"{path}: `hidden` must hold floats, but it is {hidden.dtype}.")
    rows = len(hidden)
    for name in arrays.keys() & {"labels", "groups"}:
        if arrays[name].shape not in ((rows,), (rows, 1)):
            raise InputError(
                f"{path}: `{name}` has shape {tuple(arrays[name].shape)}, but `hidden` has {rows} "
                "rows. `hidden` must be (rows, layers, width), with one value a row beside it."
            )
    columns = {
        name: array.reshape(-1).tolist()
        for name, array in arrays.items()
        if array.shape in ((rows,), (rows, 1))
    }
    return hidden, Table(str(path), columns, range(rows))
