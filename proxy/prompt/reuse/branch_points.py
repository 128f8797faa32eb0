"""Where a much later prompt is likely to diverge from this one, so that a checkpoint there pays.

The engine sees only tokens, and takes checkpoints at the last messages and at intervals. These
further places follow from what the messages are:

- A new conversation has the same tools, and the same system text up to a path, a date or the
  project's own instructions at its end. Its first messages differ from their start, or in a
  question after a long text.
- Once the user speaks again, a thinking template drops the reasoning of the present task, from the
  first answer after the last user message on.
- After a prefetch, the client may send the last answer back changed.
"""

import re
from array import array
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

import numpy as np

from proxy.core.request import Message, leading_system
from proxy.core.vocabulary import Vocabulary
from proxy.prompt.render.history import system_text
from proxy.prompt.render.renderer import Renderer
from proxy.prompt.reuse.canonical import utf8
from proxy.prompt.template.delimiters import message_headers

_VOLATILE = re.compile(
    rb"(?<![\w./:<-])(?:~|/[\w.-]+|[A-Za-z]:)[/\\][\w.-]"  # an absolute path
    rb"|(?:\w+,? ){0,3}\b20\d\d\b"  # a year, with the day and the month that may precede it
)
_MAX_VOLATILE = 3
_MAX_OPENING_MESSAGES = 3
_BEFORE_END = 512
"""A long text gets a branch point this many tokens before its end."""
_MIN_GAIN = 256
"""A guessed branch point is dropped if another lies at most this many tokens before it."""
_EMBEDDING = b"\0"
"""What stands for each embedding of an image in the prompt's text."""
_SAMPLE = 60
"""A message is found in the prompt by this many characters at each of its ends."""


class BranchPointFinder:
    """Finds the branch points in the prompts of one template and vocabulary."""

    def __init__(self, renderer: Renderer, vocabulary: Vocabulary) -> None:
        self._pieces = np.array([*vocabulary.pieces, _EMBEDDING], object)
        self._sizes = np.array([len(piece) for piece in self._pieces])
        self._user_header, self._answer_header = map(utf8, message_headers(renderer))
        controls = utf8(vocabulary.control_pattern.pattern)
        self._control = re.compile(controls)
        self._after_message = re.compile(rb"\n\n|\s*(?:" + controls + rb")")

    def find(self, messages: Sequence[Message], tokens: Sequence[int]) -> frozenset[int]:
        """The branch points, as lengths of `tokens`, which are the prompt for `messages`."""
        indexes = np.maximum(array("i", tokens), -1)
        text, ends = b"".join(self._pieces[indexes].tolist()), self._sizes[indexes].cumsum().data
        later = messages[leading_system(messages) :]
        opening = takewhile(lambda message: message.role != "assistant", later)
        texts = [
            system_text(messages),
            *(m.content for m in islice(opening, _MAX_OPENING_MESSAGES)),
        ]

        points = {bisect(ends, at) for at in self._in_last_task(text, messages)}
        for index, content in enumerate(texts):
            if span := next(self._spans(text, content), None):
                start, end = (bisect(ends, at) for at in span)
                if index or start > _MIN_GAIN:  # the system text may follow the tools
                    points.add(start)
                found = self._volatile(text, *span) if index == 0 else ()
                volatile = _apart((bisect(ends, each.start()) for each in found), start)
                points.update(islice(volatile, _MAX_VOLATILE))
                late = end - _BEFORE_END
                if late > start and not any(0 <= late - at <= _MIN_GAIN for at in points):
                    points.add(late)
        return frozenset(point for point in points if point > 0)

    def _volatile(self, text: bytes, start: int, end: int) -> Iterator[re.Match[bytes]]:
        """The search runs on to the end of the message, where `--stable-prefix` moves paths."""
        closer = self._control.search(text, end)
        return _VOLATILE.finditer(text, start, closer.start() if closer else end)

    def _in_last_task(self, text: bytes, messages: Sequence[Message]) -> list[int]:
        """The offset of the last answer if the messages end with it, or else of the task's first."""
        if messages and messages[-1].role == "assistant":
            return [start for start, _ in self._spans(text, messages[-1].content)][-1:]
        asked = next((each.content for each in reversed(messages) if each.role == "user"), "")
        spans = list(self._spans(text, asked))
        # A later result may repeat the user's words, and the user's message may have been merged.
        spans = [span for span in spans if text.endswith(self._user_header, 0, span[0])] or spans
        headers = (text.find(self._answer_header, end) for _, end in spans)
        return [at + len(self._answer_header) for at in headers if at >= 0][-1:]

    def _spans(self, text: bytes, content: str) -> Iterator[tuple[int, int]]:
        """Each place where a message with this content may be. Rendering may have shortened it."""
        content = content.strip()
        head, tail = utf8(content[:_SAMPLE]), utf8(content[-_SAMPLE:])
        for found in re.finditer(re.escape(head), text) if content else ():
            if len(content) <= _SAMPLE:  # so short a text may also occur within another
                if self._after_message.match(text, found.end()):
                    yield found.span()
            elif (end := text.find(tail, found.start() + (len(content) - _SAMPLE) // 2)) >= 0:
                yield found.start(), end + len(tail)


def _apart(points: Iterator[int], start: int) -> Iterator[int]:
    """The ascending `points`, without those that lie shortly after `start` or after one another."""
    for point in points:
        if point > start + _MIN_GAIN:
            yield (start := point)
