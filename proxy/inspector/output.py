"""A model's output as the page shows it: its spans, and what was recorded while it was read.

A turn and output that is pasted into the playground both come through here.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from proxy.cases.case import Case
from proxy.core.events import RECOVERIES, Reasoning, Repair, RepairKind, Text, ToolCall
from proxy.core.request import Request
from proxy.parsing import Span, SpanScanner
from proxy.turn.events import Usage
from proxy.turn.policy.faults import FaultFinder
from proxy.turn.snapshot import TurnSnapshot
from proxy.turn.trace import Injected, Repaired, TurnRecord

Json = dict[str, Any]

SERIOUS = frozenset(
    {
        *RECOVERIES,
        RepairKind.DOUBTFUL_VALUE,
        RepairKind.EXTRA_CALL,
        RepairKind.INVALID_ANSWER,
        RepairKind.INVALID_CALL,
        RepairKind.LOOP,
        RepairKind.MISSING_CALL,
        RepairKind.NOT_A_LITERAL,
        RepairKind.OVERRULED,
        RepairKind.REGENERATED,
        RepairKind.TRUNCATED_CALL,
        RepairKind.UNPARSEABLE_CALL,
        RepairKind.WITHHELD_CALL,
    }
)
"""After one of these repairs, the client may not have what the model first meant."""
_LONGEST_MARK = 30
"""A repair of more text than this is pinned to its end, and the text itself is not marked."""


class Delivered:
    """The text, the reasoning and the calls that one answer has given its client."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[ToolCall] = []

    def add(self, events: Iterable[object]) -> None:
        for event in events:
            if isinstance(event, Text):
                self.text.append(event.text)
            elif isinstance(event, Reasoning):
                self.reasoning.append(event.text)
            elif isinstance(event, ToolCall):
                self.calls.append(event)

    def compact(self) -> None:
        """A piece of text takes far more memory than its characters."""
        self.text, self.reasoning = ["".join(self.text)], ["".join(self.reasoning)]


def describe(turn: TurnSnapshot, delivered: Delivered) -> Json:
    return {
        "spans": list(_pieces(turn)),
        "events": [_event(entry) for entry in turn.entries],
        "unreported": turn.unreported,
        "content": "".join(delivered.text),
        "reasoning": "".join(delivered.reasoning),
        "calls": [{"name": c.name, "arguments": c.arguments_json} for c in delivered.calls],
    }


def describe_pasted(case: Case) -> Json:
    """As in a turn, a call is checked against the tools."""
    scanner = SpanScanner(case.format, case.tools, case.prompt_end)
    record, delivered = TurnRecord(lambda: case.output), Delivered()
    events = scanner.feed(case.output) + scanner.finish(case.finish)
    delivered.add(events)
    for event in events:
        if isinstance(event, Repair):
            record.add_repair(event)
    finder = FaultFinder(Request(tools=case.tools), case.format)
    for attempt in scanner.attempts:
        fault = finder.find(attempt, "", (), is_provoked=False)
        if fault and (repair := fault.as_repair):
            record.add_repair(repair)
    spans = [span for span in scanner.spans() if span[1] > span[0]]
    turn = TurnSnapshot("", 0, Usage(0), text=case.output, spans=spans)
    return describe(replace(turn, entries=record.entries, unreported=record.unreported), delivered)


def _event(entry: Repaired | Injected) -> Json:
    if isinstance(entry, Injected):
        return {"type": "note"} | asdict(entry)
    return {"type": "repair", "serious": entry.kind in SERIOUS} | asdict(entry)


def _pieces(turn: TurnSnapshot) -> Iterator[Json]:
    """The spans, cut wherever a mark begins or ends, with the pins and the asides between them.

    A pin has no text. It holds the numbers of the events that happened there, counted from 1.
    """
    text, asides, prefilled = turn.text, turn.asides, turn.prefill_characters
    # The parser never gets a role token, nor what a rewind has only just put in.
    spans: list[Span] = [*turn.spans, (turn.spans[-1][1] if turn.spans else 0, len(text), "marker")]
    pins: defaultdict[int, list[int]] = defaultdict(list)
    opened: Counter[int] = Counter()
    for number, entry in enumerate(turn.entries, 1):
        for change in entry.changes if isinstance(entry, Repaired) else ():
            if change.in_output:
                pins[change.end].append(number)
                if change.end - change.start <= _LONGEST_MARK:
                    opened[change.start] += 1
                    opened[change.end] -= 1
    starts = [start for start, _, _ in spans]
    cuts = sorted({*starts, *pins, *opened, *asides, prefilled, len(text)})
    marks = 0
    for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True):
        if start in pins:
            yield {"kind": "pin", "text": "", "events": pins[start]}
        if start in asides:
            yield {"kind": "note", "text": asides[start]}
        marks += opened[start]
        if piece := text[start:end]:
            kind = "prefill" if start < prefilled else spans[bisect(starts, start) - 1][2]
            yield {"kind": kind, "text": piece} | ({"marked": True} if marks else {})
