"""Choosing the model among the files of a repository or a folder, by their names alone.

A name may state a quantisation. It may also mark a companion: a vision projector, an importance matrix
or a draft head. Some names prove what a file is. Others only hint at it: `big-MTP-Q4_0.gguf` is a draft
head beside `big-Q4_0.gguf`, and by itself it is a whole model that includes its head.
"""

import re
from pathlib import PurePosixPath

from proxy.core.errors import ModelError
from proxy.models.files import display_name, is_gguf, part_names

_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD[-_])?"
    r"(?:[IT]?Q\d(?:_(?:\d|[A-Z]{1,2}|XX[SL]))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![A-Z0-9])"
)
_FAVOURITES = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_L", "Q4_K_S", "Q4_K", "Q4_0", "IQ4_XS", "IQ4_NL", "MXFP4"),
    *("Q4_1", "NVFP4", "Q5_K_M"),
)
_BITS = (4, 5, 6, 8, 3, 16, 2, 32, 1)
"""Bits per weight, from the best default to the worst. More than four is better than fewer, up to 8."""
_ARM_REPACKED = re.compile(r"_[48]_[48]$")
"""llama.cpp no longer loads these types."""
_HINT = re.compile(r"mtp\d*|nextn|dspark\d*|draft(s|er)?|assistant")
_PROOF = re.compile(
    r"^(mtp[-_.]|(?i:dspark|imatrix))|(?i:mmproj|(?<![a-z0-9])(eagle-?3|dflash\d*)(?![a-z0-9]))"
)
_PROVING_FOLDER = re.compile(r"mmproj|eagle-?3|dflash\d*|dspark\d*")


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


def has_safetensors(names: list[str]) -> bool:
    return any(name.endswith(".safetensors") for name in names)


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


def is_companion(name: str) -> bool:
    """Say whether this name proves that the file is no model, whatever lies beside it."""
    file = PurePosixPath(name).name
    return bool(
        _PROOF.search(file)
        or ("imatrix" in file.lower() and not is_quantised(file))
        or any(_PROVING_FOLDER.fullmatch(folder) for folder in _folders(name))
    )


def draft_head_score(name: str) -> int:
    """Score how much the name suggests a draft head, with 0 for not at all.

    A word such as `mtp` counts most as a folder, less at either end of the name, and least within it.
    """
    words = _words(name)
    weighted = (*words, words[0], words[-1], *_folders(name) * 3)
    return sum(bool(_HINT.fullmatch(word)) for word in weighted)


def without_companions(names: list[str]) -> list[str]:
    """Keep the names that are models, as far as each name and its neighbours tell."""
    weights = {name: draft_head_score(name) for name in names if not is_companion(name)}
    return [
        name
        for name, own in weights.items()
        if not any(its < own and _may_accompany(name, model) for model, its in weights.items())
    ]


def _may_accompany(name: str, model: str) -> bool:
    """A hint in the middle of a name counts only beside a model whose name begins the same way."""
    words = _words(name)
    outer = (words[0], words[-1], *_folders(name))
    return words[0] == _words(model)[0] or any(_HINT.fullmatch(word) for word in outer)


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", display_name(PurePosixPath(name.lower())))


def _folders(name: str) -> list[str]:
    return [re.sub(r"[-_](head|model)s?$", "", part) for part in name.lower().split("/")[:-1]]


def quantisation_of(name: str) -> str | None:
    """Find the tag in upper case. The last counts, so a file's own comes before its folder's."""
    tags: list[str] = _TAG.findall(name.upper())
    return tags[-1] if tags else None


def without_quantisation(name: str) -> str:
    """The name in upper case, with a space in place of each tag."""
    return _TAG.sub(" ", name.upper())


def is_quantised(name: str) -> bool:
    """Say whether the name states a type that is narrower than 16 bits."""
    tag = quantisation_of(name)
    return tag is not None and _bits(tag) < 16


def plain_tag(tag: str) -> str:
    """Drop what people leave out or spell differently: `UD-Q4_K_XL` is also `Q4_K_XL`."""
    return re.sub(r"^UD[-_]|_MOE$|(?<=^F)P", "", tag.upper())


def preference(tag: str) -> tuple[int, ...]:
    """Give a key that sorts the best default first."""
    plain, bits = plain_tag(tag), _bits(tag)
    return (
        bool(_ARM_REPACKED.search(tag)),
        _BITS.index(bits) if bits in _BITS else len(_BITS),
        _FAVOURITES.index(plain) if plain in _FAVOURITES else len(_FAVOURITES),
        not plain.endswith("_M"),
        tag.startswith("UD"),
    )


def _bits(tag: str) -> int:
    return int(re.findall(r"\d+", tag)[0])
