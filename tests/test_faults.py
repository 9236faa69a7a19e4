"""Kills, full disks, rivals and a missing hub, with real processes. The long ones are `slow`."""

import hashlib
import http.server
import os
import random
import re
import resource
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from layermix.llm.extractor import Extractor
from layermix.llm.packing import rows_of
from tests import tiny
from tests.test_cache import load, rows, states

FEW = ("--cv.folds", 2, "--cv.inner_folds", 2)
# The product with small shards and pieces. It notes each piece of work, and takes its time over it.
SLOWED = """
import sys, time
from layermix import Detector, cli
from layermix.llm import caching, extractor
from layermix.fitting.fitter import Fitter
from layermix.sources import unlabelled

def noted(owner, name):
    work = getattr(owner, name)
    def slowly(*args, **options):
        with open("work.log", "a") as log:
            print(name, file=log)
        time.sleep(0.1)
        return work(*args, **options)
    setattr(owner, name, slowly)

caching.SHARD_BYTES, unlabelled.PIECE_ROWS = 1, 10
pieces = {"extract": (extractor.Extractor, "run"), "train": (Fitter, "_train")}
noted(*pieces.get(sys.argv[1], (Detector, "assess")))
cli.main()
"""


def start(*args, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def pieces_begun():
    return len(Path("work.log").read_text().split()) if Path("work.log").exists() else 0


def kill_until_done(args, kills, seed):
    """Returns how many pieces of work were begun in all."""
    Path("work.log").unlink(missing_ok=True)
    moments = random.Random(seed)
    for _ in range(kills):
        before, child = pieces_begun(), start("-c", SLOWED, *args)
        while pieces_begun() == before:
            assert child.poll() is None, child.stdout.read()
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.3))
        assert child.poll() is None
        child.kill()
        child.communicate()
    tiny.python("-c", SLOWED, *args)
    return pieces_begun()


@pytest.mark.slow
def test_twenty_kills_change_no_result_and_each_costs_at_most_one_piece(llama):
    job = ["--llm.name", llama, "--data.limit=60", "--llm.batch_tokens=64", "--cv.folds=7"]
    job += ["--probe.member=mlp", "--probe.member.epochs=2"]
    source = "".join(f"Who is {i}?,It is {i}\n" for i in range(250))
    Path("rows.csv").write_text(f"prompt,response\n{source}")
    work = {}
    for name, kills in [("calm", (0, 0, 0)), ("killed", (7, 7, 6))]:
        commands = [
            ("extract", *job, "--cache_dir", f"{name}-cache"),
            ("train", *job, "--cache_dir", f"{name}-cache", "--output", name),
            ("score", "--detector", name, "--input", "rows.csv", "--output", f"{name}.csv"),
        ]
        work[name] = np.array(
            [
                kill_until_done(*pair, seed=n)
                for n, pair in enumerate(zip(commands, kills, strict=True))
            ]
        )
    assert (work["killed"] <= work["calm"] + (7, 7, 6)).all()
    assert (
        np.array_equal(tiny.scores("killed"), tiny.scores("calm")) and not Path("killed-2").exists()
    )
    assert Path("killed.csv").read_bytes() == Path("calm.csv").read_bytes()
    assert not list(Path("killed").rglob("*.partial"))


@pytest.mark.parametrize("room", [20_000, pytest.param(6_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cached", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_disk_that_takes_no_more_is_named_and_the_rerun_is_right(cli, llama, cached, room):
    job = "--llm.name", llama, "--data.limit", 30, *FEW
    if cached:
        cli("extract", *job)
    child = start(
        tiny.ROOT / "train.py",
        *job,
        "--output",
        "run",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    shown = child.communicate()[0]
    assert child.returncode == 1 and "too large" in shown and "Traceback" not in shown
    assert not Path("run/results.json").exists() and not list(Path().rglob("*.partial"))
    cli(*job, "--output", "run")
    cli(*job, "--cache_dir", "other", "--output", "clean")
    assert np.array_equal(tiny.scores("run"), tiny.scores("clean"))


@pytest.mark.slow
def test_two_runs_fill_one_cache_at_once(cli, llama, no_weights):
    job = "--llm.name", llama, "--data.limit", 30, "--llm.batch_tokens", 64
    rivals = [start("-c", SLOWED, "extract", *job) for _ in range(2)]
    shown = [rival.communicate()[0] for rival in rivals]
    assert [rival.returncode for rival in rivals] == [0, 0], shown
    cli(*job, *FEW, "--cache_dir", "other", "--output", "alone")
    no_weights()
    cli(*job, *FEW, "--output", "shared")
    assert np.array_equal(tiny.scores("shared"), tiny.scores("alone"))


@pytest.mark.parametrize("packing", [True, False])
def test_running_out_of_memory_halves_the_batch(llama, monkeypatch, packing):
    expected, run, sizes = states(load(llama, rows(40))), Extractor.run, []

    def greedy(self, tokens, batch, *args, **options):
        sizes.append(len(rows_of(batch)))
        if sizes[-1] > 6:
            torch.empty(2**48)  # more than any machine can address
        return run(self, tokens, batch, *args, **options)

    shutil.rmtree("cache")
    monkeypatch.setattr(Extractor, "run", greedy)
    assert tiny.relative_error(states(load(llama, rows(40), packing=packing)), expected) < 1e-4
    assert max(sizes) > 6 and sum(size for size in sizes if size <= 6) == 40


@pytest.fixture
def hub(llama, tmp_path):
    """A hub on loopback with one open model and one gated one. Yields its variables and itself."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = re.fullmatch(r"/team/open/resolve/\w+/([\w.]+)", self.path)
            file = Path(llama, name[1]) if name else None
            body = (
                file.read_bytes()
                if file and file.exists()
                else b"[]"
                if "/open/tree" in self.path
                else None
            )
            gated = "/gated" in self.path
            self.send_response(401 if gated else 404 if body is None else 200)
            if body is None:
                self.send_header(
                    "X-Error-Code",
                    "GatedRepo" if gated else "EntryNotFound" if name else "RepoNotFound",
                )
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith("HF_") and "proxy" not in k.lower()
        }
        yield (
            kept
            | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path / "hf"),
            },
            server,
        )
        server.shutdown()


EXTRACT_EACH = """
import sys
from layermix.cli import main
for name in sys.argv[1:]:
    try:
        main(["extract", "--data.limit=5", "--llm.name", name])
    except SystemExit:
        pass
"""


@pytest.mark.slow
def test_each_trouble_with_the_hub_is_explained_and_a_cached_run_needs_none(hub):
    environment, server = hub
    shown = tiny.python(
        "-c", EXTRACT_EACH, "team/gated", "team/nothing", "team/open", env=environment
    ).stderr
    assert (
        "Accept its terms" in shown
        and "neither a folder nor a model" in shown
        and "Extracting 20 rows" in shown
    )
    server.shutdown()
    server.socket.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(server.server_address)
    shown = tiny.python("-c", EXTRACT_EACH, "team/other", "team/open", env=environment).stderr
    assert (
        "hub cannot be reached" in shown
        and "All 20 rows are cached" in shown
        and "Retrying" not in shown
    )
