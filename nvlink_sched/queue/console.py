"""What a guest has reported on its console.

All of it is the tenant's text. It is checked and bounded here, and a line that fails is dropped.
"""

# msgspec evaluates the fields' annotations, which Python 3.8 can only do in this spelling.
# ruff: noqa: UP006, UP045
from __future__ import annotations

import contextlib
from typing import List, Literal, NamedTuple, Optional, Union
from urllib import parse

import msgspec
from typing_extensions import Annotated

from nvlink_sched.queue import schema
from nvlink_sched.queue.guest import frames

_Whole = Annotated[int, msgspec.Meta(ge=0, le=1 << 50)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1 << 40)]
_MOST_CHARACTERS = 256 << 10


class State(msgspec.Struct, tag="state", tag_field="kind"):
    """``stopped`` is an end after the signal for a notice, which says nothing about the work."""

    state: Literal["unreachable", "ready", "running", "exited", "stopped"]
    run: _Whole = 0
    status: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    at: _Seconds = 0


class Output(msgspec.Struct, tag="output", tag_field="kind"):
    run: _Whole
    offset: _Whole
    text: str

    @property
    def data(self) -> bytes:
        return parse.unquote_to_bytes(self.text)


class Activity(msgspec.Struct, tag="activity", tag_field="kind"):
    at: _Seconds
    idle_s: _Seconds
    """For how long all the server's GPUs have been idle."""
    gpus: Annotated[List[schema.GpuActivity], msgspec.Meta(min_length=1, max_length=64)]


class Reports(NamedTuple):
    asked_at: float
    """When the read of the console began."""
    state: Optional[State]
    output: List[Output]
    activity: Optional[Activity]


_DECODER = msgspec.json.Decoder(Union[State, Output, Activity])


def reports(console: str, asked_at: float) -> Reports:
    """The last state and activity, and all the output."""
    found = []
    for text in frames.find(console[-_MOST_CHARACTERS:]):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            found.append(_DECODER.decode(text))
    return Reports(
        asked_at=asked_at,
        state=next((each for each in reversed(found) if isinstance(each, State)), None),
        output=[each for each in found if isinstance(each, Output)],
        activity=next((each for each in reversed(found) if isinstance(each, Activity)), None),
    )
