"""What becomes of the parts of a conversation that are not text, such as images and PDFs.

One that the model cannot take is refused only while the user can still take it back. Anywhere else it
becomes a note, since a client sends its history again and again, and a refusal would end the
conversation for good.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from proxy.api.common.fields import Objects
from proxy.api.common.parts import Attachment, read_part
from proxy.api.common.reminders import fold_reminders
from proxy.api.common.skips import Skips
from proxy.api.http.bodies import refuse
from proxy.core.request import Message, Role

_ONLY_TEXT = "this model reads only text"
_HOW_TO_SEE = (
    "for images, serve a GGUF model that has a vision projector (see --mmproj), with no --upstream"
)


class Attachments:
    """Owns the attachments of one request while a worker thread translates it.

    What becomes of one depends on the messages after it. So until `resolve`, a tag stands for it in
    its message's text. The tags are random, and no text of the client's can be taken for one.
    """

    def __init__(self, skips: Skips) -> None:
        self._skips = skips
        self._prefix = secrets.token_hex(12)
        self._tags = re.compile(rf"({self._prefix}\d+;)")
        self._tagged: dict[str, tuple[Attachment, Role]] = {}

    def text_of(
        self, content: str | Objects | None, where: str, sender: Role, *, first: int = 0
    ) -> str:
        """Content, which may be a list of parts, as one text.

        `first` is the index of the first part in the client's list, for errors and reports.
        """
        if not isinstance(content, list):
            return content or ""
        parts = (read_part(part, f"{where}[{index}]") for index, part in enumerate(content, first))
        return "\n".join(p if isinstance(p, str) else self.add(p, sender) for p in parts)

    def add(self, attachment: Attachment, sender: Role) -> str:
        """The text that stands for it. Only what a user or a tool has sent gets a tag."""
        if sender not in ("user", "tool"):
            return self._note(attachment)
        tag = f"{self._prefix}{len(self._tagged)};"
        self._tagged[tag] = attachment, sender
        return tag

    def resolve(self, messages: Iterable[Message]) -> tuple[Message, ...]:
        """The finished history: its reminders are folded, and no tag is left in it."""
        folded = fold_reminders(messages)
        if not self._tagged:
            return folded
        newest = _awaiting_answer(folded)
        return tuple(self._resolved(each, index == newest) for index, each in enumerate(folded))

    def _resolved(self, message: Message, may_refuse: bool) -> Message:
        def outcome(tag: re.Match[str]) -> str:
            attachment, sender = self._tagged[tag[0]]
            if may_refuse and sender == "user":
                what = f"is of type {attachment.kind!r}: {attachment.name} input is not supported"
                refuse(attachment.where, f"{what}, since {_ONLY_TEXT}; {_HOW_TO_SEE}")
            return self._note(attachment)

        return replace(message, content=self._tags.sub(outcome, message.content))

    def _note(self, attachment: Attachment) -> str:
        self._skips.input(attachment.where, attachment.kind)
        return f"[{attachment.name} left out: {_ONLY_TEXT}]"


def _awaiting_answer(messages: Sequence[Message]) -> int | None:
    """The index of the last user message, unless it is a part of the model's work with tools.

    It is that if a call or a result follows it. It is also if it follows a result with no answer in
    between, for that is where many clients put a tool's screenshot.
    """
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=None)
    if last is None:
        return None
    before = takewhile(lambda message: message.role != "assistant", reversed(messages[:last]))
    has_tools = any(each.calls or each.role == "tool" for each in (*before, *messages[last:]))
    return None if has_tools else last
