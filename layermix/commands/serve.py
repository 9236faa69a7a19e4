"""A detector behind HTTP."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from layermix.commands.job import Options, words
from layermix.commands.score import open_detector
from layermix.core.errors import InputError
from layermix.core.options import coerce
from layermix.detection.target import Target
from layermix.llm.settings import ModelSettings
from layermix.serving.settings import KEY_VARIABLE, Limits, bind
lazy from layermix.detection.detector import Detector
lazy from layermix.serving.server import Server

log = logging.getLogger(__name__)


def serve(
    *,
    detector: Detector | str | Path,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: Sequence[str] = (),
    limits: Limits | Options | None = None,
    llm: ModelSettings | Options | str | None = None,
    threshold: Target | Options | None = None,
) -> None:
    """Score answers and streams over HTTP, until SIGTERM or Ctrl-C.

    Args:
        detector: A folder or a hub id.
        host: Any but a loopback address needs an API key in $LAYERMIX_API_KEY.
        port: 0 is any that is free.
        device: Each gets a worker with its own copy of the model. Default: the fastest.
    """
    bounds, api_key = coerce(Limits, limits), os.environ.get(KEY_VARIABLE, "").strip()
    model, target = coerce(ModelSettings, llm), coerce(Target, threshold)
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise InputError("Serving needs more packages. Run `pip install 'layermix[serve]'`.")

    with bind(host, port, api_key) as address:
        devices: Sequence[str | None] = [*words(device)] or [None]
        # Loading would leave this thread an OpenMP team, and two teams sleep between products.
        with ThreadPoolExecutor(1) as loader:
            opening = partial(open_detector, detector, llm=model, target=target)
            detectors = list(loader.map(opening, devices))
        threshold_note = f"above {detectors[0].threshold:.3f}, for {detectors[0].target}"
        server = Server(detectors, bounds, api_key)
        address.listen()
        name = f"[{host}]" if ":" in host else host
        log.info("Serving at http://%s:%d", name, address.getsockname()[1])
        log.info("Answers are flagged %s", threshold_note)
        server.run([address])
