"""GGUF files on disk: finding them, checking their parts, and staging a new one."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from proxy.core.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
_DEEPEST = 3
"""How many folders deep to search. That reaches a quantisation's folder in the hub's cache, and keeps
the search short if the user names a large folder such as their home."""
_NEARLY_FULL = 16 << 20


class DiskFullError(ModelError):
    """A download or a conversion has no room."""

    def __init__(self, folder: Path, detail: str = "") -> None:
        super().__init__(
            f"the disk that holds {folder} is full: no space is left{detail}; "
            "free some, as with `models rm`, and try again"
        )


def is_gguf(name: str) -> bool:
    """Say whether this names a GGUF file. macOS leaves hidden `._` files that only look like one."""
    return name.lower().endswith(".gguf") and not name.rpartition("/")[2].startswith("._")


def files_under(folder: Path) -> list[str]:
    """List the files of a folder and its visible subfolders, named as the hub would name them."""
    os.scandir(folder).close()  # raises if it is unreadable, which `os.walk` would hide
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        place = Path(parent).relative_to(folder)
        deeper = len(place.parts) < _DEEPEST
        folders[:] = [name for name in folders if deeper and not name.startswith(".")]
        names += [(place / name).as_posix() for name in files]
    return sorted(names)


def part_names(name: str) -> list[str]:
    """Every part of the model that the file `name` belongs to."""
    found = _PART.search(name)
    if not found:
        return [name]
    stem, count = name[: found.start()], int(found[2])
    names = [f"{stem}-{part:05}-of-{found[2]}.gguf" for part in range(1, count + 1)]
    return names or [name]


def check_gguf(path: Path) -> Path:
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


def display_name(path: PurePath) -> str:
    return _PART.sub("", path.name).removesuffix(".gguf")


def size_of(files: Iterable[Path]) -> int:
    """Add up the files' bytes. Several links to one file count once."""
    sizes = {}
    for file in files:
        with suppress(OSError):  # a running server may have just deleted it
            status = file.stat()
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def real_place(path: Path) -> Path:
    """Resolve the links among the path's folders. If the file itself is a link, that stays."""
    return path.parent.resolve() / path.name


def check_room(folder: Path, size: int) -> None:
    """Fail now, and not after an hour of downloading, if `size` more bytes cannot fit."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # some network file systems report no sizes
        raise DiskFullError(folder, f" for {size >> 20:,} MiB, with {usage.free >> 20:,} MiB free")


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A temporary folder in which to make `target`, so that a half-written file is never served."""
    folder = target.with_suffix(".partial")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    except (OSError, ModelError):
        # Neither numpy nor llama.cpp says why a write has failed.
        if shutil.disk_usage(folder).free < _NEARLY_FULL:
            raise DiskFullError(folder.parent) from None
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)
