"""Whether a format parses what a template writes, tested on probes that no rule was derived from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from proxy.core.errors import FormatError
from proxy.core.events import Reasoning, Repair, RepairKind, Text, ToolCall
from proxy.core.request import Message, PastCall
from proxy.formats import Format
from proxy.formats.rules import Kind, Rule
from proxy.formats.writing import write_calls, write_id
from proxy.parsing import Scanner
from proxy.prompt.template.learning.layout import TurnLayout
from proxy.prompt.template.learning.turns import RenderedTurn, TurnRenderer, tools_of
from proxy.prompt.template.probes import CALLS


def _calls(*calls: tuple[str, dict[str, Any]]) -> tuple[PastCall, ...]:
    return tuple(PastCall(f"k7q{n}mw2zp", name, given) for n, (name, given) in enumerate(calls))


@dataclass(frozen=True)
class Probe:
    """One assistant message to render and parse back."""

    subject: str
    """What it tests, in the words that a refusal gives as its reason."""
    calls: tuple[PastCall, ...] = ()
    text: str = ""
    reasoning: str = ""
    earlier: tuple[Message, ...] = ()
    """The history before the question that this message answers."""
    lookalikes: tuple[dict[str, Any], ...] = ()
    """Other arguments. If the template writes one of them just like the probe's own, it has lost
    the value. No grammar could recover it, so the probe is skipped.
    """
    required: bool = False
    """Whether no grammar is learned from a template that fails to write it."""
    needs_escapes: bool = False
    """Whether it is skipped for Python calls whose strings the template does not escape."""
    tolerated: frozenset[str] = frozenset()
    """The repairs that parsing it may need."""


@dataclass(frozen=True)
class ProbeResult:
    """What the parser made of a probe's text. `right_text` covers the reasoning too."""

    right_calls: bool
    right_text: bool
    repairs: list[str]
    text: str


_TIDES = ("tide_table", {"days": 12, "port": "Leith docks"})
_FERRY = ("ferry", {"route": "Uig to Tarbert"})
_EARLIER = (
    Message("user", "An earlier question."),
    Message("assistant", calls=(PastCall("k7q9mw2zp", *_FERRY),)),
    Message("tool", "An earlier result.", call_id="k7q9mw2zp"),
    Message("assistant", "An earlier answer."),
)
_TYPED = {
    "count": -12,
    "ratio": 0.5,
    "yes": True,
    "no": False,
    "shelves": [1, 2],
    "plan": {"steps": [{"name": "dry", "to": 600}], "hold": {"alarm": True, "code": "08"}},
    "none_yet": [],
    "extras": {},
}
_AMBIGUOUS = {"agent": "007", "rank": "42", "flag": "true", "tags": "[1, 2]", "meta": "{}"}
_PADDED = "\n  two\n\nlines \n"
_PROSE = 'Since a < b, use <b>bold</b>, [x, y] or {"name": "Oban"}: that is all.'
_REASONING = "First the tides.\n\nThen 12 < 13."

_BASIC = Probe("ordinary calls", CALLS, required=True)
_PROBES = (
    _BASIC,
    Probe("a single call", _calls(_FERRY)),
    Probe(
        "a call in a later turn",
        _calls(_TIDES),
        earlier=_EARLIER,
        # Some templates open the block only once in a conversation.
        tolerated=frozenset({RepairKind.MISSING_OPEN_TAG}),
    ),
    Probe("three calls", _calls(("mcp__sea-maps.v2", {"from-stop": "Quay"}), _FERRY, _TIDES)),
    Probe(
        "a call without arguments",
        _calls(("now", {})),
        tolerated=frozenset({RepairKind.ZERO_ARGUMENTS}),
    ),
    Probe("numbers, booleans and containers", _calls(("kiln", _TYPED)), required=True),
    Probe("strings that look like other values", _calls(("badge", _AMBIGUOUS)), required=True),
    Probe("Unicode and punctuation", _calls(("card", {"text": "Zoë, 東京 🌊: <a> & {b} = [c];"}))),
    Probe("null", _calls(("gauge", {"flow": None})), lookalikes=({}, {"flow": ""})),
    Probe("an empty string", _calls(("gauge", {"note": ""})), lookalikes=({},)),
    Probe(
        "whitespace around a string",
        _calls(("save", {"text": _PADDED})),
        lookalikes=({"text": _PADDED.strip()},),
        needs_escapes=True,
    ),
    Probe(
        "quotes and backslashes",
        _calls(("save", {"text": 'say "it\'s"\n\tC:\\new\\x', "then": 1})),
        needs_escapes=True,
    ),
    Probe("an answer", text=_PROSE),
    Probe("text before a call", _calls(_TIDES), text="One moment, I will look."),
    Probe("reasoning before an answer", text="About twelve hours.", reasoning=_REASONING),
    Probe("reasoning before a call", _calls(_TIDES), reasoning=_REASONING),
)


class Examiner:
    """Tests formats against the probes as one template renders them.

    `_turns` caches each rendering by the probe's subject and the format's way of writing ids, since
    nothing else about a format changes the text. So trying every built-in format takes few
    renderings.
    """

    def __init__(self, renderer: TurnRenderer, layout: TurnLayout) -> None:
        self.renderer = renderer
        self.layout = layout
        self._turns: dict[tuple[str, str | None], RenderedTurn | None] = {}

    def may_fit(self, format: Format) -> bool:
        """Whether `format` could begin to parse the basic probe. This is far cheaper than trying."""
        turn, start = self._turn(_BASIC, format), format.automaton.start
        if not turn:
            return False
        if any(len(text) > 2 and text in turn.prompt + turn.output for text in start.markers):
            return True
        firsts = [*start.markers, *["{"] * bool(start.object), *[CALLS[0].name] * bool(start.slots)]
        return self.layout.block(turn.output).lstrip().startswith(tuple(firsts))

    def parse_probe(self, format: Format, probe: Probe = _BASIC) -> ProbeResult | None:
        """None if the probe is skipped, because the template does not write it or loses its value."""
        turn = self._turn(probe, format)
        if not turn:
            return None
        output = self.layout.until_end(turn.output, format.stops)
        if probe.needs_escapes and _is_unescaped(probe, output, format):
            return None
        if probe.text and probe.calls and not _has_opener(format):
            return None  # a call with no marker counts only as the whole answer
        # If the output begins inside the reasoning, the opener was in the generation prompt.
        opened = probe.reasoning and output.lstrip().startswith(probe.reasoning)
        prompt = turn.prompt + turn.generation_suffix if opened else turn.prompt
        return _parse(self._within_call_limit(probe), format, prompt, output)

    def first_failure(self, format: Format, *, built_in: bool = False) -> str:
        """The subject of the first probe that `format` gets wrong, or "" if there is none.

        A `built_in` format serves many templates and is not tailored to the slips of one. So it may
        need repairs, other than drift, on all probes but the basic one.
        """
        for probe in [_BASIC] if built_in else _PROBES:
            if probe.required and not self._turn(probe, format):
                return probe.subject
        for probe, result in self._results(format):
            repairs = set(result.repairs) - probe.tolerated
            if built_in and probe is not _BASIC:
                repairs &= {RepairKind.FORMAT_DRIFT}
            if repairs or not (result.right_calls and result.right_text):
                return probe.subject
        return ""

    def _results(self, format: Format) -> Iterator[tuple[Probe, ProbeResult]]:
        for probe in _PROBES:
            if result := self.parse_probe(format, probe):
                yield probe, result
        # A template may know the markers of reasoning, and yet never write any.
        if span := self.layout.reasoning:
            probe = Probe("reasoning", text="About twelve hours.", reasoning=_REASONING)
            opener = "".join(self.layout.text_openers[:1])
            output = span.opener + _REASONING + span.closer + opener + probe.text
            yield probe, _parse(probe, format, "", output)

    def _within_call_limit(self, probe: Probe) -> Probe:
        return (
            probe if self.renderer.quirks.parallel_calls else replace(probe, calls=probe.calls[:1])
        )

    def _turn(self, probe: Probe, format: Format) -> RenderedTurn | None:
        key = (probe.subject, write_id(format, "name", 0))
        if key not in self._turns:
            self._turns[key] = self._render(self._within_call_limit(probe), format)
        return self._turns[key]

    def _render(self, probe: Probe, format: Format) -> RenderedTurn | None:
        renderer = replace(self.renderer, format=format)
        if probe.reasoning and not self.layout.reasoning:
            return None
        message = Message("assistant", probe.text, probe.reasoning, probe.calls)
        options = renderer.quirks.thinking_on if probe.reasoning else {}
        turn = renderer.turn(message, options, probe.earlier)
        for arguments in probe.lookalikes:
            lookalike = replace(message, calls=(replace(probe.calls[0], arguments=arguments),))
            if renderer.turn(lookalike) == turn:
                return None
        if turn and (len(probe.calls) > 2 or (probe.text and probe.calls)):
            # Some templates leave out the last part of such a turn, or end the turn before it.
            if probe.calls[-1].name not in self.layout.until_end(turn.output):
                return None
        return turn


def round_trips(format: Format) -> bool:
    """Whether the calls that we write in this format, as for a history, parse back to themselves."""
    probe = Probe("", _calls(("kiln", _TYPED), ("badge", _AMBIGUOUS)))
    for calls in (probe.calls[:1], probe.calls[1:]):
        try:
            text = write_calls(format, [(call.name, call.arguments) for call in calls])
        except FormatError:
            return False
        output = TurnLayout().until_end(text, format.stops)
        if not _parse(replace(probe, calls=calls), format, "", output).right_calls:
            return False
    return True


def _has_opener(format: Format) -> bool:
    start = format.automaton.start
    return not start.expects_name and not start.markers.keys() & {"[", "{"}


def _is_unescaped(probe: Probe, output: str, format: Format) -> bool:
    """Whether the template put a string into a Python call unescaped, which no parser can undo."""
    is_python = Kind.PYTHON_ARGUMENTS in format.kinds(Rule("call"))
    return is_python and probe.calls[0].arguments["text"] in output


def _parse(probe: Probe, format: Format, prompt: str, output: str) -> ProbeResult:
    scanner = Scanner(format, tools_of(probe.calls), prompt)
    events = scanner.feed(output) + scanner.finish("stop")
    text = "".join(event.text for event in events if isinstance(event, Text)).strip()
    reasoning_text = "".join(event.text for event in events if isinstance(event, Reasoning)).strip()
    calls = [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)]
    expected = [(call.name, call.arguments) for call in probe.calls]
    written = [part if part in output else "" for part in (probe.text, probe.reasoning)]
    # Some templates write the text before a call as reasoning.
    moved = bool(probe.calls) and not probe.reasoning and [reasoning_text, text] == written
    repairs = [event.kind for event in events if isinstance(event, Repair)]
    if probe.reasoning:
        repairs = [kind for kind in repairs if kind != RepairKind.CALL_IN_REASONING]
    return ProbeResult(
        json.dumps(calls, sort_keys=True) == json.dumps(expected, sort_keys=True),
        [text, reasoning_text] == written or moved,
        repairs,
        text,
    )
