"""The events that wait for the client.

`EventEmitter` queues them, and sees to it that a rewind sends nothing twice. `StopFilter` holds back
text that may be a stop string, and `ReasoningCut` text that may yet turn out to be reasoning.
"""

import logging
import os
from collections import Counter
from collections.abc import Iterable

from proxy.constraint.guide import BUDGET_SENTENCE
from proxy.core.events import (
    ArgumentsDelta,
    CallStart,
    Event,
    Reasoning,
    Repair,
    RepairKind,
    Site,
    Text,
    ToolCall,
    dropping,
    locate,
)
from proxy.core.request import Request
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Piece
from proxy.formats import Format
from proxy.parsing import Scanner, is_attempt
from proxy.turn.events import TokenLogprob, TurnEvent
from proxy.turn.trace import TurnRecord

_log = logging.getLogger("proxy.turn")


def logprob_events(pieces: Iterable[Piece], vocabulary: Vocabulary) -> list[TokenLogprob]:
    """The events for the pieces' logprobs. There is none for a stop token, or if none was asked for."""
    texts = vocabulary.pieces
    return [
        TokenLogprob(
            texts[piece.token],
            piece.logprob,
            tuple((texts[token], logprob) for token, logprob in piece.alternatives),
        )
        for piece in pieces
        if piece.logprob is not None and piece.token not in vocabulary.stops
    ]


class StopFilter:
    """Cuts one turn's text at the first stop string.

    `_held` is the end of the text so far if that could be the start of a stop string: with the stop
    string `END`, feeding `the EN` returns `the `. Once `found` is set, no more text comes out.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """The text that is certainly before any stop string."""
        if not self._stops or self.found:
            return "" if self.found else text
        text, self._held = self._held + text, ""
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            _, at, self.found = min(hits)
            return text[:at]
        earliest = max(0, len(text) - max(map(len, self._stops)))
        for at in range(earliest, len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                text, self._held = text[:at], text[at:]
                break
        return text

    def flush(self) -> str:
        """The text that was held back, for when no more can follow it."""
        held, self._held = self._held, ""
        return held


class EventEmitter:
    """Queues the events for the client, and counts those that went before.

    After a rewind, a new parser gives all the events again from the start of the turn. For each type
    of event, `_seen` counts what the current parser has given, and `_sent` the most that any parser
    has given, so `_seen` never exceeds `_sent`. Only what raises `_sent` is new. Text is counted in
    characters: if "Hello" was sent and the new parser gives "Hello there", " there" goes out.

    New events collect in `_ready` until `take`. From the first call that repeats an earlier one they
    collect in `_held` instead, except for repairs, until the turn's end shows whether the repeats were
    a loop. `_logprobs` go out with the next event that is not a repair.
    """

    def __init__(
        self, request: Request, vocabulary: Vocabulary, prefilled: list[Event], record: TurnRecord
    ) -> None:
        """`prefilled` is what the parser makes of the request's prefill, which the client has."""
        self.stops = StopFilter(request.stop)
        self.calls = 0
        self.text: list[str] = []
        """The pieces of the answer's text so far."""
        self._logprobs: list[TokenLogprob] = []
        self._vocabulary = vocabulary
        self._one_call = request.one_call
        self._ready: list[TurnEvent] = []
        self._held: list[TurnEvent] | None = None
        self._repeats: list[ToolCall] = []
        self._sent: Counter[type] = Counter()
        self._seen: Counter[type] = Counter()
        self._record = record
        self._unmatched_prefill: dict[type, str] = {
            kind: "".join(
                e.text for e in prefilled if isinstance(e, Text | Reasoning) and type(e) is kind
            )
            for kind in (Text, Reasoning)
        }

    @property
    def has_text(self) -> bool:
        return bool(self._sent[Text])

    @property
    def streaming_call(self) -> bool:
        """Whether the client has the start of a call, and not its end."""
        return bool(self._sent[CallStart])

    @property
    def had_truncated_call(self) -> bool:
        return RepairKind.TRUNCATED_CALL in self._record.counts

    def begin_replay(self) -> None:
        """The parser starts over, so its events are counted from the start too."""
        self._seen.clear()

    def skip_first_space(self) -> None:
        """After a lead-in, the answer's first word comes with a space that belongs to the lead-in."""
        self._unmatched_prefill[Text] += " "

    def add_logprobs(self, pieces: list[Piece]) -> None:
        self._logprobs += logprob_events(pieces, self._vocabulary)

    def drop_logprobs(self, last_pieces: list[Piece]) -> None:
        """Forget the logprobs of the turn's last pieces, unless they have gone out."""
        count = len(logprob_events(last_pieces, self._vocabulary))
        del self._logprobs[max(0, len(self._logprobs) - count) :]

    def put(self, event: Event) -> None:
        """Queue whatever is new in one of the parser's events."""
        if self.stops.found:
            return
        if isinstance(event, Repair):
            if self._count_new(Repair, 1):
                self.report(event)
                if is_attempt(event):
                    self._forget_open_call()
        elif isinstance(event, Text | Reasoning):
            text = self._without_prefill(type(event), self._new_text(type(event), event.text))
            self._send(Text(self.stops.feed(text)) if isinstance(event, Text) else Reasoning(text))
        elif isinstance(event, ToolCall):
            self._count_new(ToolCall, 1)  # It is being replayed. A new call goes to `put_call`.
        elif self._seen[ToolCall] == self._sent[ToolCall] and not (self._one_call and self.calls):
            # While the two counts differ, the parser is replaying a call that was sent whole.
            self._put_partial_call(event)

    def put_own_words(self, text: str) -> None:
        """Queue text that the server has written, which no parser has given."""
        self._send(Text(self.stops.flush() + text))

    def report(self, repair: Repair | None) -> None:
        """Record, log and queue a repair, without asking whether it is a replay."""
        if repair and self._record.add_repair(repair):
            # The other details quote what the model wrote, which may hold a secret.
            is_about_request = repair.kind.startswith(("skipped-", RepairKind.TRUNCATED_INPUT))
            detail = (
                repair.detail if is_about_request else "the response and the inspector say more"
            )
            _log.info("%s: %s", repair.kind, detail.encode("unicode_escape").decode()[:300])
            self._ready.append(repair)

    def put_call(self, call: ToolCall, *, is_repeat: bool) -> None:
        """Queue a new call, which the reviewer has checked. One that was streamed must be completed."""
        if self.stops.found:
            return None
        self._count_new(ToolCall, 1)
        if is_repeat and not self.streaming_call:
            self._held = self._held or []
            self._repeats.append(call)
        self._forget_open_call()
        if self._one_call and self.calls:
            detail = f"only one call is allowed, so {call.name!r} was dropped"
            return self.report(dropping(call, Repair(RepairKind.EXTRA_CALL, detail)))
        self._send(Text(self.stops.flush()))
        self._send(call)
        self.calls += 1

    def drop_repeats(self) -> bool:
        """A limit has ended the turn, so its repeated calls were a loop. Return whether it had any."""
        repeats = {id(call) for call in self._repeats}
        if self._held is not None:
            self._held = [event for event in self._held if id(event) not in repeats]
            if RepairKind.LOOP not in self._record.counts:
                detail = f"a limit ended the turn, so {len(repeats)} repeated calls were dropped"
                self.report(dropping(self._repeats[0], Repair(RepairKind.LOOP, detail)))
        return bool(repeats)

    def take(self, *, last: bool = False) -> list[TurnEvent]:
        """The events that are ready. At the `last` call, all that was held back comes too."""
        if last:
            self._ready += self._held or []
            self._held = None
            self._ready += self._logprobs
            self._logprobs = []
            self._send(Text(self.stops.flush()))
        ready, self._ready = self._ready, []
        return ready

    def _put_partial_call(self, part: CallStart | ArgumentsDelta) -> None:
        """These events are counted for the open call alone, and not over the whole turn."""
        if isinstance(part, ArgumentsDelta):
            return self._send(ArgumentsDelta(self._new_text(ArgumentsDelta, part.text)))
        if self._seen[CallStart]:  # The parser now reads the same text as another call.
            self._forget_open_call()
        if self._count_new(CallStart, 1):
            self._send(Text(self.stops.flush()))
            self._send(part)

    def _forget_open_call(self) -> None:
        for counts in (self._seen, self._sent):
            counts[CallStart] = counts[ArgumentsDelta] = 0

    def _count_new(self, kind: type, size: int) -> int:
        """Count `size` more events or characters of this kind, and return how many of them are new."""
        self._seen[kind] += size
        new = min(size, max(0, self._seen[kind] - self._sent[kind]))
        self._sent[kind] += new
        return new

    def _new_text(self, kind: type, text: str) -> str:
        return text[len(text) - self._count_new(kind, len(text)) :]

    def _without_prefill(self, kind: type, text: str) -> str:
        """Remove the start of `text` that repeats the request's prefill.

        The texts are compared, because a count could be wrong: the prefill `<thi` parses as text on
        its own, but is no text at all once the model has added `nk>`.
        """
        known = self._unmatched_prefill[kind]
        if not known or not text:
            return text
        same = len(os.path.commonprefix([known, text]))  # noqa: RUF071 - these are not paths
        self._unmatched_prefill[kind] = known[same:] if same == len(text) else ""
        return text[same:]

    def _send(self, event: Event) -> None:
        if not isinstance(event, Text | Reasoning | ArgumentsDelta) or event.text:
            if isinstance(event, Text):
                self.text.append(event.text)
            target = self._ready if self._held is None else self._held
            target += [*self._logprobs, event]
            self._logprobs = []


class ReasoningCut:
    """Holds back the events that follow where the reasoning budget has cut a model short.

    The model may go on thinking after the server's closer, draft a call, reject it, and only then
    write a closer of its own. Nothing shows that in advance, so they wait for the turn's end.
    """

    def __init__(self, format: Format, emitter: EventEmitter) -> None:
        self._emitter = emitter
        # Where reasoning is a message, the model has to say what kind the next one is.
        self._may_think_on = format.reasoning_closer not in format.frames
        self._last_closer = 0
        self._waiting: list[Event] | None = None

    @property
    def is_open(self) -> bool:
        """Whether it is still unknown if the text since a cut is reasoning or the answer."""
        return self._waiting is not None

    def filter(self, events: list[Event], scanner: Scanner) -> list[Event]:
        """Keep those of the scanner's latest events that must wait, and return the others."""
        if scanner.reasoning_closer > self._last_closer:
            self._last_closer = closer = scanner.reasoning_closer
            before = scanner.text(max(closer - 2 * len(BUDGET_SENTENCE), 0), closer)
            if before.rstrip().endswith(BUDGET_SENTENCE):
                cut = Repair(RepairKind.REASONING_CUT, "the reasoning was ended at its budget")
                self._emitter.report(locate(cut, Site(closer, scanner.reasoning_end)))
                self._waiting = [] if self._may_think_on else None
        if self._waiting is None:
            return events
        self._waiting += [event for event in events if not isinstance(event, Reasoning)]
        return [event for event in events if isinstance(event, Reasoning)]

    def close(self) -> list[Event]:
        """Return the events that have waited."""
        waiting, self._waiting = self._waiting or [], None
        return waiting
