"""What becomes of the parts of a conversation that are not text, such as images and PDFs.

One that the model cannot take is refused only while the user can still take it back. Anywhere else it
becomes a note, since a client sends its history again and again, and a refusal would end the
conversation for good.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from io import StringIO
from typing import Any

from proxy.api.common.fields import Objects, Skips
from proxy.api.common.reminders import fold_reminders
from proxy.api.http.bodies import refuse
from proxy.core.errors import ImageError
from proxy.core.images import Image, Origin
from proxy.core.request import Message, Role
from proxy.support.base64_files import decode_file

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_FILE_PARTS = ("image", "image_url", "input_image", "file", "input_file", "document")
"""Any of these may hold an image."""
_NESTING_FIELDS = ("image_url", "file", "source")
"""Each of these is an object with the part's own fields, in one protocol or another."""
_SOURCE_FIELDS = ("image_url", "url", "file_data", "data", "base64", "image", "file_url")
_DOWNSIZING: tuple[object, ...] = (None, {}, {"oversized_image": "downsize"})
_URL = re.compile(r"\s*(?!data:)[a-z][a-z0-9+.-]{1,20}:", re.IGNORECASE)


@dataclass(frozen=True)
class Attachment(Origin):
    """A part that is not text."""

    fields: dict[str, Any] | None = field(default=None, repr=False)
    """The part's fields, with those of the objects in it. None if it cannot be an image."""

    @staticmethod
    def image(where: str, data: object) -> "Attachment":
        """An image that is no part, but only its base64 or its bytes."""
        return Attachment(where, fields={"data": data})

    def data(self) -> bytes:
        """The file that it holds. If it holds none, an `ImageError` says why."""
        if self.fields is None:
            raise ImageError(f"is of type {self.kind!r}, and this model takes only text and images")
        sources = (self.fields.get(name) for name in _SOURCE_FIELDS)
        source = next((each for each in sources if each and isinstance(each, str | bytes)), None)
        if isinstance(source, bytes):
            return source
        if source is None and self.fields.get("file_id"):
            raise ImageError("names a file id, but the server stores no files and needs base64")
        if source is None:
            raise ImageError("holds no data")
        if _URL.match(source):
            raise ImageError("is a URL, but the server fetches nothing and needs base64")
        try:
            return decode_file(source)
        except ValueError:
            raise ImageError("is not valid base64") from None

    def scaling_options(self) -> list[str]:
        """The names of its fields that ask for anything but the model's usual resolution."""
        fields = self.fields or {}
        asked = {
            "detail": fields.get("detail") in ("low", "original"),
            "transformations": fields.get("transformations") not in _DOWNSIZING,
        }
        return [name for name in asked if asked[name]]


def read_part(part: dict[str, Any], where: str) -> str | Attachment:
    kind = str(part.get("type", "text"))[:40]
    if kind not in _TEXT_PARTS:
        return _attachment(part, kind, where)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        refuse(f"{where}.text", "must be a string")
    return text


def _attachment(part: dict[str, Any], kind: str, where: str) -> Attachment:
    name = next((name for name in ("image", "audio") if name in kind), kind)
    if kind not in _FILE_PARTS:
        return Attachment(where, kind, name)
    fields = dict(part)
    for nested in map(part.get, _NESTING_FIELDS):
        fields |= nested if isinstance(nested, dict) else {}
    if kind == "document" and isinstance(source := part.get("source"), dict):
        # A document of text is taken, so it is the source that is at fault.
        return Attachment(f"{where}.source", str(source.get("type"))[:40], name, fields=fields)
    return Attachment(where, kind, name, fields=fields)


MAX_PER_MESSAGE = 100

_ONLY_TEXT = "this model reads only text"
_HOW_TO_SEE = (
    "for images, serve a GGUF model that has a vision projector (see --mmproj), with no --upstream"
)


class Attachments:
    """The attachments of one request while a worker thread translates it.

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
