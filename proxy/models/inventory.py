"""The models on disk, each under a name that `serve` accepts. Nothing here uses the network."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.models.choice import choose_gguf
from proxy.models.convert.cache import Conversion, conversions_in
from proxy.models.files import is_gguf, part_names
from proxy.models.hub.address import Address
from proxy.models.hub.cache import HubCache, Snapshot
from proxy.models.hub.fetching import address_stem
from proxy.models.ollama import store as ollama
from proxy.models.projector_names import is_projector
from proxy.models.quantisation import quantisation_of
from proxy.models.resolve import models_folder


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
    """Owns one look at our conversions, the hub's cache and Ollama's stores."""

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
            for partial in self.hub.unfinished(repository):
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
    if any(name.endswith(".safetensors") for name in snapshot.names):
        files = [snapshot.path / name for name in snapshot.names if not is_gguf(name)]
        yield StoredModel(str(whole), Kind.HUB_SAFETENSORS, snapshot.path, files)


def _address(whole: Address, file: str, names: list[str]) -> Address:
    """Name a file by its quantisation where that chooses it, and otherwise by its path."""
    with contextlib.suppress(ModelError):
        if (tag := quantisation_of(file)) and choose_gguf("", names, tag)[0] == file:
            return replace(whole, quantisation=tag)
    return replace(whole, path=file)
