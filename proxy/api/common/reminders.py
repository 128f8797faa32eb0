"""Text that an agent client adds after a tool's result, such as a `<system-reminder>`.

It arrives as a user message, but no user wrote it. A template would take it for the start of a new
task and drop all reasoning so far, so the model would lose its train of thought, and the cache its
prefix. It is therefore added to the result.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from proxy.core.request import Message

_REMINDER = re.compile(
    r"\s*<(system[-_]reminder|environment_context|environment_details)>"
    r"(?!\s*The user sent ).*?</\1>\s*",
    re.DOTALL,
)
"""Claude Code also wraps what the user types while it works. That does start a new task."""


def fold_reminders(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The messages, with each reminder that follows a result added to the message before it."""
    groups: list[list[Message]] = []
    after_result = False
    for message in messages:
        if after_result and message.role in ("user", "system") and _is_reminder(message.content):
            groups[-1].append(message)
        else:
            groups.append([message])
            after_result = message.role == "tool" or (after_result and message.role == "system")
    return tuple(
        replace(group[0], content="\n\n".join(m.content for m in group)) if group[1:] else group[0]
        for group in groups
    )


def _is_reminder(text: str) -> bool:
    """Whether it holds reminders and nothing else."""
    at = 0
    while found := _REMINDER.match(text, at):
        at = found.end()
    return 0 < at == len(text)
