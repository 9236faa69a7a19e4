import logging
import os
from pathlib import Path

import pytest

from layermix.cli import main
from tests import tiny


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder and cache. W&B is off or offline, and ranks stay on loopback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    variables = {
        "LAYERMIX_CACHE": tmp_path / "cache",
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DATA_DIR": tmp_path / "wandb-data",
        "WANDB_CACHE_DIR": tmp_path / "wandb-cache",
        "MASTER_ADDR": "127.0.0.1",
        "PYTHONPATH": tiny.ROOT,
    }
    if Path("/sys/class/net/lo").exists():
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield
    log = logging.getLogger("layermix")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny random Llama. Tests that edit a model save their own."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def real_data():
    folder = os.environ.get("LAYERMIX_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("LAYERMIX_TEST_DATA does not name a folder of the public datasets")
    return Path(folder)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return all that it printed."""

    def run(*args, status=0):
        capsys.readouterr()
        try:
            main([str(arg) for arg in args])
            code = 0
        except SystemExit as stop:
            code = stop.code
        output = "".join(capsys.readouterr())
        assert code == status, output
        return output

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Call it to make any later loading of model weights fail the test."""

    def forbid():
        monkeypatch.setattr(
            "transformers.AutoModelForCausalLM.from_pretrained",
            lambda *args, **kwargs: pytest.fail("the weights were loaded"),
        )

    return forbid


@pytest.fixture(scope="session")
def trained(tmp_path_factory, llama):
    """The folder of a detector for `llama` that reads both poolings."""
    folder = tmp_path_factory.mktemp("trained")
    options = "--probe=layermix_plus --data.limit=30 --llm.dtype=float32 --wandb.mode=disabled"
    main(
        [
            *options.split(),
            f"--llm.name={llama}",
            f"--cache_dir={folder}/cache",
            f"--output={folder}/run",
        ]
    )
    return folder / "run" / "detector"
