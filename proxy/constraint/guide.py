"""Following one generation token by token, for a model that runs in this process.

The driver samples without a mask, and then asks the guide whether that token may stand (`choose`).
It tells the guide of each token that it appends (`accept`). The guide has three jobs:

- It predicts a call's framing, which the driver drafts. The model verifies each draft token, so that
  saves time and decides nothing.
- It closes reasoning that has used up its budget, by queueing the tokens for that.
- If its rules say `masked`, it resamples each token that the grammar refuses.

A mask does not correct a model. The model goes on as if it had written the refused token, so that
`prod-canary` becomes `prod`. The guide does not judge that. Each piece says which token the model
had chosen, and turn/authorship.py decides from those whether the result may be sent.
"""

import codecs
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from proxy.constraint.grammar.matcher import Matcher
from proxy.core.errors import FormatError
from proxy.core.schema import Schema
from proxy.core.tools import Tool
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import GRAMMAR, Mask
from proxy.formats import Format
from proxy.formats.writing import STAND_IN_NUMBER, STAND_IN_TEXT, write_calls
from proxy.parsing import OpenCall, Scanner

BUDGET_SENTENCE = "I have no more time to think, so I will give my answer now."
"""This ends reasoning that has used up its budget. After a bare closer, a model goes on thinking."""

# The kinds of prediction beside `GRAMMAR`. The drafter measures an acceptance rate for each.
OPENER = "opener"
"""The text ends in the start of a block's opener, which may yet turn out to be prose."""
OPTIONAL_KEY = "optional key"
"""The text fits several ways to go on, and no required key is missing."""
VALUE_END = "value end"
"""No piece of framing has begun, so this is a guess that the present value ends here."""

_PLACEHOLDER = re.compile(f"{STAND_IN_TEXT}|{STAND_IN_NUMBER}")
_MAX_OPTIONAL_KEYS = 12
"""This bounds the work for each token, since each key that may come next is compared with the text."""
_TEXT_WINDOW = 200
"""How many characters are looked at for framing that has begun. It keeps each token's work constant."""
_MIN_OPENER_START = 3
"""A shorter start of a reasoning opener, such as `<t`, could as well begin ordinary text."""


@dataclass(frozen=True)
class Masked:
    """One call, or a JSON answer, that is written under a grammar's mask, and ends the turn."""

    target: Tool | Schema
    begun: str
    """The text of the call or the answer so far."""


@dataclass(frozen=True)
class GuideRules:
    """What a turn asks of the guide of its next job. By default, the model writes freely."""

    no_calls: bool = False
    """No call is allowed. The turn enforces that by rewinding, and the guide only stops predicting."""
    masked: Masked | None = None
    reasoning_budget: int | None = None
    """After this many tokens of reasoning in the turn, the reasoning is closed for the model."""


class Guide:
    """Follows one job, with a parser of the turn's text, a queue of forced tokens, and any matcher.

    The turn's own parser runs later, on the event loop, so the guide needs this second one. It has
    been fed the whole turn: first what earlier generations wrote, and then each accepted token.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: Format,
        rules: GuideRules,
        tools: tuple[Tool, ...],
        scanner: Scanner,
        written: Sequence[int],
        matcher: Matcher | None = None,
    ) -> None:
        """`scanner` is new, and `written` is the turn so far. Calls to `tools` are predicted."""
        self._vocabulary = vocabulary
        self._format = format
        self._budget = rules.reasoning_budget
        self._scanner = scanner
        self._matcher = matcher
        self.has_grammar = matcher is not None
        self._predictor = _CallPredictor(format, tools) if tools and not rules.no_calls else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._queue: deque[int] = deque()
        self._reasoning_tokens = 0
        self._recent_text = ""
        for token in written:
            self._feed(token)
        self._close_reasoning_if_due()

    def choose(self, token: int, resample: Callable[[Mask], int]) -> int:
        """The token to append for the sampled `token`."""
        if self._queue:
            return self._queue[0]
        if self._matcher:
            return self._matcher.choose(token, resample)
        if self._budget_is_spent and self._scanner.at_boundary and self._reopens_reasoning(token):
            return resample(np.arange(len(self._vocabulary.pieces)) != token)
        return token

    def accept(self, token: int) -> None:
        if self._queue:
            self._queue.popleft()
        if self._matcher and not self._matcher.accept([token]):
            self._matcher = None  # llguidance has failed, which leaves the rest to validation
        self._feed(token)
        self._close_reasoning_if_due()

    def forced(self) -> Sequence[int]:
        """The tokens that the driver may append without sampling. It must `accept` each of them."""
        return list(self._queue)

    def expected(self) -> tuple[str, bytes] | None:
        """The kind of prediction and the predicted text, for a draft.

        Inside a call the result is never None, although its text may be empty. That tells
        the drafter that text which is copied from the prompt may be JSON-escaped here.
        """
        scanner = self._scanner
        if not self._predictor or scanner.thinking:
            return None
        opening = scanner.opening
        if opening and opening.call:
            kind, text = self._predictor.predict_in_call(opening.call, self._recent_text)
        else:
            kind, start = (GRAMMAR, opening.start) if opening else (OPENER, scanner.decided)
            begun = scanner.text(start) if scanner.size - start < _TEXT_WINDOW else ""
            text = self._predictor.predict_start(begun) if begun else ""
        return (kind, text.encode(errors="ignore")) if text or opening else None

    def _feed(self, token: int) -> None:
        text = self._decoder.decode(self._vocabulary.pieces[token])
        self._recent_text = self._recent_text[-_TEXT_WINDOW:] + text
        self._reasoning_tokens += self._scanner.thinking
        self._scanner.feed(text)

    @property
    def _budget_is_spent(self) -> bool:
        return self._budget is not None and self._reasoning_tokens >= self._budget

    def _close_reasoning_if_due(self) -> None:
        """The closer waits for the end of a character, and for that of a call inside the reasoning."""
        scanner = self._scanner
        if self._budget_is_spent and scanner.thinking and not scanner.in_sketch:
            if not self._queue and not self._decoder.getstate()[0]:
                text = scanner.cut_reasoning(BUDGET_SENTENCE)
                self._queue.extend(self._vocabulary.tokenize(text, True))

    def _reopens_reasoning(self, token: int) -> bool:
        """Whether, with this token, the text begins a second reasoning opener and no other marker."""
        scanner, format = self._scanner, self._format
        begun = (scanner.text(scanner.decided) + self._vocabulary.token_text(token)).lstrip()
        if not scanner.reasoning_end or len(begun) < _MIN_OPENER_START:
            return False
        others = (*format.text.openers, *format.frames, *format.automaton.start.markers)
        reopens = any(opener.lstrip().startswith(begun) for opener in format.reasoning.openers)
        return reopens and not any(other.lstrip().startswith(begun) for other in others)


class _CallPredictor:
    r"""Predicts the framing of calls. It caches that by tool and keys, and keeps no text so far.

    No token of a call is forced, since the model may mean another tool or another key. But it nearly
    always writes a call as its template does. So the predictor writes a call with placeholder values
    and cuts it at those. For a tool `find` with the keys `q` and `n`, a JSON format may give:

        <tool_call>\n{"name": "find", "arguments": {"q": "        ", "n":         }}\n</tool_call>

    The prediction is the rest of the piece that the generated text has begun.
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
