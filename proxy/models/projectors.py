"""The files that may be a model's vision projector. Only their names are looked at here."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from proxy.core.errors import InputError, ModelError
from proxy.core.settings import NO_PROJECTOR
from proxy.models.files import DiskFullError, checked
from proxy.models.hub import client as hub
from proxy.models.hub.address import Address
from proxy.models.hub.fetching import pointer_path
from proxy.models.hub.remembered import Choice, recall, remember
from proxy.models.ollama import store as ollama
from proxy.models.projector_names import hold_one_model, projectors_for, published_projector
from proxy.models.quantisation import quantisation_of
from proxy.models.resolve import LocalModel, models_folder

_log = logging.getLogger(__name__)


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
        return checked(path)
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
    pointer = pointer_path(address, folder)
    snapshot = next((each for each in model.parents if each.parent.name == "snapshots"), None)
    if not (snapshot and (choice := recall(pointer))):
        return _beside(model)
    if choice.projector is None and (ask_again or not choice.was_offline):
        choice = _with_projector(choice, address, snapshot)
        with suppress(OSError):  # the cache may be read-only
            remember(pointer, choice)
    if choice.projector is None:
        return _beside(model)
    if not choice.projector:
        return Candidates()
    if not (path := snapshot / choice.projector).exists():
        try:
            path = hub.download(address.repository, [choice.projector], snapshot.name)[0]
        except DiskFullError:
            raise
        except ModelError as error:
            _log.warning("%s could not be downloaded: %s", choice.projector, error)
            return _beside(model)
    return Candidates((path,), "publisher")


def _with_projector(choice: Choice, address: Address, snapshot: Path) -> Choice:
    try:
        names = hub.list_files(address.repository, snapshot.name)
    except hub.HubError:
        _log.info(
            "the hub cannot say now whether %s has a vision projector; `pull` asks it again",
            address,
        )
        return replace(choice, was_offline=True)
    name = published_projector(choice.path.relative_to(snapshot).as_posix(), names)
    return replace(choice, projector=name or "", was_offline=False)
