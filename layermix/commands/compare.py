"""Evaluate many methods on the same folds, and test each against LayerMix."""

import json
from typing import Any

from layermix.commands.config_files import bundled_probe, probe_names
from layermix.commands.job import DEFAULTS, add_probe, job_parser, parse_job, probe_name
from layermix.core.errors import InputError
from layermix.jobs.compare import NOT_PROBES, REFERENCE, compare
from layermix.jobs.run import Run
from layermix.probes import Probe
from layermix.probes.configured import instantiate
from layermix.reporting.tables import CONTROLS
from layermix.reporting.terminal import show_table


def main(args: list[str]) -> None:
    add_probe(parser := job_parser("compare", f"{__doc__} A --probe of your own joins them."))
    parser.add_argument(
        "--methods", type=str, nargs="+", default=["all"], help="Names or import paths."
    )
    parser.add_argument("--skip", type=str, nargs="*", default=[], help="Names to leave out.")
    parser.add_argument(
        "--method_args",
        type=dict[str, dict[str, Any]],
        default={},
        help='As in {"clap": {"epochs": 10}}.',
    )
    parser.add_argument(
        "--matched_C", type=float | None, help="Give every method that has a C this one."
    )
    job, options = parse_job(parser, [DEFAULTS, *args])
    methods = _methods(options)
    run = Run(job)
    if outcome := compare(run, methods):
        findings, outcomes = outcome
        frame = findings["methods"]
        hidden = ["difference_low", "difference_high", "p_value", "kind", "note"]
        show_table(frame.dropna(subset="auroc").drop(columns=hidden))
        for row in frame.dropna(subset="note").itertuples():
            print(f"{row.method}: {row.note}")
        print(f"{findings.headline}\nSaved to {run.folder}")
        if outcomes.failed:
            raise SystemExit(1)


def _methods(options: Any) -> dict[str, Probe | None]:
    known = [*probe_names(), *NOT_PROBES]
    chosen, skipped = (
        [name.strip() for given in names for name in given.strip("[]").split(",") if name.strip()]
        for names in (options.methods, options.skip)
    )
    for name in [*chosen, *skipped, *options.method_args]:
        if name not in (*known, *CONTROLS, "all") and "." not in name:
            raise InputError(f"There is no method named {name!r}. Choose from {', '.join(known)}.")
    chosen = [one for name in chosen for one in (known if name == "all" else [name])]
    names = [REFERENCE, *(name for name in chosen if name not in (*skipped, *CONTROLS))]
    methods = {name: None if name in NOT_PROBES else _probe(name, options) for name in names}
    if unused := [name for name in options.method_args if not methods.get(name)]:
        raise InputError(
            f"--method_args names {unused[0]}, which is not a probe of this comparison."
        )
    own = probe_name(options).lower()
    listed = [bundled_probe(REFERENCE), *filter(None, methods.values())]
    if options.probe.spec() not in (probe.spec() for probe in listed):
        methods[f"your_{own}" if own in (*methods, *CONTROLS, *NOT_PROBES) else own] = options.probe
    return methods


def _probe(name: str, options: Any) -> Probe:
    spec = (instantiate({"class_path": name}) if "." in name else bundled_probe(name)).spec()
    if options.matched_C is not None:
        spec = json.loads(
            json.dumps(spec), object_hook=lambda d: d | {"C": options.matched_C} if "C" in d else d
        )
    try:
        return instantiate(
            spec | {"init_args": spec["init_args"] | options.method_args.get(name, {})}
        )
    except (TypeError, AttributeError) as error:
        raise InputError(f"--method_args does not suit {name}: {error}") from error
