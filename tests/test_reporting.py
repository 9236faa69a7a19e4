"""Tables, figures and pages, from arrays and rows that the tests make."""

import json
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from pandas import DataFrame, read_csv
from sklearn import metrics

from layermix import InputError
from layermix.cli.sweep import sweep
from layermix.commands.runs import runs
from layermix.core.rows import Row, Span
from layermix.reporting.detector import curves, marked_answers, thresholds
from layermix.reporting.figures import STYLE, draw
from layermix.reporting.findings import PRIVATE, Exhibit, Findings, Plot, readable
from layermix.reporting.page import write_report
from layermix.reporting.paper import as_latex, as_markdown
from layermix.reporting.review import UNCHECKED, Marked, write_review
from layermix.reporting.slices import check_slices, slices
from layermix.reporting.tables import worst_errors
from layermix.reporting.terminal import as_text
from layermix.sources.examples import Examples
from tests import tiny

MARKUP = [
    '</div></td><script>alert("x")</script><img src=x onerror=y> &amp; {{ 7 * 7 }}',
    r"[a](b) *c* _d_ `e` | f ~~g~~ $h$ www.example.com \| ![i](j)",
    r"\end{tabular} \undefined 5% #1 a_b ^ ~ & { --flag",
    "[red]=1+1",
]
WORLD = "  👩‍👩‍👧 東京です。\r\nمرحبت\n"


class Page(HTMLParser):
    """The tags of a page, and each piece of its text with the tags and classes around it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.open, self.pieces = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag not in ("meta", "img", "input"):
            self.open.append({tag, *dict(attributes).get("class", "").split()})

    def handle_endtag(self, tag):
        assert tag in self.open.pop()

    def handle_data(self, data):
        self.pieces.append((data, set().union(*self.open)))

    def within(self, *names):
        return [text for text, around in self.pieces if around >= set(names)]


def read_page(path):
    return Page(Path(path).read_bytes().decode())


def report(*tables, text="Run"):
    Path("config.yaml").write_text(text, "utf-8")
    write_report([Findings(text, text, list(tables))], Path(), text, text)
    return read_page("report.html")


@pytest.fixture
def scored():
    """Probabilities with ties, and their labels."""
    random = np.random.default_rng(0)
    labels = (random.random(600) < 0.3).astype(int)
    return (1 / (1 + np.exp(1 - 2 * labels - random.normal(size=600)))).round(2), labels


def test_the_curves_have_scikit_learns_areas(scored):
    probabilities, labels = scored
    (exhibit,) = curves(probabilities, labels)
    frame = exhibit.frame
    area = np.trapezoid(frame["recall"], frame["false_positive_rate"])
    assert area == pytest.approx(metrics.roc_auc_score(labels, probabilities))
    average = (frame["recall"].diff() * frame["precision"]).sum()
    assert average == pytest.approx(metrics.average_precision_score(labels, probabilities))
    assert len(draw(frame, exhibit.plot).axes) == 2


def test_each_threshold_gives_the_rates_beside_it_and_meets_its_aim(scored):
    probabilities, labels = scored
    frame = thresholds(probabilities, labels, 0.5).frame
    assert 8 <= len(frame) <= 11 and frame["threshold"][frame["chosen"]].tolist() == [0.5]
    for line in frame.itertuples():
        flagged = probabilities > line.threshold
        assert line.precision == pytest.approx(metrics.precision_score(labels, flagged))
        assert line.recall == pytest.approx(metrics.recall_score(labels, flagged))
        assert line.false_positives == flagged[labels == 0].sum()
    fpr, recall, cuts = metrics.roc_curve(labels, probabilities, drop_intermediate=False)
    aimed = {aim: line for line in frame.itertuples() for aim in line.aim.split(", ")}
    assert aimed["FPR 5%"].recall == recall[fpr <= 0.05].max()
    assert aimed["recall 90%"].false_positive_rate == fpr[recall >= 0.9].min()
    best = max(metrics.f1_score(labels, probabilities >= cut) for cut in cuts)
    assert aimed["best F1"].f1 == pytest.approx(best)


@pytest.mark.parametrize("labels", [[0, 0, 0], [1, 1, 1], [0, 1, 1]])
@pytest.mark.parametrize("score", [0.0, 1.0])
def test_one_class_or_one_score_still_makes_a_table(labels, score):
    labels, probabilities = np.array(labels), np.full(3, score)
    for line in thresholds(probabilities, labels, 0.5).frame.itertuples():
        assert line.false_positives == (probabilities > line.threshold)[labels == 0].sum()
    assert len(curves(probabilities, labels)) == len(set(labels)) - 1


def sliced(columns, labels, folds=5):
    scores = {"probe": np.random.default_rng(1).random(len(labels))}
    return slices(columns, labels, np.arange(len(labels)) % folds, scores, labels > 0)


def test_slices_agree_with_scikit_learn(scored):
    probabilities, labels = scored
    kinds = np.where(np.arange(600) % 3, "news", "chat").astype(object)
    kinds[np.flatnonzero(labels)[:5]] = None
    scores, flagged = {"probe": probabilities, "length": -probabilities}, probabilities > 0.5
    counts = np.tile([1, 2, 6], (600, 1))
    exhibit = slices({"kind": list(kinds)}, labels, np.arange(600) % 5, scores, flagged, counts)
    frame = exhibit.frame.set_index("value")
    for kind in ("news", "chat"):
        rows = kinds == kind
        area = metrics.roc_auc_score(labels[rows], probabilities[rows])
        f1 = metrics.f1_score(labels[rows], flagged[rows])
        expected = [rows.sum(), labels[rows].mean(), area, 1 - area, f1, 0.25]
        assert frame.loc[kind].tolist()[1:] == pytest.approx(expected)
    assert frame["rows"]["(empty)"] == 5 and np.isnan(frame["auroc"]["(empty)"])


def test_columns_alone_are_judged_out_of_fold_and_together():
    first, second = np.random.default_rng(0).integers(2, size=(2, 400))
    labels, ids = first ^ second, [f"id {n}" for n in range(400)]
    frame = sliced({"a": first.tolist(), "b": second.tolist()}, labels).frame
    alone = frame[frame["value"].str.endswith("alone)")].set_index("column")["auroc"]
    assert alone["a + b"] == 1 and max(alone["a"], alone["b"]) < 0.6
    assert sliced({"id": ids}, labels).frame["auroc"].iloc[-1] == 0.5
    in_sample = sliced({"id": ids}, labels, folds=1)
    assert in_sample.frame["auroc"].iloc[-1] == 1 and "in sample" in in_sample.caption


def test_many_values_are_bounded_and_every_row_is_counted():
    columns = {"user": [[n % 50] for n in range(200)], "words": [str(n) for n in range(200)]}
    frame = sliced(columns, np.arange(200) // 100).frame.dropna(subset="hallucinated")
    assert frame.groupby("column")["rows"].sum().tolist() == [200, 200]
    assert frame["value"].tolist()[20:] == [
        "(30 more)",
        *(f"{n} to {n + 39}" for n in range(0, 200, 40)),
    ]


def test_slice_columns_are_matched_loosely_or_refused():
    extras = {"Task Type": [1], "model": [2], "Model": [3]}
    assert check_slices(extras, ["task_type", "Model"]) == {"Task Type": [1], "Model": [3]}
    with pytest.raises(InputError, match=r"--slices topic .* 'Task Type'"):
        check_slices(extras, ["topic"])
    with pytest.raises(InputError, match="several"):
        check_slices(extras, ["MODEL"])


@pytest.mark.parametrize("seed", range(10))
def test_marks_cover_exactly_their_characters(seed):
    text = WORLD + MARKUP[0] + WORLD
    ranges = np.sort(np.random.default_rng(seed).integers(len(text) + 1, size=(5, 2))).tolist()
    found = [(start, end, text[start:end], 0.5) for start, end in ranges[:3]]
    row = Row(response=text, spans=tuple(Span(*pair) for pair in ranges[3:]))
    write_review(Path("review.html"), [Marked(row, 0.5, True, found, 0)], "Review")
    page = read_page("review.html")
    assert "".join(page.within("response")) == text
    for tag, pairs in (("mark", ranges[:3]), ("u", ranges[3:])):
        covered = sorted({at for pair in pairs for at in range(*pair)})
        assert "".join(page.within("response", tag)) == "".join(text[at] for at in covered)


@pytest.mark.parametrize("text", MARKUP)
def test_users_text_stays_text_in_pages_notebooks_markdown_and_the_terminal(text):
    table = Exhibit("table", text, DataFrame({"value": [text]}))
    item = Marked(Row(text, text, text), 0.9, True, [(0, len(text), text, 0.9)], 0)
    write_review(Path("review.html"), [item], text)
    review, page = read_page("review.html"), report(table, marked_answers([item], True), text=text)
    notebook = Page(Findings(text, text, [table])._repr_html_())
    markdown = Page(MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(table)))
    for shown in (page, review):
        assert shown.within("words") == [text] * 3 and shown.within("h1") == [text]
    for shown in (page, notebook, markdown):
        assert shown.within("td") == [text]
    assert not {"script", "img", "a"} & (page.tags | review.tags | notebook.tags | markdown.tags)
    assert text in as_text(table.frame)
    assert "\x1b" not in as_text(DataFrame({"value": ["\x1b[2J"]}))


def test_latex_is_booktabs_with_its_text_escaped():
    frame = DataFrame({"method": ["[a]_b & 5%\n\\c"], "difference": [-0.25]})
    assert as_latex(Exhibit("t", "Two\nlines", frame)).splitlines() == [
        "% Two lines",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"method & difference \\",
        r"\midrule",
        r"{[}a{]}\_b \& 5\% \textbackslash{}c & $-$0.250 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles_whatever_a_cell_holds():
    frame = DataFrame({"value": [*MARKUP, "* α − σ ± … × \x00"], "auroc": -0.5})
    Path("table.tex").write_text(as_latex(Exhibit("t", "\n".join(MARKUP), frame)), "utf-8")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}"
    Path("paper.tex").write_text(paper + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape"]
    done = subprocess.run([*command, "paper.tex"], capture_output=True)
    assert done.returncode == 0, done.stdout


def test_absent_intervals_are_blank_everywhere():
    frame = DataFrame({"method": ["a", "b"], "auroc": [0.7, 0.6], "p_value": np.nan})
    frame[["auroc_low", "auroc_high"]] = [[0.65, 0.75], [np.nan, np.nan]]
    frame[["gain_low", "gain_high"]] = [[-0.1, 0.2], [np.nan, 0.1]]
    assert readable(frame).to_dict("list") == {
        "method": ["a", "b"],
        "AUROC": ["0.700", "0.600"],
        "95% interval of AUROC": ["0.650 to 0.750", ""],
        "95% interval of gain": ["-0.100 to 0.200", ""],
    }
    plot = Plot("intervals", "auroc", "method", "AUROC", low="auroc_low", high="auroc_high")
    table = Exhibit("results", "", frame, plot)
    page = report(table)
    files = [Path(f"tables/results.{kind}").read_text() for kind in ("csv", "tex", "md")]
    for text in [*files, *page.within("td"), table._repr_html_(), as_text(frame)]:
        assert "nan" not in text.lower()


@pytest.mark.parametrize("kind", ["lines", "intervals"])
@matplotlib.rc_context(STYLE)
def test_no_label_falls_off_a_figure(kind):
    names = [f"a method with a long name, number {n}" * (1 + n // 5) for n in range(6)]
    frame = DataFrame({"x": np.arange(6) * 1000, "y": np.arange(6) * -0.000125, "name": names})
    figure = draw(frame, Plot(kind, "x", "y" if kind == "lines" else "name", "X", by="name"))
    whole, panel = figure.get_tightbbox(), figure.axes[0].get_window_extent()
    assert (whole.min >= 0).all() and (whole.max <= figure.get_size_inches()).all()
    assert not figure.legends[0].get_window_extent().overlaps(panel)


@pytest.mark.parametrize("checked", [False, True])
def test_the_report_says_when_marks_are_unchecked_and_skips_bulk_tables(checked):
    item = Marked(Row(response="half \ud83d an emoji"), 0.2, False, [(0, 4, "half", 0.5)], 7)
    page = report(marked_answers([item], checked))
    assert (UNCHECKED in page.within("figcaption")[0]) != checked
    assert [path.name for path in Path("tables").iterdir()] == ["marked_answers.csv"]
    (spans,) = read_csv("tables/marked_answers.csv")["spans"]
    assert json.loads(spans) == [{"start": 0, "end": 4, "text": "half", "score": 0.5}]


def test_a_review_is_written_as_its_answers_come():
    def items():
        for number in range(50):
            yield Marked(Row(response="word " * 1000), 0.5, number < 3, [], number)
        (partial,) = Path().glob(".*.partial")
        assert partial.stat().st_size > 200_000

    write_review(Path("review.html"), items(), "No spans")
    page = read_page("review.html")
    assert "Flagged: 3 of 50" in page.within("p")[-1] and not page.within("response", "mark")


def test_the_worst_errors_show_the_context_as_private_text():
    rows = [Row("q", "a", f"passage {n}") for n in range(2)]
    examples = Examples(labels=np.arange(2), groups=["0", "1"], extras={}, rows=rows)
    frame = worst_errors(examples, np.array([0.9, 0.1]), "it").frame
    assert frame["context"].tolist() == ["passage 0", "passage 1"]
    assert list(frame.drop(columns=PRIVATE, errors="ignore")) == ["row", "label", "score"]


def test_reviews_settings_and_runs_import_nothing_heavy():
    modules = "reporting.review reporting.settings reporting.terminal cli.sweep"
    script = "".join(f"import layermix.{name}; " for name in modules.split())
    heavy = "{'torch', 'lightning', 'matplotlib', 'wandb', 'sklearn'}"
    assert (
        tiny.python("-c", f"{script}import sys; print(*{heavy} & {{*sys.modules}})").stdout == "\n"
    )


def finished(folder, config, **results):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.yaml").write_text(yaml.safe_dump({"output": str(folder)} | config))
    Path(folder, "results.json").write_text(json.dumps({"format_version": 2} | results))


def test_runs_of_both_formats_stand_side_by_side(caplog):
    def config(C):
        return {"seed": 0, "probe": {"init_args": {"C": C}}}

    old = {"format_version": 1, "auroc_interval": [0.6, 0.8], "controls": {"length": 0.5}}
    finished("all/a", config(0.0001), probe="l2lr", auroc=0.7, rows=9, **old)
    finished("all/deep/b", config(1), probe="l2lr", auroc=0.8, rows=9, auroc_interval=None, f1=0.5)
    finished("all/c", {"seed": 0}, auroc=0.9, rows=9, methods={"layermix": 0.9, "mlp": 0.85})
    finished("study", {"seed": 0}, studies={"layers": "The middle is best."})
    Path("all/stopped/unfinished").mkdir(parents=True)
    Path("all/stopped/config.yaml").touch()
    frame = runs(["all", "all/a", "study"], output="runs.csv")["runs"]
    assert frame["run"].tolist() == ["all/a", "all/c", "all/c", "all/deep/b", "study"]
    assert read_csv("runs.csv")["auroc"].tolist()[:4] == [0.7, 0.9, 0.85, 0.8]
    shown = readable(frame)
    assert shown["--probe.C"].tolist() == ["0.0001", "", "", "1", ""] and "--seed" not in shown
    assert shown["95% interval"].tolist() == ["0.600 to 0.800", "", "", "", ""]
    assert shown["rows"][0] == "9" and shown["note"][4] == "The middle is best."
    assert "stopped, which is unfinished" in caplog.text
    runs("all/a", output="runs.tex")
    assert r"a & l2lr & 9 & 0.700 & 0.600 to 0.800 & 0.500 \\" in Path("runs.tex").read_text()


@pytest.mark.parametrize(
    ("folder", "output", "message"),
    [
        ("missing", None, "not a folder"),
        ("empty", None, "no finished run"),
        ("newer", None, "Upgrade layermix"),
        ("damaged", None, "damaged"),
        ("good", "mine.md", "exists already"),
        ("good", "table.docx", r"\.tex"),
    ],
)
def test_runs_refuses_what_it_cannot_read_or_write(folder, output, message):
    for name in ("good", "newer", "damaged"):
        finished(name, {}, auroc=0.5, format_version=3 if name == "newer" else 2)
    Path("damaged/results.json").write_text("{")
    Path("empty").mkdir()
    Path("mine.md").write_text("mine")
    with pytest.raises(InputError, match=message):
        runs([folder], output=output)
    assert Path("mine.md").read_text() == "mine"


def test_a_sweep_runs_each_point_once_even_if_it_is_stopped(monkeypatch):
    seen = []

    def run(args):
        flags = dict(arg.removeprefix("--").split("=") for arg in args[1:])
        seen.append(flags)
        if len(seen) == 5:
            raise KeyboardInterrupt
        finished(flags["output"], flags, auroc=0.5)

    monkeypatch.setattr("layermix.cli.sweep.main", run)
    with pytest.raises(KeyboardInterrupt):
        sweep(options=["--seed=1"])
    frame = sweep(options=["--seed=1"])["runs"]
    assert len(seen) == 33 and seen[4] == seen[5]
    assert len(frame.filter(like="--probe").drop_duplicates()) == 32
    assert all(flags["wandb.group"] == "sweep" and "wandb.mode" not in flags for flags in seen)
    with pytest.raises(InputError, match="holds something else"):
        sweep(options=["--seed=2"])
    with pytest.raises(InputError, match=r"sets --probe\.selector\.k"):
        sweep(options=["--probe.selector.k", "2"], output="other")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("method: bayes", "method: grid"),
        ("method: grid", "no `parameters`"),
        ("{method: grid, parameters: {seed: {min: 0}}}", "give seed a list"),
    ],
)
def test_a_sweep_that_is_no_grid_is_refused(content, message):
    Path("sweep.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        sweep("sweep.yaml")


def test_a_sweep_trains_through_the_command_line(cli):
    Path("grid.yaml").write_text("{method: grid, parameters: {probe.selector.k: {values: [1, 2]}}}")
    options = ["--data.source", tiny.save_planted(), "--cv.folds=2", "--cv.inner_folds=2"]
    assert "2 finished runs" in cli("sweep", "grid.yaml", *options, "--output=grid")
    frame = runs(["grid"])["runs"]
    assert frame["--probe.selector.k"].tolist() == ["1", "2"]
    assert [len(tiny.results(f"grid/{k}")["layers"]) for k in (1, 2)] == [1, 2]
    assert frame["auroc"].tolist() == [tiny.results(f"grid/{k}")["auroc"] for k in (1, 2)]
