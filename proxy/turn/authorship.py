"""The check at the exit: did the model itself decide on all that is about to be sent?

The transcript knows which of its text the server wrote or a mask chose, and the parser knows where
each name, key and value stands. This module lays the two over each other. Punctuation may be the
server's. Beyond that, only a request that demands a call or a JSON answer allows anything, and only
this: the name of its only tool, a required key, and the beginning of a value.
"""

import os
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from proxy.core.events import Repair, RepairKind, Site, locate
from proxy.parsing import Part

_NUMBER = re.compile(r"-?\.?[0-9]|-$")
_QUOTED_TEXT = 24
"""How many characters before a replaced token its repair quotes."""


@dataclass
class Authorship:
    """Who decided on one call or answer. With neither field set, the model wrote it all freely."""

    repairs: list[Repair] = field(default_factory=list)
    """One for each place at which the server decided."""
    is_altered: bool = False
    """Whether it decided on something that it may not, so that the text must not be sent."""


def authorship(
    text: str, parts: Sequence[Part], dictated: Sequence[Site], *, demanded: bool, may_name: bool
) -> Authorship:
    """`parts` and `dictated` are places in `text`. With `may_name`, only one tool may be called."""
    found = Authorship()
    for site in dictated:
        if site.refused is None:
            kinds = {part.kind for part in parts if part.start < site.end and site.start < part.end}
            kind = _judge_insertion(kinds, may_name=may_name)
            detail = f"the server wrote {text[site.start : site.end]!r}"
        else:
            kind = _judge_replacement(text, parts, site.start, site.refused, site.end)
            before = text[max(site.start - _QUOTED_TEXT, 0) : site.start]
            chose = repr(site.refused) if site.refused else "to stop"
            detail = f"after {before!r} the model chose {chose} and was held to {site.result!r}"
        if kind and demanded:
            found.repairs.append(locate(Repair(kind, detail), site))
        else:
            found.is_altered = True
    return found


def _judge_insertion(kinds: Set[str], *, may_name: bool) -> RepairKind | None:
    """How to report text that the server wrote over parts of these kinds. None if it is not allowed."""
    if kinds - {"list", "bracket", *["name"] * may_name}:
        return None
    return RepairKind.OVERRULED if "name" in kinds else RepairKind.FORCED_STRUCTURE


def _judge_replacement(
    text: str, parts: Sequence[Part], start: int, refused: str, end: int
) -> RepairKind | None:
    """The same for a mask, which put the text from `start` to `end` in the place of `refused`."""
    same = len(os.path.commonprefix([refused, text[start:end]]))  # noqa: RUF071 - not paths
    at, refused = start + same, refused[same:]
    whole = next((part for part in parts if part.kind == "list"), None)
    if whole and not whole.start <= at < whole.end:
        return RepairKind.FORCED_STRUCTURE
    inner = [part for part in parts if part.kind not in ("list", "name")]
    last = next((part for part in reversed(inner) if part.end <= at), None)
    following = next((part for part in inner if part.end > at), None)
    if following and following.start < at:
        return _judge_inside(text, following, at)
    wanted = refused.lstrip()
    closes = not refused or wanted.startswith(("}", ")"))
    # A comma or the end of a list is the model's word on how many members there are.
    if wanted.startswith((",", "]")) or (last and _would_go_on(text, last, at, closes=closes)):
        return None
    if not following:
        return RepairKind.FORCED_STRUCTURE if closes or not wanted else None
    if following.kind == "key":
        if wanted.startswith(("'", '"')) or (refused and not wanted):
            return RepairKind.FORCED_STRUCTURE
        return RepairKind.OVERRULED if following.required else None
    changes_number = _NUMBER.match(wanted) and _NUMBER.match(text[following.start :].lstrip())
    return None if changes_number else RepairKind.OVERRULED


def _judge_inside(text: str, part: Part, at: int) -> RepairKind | None:
    """A mask may finish a required key or an enum's member, and begin a string that has a pattern."""
    if part.kind == "key":
        return RepairKind.OVERRULED if part.required else None
    is_number = part.kind != "raw" and not part.quote
    if is_number or at >= part.end - part.quote or _NUMBER.fullmatch(text[part.start : at]):
        return None
    has_pattern = any("pattern" in option or "format" in option for option in part.schema.options)
    begins = has_pattern and at == part.start + part.quote
    return RepairKind.OVERRULED if begins or part.schema.is_enum else None


def _would_go_on(text: str, last: Part, at: int, *, closes: bool) -> bool:
    """Whether the refused text might have belonged to the value before it, as in `25 * 100`."""
    if last.kind == "raw":
        return at == last.end
    return last.kind == "literal" and not closes and not text[last.end : at].strip()
