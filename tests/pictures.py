"""Image files that the tests draw for themselves."""

import random
import struct
import zlib
from io import BytesIO

from PIL import Image


def saved(picture, format="PNG", **options):
    file = BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def plain(width=32, height=16, colour="red", format="PNG"):
    return saved(Image.new("RGB", (width, height), colour), format)


def speckled(width, height, seed=0):
    """A picture that no format can compress."""
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(3 * width * height)
    )


def claiming(width, height):
    """A tiny PNG file whose header gives these sides."""
    file = plain()
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
