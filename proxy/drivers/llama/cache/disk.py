"""Blocks on disk, so that they survive a restart. Nothing here can fail a request.

A file is one block: a header, its span's tokens, and llama.cpp's state. It is a cache, so a file that
is damaged, or from another model or engine, is ignored. A file's modification time is its last use.
"""

import contextlib
import logging
import os
import shutil
import struct
import tempfile
import time
import zlib
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from proxy.drivers.llama.backend import State
from proxy.drivers.llama.cache.blocks import Block

FOLDER = "prompts"
"""Its name under `--cache-dir`."""

_log = logging.getLogger(__name__)
_MAGIC = b"tcproxy2"
_HEADER = struct.Struct("<8s32sIIIQ")
"""`_MAGIC`, the block's parent, start and end, the number of its tokens, and the state's checksum."""
_MAX_TOKENS = 1 << 20
"""Bounds what a damaged header can make us read into memory."""
_SUFFIXES = (".state", ".turns", ".partial")
_MAX_FILES = 20_000
"""The header of each is read at the start."""
_FREE_BYTES = 2 << 30
"""The disk keeps this much free, or half of what it would have without the cache if that is less."""
_STALE_SECONDS = 600
"""An unfinished file of this age was left by a crash. A newer one may be another server's."""
_LISTING_SECONDS = 1.0
"""A listing of the folder is trusted for this long, or a hundred times as long as it took."""
_MAX_JOURNAL_BYTES = 16 << 20
_JOURNAL_SHARE = 16
"""The journal takes at most one part in this many of the folder's limit."""


class _File(NamedTuple):
    used: int
    size: int


class DiskStore:
    """This model's files in the cache folder: its `journal`, and its blocks.

    Other servers may share the folder, so a listed file may be gone by the time that it is wanted. A
    file gets its final name only when it is complete. Any thread may call `has` and `read`. After
    `stored_blocks`, one thread calls all else.
    """

    def __init__(self, folder: Path, key: str, limit: int) -> None:
        """`key` stands for the model and the engine. `limit` is in bytes, for the whole folder."""
        self.key = key
        self.limit = limit
        self.journal = Journal(folder / f"{key}.turns", limit)
        self._folder = folder
        self._files: dict[str, _File] = {}
        """All that count towards the limit, whichever model wrote them."""
        self._listed_until = 0.0
        self._warned = False

    def stored_blocks(self) -> list[Block]:
        """Those that earlier runs left, without their data."""
        with contextlib.suppress(OSError):
            self._make_room(0)
        blocks = []
        for name, file in list(self._files.items()):
            if name.startswith(f"{self.key}-") and name.endswith(".state"):
                try:
                    with (self._folder / name).open("rb") as opened:
                        blocks.append(self._read_header(opened, name)[0])
                    blocks[-1].used = file.used + blocks[-1].end
                except (OSError, ValueError, struct.error):
                    self._delete(name)
        return blocks

    def has(self, block: Block) -> bool:
        return self._name(block) in self._files

    def read(self, block: Block, buffer: State) -> bool:
        """Fill `buffer` with the block's data. False if the file is no longer there, or not whole."""
        name = self._name(block)
        try:
            with (self._folder / name).open("rb") as file:
                checksum = self._read_header(file, name)[1]
                if file.readinto(buffer.data) != block.size or _checksum(buffer) != checksum:
                    raise ValueError("its checksum is wrong")
        except (OSError, ValueError, struct.error) as error:
            _log.info("ignoring the cache file %s: %s", name, error)
            return False
        return True

    def write(self, block: Block, data: State) -> None:
        """Only files that were used before the block are deleted to make room for it."""
        fields = (block.parent, block.start, block.end, len(block.tokens), _checksum(data))
        header = _HEADER.pack(_MAGIC, *fields) + block.tokens.tobytes()
        file = _File(_last_use(block), len(header) + len(data))
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._make_room(file.size, file.used):
                self._create(self._name(block), [header, data.data], file.used)
                self._files[self._name(block)] = file
        except OSError as error:
            self._warn(error)

    def touch(self, blocks: Iterable[Block]) -> None:
        """Give the blocks' files their new time of use."""
        for block in blocks:
            name, used = self._name(block), _last_use(block)
            if file := self._files.get(name):
                self._files[name] = file._replace(used=used)
                with contextlib.suppress(OSError):  # a folder that is read-only can still be read
                    os.utime(self._folder / name, ns=(used, used))

    def delete(self, block: Block) -> None:
        self._delete(self._name(block))

    def clear(self) -> None:
        """Delete this model's files."""
        self._list_files()
        for name in [name for name in self._files if name.startswith(self.key)]:
            self._delete(name)

    def write_journal(self) -> None:
        """Write the records that have been added to the journal since the last time."""
        try:
            if self.journal.flush():
                status = self.journal.path.stat()
                self._files[self.journal.path.name] = _File(status.st_mtime_ns, status.st_size)
                self._make_room(0)
        except OSError as error:
            self._warn(error)

    def _name(self, block: Block) -> str:
        return f"{self.key}-{block.name}.state"

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            _log.warning("the prompt cache cannot be written to %s: %s", self._folder, error)
        self._warned = True

    def _delete(self, name: str) -> None:
        self._files.pop(name, None)
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()

    def _create(self, name: str, pieces: list[bytes | memoryview], used: int) -> None:
        handle, partial = tempfile.mkstemp(".partial", f"{self.key}-", self._folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines(pieces)
            os.utime(Path(partial).replace(self._folder / name), ns=(used, used))
        finally:
            Path(partial).unlink(missing_ok=True)

    def _read_header(self, file: BinaryIO, name: str) -> tuple[Block, int]:
        """The block and its data's checksum. The header's own check is that it gives the file's name."""
        magic, parent, start, end, count, checksum = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC or count > _MAX_TOKENS:
            raise ValueError("it is not a cache file")
        block = Block(parent, array("i", file.read(4 * count)), start, end, written=True)
        block.size = os.fstat(file.fileno()).st_size - file.tell()
        if self._name(block) != name:
            raise ValueError("its header is damaged")
        return block, checksum

    def _make_room(self, wanted: int, used: float = float("inf")) -> bool:
        """Delete the least recently used files, of any model, but none if that would not be enough."""
        if time.monotonic() > self._listed_until:
            self._list_files()
        taken = sum(file.size for file in self._files.values())
        available = taken + shutil.disk_usage(self._folder).free
        excess = taken + wanted - min(self.limit, available - min(_FREE_BYTES, available // 2))
        if excess <= 0 and len(self._files) < _MAX_FILES:
            return True
        if not os.access(self._folder, os.W_OK):
            raise PermissionError("it is read-only")
        # Our own journal is small, and our states are of little use without it, so it stays.
        older = (n for n, f in self._files.items() if f.used < used and n != self.journal.path.name)
        chosen = []
        for name in sorted(older, key=self._files.__getitem__):
            chosen.append(name)
            excess -= self._files[name].size
            if excess <= 0:
                break
        else:
            return False
        for name in chosen:
            self._delete(name)
        return True

    def _list_files(self) -> None:
        began, files = time.monotonic(), {}
        for path, status in cache_files(self._folder):
            if path.suffix == ".partial" and status.st_mtime < time.time() - _STALE_SECONDS:
                self._delete(path.name)
            else:
                files[path.name] = _File(status.st_mtime_ns, status.st_size)
        self._files = files
        self._listed_until = began + max(_LISTING_SECONDS, 100 * (time.monotonic() - began))


def cache_files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Those of all models. Any other file in the folder is not ours."""
    for entry in os.scandir(folder) if folder.exists() else ():
        if entry.name.endswith(_SUFFIXES):
            with contextlib.suppress(OSError):  # another server may just have deleted it
                yield Path(entry), entry.stat()


def _last_use(block: Block) -> int:
    """A later block counts as a little older, so that what is left of a conversation is a prefix."""
    return block.used - block.end


def _checksum(data: State) -> int:
    return xxhash.xxh3_64_intdigest(data.data)


class Journal:
    """A file of short records beside the blocks, such as the turns whose tokens those hold.

    It has one line for each record: a checksum, a space and the record. Lines are appended, since a
    record comes with every turn, and a damaged line is ignored. Any thread may `add` and `read`, and
    only one calls `flush`. Another server on the same model may append to the file too, and at worst
    one of them loses a few records.
    """

    def __init__(self, path: Path, folder_limit: int) -> None:
        self.path = path
        self.max_size = min(folder_limit // _JOURNAL_SHARE, _MAX_JOURNAL_BYTES)
        self._unwritten: deque[bytes] = deque()

    def add(self, record: bytes) -> None:
        self._unwritten.append(record)

    def read(self) -> list[bytes]:
        """The records in the file, oldest first."""
        try:
            lines = self._tail(_MAX_JOURNAL_BYTES).split(b"\n")
        except OSError:
            return []
        return [record for line in lines if line == _line(record := line.partition(b" ")[2])]

    def flush(self) -> bool:
        """Append the waiting records, and drop the older half of a full file. False if none waited."""
        records = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if not records:
            return False
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            # The line break comes first, so that a line which a crash cut short spoils no other.
            file.write(b"".join(b"\n" + _line(record) for record in records))
            is_full = file.tell() > self.max_size
        if is_full:
            handle, name = tempfile.mkstemp(".partial", dir=self.path.parent)
            with os.fdopen(handle, "wb") as shorter:
                shorter.write(self._tail(self.max_size // 2))
            Path(name).replace(self.path)
        return True

    def _tail(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read()


def _line(record: bytes) -> bytes:
    return b"%08x %s" % (zlib.crc32(record), record)
