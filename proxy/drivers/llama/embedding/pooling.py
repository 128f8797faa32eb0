"""What a GGUF file's metadata says about how its model turns a text into one vector."""

from collections.abc import Callable

Metadata = Callable[[str], str | None]
"""Looks up a key of the file."""

_POOLINGS = {"1": "mean", "2": "CLS", "3": "last", "4": "rank"}


def pooling(metadata: Metadata) -> str | None:
    """None if the file names no way to pool. "rank" is a reranker's, and gives a score."""
    return _POOLINGS.get(_own_value(metadata, "pooling_type") or "")


def is_causal(metadata: Metadata) -> bool:
    return _own_value(metadata, "attention.causal") != "false"


def embeds(metadata: Metadata) -> bool:
    """Whether the model is made to read whole texts, and not to continue them."""
    return pooling(metadata) is not None or not is_causal(metadata)


def _own_value(metadata: Metadata, key: str) -> str | None:
    return metadata(f"{metadata('general.architecture')}.{key}")
