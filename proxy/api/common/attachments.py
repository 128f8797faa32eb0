"""What becomes of the parts of a conversation that are not text, such as images and PDFs.

One that the model cannot take is refused only while the user can still take it back. Anywhere else it
becomes a note, since a client sends its history again and again, and a refusal would end the
conversation for good.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from io import StringIO

from proxy.api.common.fields import Objects
from proxy.api.common.parts import Attachment, read_part
from proxy.api.common.reminders import fold_reminders
from proxy.api.common.skips import Skips
from proxy.core.errors import ImageError
from proxy.core.images import Image, Origin
from proxy.core.request import Message, Role

MAX_PER_MESSAGE = 100

_ONLY_TEXT = "this model reads only text"
_HOW_TO_SEE = (
    "for images, serve a GGUF model that has a vision projector (see --mmproj), with no --upstream"
)


class Attachments:
    """Owns the attachments of one request while a worker thread translates it.

    What becomes of one depends on the messages after it. So until `resolve`, a tag stands for it in
    its message's text. The tags are random, and no text of the client's can be taken for one. `_gap`
    is the tag between an attachment and the next part: a line break beside a note, and nothing beside
    an image, as in llama-server. The model itself decodes the images later.
    """

    def __init__(self, skips: Skips, takes_images: bool) -> None:
        self._skips = skips
        self._takes_images = takes_images
        self._prefix = secrets.token_hex(12)
        self._gap = f"{self._prefix};"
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
        return self.joined(p if isinstance(p, str) else self.add(p, sender) for p in parts)

    def joined(self, texts: Iterable[str]) -> str:
        """The texts of a message's parts, each on a line of its own."""
        pieces: list[str] = []
        for text in texts:
            if pieces:
                has_tag = self._tagged and (
                    self._ends_in_tag(pieces[-1]) or text.startswith(self._prefix)
                )
                pieces.append(self._gap if has_tag else "\n")
            pieces.append(text)
        return "".join(pieces)

    def add(self, attachment: Attachment, sender: Role) -> str:
        """The text that stands for it. Only what a user or a tool has sent gets a tag."""
        if sender not in ("user", "tool"):
            return self.note(attachment, "only a user's message or a tool's result can show one")
        tag = f"{self._prefix}{len(self._tagged)};"
        self._tagged[tag] = attachment, sender
        return tag

    def note(self, attachment: Attachment, why: str) -> str:
        """Report that it is left out, and give the words that the model reads in its place."""
        note, report = attachment.leave_out(why if self._takes_images else _ONLY_TEXT)
        self._skips.repairs.append(report)
        return note

    def resolve(self, messages: Iterable[Message]) -> tuple[Message, ...]:
        """The finished history: its reminders are folded, and no tag is left in it."""
        folded = fold_reminders(messages)
        if not self._tagged:
            return folded
        new = _awaiting_answer(folded)
        return tuple(self._resolved(each, may_refuse=at in new) for at, each in enumerate(folded))

    def _ends_in_tag(self, text: str) -> bool:
        start = text.rfind(self._prefix)
        return start >= 0 and text[start:] in self._tagged

    def _resolved(self, message: Message, *, may_refuse: bool) -> Message:
        if self._prefix not in message.content:
            return message
        pieces = [each for each in re.split(rf"({self._prefix}\d*;)", message.content) if each]
        count = sum(piece in self._tagged for piece in pieces)
        outcomes = [
            self._outcome(piece, count, may_refuse) if piece in self._tagged else piece
            for piece in pieces
        ]
        content, images = StringIO(), []
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Image):
                images.append((content.tell(), outcome))
            elif outcome != self._gap:
                content.write(outcome)
            elif not any(
                isinstance(each, Image) for each in outcomes[max(index - 1, 0) : index + 2]
            ):
                content.write("\n")
        return replace(message, content=content.getvalue(), images=tuple(images))

    def _outcome(self, tag: str, count: int, may_refuse: bool) -> Image | str:
        """The image, or its note. Its message has `count` attachments."""
        attachment, sender = self._tagged[tag]
        attachment = replace(attachment, is_required=may_refuse and sender == "user")
        try:
            return self._image(attachment, count)
        except ImageError as error:
            attachment.check_optional(str(error))
            return self.note(attachment, f"it {error}")

    def _image(self, attachment: Attachment, count: int) -> Image:
        if not self._takes_images:
            what = f"is of type {attachment.kind!r}: {attachment.name} input is not supported"
            raise ImageError(f"{what}, since {_ONLY_TEXT}; {_HOW_TO_SEE}")
        if count > MAX_PER_MESSAGE:
            # None of them is shown, or a message that was refused would now overflow the context.
            raise ImageError(
                f"is one of {count} in its message, and the limit is {MAX_PER_MESSAGE}"
            )
        data = attachment.data()
        for name in attachment.scaling_options():
            self._skips.field(f"{attachment.where}: {name}", "the projector scales every image")
        origin = Origin(attachment.where, attachment.kind, attachment.name, attachment.is_required)
        return Image(hashlib.sha256(data).hexdigest(), data=data, origin=origin)


def _awaiting_answer(messages: Sequence[Message]) -> range:
    """The last user message and all since the answer before it, unless the model is using tools.

    It is doing that if a call or a result follows them. It is also if they follow a result with no
    answer in between, for that is where many clients put a tool's screenshot.
    """
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=-1)
    spoken = (i for i in range(last) if messages[i].content.strip() or messages[i].calls)
    answers = (i for i in spoken if messages[i].role == "assistant")
    first = max(answers, default=-1) + 1
    has_tools = any(each.calls or each.role == "tool" for each in messages[first:])
    return range(0) if has_tools else range(first, last + 1)
