"""Predicting the framing of a call, as draft tokens for speculative decoding.

No token of a call is forced, since the model may mean another tool or another key. But it nearly
always writes a call as its template does. So the predictor writes a call with placeholder values and
cuts it at those. For a tool `find` with the keys `q` and `n`, a JSON format may give three pieces:

    <tool_call>\\n{"name": "find", "arguments": {"q": "        ", "n":         }}\\n</tool_call>

The prediction is the rest of the piece that the generated text has begun. A wrong one costs only
time, since the model verifies each draft token.
"""

import os
import re
from functools import cached_property

from proxy.core.errors import FormatError
from proxy.core.tools import Tool
from proxy.drivers import GRAMMAR
from proxy.formats import Format
from proxy.formats.writing import STAND_IN_NUMBER, STAND_IN_TEXT, write_calls
from proxy.parsing import OpenCall

# The kinds of prediction beside `GRAMMAR`. The drafter measures an acceptance rate for each.
OPENER = "opener"
"""The text ends in the start of a block's opener, which may yet turn out to be prose."""
OPTIONAL_KEY = "optional key"
"""The text fits several ways to go on, and no required key is missing."""
VALUE_END = "value end"
"""No piece of framing has begun, so this is a guess that the present value ends here."""

_PLACEHOLDER = re.compile(f"{STAND_IN_TEXT}|{STAND_IN_NUMBER}")
_MAX_OPTIONAL_KEYS = 12
"""Bounds the work for each token, since every key that could come next is compared with the text."""


class CallPredictor:
    """Owns a cache of the framing of calls, by tool and keys. It knows nothing of the text so far.

    An instance belongs to one guide, and the engine thread uses it.
    """

    def __init__(self, format: Format, tools: tuple[Tool, ...]) -> None:
        self._format = format
        self._tools = tools
        self._framings: dict[tuple[str, tuple[str, ...]], list[str]] = {}
        self._places: dict[tuple[str, tuple[str, ...]], tuple[list[str], list[str]]] = {}
        """By tool and given keys: the required keys that are missing, and the `_candidates`."""

    def predict_start(self, begun: str) -> str:
        """How a block that starts with `begun` goes on, as far as all the tools that fit agree."""
        rests = [head[len(begun) :] for head in self._heads if head.startswith(begun)]
        return os.path.commonprefix(rests)  # noqa: RUF071 - these are not paths

    def predict_in_call(self, call: OpenCall, text: str) -> tuple[str, str]:
        """The kind of prediction, and what follows `text` up to the next value or the call's end."""
        if call.tool is None:
            return GRAMMAR, ""
        if (place := (call.name, tuple(call.given))) not in self._places:
            missing = [key for key in _required_keys(call.tool) if key not in call.given]
            self._places[place] = missing, self._candidates(call, call.tool, missing)
        missing, candidates = self._places[place]
        overlaps = [_overlap(text, candidate) for candidate in candidates]
        longest = max(overlaps)
        best = [piece for piece, size in zip(candidates, overlaps, strict=True) if size == longest]
        if not longest:
            kind = VALUE_END
        elif missing or len(set(best)) == 1:
            kind = GRAMMAR
        else:
            kind = OPTIONAL_KEY
        return kind, best[0][longest:]

    def _candidates(self, call: OpenCall, tool: Tool, missing: list[str]) -> list[str]:
        """The pieces of framing that the model may be writing or may write next, likeliest first.

        They lead to each `missing` required key or, with none, to the end of the call. Those that
        lead to an optional key follow.
        """
        last_two = tuple(call.given)[-2:]
        last = last_two[-1:]
        optional = [key for key in tool.schema.keys if key not in call.given and key not in missing]
        next_keys: list[tuple[str, ...]] = [(key,) for key in missing] or [()]
        next_keys += [(key,) for key in optional[:_MAX_OPTIONAL_KEYS]]
        candidates = [self._framing(tool, last + key)[len(last)] for key in next_keys]
        if last:
            # The parser counts a key as given before the piece that leads to its value has ended.
            candidates.append(self._framing(tool, last_two)[-2])
        return candidates

    @cached_property
    def _heads(self) -> list[str]:
        """Each tool's call up to its first required value, or the whole call if it requires none."""
        return [self._framing(tool, tuple(_required_keys(tool)[:1]))[0] for tool in self._tools]

    def _framing(self, tool: Tool, keys: tuple[str, ...]) -> list[str]:
        """The text before, between and after the values of a call with these keys.

        All the pieces are empty if the format cannot write such a call.
        """
        if (tool.name, keys) not in self._framings:
            values = {key: _placeholder(tool, key) for key in keys}
            try:
                call = write_calls(self._format, [(tool.name, values)])
                pieces = _PLACEHOLDER.split(call.lstrip())
            except FormatError:
                pieces = []
            count = len(keys) + 1
            self._framings[tool.name, keys] = pieces if len(pieces) == count else [""] * count
        return self._framings[tool.name, keys]


def _placeholder(tool: Tool, key: str) -> str | int:
    """A string's quotes are framing. Any other value is written without quotes, as a number is."""
    return STAND_IN_TEXT if "string" in tool.schema.member(key).types else STAND_IN_NUMBER


def _required_keys(tool: Tool) -> list[str]:
    options = tool.schema.options
    return list(options[0].get("required", ())) if options else []


def _overlap(text: str, piece: str) -> int:
    """The length of the longest start of `piece` that `text` ends with."""
    end = len(piece)
    while text and (end := piece.rfind(text[-1], 0, end)) >= 0:
        if text.endswith(piece[: end + 1]):
            return end + 1
    return 0
