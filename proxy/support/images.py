"""Reading image files, with Pillow."""

from io import BytesIO
from typing import NamedTuple

from PIL import Image, ImageOps

from proxy.core.errors import ImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class Pixels(NamedTuple):
    width: int
    height: int
    rgb: bytes
    """Three bytes for each pixel, row by row from the top."""


def decode(data: bytes) -> Pixels:
    """The picture as a viewer shows it."""
    try:
        picture = ImageOps.exif_transpose(Image.open(BytesIO(data), formats=_FORMATS)).convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"cannot be decoded: {error}") from None
    return Pixels(picture.width, picture.height, picture.tobytes())
