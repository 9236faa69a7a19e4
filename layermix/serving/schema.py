"""The JSON that goes in and out, from which the OpenAPI docs are made."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from fastapi.responses import Response
from pydantic import BaseModel, ConfigDict, Discriminator, Field, JsonValue, Tag

from layermix.detection.marking import Suspect
from layermix.detection.results import Assessment


class Incoming(BaseModel):
    # A misspelled `context` would otherwise be dropped unseen.
    model_config = ConfigDict(extra="forbid")


class Question(Incoming):
    prompt: JsonValue = Field(None, description="Text, or a list of chat messages.")
    context: JsonValue = Field(None, description="Text, a list of passages, or a record.")


class Answered(Question):
    response: str = Field(description="The answer to judge.")


Rows = Annotated[
    Annotated[Answered, Tag("row")] | Annotated[list[Answered], Tag("rows")],
    Discriminator(lambda body: "rows" if isinstance(body, list) else "row"),
]


class Piece(Incoming):
    text: str = Field("", description="What the generator wrote since the last piece.")
    finish: bool = Field(False, description="Whether the answer ends here.")


class Span(BaseModel):
    """Suspect words. Offsets count the Unicode code points of the response as it was sent."""

    start: int
    end: int
    text: str
    score: float


class Opened(BaseModel):
    id: str


class Marks(BaseModel):
    spans: list[Span] = Field(description="Empty if the detector does not locate.")


class Result(Marks):
    score: float | None = Field(description="The probability of a hallucination, unless empty.")
    flagged: bool = Field(description="Above the threshold, or empty.")
    truncated: bool = Field(description="Some of the text did not fit in the model's window.")


class Health(BaseModel):
    status: str
    threshold: float
    locates: bool
    marks_checked: bool = Field(description="Whether the spans were learned from span labels.")
    required: list[str] = Field(description="The fields that a row needs besides its response.")
    needs_key: bool


def marks(spans: Sequence[Suspect]) -> dict[str, Any]:
    return {"spans": [span._asdict() for span in spans]}


def result(score: float, flagged: bool, spans: Sequence[Suspect], cut: bool) -> dict[str, Any]:
    number = None if np.isnan(score) else float(score)
    return {"score": number, "flagged": bool(flagged), **marks(spans), "truncated": bool(cut)}


def results(found: Assessment, flags: np.ndarray) -> list[dict[str, Any]]:
    return list(map(result, found.scores, flags, found.spans, found.cut, strict=True))


def reply(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # In ASCII, because JSON can spell half of an emoji and UTF-8 cannot.
    return Response(json.dumps(content), status, headers, "application/json")
