"""The command line. It imports a command only when it is run, so that help is instant."""

import atexit
import gc
import logging
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from layermix.commands import COMMANDS
from layermix.core.errors import InputError
lazy from layermix.cli.options import describe, options_of
lazy from layermix.cli.parsing import arguments
lazy from layermix.cli.sweep import from_arguments

HELP = """\
usage: layermix [COMMAND] [OPTIONS]        (in a checkout: python train.py ...)

Train hallucination detectors on a language model's hidden states.

commands:
{commands}
  sweep      Run a W&B grid on this machine: layermix sweep [FILE] [--output FOLDER] [OPTIONS]

common options of train:
  --data.source SOURCE    A table, a hub dataset, activations, or one of
                          facts (default), truthfulqa, halueval_dialogue, faithdial
  --llm.name MODEL        A hub id or a folder
  --probe NAME            layermix (default), another bundled probe, or an import path
  --output FOLDER         The run folder
  --config FILE           Options from YAML. Files stack, and flags override them.
  --print_config          Show the resulting options and stop.

`layermix COMMAND --help` lists all the options of a command."""


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one message and exit status 2."""
    args = list(sys.argv[1:] if argv is None else argv)
    if args in (["-h"], ["--help"]):
        print(HELP.format(commands="\n".join(f"  {k:11}{v}" for k, v in COMMANDS.items())))
        return
    if argv is None:  # the process is ours
        # A quarter of the start-up was the collector walking objects that never die.
        if args[:1] != ["serve"]:  # a server's garbage holds whole requests
            gc.set_threshold(200_000, 20, 100)
        atexit.register(_leave_quickly)
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with _as_a_program():
            _run(args.pop(0) if args and not args[0].startswith("-") else "train", args)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _leave_quickly() -> None:
    """Skip a last collection, which takes a second. This runs after every other exit handler."""
    gc.freeze()
    # Triton, which comes with a CUDA build of torch, would now list its frozen objects as leaks.
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _run(command: str, args: list[str]) -> None:
    if command == "sweep":  # its options are command lines, so it is no function of `commands`
        return print(from_arguments(args))
    if command not in COMMANDS:
        raise InputError(f"{command!r} is not a command. Choose from {', '.join(COMMANDS)}.")
    function = pkgutil.resolve_name(f"layermix.commands.{command}:{command}")
    options = list(options_of(function))
    if {"-h", "--help"} & set(args):
        print(describe(command, function, options))
        return
    given = arguments(command, options, args)
    words = [given.pop(option.name, option.default) for option in options if option.word]
    result = function(*words, **given)
    if result is not None:  # only the first process has one
        print(result)
    if getattr(result, "failed", None):
        raise SystemExit(1)


class _Stderr(logging.Handler):
    """Prints errors from every process, and the rest from the first, however that is named."""

    def emit(self, record: logging.LogRecord) -> None:
        names = "RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"
        if record.levelno >= logging.ERROR or all(os.environ.get(n, "0") == "0" for n in names):
            print(self.format(record), file=sys.stderr)


@contextmanager
def _as_a_program() -> Iterator[None]:
    """Show notices, and find a user's classes in the current folder as `python train.py` does."""
    log, folder = logging.getLogger("layermix"), str(Path.cwd())
    handlers, propagate, level = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.INFO)
    sys.path.append(folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)
