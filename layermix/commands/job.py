"""The options that the commands with a run folder share, so that one config file serves them."""

from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import Trainer

from layermix.commands.config_files import FORMAT_VERSION, expand
from layermix.commands.options import new_parser, parse
from layermix.core.errors import InputError
from layermix.datamodules.folds import CrossValidation
from layermix.detection.calibration import Target
from layermix.jobs.run import Job
from layermix.llm.settings import LLMSettings
from layermix.probes import Probe
from layermix.reporting.dashboard import WandbSettings
from layermix.sources.examples import DataSettings

DEFAULTS = "--config=configs/default.yaml"
# What a run controls itself, or what would make it evaluate on only some of the rows.
RESERVED = {
    "barebones",
    "default_root_dir",
    "enable_checkpointing",
    "fast_dev_run",
    "limit_predict_batches",
    "overfit_batches",
    "use_distributed_sampler",
}


def parse_job(parser: ArgumentParser, args: list[str]) -> tuple[Job, Any]:
    """The shared options, and all options with their classes instantiated."""
    given, made = parse(parser, expand(args))
    if not 0 <= made.seed < 2**32:
        raise InputError(f"--seed must lie between 0 and {2**32 - 1}.")

    # Only the changed Trainer options are kept, so that a config outlives Lightning's defaults.
    defaults = parser.get_defaults().trainer
    changed = [key for key in vars(defaults) if given.trainer[key] != defaults[key]]
    config = yaml.safe_load(parser.dump(given, skip_unset=False))
    config["trainer"] = {key: config["trainer"][key] for key in changed}
    job = Job(
        command=parser.prog.split()[-1],
        data=made.data,
        others=[_data_settings(other) for other in made.others],
        llm=made.llm,
        cv=made.cv,
        wandb=made.wandb,
        trainer={key: made.trainer[key] for key in changed},
        cache_dir=made.cache_dir,
        output=Path(made.output) if made.output else None,
        seed=made.seed,
        config=config,
    )
    return job, made


def _data_settings(other: str | dict[str, Any]) -> DataSettings:
    parser = new_parser("train", None)
    parser.add_class_arguments(DataSettings, "others")
    options = {"source": other} if isinstance(other, str) else other
    return parse(parser, {"others": options})[1].others


def add_probe(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--probe", type=Probe, help="A name from configs/probe/, a YAML file or an import path."
    )
    parser.add_argument("--name", type=str | None, help="The probe's name in tables.")
    parser.add_class_arguments(Target, "threshold")


def probe_name(options: Any) -> str:
    kind = type(options.probe).__name__
    return kind if (options.name or kind).lower() == kind.lower() else options.name


def job_parser(command: str, description: str | None) -> ArgumentParser:
    parser = new_parser(command, description)
    parser.add_argument("--config", action="config", help="A YAML file. Later ones win.")
    parser.add_argument("--format_version", type=int, default=FORMAT_VERSION, help="Of the config.")
    parser.add_argument("--output", type=str | None, help="The run folder. Default: under runs/.")
    parser.add_argument(
        "--cache_dir",
        type=str | None,
        help="Default: $LAYERMIX_CACHE, else the user's cache folder.",
    )
    parser.add_argument("--seed", type=int, default=0, help="Seeds folds, weights and resampling.")
    parser.add_class_arguments(DataSettings, "data")
    parser.add_argument(
        "--others",
        type=list[dict[str, Any] | str],
        default=[],
        help="More datasets, for DAFT and the transfer and scaling studies: sources, or mappings "
        "of `data` options. Add one with --others+.",
    )
    parser.add_class_arguments(LLMSettings, "llm")
    parser.add_class_arguments(CrossValidation, "cv")
    parser.add_class_arguments(WandbSettings, "wandb")
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, skip=RESERVED)
    parser.set_defaults({"trainer.devices": 1})
    return parser
