"""The paper's analyses. Each is a function from a `Lab` to `Findings`."""

import pkgutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from layermix.core.errors import NotApplicable
from layermix.sources.examples import Examples
from layermix.studies.settings import StudySettings
lazy from layermix.llm.model import require_reachable
lazy from layermix.reporting.findings import Findings
lazy from layermix.studies.lab import Lab

__all__ = ["STUDIES", "Lab", "StudySettings", "require"]

# The module of each study's function. It is imported on use, so options are read without torch.
_MODULES = {
    "geometry": "geometry",
    "layers": "layers",
    "regularization": "sweeps",
    "sparsity": "sweeps",
    "linearity": "sweeps",
    "label_efficiency": "sweeps",
    "controls": "controls",
    "transfer": "transfer",
    "steering": "steering",
    "scaling": "scaling",
}


def _run(name: str, lab: Lab) -> Findings:
    return pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")(lab)


STUDIES: dict[str, Callable[[Lab], Findings]] = {name: partial(_run, name) for name in _MODULES}


def require(
    name: str, examples: Sequence[Examples], settings: StudySettings, signal: str = "output"
) -> None:
    """Raise, before any slow work, if a study lacks what it needs."""
    if name == "transfer" and len(examples) < 2:
        raise NotApplicable("It needs a second dataset: add one with --others+.")
    if name == "steering":
        if signal != "output":
            raise NotApplicable("It edits a block's output, so it needs --llm.signal output.")
        multiple_choice(examples[0])
    if name == "scaling":
        if not settings.models or not all(dataset.rows for dataset in examples):
            raise NotApplicable("It needs text, and models named with --study.models.")
        for model in settings.models:
            require_reachable(model)


def multiple_choice(examples: Examples) -> list[list[int]]:
    """The rows of each question that has wrong answers: its first factual one, and then those."""
    rows = defaultdict(list)
    for number, row in enumerate(examples.rows):
        if row.fields and not row.part_of:
            rows[row.prompt, row.context, examples.groups[number]].append(number)
    questions = []
    for own in rows.values():
        factual, wrong = ([row for row in own if examples.labels[row] == label] for label in (0, 1))
        if factual and wrong:
            questions.append([factual[0], *wrong])
    if not questions:
        raise NotApplicable(
            "It needs text: prompts that have both a factual and a hallucinated response."
        )
    return questions
