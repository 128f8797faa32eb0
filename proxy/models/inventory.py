"""The models on disk: listing each under a name that `serve` accepts, and planning its removal.

Nothing here uses the network. A name to remove is read as `resolve` reads it: a path first, then a
download, and then Ollama's store.
"""

import contextlib
import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.models.choice import choose_gguf, has_safetensors, named_gguf, quantisation_of
from proxy.models.convert.cache import Conversion, conversions_in, folder_stem
from proxy.models.files import is_gguf, part_names, real_place
from proxy.models.hub.address import Address, parse_address
from proxy.models.hub.cache import Deletion, HubCache, Snapshot
from proxy.models.hub.client import repository_folder
from proxy.models.hub.fetching import address_stem, pointers_in, read_pointer
from proxy.models.hub.resuming import partials_in
from proxy.models.ollama import store as ollama
from proxy.models.projectors import is_projector
from proxy.models.resolve import models_folder, named_path

_PAGE_OF_A_FILE = re.compile(r"(^|/)[^/]*\.(md|json|jinja|safetensors|txt)$")


class Kind(StrEnum):
    CONVERSION = "conversion"
    HUB_GGUF = "hub GGUF"
    HUB_SAFETENSORS = "hub safetensors"
    HUB_PROJECTOR = "hub projector"
    OLLAMA = "Ollama"
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class StoredModel:
    """A model's files in one place. `place` is its first file, or else the folder of its files."""

    name: str
    kind: Kind
    place: Path
    files: list[Path]


class Inventory:
    """One look at our conversions, the hub's cache and Ollama's stores."""

    def __init__(self, cache_dir: Path) -> None:
        self.folder = models_folder(cache_dir)
        self._unreadable: list[Path] = []
        try:
            self.hub = HubCache(self.folder)
            self.conversions = conversions_in(self.folder)
            self.models = sorted(self._models(), key=lambda model: (model.name.lower(), model.kind))
        except OSError as error:
            raise ModelError(f"cannot list the models on disk: {error}") from None

    @property
    def omissions(self) -> list[str]:
        """Sentences that say what could not be read, and so is not among `models`."""
        folders = (f"This user may not read Ollama's folder {path}." for path in self._unreadable)
        return [*self.hub.damage(), *folders]

    def of_repository(self, repository: str) -> list[StoredModel]:
        """Give a repository's models, with the conversions that seem to be of its revisions."""
        named = re.compile(rf"{re.escape(repository)}($|[:@/])")
        hashed = re.compile(rf"{re.escape(address_stem(Address(repository)))}-[0-9a-f]{{12}}-")
        return [
            model
            for model in self.models
            if model.kind != Kind.OLLAMA
            and (named.match(model.name) or hashed.match(model.place.name))
        ]

    def origin(self, conversion: Conversion) -> Address | None:
        """Give the address that was converted, if the file's name or the hub's cache tells it.

        The name holds only a hash of a revision, or of a folder on disk.
        """
        for snapshot in self.hub.snapshots:
            for revision in snapshot.revisions:
                address = Address(snapshot.repository, conversion.quantisation, revision)
                if address_stem(address) == conversion.stem:
                    return address
        if re.search(r"-[0-9a-f]{12}$", conversion.stem):
            return None
        return Address(conversion.stem.replace("--", "/", 1), conversion.quantisation)

    def name_of(self, conversion: Conversion) -> str:
        """Give the address of a conversion, or else its path, which `serve` accepts too."""
        return str(self.origin(conversion) or conversion.path)

    def _models(self) -> Iterator[StoredModel]:
        for conversion in self.conversions:
            name, path = self.name_of(conversion), conversion.path
            if path.exists():
                yield StoredModel(name, Kind.CONVERSION, path, conversion.files)
            elif work := conversion.files:
                yield StoredModel(name, Kind.UNFINISHED, work[0].parent, work)
        for snapshot in self.hub.snapshots:
            yield from _in_snapshot(snapshot)
        for repository in self.hub.repositories:
            for partial in partials_in(repository_folder(repository)):
                address = Address(repository)
                if partial.name and is_gguf(partial.name):
                    address = _address(address, part_names(partial.name)[0], [partial.name])
                yield StoredModel(str(address), Kind.UNFINISHED, partial.path, [partial.path])
        for name, blobs in ollama.stored(self._unreadable).items():
            yield StoredModel(name, Kind.OLLAMA, blobs[0], blobs)


def _in_snapshot(snapshot: Snapshot) -> Iterator[StoredModel]:
    whole = Address(snapshot.repository, revision=snapshot.revisions[0])
    for first in {part_names(name)[0] for name in snapshot.names if is_gguf(name)}:
        files = [snapshot.path / name for name in part_names(first) if name in snapshot.names]
        kind = Kind.HUB_PROJECTOR if is_projector(first) else Kind.HUB_GGUF
        if len(files) < len(part_names(first)):
            kind = Kind.UNFINISHED
        yield StoredModel(str(_address(whole, first, snapshot.names)), kind, files[0], files)
    if has_safetensors(snapshot.names):
        files = [snapshot.path / name for name in snapshot.names if not is_gguf(name)]
        yield StoredModel(str(whole), Kind.HUB_SAFETENSORS, snapshot.path, files)


def _address(whole: Address, file: str, names: list[str]) -> Address:
    """Name a file by its quantisation where that chooses it, and otherwise by its path."""
    with contextlib.suppress(ModelError):
        if (tag := quantisation_of(file)) and choose_gguf("", names, tag)[0] == file:
            return replace(whole, quantisation=tag)
    return replace(whole, path=file)


@dataclass(frozen=True)
class Removal:
    """What one name stands for: conversions of ours, and files of a repository in the hub's cache."""

    conversions: list[Conversion] = field(default_factory=list)
    repository: str | None = None
    from_hub: Deletion | None = None


def plan_removal(model: str, inventory: Inventory) -> Removal:
    """Find what to remove, and change nothing. If there is nothing, the error says why."""
    if not model.strip():  # as a path, this would be the current folder
        raise ModelError("the name of the model to remove is empty")
    for conversion in inventory.conversions:
        if model == str(conversion.path):  # an unfinished one is listed so, but has no such file
            return Removal([conversion])
    if named := named_path(model):
        path, quantisation = named
        if not path.is_dir():
            return _of_file(path, inventory)
        if conversions := _with_stem(folder_stem(path.resolve()), quantisation, inventory):
            return Removal(conversions)
        if not (quantisation and ollama.has(model)):
            raise _no_conversion(path, quantisation, inventory)
    model = model.strip()
    address = parse_address(model)
    if address:
        removal = _of_address(address, inventory)
        if removal.conversions or removal.from_hub:
            return removal
    raise _not_held(model, address, inventory)


def forget_downloads(repository: str, inventory: Inventory) -> None:
    """Delete our pointers to those files of the repository that are gone."""
    folder = repository_folder(repository).name
    for pointer, target in pointers_in(inventory.folder).items():
        if folder in target.parts and not target.exists():
            pointer.unlink(missing_ok=True)


def _of_file(path: Path, inventory: Inventory) -> Removal:
    """Only the path itself counts, so a link of the user's to one of our files is the user's."""
    place = real_place(path)
    for conversion in inventory.conversions:
        if real_place(conversion.path) == place:
            return Removal([conversion])
    for snapshot in inventory.hub.snapshots:
        parts = {place.with_name(name) for name in part_names(place.name)}
        if files := parts.intersection(snapshot.path / name for name in snapshot.names):
            deletion = inventory.hub.deletion(snapshot.repository, files)
            return Removal([], snapshot.repository, deletion)
    raise ModelError(
        f"{path} is neither a conversion in {inventory.folder} nor a download from the hub, "
        "and no other file is ever removed"
    )


def _of_address(address: Address, inventory: Inventory) -> Removal:
    repository, hub = address.repository, inventory.hub
    pointer = read_pointer(address, inventory.folder)
    # The page of a file such as the README stands for the folder that the file is in.
    address = replace(address, path=_PAGE_OF_A_FILE.sub("", address.path))
    snapshots = [each for each in hub.snapshots if each.repository == repository]
    partials = partials_in(repository_folder(repository))
    conversions = _with_stem(address_stem(address), address.quantisation, inventory)
    if address == Address(repository):
        for conversion in inventory.conversions:
            origin = inventory.origin(conversion)
            if origin and origin.repository == repository and origin.revision:
                conversions.append(conversion)
        if repository not in hub.repositories:
            return Removal(conversions, repository)
        files = [each.path / name for each in snapshots for name in each.names]
        files += [each.path for each in partials]
        deletion = hub.deletion(repository, files)
        return Removal(conversions, repository, deletion if files or deletion.emptied else None)
    served = real_place(pointer.path) if pointer else None
    # An unfinished file takes part in the choice, or a finished one with a similar name might go for it.
    begun = [each.name for each in partials if each.name]
    files = [
        snapshot.path / name
        for snapshot in snapshots
        if address.revision in snapshot.revisions
        or (served and served.is_relative_to(snapshot.path))
        for name in _named(address, [*snapshot.names, *begun])
        if name in snapshot.names
    ]
    if address.path or address.quantisation:
        named = _named(address, [*(name for each in snapshots for name in each.names), *begun])
        files += [each.path for each in partials if each.name in named or each.is_abandoned]
    return Removal(conversions, repository, hub.deletion(repository, files) if files else None)


def _named(address: Address, names: list[str]) -> list[str]:
    """Give the files that `serve` would choose, or all if the address makes no choice."""
    if not address.path and not address.quantisation:
        return names
    try:
        if address.names_gguf:
            return named_gguf("", sorted(set(names)), address.path)
        return choose_gguf("", names, address.quantisation, address.path)
    except ModelError:
        return []


def _with_stem(stem: str, quantisation: str | None, inventory: Inventory) -> list[Conversion]:
    return [
        conversion
        for conversion in inventory.conversions
        if conversion.stem == stem
        and (not quantisation or conversion.quantisation == quantisation.upper())
    ]


def _no_conversion(source: Path, quantisation: str | None, inventory: Inventory) -> ModelError:
    alike = re.compile(rf"{re.escape(source.resolve().name)}-[0-9a-f]{{12}}")
    others = [str(c.path) for c in inventory.conversions if c.files and alike.fullmatch(c.stem)]
    kind = f"{quantisation} conversion" if quantisation else "conversion"
    advice = f"; these were made from a folder of that name: {', '.join(others)}" if others else ""
    return ModelError(
        f"{inventory.folder} holds no {kind} of the folder {source} as it is now, and the folder's "
        f"own files are never removed{advice}"
    )


def _not_held(model: str, address: Address | None, inventory: Inventory) -> ModelError:
    if ollama.has(model):
        return ModelError(
            f"{model} belongs to Ollama, whose files are never removed here; run: ollama rm {model}"
        )
    if address and (damage := inventory.hub.damage(address.repository)):
        return ModelError(damage[0])
    names = {each.name for each in inventory.models if each.kind != Kind.OLLAMA}
    close = difflib.get_close_matches(str(address or model), names, n=3)
    advice = f"did you mean {' or '.join(close)}?" if close else "`models list` shows what is there"
    return ModelError(f"no conversion or download of {model} is on disk; {advice}")
