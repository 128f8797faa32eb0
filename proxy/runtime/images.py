"""From the image files in a request to images that one model can see."""

import threading
from dataclasses import replace
from itertools import count

from cachetools import LRUCache

from proxy.core.errors import ContextOverflowError, ImageError
from proxy.core.events import Repair
from proxy.core.images import Image
from proxy.core.request import Message, Request
from proxy.drivers import ModelInfo
from proxy.support.images import examine

MAX_CHECKED_BYTES = 64 << 20
_BYTES_PER_ENTRY, _BYTES_PER_TOKEN = 500, 40
_DECODERS = 2
"""How many images may be decoded at once. The largest takes several hundred megabytes."""
_MAX_COUNTED_TOKENS = 1 << 22
"""The most that the images of a prompt may take even if it is only counted, and is not run."""

_Outcome = Image | str
"""The image without its data, or why the model cannot be given it."""


class ImageReader:
    """Worker threads share it. The lock is not held while an image is decoded.

    A client sends its whole history on each turn, so `_checked` has the outcome for each recent file.
    """

    def __init__(self, info: ModelInfo) -> None:
        self._info = info
        self._checked: LRUCache[str, _Outcome] = LRUCache(MAX_CHECKED_BYTES, _size_of)
        self._lock = threading.Lock()
        self._decoders = threading.Semaphore(_DECODERS)

    def read(self, request: Request, *, only_counting: bool = False) -> Request:
        """The request in which each image has its size and its tokens, or has become a note.

        Once the images alone overflow the context, the request is refused and the rest are not decoded.
        With `only_counting` the request is not going to be run, so its prompt may be too long.
        """
        images = [image for message in request.messages for _, image in message.images]
        if not images:
            return request
        context_size, tokens = self._info.context_size, 0
        limit = max(context_size, _MAX_COUNTED_TOKENS) if only_counting else context_size
        outcomes: dict[str, _Outcome] = {}
        # The required ones come first, so that a refusal does not wait for the history's images.
        for image in sorted(images, key=lambda image: not image.origin.is_required):
            outcomes[image.digest] = outcome = self._outcome(image)
            if isinstance(outcome, Image):
                if (tokens := tokens + len(outcome.tokens)) > limit:
                    raise ContextOverflowError(tokens, context_size, exact=False)
            else:
                image.origin.check_optional(outcome)
        notes = list(request.notes)
        messages = tuple(_with_outcomes(each, outcomes, notes) for each in request.messages)
        return replace(request, messages=self._numbered(messages), notes=tuple(notes))

    def _numbered(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """For a projector that numbers images: the messages, in which each knows how many precede it."""
        image_tokens, numbers = self._info.image_tokens, count()
        if not (image_tokens and self._info.capabilities.numbers_images):
            return messages

        def as_next(image: Image) -> Image:
            number = next(numbers)
            tokens = image_tokens(image.digest, image.width, image.height, number)
            return replace(image, tokens=tokens, number=number)

        return tuple(
            replace(each, images=tuple((at, as_next(image)) for at, image in each.images))
            for each in messages
        )

    def _outcome(self, image: Image) -> _Outcome:
        if known := self._known(image.digest):
            return known
        with self._decoders:  # whoever we waited for may have had the same image
            outcome = self._known(image.digest) or self._check(image)
            with self._lock:
                self._checked[image.digest] = outcome
        return outcome

    def _known(self, digest: str) -> _Outcome | None:
        with self._lock:
            return self._checked.get(digest)

    def _check(self, image: Image) -> _Outcome:
        if not self._info.image_tokens:
            return "is no text, and this model was loaded without a vision projector"
        try:
            width, height, media_type, thumbnail = examine(image.data)
            tokens = self._info.image_tokens(image.digest, width, height, 0)
        except ImageError as error:
            return str(error)
        return Image(image.digest, width, height, media_type, b"", tokens, thumbnail)


def _with_outcomes(
    message: Message, outcomes: dict[str, _Outcome], reports: list[Repair]
) -> Message:
    """A note stands on a line of its own, except beside an image."""
    if not message.images:
        return message
    content, start, follows_note = "", 0, False
    images: list[tuple[int, Image]] = []
    for at, image in message.images:
        text, start = message.content[start:at], at
        content += "\n" * (follows_note and bool(text)) + text
        if isinstance(outcome := outcomes[image.digest], Image):
            images.append((len(content), replace(outcome, data=image.data)))
        else:
            note, report = image.origin.leave_out(f"it {outcome}")
            content += "\n" * (follows_note or bool(text)) + note
            reports.append(report)
        follows_note = isinstance(outcome, str)
    rest = message.content[start:]
    content += "\n" * (follows_note and bool(rest)) + rest
    return replace(message, content=content, images=tuple(images))


def _size_of(outcome: _Outcome) -> int:
    if isinstance(outcome, str):
        return _BYTES_PER_ENTRY
    return _BYTES_PER_ENTRY + len(outcome.thumbnail) + _BYTES_PER_TOKEN * len(outcome.tokens)
