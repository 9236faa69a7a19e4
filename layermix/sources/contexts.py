"""A row's context as text."""

from typing import Any

from layermix.core.errors import InputError
from layermix.core.rows import clean
from layermix.sources.cells import as_json, unpack
from layermix.sources.tables import canonical

TEXT_KEYS = {"text", "page_content", "content", "contents", "passage", "chunk", "body", "snippet"}
# What retrievers note about a passage. An object with any other key is a record, and kept whole.
NOTES = {"id", "doc_id", "document_id", "chunk_id", "passage_id", "index", "rank", "score"}
NOTES |= {"distance", "similarity", "relevance_score", "metadata", "meta", "source", "url", "type"}


def as_context(value: Any) -> str:
    """From text, passages (joined by a blank line) or a record (written as JSON)."""
    found = unpack(value)
    # "[1]" is a citation, and no list of passages.
    if isinstance(value, str) and isinstance(found, list) and not all(map(_is_passage, found)):
        found = value
    return clean(as_json(found)) if isinstance(found, dict) and found else _passage(found)


def _is_passage(value: Any) -> bool:
    return isinstance(value, str | dict | list | None)


def _passage(value: Any) -> str:
    value = getattr(value, "page_content", value)  # LangChain's documents
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_passage, value)))
    if isinstance(value, dict):
        filled = {canonical(str(key)): part for key, part in value.items() if part is not None}
        title = _passage(filled.pop("title", None))
        keys = list(filled.keys() - NOTES)
        if len(keys) == 1 and keys[0] in TEXT_KEYS:
            return clean(f"{title}\n{_passage(filled[keys[0]])}")
        return clean(as_json(value)) if value else ""
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"A context holds a value of type {type(value).__name__}. Give text, a list of "
            "passages or a record."
        )
    return "" if value is None else clean(str(value))
