"""Recoveries: one more try for a turn on which an agent would stall, although nothing in it is invalid.

None of them makes the model call. Small models that are asked whether they meant to call often do
so to please, even after a finished answer. So each recovery needs a sign that a sound turn lacks.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from proxy.core.events import Repair, RepairKind
from proxy.core.request import Message, Request
from proxy.turn.policy import notes
from proxy.turn.policy.steps import Inject, Rewind, RewindCause, Situation, Steps

_Calls = tuple[tuple[str, str], ...]
"""The name and the arguments of each call of one turn."""

_REPEATS = 3
_MIN_TOKENS = 64
"""Under a lower token limit, no answer would fit behind the sentence that ends the reasoning."""
_MIN_ROOM, _MAX_ROOM = 96, 2048
_LAST_CHARACTERS = 400
_SENTENCE_END = re.compile(r"[.!?]\s+|\n")
_INTENT = re.compile(
    r"((now|next|first|then|ok|okay|sure|so),? )*"
    r"(let me|let['’]s|I['’]ll|I will|I['’]m going to|I am going to) ((now|first|also|just) )?"
    r"(add|call|check|count|create|delete|edit|examine|fetch|find|fix|get|inspect|list|look|open|"
    r"read|remove|run|search|take a look|test|try|update|use|verify|write)\b[^?]*",
    re.IGNORECASE,
)
_NOT_YET = re.compile(
    r"\b(if|once|when|whenever|after|unless|until|soon|later|tomorrow|again in|back|"
    r"next time|from now on|in (the )?future|going forward)\b",
    re.IGNORECASE,
)
_ASKS_USER = re.compile(r"\b(please|paste|enter|provide|tell me|let me know)\b", re.IGNORECASE)


def announces(text: str) -> bool:
    """Whether a reply ends on a colon, or on an English sentence like "Now I'll run the tests."."""
    last = _SENTENCE_END.split(text.rstrip()[-_LAST_CHARACTERS:])[-1]
    if last.endswith((":", "\N{FULLWIDTH COLON}")):
        return not _ASKS_USER.search(last)
    return bool(_INTENT.fullmatch(last)) and not _NOT_YET.search(last)


def reasoning_limit(max_tokens: int) -> int | None:
    """How many tokens of reasoning leave room for an answer, which gets about a quarter."""
    if max_tokens < _MIN_TOKENS:
        return None
    room = min(max(max_tokens // 4, _MIN_ROOM), _MAX_ROOM, max_tokens // 2)
    return max_tokens - room


def on_empty_turn(situation: Situation, position: int) -> Steps:
    """The model said nothing. If it does so again, that is its answer."""
    was_tried = situation.tried(RewindCause.EMPTY_ANSWER, RewindCause.ROLE_TOKEN)
    if was_tried or not situation.request.generation_prompt:
        return ()
    detail, rules = "the turn had neither text nor a call", situation.rules_without_mask
    rewind = Rewind(position, rules, detail, RewindCause.EMPTY_ANSWER, kind=RepairKind.EMPTY_TURN)
    return rewind, Inject(notes.EMPTY)


def on_text_only(situation: Situation, text: str, end: int) -> Steps:
    """The model stopped at `end`. If its `text` announces an action, it gets a new paragraph, once.

    If anything but a call comes there, the turn ends as it was. There is no note, since a model
    tends to answer that in place of calling.
    """
    if situation.rewinds or not announces(text):
        return ()
    detail = "the model announced an action and stopped, so it was let go on"
    kind, gap = RepairKind.ANNOUNCED_ACTION, "\n" if text.endswith("\n") else "\n\n"
    return (Rewind(end, situation.rules, detail, RewindCause.GO_ON, gap, kind=kind),)


def on_history(request: Request) -> Steps:
    """Tell a model that keeps getting the same result, before it writes. It may still call again."""
    calls, count = _repeated_calls(request.messages)
    if not count or count % _REPEATS or not request.callable_tools:
        return ()
    names = " and ".join(dict.fromkeys(name for name, _ in calls))[:200]
    detail = f"calling {names} gave the same result {count} times, and the model was told so"
    return (Inject(notes.repeated(names, count), repair=Repair(RepairKind.REPEATED_CALL, detail)),)


def _repeated_calls(messages: Sequence[Message]) -> tuple[_Calls, int]:
    """The last turn's calls, and how often they have had their results since anything new happened.

    So `test, edit, test, edit, test` has no repeats if the edits differ, and `a, b, a, b, a, b` has.
    """
    starts = [at for at, message in enumerate(messages) if message.role == "assistant"]
    first = max((at for at in starts if not messages[at].calls), default=-1)
    seen, calls, count = set(), _Calls(), 0
    counts: Counter[object] = Counter()
    for start, end in pairwise([*(at for at in starts if at > first), len(messages)]):
        made = messages[start].calls
        calls = tuple((call.name, json.dumps(call.arguments, sort_keys=True)) for call in made)
        results = [each for each in messages[start:end] if each.role == "tool"]
        step = calls, tuple((each.content, *(i.digest for _, i in each.images)) for each in results)
        if step not in seen:
            seen.add(step)
            counts.clear()
        counts[step] += 1
        count = counts[step]
    return calls, count
