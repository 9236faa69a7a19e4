"""The options that the commands with a run folder share, so that one config file serves them."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, Self, TypedDict

import numpy as np

from layermix.core.errors import InputError
from layermix.core.formats import FORMAT_VERSION
from layermix.core.options import check_seed, coerce
from layermix.core.sentences import sentence_rows
from layermix.datamodules.folds import CrossValidation
from layermix.llm.settings import LLMSettings
from layermix.reporting.settings import WandbSettings
from layermix.sources.examples import Examples, shared_groups
from layermix.sources.frames import is_frame
from layermix.sources.labelled import load_examples
from layermix.sources.settings import DataSettings, as_settings

log = logging.getLogger(__name__)


class Frame(Protocol):
    """A pandas DataFrame or a `datasets.Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, key: Any, /) -> Any: ...


Options = Mapping[str, Any]
Data = DataSettings | str | Path | Options | Frame


class JobOptions(TypedDict, total=False):
    """The fields of `Job`, as a caller may give them."""

    output: str | Path | None
    cache_dir: str | Path | None
    seed: int
    others: Sequence[Data]
    llm: LLMSettings | Options | str
    cv: CrossValidation | Options
    wandb: WandbSettings | Options
    trainer: Options


@dataclass(frozen=True)
class Job:
    """What `train`, `compare`, `study`, `adapt` and `extract` all take.

    Args:
        output: The run folder. Default: under runs/.
        cache_dir: Default: $LAYERMIX_CACHE, else the user's cache folder.
        seed: Seeds weights, resampling and, without --cv.seed, the folds.
        others: More datasets, for DAFT and some studies. Add one with --others+.
        trainer: For Lightning's Trainer, as in --trainer.devices 4. --trainer.help lists them.
    """

    output: str | None = None
    cache_dir: str | None = None
    seed: int = 0
    others: list[dict[str, Any] | str] = field(default_factory=list)
    llm: LLMSettings = field(default_factory=LLMSettings)
    cv: CrossValidation = field(default_factory=CrossValidation)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    trainer: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if not isinstance(self.trainer, Mapping):
            raise InputError(
                "`trainer` takes a dict of the Trainer's arguments, as in {'devices': 2}."
            )
        if not isinstance(self.others, list | tuple):
            raise InputError("`others` takes a list of datasets.")

    @classmethod
    def of(cls, options: Options) -> Self:
        kinds = {"llm": LLMSettings, "cv": CrossValidation, "wandb": WandbSettings}
        made: dict[str, Any] = {
            name: coerce(kind, options.get(name)) for name, kind in kinds.items()
        }
        for name in ("output", "cache_dir"):
            if not isinstance(path := options.get(name), str | PathLike | None):
                raise InputError(f"`{name}` takes the path of a folder, not {path!r}.")
            made[name] = path and str(path)
        return coerce(cls, {**options, **made})

    def checked(self, seeds: Sequence[int]) -> list[int]:
        """The seeds of `--seeds`."""
        if isinstance(seeds, str) or not isinstance(seeds, Collection):
            raise InputError("`seeds` takes a list, as in [0, 1, 2]. For one run, give `seed`.")
        for seed in seeds:
            check_seed(seed, "Each of --seeds")
        if len(set(seeds)) < len(seeds):
            raise InputError("--seeds lists a seed twice, which would narrow the spread. Drop one.")
        if len(seeds) and self.seed:
            raise InputError("--seeds replaces --seed. To hold the folds still, pass --cv.seed.")
        return list(map(int, seeds))

    def datasets(self, data: DataSettings) -> list[Examples]:
        """The rows of `data`, then of each of `others`. Every fault of theirs is raised here."""
        own, *others = (labelled(settings) for settings in [data, *map(as_settings, self.others)])
        require_splits(own, data, "train", "test")
        for given, other in zip(self.others, others, strict=True):
            # Other datasets become training rows, so they must not hold this one's test rows.
            if shared := shared_groups(other, own).sum():
                raise InputError(
                    f"--others {as_settings(given).name} has {shared} rows whose question, context "
                    f"or text is also in {data.name}, which would leak into training. Remove them "
                    "from one of the two."
                )
        return [own, *others]

    def config(self, data: DataSettings, **own: Any) -> dict[str, Any]:
        """Every option as plain data, which repeats the run from any folder."""
        return as_config(
            data=data, **as_config(self) | {"others": list(map(as_settings, self.others))}, **own
        )


def require_splits(examples: Examples, data: DataSettings, *needed: str) -> None:
    """If the rows have a split, the `needed` parts must be there, each with both classes."""
    if examples.splits is None:
        return
    within = f" within --data.limit {data.limit}" if data.limit else ""
    for part in needed:
        if part not in examples.splits:
            raise InputError(
                f"--data.split_column {data.split_column} marks no row as {part}{within}, only as "
                f"{' and '.join(sorted(set(examples.splits)))}. Add {part} rows, or drop the "
                "option to use all rows alike."
            )
    for part in (*needed, "validation") if "train" in needed else needed:
        if len(classes := set(examples.labels[examples.splits == part])) == 1:
            raise InputError(
                f"All {part} rows{within} are {'hallucinated' if classes.pop() else 'factual'}. "
                "Each part of a split needs both classes."
            )


def from_anywhere(detector: Any) -> Any:
    """A detector's folder by its absolute path, and a hub id or an object as it is."""
    is_folder = isinstance(detector, str | Path) and Path(detector).expanduser().is_dir()
    return Path(detector).expanduser().resolve() if is_folder else detector


def labelled(data: DataSettings) -> Examples:
    """The labelled rows, cut into sentences if those are the unit."""
    examples = load_examples(data)
    if data.unit == "response":
        return examples
    if not examples.rows:
        raise InputError("--data.unit sentence needs text, and the source holds activations.")
    parts = [sentence_rows(row) for row in examples.rows]
    rows = [row for own in parts for row in own]
    examples = examples.take(np.repeat(np.arange(len(parts)), list(map(len, parts))))
    marked = np.array([row.spans is not None for row in rows])
    if not marked.all():
        log.warning(
            "%d sentences have no span labels, so each has its response's.", (~marked).sum()
        )
    labels = np.where(marked, [bool(row.spans) for row in rows], examples.labels)
    return replace(examples, rows=rows, labels=labels)


def as_config(*objects: Any, **options: Any) -> dict[str, Any]:
    """The fields of settings `objects`, and `options`, in YAML's types."""
    given = {f.name: getattr(one, f.name) for one in objects for f in fields(one)} | options
    return {"format_version": FORMAT_VERSION} | {
        name: _plain(value) for name, value in given.items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, DataSettings):
        value = _with_absolute_paths(value)
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value)}
    if is_frame(value):
        return f"<a {type(value).__name__} in memory>"
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    kind = type(value)
    return str(value) if isinstance(value, Path) else f"{kind.__module__}.{kind.__qualname__}"


def _with_absolute_paths(data: DataSettings) -> DataSettings:
    parts = {f"{part}_source": own for part, own in data.parts.items() if own.split is None}
    parts.pop("train_source", None)
    paths: dict[str, Any] = {
        name: str(own.path.resolve())
        for name, own in {"source": data, **parts}.items()
        if own.path and not Path(own.source).is_absolute()
    }
    return replace(data, **paths)


def words(value: Sequence[str] | str) -> list[str]:
    """Names from a list, or from one text with commas."""
    given = [value] if isinstance(value, str) else value
    if not (isinstance(given, Collection) and all(isinstance(text, str) for text in given)):
        raise InputError(f"Pass a list of names, not {value!r}.")
    return [name.strip() for text in given for name in text.strip("[]").split(",") if name.strip()]
