"""RAGTruth (Niu et al. 2024), from its folder of two files."""

from collections.abc import Iterator
from pathlib import Path

from layermix.core.errors import InputError
from layermix.sources.contexts import as_context
from layermix.sources.named import Recipe, Record
from layermix.sources.reading import file_records, read_table
from layermix.sources.tables import Located

RESPONSES, SOURCES = "response.jsonl", "source_info.jsonl"
EXTRAS = ("task_type", "model", "source_id", "split", "quality")


def is_ragtruth(folder: Path) -> bool:
    return (folder / RESPONSES).is_file() and (folder / SOURCES).is_file()


def ragtruth_records(folder: Path) -> Iterator[Located]:
    """Each response, joined with its source."""
    sources = {str(s.get("source_id")): s for s in read_table(folder / SOURCES).records()}
    for unit, place, record in file_records(folder / RESPONSES):
        source = sources.get(str(record.get("source_id"))) if isinstance(record, dict) else None
        if source is None:
            raise InputError(
                f"{folder / RESPONSES}, {unit} {place}: no `source_id` that {SOURCES} has. "
                "Use the two files of one release."
            )
        yield Located(unit, place, source | record)


def _expand(record: Record) -> Iterator[Record]:
    source, asked = record["source_info"], record["task_type"] == "QA"
    yield {
        "prompt": source["question"] if asked else "",
        "context": as_context(source["passages"] if asked else source),
        "response": record["response"],
        # A label's other fields explain the error, so they go no further.
        "hallucinated_spans": [
            {key: label[key] for key in ("start", "end", "text")} for label in record["labels"]
        ],
        "group": record["source_id"],
        **{name: record.get(name) for name in EXTRAS},
    }


RAGTRUTH = Recipe(
    "RAGTruth",
    frozenset({"source_id", "task_type", "source_info", "response", "labels"}),
    "{prompt}",
    _expand,
)
