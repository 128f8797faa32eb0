"""`--stable-prefix`: sentences that name the user's folders move to the end of the system text.

An agent's system text is the same in every project, except where it names a path. If that comes
early, all the text after it would be prefilled again in each new folder.
"""

import re
from dataclasses import replace

from proxy.core.request import Message, leading_system

_USER_PATH = re.compile(r"(?<![\w/.])(?:/home/|/Users/|/root/|[A-Za-z]:\\Users\\)\S")
_SENTENCE_END = re.compile(r"(?<=[.!?] )(?=[^\W\d])")
_HEADING = re.compile(r"#{1,6} ")
_STEP = re.compile(r"\s*(\d+[.)] |\|)")
"""A numbered step or a row of a table, whose place is a part of its meaning."""
_WORTHWHILE = 500
"""A sentence stays in its place unless this many characters follow it."""


def paths_last(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The messages, with one system message at the start if any sentence had to move."""
    lead = leading_system(messages)
    text = "\n\n".join(message.content for message in messages[:lead] if message.content)
    kept, moved = _split(text)
    if not moved:
        return messages
    content = "\n".join(kept).strip() + "\n\n" + "\n".join(moved)
    return (replace(messages[0], content=content), *messages[lead:])


def _split(text: str) -> tuple[list[str], list[str]]:
    """The lines that stay, and those that move. The heading over a moved sentence is repeated."""
    kept: list[str] = []
    moved: list[str] = []
    heading, in_code, left = "", False, len(text)
    for line in text.split("\n"):
        left -= len(line) + 1
        in_code ^= line.lstrip().startswith("```")
        if in_code or left < _WORTHWHILE or _STEP.match(line):
            kept.append(line)
        elif _HEADING.match(line):
            heading = line
            kept.append(line)
        elif _USER_PATH.search(line):
            sentences = _SENTENCE_END.split(line)
            moved += filter(None, [heading, "".join(filter(_USER_PATH.search, sentences)).rstrip()])
            if rest := "".join(s for s in sentences if not _USER_PATH.search(s)):
                kept.append(rest)
            heading = ""
        else:
            kept.append(line)
    return kept, moved
