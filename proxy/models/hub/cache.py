"""The hub's cache on disk, which other programs share. Nothing here uses the network.

A repository's folder has a snapshot for each commit that was downloaded from. A snapshot's files are
links to the repository's blobs, so several snapshots may share one blob.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    CachedRepoInfo,
    CachedRevisionInfo,
    HFCacheInfo,
    constants,
    scan_cache_dir,
)
from huggingface_hub.errors import CacheNotFound

from proxy.core.errors import ModelError
from proxy.models.files import is_gguf, real_place, size_of
from proxy.models.hub.address import Address
from proxy.models.hub.client import repository_folder
from proxy.models.hub.fetching import address_stem, pointer_path, pointers_in
from proxy.models.hub.resuming import partials_in


@dataclass(frozen=True)
class Snapshot:
    """The files that were downloaded from one commit of a repository."""

    repository: str
    path: Path
    revisions: tuple[str | None, ...]
    """Every revision that leads here, with the plainest first. None is the main branch."""
    names: list[str]


@dataclass(frozen=True)
class Deletion:
    """What would be deleted from one repository's folder."""

    files: frozenset[Path]
    """The files of snapshots, and unfinished downloads."""
    blobs: frozenset[Path]
    emptied: frozenset[Path]
    """The snapshots and refs, or the whole repository, of which nothing would be left."""
    size: int
    """The bytes that would be freed. A blob that stays for another snapshot's sake does not count."""


class HubCache:
    """One scan of the models in the hub's cache. The scan is not updated by a deletion."""

    def __init__(self, models_folder: Path) -> None:
        """The pointers in `models_folder` tell which older snapshots we still serve."""
        self._models_folder = models_folder
        self._pointers = pointers_in(models_folder)
        self._scan: HFCacheInfo | None
        try:
            self._scan = scan_cache_dir(constants.HF_HUB_CACHE)
        except CacheNotFound:
            self._scan = None
        except ValueError as error:
            raise ModelError(f"cannot read the hub's cache: {error}") from None
        repos = self._scan.repos if self._scan else ()
        self._repos = {repo.repo_id: repo for repo in repos if repo.repo_type == "model"}
        self._blobs = {
            file.file_path: file.blob_path
            for repo in repos
            for revision in repo.revisions
            for file in revision.files
        }
        self.snapshots = [
            self._snapshot(repo, revision)
            for _, repo in sorted(self._repos.items())
            for revision in sorted(repo.revisions, key=lambda each: each.commit_hash)
        ]

    @property
    def repositories(self) -> list[str]:
        return sorted(self._repos)

    def damage(self, repository: str | None = None) -> list[str]:
        """Say why the hub's client could not read this repository's folder, or any model's."""
        wanted = repository_folder(repository).name if repository else "models--*"
        folders = repository_folder("any").parent.glob(wanted)
        read = {repo.repo_path for repo in self._repos.values()}
        return [
            f"The hub's client cannot read {folder}, which is damaged. Delete that folder yourself."
            for folder in sorted(set(folders) - read)
        ]

    def deletion(self, repository: str, files: Collection[Path]) -> Deletion:
        """Plan to delete these files of a repository, with the blobs that nothing else uses.

        The client's own plans would delete whatever a snapshot's link leads to, even outside the
        cache, and they find a commit in any repository that has it. So we choose the paths here.
        """
        repo, chosen = self._repos[repository], frozenset(files)
        if linked := sorted(file for file in chosen if real_place(file) != file):
            raise ModelError(
                f"{linked[0]} lies behind a link, in {linked[0].parent.resolve()}. That folder may "
                "be your own, so nothing was removed"
            )
        unfinished = partials_in(repository_folder(repository))
        if any(each.path in chosen and each.is_running for each in unfinished):
            raise ModelError(f"another process is downloading {repository}; stop it or wait for it")
        kept = {blob for file, blob in self._blobs.items() if file not in chosen}
        kept |= {blob.resolve() for blob in kept}
        linked_to = {self._blobs[file] for file in chosen & self._blobs.keys()}
        store = repo.repo_path / "blobs"
        blobs = frozenset(blob for blob in linked_to - kept if real_place(blob).parent == store)
        emptied = _emptied(repo, chosen)
        contents = {file.file_path for each in repo.revisions for file in each.files}
        lends_blobs = any(blob.parent == store for blob in kept)
        if chosen >= {*contents, *(each.path for each in unfinished)} and not lends_blobs:
            emptied = {repo.repo_path}
        # A blob may itself be a link, into the store that the cache's repositories share.
        freed = {blob.resolve() for blob in blobs} - kept
        freed = {path for path in freed if path.is_relative_to(repo.repo_path.parent)}
        size = size_of([*freed, *(file for file in chosen if not file.is_symlink())])
        return Deletion(chosen, blobs, frozenset(emptied), size)

    def delete(self, deletion: Deletion) -> None:
        """Carry a plan out. The client does it, since it also keeps a store that repositories share."""
        assert self._scan  # there was a repository to plan for
        for file in deletion.files:
            file.unlink(missing_ok=True)
        nothing = self._scan.delete_revisions()
        replace(nothing, blobs=deletion.blobs).execute()
        replace(nothing, repos=deletion.emptied).execute()
        # The client only logs what it may not delete.
        if left := sorted(filter(os.path.lexists, deletion.blobs | deletion.emptied)):
            raise ModelError(f"cannot remove {left[0]}; check who owns it")

    def _snapshot(self, repo: CachedRepoInfo, revision: CachedRevisionInfo) -> Snapshot:
        path = revision.snapshot_path
        names = sorted(file.file_path.relative_to(path).as_posix() for file in revision.files)
        is_main = "main" in revision.refs or self._served_as_main(repo.repo_id, path, names)
        others = (*sorted(revision.refs - {"main"}), revision.commit_hash)
        return Snapshot(repo.repo_id, path, (None, *others) if is_main else others, names)

    def _served_as_main(self, repository: str, snapshot: Path, names: list[str]) -> bool:
        """A download is not checked for updates, so we serve it even after the branch has moved on."""
        for pointer, target in self._pointers.items():
            if real_place(target).is_relative_to(snapshot):
                tag = pointer.stem.removeprefix(f"{address_stem(Address(repository))}-")
                plain = [Address(repository, path=name) for name in names if is_gguf(name)]
                plain.append(Address(repository, tag))  # no match if `tag` holds a revision's hash
                if pointer in (pointer_path(each, self._models_folder) for each in plain):
                    return True
        return False


def _emptied(repo: CachedRepoInfo, chosen: frozenset[Path]) -> set[Path]:
    """Give the snapshots that lose their last file, and the refs that lead to them.

    A snapshot that is empty already stays, since a download into it may be running.
    """
    paths = set()
    for revision in repo.revisions:
        if revision.files and chosen.issuperset(file.file_path for file in revision.files):
            paths.add(revision.snapshot_path)
            paths.update(repo.repo_path / "refs" / ref for ref in revision.refs)
    return {path for path in paths if real_place(path) == path}
