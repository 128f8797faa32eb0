"""Why an attempt failed, judged only by what any server's client can see."""

import json
import re
from collections import Counter
from enum import StrEnum

from proxy.bench.models.whole.attempt import Attempt, TurnRun
from proxy.bench.tasks import is_valid

_ANNOUNCES = re.compile(
    r"(:|\b(let me(?! know)|let's|I will|I'll|I am going to|I'm going to)\b[^.!?]*[.!]?)\s*$",
    re.IGNORECASE,
)
"""A last sentence, in English, after which an action should have come."""
_REPEATS = 3


class Failure(StrEnum):
    """A server might prevent those before `UNASKED_CALL`. The others are the model's decisions."""

    ERROR = "error"
    TOKEN_LIMIT = "token limit"
    EMPTY_TURN = "empty turn"
    CALL_AS_TEXT = "call as text"
    DEMAND_IGNORED = "demand ignored"
    ANNOUNCED = "announced, then stopped"
    REPEATED_CALL = "repeated call"
    INVALID_CALL = "invalid call"
    UNASKED_CALL = "unasked call"
    STEP_LIMIT = "step limit"
    NOT_DONE = "not done, or done wrongly"
    WRONG_ANSWER = "wrong answer"

    @property
    def is_preventable(self) -> bool:
        order = list(Failure)
        return order.index(self) < order.index(Failure.UNASKED_CALL)


def failure_of(attempt: Attempt) -> Failure | None:
    """The first class that fits the attempt's last turn, or None if the task is finished."""
    run = attempt.turns[-1]
    if run.is_right:
        return None
    if run.error:
        return Failure.ERROR
    last, repeats = run.answers[-1], Counter(map(json.dumps, run.calls))
    has_stopped = not last.calls and run.result is None
    signs = {
        # After this the task is lost, whatever the server does next.
        Failure.UNASKED_CALL: run.unasked,
        Failure.TOKEN_LIMIT: last.finish == "length",
        Failure.EMPTY_TURN: has_stopped and not last.text.strip(),
        Failure.CALL_AS_TEXT: has_stopped and _has_call_in_text(run),
        Failure.DEMAND_IGNORED: has_stopped and attempt.task.demand,
        Failure.ANNOUNCED: has_stopped and _ANNOUNCES.search(last.text),
        Failure.REPEATED_CALL: last.calls and max(repeats.values(), default=0) >= _REPEATS,
        Failure.INVALID_CALL: run.calls and not is_valid(run.calls[-1][0], run.tools),
        Failure.STEP_LIMIT: last.calls and run.result is None,
        Failure.NOT_DONE: not run.has_right_state,
    }
    return next((failure for failure, sign in signs.items() if sign), Failure.WRONG_ANSWER)


def _has_call_in_text(run: TurnRun) -> bool:
    """It finds `"name": "find"`, `find(` and a tag such as `<tool_call>` or `<function=`."""
    names = "|".join(re.escape(tool["function"]["name"]) for tool in run.tools)
    pattern = rf"""name["']\s*:\s*["']({names})["']|\b({names})\(|<\|?(tool_call|function)"""
    return bool(re.search(pattern, run.answers[-1].text))
