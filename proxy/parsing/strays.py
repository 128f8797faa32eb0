"""Markers in the answer's text that frame nothing. They are dropped, unless the text is about them."""

import re

from proxy.formats import Format
from proxy.formats.rules import is_control, is_tag
from proxy.parsing.names import Toolbox
from proxy.parsing.source import SPACE, Reading, Source, markers

_BEFORE_MENTION = frozenset(" \"'(*")
_END_OF_BROKEN_CALL = ("}", "]", ")")
_UNTIL_TAG = re.compile(r"[^<{]*")
_WORD = re.compile(r"[^\W_]*")
_OPENS_CALL = frozenset('<[]{("`')
_AFTER_WORD_OF_CALL = frozenset("_:=({[")


class Strays:
    """Owns what one answer's text has shown so far of its wrappers and quoted tags."""

    def __init__(self, source: Source, format: Format, toolbox: Toolbox) -> None:
        self._source = source
        self._toolbox = toolbox
        self._automaton = automaton = format.automaton
        self._think = frozenset(filter(is_tag, map(str.strip, format.reasoning.openers)))
        self._end_think = frozenset(filter(is_tag, map(str.strip, format.reasoning.closers)))
        self._stops = frozenset(filter(is_tag, format.stops))
        self._structure = markers(automaton.openers, automaton.outer_closers, format.frames)
        self.texts = self._think | self._end_think | self._stops
        self.texts |= automaton.outer_openers | automaton.outer_closers
        """The markers to look at."""
        self.in_wrapper = False
        """Whether the last opener of calls was taken out of the text. Its closer then goes too."""
        self._quoted_thoughts = 0

    def is_stray(self, marker: str) -> Reading[bool]:
        """At one of `texts`, outside code. The cursor ends behind it."""
        source, start = self._source, self._source.position
        before = source.slice(max(start - 1, 0), start)
        mentioned = before in _BEFORE_MENTION and not is_control(marker)
        source.skip(marker)
        stray = yield from self._judge(marker, mentioned=mentioned)
        source.seek(start + len(marker))
        return stray

    def _judge(self, marker: str, *, mentioned: bool) -> Reading[bool]:
        if marker in self._think:
            self._quoted_thoughts += 1
            return False
        if marker in self._end_think:
            if self._quoted_thoughts:
                self._quoted_thoughts -= 1
                return False
            yield from self._source.run(SPACE)
            return not mentioned or bool((yield from self._source.match(self._structure)))
        if mentioned:
            return False
        if marker in self._automaton.outer_openers:
            self.in_wrapper = yield from self._opens_nothing(marker)
            return self.in_wrapper
        if marker in self._automaton.outer_closers and self.in_wrapper:
            end = self._source.position - len(marker)
            return (
                not self._source.slice(max(end - 8, 0), end).rstrip().endswith(_END_OF_BROKEN_CALL)
            )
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
        if not any(map(is_tag, inside.markers)) or inside.names_next:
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
