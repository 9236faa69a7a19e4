"""The command line. Commands are imported on demand, so that help is instant."""

import atexit
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from layermix.core.errors import InputError

COMMANDS = ("train", "compare", "study", "generate", "score", "adapt", "extract", "cache")
HELP = """\
usage: layermix [COMMAND] [OPTIONS]        (in a checkout: python train.py ...)

Train hallucination detectors on a language model's hidden states.

commands:
  train      Cross-validate a probe and save a detector. This is the default.
  compare    Evaluate many methods on the same folds.
  study      Rerun one of the paper's analyses, or all of them.
  generate   Have the model answer questions, and label its answers.
  score      Score a file with a detector.
  adapt      Refit a detector for a new domain.
  extract    Fill the activation cache and stop.
  cache      List or remove cached activations.

common options of train:
  --data.source SOURCE    A table, a hub dataset, activations, or one of
                          facts (default), truthfulqa, halueval_dialogue, faithdial
  --llm.name MODEL        A hub id or a folder
  --probe NAME            layermix (default), another bundled probe, or an import path
  --output FOLDER         The run folder
  --config FILE           Options from YAML. Files stack, and flags override them.
  --print_config          Show the resulting options and stop.

`layermix COMMAND --help` lists all the options of a command.
"""


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one message and exit status 2."""
    args = list(sys.argv[1:] if argv is None else argv)
    if args in (["-h"], ["--help"]):
        print(HELP, end="")
        return
    command = args.pop(0) if args and not args[0].startswith("-") else "train"
    try:
        if command not in COMMANDS:
            raise InputError(f"{command!r} is not a command. Choose from {', '.join(COMMANDS)}.")
        _show_notices()
        # As with `python train.py`, a probe class in the current folder can be imported.
        sys.path.append(str(Path.cwd()))
        _load(command, is_program=argv is None).main(args)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _load(command: str, is_program: bool) -> ModuleType:
    if is_program:  # a quarter of the start-up is the collector walking objects that never die
        gc.disable()
        atexit.register(gc.freeze)
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    module = importlib.import_module(f"layermix.commands.{command}")
    if is_program:
        gc.freeze()
        gc.enable()
    return module


class _Stderr(logging.Handler):
    """Prints from the first rank only, which Lightning, torchrun and SLURM each name their way."""

    def emit(self, record: logging.LogRecord) -> None:
        names = "RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"
        if all(os.environ.get(name, "0") == "0" for name in names):
            print(self.format(record), file=sys.stderr)


def _show_notices() -> None:
    log = logging.getLogger("layermix")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.INFO)
