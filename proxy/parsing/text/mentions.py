"""Whether a closer such as `</think>` ends the reasoning, or the reasoning only mentions it."""

import re
from dataclasses import dataclass
from typing import Literal

from proxy.parsing.source import Reading, Source, markers
from proxy.parsing.text.prose import Prose
from proxy.parsing.values.strings import QUOTES

_QUOTES = (*QUOTES, "`")
_BEFORE_MENTION = re.compile(r"""([ (\[\u201c]|[\s(\[{=,:](["'`]|\*{1,2}))\Z""")
"""A space, or an opening bracket or quote."""
_MENTION_WINDOW = 80
"""How far before a closer of reasoning its opener is looked for, as in `<think>.*</think>`."""


@dataclass(frozen=True, slots=True)
class CloserMentions:
    """Judges the closers in one stretch of reasoning, which begins at `start`."""

    source: Source
    start: int
    openers: tuple[str, ...]
    closers: frozenset[str]

    def closes_reasoning(self, marker: str, reasoning: Prose) -> Reading[bool]:
        """Pass the closer at the cursor, and say whether it is one or the reasoning only quotes it.

        Between two quotes it is quoted. In mid-sentence or in code, it is if a plain one follows.
        """
        source, end = self.source, self.source.position + len(marker)
        standing = yield from self._pass(
            marker, in_fence=bool(reasoning.fence), in_span=bool(reasoning.code_span)
        )
        if standing != "doubtful" or not source.can_replay:
            return standing != "quoted"
        while later := (yield from source.find(markers(self.closers))):
            if (yield from self._pass(later)) == "plain":
                break
        source.seek(end)
        return not later

    def _pass(
        self, marker: str, *, in_fence: bool = False, in_span: bool = False
    ) -> Reading[Literal["plain", "doubtful", "quoted"]]:
        source = self.source
        # An opener at the very start is a doubled one, and no mention.
        start = max(source.position - _MENTION_WINDOW, self.start + 1)
        line = source.slice(start, max(start, source.position)).rpartition("\n")[2]
        source.skip(marker)
        if in_fence:
            return "doubtful"
        has_opener = any(text.strip() in line.rpartition(marker)[2] for text in self.openers)
        is_mention = in_span or has_opener or _BEFORE_MENTION.search(line)
        if not is_mention and not line.endswith(_QUOTES):
            return "plain"
        after = yield from source.peek()
        if after in _QUOTES and line.endswith(after):
            return "quoted"
        return "doubtful" if is_mention and after not in "\r\n" else "plain"
