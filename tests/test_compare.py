import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import layermix
from layermix import InputError
from layermix.commands.comparison import SPECIAL
from layermix.commands.methods import probe_names
from layermix.datamodules import ActivationDataModule
from layermix.llm.training_free import TRAINING_FREE
from layermix.probes import L2LR, Classifier, load_checkpoint
from tests import tiny
from tests.test_dashboard import OfflineRun
from tests.test_probes import fit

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
    lacking = {name for name, row in rows.items() if not row["auroc"]}
    assert lacking == {*sampled, "procrustes", "lookback_lens"}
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
    assert float(first["p_holm"]) == pytest.approx(3 * float(first["p_value"]), abs=0)
    assert 0 < float(first["p_holm"]) < 1e-3 and float(first["seconds"]) > 0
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
        (["--reference", "sep"], "The reference, sep, does not apply"),
        (["--reference", "overlap"], "needs a context"),
        (["--reference", "all"], "one method"),
        (["--methods", "sklearn.linear_model.Ridge"], "must be a classifier"),
        (["--methods", "sklearn.svm.SVC", "--method_args", "{sklearn.svm.SVC: {c: 1}}"], "'c'"),
        (["--others+", "facts"], "would leak"),
    ],
)
def test_a_mistake_is_reported_first(cli, llama, no_weights, args, message):
    no_weights()
    assert message in cli("compare", "--llm.name", llama, *args, status=2)


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("lda", "lda"),
        ("probe", "counted"),
        ("perplexity", "perplexity"),
        ("oracle_layer", "oracle_layer"),
        ("tfidf", "tfidf"),
    ],
)
def test_the_headline_tests_and_errors_are_about_the_reference(llama, reference, name):
    run = layermix.compare(
        {"source": "facts", "limit": 40},
        methods=["first_layer"],
        probe=Counted(C=1),
        reference=reference,
        llm=llama,
        cv={"folds": 2, "inner_folds": 2},
    )
    methods = run["methods"].set_index("method")
    assert run.results["auroc"] == methods["auroc"][name] and name in run.headline
    assert np.isnan(methods["difference"][name]) and "layermix" not in methods.index
    gap = methods["auroc"]["first_layer"] - methods["auroc"][name]
    assert methods["difference"]["first_layer"] == pytest.approx(gap)
    factual = run.predictions[name][run.predictions["label"] == 0]
    assert run["worst_errors"]["score"][0] == pytest.approx(factual.max())


def test_any_scikit_learn_classifier_is_a_method_and_is_never_written(monkeypatch):
    monkeypatch.setattr("layermix.fitting.fitter.WORTH_KEEPING", 0)
    monkeypatch.setattr(
        "layermix.probes.checkpoints.AtomicCheckpoints.save_checkpoint",
        lambda self, checkpoint, path: saved.append(checkpoint["layermix"]["probe"]["class_path"]),
    )
    (hidden, labels), saved = tiny.planted(shift=1.5), []
    twins = {
        "sklearn.svm.SVC": SVC(C=0.3, gamma=0.01),
        "sklearn.naive_bayes.GaussianNB": GaussianNB(),
        "randomforestclassifier": RandomForestClassifier(9, random_state=0),
    }
    run = layermix.compare(
        tiny.save_planted(shift=1.5),
        methods=list(twins)[:2],
        method_args={"sklearn.svm.SVC": {"gamma": 0.01, "layer": 3}},
        matched_C=0.3,
        probe=RandomForestClassifier(9),
        cv={"folds": 2, "inner_folds": 2},
    )
    assert set(saved) == {"layermix.probes.LayerMix"}
    x, test = hidden[:, 3], (run.predictions["fold"] == 0).to_numpy()
    for name, twin in twins.items():
        model = make_pipeline(StandardScaler(), twin).fit(x[~test], labels[~test])
        found = run.predictions[name][test].to_numpy()
        if isinstance(twin, SVC):
            assert found == pytest.approx(model.decision_function(x[test]), abs=1e-3)
        else:
            assert expit(found) == pytest.approx(model.predict_proba(x[test])[:, 1], abs=1e-4)


def test_a_classifier_is_refused_before_any_work_where_it_would_be_saved(cli, llama, no_weights):
    no_weights()
    for probe in ("--probe", "--probe.member"):
        assert "pickle" in cli("--llm.name", llama, probe, "sklearn.svm.SVC", status=2)
    probe = Classifier("sklearn.svm.SVC")
    fit(probe, ActivationDataModule(*tiny.planted())).save_checkpoint("probe.ckpt")
    assert not torch.load("probe.ckpt", weights_only=True)["state_dict"]
    for attempt in (lambda: layermix.Detector(probe), lambda: load_checkpoint("probe.ckpt")):
        with pytest.raises(InputError, match="pickle"):
            attempt()


@pytest.mark.parametrize("unit", ["response", "sentence"])
def test_a_context_brings_lookback_lens_and_the_overlap_control(llama, unit):
    run = layermix.compare(
        {"source": tiny.save_grounded(), "unit": unit},
        methods=["lookback_lens", "attention_pooling", "perplexity"],
        slices=["task"],
        llm=llama,
        cv={"folds": 2, "inner_folds": 2},
    )
    assert {"lookback_lens", "attention_pooling", "perplexity"} < set(run.results["methods"])
    assert run.results["methods"]["overlap"] > 0.95
    rows, hallucinated = len(run.predictions), run.predictions["label"].sum()
    assert (rows, hallucinated) == (48 if unit == "response" else 96, 24)
    assert run["slices"]["rows"].tolist() == [rows // 2, rows // 2, rows]
    assert "context" in run["worst_errors"]
