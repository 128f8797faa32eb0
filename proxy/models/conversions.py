"""Converted models in the cache folder. Each is made once."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from proxy.core.errors import ModelError
from proxy.models.files import checked, staging_folder

_CONVERTED_TO = "Q8_0"


def conversion_path(stem: str, quantisation: str | None, folder: Path) -> Path:
    """Give the place of a conversion, whether it has been made or not."""
    return folder / f"{stem}-{(quantisation or _CONVERTED_TO).upper()}.gguf"


def converted(
    stem: str, quantisation: str | None, folder: Path, source: Callable[[], Path]
) -> Path:
    """Give a conversion. `source` is asked for the safetensors only if it must be made."""
    from proxy.models.convert import QUANTISATIONS, convert

    kind = (quantisation or _CONVERTED_TO).upper()
    if kind not in QUANTISATIONS:
        raise ModelError(f"cannot convert to {kind}; choose from {', '.join(QUANTISATIONS)}")
    target = conversion_path(stem, kind, folder)
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                weights = source()
                with staging_folder(target) as work:
                    convert(weights, work, kind).replace(target)
    return checked(target)
