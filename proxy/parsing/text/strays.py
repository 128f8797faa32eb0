"""Tags in prose that frame nothing, and those that the prose only mentions.

A stray `</think>` is dropped from the answer, but the one in `end it with </think>` is text.
"""

import re
from typing import Literal

from proxy.formats import Format
from proxy.formats.rules import is_control, is_tag
from proxy.parsing.block.names import Toolbox
from proxy.parsing.source import SPACE, Reading, Source, markers
from proxy.parsing.text.prose import Prose
from proxy.parsing.values.scalars import QUOTES

_BEFORE_MENTION = frozenset(" \"'(*")
"""After one of these, a tag is part of a sentence, as in `end it with </think>`."""
_END_OF_BROKEN_CALL = ("}", "]", ")")
_LOOK_BEHIND = 8
"""How many characters before a closer are searched for such a bracket."""
_UNTIL_TAG = re.compile(r"[^<{]*")
_WORD = re.compile(r"[^\W_]*")
_OPENS_CALL = frozenset('<[]{("`')
_AFTER_WORD_OF_CALL = frozenset("_:=({[")
_QUOTES = (*QUOTES, "`")
_BEFORE_MENTIONED_CLOSER = re.compile(r"""([ (\[\u201c]|[\s(\[{=,:](["'`]|\*{1,2}))\Z""")
"""A space, or an opening bracket or quote."""
_MENTION_WINDOW = 80
"""How far before a closer of reasoning its opener is looked for, as in `<think>.*</think>`."""


def _tags(texts: tuple[str, ...]) -> frozenset[str]:
    return frozenset(filter(is_tag, map(str.strip, texts)))


class Strays:
    """Judges the tags in one turn's prose, and keeps pairs of them together.

    A closer of calls is dropped only if its opener was, which `in_wrapper` records. The scanner
    sets that too, after a block. A closer of reasoning stays if an opener stayed in the text before
    it, and `_unclosed_openers` counts those.
    """

    def __init__(self, source: Source, format: Format, toolbox: Toolbox) -> None:
        self._source = source
        self._toolbox = toolbox
        self._automaton = automaton = format.automaton
        self._opener_texts = [text.strip() for text in format.reasoning.openers]
        self._reasoning_openers = _tags(format.reasoning.openers)
        self._reasoning_closers = _tags(format.reasoning.closers)
        self._stops = frozenset(filter(is_tag, format.stops))
        self._structure = markers(automaton.openers, automaton.outer_closers, format.frames)
        self.texts = self._reasoning_openers | self._reasoning_closers | self._stops
        self.texts |= automaton.outer_openers | automaton.outer_closers
        """The markers to look at."""
        self.in_wrapper = False
        """Whether the last opener of calls was taken out of the text. Its closer then goes too."""
        self.has_late_closer = False
        """Whether a closer of reasoning has come that was dropped, or that ended a line."""
        self._unclosed_openers = 0

    def is_stray(self, marker: str) -> Reading[bool]:
        """Whether the one of `texts` at the cursor is to be dropped. The cursor ends behind it."""
        source, start = self._source, self._source.position
        before = source.before(start)
        mentioned = before in _BEFORE_MENTION and not is_control(marker)
        source.skip(marker)
        stray = yield from self._frames_nothing(marker, mentioned=mentioned)
        source.seek(start + len(marker))
        return stray

    def _frames_nothing(self, marker: str, *, mentioned: bool) -> Reading[bool]:
        if marker in self._reasoning_openers:
            self._unclosed_openers += 1
            return False
        if marker in self._reasoning_closers:
            if self._unclosed_openers:
                self._unclosed_openers -= 1
                return False
            ends_line = (yield from self._source.peek()) == "\n"
            yield from self._source.run(SPACE)
            stray = not mentioned or bool((yield from self._source.match(self._structure)))
            self.has_late_closer |= stray or ends_line
            return stray
        if mentioned:
            return False
        if marker in self._automaton.outer_openers:
            self.in_wrapper = yield from self._opens_nothing(marker)
            return self.in_wrapper
        if marker in self._automaton.outer_closers and self.in_wrapper:
            end = self._source.position - len(marker)
            before = self._source.before(end, _LOOK_BEHIND)
            return not before.rstrip().endswith(_END_OF_BROKEN_CALL)
        # A stop marker goes if the turn ends there, or more markup follows.
        following = yield from self._source.run(SPACE)
        is_last = not following or bool((yield from self._source.match(self._structure)))
        return marker in self._stops and is_last

    def _opens_nothing(self, opener: str) -> Reading[bool]:
        """Whether the end, its own closer or prose follows. A broken call keeps its opener."""
        source = self._source
        spaced = (yield from source.peek()) == " "
        if not (yield from source.run(SPACE)):
            return True
        if (yield from source.match(markers(self._automaton.outer_closers))):
            return True
        inside = self._automaton.start.markers[opener].target
        if not any(map(is_tag, inside.markers)) or inside.expects_name:
            return False  # a word may be the beginning of the call
        start = source.position
        yield from source.take(_UNTIL_TAG)
        if is_control(opener) and (yield from source.match(markers(inside.markers))):
            return True  # the call comes after the stray text
        source.seek(start)
        word = yield from source.take(_WORD)
        is_prose = (yield from source.peek()) not in (_AFTER_WORD_OF_CALL if word else _OPENS_CALL)
        is_call = word.startswith("function") or self._toolbox.resolve(word)[0]
        return is_prose and not is_call and (is_control(opener) or not spaced)

    def closes_reasoning(
        self, marker: str, reasoning: Prose, start: int, closers: frozenset[str]
    ) -> Reading[bool]:
        """Pass the closer at the cursor. Returns whether it ends the reasoning that began at `start`.

        Between two quotes it is only quoted. In mid-sentence or in code, it is if a plain one follows.
        """
        source, end = self._source, self._source.position + len(marker)
        standing = yield from self._pass_closer(
            marker, start, in_fence=bool(reasoning.fence), in_span=bool(reasoning.code_span)
        )
        if standing != "doubtful" or not source.can_replay:
            return standing != "quoted"
        while later := (yield from source.find(markers(closers))):
            if (yield from self._pass_closer(later, start)) == "plain":
                break
        source.seek(end)
        return not later

    def _pass_closer(
        self, marker: str, reasoning_start: int, *, in_fence: bool = False, in_span: bool = False
    ) -> Reading[Literal["plain", "doubtful", "quoted"]]:
        source = self._source
        # An opener at the very start is a doubled one, and no mention.
        start = max(source.position - _MENTION_WINDOW, reasoning_start + 1)
        line = source.slice(start, max(start, source.position)).rpartition("\n")[2]
        source.skip(marker)
        if in_fence:
            return "doubtful"
        has_opener = any(text in line.rpartition(marker)[2] for text in self._opener_texts)
        is_mention = in_span or has_opener or _BEFORE_MENTIONED_CLOSER.search(line)
        if not is_mention and not line.endswith(_QUOTES):
            return "plain"
        after = yield from source.peek()
        if after in _QUOTES and line.endswith(after):
            return "quoted"
        return "doubtful" if is_mention and after not in "\r\n" else "plain"
