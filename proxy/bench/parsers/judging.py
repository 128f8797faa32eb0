"""What is wrong with a parser's result for one case."""

import difflib
import json
from collections import Counter
from typing import Any

from proxy.bench.parsers.adapters import Outcome
from proxy.cases.case import Case

FAULTS = {
    "lost": "lost calls",
    "invented": "invented calls",
    "altered": "altered values",
    "leaked": "leaked markers",
    "text": "other wrong text",
    "error": "errors",
}
"""Each fault's key in the JSON file, with its heading in the table of totals."""


def _canonical(arguments: str) -> str:
    """The arguments with sorted keys. They are compared as text, since in Python 1 == 1.0 == True."""
    try:
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return arguments


def comparable(outcome: Outcome) -> dict[str, Any]:
    """The outcome without what does not count: its time, outer whitespace and the order of keys."""
    calls = [(name, _canonical(arguments)) for name, arguments in outcome.calls]
    texts = {"content": outcome.content.strip(), "reasoning": outcome.reasoning.strip()}
    return texts | {"tool_calls": calls, "error": outcome.error}


def expected(case: Case) -> dict[str, Any]:
    """What the case expects, in the shape of `comparable`, with only the texts that it gives."""
    expect = case.expect or {}
    texts = {key: (expect[key] or "").strip() for key in ("content", "reasoning") if key in expect}
    calls = [(c["name"], _canonical(json.dumps(c["arguments"]))) for c in expect["tool_calls"]]
    return texts | {"tool_calls": calls, "error": ""}


def faults(case: Case, outcome: Outcome) -> Counter[str]:
    """How often each of `FAULTS` occurs. It is empty if the outcome is right."""
    wanted, got = expected(case), comparable(outcome)
    missing = Counter(wanted["tool_calls"]) - Counter(got["tool_calls"])
    extra = Counter(got["tool_calls"]) - Counter(wanted["tool_calls"])
    # A call that came with another name or other arguments is one altered call.
    altered = min(missing.total(), extra.total())
    reordered = not missing and not extra and wanted["tool_calls"] != got["tool_calls"]
    found = Counter(
        lost=missing.total() - altered,
        invented=extra.total() - altered,
        altered=altered + reordered,
        error=int(bool(outcome.error)),
    )
    for key in ("content", "reasoning"):
        if key in wanted and got[key] != wanted[key]:
            leaks = any(got[key].count(tag) > wanted[key].count(tag) for tag in case.format.tags)
            found["leaked" if leaks else "text"] = 1
    return +found  # without the counts that are zero


def diff(case: Case, outcome: Outcome, against: dict[str, Any], label: str) -> str:
    """The model's output, and then a diff from `against`, named `label`, to the outcome."""

    def lines(result: dict[str, Any]) -> list[str]:
        texts = [f"{key}: {result[key]!r}" for key in against if key != "tool_calls"]
        return texts + [f"call: {name} {arguments}" for name, arguments in result["tool_calls"]]

    changed = difflib.unified_diff(
        lines(against), lines(comparable(outcome)), label, "got", lineterm=""
    )
    return "\n".join([f"output: {case.output!r}", *(c for c in changed if not c.startswith("@@"))])
