"""Judging by names whether a vision projector belongs to a model.

A projector of another model that happens to be as wide loads without complaint, and the model then
describes pictures wrongly. Nothing in the weights tells the two apart, so the names have to.
"""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from proxy.models.companions import without_companions
from proxy.models.files import display_name, is_gguf
from proxy.models.quantisation import plain_tag, quantisation_of, without_quantisation

Words = tuple[str, ...]

_FILLER = frozenset(
    ("mmproj", "model", "ggml", "gguf", "hf", "merged", "text", "projector", "imatrix", "imat")
)
_NAMES_NO_MODEL = re.compile(r"[0-9a-f]{16}|(?<![a-z])(clip|vit|siglip)(?![a-z])")
"""Converters put a folder's name into the header, which may be a hash, or the image encoder's name."""
_PRECISIONS = ("F16", "BF16", "Q8_0", "", "F32")
"""From the best default to the worst. Many CPUs and older GPUs are slow at BF16."""


def is_projector(name: str) -> bool:
    """Say whether this file, or the folder that it is in, is named as projectors are."""
    path = PurePosixPath(name.lower())
    return is_gguf(name) and ("mmproj" in path.name or path.parent.name == "mmproj")


def words_of(name: str) -> Words:
    """The words of a file's or a header's name that say which model it is. Often there are none."""
    bare = without_quantisation(display_name(PurePosixPath(name.lower()))).lower()
    if _NAMES_NO_MODEL.search(bare):
        return ()
    words = re.findall(r"[^\W\d_]+|\d+(?:\.\d+)*", re.sub(r"[-.]i1(?![a-z0-9])", "", bare))
    return tuple(word for word in words if word not in _FILLER)


def agreement(projector: Iterable[str], model: Iterable[str]) -> int:
    """The length in words of the projector's longest name that is part of one of the model's, or 0.

    The model's name may say more, as that of a fine-tune does. The projector's may not, since
    `llava-llama-3-8b` is another model than `llama-3-8b`.
    """
    wholes = [f" {' '.join(words_of(name))} " for name in model]
    parts = filter(None, map(words_of, projector))
    return max((len(p) for p in parts if any(f" {' '.join(p)} " in w for w in wholes)), default=0)


def projectors_for(model: str, names: list[str]) -> list[str]:
    """The projectors among the files `names` that lie in the model's folder or above it.

    Those that are named after the model come first, then the nearest, then the best precision.
    """

    def rank(name: str) -> tuple[int, int, int, str]:
        tag = plain_tag(quantisation_of(name) or "")
        precision = _PRECISIONS.index(tag) if tag in _PRECISIONS else len(_PRECISIONS)
        return -agreement([name], [model]), -len(_home(name).parts), precision, name

    folder = PurePosixPath(model).parent
    found = (name for name in names if is_projector(name) and folder.is_relative_to(_home(name)))
    return sorted(found, key=rank)


def hold_one_model(names: list[str]) -> bool:
    """Say whether the models among these files differ only in their quantisation."""
    return len(set(map(words_of, without_companions(list(filter(is_gguf, names)))))) == 1


def published_projector(model: str, names: list[str]) -> str | None:
    """Choose among the files of the model's repository, before any is downloaded."""
    offered, is_alone = projectors_for(model, names), hold_one_model(names)
    fitting = (n for n in offered if is_alone or agreement([n], [model]) or not words_of(n))
    return next(fitting, None)


def _home(projector: str) -> PurePosixPath:
    folder = PurePosixPath(projector).parent
    return folder.parent if folder.name.lower() == "mmproj" else folder
