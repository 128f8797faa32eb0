"""The Hugging Face hub. Its client shows progress, reads HF_TOKEN and never keeps half a file."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from proxy.errors import ModelError
from proxy.files import read_text
from proxy.models.files import part_names

CONVERSION_FILES = (".safetensors", "config.json", "tokenizer.json", ".index.json", ".jinja")

_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q8_0", "MXFP4")
_QUANTISATION = re.compile(r"(?i)(?:UD-)?(?:I?Q\d\w*|B?F16|F32|MXFP4\w*)(?=[-.])")


class HubError(ModelError):
    """The hub refused a model, or could not be reached."""


def list_files(repository: str) -> list[str]:
    from huggingface_hub import HfApi, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        return [
            file.rfilename for file in HfApi().model_info(repository, timeout=30).siblings or ()
        ]
    except Exception as error:  # the client raises its transport's errors as they are
        problem = _explained(repository, error)
    try:
        known = [repo for repo in scan_cache_dir().repos if repo.repo_id == repository]
    except CacheNotFound:
        known = []
    names = [
        file.file_path.relative_to(revision.snapshot_path).as_posix()
        for repo in known
        for revision in repo.revisions
        for file in revision.files
        if "main" in revision.refs
    ]
    if not any(name.endswith((".gguf", ".safetensors")) for name in names):
        raise problem
    return names


def download(repository: str, names: list[str]) -> list[Path]:
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(repository, name)) for name in names]
    except Exception as error:
        raise _explained(repository, error) from None


def choose_gguf(origin: str, names: list[str], quantisation: str | None) -> list[str]:
    """All parts of the wanted model among the files `names`."""
    files = [n for n in names if n.lower().endswith(".gguf") and "mmproj" not in n.lower()]
    models = sorted({part_names(name)[0] for name in files}, key=lambda name: (len(name), name))
    if not models:
        raise ModelError(f"{origin} holds neither a GGUF file nor safetensors")
    for wanted in (quantisation,) if quantisation else _PREFERRED:
        pattern = rf"(?i)(^|[-./_]){re.escape(wanted)}($|[-./])"
        if found := next((name for name in models if re.search(pattern, name)), None):
            return part_names(found)
    if not quantisation and len(models) == 1:
        return part_names(models[0])
    offered = sorted({(_QUANTISATION.findall(name) or [name])[-1] for name in models})
    lack = f"has no {quantisation} file" if quantisation else "holds several models"
    raise ModelError(f"{origin} {lack}; add one of these after a colon: {', '.join(offered)}")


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
    if isinstance(error, OSError) and error.filename:
        return ModelError(f"cannot store {repository}: {cause}")
    return HubError(f"{repository} is not here, and the hub cannot be reached: {cause}")


def tokenizer_config(repository: str) -> dict[str, Any]:
    """With its chat template. Empty if the hub does not have it."""
    config: dict[str, Any] = {}
    with contextlib.suppress(ModelError, OSError, ValueError, TypeError):
        config |= json.loads(read_text(download(repository, ["tokenizer_config.json"])[0]))
        if not config.get("chat_template"):
            config["chat_template"] = read_text(download(repository, ["chat_template.jinja"])[0])
    return config
