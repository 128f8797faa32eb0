"""GGUF files on disk: whole ones, split ones, and how one comes into being."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from proxy.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Every part of the model that the file `name` belongs to."""
    found = _PART.search(name)
    if not found:
        return [name]
    stem, count = name[: found.start()], int(found[2])
    names = [f"{stem}-{part:05}-of-{found[2]}.gguf" for part in range(1, count + 1)]
    return names or [name]


def checked(path: Path) -> Path:
    """The file that llama.cpp opens, once every part is there and is a GGUF file."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    for part in parts:
        try:
            with part.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            raise ModelError(f"cannot read the model file {part}: {error.strerror}") from None
        if magic != b"GGUF":
            raise ModelError(f"{part} is not a GGUF file, or is damaged")
    return parts[0]


def display_name(path: Path) -> str:
    return _PART.sub("", path.name).removesuffix(".gguf")


@contextmanager
def workshop(target: Path) -> Iterator[Path]:
    """A folder in which to make `target`. Nothing in it is ever taken for a model."""
    folder = target.with_suffix(".partial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
