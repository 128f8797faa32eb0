"""The quantisation that a GGUF file's name states, and which one is taken by default."""

import re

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
