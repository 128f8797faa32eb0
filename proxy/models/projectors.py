"""The files that may be a model's vision projector. Only their names are looked at here.

A projector of another model that happens to be as wide loads without complaint, and the model then
describes pictures wrongly. Nothing in the weights tells the two apart, so the names have to.
"""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from proxy.core.errors import InputError, ModelError
from proxy.core.settings import NO_PROJECTOR
from proxy.models.choice import plain_tag, quantisation_of, without_companions, without_quantisation
from proxy.models.files import DiskFullError, check_gguf, display_name, is_gguf
from proxy.models.hub import client as hub
from proxy.models.hub.address import Address
from proxy.models.hub.fetching import Pointer, read_pointer, write_pointer
from proxy.models.ollama import store as ollama
from proxy.models.resolve import LocalModel, models_folder

_log = logging.getLogger(__name__)

_FILLER = frozenset(
    ("mmproj", "model", "ggml", "gguf", "hf", "merged", "text", "projector", "imatrix", "imat")
)
_NAMES_NO_MODEL = re.compile(r"[0-9a-f]{16}|(?<![a-z])(clip|vit|siglip)(?![a-z])")
"""Converters put a folder's name into the header, which may be a hash, or the image encoder's name."""
_PRECISIONS = ("F16", "BF16", "Q8_0", "", "F32")
"""From the best default to the worst. Many CPUs and older GPUs are slow at BF16."""


@dataclass(frozen=True)
class Candidates:
    """Files that may be one model's projector, with the likeliest first."""

    files: tuple[Path, ...] = ()
    source: Literal["flag", "publisher", "own folder", "shared folder"] = "own folder"
    """How they are tied to the model. A shared folder holds other models too."""


def find_projectors(
    model: LocalModel, mmproj: str | None, cache_dir: Path, *, ask_again: bool = False
) -> Candidates:
    """`mmproj` is the flag's value. A repository's projector is downloaded if it is not here yet.

    With `ask_again`, a hub that could not be reached at an earlier start is tried once more.
    """
    if mmproj == NO_PROJECTOR:
        return Candidates()
    if mmproj:
        return Candidates((_named(mmproj),), "flag")
    if model.from_ollama:
        return Candidates(tuple(ollama.projectors(model.name)), "publisher")
    if model.address:
        return _from_hub(model.path, model.address, models_folder(cache_dir), ask_again)
    return _beside(model.path)


def _named(mmproj: str) -> Path:
    path = Path(os.path.expanduser(mmproj)).absolute()  # noqa: PTH111 - it never raises
    if not os.path.isfile(path):  # noqa: PTH113 - nor does this
        raise InputError(f"--mmproj {mmproj} is not a file; give a projector's GGUF file, or none")
    try:
        return check_gguf(path)
    except ModelError as error:
        raise InputError(f"--mmproj: {error}") from None


def _beside(model: Path) -> Candidates:
    """A folder such as `Q4_K_M` holds one quantisation of a model, whose projector lies above it."""
    root = model.parent
    if (quantisation_of(root.name) or "") == root.name.upper():
        root = root.parent
    names = []
    for folder in {root, root / "mmproj", model.parent}:
        with suppress(OSError):
            names += [path.relative_to(root).as_posix() for path in folder.iterdir()]
    files = tuple(root / name for name in projectors_for(model.relative_to(root).as_posix(), names))
    return Candidates(files, "own folder" if hold_one_model(names) else "shared folder")


def _from_hub(model: Path, address: Address, folder: Path, ask_again: bool) -> Candidates:
    """The projector comes from the model's own commit, so it lands in the same folder of the cache."""
    snapshot = next((each for each in model.parents if each.parent.name == "snapshots"), None)
    if not (snapshot and (pointer := read_pointer(address, folder))):
        return _beside(model)
    if pointer.projector is None and (ask_again or not pointer.was_offline):
        pointer = _ask_for_projector(pointer, address, snapshot)
        with suppress(OSError):  # the cache may be read-only
            write_pointer(address, folder, pointer)
    if pointer.projector is None:
        return _beside(model)
    if not pointer.projector:
        return Candidates()
    if not (path := snapshot / pointer.projector).exists():
        try:
            path = hub.download(address.repository, [pointer.projector], snapshot.name)[0]
        except DiskFullError:
            raise
        except ModelError as error:
            _log.warning("%s could not be downloaded: %s", pointer.projector, error)
            return _beside(model)
    return Candidates((path,), "publisher")


def _ask_for_projector(pointer: Pointer, address: Address, snapshot: Path) -> Pointer:
    try:
        names = hub.list_files(address.repository, snapshot.name)
    except hub.HubError:
        _log.info(
            "the hub cannot say now whether %s has a vision projector; `pull` asks it again",
            address,
        )
        return replace(pointer, was_offline=True)
    name = published_projector(pointer.path.relative_to(snapshot).as_posix(), names)
    return replace(pointer, projector=name or "", was_offline=False)


def is_projector(name: str) -> bool:
    """Say whether this file, or the folder that it is in, is named as projectors are."""
    path = PurePosixPath(name.lower())
    return is_gguf(name) and ("mmproj" in path.name or path.parent.name == "mmproj")


def words_of(name: str) -> tuple[str, ...]:
    """The words of a file's or a header's name that say which model it is. Often there are none."""
    bare = without_quantisation(display_name(PurePosixPath(name.lower()))).lower()
    if _NAMES_NO_MODEL.search(bare):
        return ()
    words = re.findall(r"[^\W\d_]+|\d+(?:\.\d+)*", re.sub(r"[-.]i1(?![a-z0-9])", "", bare))
    return tuple(word for word in words if word not in _FILLER)


def agreement(projector: Iterable[str], model: Iterable[str]) -> int:
    """The length in words of the projector's longest name that is part of one of the model's, or 0.

    The model's name may say more, as that of a fine-tune does. The projector's may not, since
    `llava-llama-3-8b` is another model than `llama-3-8b`.
    """
    wholes = [f" {' '.join(words_of(name))} " for name in model]
    parts = filter(None, map(words_of, projector))
    return max((len(p) for p in parts if any(f" {' '.join(p)} " in w for w in wholes)), default=0)


def projectors_for(model: str, names: list[str]) -> list[str]:
    """The projectors among the files `names` that lie in the model's folder or above it.

    Those that are named after the model come first, then the nearest, then the best precision.
    """

    def rank(name: str) -> tuple[int, int, int, str]:
        tag = plain_tag(quantisation_of(name) or "")
        precision = _PRECISIONS.index(tag) if tag in _PRECISIONS else len(_PRECISIONS)
        return -agreement([name], [model]), -len(_home(name).parts), precision, name

    folder = PurePosixPath(model).parent
    found = (name for name in names if is_projector(name) and folder.is_relative_to(_home(name)))
    return sorted(found, key=rank)


def hold_one_model(names: list[str]) -> bool:
    """Say whether the models among these files differ only in their quantisation."""
    return len(set(map(words_of, without_companions(list(filter(is_gguf, names)))))) == 1


def published_projector(model: str, names: list[str]) -> str | None:
    """Choose among the files of the model's repository, before any is downloaded."""
    offered, is_alone = projectors_for(model, names), hold_one_model(names)
    fitting = (n for n in offered if is_alone or agreement([n], [model]) or not words_of(n))
    return next(fitting, None)


def _home(projector: str) -> PurePosixPath:
    folder = PurePosixPath(projector).parent
    return folder.parent if folder.name.lower() == "mmproj" else folder
