"""Markdown fences around a call. Fences in prose, which quote what they hold, are in prose.py."""

import re

from proxy.parsing.source import SPACE, Reading, Source, markers
from proxy.parsing.text.prose import RUNS

FENCES = markers(["```", "~~~"])
_LABEL = re.compile(r"[^\n`{\[<]*")


def open_fence(source: Source) -> Reading[str]:
    """Pass a fence and its label, such as `json`. Returns the fence, or nothing if none is here."""
    if not (fence := (yield from source.match(FENCES))):
        return ""
    yield from source.run(RUNS[fence[0]])
    yield from source.take(_LABEL)
    yield from source.run(SPACE)
    return fence


def close_fence(source: Source, fence: str) -> Reading[None]:
    """Pass the closing fence, if the model wrote it."""
    yield from source.run(SPACE)
    if (yield from source.match(FENCES)) == fence:
        yield from source.run(RUNS[fence[0]])
