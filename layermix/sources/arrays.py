"""Activations made elsewhere, from .npz or .safetensors."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xxhash
from safetensors import SafetensorError
lazy import torch
lazy from safetensors.torch import load_file  # numpy has no bfloat16

from layermix.core.errors import InputError
from layermix.sources.tables import Table

SUFFIXES = (".npz", ".safetensors")


def holds_arrays(source: str | Path) -> bool:
    return Path(source).suffix.lower() in SUFFIXES


def row_floats(hidden: Any) -> np.ndarray:
    """(row, feature) in float32, from an array or a tensor."""
    values = hidden if isinstance(hidden, np.ndarray) else hidden.float().numpy()
    return np.ascontiguousarray(values, dtype=np.float32).reshape(len(values), -1)


def row_digests(hidden: Any) -> list[bytes]:
    """Equal for identical rows."""
    rows = (row_floats(hidden[row : row + 1]) for row in range(len(hidden)))
    return [xxhash.xxh3_128_digest(row.data) for row in rows]


def stacked(parts: list[Any]) -> Any:
    """The rows of several arrays or tensors as one."""
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return torch.cat(list(map(torch.as_tensor, parts)))


def read_arrays(source: str | Path) -> tuple[Any, Table]:
    """`hidden`, as an array or a tensor, and a table of the arrays that hold one value a row."""
    path = Path(source).expanduser()
    arrays: dict[str, Any]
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
    if 0 in hidden.shape:
        raise InputError(f"{path}: `hidden` is empty, with shape {tuple(hidden.shape)}.")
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
