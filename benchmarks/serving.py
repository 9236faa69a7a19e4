"""`layermix serve` against `Detector.score`: throughput, and the latency of one-row requests."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import numpy as np

from layermix import DataSettings, Detector, Row
from layermix.serving.settings import KEY_VARIABLE
from layermix.sources.labelled import load_examples


@contextmanager
def server(detector: str, dtype: str) -> Iterator[int]:
    """A new one for each round, so that none finds the contexts of the last. Yields its port."""
    command = [sys.executable, "-m", "layermix", "serve", "--port=0", f"--detector={detector}"]
    command.append(f"--llm.dtype={dtype}")
    unlocked = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=unlocked) as process:
        try:
            said = ""
            while "Serving at" not in said:
                said += (line := process.stderr.readline())
                assert line, said
            yield int(said.rpartition(":")[2])
        finally:
            process.terminate()


def ask(port: int, rows: Sequence[Row], clients: int) -> tuple[float, np.ndarray, np.ndarray]:
    """The seconds in all, and each row's score and seconds. Each client has one request out."""
    scores, seconds = np.zeros((2, len(rows)))
    numbers = iter(range(len(rows)))

    def client(_: int) -> None:
        # The lightest client there is, since it takes its time from the server's cores.
        connection = HTTPConnection("127.0.0.1", port)
        for n in numbers:
            row, start = rows[n], time.perf_counter()
            prompt = (
                row.prompt if isinstance(row.prompt, str) else [m._asdict() for m in row.prompt]
            )
            body = json.dumps({"prompt": prompt, "context": row.context, "response": row.response})
            connection.request("POST", "/score", body, {"Content-Type": "application/json"})
            scores[n] = json.load(connection.getresponse())["score"]
            seconds[n] = time.perf_counter() - start
        connection.close()

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return time.perf_counter() - start, scores, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detector", required=True)
    parser.add_argument("--source", default="truthfulqa", help="Labelled rows, as for `train`.")
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--clients", type=int, nargs="+", default=[32, 1])
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()

    rows = load_examples(DataSettings(source=given.source, limit=given.rows)).rows[: given.rows]
    detector = Detector.load(given.detector, llm={"dtype": given.dtype})
    detector.score(rows[:1])
    direct, served = [], {clients: [] for clients in given.clients}
    for _ in range(given.rounds):  # in turns, so that a drift in speed falls on all alike
        start = time.perf_counter()
        expected = detector.score(rows)
        direct.append(time.perf_counter() - start)
        for clients, runs in served.items():
            with server(given.detector, given.dtype) as port:
                runs.append(ask(port, rows, clients))

    print(f"\n{len(rows)} rows on {os.cpu_count()} cores (best of {given.rounds})")
    print(f"  {'Detector.score':16}{len(rows) / min(direct):9.2f} rows/s")
    for clients, runs in served.items():
        total, scores, seconds = min(runs, key=lambda run: run[0])
        median, slow = 1000 * np.percentile(seconds, [50, 99])
        print(
            f"  {f'{clients} at once':16}{len(rows) / total:9.2f} rows/s{min(direct) / total:6.0%}"
            f"   median {median:.0f} ms, 99th percentile {slow:.0f} ms,"
            f" scores within {np.abs(scores - expected).max():.0e}"
        )


if __name__ == "__main__":
    main()
