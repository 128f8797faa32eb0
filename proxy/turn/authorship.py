"""The check at the exit: did the model itself decide on all that is about to be sent?

The transcript knows which of its text the server wrote or a mask chose, and the parser knows where
each name, key and value stands. This module lays the two over each other. Punctuation may be the
server's. Beyond that, only a request that demands a call or a JSON answer allows anything, and only
this: the name of its only tool, a required key, and the beginning of a value.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from proxy.core.events import Repair, RepairKind, Site, ToolCall, locate
from proxy.core.request import Request
from proxy.parsing import Attempt, Part
from proxy.turn.policy.faults import Fault
from proxy.turn.transcript import Transcript

_NUMBER = re.compile(r"-?\.?[0-9]|-$")
_QUOTED_TEXT = 24
"""How many characters before a replaced token its repair quotes."""


@dataclass
class Authorship:
    """Who decided on one call or answer. With neither field set, the model wrote it all freely."""

    repairs: list[Repair] = field(default_factory=list)
    """A repair for each place at which the server decided."""
    is_altered: bool = False
    """Whether the server decided on something that it may not, so that the text must not be sent."""


def judge_call(
    attempt: Attempt, transcript: Transcript, request: Request, earlier: Sequence[Fault]
) -> Authorship:
    """`earlier` has the tries that this one replaces. The server may repeat what those had."""
    call, outcome = attempt.call, attempt.outcome
    if not (dictated := transcript.dictated(attempt.within_block or attempt.block_start)):
        return Authorship()
    own_tries = [each for each in earlier if not each.is_begun_by_server]
    is_own_name = any(call and each.name == call.name for each in own_tries)
    may_name = is_own_name or len(request.callable_tools) == 1
    may_repeat = isinstance(outcome, ToolCall) and any(e.is_start_of(outcome) for e in earlier)
    judge = _Judge(transcript.text, call.parts if call else (), may_name, may_repeat)
    found = judge.judge(dictated)
    found.is_altered |= not request.demands_call
    if isinstance(outcome, ToolCall):
        found.is_altered |= any(each.lends_value_to(outcome) for each in own_tries)
    return found


def judge_answer(parts: Sequence[Part], transcript: Transcript, start: int) -> Authorship:
    judge = _Judge(transcript.text, parts, may_name=False, may_repeat=False)
    return judge.judge(transcript.dictated(start))


class _Judge:
    """Goes through the server's decisions on one text, in order.

    Each `_judge` method gives the kind of repair to report, or None for a decision that is not
    allowed. `_chosen` has the start of each value that the mask chose from a closed set. The model
    has no value of its own there, so none can be cut.
    """

    def __init__(self, text: str, parts: Sequence[Part], may_name: bool, may_repeat: bool) -> None:
        """With `may_repeat`, the call is an earlier try with nothing changed, and more keys."""
        self._text = text
        self._parts = [part for part in parts if part.kind not in ("list", "name")]
        self._name = next((part for part in parts if part.kind == "name"), None)
        self._list = next((part for part in parts if part.kind == "list"), None)
        self._may_name = may_name
        self._may_repeat = may_repeat
        self._chosen: set[int] = set()

    def judge(self, dictated: Sequence[Site]) -> Authorship:
        found = Authorship()
        for site in dictated:
            if site.refused is None:
                kind, detail = self._judge_insertion(site), f"the server wrote {site.result!r}"
            else:
                kind = self._judge_replacement(site, site.refused)
                before = self._text[max(site.start - _QUOTED_TEXT, 0) : site.start]
                chose = repr(site.refused) if site.refused else "to stop"
                detail = f"after {before!r} the model chose {chose} and was held to {site.result!r}"
            if kind:
                found.repairs.append(locate(Repair(kind, detail), site))
            found.is_altered |= not kind
        return found

    def _judge_insertion(self, site: Site) -> RepairKind | None:
        written = [part for part in self._parts if part.kind != "bracket" and _overlap(part, site)]
        names_tool = self._name and _overlap(self._name, site)
        if not (self._may_repeat or all(part.required for part in written)):
            return None
        if names_tool and not self._may_name:
            return None
        return RepairKind.OVERRULED if written or names_tool else RepairKind.FORCED_STRUCTURE

    def _judge_replacement(self, site: Site, refused: str) -> RepairKind | None:
        chosen = self._text[site.start : site.end]
        same = len(os.path.commonprefix([refused, chosen]))  # noqa: RUF071 - these are not paths
        at, refused = site.start + same, refused[same:]
        if self._list and not self._list.start <= at < self._list.end:
            return RepairKind.FORCED_STRUCTURE
        last = next((part for part in reversed(self._parts) if part.end <= at), None)
        following = next((part for part in self._parts if part.end > at), None)
        if following and following.start < at:
            return self._judge_inside(following, at)
        wanted = refused.lstrip()
        closes = not refused or wanted.startswith(("}", ")"))
        is_after_value = bool(last and self._touches(last, at))
        if last and is_after_value and last.start not in self._chosen:
            if last.kind == "raw" or not closes:
                return None  # The value may have gone on, as in `25 * 100`.
        if wanted.startswith((",", "]")) and not (last and last.kind == "key"):
            return None  # That is the model's word on how many members there are.
        if following:
            return self._judge_before(following, wanted, is_space=bool(refused) and not wanted)
        # The model may have meant another key. Between tags, that would begin with a tag.
        may_be_key = not is_after_value and (self._list or same or wanted.startswith("<"))
        return None if wanted and not closes and may_be_key else RepairKind.FORCED_STRUCTURE

    def _judge_before(self, part: Part, wanted: str, *, is_space: bool) -> RepairKind | None:
        """The mask has led up to a key or a value, where the model `wanted` something else."""
        if part.kind == "key":
            if is_space or wanted.startswith(("'", '"')):
                return RepairKind.FORCED_STRUCTURE
            return RepairKind.OVERRULED if part.required else None
        if _NUMBER.match(wanted) and _NUMBER.match(self._text[part.start :].lstrip()):
            return None
        return self._choose(part)

    def _judge_inside(self, part: Part, at: int) -> RepairKind | None:
        """A mask may finish a required key or an enum's member, and begin a string with a pattern."""
        if part.kind == "key":
            return RepairKind.OVERRULED if part.required else None
        if part.start in self._chosen:
            return RepairKind.OVERRULED
        if at >= part.end - part.quote or _NUMBER.match(self._text[part.start : at]):
            return None
        has_pattern = any("pattern" in each or "format" in each for each in part.schema.options)
        begins = has_pattern and at == part.start + part.quote
        return self._choose(part) if begins or _is_closed_set(part) else None

    def _choose(self, part: Part) -> RepairKind:
        if _is_closed_set(part):
            self._chosen.add(part.start)
        return RepairKind.OVERRULED

    def _touches(self, part: Part, at: int) -> bool:
        """Whether `part` is a value, and nothing has yet shown at `at` that it has ended."""
        if part.kind == "raw":
            return at == part.end
        return part.kind == "literal" and not self._text[part.end : at].strip()


def _overlap(part: Part, site: Site) -> bool:
    return part.start < site.end and site.start < part.end


def _is_closed_set(part: Part) -> bool:
    types = part.schema.types
    return part.schema.is_enum or (bool(types) and types <= {"boolean", "null"})
