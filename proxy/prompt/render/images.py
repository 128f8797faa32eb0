"""Carrying images through a template, which knows only text.

A template's own marker for an image is of no use, since the projector decides which tokens surround
the embeddings. So an image goes in as a word of its message's text, and comes out as a `Shown` segment.
"""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace

from proxy.core.errors import RequestError
from proxy.core.images import Image
from proxy.core.request import Message
from proxy.core.vocabulary import Markup, Prompt, Segment, Shown

_TAG_START = f"i{secrets.token_hex(8)}"
_FOLLOWS = "[image {} follows]"
_RESULT_IMAGES = "These are the images that the tool results above refer to."


def holds_image(text: str) -> bool:
    """Whether the text of a tagged message has an image's tag in it."""
    return _TAG_START in text


class ImageTags:
    """Owns the images of one rendering, on the thread that renders.

    Each has a tag, which is random, so that no text from a user or a tool can stand for an image.
    """

    def __init__(self) -> None:
        self._prefix = f"{_TAG_START}{secrets.token_hex(8)}n"
        self._images: dict[str, Image] = {}

    def tagged(self, message: Message) -> Message:
        """The message as text alone, with a tag in the place of each image."""
        if not message.images:
            return message
        content, start = "", 0
        for at, image in message.images:
            tag = f"{self._prefix}{len(self._images)}e"
            self._images[tag] = image
            content, start = content + message.content[start:at] + tag, at
        return replace(message, content=content + message.content[start:], images=())

    def out_of_results(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """The tagged messages, with the images of each run of results in a user message after it."""
        if not self._images:
            return messages
        result: list[Message] = []
        moved: list[str] = []

        def move(found: re.Match[str]) -> str:
            moved.append(found[0])
            return _FOLLOWS.format(len(moved))

        for message, following in zip(messages, [*messages[1:], None], strict=True):
            if message.role == "tool":
                message = replace(message, content=self._pattern.sub(move, message.content))
            result.append(message)
            if moved and not (following and following.role == "tool"):
                lines = (f"Image {number}: {tag}" for number, tag in enumerate(moved, 1))
                result.append(Message("user", "\n".join([_RESULT_IMAGES, *lines])))
                moved.clear()
        return tuple(result)

    def restore(self, prompt: Prompt) -> Prompt:
        """The prompt with an image in the place of each tag."""
        if not self._images:
            return prompt
        restored = Prompt(
            tuple(part for segment in prompt.segments for part in self._split(segment))
        )
        if self._prefix.lower() in restored.text.lower():
            raise RequestError("the chat template changes the text around an image", "messages")
        return restored

    @property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(rf"({self._prefix}\d+e)")

    def _split(self, segment: Segment) -> Iterator[Segment]:
        if not isinstance(segment, Markup):
            yield segment
            return
        for part in filter(None, self._pattern.split(segment.text)):
            image = self._images.get(part)
            yield Shown(image.label, image) if image else Markup(part)
