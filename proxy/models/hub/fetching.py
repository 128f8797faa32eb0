"""From a hub address to a GGUF file: remembered, downloaded or converted.

A pointer is a small JSON file that says which file an address led to, so that the next start needs no
network.
"""

import contextlib
import hashlib
import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.models.choice import draft_head_score, holds_model, is_companion, named_gguf
from proxy.models.convert.cache import conversion_path, converted
from proxy.models.files import checked
from proxy.models.hub import client as hub
from proxy.models.hub.address import Address

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """A downloaded file."""

    path: Path
    confirmed: bool
    """It was chosen from the hub's whole list of files, or named by the user. A choice made offline
    is not confirmed, nor is one from a release that did not yet know of draft heads."""
    projector: str | None = None
    """The name of its vision projector in the repository. It is empty if there is none, and None until
    the hub has said."""
    was_offline: bool = False
    """The hub could not be reached when it was asked for that, so a start does not wait for it again."""

    @property
    def wrong(self) -> bool:
        """Whether the name proves that the file is no model, so that it is never served again."""
        return not self.confirmed and is_companion(self._name)

    @property
    def trusted(self) -> bool:
        """Whether the file can be served without asking the hub for its list again."""
        return self.confirmed or not (self.wrong or draft_head_score(self._name))

    @property
    def _name(self) -> str:
        return "/".join(self.path.parts[-3:])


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


def recall(pointer: Path) -> Choice | None:
    """Read a choice. The result is None if there is none, or its files are gone or damaged."""
    try:
        stored = json.loads(pointer.read_text())
        path, projector = checked(Path(stored["path"])), stored.get("projector")
        return Choice(
            path,
            stored.get("confirmed") is True,
            projector if isinstance(projector, str) else None,
            stored.get("was_offline") is True,
        )
    except (OSError, ValueError, KeyError, TypeError, ModelError):
        return None


def pointers_in(folder: Path) -> dict[Path, Path]:
    """Give each pointer with the file that it leads to, whether that is still there or not."""
    pointers = {}
    for pointer in folder.glob("*--*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            pointers[pointer] = Path(json.loads(pointer.read_text())["path"])
    return pointers


def remember(pointer: Path, choice: Choice) -> None:
    """Write a choice down."""
    pointer.parent.mkdir(parents=True, exist_ok=True)
    pointer.write_text(json.dumps(asdict(choice) | {"path": str(choice.path)}))
