"""Downloads that have not finished, which lie among a repository's blobs in the hub's cache.

The hub's client gives each attempt a file of its own, `ETAG.RANDOM.incomplete`, and never takes one up
again. Ours is `ETAG+NAME.incomplete`, so that the next attempt finds it, and so does `models rm`
without the network. Both of us hold the lock of the ETAG while we write.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from filelock import FileLock, Timeout

_FILE = re.compile(r"(?P<etag>[^.+]*)(\+(?P<name>.*)|(?P<attempt>\.[0-9a-f]{8})|.*)\.incomplete")
_LONGEST_NAME = 170
"""A file's name may have 255 bytes. Of a longer name we keep the end, which has the quantisation."""


@dataclass(frozen=True)
class Partial:
    """The start of one blob."""

    path: Path
    etag: str
    name: str | None
    """The file's name in the repository. Only our own downloads tell it."""
    can_resume: bool = True

    @classmethod
    def of(cls, repository: Path, etag: str, name: str) -> "Partial":
        label = quote(name, safe="")[-_LONGEST_NAME:]
        return cls(repository / "blobs" / f"{etag}+{label}.incomplete", etag, unquote(label))

    @property
    def lock(self) -> Path:
        repository = self.path.parent.parent
        return repository.parent / ".locks" / repository.name / f"{self.etag}.lock"

    @property
    def is_running(self) -> bool:
        if not self.lock.exists():
            return False
        try:
            with FileLock(self.lock, blocking=False):
                return False
        except Timeout:
            return True

    @property
    def is_abandoned(self) -> bool:
        """Whether no program will ever use it again."""
        return not self.can_resume and not self.is_running


def partials_in(repository: Path) -> Iterator[Partial]:
    """List those in a repository's folder, whether they are running or were cut short."""
    for path in sorted(repository.glob("blobs/*.incomplete")):
        if found := _FILE.fullmatch(path.name):
            name = found["name"] and unquote(found["name"])
            yield Partial(path, found["etag"], name, can_resume=not found["attempt"])
