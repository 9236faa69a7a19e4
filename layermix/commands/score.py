"""Score each row of a file with a detector, and write the file again with a `score` column."""

import logging
from pathlib import Path

from layermix.commands.options import new_parser, parse
from layermix.datamodules.arrays import holds_arrays, read_arrays
from layermix.datamodules.columns import TextColumns, describe_columns, read_texts
from layermix.datamodules.errors import InputError
from layermix.datamodules.examples import DataSettings, load_table
from layermix.datamodules.tables import join_columns, require_format, write_table
from layermix.llm.settings import ModelSettings

log = logging.getLogger(__name__)


def main(args: list[str]) -> None:
    parser = new_parser("score", __doc__)
    parser.add_argument("--detector", type=str, required=True, help="A run's `detector` folder.")
    parser.add_argument("--input", type=str, required=True, help="A table, or activations.")
    parser.add_argument("--output", type=str, required=True, help="The table to write.")
    parser.add_argument("--device", type=str | None, help="Default: the fastest.")
    parser.add_class_arguments(TextColumns, "data")
    parser.add_class_arguments(ModelSettings, "llm")
    _, options = parse(parser, args)

    source, output = Path(options.input).expanduser(), Path(options.output).expanduser()
    require_format(output)
    if not source.is_file():
        raise InputError(f"{source} is not a file. Check --input.")
    if output.is_dir() or (output.exists() and output.samefile(source)):
        raise InputError(f"--output {output} is a folder or the input itself. Name another file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    if holds_arrays(source):
        hidden, table = read_arrays(source)
    else:
        table, _ = load_table(DataSettings(source=str(source), **vars(options.data)))
        texts = read_texts(table, options.data)

    from layermix.detector import Detector  # slow to import, so a bad file is reported first

    detector = Detector.load(options.detector, options.device, options.llm)
    if holds_arrays(source):
        scores = detector.score_hidden(hidden)
    else:
        log.info("Columns: %s", describe_columns(texts.columns))
        scores = detector.score(texts.prompts, texts.responses, progress=True)
    write_table(output, join_columns(table.columns, {"score": scores.tolist()}))
    print(f"Scored {len(scores)} rows into {output}")
