"""The Hugging Face hub. Its client shows progress and reads HF_TOKEN."""

import contextlib
import errno
import json
from pathlib import Path
from typing import Any

from proxy.core.errors import ModelError
from proxy.models.files import DiskFullError
from proxy.models.hub.resuming import download_blob, partials_in
from proxy.support.files import read_text

CONVERSION_FILES = (".safetensors", "config.json", "tokenizer.json", ".index.json", ".jinja")


class HubError(ModelError):
    """The hub refused a model, or could not be reached."""


class UnreachableError(HubError):
    """The network or the hub has failed, so a later attempt may succeed."""


def repository_folder(repository: str) -> Path:
    """Give the place of a repository in the hub's cache, whether it is there or not."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return root / f"models--{repository.replace('/', '--')}"


def list_files(repository: str, revision: str | None = None) -> list[str]:
    """Ask the hub for the names of a repository's files."""
    from huggingface_hub import HfApi

    try:
        files = HfApi().model_info(repository, revision=revision, timeout=30).siblings
    except Exception as error:  # the client raises its transport's errors as they are
        raise _explained(f"{repository}@{revision}" if revision else repository, error) from None
    return [file.rfilename for file in files or ()]


def cached_files(repository: str, revision: str | None = None) -> list[str]:
    """List those of a repository's files that any program has put in the hub's cache."""
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        known = [repo for repo in scan_cache_dir().repos if repo.repo_id == repository]
    except CacheNotFound:
        return []
    return [
        file.file_path.relative_to(each.snapshot_path).as_posix()
        for repo in known
        for each in repo.revisions
        for file in each.files
        if (revision or "main") in (*each.refs, each.commit_hash)
    ]


def download(repository: str, names: list[str], revision: str | None = None) -> list[Path]:
    """Give these files' places in the hub's cache, and fetch those that are not there."""
    from huggingface_hub import hf_hub_download

    paths = []
    try:
        for name in names:
            download_blob(repository, name, revision, repository_folder(repository))
            paths.append(Path(hf_hub_download(repository, name, revision=revision)))
    except ModelError:
        raise
    except Exception as error:
        raise _explained(repository, error) from None
    return paths


def _explained(repository: str, error: Exception) -> ModelError:
    causes = (error, error.__cause__)
    status = next(
        (s for e in causes if (s := getattr(getattr(e, "response", None), "status_code", 0))), 0
    )
    if status in (401, 403, 404):
        return HubError(
            f"the hub refused {repository} (HTTP {status}): check the name, "
            "or set HF_TOKEN if it is gated or private"
        )
    cause = next(iter(str(error).splitlines()), "") or type(error).__name__
    number = error.errno if isinstance(error, OSError) else None
    # The client's Xet transfer gives only the system's words.
    if number in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in cause:
        return DiskFullError(repository_folder(repository).parent)
    if number and not isinstance(error, ConnectionError | TimeoutError):
        return ModelError(f"cannot store {repository}: {cause}")
    why = (
        f"the hub answered with HTTP {status}" if status else f"the hub cannot be reached: {cause}"
    )
    if any(each.name for each in partials_in(repository_folder(repository))):
        return UnreachableError(
            f"the download of {repository} broke off, and the same command resumes it; {why}"
        )
    return UnreachableError(f"{repository} is not here, and {why}")


def tokenizer_config(repository: str) -> dict[str, Any]:
    """A repository's tokenizer configuration with its chat template, or nothing if the hub lacks it."""
    config: dict[str, Any] = {}
    with contextlib.suppress(ModelError, OSError, ValueError, TypeError):
        config |= json.loads(read_text(download(repository, ["tokenizer_config.json"])[0]))
        if not config.get("chat_template"):
            config["chat_template"] = read_text(download(repository, ["chat_template.jinja"])[0])
    return config
