"""Have the model answer questions, and label its answers against the references."""

import pkgutil
from pathlib import Path

from layermix.commands.options import new_parser, parse
from layermix.commands.outputs import require_new
from layermix.core.errors import InputError
from layermix.llm.settings import GenerationSettings, LLMSettings
from layermix.sources.named import QUESTION_TEMPLATE
from layermix.sources.questions import QuestionSettings, lacks_reference, load_questions
from layermix.sources.tables import require_format


def main(args: list[str]) -> None:
    parser = new_parser("generate", __doc__)
    parser.add_argument("--config", action="config", help="A YAML file. Later ones win.")
    parser.add_argument("--output", type=str, required=True, help="A new table, usually .jsonl.")
    parser.add_argument(
        "--labeller",
        type=str | None,
        help="The import path of a function(question, answer, references) that returns True for "
        "hallucinated, False for factual, or None to set the answer aside. Default: whole-word "
        "match.",
    )
    parser.add_argument("--seed", type=int, default=0, help="Seeds sampling.")
    parser.add_argument("--device", type=str | None, help="Default: the fastest.")
    parser.add_class_arguments(QuestionSettings, "data")
    parser.add_class_arguments(LLMSettings, "llm")
    parser.add_class_arguments(GenerationSettings, "generation")
    _, options = parse(parser, args)

    output = Path(options.output).expanduser()
    require_format(output)
    require_new(output)
    try:
        labeller = pkgutil.resolve_name(options.labeller) if options.labeller else lacks_reference
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import --labeller {options.labeller} ({error}). Use module.function."
        ) from error
    questions = load_questions(options.data)

    # Slow to import, so a bad file is reported first.
    from layermix.fitting.devices import best_device
    from layermix.jobs.generate import KEPT, generate, set_aside_path
    from layermix.llm.model import LanguageModel

    model = LanguageModel(options.llm, best_device(options.device), QUESTION_TEMPLATE)
    counts = generate(model, questions, options.generation, labeller, options.seed, output)
    print(
        f"{counts['factual']} factual and {counts['hallucinated']} hallucinated answers in {output}"
    )
    if aside := [f"{count} {kind}" for kind, count in counts.items() if kind not in KEPT]:
        print(f"Set aside in {set_aside_path(output)}: {', '.join(aside)}")
