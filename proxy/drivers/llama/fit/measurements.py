"""What was measured of a model on this machine, kept so that the next start need not measure it."""

import contextlib
import hashlib
import json
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from proxy.drivers.llama import binding

_T = TypeVar("_T")
_LIFETIME_SECONDS = 7 * 24 * 3600
"""A timing may have been taken while the machine was busy, so none is kept for ever."""
_WORTH_KEEPING_SECONDS = 0.25


class Measurements:
    """One model's file of measurements in `folder`, if any. It is a cache, so damage is ignored."""

    def __init__(self, model: Path, folder: Path | None) -> None:
        self._path = None
        self._values: dict[str, Any] = {}
        self._seconds = 0.0
        """What the new measurements have taken."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            if folder:
                machine = repr((platform.machine(), binding.build_stamp()))
                self._path = folder / f"{fingerprint(model, machine)}.json"
                if not _is_expired(self._path):
                    self._values = dict(json.loads(self._path.read_bytes()))

    def recall(self, name: str, kind: type[_T], measure: Callable[[], _T], **given: Any) -> _T:
        """The value kept under `name`, which must say all that it depends on, or else a new one.

        `given` has the fields of a dataclass that cannot be kept, to be put into a value that was.
        """
        adapter: TypeAdapter[_T] = TypeAdapter(kind)
        with contextlib.suppress(KeyError, ValueError, TypeError):
            kept = self._values[name]
            return adapter.validate_python(kept | given if given else kept)
        began = time.perf_counter()
        value = measure()
        self._seconds += time.perf_counter() - began
        self._values[name] = adapter.dump_python(value, mode="json", exclude=set(given))
        return value

    def save(self) -> None:
        if not self._path or self._seconds < _WORTH_KEEPING_SECONDS:
            return
        with contextlib.suppress(OSError):
            (folder := self._path.parent).mkdir(parents=True, exist_ok=True)
            for old in filter(_is_expired, folder.iterdir()):
                old.unlink()
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
                json.dump(self._values, file)
            Path(file.name).replace(self._path)


def fingerprint(path: Path, layout: str) -> str:
    """A key for these weights on this llama.cpp. It hashes 64 samples, as the file may be huge."""
    status = path.stat()
    digest = hashlib.sha256(
        repr((binding.VERSION, layout, status.st_size, status.st_mtime_ns)).encode()
    )
    with path.open("rb") as file:
        for part in range(64):
            file.seek(status.st_size * part // 64)
            digest.update(file.read(1 << 16))
    return digest.hexdigest()[:24]


def _is_expired(path: Path) -> bool:
    return path.stat().st_mtime < time.time() - _LIFETIME_SECONDS
