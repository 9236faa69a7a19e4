"""The options that `train` and `extract` share, so that one config file serves both."""

import logging
import warnings
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import Trainer

from layermix.commands.config_files import FORMAT_VERSION, expand
from layermix.commands.options import new_parser, parse
from layermix.dashboard import WandbSettings
from layermix.datamodules.errors import InputError
from layermix.datamodules.examples import DataSettings
from layermix.datamodules.folds import CrossValidation
from layermix.job import Job
from layermix.llm.settings import LLMSettings
from layermix.probes import Probe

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


def parse_job(command: str, description: str | None, args: list[str]) -> Job:
    parser = _parser(command, description)
    given, made = parse(parser, expand(["--config=configs/default.yaml", *args]))
    if not 0 <= made.seed < 2**32:
        raise InputError(f"--seed must lie between 0 and {2**32 - 1}.")
    _quieten_lightning()

    # Only the changed Trainer options are kept, so that a config outlives Lightning's defaults.
    defaults = parser.get_defaults().trainer
    changed = [key for key in vars(defaults) if given.trainer[key] != defaults[key]]
    config = yaml.safe_load(parser.dump(given, skip_unset=False))
    config["trainer"] = {key: config["trainer"][key] for key in changed}
    kind = type(made.probe).__name__
    return Job(
        data=made.data,
        llm=made.llm,
        cv=made.cv,
        name=kind if (made.name or kind).lower() == kind.lower() else made.name,
        probe=made.probe,
        wandb=made.wandb,
        trainer={key: made.trainer[key] for key in changed},
        cache_dir=made.cache_dir,
        output=Path(made.output) if made.output else None,
        seed=made.seed,
        config=config,
    )


def _parser(command: str, description: str | None) -> ArgumentParser:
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
    parser.add_class_arguments(LLMSettings, "llm")
    parser.add_class_arguments(CrossValidation, "cv")
    parser.add_argument(
        "--probe", type=Probe, help="A name from configs/probe/, a YAML file or an import path."
    )
    parser.add_argument("--name", type=str | None, help="The probe's name in tables.")
    parser.add_class_arguments(WandbSettings, "wandb")
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, skip=RESERVED)
    parser.set_defaults({"trainer.devices": 1})
    return parser


def _quieten_lightning() -> None:
    """A run makes dozens of Trainers, and each would print its banners and tips."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
