"""Score each row of a file, and write the file again with `score` and `flagged` columns."""

from pathlib import Path

from layermix.commands.options import new_parser, parse
from layermix.core.errors import InputError
from layermix.detection.calibration import Target
from layermix.jobs.score import Input, score_file
from layermix.llm.settings import ModelSettings
from layermix.sources.columns import TextColumns
from layermix.sources.examples import DataSettings
from layermix.sources.tables import require_format


def main(args: list[str]) -> None:
    parser = new_parser("score", __doc__)
    parser.add_argument("--detector", type=str, required=True, help="A folder or a hub id.")
    parser.add_argument("--input", type=str, required=True, help="A table, or activations.")
    parser.add_argument("--output", type=str, required=True, help="The table to write.")
    parser.add_argument("--device", type=str | None, help="Default: the fastest.")
    parser.add_class_arguments(TextColumns, "data")
    parser.add_class_arguments(ModelSettings, "llm")
    parser.add_class_arguments(Target, "threshold")
    _, options = parse(parser, args)

    path, output = Path(options.input).expanduser(), Path(options.output).expanduser()
    require_format(output)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check --input.")
    if output.is_dir() or (output.exists() and output.samefile(path)):
        raise InputError(f"--output {output} is a folder or the input itself. Name another file.")
    source = Input(DataSettings(source=str(path), **vars(options.data)))

    from layermix.detection.detector import (
        Detector,  # slow to import, so a bad file is reported first
    )

    detector = Detector.load(options.detector, options.device, options.llm)
    detector.target = options.threshold or detector.target
    score_file(detector, source, output)
    print(f"Scored {source.rows} rows into {output}")
    if detector.calibration:
        print(f"Rows above {detector.threshold:.3f} are flagged, for {detector.target}")
    else:
        print("The detector is not calibrated, so the scores are raw and no row is flagged")
