"""Parses a turn's text, checks the events before they go to the client, and asks for any steps."""

from dataclasses import replace

from proxy.constraint.guide import BUDGET_SENTENCE, GuideRules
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
)
from proxy.drivers import Piece
from proxy.parsing import AnswerReader, Attempt, SpanScanner, call_in_text, is_attempt
from proxy.prompt.template.delimiters import RoleTokenFilter
from proxy.turn.authorship import judge_answer, judge_call
from proxy.turn.context import TurnModel
from proxy.turn.emitter import EventEmitter, ReasoningCut
from proxy.turn.events import Usage
from proxy.turn.policy import stalls, steering
from proxy.turn.policy.faults import Fault, FaultFinder, FaultKind
from proxy.turn.policy.loops import LoopDetector
from proxy.turn.policy.retries import FaultyAnswer
from proxy.turn.policy.steps import Finish, Inject, Rewind, RewindCause, Situation, Steps
from proxy.turn.transcript import Transcript

_MAX_REWINDS = 64
"""How many rewinds may follow each other with no call sent. That is more than the policy has remedies,
so it only ends a turn in which two remedies keep triggering each other."""
_MAX_PROSE = 1500
"""How many characters of prose a model may write where a call may still follow it."""
_MIN_CALL_TOKENS = 16

_Verdicts = dict[int, list[Repair]]
"""What to report with each event that is the outcome of a new attempt. The key is the event's `id`,
because two calls can be equal."""


class Reviewer:
    """Says which steps are due in one turn, and keeps the attempts and rewinds that they depend on.

    Text goes through `_roles`, which ends it at a role token, to `scanner`. If the request has a
    `response_format`, `_answer` reads on after the scanner, and is advanced whenever that has been fed.

    Each method either passes events on to the emitter, or returns the steps that must come first.
    Events that it does not pass on are not kept. None of the three readers can roll back, so after a
    rewind new ones parse the transcript from its start, and give the events again. `_passed` is always
    a prefix of the new parser's attempts, so an attempt is new if its index lies beyond it.

    Sending a call resets `rules` and `_rewinds`, so that the next call gets all the retries again.
    """

    def __init__(
        self, model: TurnModel, transcript: Transcript, emitter: EventEmitter, usage: Usage
    ) -> None:
        self._request = request = transcript.request
        self._recovers = model.settings.recover
        self.rules = steering.first_rules(
            transcript.prepared, model.format, recovers=self._recovers
        )
        """The rules for the guide of the present job, or of the next."""
        self._model = model
        self._transcript = transcript
        self._emitter = emitter
        self._usage = usage
        self._guided = model.driver.info.capabilities.guides_tokens
        self._loops = LoopDetector(model.settings.loop_limit)
        self._faults = FaultFinder(request, model.format)
        self._cut = ReasoningCut(model.format, emitter)
        self._passed: list[Attempt] = []
        """The attempts whose outcome has gone to the emitter."""
        self._rewinds: tuple[Rewind, ...] = ()
        self._refuses_prose = request.demands_call or bool(request.answer_schema)
        self._is_provoked = False
        """Whether the model wanted to answer in words, and was told to call."""
        # What has been streamed cannot be taken back, so a call that may be ruled out is sent whole.
        may_call_any = request.tool_choice != "none" and request.allowed_tools is None
        self._streams_arguments = model.settings.stream_arguments and may_call_any
        self._start_reading()

    def _start_reading(self) -> None:
        model, request = self._model, self._request
        self.scanner = self._transcript.new_scanner(
            SpanScanner, stream_arguments=self._streams_arguments
        )
        wanted = request.demanded_answer
        self._answer = AnswerReader(self.scanner, wanted.parsed) if wanted else None
        # Without a generation prompt the model must open a turn itself, so that does not end ours.
        roles = model.prompt_encoder.role_tokens if request.generation_prompt else frozenset()
        self._roles = RoleTokenFilter(roles, model.format)
        self._prose = ""
        """What the model has said where a call or a JSON answer is demanded. It is not sent."""

    @property
    def situation(self) -> Situation:
        blocks = frozenset(a.block_start for a in self._passed if isinstance(a.outcome, ToolCall))
        return Situation(
            self._request,
            self._model.format,
            prompt_end=self._transcript.prepared.prompt.ending,
            guided=self._guided,
            retries_calls=steering.retries_calls(self._request, self._model.settings),
            recovers=self._recovers,
            rules=self.rules,
            rewinds=self._rewinds,
            has_text=self.scanner.spoken,
            sent_blocks=blocks,
            streaming=self._emitter.streaming_call,
            has_stopped=self.scanner.finish_reason == "stop",
        )

    @property
    def text_as_sent(self) -> str:
        """The turn's text, without any words that stood before a demanded call."""
        text = self._transcript.text
        if not self._prose.strip():
            return text
        return "".join(
            text[start:end] for start, end, kind in self.scanner.spans() if kind != "text"
        )

    def at_start(self) -> Steps:
        """Parse the request's prefill, which the client has."""
        steps = self._review(self._replay(len(self._transcript.text)))
        return steps or (stalls.on_history(self._request) if self._recovers else ())

    def after_rewind(self, rewind: Rewind) -> Steps:
        """Parse the truncated transcript from its start."""
        # A second try has to be compared with the first before any of it is sent.
        may_be_dropped = rewind.cause is RewindCause.GO_ON or rewind.rules.no_calls
        self._streams_arguments &= not (rewind.fault or may_be_dropped)
        self._start_reading()
        self.rules = rewind.rules
        self._cut.close()
        self._rewinds += (rewind,)
        if len(self._rewinds) > _MAX_REWINDS:
            raise ModelError(
                f"the turn went back {_MAX_REWINDS} times, lastly because {rewind.detail}"
            )
        self._is_provoked |= rewind.cause in (RewindCause.PROSE, RewindCause.BEGUN)
        self._passed = [each for each in self._passed if each.block_start < rewind.position]
        self._emitter.begin_replay()
        events = self._replay(rewind.position)
        if answer := self._answer:
            answer.told = [each.violation for each in self._rewinds if each.violation]
            answer.is_held = rewind.cause in (RewindCause.MASKED, RewindCause.KEY_WRITTEN)
        return self._review_unless_cut(events)

    def after_piece(self, piece: Piece) -> Steps:
        """Parse a piece that has joined the transcript, and check where it leaves the turn."""
        events: list[Event] = []
        self._roles.feed(
            piece.text, lambda text: events.extend(self.scanner.feed(text)), self._may_quote_role
        )
        self._advance_answer()
        if self._rewinds and (steps := self._check_going_on(events)):
            return steps
        if steps := self._review_unless_cut(events):
            return steps
        if self._emitter.stops.found:
            return (Finish("stop"),)
        if self._roles.ended:
            return self._on_role_token()
        return (
            (not self._cut.is_open and self._check_opening())
            or self._check_loop()
            or self._check_definition()
            or self._check_budget()
        )

    def at_end(self, reason: FinishReason, *, cacheable: bool = False) -> Steps:
        """Tell the parser that the text has ended. The turn ends too, unless that leads to a retry.

        It is `cacheable` if the driver ended it, and not the server.
        """
        steps = self._review_end(reason)
        if self._emitter.stops.found:
            return (Finish("stop"),)
        if not steps and reason == "stop" and self.scanner.spoken and not self._emitter.calls:
            steps = self._on_text_only(may_go_on=cacheable and self._recovers)
        return steps or (Finish(reason, cacheable=cacheable),)

    def _on_text_only(self, *, may_go_on: bool) -> Steps:
        scanner, request = self.scanner, self._request
        if self._answer or not request.callable_tools:
            return ()
        if passed := call_in_text(scanner, self._model.format, request.callable_tools):
            self._emitter.report(passed)
        elif may_go_on and self._transcript.tokens_left >= _MIN_CALL_TOKENS:
            text = "" if scanner.open_fence else scanner.text(scanner.answer_start)
            return stalls.on_text_only(self.situation, text, scanner.size)
        return ()

    def _check_going_on(self, events: list[Event]) -> Steps:
        """End a turn where it had stopped, if it was let go on and what comes is no call."""
        first = self._rewinds[0] if self._rewinds else None
        if not first or first.cause is not RewindCause.GO_ON:
            return ()
        said = next((event for event in events if isinstance(event, Text | ToolCall)), None)
        if isinstance(said, ToolCall) or not (said or self.scanner.finish_reason):
            return ()
        return (Finish("stop", position=first.position),)

    def _replay(self, sent: int) -> list[Event]:
        """Parse the text that the turn holds. The client may have it, up to the position `sent`."""
        events = self.scanner.feed(self._transcript.text)
        if self._answer:
            self._answer.advance()
            self._answer.settle(sent)
        return events

    def _advance_answer(self) -> None:
        if self._answer:
            self._answer.advance()

    def _may_quote_role(self) -> bool:
        """Inside a value or reasoning, a role token is a quotation and does not end the turn."""
        self._advance_answer()
        in_answer = self._answer is not None and self._answer.in_value
        return self.scanner.in_value or self.scanner.thinking or in_answer

    def _review_end(self, reason: FinishReason) -> Steps:
        scanner, emitter = self.scanner, self._emitter
        # Finishing the parser closes any open reasoning, so these are read first.
        in_reasoning, size = scanner.thinking, scanner.size
        place_for_closer = scanner.place_for_closer
        events = scanner.finish(reason)
        self._advance_answer()
        if self._cut.is_open and scanner.late_closer:
            return *self._on_late_closer(), Finish(reason, flush=True)
        events = self._cut.close() + events
        if steps := self._check_going_on(events):
            return steps
        if in_reasoning and reason == "stop" and not self._has_answered(events):
            if steps := steering.on_stop_in_reasoning(self.situation, place_for_closer):
                return steps
        if not scanner.spoken:
            # Whitespace alone is not sent. It is no answer, and a rewind may still remove it.
            events = [event for event in events if not isinstance(event, Text)]
        if (steps := self._review(events)) or emitter.calls:
            return steps
        if self._prose.strip():
            return self._on_prose()
        if reason == "length" or in_reasoning or scanner.spoken:
            return ()
        start = scanner.attempts[0].block_start if scanner.attempts else size
        if self._refuses_prose:
            return steering.on_prose(self.situation, start, "")
        return steering.on_empty_answer(self.situation, start, empty_list=bool(scanner.attempts))

    def _review(self, events: list[Event]) -> Steps:
        """Check the parser's latest events, and pass them on up to the first that needs steps.

        They go on block by block. All the calls of a block are checked before any is passed on, so
        that a rewind can still remove the whole block.
        """
        attempts = self.scanner.attempts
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
        scanner = self.scanner
        if self.rules.reasoning_budget is None:
            return self._review(events)
        events = self._cut.filter(events, scanner)
        if not self._cut.is_open:
            return self._review(events)
        for reasoning in events:
            self._emitter.put(reasoning)
        return self._on_late_closer() if scanner.late_closer else ()

    def _on_late_closer(self) -> Steps:
        start, end = self.scanner.reasoning_closer, self.scanner.reasoning_end
        return steering.on_late_closer(self.situation, start, end)

    def _pass_on(self, events: list[Event], verdicts: _Verdicts) -> Steps:
        answer = self._answer
        if answer and not self._emitter.calls:
            if steps := self._check_answer(answer):
                return steps
            events = answer.filter(events)
        for event in events:
            if id(event) in verdicts:
                self._passed.append(self.scanner.attempts[len(self._passed)])
            if isinstance(event, ToolCall) and id(event) in verdicts:
                steps = self._send_call(event, verdicts[id(event)])
            else:
                steps = self._send(event)
            if steps:
                return steps
        if answer and answer.overrun:
            reason = self.scanner.finish_reason
            return () if reason else (Finish("stop", position=answer.safe_position),)
        return ()

    def _send(self, event: Event) -> Steps:
        """Keep prose out of a turn that must be calls or a JSON answer.

        A call may follow it, so it is let run for a while. Prose after a call ends the turn.
        """
        scanner, answer = self.scanner, self._answer
        if isinstance(event, Repair) and event.kind == RepairKind.UNPARSEABLE_CALL and not answer:
            self._let_prose_through()  # The policy has decided that the call comes back as text.
        is_json = answer and not answer.is_prose and not self._emitter.calls
        if not (self._refuses_prose and isinstance(event, Text)) or is_json:
            self._emitter.put(event)
            return ()
        if self._emitter.calls and len(self._passed) == len(scanner.attempts):
            has_words = event.text.strip() and not scanner.finish_reason
            return (Finish("stop", position=self._end_of_calls),) if has_words else ()
        self._prose += event.text
        tools = len(self._request.callable_tools)
        # With one tool there is nothing to wait for, unless this is a call to an unknown one.
        may_go_on = tools > self._request.demands_call or self._prose.lstrip().startswith(
            ("{", "[")
        )
        may_go_on &= tools > 0 and not self._is_provoked
        is_due = len(self._prose.strip()) > (_MAX_PROSE if may_go_on else 0)
        if is_due and not scanner.attempts and not scanner.opening and not scanner.finish_reason:
            return self._on_prose()
        return ()

    def _on_prose(self) -> Steps:
        scanner, situation = self.scanner, self.situation
        said = "" if self._passed else self._prose.strip()  # The text of a broken call is no reply.
        if steps := steering.on_prose(situation, scanner.message_start, said):
            return steps
        if self._answer:
            repair = Repair(RepairKind.INVALID_ANSWER, "it is not JSON")
        else:
            repair = Repair(RepairKind.MISSING_CALL, "a call is required, and the model made none")
        self._emitter.report(locate(repair, Site(scanner.answer_start, scanner.size)))
        self._let_prose_through()
        return ()

    def _let_prose_through(self) -> None:
        self._refuses_prose = False
        self._emitter.put(Text(self._prose))
        self._prose = ""

    @property
    def _end_of_calls(self) -> int | None:
        starts = (start for start, _, kind in self.scanner.spans() if kind == "text")
        return next((start for start in starts if start > self._passed[-1].block_start), None)

    def _send_call(self, call: ToolCall, repairs: list[Repair]) -> Steps:
        emitter, tokens = self._emitter, len(self._transcript.pieces)
        self._rewinds = ()
        self.rules = GuideRules(reasoning_budget=self.rules.reasoning_budget)
        is_repeat = self._loops.is_repeat(call, tokens)
        for repair in repairs:
            emitter.report(repair)
        emitter.put_call(call, is_repeat=is_repeat)
        if is_repeat and (loop := self._loops.in_calls(tokens)):
            return (Finish("length", dropping(call, loop)),)
        return ()

    def _check_opening(self) -> Steps:
        """A call that is not allowed is ended at its start."""
        opening = self.scanner.opening
        if opening and opening.call and self._request.one_call and self._emitter.calls:
            is_new_block = opening.start not in self.situation.sent_blocks
            return (Finish("stop", position=opening.start if is_new_block else None),)
        if opening and self.rules.no_calls:
            return steering.on_forbidden_call(self.situation, opening.start)
        return ()

    def _check_loop(self) -> Steps:
        scanner, answer = self.scanner, self._answer
        in_answer = answer is not None and answer.in_value
        in_value = in_answer or (scanner.in_value and not scanner.thinking)
        is_told = in_value and any(each.cause is RewindCause.LOOP for each in self._rewinds)
        may_tell = in_value and not (is_told or self.rules.masked or self._cut.is_open)
        may_close = self._recovers and scanner.thinking and self.rules.reasoning_budget != 0
        pieces, prompt = self._transcript.pieces, self._transcript.prompt.text
        loop = self._loops.in_text(pieces, scanner.size, patient=is_told)
        if not loop and (may_close or (may_tell and self._recovers)):
            loop = self._loops.with_short_period(pieces, scanner.size, prompt)
        if not loop:
            return ()
        if may_close:
            position, closing = scanner.place_for_closer, scanner.cut_reasoning(BUDGET_SENTENCE)
            return steering.on_loop_in_reasoning(self.situation, position, closing, loop)
        if not may_tell:
            return (Finish("length", loop, flush=True),)
        # What the client has already cannot be taken back, and the model goes on from there.
        situation, opening, position = self.situation, scanner.opening, scanner.size
        if answer and in_answer:
            position = answer.safe_position
        elif opening and not situation.streaming and opening.start not in situation.sent_blocks:
            position = opening.start
        return steering.on_loop_in_value(situation, position, loop)

    def _check_definition(self) -> Steps:
        """With tools on demand, a tool's definition is injected once the model has named the tool."""
        undefined = self._transcript.undefined_tools
        if undefined and (opening := self.scanner.opening):
            if opening.call and opening.call.name in undefined:
                return (Inject(opening.call.name, "definition"),)
        return ()

    def _check_budget(self) -> Steps:
        """Enforce the reasoning budget for a driver that has no guide to do it."""
        scanner, budget = self.scanner, None if self._guided else self.rules.reasoning_budget
        if budget is not None and self._usage.reasoning_tokens >= budget:
            if scanner.thinking and not scanner.in_sketch:
                closing = scanner.cut_reasoning(BUDGET_SENTENCE)
                return steering.on_spent_budget(self.situation, scanner.size, closing)
        return ()

    def _on_role_token(self) -> Steps:
        scanner = self.scanner
        answered = bool(scanner.attempts or scanner.spoken or scanner.in_block)
        answered |= bool(scanner.text(scanner.decided).strip())
        token = Site(scanner.size, len(self._transcript.text), "")
        return steering.on_role_token(self.situation, token, answered=answered)

    def _has_answered(self, last_events: list[Event]) -> bool:
        """Whether a turn that seemed to stop inside its reasoning has an answer after all.

        If the reasoning drafts a call and leaves a string open, the closer and the answer look like
        part of that string. The parser finds them only when it is told that the text has ended.
        """
        has_call = any(isinstance(event, ToolCall) for event in last_events)
        return (
            bool(self._emitter.calls) or self._emitter.has_text or self.scanner.spoken or has_call
        )

    def _check_attempt(self, attempt: Attempt) -> tuple[list[Repair], Steps]:
        """No call reaches the emitter but through here. Return what to report if it is sent."""
        situation, outcome = self.situation, attempt.outcome
        text = self.scanner.text(attempt.block_start)
        fault = self._faults.find(attempt, text, situation.faults, is_provoked=self._is_provoked)
        found = judge_call(attempt, self._transcript, self._request, situation.faults)
        if found.is_altered and not (fault and not isinstance(outcome, ToolCall)):
            detail = "it wrote no usable call, and the server may not decide on one"
            fault = Fault(
                FaultKind.ALTERED, detail, text, attempt.call.name if attempt.call else ""
            )
        elif fault and (found.repairs or found.is_altered):
            fault = replace(fault, is_begun_by_server=True)
        steps = steering.on_attempt(situation, attempt, fault)
        if fault and (invalid := fault.as_repair):
            found.repairs.append(invalid)
        if self._request.has_unlisted_tools and isinstance(outcome, ToolCall):
            detail = f"the request lists no tools, so the call to {outcome.name!r} is unchecked"
            found.repairs.append(Repair(RepairKind.UNLISTED_TOOL, detail))
        return found.repairs, steps

    def _check_answer(self, answer: AnswerReader) -> Steps:
        """Deal with a JSON answer that has broken a rule, or that the server has had a hand in."""
        scanner = self.scanner
        is_due = answer.is_held and (answer.is_whole or scanner.finish_reason)
        if not scanner.spoken or answer.is_prose or not (answer.broken or is_due):
            return ()
        position = answer.safe_position
        begun = scanner.text(scanner.answer_start, position)
        faulty = FaultyAnswer(self.situation, position, begun)
        if answer.is_held:
            found = judge_answer(answer.parts, self._transcript, self._rewinds[-1].position)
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
