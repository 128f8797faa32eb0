"""Choosing the model among the files of a repository or a folder."""

import re
from pathlib import PurePosixPath

from proxy.core.errors import ModelError
from proxy.models.companions import draft_head_score, is_companion, without_companions
from proxy.models.files import is_gguf, part_names
from proxy.models.quantisation import is_quantised, plain_tag, preference, quantisation_of


def choose_gguf(
    origin: str, names: list[str], quantisation: str | None, folder: str = ""
) -> list[str]:
    """Give all parts of the wanted model among the files `names`, or those of them in `folder`."""
    files = [name for name in _first_parts(names) if PurePosixPath(name).is_relative_to(folder)]
    if not files:
        raise ModelError(f"{origin} holds neither a GGUF file nor safetensors")
    models = [name for name in without_companions(_first_parts(names)) if name in files]
    if quantisation and draft_head_score(quantisation):  # such as MTP-Q4_K_M
        models = [name for name in files if not is_companion(name)]
    if not models:
        raise ModelError(
            f"{origin} holds no model, only draft heads, projectors or importance matrices; "
            "serve the model that they belong to"
        )
    if found := _tagged(models, quantisation) if quantisation else _default(models):
        return part_names(found)
    offered = sorted({quantisation_of(name) or PurePosixPath(name).name for name in models})
    lack = f"has no {quantisation} file" if quantisation else "holds several models"
    raise ModelError(f"{origin} {lack}; add one of these after a colon: {', '.join(offered)}")


def named_gguf(origin: str, names: list[str], file: str) -> list[str]:
    """Give all parts of the file that the user named, perhaps without its folder or its case."""
    alike = [name for name in names if f"/{name}".lower().endswith(f"/{file}".lower())]
    if file in names or len(alike) == 1:
        return part_names(file if file in names else alike[0])
    offered = ", ".join(alike or without_companions(_first_parts(names))) or "no GGUF model"
    raise ModelError(f"{origin} has no file {file}; it has {offered}")


def holds_model(names: list[str]) -> bool:
    """Say whether any of these files is a GGUF model."""
    return bool(without_companions(_first_parts(names)))


def _first_parts(names: list[str]) -> list[str]:
    """List each GGUF file once, with the plainest names first, since those win a tie."""
    files = {part_names(name)[0] for name in names if is_gguf(name)}
    return sorted(
        files,
        key=lambda name: (
            draft_head_score(name),
            "imatrix" in name.lower(),
            name.count("/"),
            len(name),
            name,
        ),
    )


def _tagged(models: list[str], wanted: str) -> str | None:
    """An exact tag comes first, then another spelling of it, then any words of the name."""
    tags = {name: quantisation_of(name) or "" for name in models}
    words = re.compile(rf"(?i)(^|[-./_]){re.escape(wanted)}($|[-./])")
    matches = (
        *(name for name in models if tags[name] == wanted.upper()),
        *(name for name in models if tags[name] and plain_tag(tags[name]) == plain_tag(wanted)),
        *(name for name in models if words.search(name)),
    )
    return next(iter(matches), None)


def _default(models: list[str]) -> str | None:
    tags = {name: tag for name in models if (tag := quantisation_of(name))}
    if not tags:
        return models[0] if len(models) == 1 else None
    # A name with both `imatrix` and a quantisation is a model that was made with an importance matrix.
    # Still, prefer a quantised file whose name raises no such doubt.
    undoubted = [name for name in tags if "imatrix" not in name.lower()]
    candidates = undoubted if any(map(is_quantised, undoubted)) else list(tags)
    return min(candidates, key=lambda name: (draft_head_score(name), preference(tags[name])))
