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
from proxy.drivers.llama.prefixes import Prefix, shared_length

_log = logging.getLogger(__name__)
_FOOTER = struct.Struct("<QI8s")  # the index's size, the checksum of all before the footer, a mark
_MARK = b"tcproxy1"
_MAX_INDEX = 1 << 26
_INDEX_BYTES, _INDEX_BYTES_PER_TOKEN = 1024, 9  # at most
_STALE_SECONDS = 3600
_DAMAGE = (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError, struct.error)


@dataclass(eq=False)
class Saved(Prefix):
    """Its checkpoints are empty until it is loaded."""

    path: Path = Path()
    size: int = 0


class DiskStore:
    def __init__(self, folder: Path, key: str, limit: int, backend: Backend) -> None:
        """`key` stands for the model and the engine. `limit` is in bytes, for the whole folder."""
        self._folder = folder
        self._key = key
        self._limit = limit
        self._backend = backend
        self._warned = False
        self.entries: list[Saved] = []
        with contextlib.suppress(OSError):
            for path in sorted(folder.glob(f"{key}-*.state")):
                with contextlib.suppress(*_DAMAGE), path.open("rb") as file:
                    self.entries.append(self._read_index(file, path)[0])
            self._make_room(0)

    def covered(self, prefix: Prefix) -> int:
        """How much of `prefix` could be had from here."""
        can_truncate = self._backend.can_truncate
        shared = ((saved, shared_length(saved.tokens, prefix.tokens)) for saved in self.entries)
        return max(
            (saved.reach(length, can_truncate=can_truncate) for saved, length in shared), default=0
        )

    def write(self, sequence: int, prefix: Prefix) -> None:
        size = self._backend.state_size(sequence) + sum(map(len, prefix.checkpoints.values()))
        size += _INDEX_BYTES_PER_TOKEN * len(prefix.tokens) + _INDEX_BYTES
        if size > self._limit:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, name = tempfile.mkstemp(".partial", f"{self._key}-", self._folder)
            os.close(handle)
            partial = Path(name)
            try:
                self._make_room(size)
                self._fill(partial, sequence, prefix)
                path = partial.replace(partial.with_suffix(".state"))
            finally:
                partial.unlink(missing_ok=True)
        except Exception as error:  # no fault of a cache is worth a request
            if not self._warned:
                _log.warning("the prompt cache cannot be written to %s: %s", self._folder, error)
            self._warned = True
            return
        for old in [e for e in self.entries if self._is_within(e, prefix)]:
            self.forget(old)
        empty = {at: bytearray() for at in prefix.checkpoints}
        self.entries.append(Saved(prefix.tokens[:], empty, path=path, size=size))

    def read(self, saved: Saved) -> Prefix | None:
        """The prefix with its checkpoints, if the file is still whole."""
        try:
            with saved.path.open("rb") as file:
                prefix, sizes, checksum = self._read_index(file, saved.path)
                if _checksum(file, prefix.size - _FOOTER.size) != checksum:
                    raise ValueError("its checksum is wrong")
                for at, (offset, size) in sizes.items():
                    file.seek(offset)
                    prefix.checkpoints[at] = bytearray(file.read(size))
            os.utime(saved.path)
        except _DAMAGE as error:
            _log.info("ignoring the cache file %s: %s", saved.path.name, error)
            self.forget(saved)
            return None
        return prefix if prefix.tokens == saved.tokens else None

    def forget(self, saved: Saved) -> None:
        self.entries.remove(saved)
        with contextlib.suppress(OSError):
            saved.path.unlink()

    def _is_within(self, old: Prefix, new: Prefix) -> bool:
        return shared_length(old.tokens, new.tokens) == len(old.tokens)

    def _fill(self, path: Path, sequence: int, prefix: Prefix) -> None:
        if not self._backend.save_file(sequence, path):
            raise OSError("the disk is full or refused the write")
        with path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            places = [(at, file.tell(), file.write(s)) for at, s in prefix.checkpoints.items()]
            index = {"key": self._key, "tokens": prefix.tokens.tolist(), "checkpoints": places}
            size = file.write(json.dumps(index).encode())
            file.write(_FOOTER.pack(size, _checksum(file, file.tell()), _MARK))

    def _read_index(
        self, file: BinaryIO, path: Path
    ) -> tuple[Saved, dict[int, tuple[int, int]], int]:
        end = file.seek(-_FOOTER.size, os.SEEK_END)
        size, checksum, mark = _FOOTER.unpack(file.read())
        if mark != _MARK or size > min(end, _MAX_INDEX):
            raise ValueError("it is not a cache file")
        file.seek(end - size)
        index = json.loads(file.read(size))
        if index["key"] != self._key:
            raise ValueError("it is from another model or engine")
        places = {int(at): (offset, size) for at, offset, size in index["checkpoints"]}
        empty = {at: bytearray() for at in places}
        saved = Saved(array("i", index["tokens"]), empty, path=path, size=end + _FOOTER.size)
        return saved, places, checksum

    def _make_room(self, wanted: int) -> None:
        """Remove the least recently used files, of any model, and what a crash left behind."""
        for path in self._folder.glob("*.partial"):
            if path.stat().st_mtime < time.time() - _STALE_SECONDS:
                path.unlink(missing_ok=True)
        files = [(path.stat(), path) for path in self._folder.glob("*.state")]
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            wanted += status.st_size
            if wanted > self._limit:
                path.unlink(missing_ok=True)
                self.entries = [saved for saved in self.entries if saved.path != path]


def _checksum(file: BinaryIO, size: int) -> int:
    file.seek(0)
    checksum = 0
    while size and (block := file.read(min(size, 1 << 20))):
        checksum, size = zlib.crc32(block, checksum), size - len(block)
    return checksum
