"""An image that a model is to see, and how it stands among a prompt's tokens.

The projector turns an image into one or more *chunks* of embeddings, such as a chunk for each tile. Each
embedding takes a cell of the KV cache, as a token does. In a list of tokens it is a negative number,
which is drawn from the image's hash. So whatever counts or compares tokens also counts and compares
images, and two images differ from their first embedding on.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from proxy.core.errors import RequestError
from proxy.core.events import Repair, skipped_input

_REFUSAL_ENDINGS = {"image": " (could not process image)", "document": " (could not process PDF)"}
"""Do not reword these: Claude Code looks for them, and then drops the attachment. Otherwise it adds the
user's next words to the refused message, which is then refused for ever."""


@dataclass(frozen=True)
class Origin:
    """The part of a request that holds a file. `where` is its place, and `kind` its `type`."""

    where: str = ""
    kind: str = "image"
    name: str = "image"
    """What a note calls it."""
    is_required: bool = False
    """Whether the request is refused if the model cannot take the file."""

    def leave_out(self, why: str) -> tuple[str, Repair]:
        """The note that the model reads in its place, and the report for the client."""
        return f"[{self.name} left out: {why}]", skipped_input(self.where, self.kind, why)

    def check_optional(self, fault: str) -> None:
        """`fault` has no subject, as in "is not valid base64"."""
        if self.is_required:
            ending = _REFUSAL_ENDINGS.get(self.name, "")
            raise RequestError(f"{self.where} {fault}{ending}", self.where)


@dataclass(frozen=True)
class Image:
    """An image file of a request. The model that checks it adds its size, tokens and thumbnail."""

    digest: str
    """The SHA-256 of `data`, in hexadecimal."""
    width: int = 0
    """In pixels, once it is upright and, if it was huge, scaled down. So is `height`."""
    height: int = 0
    media_type: str = field(default="", repr=False)
    data: bytes = field(default=b"", repr=False, compare=False)
    tokens: tuple[int, ...] = field(default=(), repr=False, compare=False)
    """Its embeddings, with the real tokens that the model expects around and between its chunks."""
    thumbnail: bytes = field(default=b"", repr=False, compare=False)
    """A small JPEG file of it, for the inspector."""
    number: int = 0
    """How many images precede it in the prompt. It stays 0 unless the projector numbers them."""
    origin: Origin = field(default=Origin(), repr=False, compare=False)

    @property
    def label(self) -> str:
        """What stands for it where a prompt is shown as text."""
        return f"[image {self.width}x{self.height} {self.digest[:16]}]"


def without_embeddings(tokens: Iterable[int]) -> list[int]:
    """Only the tokens that are in the vocabulary."""
    return [token for token in tokens if token >= 0]
