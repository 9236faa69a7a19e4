"""Reading an answer while it is being written."""

import sys
import threading
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from layermix.core.errors import InputError
from layermix.core.rows import Row
from layermix.core.sentences import sentences
from layermix.datamodules.units import Units
from layermix.detection.marking import Suspect
from layermix.detection.reading import as_batch, read_batches
from layermix.detection.results import Assessment, Verdict
from layermix.llm.attention import Prefixes
from layermix.llm.tokens import Tokens, shared_length
lazy from layermix.detection.detector import Detector


class Stream:
    """Takes an answer in pieces of any size. The context is read at once, and each word once.

    Args:
        detector: Who judges.
        row: The prompt and the context.
        prefixes: Where the model's keys and values are kept. By default the stream has its own.
    """

    def __init__(self, detector: Detector, row: Row, prefixes: Prefixes | None = None) -> None:
        self.detector, self.row, self.text = detector, row, ""
        self._prefixes, self._lock = prefixes or Prefixes(np.inf), threading.Lock()
        self._spans: list[Suspect] = []
        self._settled = 0  # characters
        self._verdict: Verdict | None = None
        self._read: dict[bytes, tuple[np.ndarray, Tensor]] = {}  # by window: ids, and their states
        opening, model = replace(row, response="."), detector.model
        detector.require_fields([opening])
        tokens = model.encoder.encode([opening])
        list(read_batches(model.extractor, tokens, detector.sites, self._prefixes))

    @property
    def size(self) -> int:
        """About how many bytes it holds, besides what is in its prefixes."""
        texts = self.row.question, self.row.context, self.text
        held = sum(ids.nbytes + states.nbytes for ids, states in self._read.values())
        return held + sum(map(sys.getsizeof, texts))

    def feed(self, text: str) -> list[Suspect]:
        """Add a piece. Returns all spans of the sentences that have ended.

        They are final, unless the context is read in windows: those narrow as an answer grows.
        """
        if not isinstance(text, str):
            raise InputError(f"A stream takes text, not a {type(text).__name__}.")
        with self._lock:
            if self._verdict:
                raise InputError("This stream has finished. Start another with `watch`.")
            self.text += text
            # Where the open sentence starts is final, so the search can begin there.
            if len(latest := sentences(self.text[self._settled :])) > 1:
                self._settled += latest[-1].start
                if self.detector.locates:
                    found = self._assess(self._settled).spans[0]
                    self._spans = [span for span in found if span.end <= self._settled]
            return list(self._spans)

    def finish(self) -> Verdict:
        """What `score` and `locate` give for the whole text."""
        with self._lock:
            if self._verdict is None:
                found = self._assess(None)
                flagged = bool(self.detector.flags(found.scores)[0])
                score, cut = found.scores[0].item(), bool(found.cut[0])
                self._verdict = Verdict(self.text, score, flagged, found.spans[0], cut)
                self._read, self._prefixes = {}, Prefixes(0)
            return self._verdict

    def _assess(self, until: int | None) -> Assessment:
        """Of the text before character `until`."""
        detector, row = self.detector, replace(self.row, response=self.text)
        if detector.sites[0].pooling != "tokens" or not row.answer:
            return detector.assess([replace(row, response=self.text[:until])], self._prefixes)
        (whole,) = detector.model.encoder.encode([row])
        count = len(whole.ids) - whole.start
        ranges = whole.offsets[-count:]
        count = count if until is None else int(np.searchsorted(ranges[:, 1], until, "right"))
        found = Assessment.blank(1)
        if count:
            states = torch.stack([self._states(own, count) for own in (whole, *whole.windows)])
            units = Units.of([row], [ranges[:count]])
            detector.enter(found, [0], as_batch([states], [0], units), [row], units)
        if until is None:
            found.cut[0] = whole.cut
            detector.notice(found.unfamiliar)
        return found

    def _states(self, window: Tokens, count: int) -> Tensor:
        """(token, site, width) of the first `count` tokens, of which only the new ones are read."""
        lead, ids = window.ids[: window.start].tobytes(), window.ids[: window.start + count]
        known, parts = 0, []
        extractor, sites = self.detector.model.extractor, self.detector.sites
        if lead in self._read:
            before, states = self._read[lead]
            if (len(before) > extractor.rescaled_after) == (len(ids) > extractor.rescaled_after):
                known = shared_length(before, ids) - window.start
                parts.append(states[:known])
        if known < count:
            offsets = window.offsets[: len(window.offsets) - len(window.ids) + len(ids)]
            rest = Tokens(ids, window.start + known, window.context, offsets)
            ((_, (states,)),) = read_batches(extractor, [rest], sites, self._prefixes)
            parts.append(states[0])
        self._read[lead] = ids, torch.cat(parts)
        return self._read[lead][1]
