"""Converted models in the cache folder. Each is made once."""

import hashlib
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from proxy.core.errors import ModelError
from proxy.models.files import check_gguf, files_under, staging_folder
from proxy.models.hub.client import CONVERSION_FILES

QUANTISATIONS = ("Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
_CONVERTED_TO = "Q8_0"
_FILE = re.compile(
    r"(?P<stem>.*-[0-9a-f]{12}|\w[\w.-]*--[\w.-]+)"
    rf"-(?P<quantisation>{'|'.join(QUANTISATIONS)})\.(partial|lock)"
)
"""The files that a conversion has beside its GGUF file. The lock stays when it is finished.

A GGUF file without one is the user's, even if it is named like ours.
"""


@dataclass(frozen=True)
class Conversion:
    """One conversion's files: the model, its lock, and the folder in which it is made.

    If it was cut short or has failed, there is no file at `path`.
    """

    path: Path
    stem: str
    quantisation: str

    @property
    def files(self) -> list[Path]:
        """The files that take space."""
        unfinished = self.path.with_suffix(".partial")
        work = [] if unfinished.is_symlink() else sorted(unfinished.glob("*"))
        return [self.path, *work] if self.path.exists() else work

    def remove(self) -> None:
        """Delete the files. If one is a link, what it leads to stays."""
        lock = self.path.with_suffix(".lock")
        try:
            with FileLock(lock, blocking=False):
                self.path.unlink(missing_ok=True)
                shutil.rmtree(self.path.with_suffix(".partial"), ignore_errors=True)
                lock.unlink(missing_ok=True)
        except Timeout:
            raise ModelError(
                f"another process is making {self.path}; stop it or wait for it"
            ) from None


def conversions_in(folder: Path) -> list[Conversion]:
    """List the conversions in the cache's folder of models, finished or not."""
    found = {
        path.with_suffix(".gguf"): named
        for path in sorted(folder.glob("*"))
        if (named := _FILE.fullmatch(path.name))
    }
    return [Conversion(path, named["stem"], named["quantisation"]) for path, named in found.items()]


def folder_stem(source: Path) -> str:
    """Name the conversions of a folder of safetensors. The name changes when its files do."""
    own = [name for name in files_under(source) if "/" not in name]
    used = [source / name for name in own if name.endswith(CONVERSION_FILES)]
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in used]
    return f"{source.name}-{hashlib.sha256(repr(state).encode()).hexdigest()[:12]}"


def conversion_path(stem: str, quantisation: str | None, folder: Path) -> Path:
    """Give the place of a conversion, whether it has been made or not."""
    return folder / f"{stem}-{(quantisation or _CONVERTED_TO).upper()}.gguf"


def convert_once(
    stem: str, quantisation: str | None, folder: Path, source: Callable[[], Path]
) -> Path:
    """Give a conversion. `source` is asked for the safetensors only if it must be made."""
    from proxy.models.convert.converter import convert

    kind = (quantisation or _CONVERTED_TO).upper()
    if kind not in QUANTISATIONS:
        raise ModelError(f"cannot convert to {kind}; choose from {', '.join(QUANTISATIONS)}")
    target = conversion_path(stem, kind, folder)
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        lock = target.with_suffix(".lock")
        with FileLock(lock):
            try:
                if not target.exists():
                    weights = source()
                    with staging_folder(target) as work:
                        convert(weights, work, kind).replace(target)
            except BaseException:
                with suppress(OSError):  # Windows deletes a lock by itself, once it is released
                    lock.unlink()
                raise
        lock.touch()
    return check_gguf(target)
