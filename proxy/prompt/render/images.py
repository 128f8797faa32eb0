"""Carrying images through a template, which knows only text.

A template's own marker for an image is of no use, since the projector decides which tokens surround
the embeddings. So an image goes in as a word of its message's text, and comes out as a `Shown` segment.
"""

import secrets
from dataclasses import replace

from proxy.core.errors import RequestError
from proxy.core.images import Image
from proxy.core.request import Message
from proxy.core.vocabulary import Markup, Prompt, Segment, Shown
from proxy.prompt.render.escaping import Tags

IMAGE_TAG = f"i{secrets.token_hex(8)}"
"""How the tag of each image begins."""
_FOLLOWS = "[image {} follows]"
_RESULT_IMAGES = "These are the images that the tool results above refer to."


def tag_images(message: Message, tags: Tags[Image]) -> Message:
    """The message as text alone, with a tag in the place of each image."""
    if not message.images:
        return message
    content, start = "", 0
    for at, image in message.images:
        content, start = content + message.content[start:at] + tags.add(image), at
    return replace(message, content=content + message.content[start:], images=())


def move_out_of_results(messages: tuple[Message, ...], tags: Tags[Image]) -> tuple[Message, ...]:
    """The tagged messages, with the images of each run of results in a user message after it."""
    result: list[Message] = []
    moved: list[str] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.role == "tool":
            parts = tags.split(message.content)
            for index in range(1, len(parts), 2):
                moved.append(parts[index])
                parts[index] = _FOLLOWS.format(len(moved))
            message = replace(message, content="".join(parts))
        result.append(message)
        if moved and not (following and following.role == "tool"):
            lines = (f"Image {number}: {tag}" for number, tag in enumerate(moved, 1))
            result.append(Message("user", "\n".join([_RESULT_IMAGES, *lines])))
            moved.clear()
    return tuple(result)


def restore_images(prompt: Prompt, tags: Tags[Image]) -> Prompt:
    """The prompt with an image in the place of each tag."""
    segments: list[Segment] = []
    for segment in prompt.segments:
        if not isinstance(segment, Markup):
            segments.append(segment)
            continue
        for part in filter(None, tags.split(segment.text)):
            image = tags.values.get(part)
            segments.append(Shown(image.label, image) if image else Markup(part))
    restored = Prompt(tuple(segments))
    if tags.prefix.lower() in restored.text.lower():
        raise RequestError("the chat template changes the text around an image", "messages")
    return restored
