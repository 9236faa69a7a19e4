"""The shape of the package, and installing it."""

import re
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


def sources(folder):
    return [
        path for path in (tiny.ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml", ".html")
    ]


@pytest.mark.parametrize("part", ORDER)
def test_imports_run_one_way_and_only_llm_imports_transformers(part):
    for path in sources(f"layermix/{part}"):
        imported = re.findall(r"^\s*(?:from|import) ([\w.]+)", path.read_text(), flags=re.MULTILINE)
        for package, _, rest in (name.partition(".") for name in imported):
            assert package != "transformers" or part == "llm", path
            if package == "layermix":
                assert ORDER.index(rest.partition(".")[0]) <= ORDER.index(part), path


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
