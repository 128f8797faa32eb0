"""Why a prompt missed the cache, in plain words.

The engine reports how many tokens of a prompt it had seen, and how many of those it could reuse. The
rest comes from comparing the prompt's text with those of the run's earlier requests.

"Only new messages" means that nothing was prefilled twice. "No checkpoint" means that the tokens were
cached, but that the model's state could not be restored at that length. What "was not kept" was
evicted, or was not on disk at a restart.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from proxy.core.request import Request
from proxy.support.client import Json

_FEW_TOKENS = 8
_TOKEN_CHARACTERS = 32
"""Two texts may part within a token, so their tokens may part this much earlier."""
_EXCERPT_CHARACTERS = 24
_SEARCH_CHARACTERS = 2000
"""How far past a position the next text of the request is looked for."""
_FRAGMENT = re.compile(r"""[^\s"'\\<>&][^\n"'\\<>&]{4,}[^\s"'\\<>&]""")
"""A piece of text that no template trims or escapes, and that is too long to match by chance."""
_REASONING = "an earlier answer's reasoning"
_PLACES = {
    "system": "the system text",
    "user": "a user's message",
    "assistant": "an earlier answer",
    "tool": "a tool's result",
}


@dataclass(frozen=True)
class _Rendered:
    """A request and its prompt."""

    request: Request
    text: str

    def place(self, at: int) -> tuple[int, str] | None:
        """The part of the request whose text is at this position or next, and how far off it is.

        Templates order the parts as they like, so each is searched for.
        """
        end = at + _SEARCH_CHARACTERS
        found = (
            (self.text.find(fragment, max(at - len(fragment) + 1, 0), end + len(fragment)), name)
            for name, text in self._parts()
            for fragment in _FRAGMENT.findall(text)
        )
        start, name = min(((start, name) for start, name in found if start >= 0), default=(0, ""))
        return (max(start - at, 0), name) if name else None

    def _parts(self) -> Iterator[tuple[str, str]]:
        for tool in self.request.tools:
            yield "the tools", tool.description
            yield "the tools", tool.name
        for message in self.request.messages:
            yield _PLACES[message.role], message.content
            yield _REASONING, message.reasoning
            for call in message.calls:
                yield (
                    _PLACES["assistant"],
                    json.dumps([*call.arguments.values()], ensure_ascii=False),
                )

    def excerpt(self, at: int) -> str:
        """It begins with the word that `at` lies in, unless that word is long."""
        before = self.text[max(at - _EXCERPT_CHARACTERS // 2, 0) : at]
        return repr(re.split(r"\s", before)[-1] + self.text[at : at + _EXCERPT_CHARACTERS])


class MissExplainer:
    """Compares each prompt with the run's earlier ones, even those from before a restart."""

    def __init__(self) -> None:
        self._earlier: list[_Rendered] = []

    def explain(self, request: Request, trace: Json) -> str:
        """`trace` is the inspector's record of the request. Call this for each request, in order."""
        now = _Rendered(request, trace["prompt"])
        shared = [(_shared_length(then.text, now.text), then) for then in self._earlier[::-1]]
        self._earlier.append(now)
        if not shared:
            return "nothing cached: the first request"
        at, then = max(shared, key=lambda pair: pair[0])
        matched, cached = trace["diverged_at"], trace["cached_tokens"]
        if cached >= trace["prompt_tokens"] - 1:
            return "all cached"
        why = _why_match_ends(now, then, at, matched, trace["matched_characters"])
        if matched - cached > _FEW_TOKENS:
            after = f" after token {cached:,}" if cached else ""
            why = f"matched {matched:,} tokens, but no checkpoint to resume from{after}; {why}"
        return why


def _why_match_ends(now: _Rendered, then: _Rendered, at: int, tokens: int, characters: int) -> str:
    """`now` shares `at` characters with `then`, and `tokens`, or `characters`, with the cache."""
    if characters < at - _TOKEN_CHARACTERS:
        if tokens <= _FEW_TOKENS:
            return "nothing cached: what was sent before was not kept"
        return f"only {tokens:,} tokens were kept of what was sent before"
    # Past its last message, a prompt has only the opening of an answer.
    if not (old_place := then.place(at)):
        return "only new messages"
    if characters > at + _TOKEN_CHARACTERS:
        return f"read ahead to token {tokens:,}"
    new_place = now.place(at) or old_place
    if old_place[1] == _REASONING != new_place[1]:
        what = "where an earlier answer's reasoning was dropped"
    else:
        what = f"in {min(old_place, new_place)[1]}"
    return f"diverged at token {tokens:,}, {what}: {then.excerpt(at)} became {now.excerpt(at)}"


def _shared_length(left: str, right: str) -> int:
    ends = range(1, len(left) + 1)
    return bisect_left(ends, True, key=lambda end: not right.startswith(left[:end]))
