"""Telling a model, by its name, from the GGUF files that are published beside it.

Those are vision projectors, importance matrices and draft heads. Some names prove what a file is.
Others only hint at it: `big-MTP-Q4_0.gguf` is a draft head beside `big-Q4_0.gguf`, and by itself it
is a whole model that includes its head.
"""

import re
from pathlib import PurePosixPath

from proxy.models.files import display_name
from proxy.models.quantisation import is_quantised

_HINT = re.compile(r"mtp\d*|nextn|dspark\d*|draft(s|er)?|assistant")
_PROOF = re.compile(
    r"^(mtp[-_.]|(?i:dspark|imatrix))|(?i:mmproj|(?<![a-z0-9])(eagle-?3|dflash\d*)(?![a-z0-9]))"
)
_PROVING_FOLDER = re.compile(r"mmproj|eagle-?3|dflash\d*|dspark\d*")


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
