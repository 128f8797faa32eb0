"""Short records beside the cached states, such as the turns whose tokens those states hold.

The file has one line for each record: a checksum, a space and the record. Lines are appended, since
a record comes with every turn. Like the rest of the cache, a line that is damaged is ignored.
"""

import os
import tempfile
import zlib
from collections import deque
from pathlib import Path

_MAX_BYTES = 16 << 20
_SHARE = 16
"""The journal takes at most one part in this many of the folder's limit."""


class Journal:
    """Owns one file of records, which hold no line break, and those that wait to be written to it.

    Any thread may `add` and `read`. Only one calls `flush`. Another server on the same
    model may append to the file too, and at worst one of them loses a few records.
    """

    def __init__(self, path: Path, folder_limit: int) -> None:
        self.path = path
        self.max_size = min(folder_limit // _SHARE, _MAX_BYTES)
        self._unwritten: deque[bytes] = deque()

    def add(self, record: bytes) -> None:
        self._unwritten.append(record)

    def read(self) -> list[bytes]:
        """The records in the file, oldest first."""
        try:
            lines = self._tail(_MAX_BYTES).split(b"\n")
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
