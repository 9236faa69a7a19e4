"""One cell's value, whichever library or file format it came through."""

import ast
import json
import re
import sys
from contextlib import suppress
from typing import Any

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMBER = re.compile(r"[+-]?(\d+(\.\d+)?|\.\d+)([eE][+-]?\d+)?")
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")


def plain(cell: Any) -> Any:
    """Arrays and tuples as lists, numpy's scalars as Python's, and every missing value as None."""
    if isinstance(cell, str):
        return str(cell)
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return [plain(item) for item in cell]
    if isinstance(cell, dict):
        return {key: plain(item) for key, item in cell.items()}
    pandas = sys.modules.get("pandas")
    return None if (pandas and cell is pandas.NA) or cell != cell else cell


def unpack(cell: Any) -> Any:
    """As `plain`, and text that spells a list or an object, in JSON or Python, becomes it."""
    if not isinstance(cell, str):
        return plain(cell)
    text = cell.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # numpy prints no commas, and Python would join its strings into one.
    text = re.sub(rf"""({_STRING})(\s+(?=['"]))?""", lambda m: m[1] + ("," if m[2] else ""), text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(value := ast.literal_eval(text), list | dict):
            return plain(value)
    return cell


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def guard(text: str) -> str:
    """With a leading `'` if a spreadsheet would run it, or if `unguard` would take one away."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.lstrip("'")) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and guard(text[1:]) == text else text
