"""The parser's events, looked over before they go to the client."""

from dataclasses import replace

from proxy.constraint.decoding.plan import Plan
from proxy.core.errors import ModelError
from proxy.core.events import Event, FinishReason, Repair, RepairKind, Text, ToolCall
from proxy.drivers import Piece
from proxy.parsing import Attempt, OpenCall, Stage, is_attempt
from proxy.turn.emitter import EventEmitter
from proxy.turn.faults import Fault, find_fault, undeclared
from proxy.turn.loops import LoopDetector
from proxy.turn.reader import TurnReader
from proxy.turn.steering import Steering
from proxy.turn.steps import Finish, Rewind, Situation, Steps
from proxy.turn.transcript import Transcript

_MAX_REWINDS = 64
"""More than all ladders have rungs. A turn must end even if two of them should feed each other."""


class Reviewer:
    """Owns the plan and the record of what was sent and taken back, from which `Steering` decides.

    Each method either passes events on to the outlet, or returns the steps that must come first.
    Events that are not passed on come again when the text is read after a rewind.
    """

    def __init__(
        self,
        steering: Steering,
        plan: Plan,
        reader: TurnReader,
        transcript: Transcript,
        emitter: EventEmitter,
        loop_limit: int,
    ) -> None:
        self.plan = self._first_plan = plan
        self.reader = reader
        self._steering = steering
        self._transcript = transcript
        self._emitter = emitter
        self._loops = LoopDetector(loop_limit)
        self._tools = {tool.name: tool for tool in steering.request.callable_tools}
        self._passed: list[Attempt] = []
        """The attempts whose outcome went to the outlet. The parser's own list begins with these."""
        self._rewinds: tuple[Rewind, ...] = ()
        self._forced_tokens = 0

    @property
    def situation(self) -> Situation:
        emitter = self._emitter
        blocks = frozenset(a.block_start for a in self._passed if isinstance(a.outcome, ToolCall))
        return Situation(
            self.plan,
            self._rewinds,
            self.reader.scanner.spoken,
            blocks,
            emitter.streaming_call,
            self._forced_tokens,
        )

    def rewound(self, back: Rewind, reader: TurnReader) -> Steps:
        """Read the text again, after the transcript was cut."""
        self.reader, self._forced_tokens = reader, 0
        self._rewinds += (back,)
        if len(self._rewinds) > _MAX_REWINDS:
            raise ModelError(
                f"the turn went back {_MAX_REWINDS} times, lastly because {back.detail}"
            )
        self._passed = [each for each in self._passed if each.block_start < back.position]
        calls = sum(isinstance(each.outcome, ToolCall) for each in self._passed)
        self.plan = replace(back.plan, calls_before=calls)
        self._emitter.begin_again()
        return self.review(reader.replay(self._transcript.text))

    def before(self, piece: Piece) -> Steps:
        """Whether the token that the grammar chose may stand."""
        answer, repair = self.reader.answer, piece.overruled
        if not repair:
            return ()
        self._forced_tokens += repair.kind == RepairKind.FORCED_STRUCTURE
        if repair.kind == RepairKind.OVERRULED and answer and answer.can_go_back:
            if not self.reader.scanner.opening:
                return self._steering.on_overruled_answer(answer, self.situation)
        return ()

    def after(self, piece: Piece) -> Steps:
        scanner, emitter = self.reader.scanner, self._emitter
        if steps := self.review(self.reader.feed(piece)):
            return steps
        opening = scanner.opening
        second_call = self._steering.request.one_call and emitter.calls and opening and opening.call
        if emitter.stops.found or second_call:
            return (Finish("stop"),)
        if self.reader.saw_role_token:
            answered = bool(emitter.calls or scanner.spoken or scanner.stage is not Stage.OUTSIDE)
            pending = scanner.text(scanner.decided).strip()
            position = None if answered or pending else scanner.size
            return self._steering.on_role_token(position, self.situation)
        if opening and self.plan.no_calls:
            return self._steering.on_forbidden_call(opening.start, self.situation)
        if opening and opening.call and (steps := self._check_name(opening.call)):
            return steps
        if loop := self._loops.in_text(self._transcript.pieces):
            emitter.release(drop=True)
            return (Finish("length", loop, flush=True),)
        return ()

    def at_end(self, reason: FinishReason) -> Steps:
        """The text has ended. No steps mean that the turn ends with it."""
        scanner, emitter = self.reader.scanner, self._emitter
        in_reasoning, size = scanner.thinking, scanner.size
        place_for_closer = scanner.place_for_closer
        events = self.reader.finish(reason)
        if in_reasoning and reason == "stop" and not emitter.has_answer:
            # A draft with an unclosed string hides the closer and the answer until the text ends.
            has_text = scanner.spoken and not self.plan.required
            if not has_text and not any(isinstance(event, ToolCall) for event in events):
                if steps := self._steering.on_stop_in_reasoning(place_for_closer, self.situation):
                    return steps
        if not scanner.spoken:  # whitespace alone is no answer, and may yet be taken back
            events = [event for event in events if not isinstance(event, Text)]
        if steps := self.review(events):
            return steps
        if reason == "length" or in_reasoning or emitter.calls or scanner.spoken:
            return ()
        start = scanner.attempts[0].block_start if scanner.attempts else size
        return self._steering.on_empty_answer(
            start, self.situation, empty_list=bool(scanner.attempts)
        )

    def review(self, events: list[Event]) -> Steps:
        """A block's calls are all judged before any is passed on, so that it can go back whole."""
        attempts = self.reader.scanner.attempts
        count = sum(map(is_attempt, events)) if attempts else 0
        index, start = len(attempts) - count, 0
        faults: dict[int, Fault | None] = {}
        for at, event in enumerate(events if count else ()):
            if not is_attempt(event):
                continue
            attempt, index = attempts[index], index + 1
            if index > len(self._passed):
                format, scanner = self._steering.format, self.reader.scanner
                faults[id(event)] = fault = find_fault(attempt, self._tools, format, scanner)
                if steps := self._steering.on_attempt(attempt, fault, self.situation):
                    return steps
            if index == len(attempts) or attempts[index].block_start != attempt.block_start:
                if steps := self._pass_on(events[start : at + 1], faults):
                    return steps
                start = at + 1
        return self._pass_on(events[start:], faults)

    def _pass_on(self, events: list[Event], faults: dict[int, Fault | None]) -> Steps:
        """`faults` has an entry for each event that is the outcome of a new attempt."""
        if steps := self._check_answer():
            return steps
        for event in self.reader.answer.filter(events) if self.reader.answer else events:
            if id(event) in faults:
                self._passed.append(self.reader.scanner.attempts[len(self._passed)])
            if id(event) in faults and isinstance(event, ToolCall):
                steps = self._send_call(event, faults[id(event)])
            elif not (steps := self._check_text(event)):
                self._emitter.put(event)
            if steps:
                return steps
        return ()

    def _send_call(self, call: ToolCall, fault: Fault | None) -> Steps:
        """A call that the turn has made before waits, until it is clear that this is no loop."""
        emitter, tokens = self._emitter, len(self._transcript.pieces)
        self._rewinds = ()
        self.plan = replace(self._first_plan, reasoning_budget=self.plan.reasoning_budget)
        repeat = self._loops.is_repeat(call, tokens)
        if not repeat:
            emitter.release()
        elif not emitter.streaming_call:
            emitter.hold()
        if fault:
            emitter.report(Repair(RepairKind.INVALID_CALL, fault.detail))
        emitter.put(call)
        if repeat:
            emitter.hold()
            if loop := self._loops.in_calls(tokens):
                emitter.release(drop=True)
                return (Finish("length", loop),)
        return ()

    def _check_name(self, call: OpenCall) -> Steps:
        """A call to the wrong name goes back at its first value, before any more is written."""
        if call.name in self._tools or not call.given or call.name == self._steering.format.no_call:
            return ()
        fault = undeclared(call.name)
        attempt = self.reader.scanner.open_attempt(Repair(RepairKind.INVALID_CALL, fault.detail))
        return self._steering.on_attempt(attempt, fault, self.situation) if attempt else ()

    def _check_text(self, event: Event) -> Steps:
        """Where calls are required, no prose goes with them, although the grammar may be released."""
        scanner = self.reader.scanner
        if not (self.plan.required and isinstance(event, Text) and event.text.strip()):
            return ()
        if self._emitter.calls:
            return (Finish(scanner.finish_reason or "stop"),)
        if self.reader.answer or self._passed or self._emitter.has_text:
            return ()
        if scanner.finish_reason == "length":
            return ()
        return self._steering.on_prose(scanner.answer_start, self.situation)

    def _check_answer(self) -> Steps:
        scanner, answer = self.reader.scanner, self.reader.answer
        if not answer or not answer.broken or not scanner.spoken or self._emitter.calls:
            return ()
        position, rule = answer.safe_position, answer.broken
        can_resume = self._steering.guided or position == scanner.answer_start
        steps = self._steering.on_broken_answer(
            position if can_resume else None, rule, self.situation
        )
        if not steps:
            self._emitter.report(
                Repair(RepairKind.INVALID_ANSWER, f"it does not fit its schema at {rule}")
            )
            answer.give_up()
        return steps
