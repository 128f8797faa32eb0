"""Long prefixes on disk, so that they survive a restart. Nothing here can fail a request.

A file is llama.cpp's state, then the checkpoints, then a JSON index, then a fixed footer. It is a
cache: a file that is damaged, or from another model or engine, is ignored.
"""

import contextlib
import json
import logging
import os
import struct
import tempfile
import time
import zlib
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.cache.journal import Journal
from proxy.drivers.llama.cache.slots import Prefix

_log = logging.getLogger(__name__)
_FOOTER = struct.Struct("<QI8s")
"""The index's size, the checksum of all that comes before the footer, and `_MAGIC`."""
_MAGIC = b"tcproxy1"
_MAX_INDEX_BYTES = 1 << 26
"""Bounds what a damaged footer can make us read into memory."""
_INDEX_BYTES, _INDEX_BYTES_PER_TOKEN = 1024, 9
"""An upper bound on the index's size, which is needed before the file is written."""
_STALE_SECONDS = 3600
"""An unfinished file of this age was left by a crash. A newer one may be another server's."""
_DAMAGE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError, struct.error)


@dataclass(eq=False)
class DiskEntry(Prefix):
    """A file of `size` bytes. Its checkpoints have no bytes here; `DiskStore.read` fetches them."""

    path: Path = Path()
    size: int = 0


class DiskStore:
    """Owns this model's files in the cache folder: its `journal`, and the states in `entries`.

    The list is read once, at the start. Other servers may share the folder, so a listed file may be
    gone by the time that it is wanted. A file gets its final name only when it is complete, and its
    modification time is its last use. The loading thread makes the store, and after that only the
    engine thread uses it.
    """

    def __init__(self, folder: Path, key: str, limit: int, backend: Backend) -> None:
        """`key` stands for the model and the engine. `limit` is in bytes, for the whole folder."""
        self._folder = folder
        self._key = key
        self._limit = limit
        self._backend = backend
        self._warned = False
        self.journal = Journal(folder / f"{key}.turns", limit)
        self.entries: list[DiskEntry] = []
        with contextlib.suppress(OSError):
            for path in sorted(folder.glob(f"{key}-*.state")):
                with contextlib.suppress(*_DAMAGE), path.open("rb") as file:
                    self.entries.append(self._read_index(file, path)[0])
            self._make_room(0)

    def write(self, sequence: int, prefix: Prefix) -> None:
        """Save a sequence, which holds `prefix`, and delete the files that it extends."""
        size = self._backend.state_size(sequence) + sum(map(len, prefix.checkpoints.values()))
        size += _INDEX_BYTES_PER_TOKEN * len(prefix.tokens) + _INDEX_BYTES
        if size > self._limit - self.journal.max_size:
            return None
        try:
            path = self._create_file(sequence, prefix, size)
        except Exception as error:  # whatever went wrong, the request can do without the file
            return self._warn(error)
        for old in [entry for entry in self.entries if entry.is_prefix_of(prefix)]:
            self._delete(old)
        empty = {at: bytearray() for at in prefix.checkpoints}
        self.entries.append(DiskEntry(prefix.tokens[:], empty, path=path, size=size))

    def write_journal(self) -> None:
        """Write the records that have been added to the journal since the last time."""
        try:
            if self.journal.flush():
                self._make_room(0)
        except OSError as error:
            self._warn(error)

    def read(self, entry: DiskEntry) -> Prefix | None:
        """The prefix with its checkpoints, if the file is still whole."""
        try:
            with entry.path.open("rb") as file:
                prefix, spans, checksum = self._read_index(file, entry.path)
                if _checksum(file, prefix.size - _FOOTER.size) != checksum:
                    raise ValueError("its checksum is wrong")
                for at, (offset, size) in spans.items():
                    file.seek(offset)
                    prefix.checkpoints[at] = bytearray(file.read(size))
            os.utime(entry.path)  # it is now the most recently used
        except _DAMAGE as error:
            _log.info("ignoring the cache file %s: %s", entry.path.name, error)
            self._delete(entry)
            return None
        return prefix if prefix.tokens == entry.tokens else None

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            _log.warning("the prompt cache cannot be written to %s: %s", self._folder, error)
        self._warned = True

    def _delete(self, entry: DiskEntry) -> None:
        self.entries.remove(entry)
        with contextlib.suppress(OSError):
            entry.path.unlink()

    def _create_file(self, sequence: int, prefix: Prefix, size: int) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(".partial", f"{self._key}-", self._folder)
        os.close(handle)
        partial = Path(name)
        try:
            self._make_room(size)
            self._fill(partial, sequence, prefix)
            return partial.replace(partial.with_suffix(".state"))
        finally:
            partial.unlink(missing_ok=True)

    def _fill(self, path: Path, sequence: int, prefix: Prefix) -> None:
        if not self._backend.save_file(sequence, path):
            raise OSError("the disk is full or refused the write")
        with path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            spans = [(at, file.tell(), file.write(s)) for at, s in prefix.checkpoints.items()]
            index = {"key": self._key, "tokens": prefix.tokens.tolist(), "checkpoints": spans}
            size = file.write(json.dumps(index).encode())
            file.write(_FOOTER.pack(size, _checksum(file, file.tell()), _MAGIC))

    def _read_index(
        self, file: BinaryIO, path: Path
    ) -> tuple[DiskEntry, dict[int, tuple[int, int]], int]:
        """The entry, the offset and size of each of its checkpoints, and the stored checksum."""
        end = file.seek(-_FOOTER.size, os.SEEK_END)
        size, checksum, magic = _FOOTER.unpack(file.read())
        if magic != _MAGIC or size > min(end, _MAX_INDEX_BYTES):
            raise ValueError("it is not a cache file")
        file.seek(end - size)
        index = json.loads(file.read(size))
        if index["key"] != self._key:
            raise ValueError("it is from another model or engine")
        spans = {int(at): (offset, size) for at, offset, size in index["checkpoints"]}
        empty = {at: bytearray() for at in spans}
        entry = DiskEntry(array("i", index["tokens"]), empty, path=path, size=end + _FOOTER.size)
        return entry, spans, checksum

    def _make_room(self, wanted: int) -> None:
        """Remove the least recently used files, of any model, and what a crash left behind."""
        for path in self._folder.glob("*.partial"):
            if path.stat().st_mtime < time.time() - _STALE_SECONDS:
                path.unlink(missing_ok=True)
        paths = (path for path in self._folder.iterdir() if path.suffix in (".state", ".turns"))
        files = [(path.stat(), path) for path in paths]
        # Our own journal is small, and our states are of little use without it, so it goes last.
        files.sort(key=lambda file: (file[1] != self.journal.path, -file[0].st_mtime))
        for status, path in files:
            wanted += status.st_size
            if wanted > self._limit:
                path.unlink(missing_ok=True)
                self.entries = [entry for entry in self.entries if entry.path != path]


def _checksum(file: BinaryIO, size: int) -> int:
    file.seek(0)
    checksum = 0
    while size and (block := file.read(min(size, 1 << 20))):
        checksum, size = zlib.crc32(block, checksum), size - len(block)
    return checksum
