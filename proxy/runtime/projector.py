"""Which of the files that may be a model's vision projector is the one, by headers and a trial.

This opens model files, so it runs only where a model may be loaded, and never in the front.
"""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.drivers.llama.fit.shape import ProjectorShape
from proxy.models.projectors import Candidates, agreement, words_of
from proxy.support.files import printable

_log = logging.getLogger("proxy")
_MOST_FAULTS_SHOWN = 3


@dataclass(frozen=True)
class _Header:
    """What one file says of itself. `names` begins with that of the file."""

    names: tuple[str, ...]
    width: str | None
    """That of a model's embeddings, or of those that a projector gives, if the header tells."""
    is_projector: bool
    encodes_images: bool


def choose_projector(model: Path, name: str, candidates: Candidates) -> ProjectorShape | None:
    """A fault in the file that `--mmproj` names is an error. In any other, it is a warning."""
    from proxy.drivers.llama.vision.projector_trial import try_projector

    if not candidates.files:
        return None
    if candidates.source == "flag":
        _check_kind(path := candidates.files[0], _read(path))
        return try_projector(model, path)
    own, faults = _read(model), list[str]()
    if own.is_projector:  # the load will say that this is no model
        return None
    passed: dict[Path, int] = {}
    for path in candidates.files:
        try:
            passed[path] = _score(path, own, candidates)
        except ModelError as error:
            faults.append(str(error))
    # Where the best match is damaged, another precision may do, but not a looser name.
    for path in (path for path, score in passed.items() if score == max(passed.values())):
        try:
            shape = try_projector(model, path)
        except ModelError as error:
            faults.insert(0, str(error))
        else:
            why = "it is named after the model" if passed[path] else "it comes with the model"
            _log.info("%-8s %s gets %s: %s", "vision", name, printable(path.name), why)
            return replace(shape, optional=True)
    _log.warning(
        "%s takes only text: %s. Name a projector with --mmproj FILE, or give --mmproj none",
        name,
        printable("; ".join(list(dict.fromkeys(faults))[:_MOST_FAULTS_SHOWN])),
    )
    return None


def refuse_for_embedding(name: str, candidates: Candidates) -> None:
    if candidates.source == "flag":
        raise ModelError(f"--mmproj is for a chat model, and {name} is an embedding model")


def _score(path: Path, model: _Header, candidates: Candidates) -> int:
    """How well the names agree, which may be 0. The error says why the file is not the model's."""
    _check_kind(path, header := _read(path))
    if header.width and model.width and header.width != model.width:
        raise ModelError(
            f"{path.name} is for a model of width {header.width}, and this one has {model.width}"
        )
    if (score := agreement(header.names, model.names)) or candidates.source == "publisher":
        return score
    other = next((name for name in reversed(header.names) if words_of(name)), None)
    if other and (candidates.source == "shared folder" or any(map(words_of, model.names))):
        seems = "another model" if other == path.name else other[:80]
        raise ModelError(f"by its name, {path.name} belongs to {seems}")
    if candidates.source == "shared folder":
        raise ModelError(f"nothing says which of the folder's models {path.name} belongs to")
    return 0


def _check_kind(path: Path, header: _Header) -> None:
    if not header.is_projector:
        raise ModelError(f"{path} is not a vision projector")
    if not header.encodes_images:
        raise ModelError(f"the projector {path} has no encoder for images")


def _read(path: Path) -> _Header:
    from proxy.drivers.llama.binding import open_header

    if not path.is_file():  # to open a pipe would wait for ever
        raise ModelError(f"{path} is missing, or is not a file")
    with open_header(path) as header:
        value, architecture = header.metadata, header.metadata("general.architecture")
        width = value(f"{architecture}.embedding_length")
        if architecture == "clip":
            # Older converters wrote the width of CLIP's own output there. The trial checks those.
            is_current = value("general.type") == "mmproj"
            width = value("clip.vision.projection_dim") if is_current else None
        names = (path.name, value("general.name") or "")
        sees = value("clip.has_vision_encoder") == "true"
        return _Header(names, width, architecture == "clip", sees)
