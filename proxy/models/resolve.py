"""MODEL, as the user typed it, to a file. What is already here is found without the network."""

import hashlib
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from proxy.errors import ModelError
from proxy.models import hub
from proxy.models.files import checked, display_name, workshop

DEFAULT_MODEL = "Qwen/Qwen3-4B-GGUF:Q4_K_M"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_log = logging.getLogger(__name__)
_CONVERTED_TO = "Q8_0"
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))?")


@dataclass(frozen=True)
class LocalModel:
    name: str
    path: Path


def resolve(model: str | None, cache_dir: Path) -> LocalModel:
    folder = cache_dir.expanduser().absolute() / "models"
    try:
        if model:
            return _resolve(model, folder)
        try:
            return _resolve(DEFAULT_MODEL, folder)
        except hub.HubError as error:
            _log.warning("%s. Taking %s instead.", error, FALLBACK_MODEL)
            return _resolve(FALLBACK_MODEL, folder)
    except OSError as error:
        raise ModelError(f"cannot get {model or 'the default model'}: {error}") from None


def _resolve(model: str, folder: Path) -> LocalModel:
    path, quantisation = Path(model).expanduser(), None
    if (
        not path.exists()
        and ":" in model
        and (head := Path(model.rpartition(":")[0])).expanduser().is_dir()
    ):
        path, quantisation = head.expanduser(), model.rpartition(":")[2]
    if path.is_dir():
        return _from_folder(path.resolve(), quantisation, folder)
    named = _HUB_NAME.fullmatch(model)
    if path.exists():
        return LocalModel(display_name(path), checked(path.absolute()))
    if not named or (model.lower().endswith(".gguf") and not named[2]):
        raise ModelError(
            f"no such model: {model} is neither a file, a folder nor an owner/name on the hub"
        )
    return LocalModel(model, _from_hub(named[1], named[2], folder))


def _from_folder(source: Path, quantisation: str | None, folder: Path) -> LocalModel:
    names = sorted(path.name for path in source.iterdir())
    if not any(name.endswith(".safetensors") for name in names):
        file = source / hub.choose_gguf(str(source), names, quantisation)[0]
        return LocalModel(display_name(file), checked(file))
    used = [source / name for name in names if name.endswith(hub.CONVERSION_FILES)]
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in used]
    stem = f"{source.name}-{hashlib.sha256(repr(state).encode()).hexdigest()[:12]}"
    return LocalModel(source.name, _converted(stem, quantisation, folder, lambda: source))


def _from_hub(repository: str, quantisation: str | None, folder: Path) -> Path:
    stem = repository.replace("/", "--")
    if (converted := _target(stem, quantisation, folder)).exists():
        return checked(converted)
    pointer = folder / f"{stem}-{(quantisation or 'default').upper()}.json"
    try:
        return checked(Path(json.loads(pointer.read_text())["path"]))
    except (OSError, ValueError, KeyError, TypeError, ModelError):
        pass
    names = hub.list_files(repository)
    has_weights = any(name.endswith(".safetensors") for name in names)
    if has_weights and not any(name.lower().endswith(".gguf") for name in names):
        return _converted(stem, quantisation, folder, lambda: _download_weights(repository, names))
    parts = hub.download(repository, hub.choose_gguf(repository, names, quantisation))
    path = checked(parts[0])
    folder.mkdir(parents=True, exist_ok=True)
    pointer.write_text(json.dumps({"path": str(path)}))
    return path


def _download_weights(repository: str, names: list[str]) -> Path:
    from proxy.models.convert import check_convertible

    wanted = [name for name in names if "/" not in name and name.endswith(hub.CONVERSION_FILES)]
    small = [name for name in wanted if not name.endswith(".safetensors")]
    if "config.json" not in small:
        raise ModelError(
            f"{repository} has no config.json; serve a GGUF file of this model instead"
        )
    source = hub.download(repository, small)[0].parent
    check_convertible(source)  # before gigabytes are fetched in vain
    hub.download(repository, [n for n in wanted if n.startswith("model") and n not in small])
    return source


def _target(stem: str, quantisation: str | None, folder: Path) -> Path:
    return folder / f"{stem}-{(quantisation or _CONVERTED_TO).upper()}.gguf"


def _converted(
    stem: str, quantisation: str | None, folder: Path, source: Callable[[], Path]
) -> Path:
    from proxy.models.convert import QUANTISATIONS, convert

    kind = (quantisation or _CONVERTED_TO).upper()
    if kind not in QUANTISATIONS:
        raise ModelError(f"cannot convert to {kind}; choose from {', '.join(QUANTISATIONS)}")
    target = _target(stem, kind, folder)
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                weights = source()
                with workshop(target) as work:
                    convert(weights, work, kind).replace(target)
    return checked(target)
