"""`layermix serve`, over real sockets on loopback."""

import json
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import layermix
from layermix import Detector
from layermix.serving.server import Server
from layermix.serving.settings import KEY_VARIABLE, Limits, bind
from tests import tiny

NOTES = "The river crosses a wide plain before it meets the sea. "
ANSWER = "It is in Riga 😀. <b>Bold</b> & 東京 are far.\r\nIt opens at nine. It is in Lima."


def row(n):
    """Every third has a context that is long enough to be kept, and to need windows."""
    context = f"Office {n % 40} is in Lima. " + NOTES * (10 if n % 3 == 0 else 0)
    return {"prompt": f"Where is office {n}?", "context": context, "response": f"{ANSWER} No {n}."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, llama):
    """A detector that locates, and flags most sentences."""
    root = tmp_path_factory.mktemp("served")
    layermix.train(
        {"source": str(tiny.ROOT / "tests/cases/context.csv"), "unit": "sentence"},
        probe="last_layer",
        llm={"name": llama, "dtype": "float32"},
        cv={"folds": 2, "inner_folds": 2},
        wandb={"mode": "disabled"},
        threshold={"false_positive_rate": 0.6},
        cache_dir=root / "cache",
        output=root / "run",
    )
    return root / "run" / "detector"


@pytest.fixture(scope="module")
def detector(folder):
    return Detector.load(folder, "cpu")


def serial(detector, sent):
    """What the server must say of a row, from the Python calls on it alone."""
    given = sent["prompt"], sent["response"], sent["context"]
    (score,) = detector.score(*given)
    spans = [
        s._asdict() | {"score": pytest.approx(s.score, abs=1e-4)} for s in detector.locate(*given)
    ]
    return {
        "score": pytest.approx(score, abs=1e-4),
        "flagged": bool(score > detector.threshold),
        "spans": spans,
        "truncated": False,
    }


def connect(port):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)


@pytest.fixture
def serve(detector):
    """Call it to start a server in this process. It gives a client, which has the `.server`."""
    with ExitStack() as stack:

        def start(api_key=None, detectors=(detector,), **limits):
            server = Server(detectors, Limits(**limits), api_key)
            address = stack.enter_context(bind("127.0.0.1", 0, api_key))
            address.listen()
            port = address.getsockname()[1]
            running = stack.enter_context(ThreadPoolExecutor(1)).submit(server.run, [address])
            stack.callback(running.result)
            stack.callback(setattr, server, "should_exit", True)
            client = stack.enter_context(connect(port))
            client.server, client.running = server, running
            return client

        yield start


@contextmanager
def launched(folder, *options):
    """The command in a process of its own, and a client for it."""
    command = [
        sys.executable,
        "-m",
        "layermix",
        "serve",
        "--detector",
        folder,
        "--port=0",
        *options,
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            said = ""
            while "Serving at http://127.0.0.1:" not in said:
                said += (line := process.stdout.readline())
                assert line, said
            with connect(int(said.rpartition(":")[2])) as client:
                yield process, client
        finally:
            process.kill()


@contextmanager
def paused(client):
    """The worker is busy meanwhile, so requests wait."""
    free = threading.Event()
    client.server.workers[0].call(free.wait)
    with ThreadPoolExecutor(16) as pool:
        try:
            yield lambda body: pool.submit(client.post, "/score", json=body)
        finally:
            free.set()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [
        s for family in families for s in family.samples if s.name.removeprefix("layermix_") == name
    ]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def by_hand(client, body, length=None):
    """A connection on which a request has been sent, with a body that may be incomplete."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    head = "POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


def open_stream(client, sent):
    opened = client.post("/streams", json={name: sent[name] for name in ("prompt", "context")})
    return f"/streams/{opened.raise_for_status().json()['id']}"


def test_one_row_or_many_get_what_python_gives(serve, detector):
    client, rows = serve(), [row(n) for n in range(5)]
    expected = [serial(detector, one) for one in rows]
    assert any(one["spans"] for one in expected)
    assert client.post("/score", json=rows[0]).json() == expected[0]
    assert client.post("/score", json=rows).json() == expected
    assert client.post("/score", json=[]).json() == []
    assert metric(client, "answers_total") == 6
    assert metric(client, "requests_total", route="/score", status="200") == 3
    assert client.get("/health").json()["required"] == ["context", "prompt"]
    assert {"/score", "/streams", "/streams/{id}"} < client.get("/openapi.json").json()[
        "paths"
    ].keys()


def test_chats_passages_and_awkward_responses_are_taken(serve, detector):
    client = serve()
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?"}]
    for change in (
        {"prompt": chat, "context": ["In Lima.", {"text": "Or Riga."}]},
        {"context": {"city": "Lima"}},
        {"response": "Half \ud83d an emoji. And more."},
    ):
        sent = row(1) | change
        found = client.post(
            "/score", content=json.dumps(sent), headers={"Content-Type": "application/json"}
        )
        assert found.json() == serial(detector, sent)
    empty = client.post("/score", json=row(1) | {"response": " "}).json()
    assert empty == {"score": None, "flagged": True, "spans": [], "truncated": False}
    assert client.post("/score", json=row(1) | {"response": NOTES * 30}).json()["truncated"]


def test_a_bad_request_is_told_what_is_wrong(serve):
    client = serve()
    for body, message in [
        (json.dumps({"prompt": "Where?", "response": "Lima"}), "has no context"),
        (json.dumps([row(1), row(2) | {"prompt": None}]), "Row 1 (counted from 0) has no prompt"),
        (json.dumps(row(1) | {"contexts": "Lima"}), "contexts"),
        (json.dumps(row(1) | {"response": 7}), "response"),
        (json.dumps(row(1) | {"prompt": [{"role": "user"}]}), "list of messages"),
        ('{"response": "A", "context": ' + "[" * 400 + "]" * 400 + "}", "context"),
        ('{"prompt": ', "JSON"),
        ("", "application/json"),
    ]:
        found = client.post("/score", content=body, headers={"Content-Type": "application/json"})
        assert found.status_code == 422 and message in found.json()["detail"]
    assert client.post("/streams", json={"prompt": "Where?"}).status_code == 422
    assert metric(client, "streams") == metric(client, "queued") == 0


def test_waiting_requests_are_one_batch_without_the_client_that_left(serve, detector):
    client = serve()
    with paused(client) as send:
        replies = [send(row(n)) for n in range(6)]
        with by_hand(client, json.dumps([row(7)] * 50)):
            until(lambda: metric(client, "queued") == 7)
        until(lambda: metric(client, "requests_total", status="499"))
    assert [one.result().json() for one in replies] == [serial(detector, row(n)) for n in range(6)]
    assert (metric(client, "batch_rows_count"), metric(client, "batch_rows_sum")) == (1, 6)


def test_a_row_that_breaks_its_batch_fails_alone_and_unquoted(serve, detector, monkeypatch, caplog):
    client, assess = serve(), Detector.assess

    def fragile(self, rows, *args):
        if broken := [one.response for one in rows if "secret" in one.response]:
            raise RuntimeError(broken)
        return assess(self, rows, *args)

    monkeypatch.setattr(Detector, "assess", fragile)
    with paused(client) as send:
        replies = [send(row(n)) for n in range(4)]
        failed = send(row(4) | {"response": "A secret"})
        until(lambda: metric(client, "queued") == 5)
    assert [one.result().json() for one in replies] == [serial(detector, row(n)) for n in range(4)]
    assert failed.result().status_code == 500 and "secret" not in failed.result().json()["detail"]
    until(lambda: "RuntimeError" in caplog.text)
    assert "A secret" not in caplog.text


def test_past_a_limit_the_refusal_does_not_wait_for_the_model(serve):
    client = serve(body_bytes=2000, rows=2, queue=2)
    with paused(client) as send:
        assert client.post("/score", json=row(1) | {"context": NOTES * 40}).status_code == 413
        assert client.post("/score", content=iter([b" " * 1500] * 2)).status_code == 413
        with by_hand(client, "", length=10**9) as unsent:
            assert unsent.recv(12) == b"HTTP/1.1 413"
        assert client.post("/score", json=[row(1)] * 3).status_code == 413
        waiting = [send(row(1)), send(row(2))]
        until(lambda: metric(client, "queued") == 2)
        full = client.post("/score", json=row(1))
        assert full.status_code == 429 and full.headers["Retry-After"]
        assert client.get("/health").status_code == 200
    assert [one.result().status_code for one in waiting] == [200, 200]


def test_a_stream_marks_as_it_goes_and_ends_as_the_whole_row(serve, detector):
    client, sent = serve(), row(1)
    path, text, expected = open_stream(client, sent), sent["response"], serial(detector, sent)
    for at in range(0, len(text), 7):
        settled = client.post(path, json={"text": text[at : at + 7]}).json()["spans"]
        assert settled == expected["spans"][: len(settled)]
    assert settled and client.post(path, json={"finish": True}).json() == expected
    assert client.post(path, json={"text": "More"}).status_code == 404


def test_streams_are_limited_in_number_and_length(serve):
    client = serve(streams=2, body_bytes=1000)
    first, second = open_stream(client, row(1)), open_stream(client, row(2))
    with pytest.raises(httpx.HTTPStatusError, match="429"):
        open_stream(client, row(1))
    assert client.delete(first).status_code == 204
    open_stream(client, row(1))
    assert [client.post(second, json={"text": " " * 600}).status_code for _ in range(3)] == [
        200,
        413,
        404,
    ]


def test_a_silent_client_loses_its_place_and_one_that_is_kept_waiting_does_not(serve):
    client = serve(idle_seconds=0.5)
    with by_hand(client, "{", length=100) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 408"
    silent, waiting = open_stream(client, row(1)), open_stream(client, row(1))
    with ThreadPoolExecutor(1) as pool, paused(client):
        fed = pool.submit(client.post, waiting, json={"text": "Lima", "finish": True})
        until(lambda: metric(client, "streams") == 1)
        time.sleep(0.3)
        assert metric(client, "streams") == 1
    assert fed.result().json()["score"] > 0 and client.post(silent, json={}).status_code == 404


def test_contexts_and_streams_stay_within_the_memory_budget(serve, detector):
    client, kept = serve(memory_mb=0.4), []
    for n in range(0, 30, 3):
        assert client.post("/score", json=row(n)).json() == serial(detector, row(n))
        kept.append(metric(client, "kept_bytes"))
    assert 0 < min(kept) <= max(kept) <= 300_000

    small, large, other = (open_stream(client, row(1)) for _ in range(3))
    assert client.post(large, json={"text": " " * 70_000}).status_code == 200
    assert client.post(other, json={"text": " " * 40_000}).status_code == 200
    assert 40_000 < metric(client, "kept_bytes") <= 400_000
    assert client.post(large, json={}).status_code == 404
    assert client.post(other, json={"text": " " * 70_000}).status_code == 413
    found = client.post(small, json={"text": row(1)["response"], "finish": True})
    assert found.json() == serial(detector, row(1))


def test_a_second_worker_takes_what_the_first_is_too_busy_for(serve, detector, folder):
    client = serve(detectors=[detector, Detector.load(folder, "cpu")])
    with paused(client):
        assert client.post("/score", json=row(1)).json() == serial(detector, row(1))
        assert client.post(open_stream(client, row(1)), json={"finish": True}).json()["flagged"]


def test_a_key_guards_all_but_the_page_and_health(serve):
    client = serve("sesame")
    for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}):
        assert client.post("/score", json=row(1), headers=headers).status_code == 401
    assert client.get("/metrics").status_code == client.post("/streams").status_code == 401
    assert client.get("/").status_code == 200 and client.get("/health").json()["needs_key"]
    headers = {"Authorization": "Bearer sesame", "Host": "guard.example"}
    assert client.post("/score", json=row(1), headers=headers).status_code == 200


def test_without_a_key_only_loopback_names_are_answered(serve):
    client = serve()
    for host, status in {"localhost:1": 200, "[::1]:1": 200, "guard.example": 403}.items():
        assert client.get("/health", headers={"Host": host}).status_code == status


def test_another_host_is_refused_without_a_key_before_any_socket(cli, folder, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, " ")
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("a socket was made"))
    for host in ("0.0.0.0", "::", ""):
        assert KEY_VARIABLE in cli("serve", "--detector", folder, f"--host={host}", status=2)


def test_what_cannot_be_served_is_refused_before_the_model_loads(cli, serve, folder, no_weights):
    taken = serve().base_url.port
    no_weights()
    assert "Choose another" in cli("serve", "--detector", folder, "--port", taken, status=2)
    command = "serve", "--port=0", "--detector"
    assert "above 0" in cli(*command, folder, "--limits.queue=0", status=2)
    assert "looser target" in cli(*command, folder, "--threshold.recall=0.9999", status=2)
    cli("--data.source", tiny.save_planted(), "--probe=last_layer", "--cv.folds=2", "--output=run")
    assert "cannot read text" in cli(*command, "run", status=2)


def test_a_request_under_way_is_finished_on_shutdown(serve, detector):
    client = serve()
    with paused(client) as send:
        waiting = send(row(1))
        until(lambda: metric(client, "queued") == 1)
        client.server.handle_exit(signal.SIGTERM, None)
        until(lambda: not client.server.servers[0].is_serving())
    assert waiting.result().json() == serial(detector, row(1))
    client.running.result(timeout=30)


def test_the_command_finishes_its_streams_on_sigterm_and_leaves_no_trace(folder, detector):
    sent = row(1) | {"prompt": "A secret?", "context": "A secret.", "response": "The secret."}
    with launched(folder) as (process, client):
        assert client.post("/score?secret", json=sent).json() == serial(detector, sent)
        assert client.post("/score", json=sent | {"secret": "secret"}).status_code == 422
        path = open_stream(client, sent)
        process.terminate()
        until(lambda: client.get("/health").status_code == 503)
        assert client.post("/score", json=sent).status_code == 503
        found = client.post(path, json={"text": sent["response"], "finish": True})
        assert found.json() == serial(detector, sent)
        assert "secret" not in process.stdout.read() and process.wait(30) == 0
    assert not list(Path().iterdir())


def crowd(client, expected, numbers):
    """32 clients, of whose requests one in five is malformed, oversized or abandoned."""

    def visit(own):
        with connect(client.base_url.port) as mine:
            for n in own:
                sent = row(n % len(expected))
                kind = random.Random(n).randrange(20)
                if kind == 0:
                    assert mine.post("/score", json=sent | {"prompt": 7}).status_code == 422
                elif kind == 1:
                    assert (
                        mine.post("/score", json=sent | {"context": NOTES * 999}).status_code == 413
                    )
                elif kind in (2, 3):
                    by_hand(mine, json.dumps(sent), length=5000 if kind == 2 else None).close()
                elif kind == 4:
                    ending = {"text": sent["response"], "finish": True}
                    assert (
                        mine.post(open_stream(mine, sent), json=ending).json()
                        == expected[n % len(expected)]
                    )
                else:
                    assert mine.post("/score", json=sent).json() == expected[n % len(expected)]

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(visit, [numbers[first::32] for first in range(32)]))
    until(lambda: metric(client, "queued") == 0)


def test_a_span_detector_is_served_and_its_streams_states_are_counted(serve):
    stored = tiny.ROOT / "tests" / "stored"
    spans = Detector.load(stored / "v2/detectors/layermix_spans", "cpu", str(stored / "v1/model"))
    client, sent = serve(detectors=[spans]), row(1)
    path = open_stream(client, sent)
    before = sum(client.server.streams.on(client.server.workers[0]).values())
    assert client.post(path, json={"text": sent["response"]}).json()["spans"]
    assert sum(client.server.streams.on(client.server.workers[0]).values()) > before + 5000
    assert client.post(path, json={"finish": True}).json() == serial(spans, sent)
    crowd(
        serve(detectors=[spans], body_bytes=20_000),
        [serial(spans, row(n)) for n in range(6)],
        range(48),
    )


def test_a_crowd_gets_its_serial_scores(serve, detector):
    client = serve(body_bytes=20_000, memory_mb=1)
    crowd(client, [serial(detector, row(n)) for n in range(12)], range(96))
    assert metric(client, "batch_rows_sum") > 2 * metric(client, "batch_rows_count")


@pytest.mark.slow
def test_two_thousand_requests_get_their_serial_scores_in_flat_memory(folder, detector):
    expected, resident = [serial(detector, row(n)) for n in range(150)], []
    with launched(folder, "--limits.body_bytes=20000", "--limits.memory_mb=2") as (_, client):
        for first in range(0, 2000, 400):
            crowd(client, expected, range(first, first + 400))
            resident.append(metric(client, "process_resident_memory_bytes"))
            assert metric(client, "kept_bytes") <= 2e6 and metric(client, "streams") == 0
        assert metric(client, "requests_total", status="500") == 0
    assert resident[-1] - resident[1] < 3e6, resident


def test_the_documented_guard_reads_along_with_a_generator(serve, detector, monkeypatch):
    class Generator(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(
                200 if asked["stream"] and self.path == "/v1/chat/completions" else 400
            )
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            pieces = [{"content": ANSWER[at : at + 5]} for at in range(0, len(ANSWER), 5)]
            for delta in [{"role": "assistant"}, *pieces, {}]:
                chunk = {"choices": [{"index": 0, "delta": delta}]}
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Generator) as generator:
        threading.Thread(target=generator.handle_request, daemon=True).start()
        ports = {"8000": serve().base_url.port, "8001": generator.server_port}
        example = tiny.documented("docs/serving.md", "OpenAI")
        for documented, port in ports.items():
            assert example.count(f"localhost:{documented}") == 1
            example = example.replace(f"localhost:{documented}", f"127.0.0.1:{port}")
        exec(example, scope := {})
    sent = {"prompt": scope["prompt"], "context": scope["context"], "response": ANSWER}
    assert scope["result"] == serial(detector, sent)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_marks_an_answer_and_keeps_it_text(serve, detector):
    from playwright.sync_api import sync_playwright

    client = serve("sesame")
    sent = row(1) | {"response": f"😀😀 <img src=x onerror=alert(1)>. {ANSWER}".replace("\r", "")}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 360, "height": 640})
        page.goto(str(client.base_url))
        for name, text in sent.items():
            page.fill(f"#{name}", text)
        page.click("button")
        page.wait_for_selector("#note:has-text('API key')")
        page.fill("#key", "sesame")
        page.click("button")
        page.wait_for_selector("#marked mark")
        spans = serial(detector, sent)["spans"]
        assert page.locator("#marked mark").all_text_contents() == [one["text"] for one in spans]
        assert page.text_content("#marked") == sent["response"]
        assert page.locator("#marked :not(mark)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
