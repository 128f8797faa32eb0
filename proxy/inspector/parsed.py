"""A model's output, parsed again and split into spans that show what the parser made of it."""

from bisect import bisect, bisect_left
from typing import Any

from proxy.cases.case import Case
from proxy.core.events import Event, Reasoning, Repair, Text, ToolCall
from proxy.parsing import Span, SpanScanner, is_attempt

_MAX_REPAIRS = 100
"""The most repairs that are listed for one output."""
_MAX_SHOWN_CHARACTERS = 10_000


def describe(case: Case, *, running: bool = False) -> dict[str, Any]:
    """The spans, content, reasoning, calls and repairs of an output, which may still be `running`.

    The scanner locates only text and reasoning. A gap between those is a "call" if a call begins in
    it, and otherwise a "marker", such as `</think>`.
    """
    scanner, text = SpanScanner(case.format, case.tools, case.prompt_end), case.output
    events = scanner.feed(text)
    unfinished = [scanner.opening.start] if scanner.opening else []
    events += [] if running else scanner.finish(case.finish)
    starts = [*(attempt.block_start for attempt in scanner.attempts), *unfinished]
    ordered, spans, at = sorted(starts), [], 0
    for start, end, kind in [*scanner.spans, (len(text), len(text), "text")]:
        if start > at:
            is_call = bisect_left(ordered, at) < bisect_left(ordered, start)
            spans.append((at, start, "call" if is_call else "marker"))
        if end > max(at, start):
            spans.append((max(at, start), end, kind))
        at = max(at, end)
    return {
        "spans": [{"kind": kind, "text": text[start:end]} for start, end, kind in spans],
        "content": "".join(event.text for event in events if isinstance(event, Text)),
        "reasoning": "".join(event.text for event in events if isinstance(event, Reasoning)),
        "calls": [shown_call(event) for event in events if isinstance(event, ToolCall)],
        "repairs": _repairs(events, starts, spans, text),
    }


def shown_call(call: ToolCall) -> str:
    return f"{call.name} {call.arguments_json}"


def _repairs(
    events: list[Event], starts: list[int], spans: list[Span], text: str
) -> list[dict[str, str]]:
    """Each repair, with the call as the model wrote it (`before`) and as it was parsed (`after`).

    A repair's event has no position. It belongs to the next attempted call among the events, or to
    the last one if none follows.
    """
    outcomes = [event for event in events if is_attempt(event)]
    ends = [end for _, end, _ in spans]
    repairs: list[dict[str, str]] = []
    attempts_before = 0
    for event in events:
        if isinstance(event, Repair) and len(repairs) < _MAX_REPAIRS:
            number = max(0, min(attempts_before, len(starts) - 1))
            start = starts[number] if starts else 0
            end = ends[at] if (at := bisect(ends, start)) < len(ends) else len(text)
            outcome = outcomes[number] if number < len(outcomes) else None
            after = shown_call(outcome) if isinstance(outcome, ToolCall) else "(no call)"
            repairs.append(
                {
                    "kind": event.kind,
                    "detail": event.detail,
                    "before": _shortened(text[start:end]),
                    "after": _shortened(after),
                }
            )
        attempts_before += is_attempt(event)
    return repairs


def _shortened(text: str) -> str:
    """Consecutive calls form one span. Without a limit, each of their repairs would repeat it all."""
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else text[:_MAX_SHOWN_CHARACTERS] + "..."
