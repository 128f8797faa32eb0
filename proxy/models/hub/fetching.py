"""From a hub address to a GGUF file: remembered, downloaded or converted."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.models.choice import holds_model, named_gguf
from proxy.models.companions import is_companion
from proxy.models.convert.cache import conversion_path, converted
from proxy.models.files import checked
from proxy.models.hub import client as hub
from proxy.models.hub.address import Address
from proxy.models.hub.remembered import Choice, recall, remember

_log = logging.getLogger(__name__)


def fetched(address: Address, folder: Path) -> Path | None:
    """Give the file that this address led to before, unless that may have been the wrong one."""
    if (
        conversion := conversion_path(address_stem(address), address.quantisation, folder)
    ).exists():
        return checked(conversion)
    choice = recall(pointer_path(address, folder))
    return choice.path if choice and choice.trusted else None


def fetch(address: Address, folder: Path) -> Path:
    """Choose among the repository's files, and download or convert what is needed."""
    pointer = pointer_path(address, folder)
    earlier = recall(pointer)
    try:
        names, listed = hub.list_files(address.repository, **_revision(address)), True
    except hub.HubError:
        if earlier and not earlier.wrong:
            return earlier.path
        names, listed = hub.cached_files(address.repository, address.revision), False
        if not holds_model(names) and not _has_weights(names):
            raise
    if _has_weights(names) and not (
        holds_model(names) or address.names_gguf or _within(address, names)
    ):
        stem = address_stem(replace(address, path=""))
        return converted(
            stem, address.quantisation, folder, lambda: _download_weights(address, names)
        )
    path = checked(
        hub.download(address.repository, _parts(address, names), **_revision(address))[0]
    )
    if earlier and earlier.path.name != path.name:
        _log.warning("taking %s: %s, taken before, is not the model", path.name, earlier.path.name)
    remember(pointer, Choice(path, listed or address.names_gguf))
    return path


def _parts(address: Address, names: list[str]) -> list[str]:
    if address.names_gguf:
        if is_companion(address.path):
            _log.warning("by its name, %s is not a model but goes with one", address.path)
        return named_gguf(address.repository, names, address.path)
    if not (within := _within(address, names)):
        return hub.choose_gguf(address.repository, names, address.quantisation)
    return hub.choose_gguf(f"{address.repository}/{within}", names, address.quantisation, within)


def _within(address: Address, names: list[str]) -> str:
    """The page of a file such as the README stands for the folder that the file is in."""
    return address.path.rpartition("/")[0] if address.path in names else address.path


def _has_weights(names: list[str]) -> bool:
    return any(name.endswith(".safetensors") for name in names)


def _download_weights(address: Address, names: list[str]) -> Path:
    from proxy.models.convert.converter import check_convertible

    repository, revision = address.repository, _revision(address)
    wanted = [name for name in names if "/" not in name and name.endswith(hub.CONVERSION_FILES)]
    small = [name for name in wanted if not name.endswith(".safetensors")]
    if "config.json" not in small:
        raise ModelError(
            f"{repository} has no config.json; serve a GGUF file of this model instead"
        )
    source = hub.download(repository, small, **revision)[0].parent
    check_convertible(source)  # before gigabytes are fetched in vain
    weights = [name for name in wanted if name.startswith("model") and name not in small]
    hub.download(repository, weights, **revision)
    return source


def _revision(address: Address) -> dict[str, str]:
    return {"revision": address.revision} if address.revision else {}


def address_stem(address: Address) -> str:
    """Give the start of the names of our files for this address."""
    stem = address.repository.replace("/", "--")
    if not address.revision and not address.path:
        return stem
    place = ascii((address.revision, address.path))
    return f"{stem}-{hashlib.sha256(place.encode()).hexdigest()[:12]}"


def pointer_path(address: Address, folder: Path) -> Path:
    """Give the place of the note that says which file this address led to."""
    return folder / f"{address_stem(address)}-{(address.quantisation or 'default').upper()}.json"
