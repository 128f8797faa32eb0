"""Message headers that the grammar does not list: spaced, doubled, unfinished or oddly addressed.

Some formats open reasoning and text with several parts, such as `<|channel|>final<|message|>`. A
damaged header is read part by part, and the parts that it has say what kind of message follows.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache

from proxy.formats import Format, builtin_formats
from proxy.formats.rules import Kind, Marker, Rule, is_control, is_tag
from proxy.parsing.block.names import NAME, Toolbox
from proxy.parsing.source import BLANK, SPACE, Reading, Source, markers

_PART = re.compile(r"<[^<>\s]+>|\w+=?")
_UNKNOWN_WORDS = re.compile(r"[^<\n]*")
_SENTENCE = re.compile(r"\w\W*\s\W*\w")
_LONGEST_UNKNOWN_WORDS = 32
_MOST_PARTS = 16
"""With `_LONGEST_UNKNOWN_WORDS`, this bounds how much text is held back as a possible header."""


class Header(Enum):
    """What follows a header."""

    REASONING = auto()
    TEXT = auto()
    TEXT_TO_USER = auto()
    """Text in which markup is only quoted."""
    NOTHING = auto()
    """The header only stands between messages."""


def _parts(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(part for text in texts for part in _PART.findall(text))


class Headers:
    """What the parts of one format's headers mean. A part is a tag, a word, or a `word=`."""

    def __init__(self, format: Format) -> None:
        self._format = format
        of_reasoning, of_text = format.reasoning.openers, format.text.openers
        between = (*format.frames, *format.reasoning.closers, *format.text.closers)
        self.exact = dict.fromkeys((text.lstrip() for text in between), Header.NOTHING)
        """The headers that the grammar lists."""
        self.exact |= {text.lstrip(): self._text_kind(text) for text in of_text}
        self.exact |= dict.fromkeys((text.lstrip() for text in of_reasoning), Header.REASONING)
        split = {text: tuple(_PART.findall(text)) for text in self.exact if is_control(text)}
        compound = {text: parts for text, parts in split.items() if len(parts) > 1}
        self._by_parts = {parts: self.exact[text] for text, parts in compound.items()}
        self._parts = _parts(compound)
        self._tags = frozenset(filter(is_tag, self._parts))
        self._recipient_marks = frozenset(part for part in self._parts if part.endswith("="))
        lasts = {
            split.get(texts[0].lstrip(), ("",))[-1] if texts else ""
            for texts in (of_reasoning, of_text)
        }
        self._last_part = lasts.pop() if len(lasts) == 1 else ""
        """The tag between any header and its message, if the format has one."""
        self._reasoning_parts = (
            _parts(of_reasoning[:1]) - _parts((*of_text, *between))
        ) & self._parts
        self._answer_parts = _parts(of_text[:1]) - _parts(of_reasoning[:1])
        """The parts that tell the answer from reasoning, as `_reasoning_parts` do the reverse."""
        self._channels = self._parts - self._tags - self._recipient_marks - _parts(format.frames)
        nodes = format.nodes(Rule("start"))
        in_rules = {node.text for node in nodes if isinstance(node, Marker)}
        self._call_markers = frozenset(in_rules - self._parts - self.exact.keys())
        """The markers that only a call has."""
        self.starts = frozenset(parts[0] for parts in compound.values())
        """The parts with which a listed header begins."""
        self.beginnings = markers(self._parts if self._last_part else self.starts)
        """Between messages, a header may also have lost its first parts."""
        self.breaks = frozenset(split) - {self._last_part}
        """The listed headers that end any open message, since no text would hold them by chance."""
        self.borrowed = {
            other.reasoning.openers[0]: other.reasoning.closers
            for other in builtin_formats().values()
            if any("think" in text.lower() for text in other.reasoning.openers[:1])
            if other.reasoning.openers[0] not in self.exact
        }
        """Other families' openers of reasoning, each with its closers."""
        self.lone_word = next(
            (w for w in self._reasoning_parts if not self._last_part and not is_tag(w)), ""
        )
        """The word of an opener such as `<|channel>thought`, which a model may write without its tag."""

    def read(self, source: Source, toolbox: Toolbox, *, whole: bool) -> Reading[Header | None]:
        """Pass the header at the cursor. A call's header is left for the reader of calls.

        With `whole`, a header that lacks its last part is no header.
        """
        start = source.position
        header = yield from self._read(source, toolbox, whole=whole)
        if header is None:
            source.seek(start)
        return header

    def _read(self, source: Source, toolbox: Toolbox, *, whole: bool) -> Reading[Header | None]:
        """Collect parts until one ends the header, or shows that it is a call's or none at all."""
        parts: list[str] = []
        to_unknown = False
        """Whether the message is addressed to someone whom the grammar does not know."""
        frames = markers(self._format.frames)
        fallback_end = (source.position, 0)
        """Where the header ends if its last part never comes, and how many parts it then has."""
        for _ in range(_MOST_PARTS):
            yield from source.run(SPACE if parts and parts[-1] in self._tags else BLANK)
            part = yield from source.match(
                markers(self._parts, self._call_markers, self._format.frames)
            )
            if part in self._call_markers and (is_tag(part) or to_unknown):
                return None
            if part in self._format.frames:
                break
            if part not in self._parts:
                words = (
                    (yield from self._unknown_words(source)) if parts and self._last_part else ""
                )
                if not words:
                    break
                if toolbox.resolve(words)[0]:
                    return None
                # An unknown channel with no message, such as `<|channel|>note<|end|>`, is dropped.
                is_noise = self._channels.isdisjoint(parts) and not _SENTENCE.search(words)
                if is_noise and not to_unknown and (yield from source.match(frames)):
                    return None if whole else Header.NOTHING
                continue
            source.skip(part)
            if part in self._recipient_marks:
                name = yield from self._recipient(source, toolbox)
                if not name:
                    return None
                to_unknown |= name not in self._channels and name not in self._parts
                parts += [part, name]
            elif parts[-1:] != [part]:
                parts.append(part)
            if part == self._last_part:
                if to_unknown:  # with arguments, it is a call to an undeclared tool
                    return None if (yield from self._arguments_follow(source)) else Header.REASONING
                return self._kind(parts)
            # A known word that no tag announces, such as `json`, may already be the message.
            after_tag = len(parts) == 1 or parts[-2] in self._tags
            is_header_part = after_tag or part in self._tags or "=" in part
            if is_header_part and len(parts) - fallback_end[1] <= 2:
                fallback_end = (source.position, len(parts))
            if tuple(parts) in self._by_parts:
                return self._kind(parts)
        parts = parts[: fallback_end[1]]
        if whole or to_unknown or self._tags.isdisjoint(parts):
            return None
        source.seek(fallback_end[0])
        return self._kind(parts)

    def _unknown_words(self, source: Source) -> Reading[str]:
        """A few unknown words, if more of the header follows them."""
        start = source.position
        words = yield from source.take(_UNKNOWN_WORDS, _LONGEST_UNKNOWN_WORDS)
        for mark in self._recipient_marks:
            words = words.partition(mark)[0]
        source.seek(start + len(words))
        following = markers(self._tags, self._recipient_marks, self._format.frames)
        return words.strip() if (yield from source.match(following)) else ""

    def _recipient(self, source: Source, toolbox: Toolbox) -> Reading[str]:
        """The name at the cursor, unless it may be a tool's."""
        yield from source.run(BLANK)
        if (yield from source.match(markers(self._call_markers))).endswith("."):
            return ""
        name = yield from source.take(NAME)
        is_tool = name not in self._parts and toolbox.resolve(name)[0] is not None
        return name if name.isidentifier() and not is_tool else ""

    def _arguments_follow(self, source: Source) -> Reading[bool]:
        """Whether the message at the cursor begins as the body of a call does."""
        start = source.position
        first = yield from source.run(SPACE)
        opener = yield from source.match(markers(filter(is_tag, self._call_markers)))
        source.seek(start)
        takes_json = Kind.ARGUMENTS in self._format.kinds(Rule("call"))
        return bool(opener) or (takes_json and first in ("{", ""))

    def _kind(self, parts: list[str]) -> Header:
        """What a header with these parts opens. Of two channels, the later one decides."""
        if listed := self._by_parts.get(tuple(parts)):
            return listed
        deciding = [
            part for part in parts if part in self._reasoning_parts or part in self._answer_parts
        ]
        if deciding and deciding[-1] in self._reasoning_parts:
            return Header.REASONING
        return self._text_kind("".join(parts))

    def _text_kind(self, header: str) -> Header:
        to_user = any(mark.strip() in header for mark in self._format.to_user)
        return Header.TEXT_TO_USER if to_user else Header.TEXT


headers_of = lru_cache(maxsize=64)(Headers)
