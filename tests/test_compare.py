import json
from pathlib import Path

import numpy as np
import pytest
import torch

from layermix.commands.comparison import SPECIAL
from layermix.commands.methods import probe_names
from layermix.llm.training_free import TRAINING_FREE
from layermix.probes import L2LR
from tests import tiny
from tests.test_dashboard import OfflineRun

NOT_PROBES = (*SPECIAL, *TRAINING_FREE)
FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)


def table(run):
    return {row["method"]: row for row in tiny.read_csv(f"{run}/tables/methods.csv")}


def column(run, name):
    return np.array([float(row[name]) for row in tiny.read_csv(f"{run}/predictions.csv")])


def test_every_method_runs_on_text_or_says_why_not(cli, llama):
    Path("other.csv").write_text(
        "text,hallucinated\n" + "".join(f"row {i},{i % 2}\n" for i in range(40))
    )
    quick = json.dumps(
        {name: {"epochs": 1} for name in ("clap", "node", "mlp", "daft")}
        | {"ccs": {"steps": 5}, "haloscope": {"passes": 1}}
    )
    cli(
        "compare",
        "--llm.name",
        llama,
        "--data.limit",
        12,
        *FEW,
        "--others+",
        "other.csv",
        "--method_args",
        quick,
        "--output",
        "run",
    )
    rows = table("run")
    assert set(rows) == {*probe_names(), *NOT_PROBES, "length", "tfidf", "shuffled_labels"}
    sampled = {"sep", "semantic_entropy", "inside_sampled", "selfcheck"}
    assert {name for name, row in rows.items() if not row["auroc"]} == {*sampled, "procrustes"}
    assert all("--sampling.n" in rows[name]["note"] for name in sampled)
    assert "entropy" in rows["sep"]["note"] and "transfer" in rows["procrustes"]["note"]
    page = (tiny.ROOT / "docs/methods.md").read_text()
    assert not [name for name in (*probe_names(), *NOT_PROBES) if f"`{name}`" not in page]


def test_methods_get_the_folds_and_scores_of_train_and_a_corrected_test(cli, monkeypatch):
    source = "--data.source", tiny.save_planted(signal=(2, 3, 4), shift=1.5)
    monkeypatch.setenv("WANDB_MODE", "offline")
    cli(
        "compare",
        *source,
        "--methods",
        "first_layer",
        "lda,oracle_layer",
        "perplexity",
        "--output",
        "run",
    )
    monkeypatch.setenv("WANDB_MODE", "disabled")
    cli(*source, "--probe", "lda", "--output", "alone")
    rows = table("run")
    assert torch.tensor(column("run", "lda")).sigmoid() == pytest.approx(tiny.scores("alone"))
    assert float(rows["lda"]["auroc"]) == pytest.approx(tiny.results("alone")["auroc"])
    first, ours = rows["first_layer"], float(rows["layermix"]["auroc"])
    assert float(first["difference"]) == pytest.approx(float(first["auroc"]) - ours)
    assert float(first["p_holm"]) == pytest.approx(3 * 2 / 10_001) and float(first["seconds"]) > 0
    assert "needs the text" in rows["perplexity"]["note"]
    logged = OfflineRun("run")
    assert logged.summary["methods/lda"] == float(rows["lda"]["auroc"])
    assert (
        "lda" in logged.table("tables/methods")["method"]
        and logged.logged["figures/methods.filenames"]
    )


def test_the_matched_config_sets_every_c(cli):
    source = "--data.source", tiny.save_planted(), *FEW
    cli(
        "compare",
        *source,
        "--config",
        "configs/paper/matched_c.yaml",
        "--methods",
        "icr",
        "--output",
        "run",
    )
    cli(*source, "--probe", "icr", "--probe.C", 0.001, "--output", "alone")
    assert torch.tensor(column("run", "icr")).sigmoid() == pytest.approx(tiny.scores("alone"))


class Flaky(L2LR):
    broken, fits = True, 0

    def solve(self, states, batch):
        if Flaky.broken:
            raise RuntimeError("a fault of this probe")
        super().solve(states, batch)


class Counted(L2LR):
    def solve(self, states, batch):
        Flaky.fits += 1
        super().solve(states, batch)


def test_a_failure_costs_the_others_nothing_and_a_rerun_retries_it_alone(cli):
    command = "compare", "--data.source", tiny.save_planted(), *FEW, "--output", "run"
    command += "--methods", f"{__name__}.Flaky", "--probe", f"{__name__}.Counted"
    assert "a fault of this probe" in cli(*command, status=1)
    assert (
        "Failed" in table("run")[f"{__name__}.Flaky"]["note"] and table("run")["counted"]["auroc"]
    )
    Flaky.broken = False
    assert "Resuming" in cli(*command)
    assert Flaky.fits == 2 and len(tiny.results("run")["methods"]) == 4


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--methods", "lad"], "no method named 'lad'"),
        (["--method_args", "{clap: {epoch: 1}}"], "does not suit clap"),
        (["--others+", "facts"], "would leak"),
    ],
)
def test_a_mistake_is_reported_first(cli, llama, no_weights, args, message):
    no_weights()
    assert message in cli("compare", "--llm.name", llama, *args, status=2)
