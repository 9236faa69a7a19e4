"""The shape of the package, and installing it."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests import tiny

FOLDERS = ["datamodules", "probes", "callbacks", "configs", "layermix"]
ORDER = "core numerics sources datamodules probes callbacks llm detection fitting reporting studies"
ORDER = [*ORDER.split(), "serving", "commands", "cli"]
PARTS = [path.parent.name for path in tiny.ROOT.glob("layermix/*/__init__.py")]
GLOBAL_STATE = """
import csv, gc, importlib, logging, os, pkgutil, random, signal, sys, warnings

# What these libraries set when they are imported is theirs.
import lightning.pytorch, matplotlib, numpy, pandas, sklearn, torch, transformers, wandb
from transformers import LlamaForCausalLM

def state():
    logs = map(logging.getLogger, ["", "layermix", "lightning.pytorch", "transformers"])
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "numpy's generator": str(numpy.random.get_state()),
        "Python's generator": random.getstate(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "precision": (torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark),
        "CSV limit": csv.field_size_limit(),
        "logging": [(log.level, log.propagate, [*log.handlers], [*log.filters]) for log in logs],
        "bars": transformers.logging.is_progress_bar_enabled(),
        "signals": [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "matplotlib": {k: matplotlib.rcParams[k] for k in matplotlib.rcParams if k != "backend"},
        "interpreter": (gc.get_threshold(), os.getcwd(), [*sys.path], sys.stdout, sys.stderr),
        **os.environ,
    }

def changed():
    now = state()
    return sorted(key for key in {*now, *before} if now.get(key) != before.get(key))

before = state()
import layermix
for module in pkgutil.walk_packages(layermix.__path__, "layermix."):
    importlib.import_module(module.name)
by_imports = changed()

from layermix.probes import MLP
from layermix.sources.named import bundled_facts
pandas.DataFrame(bundled_facts().columns)[:48].to_csv("rows.csv", index=False)
options = {"llm": sys.argv[1], "cv": {"folds": 2, "inner_folds": 2}}
strict = {"trainer": {"deterministic": True}, "wandb": {"mode": "offline"}}
run = layermix.train("rows.csv", probe=MLP(epochs=1), seed=7, **options, **strict)
layermix.compare("rows.csv", methods=["lda", "perplexity"], **options)
layermix.evaluate("rows.csv", detector=run.folder)
layermix.score("rows.csv", detector=run.folder, output="scored.csv")
run.detector.generate(["Why?"], max_new_tokens=2, temperature=1.0)
print("changed by imports:", by_imports)
print("changed by calls:", changed())
"""
BEFORE_TORCH = """
import sys
from layermix.cli import main

main(["train", "--help"])
for mistake in [
    "--data.sorce x", "--cv.folds many", "--config missing.yaml", "--data.source missing.csv",
    "--data.test_source missing.csv", "--probe clapp", "--probe missing.yaml",
    "--probe.epochs 1 --trainer.devices 2 --data.source missing.csv",
    "compare --others+ missing.csv", "study layers --data.source missing.csv",
    "evaluate --detector missing", "score --detector . --input missing.csv --output x.csv",
]:
    try:
        main(mistake.split())
    except SystemExit as stop:
        assert stop.code == 2, mistake
    assert "torch" not in sys.modules, mistake
"""


def sources(folder):
    return [
        path for path in (tiny.ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml", ".html")
    ]


def imports(path):
    """The modules that a file names, in a function's body too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", PARTS)
def test_imports_run_one_way_and_only_llm_imports_transformers(part):
    for path in (tiny.ROOT / "layermix" / part).glob("*.py"):
        for package, _, rest in (name.partition(".") for name in imports(path)):
            assert package != "transformers" or part == "llm", path
            if package == "layermix":
                assert ORDER.index(rest.partition(".")[0]) <= ORDER.index(part), path


def test_no_import_or_call_changes_what_the_whole_process_shares(llama):
    assert tiny.python("-c", GLOBAL_STATE, llama).stdout.splitlines()[-2:] == [
        "changed by imports: []",
        "changed by calls: []",
    ]


def test_help_and_plain_mistakes_come_before_torch():
    shown = tiny.python("-c", BEFORE_TORCH)
    assert len(shown.stdout.splitlines()) <= 90 and "--data.source" in shown.stdout
    assert "gradient_clip_val" not in shown.stdout and "--trainer.help" in shown.stdout
    assert "Did you mean --data.source?" in shown.stderr and "Traceback" not in shown.stderr
    assert shown.stderr.count("error: ") == 12


def test_lightnings_options_and_a_probes_come_on_request(cli):
    assert "--trainer.gradient_clip_val" in cli("--trainer.help")
    assert "epochs" in cli("--probe.help", "layermix.probes.MLP")


def test_top_level_help_imports_nothing_heavy():
    script = "import sys, layermix.cli as c; c.main(['--help']); assert 'numpy' not in sys.modules"
    assert "commands:" in tiny.python("-c", script).stdout


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A copy of the source, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("tree") / "layermix"
    ignore = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(tiny.ROOT, folder, symlinks=True, ignore=ignore)


@pytest.fixture(scope="module")
def wheel(tree):
    tiny.python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tree.parent, tree)
    return next(tree.parent.glob("*.whl"))


def test_the_wheel_holds_every_source_file_inside_one_namespace(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    paths = [path.relative_to(tiny.ROOT) for folder in FOLDERS for path in sources(folder)]
    expected = {"layermix/" + path.as_posix().removeprefix("layermix/") for path in paths}
    assert packed == expected | {"layermix/py.typed"}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(form, tree, wheel, llama, monkeypatch):
    if form == "git":
        git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in ("init", "add .", "commit -m test"):
            subprocess.run([*git, *command.split()], check=True)
    # A new environment that borrows this one's libraries, but not its editable install.
    monkeypatch.delenv("PYTHONPATH")
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    source = wheel if form == "wheel" else f"git+{tree.as_uri()}"
    subprocess.run(["env/bin/pip", "install", "--no-deps", source], check=True)
    (packages,) = Path("env/lib").glob("*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = f"--config configs/paper/truthfulqa.yaml --data.source facts --llm.name {llama}"
    subprocess.run(["env/bin/layermix", *options.split(), "--output=run"], check=True)
    assert tiny.results("run")["rows"] == 1000
