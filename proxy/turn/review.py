"""Checks the parser's events before they go to the client, and asks the policy about any problem."""

from dataclasses import replace

from proxy.constraint.guide import GuideRules
from proxy.core.errors import ModelError
from proxy.core.events import (
    Event,
    FinishReason,
    Repair,
    RepairKind,
    Site,
    Text,
    ToolCall,
    dropping,
    locate,
    sites_of,
)
from proxy.drivers import Piece
from proxy.formats import Format
from proxy.parsing import AnswerReader, Attempt, SpanScanner, is_attempt
from proxy.prompt.template.delimiters import RoleTokenFilter
from proxy.turn import authorship
from proxy.turn.emitter import EventEmitter, ReasoningCut
from proxy.turn.policy.faults import Fault, FaultFinder, FaultKind
from proxy.turn.policy.loops import LoopDetector
from proxy.turn.policy.steering import Steering
from proxy.turn.policy.steps import Finish, Rewind, RewindCause, Situation, Steps
from proxy.turn.transcript import Transcript


class TurnReader:
    """Owns the parser, the role token filter before it, and the reader of a JSON answer after it.

    `answer` is None unless the request has a `response_format`, and is advanced whenever `scanner`
    has been fed. None of the three can roll back, so each rewind makes a new `TurnReader` and replays
    the text. It runs on the event loop.
    """

    def __init__(
        self,
        scanner: SpanScanner,
        answer: AnswerReader | None,
        roles: frozenset[str],
        format: Format,
    ) -> None:
        self.scanner = scanner
        self.answer = answer
        self._roles = RoleTokenFilter(roles, format)

    @property
    def saw_role_token(self) -> bool:
        return self._roles.ended

    def replay(self, text: str, sent: int) -> list[Event]:
        """Parse text that the turn already holds. The client may have it, up to the position `sent`."""
        events = self._advance_answer(self.scanner.feed(text))
        if self.answer:
            self.answer.settle(sent)
        return events

    def feed(self, piece: Piece) -> list[Event]:
        events: list[Event] = []
        self._roles.feed(
            piece.text,
            lambda text: events.extend(self.scanner.feed(text)),
            self._role_token_is_text,
        )
        return self._advance_answer(events)

    def finish(self, reason: FinishReason) -> list[Event]:
        return self._advance_answer(self.scanner.finish(reason))

    def _role_token_is_text(self) -> bool:
        """Inside a value or reasoning, a role token is a quotation and does not end the turn."""
        if self.answer:
            self.answer.advance()
        in_answer = self.answer is not None and self.answer.in_value
        return self.scanner.in_value or self.scanner.thinking or in_answer

    def _advance_answer(self, events: list[Event]) -> list[Event]:
        if self.answer:
            self.answer.advance()
        return events


_MAX_REWINDS = 64
"""How many rewinds may follow each other with no call sent. That is more than the policy has remedies,
so it only ends a turn in which two remedies keep triggering each other."""
_MAX_PROSE = 1500
"""How many characters of prose a model may write where a call may still follow it."""

_Verdicts = dict[int, list[Repair]]
"""What to report with each event that is the outcome of a new attempt. The key is the event's `id`,
because two calls can be equal."""


class Reviewer:
    """Owns the current plan and reader, and the record of attempts and rewinds that the policy needs.

    Each method either passes events on to the emitter, or returns the steps that must come first.
    Events that it does not pass on are not kept: after a rewind, a new reader parses the transcript
    from its start and gives them again. `_passed` is always a prefix of that parser's attempts, so an
    attempt is new if its index lies beyond it.

    Sending a call resets `plan` and `_rewinds`, so that the next call gets all the retries again.
    It belongs to one `Chat`, and runs on the event loop.
    """

    def __init__(
        self,
        steering: Steering,
        reader: TurnReader,
        transcript: Transcript,
        emitter: EventEmitter,
        loop_limit: int,
    ) -> None:
        self.plan = steering.first_plan()
        self.reader = reader
        self.prose = ""
        """What the model has said where a call or a JSON answer is demanded. It is not sent."""
        self._steering = steering
        self._request = steering.request
        self._transcript = transcript
        self._emitter = emitter
        self._loops = LoopDetector(loop_limit)
        self._faults = FaultFinder(steering.request, steering.format)
        self._passed: list[Attempt] = []
        """The attempts whose outcome has gone to the emitter."""
        self._rewinds: tuple[Rewind, ...] = ()
        self._refuses_prose = self._request.demands_call or bool(self._request.answer_schema)
        self._is_provoked = False
        """Whether the model wanted to answer in words, and was told to call."""
        self._cut = ReasoningCut(steering.format, emitter)

    @property
    def situation(self) -> Situation:
        scanner = self.reader.scanner
        blocks = frozenset(a.block_start for a in self._passed if isinstance(a.outcome, ToolCall))
        return Situation(
            plan=self.plan,
            rewinds=self._rewinds,
            has_text=scanner.spoken,
            sent_blocks=blocks,
            streaming=self._emitter.streaming_call,
            has_stopped=scanner.finish_reason == "stop",
        )

    def after_rewind(self, rewind: Rewind, reader: TurnReader) -> Steps:
        """Parse the truncated transcript from its start, with the new `reader`."""
        self.reader, self.plan, self.prose = reader, rewind.plan, ""
        self._cut.close()
        self._rewinds += (rewind,)
        if len(self._rewinds) > _MAX_REWINDS:
            raise ModelError(
                f"the turn went back {_MAX_REWINDS} times, lastly because {rewind.detail}"
            )
        self._is_provoked |= rewind.cause in (RewindCause.PROSE, RewindCause.BEGUN)
        self._passed = [each for each in self._passed if each.block_start < rewind.position]
        self._emitter.begin_replay()
        events = reader.replay(self._transcript.text, rewind.position)
        if reader.answer:
            reader.answer.told = [each.rule for each in self._rewinds if each.rule]
            reader.answer.is_held = rewind.cause in (RewindCause.MASKED, RewindCause.KEY_WRITTEN)
        return self._review_unless_cut(events)

    def after_piece(self, piece: Piece) -> Steps:
        """Parse a piece that has joined the transcript, and check where it leaves the turn."""
        if steps := self._review_unless_cut(self.reader.feed(piece)):
            return steps
        if self._emitter.stops.found:
            return (Finish("stop"),)
        if self.reader.saw_role_token:
            return self._on_role_token()
        return (not self._cut.is_open and self._check_opening()) or self._check_loop()

    def at_end(self, reason: FinishReason) -> Steps:
        """The text has ended. With no steps, the turn ends too."""
        scanner, emitter = self.reader.scanner, self._emitter
        # Finishing the parser closes any open reasoning, so these are read first.
        in_reasoning, size = scanner.thinking, scanner.size
        place_for_closer = scanner.place_for_closer
        events = self.reader.finish(reason)
        if self._cut.is_open and scanner.late_closer:
            return *self._on_late_closer(), Finish(reason, flush=True)
        events = self._cut.close() + events
        if in_reasoning and reason == "stop" and not self._has_answered(events):
            if steps := self._steering.on_stop_in_reasoning(place_for_closer, self.situation):
                return steps
        if not scanner.spoken:
            # Whitespace alone is not sent. It is no answer, and a rewind may still remove it.
            events = [event for event in events if not isinstance(event, Text)]
        if (steps := self.review(events)) or emitter.calls:
            return steps
        if self.prose.strip():
            return self._on_prose()
        if reason == "length" or in_reasoning or scanner.spoken:
            return ()
        start = scanner.attempts[0].block_start if scanner.attempts else size
        if self._refuses_prose:
            return self._steering.on_prose(start, "", self.situation)
        return self._steering.on_empty_answer(
            start, self.situation, empty_list=bool(scanner.attempts)
        )

    def review(self, events: list[Event]) -> Steps:
        """Check the parser's latest events, and pass them on up to the first that needs steps.

        They go on block by block. All the calls of a block are checked before any is passed on, so
        that a rewind can still remove the whole block.
        """
        attempts = self.reader.scanner.attempts
        verdicts: _Verdicts = {}
        outcomes = [at for at, event in enumerate(events) if is_attempt(event)] if attempts else []
        start = 0
        # These outcomes belong to the parser's last attempts, in the same order.
        for index, at in enumerate(outcomes, len(attempts) - len(outcomes)):
            if index >= len(self._passed):
                verdicts[id(events[at])], steps = self._check_attempt(attempts[index])
                if steps:
                    return steps
            if _is_last_of_block(attempts, index):
                if steps := self._pass_on(events[start : at + 1], verdicts):
                    return steps
                start = at + 1
        return self._pass_on(events[start:], verdicts)

    def _review_unless_cut(self, events: list[Event]) -> Steps:
        scanner = self.reader.scanner
        if self.plan.reasoning_budget is None:
            return self.review(events)
        events = self._cut.filter(events, scanner)
        if not self._cut.is_open:
            return self.review(events)
        for reasoning in events:
            self._emitter.put(reasoning)
        return self._on_late_closer() if scanner.late_closer else ()

    def _on_late_closer(self) -> Steps:
        scanner = self.reader.scanner
        start, end = scanner.reasoning_closer, scanner.reasoning_end
        return self._steering.on_late_closer(start, end, self.situation)

    def _pass_on(self, events: list[Event], verdicts: _Verdicts) -> Steps:
        answer = self.reader.answer
        if answer and not self._emitter.calls:
            if steps := self._check_answer(answer):
                return steps
            events = answer.filter(events)
        for event in events:
            if id(event) in verdicts:
                self._passed.append(self.reader.scanner.attempts[len(self._passed)])
            if isinstance(event, ToolCall) and id(event) in verdicts:
                steps = self._send_call(event, verdicts[id(event)])
            else:
                steps = self._send(event)
            if steps:
                return steps
        if answer and answer.overrun:
            reason = self.reader.scanner.finish_reason
            return () if reason else (Finish("stop", position=answer.safe_position),)
        return ()

    def _send(self, event: Event) -> Steps:
        """Keep prose out of a turn that must be calls or a JSON answer.

        A call may follow it, so it is let run for a while. Prose after a call ends the turn.
        """
        scanner, answer = self.reader.scanner, self.reader.answer
        if isinstance(event, Repair) and event.kind == RepairKind.UNPARSEABLE_CALL and not answer:
            self._let_prose_through()  # The policy has decided that the call comes back as text.
        is_json = answer and not answer.is_prose and not self._emitter.calls
        if not (self._refuses_prose and isinstance(event, Text)) or is_json:
            self._emitter.put(event)
            return ()
        if self._emitter.calls and len(self._passed) == len(scanner.attempts):
            has_words = event.text.strip() and not scanner.finish_reason
            return (Finish("stop", position=self._end_of_calls),) if has_words else ()
        self.prose += event.text
        tools = len(self._request.callable_tools)
        # With one tool there is nothing to wait for, unless this is a call to an unknown one.
        may_go_on = tools > self._request.demands_call or self.prose.lstrip().startswith(("{", "["))
        may_go_on &= tools > 0 and not self._is_provoked
        is_due = len(self.prose.strip()) > (_MAX_PROSE if may_go_on else 0)
        if is_due and not scanner.attempts and not scanner.opening and not scanner.finish_reason:
            return self._on_prose()
        return ()

    def _on_prose(self) -> Steps:
        scanner, situation = self.reader.scanner, self.situation
        said = "" if self._passed else self.prose.strip()  # The text of a broken call is no reply.
        if steps := self._steering.on_prose(scanner.message_start, said, situation):
            return steps
        if self.reader.answer:
            repair = Repair(RepairKind.INVALID_ANSWER, "it is not JSON")
        else:
            repair = Repair(RepairKind.MISSING_CALL, "a call is required, and the model made none")
        self._emitter.report(locate(repair, Site(scanner.answer_start, scanner.size)))
        self._let_prose_through()
        return ()

    def _let_prose_through(self) -> None:
        self._refuses_prose = False
        self._emitter.put(Text(self.prose))
        self.prose = ""

    @property
    def _end_of_calls(self) -> int | None:
        starts = (start for start, _, kind in self.reader.scanner.spans() if kind == "text")
        return next((start for start in starts if start > self._passed[-1].block_start), None)

    def _send_call(self, call: ToolCall, repairs: list[Repair]) -> Steps:
        emitter, tokens = self._emitter, len(self._transcript.pieces)
        self._rewinds = ()
        self.plan = GuideRules(reasoning_budget=self.plan.reasoning_budget)
        is_repeat = self._loops.is_repeat(call, tokens)
        for repair in repairs:
            emitter.report(repair)
        emitter.put_call(call, is_repeat=is_repeat)
        if is_repeat and (loop := self._loops.in_calls(tokens)):
            return (Finish("length", dropping(call, loop)),)
        return ()

    def _check_opening(self) -> Steps:
        """A call that is not allowed is ended at its start."""
        opening = self.reader.scanner.opening
        if opening and opening.call and self._request.one_call and self._emitter.calls:
            is_new_block = opening.start not in self.situation.sent_blocks
            return (Finish("stop", position=opening.start if is_new_block else None),)
        if opening and self.plan.no_calls:
            return self._steering.on_forbidden_call(opening.start, self.situation)
        return ()

    def _check_loop(self) -> Steps:
        scanner, answer = self.reader.scanner, self.reader.answer
        in_answer = answer is not None and answer.in_value
        in_value = in_answer or (scanner.in_value and not scanner.thinking)
        is_told = in_value and any(each.cause is RewindCause.LOOP for each in self._rewinds)
        loop = self._loops.in_text(self._transcript.pieces, scanner.size, patient=is_told)
        if not loop:
            return ()
        if is_told or not in_value or self.plan.masked or self._cut.is_open:
            return (Finish("length", loop, flush=True),)
        # What the client has already cannot be taken back, and the model goes on from there.
        situation, opening, position = self.situation, scanner.opening, scanner.size
        if answer and in_answer:
            position = answer.safe_position
        elif opening and not situation.streaming and opening.start not in situation.sent_blocks:
            position = opening.start
        return self._steering.on_loop_in_value(position, loop, situation)

    def _on_role_token(self) -> Steps:
        scanner = self.reader.scanner
        answered = bool(scanner.attempts or scanner.spoken or scanner.in_block)
        answered |= bool(scanner.text(scanner.decided).strip())
        token = Site(scanner.size, len(self._transcript.text), "")
        return self._steering.on_role_token(token, self.situation, answered=answered)

    def _has_answered(self, last_events: list[Event]) -> bool:
        """Whether a turn that seemed to stop inside its reasoning has an answer after all.

        If the reasoning drafts a call and leaves a string open, the closer and the answer look like
        part of that string. The parser finds them only when it is told that the text has ended.
        """
        has_call = any(isinstance(event, ToolCall) for event in last_events)
        return self._emitter.has_answer or self.reader.scanner.spoken or has_call

    def _check_attempt(self, attempt: Attempt) -> tuple[list[Repair], Steps]:
        """No call reaches the emitter but through here. Returns what to report if it is sent."""
        situation, outcome = self.situation, attempt.outcome
        text = self.reader.scanner.text(attempt.block_start)
        fault = self._faults.find(attempt, text, situation.faults, is_provoked=self._is_provoked)
        found = authorship.of_call(attempt, self._transcript, self._request, situation.faults)
        if found.is_altered and not (fault and not isinstance(outcome, ToolCall)):
            detail = "it wrote no usable call, and the server may not decide on one"
            fault = Fault(
                FaultKind.ALTERED, detail, text, attempt.call.name if attempt.call else ""
            )
        elif fault and (found.repairs or found.is_altered):
            fault = replace(fault, is_begun_by_server=True)
        steps = self._steering.on_attempt(attempt, fault, situation)
        if fault and fault.kind in (FaultKind.INVALID, FaultKind.UNDECLARED):
            invalid = Repair(RepairKind.INVALID_CALL, fault.detail)
            found.repairs.append(locate(invalid, *sites_of(outcome)))
        return found.repairs, steps

    def _check_answer(self, answer: AnswerReader) -> Steps:
        """Deal with a JSON answer that has broken a rule, or that the server has had a hand in."""
        scanner = self.reader.scanner
        is_due = answer.is_held and (answer.is_whole or scanner.finish_reason)
        if not scanner.spoken or answer.is_prose or not (answer.broken or is_due):
            return ()
        position = answer.safe_position
        begun = scanner.text(scanner.answer_start, position)
        faulty = self._steering.faulty_answer(position, begun, self.situation)
        if answer.is_held:
            found = authorship.of_answer(answer.parts, self._transcript, self._rewinds[-1].position)
            if found.is_altered:
                return faulty.on_altered(answer.broken)
            for repair in found.repairs:
                self._emitter.report(repair)
            answer.is_held = False
        if not (rule := answer.broken):
            return ()
        if not (steps := faulty.on_broken_rule(rule, answer.place_for_key)):
            repair = Repair(RepairKind.INVALID_ANSWER, f"it does not fit its schema at {rule}")
            self._emitter.report(locate(repair, Site(position, scanner.size)))
            answer.give_up()
        return steps


def _is_last_of_block(attempts: list[Attempt], index: int) -> bool:
    following = index + 1
    return (
        following == len(attempts) or attempts[following].block_start != attempts[index].block_start
    )
