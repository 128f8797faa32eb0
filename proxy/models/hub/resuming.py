"""Downloading a blob into the hub's cache so that an interrupted download goes on where it stopped.

The hub's client does the transfer, with its ranges, retries and progress bar. But it gives each attempt
a file of its own, `ETAG.RANDOM.incomplete`, and never takes one up again. So we give it ours,
`ETAG+NAME.incomplete`, which the next attempt finds, and so does `models rm` without the network.
Both of us hold the lock of the ETAG while we write.

The hub's faster Xet transfer cannot resume, so only a file that is too large for HTTP goes through it.
"""

import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from filelock import FileLock, Timeout

from proxy.models.files import check_room

_log = logging.getLogger(__name__)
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


def partials_in(repository: Path) -> list[Partial]:
    """List the downloads in a repository's folder that are running or were cut short."""
    return [
        Partial(path, found["etag"], found["name"] and unquote(found["name"]), not found["attempt"])
        for path in sorted(repository.glob("blobs/*.incomplete"))
        if (found := _FILE.fullmatch(path.name))
    ]


def download_blob(repository: str, name: str, revision: str | None, folder: Path) -> None:
    """Put a file's data into its repository's `folder`, where the client then finds it and links it.

    A file that the hub does not serve over plain HTTP, or does not describe, is left to the client.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    # An interruption loses the chunk that is on its way. With the client's 10 MiB, a connection that
    # breaks more often than that would never get any further.
    constants.DOWNLOAD_CHUNK_SIZE = 64 << 10
    planned = hf_hub_download(repository, name, revision=revision, dry_run=True)
    if planned.is_cached:
        return
    # The commit keeps every range to the same file, even if the branch moves meanwhile.
    url = hf_hub_url(repository, name, revision=planned.commit_hash)
    size, etag = planned.file_size, get_hf_file_metadata(url).etag or ""
    if not (size and re.fullmatch(r"[\w-]{1,64}", etag, re.ASCII)):
        return
    partial, blob = Partial.of(folder, etag, name), folder / "blobs" / etag
    # The client takes a repository without `snapshots` for a damaged one.
    for each in (folder / "snapshots", blob.parent, partial.lock.parent):
        each.mkdir(parents=True, exist_ok=True)
    for other in partials_in(folder):
        is_outdated = other.name == partial.name and other.etag != etag and not other.is_running
        if is_outdated or other.is_abandoned:
            other.path.unlink(missing_ok=True)
    if size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        check_room(folder, size)
        return
    if partial.is_running:
        _log.info("waiting for another process, which is downloading %s", name)
    with WeakFileLock(partial.lock):
        if not blob.exists():
            _complete(partial, url, size)
            partial.path.replace(blob)


def _complete(partial: Partial, url: str, size: int) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    path = partial.path
    done = path.stat().st_size if path.exists() else 0
    if done <= size:
        check_room(path.parent, size - done)
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        with path.open("r+b" if done else "wb") as file:
            file.seek(done)
            http_get(
                url,
                file,
                resume_size=done,
                headers=headers,
                expected_size=size,
                displayed_filename=partial.name,
            )
            file.flush()
            os.fsync(file.fileno())
    # A crash of the machine can leave anything at the end of the earlier part.
    if done > size or (done and not _matches(path, partial.etag)):
        _log.warning(
            "the earlier part of %s was damaged, so its download starts again", partial.name
        )
        path.unlink()
        _complete(partial, url, size)


def _matches(path: Path, etag: str) -> bool:
    """A large file's etag is its SHA-256. Any other etag cannot be checked."""
    if not re.fullmatch(r"[0-9a-f]{64}", etag):
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == etag
