"""The policy: which steps a turn takes when the model's output cannot be sent as it is.

Each problem has a short list of remedies, from the mildest to the most forceful. The causes of the
earlier rewinds show which of them have failed, and the next one is chosen. Every list ends, so a
model that keeps making the same mistake costs only a few retries.

The remedies for a faulty call are in call_retries.py, and those for a JSON answer in
answer_retries.py. docs/tool-calls.md describes the policy for users.
"""

import re
from dataclasses import dataclass, replace

from proxy.constraint.guide import GuideRules
from proxy.core.errors import SchemaNotMetError
from proxy.core.events import Repair, RepairKind, Site, locate
from proxy.core.request import Request
from proxy.formats import Format
from proxy.parsing import Attempt
from proxy.turn.policy import notes
from proxy.turn.policy.faults import Fault, FaultKind
from proxy.turn.policy.retries import FaultyAnswer, FaultyCall
from proxy.turn.policy.steps import (
    Finish,
    Inject,
    Rewind,
    RewindCause,
    Situation,
    Steps,
    with_lead_in,
)

_WORD = re.compile(r"[^\W_]{3,}|\d+")


@dataclass(frozen=True)
class Steering:
    """Decides on the steps of one request's turn.

    It has no state: each `on_` method is a function of what happened and of a `Situation`.
    """

    request: Request
    format: Format
    guided: bool
    """Whether the driver asks a guide about each token. An upstream does not."""
    constrain: bool = True
    """Without it, calls are retried only if the request itself asks for a guarantee."""
    prompt_end: str = ""

    def first_plan(self) -> GuideRules:
        request = self.request
        return GuideRules(
            no_calls=request.tool_choice == "none" and bool(request.tools),
            reasoning_budget=request.reasoning_budget if self.format.reasoning.openers else None,
        )

    @property
    def retries_calls(self) -> bool:
        request = self.request
        has_strict_tool = any(tool.must_be_valid for tool in request.callable_tools)
        asks = request.demands_call or request.allowed_tools or request.answer_schema
        return self.constrain or has_strict_tool or bool(asks)

    def on_attempt(self, attempt: Attempt, fault: Fault | None, situation: Situation) -> Steps:
        """The model tried to call. With no steps, the call is sent, or its text if it is broken."""
        closer = self.format.reasoning_closer if attempt.in_reasoning else ""
        if situation.plan.no_calls:
            return self.on_forbidden_call(attempt.block_start, situation, closer)
        if not fault or not self.retries_calls:
            return ()
        # One block can hold several calls, as in `[a(), b()]`. Once `a` is sent, it must stay.
        if attempt.within_block and attempt.block_start in situation.sent_blocks:
            call = self._faulty_call(fault, attempt.within_block, situation, closer)
            return replace(call, is_within_block=True).steps()
        return self._faulty_call(fault, attempt.block_start, situation, closer).steps()

    def on_forbidden_call(self, start: int, situation: Situation, closer: str = "") -> Steps:
        """A call began where none is allowed, so it is removed and the model is told not to call.

        Masking the call's opener would not help, since the model would then only misspell it.
        """
        detail = "the model began a call, and none is allowed"
        rewind = Rewind(start, situation.plan_without_calls, detail, RewindCause.FORBIDDEN, closer)
        if self.request.demanded_answer and not closer:
            return self._insist_on_text(rewind, situation)
        if not situation.tried(RewindCause.FORBIDDEN, RewindCause.WITHHELD):
            return rewind, Inject(notes.NO_CALL)
        return self._insist_on_text(rewind, situation)

    def on_prose(self, position: int, said: str, situation: Situation) -> Steps:
        """The model has `said` something, or nothing, where a call or a JSON answer is demanded."""
        if self.request.demanded_answer:
            # Without tools no call could have followed, so the prose was ended at its first word.
            is_whole = bool(self.request.callable_tools)
            return self.faulty_answer(position, "", situation).on_prose(said, is_whole=is_whole)
        fault = Fault(FaultKind.NO_CALL, "a call is required, and the model made none", said)
        return self._faulty_call(fault, position, situation).steps()

    def on_empty_answer(self, position: int, situation: Situation, *, empty_list: bool) -> Steps:
        """The turn has ended with neither text nor a call. `position` is where an answer belongs.

        A model may choose to say nothing. It is asked again only if it wrote an empty list of
        calls, or if it fell silent after the server took a call away from it.
        """
        detail = (
            "an empty list was all that the model wrote" if empty_list else "the answer was empty"
        )
        if situation.faults and not situation.plan.no_calls:
            silence = Fault(FaultKind.NO_CALL, detail)
            if steps := self._faulty_call(silence, position, situation).steps():
                return steps
        if not empty_list and not (situation.plan.no_calls and situation.rewinds):
            return ()
        rewind = Rewind(position, situation.plan_without_calls, detail, RewindCause.EMPTY_ANSWER)
        return self._insist_on_text(rewind, situation)

    def on_stop_in_reasoning(self, position: int, situation: Situation) -> Steps:
        """The model stopped before it had closed its reasoning. The server closes it, once."""
        cause, request = RewindCause.STOPPED_IN_REASONING, self.request
        if situation.tried(cause):
            if request.demands_call or request.answer_schema:
                param = "tools" if request.demands_call else "response_format"
                raise SchemaNotMetError("it kept stopping inside its reasoning", param)
            return ()
        detail = "the model stopped inside its reasoning, which was closed"
        # A budget of 0 keeps the model from opening another reasoning block.
        plan = replace(situation.free_plan, reasoning_budget=0)
        return (Rewind(position, plan, detail, cause, self.format.reasoning_closer),)

    def on_role_token(self, token: Site, situation: Situation, *, answered: bool) -> Steps:
        """The model began another speaker's turn, which normally ends its own.

        If the model has not answered yet, the token is replaced by a line break, once, so that it
        gets another chance.
        """
        if answered or situation.tried(RewindCause.ROLE_TOKEN):
            detail = "the model began another turn, so its own ended there"
            return (
                Finish("stop", locate(Repair(RepairKind.ROLE_TOKEN, detail), token), flush=True),
            )
        detail = "the model began another turn before it had answered"
        return (Rewind(token.start, situation.plan, detail, RewindCause.ROLE_TOKEN, "\n"),)

    def on_spent_budget(self, position: int, closing: str, situation: Situation) -> Steps:
        """Close the reasoning of an upstream's model. In process, the guide does that itself."""
        plan = replace(situation.plan, reasoning_budget=0)
        detail = "the reasoning was closed at its budget"
        return (Rewind(position, plan, detail, RewindCause.REASONING_BUDGET, closing),)

    def on_late_closer(self, start: int, end: int, situation: Situation) -> Steps:
        """The model thought on after the server's closer, from `start` to `end`, and then closed."""
        detail = "the model went on reasoning after its budget, and that is no part of the answer"
        cause = RewindCause.REASONING_BUDGET
        return (Rewind(start, situation.plan, detail, cause, hides_until=end),)

    def on_loop_in_value(self, position: int, loop: Repair, situation: Situation) -> Steps:
        """A file may well repeat itself. So the model is told once, and may then write the same."""
        rewind = Rewind(position, situation.free_plan, loop.detail, RewindCause.LOOP)
        return rewind, Inject(notes.LOOP)

    def on_finish(self, finish: Finish, said: str, situation: Situation) -> Finish:
        """Tell the client of a call that was withheld, since the model may not have `said` why."""
        kinds = (FaultKind.INVALID, FaultKind.UNDECLARED, FaultKind.ANSWERED)
        withheld = [each for each in situation.faults if each.kind in kinds and not each.rank]
        if not withheld:
            return finish
        fault = next((each for each in withheld if each.violations), withheld[0])
        sentence = notes.withheld(fault)
        finish = replace(finish, repair=Repair(RepairKind.WITHHELD_CALL, sentence))
        if self.request.demanded_answer or fault.kind is FaultKind.ANSWERED:
            return finish
        if not situation.tried(RewindCause.WITHHELD) and _mentions(said, fault):
            return finish
        return replace(finish, text="\n\n" * bool(said.strip()) + sentence)

    def faulty_answer(self, position: int, begun: str, situation: Situation) -> FaultyAnswer:
        wanted = self.request.demanded_answer
        assert wanted
        return FaultyAnswer(wanted, position, begun, situation, self.format, self.guided)

    def _faulty_call(
        self, fault: Fault, position: int, situation: Situation, closer: str = ""
    ) -> FaultyCall:
        context = (self.request, self.format, self.prompt_end, self.guided)
        return FaultyCall(fault, position, closer, situation, *context)

    def _insist_on_text(self, rewind: Rewind, situation: Situation) -> Steps:
        """For a model that was told not to call, or wrote an empty list, and still gives no reply.

        Text that it wrote earlier will do. Otherwise it gets a lead-in, and if that fails, the
        server writes the reply.
        """
        if self.request.demanded_answer:
            invalid = Repair(RepairKind.INVALID_ANSWER, "the model gave no answer")
            steps = self.on_prose(rewind.position, "", situation)
            return steps or (rewind, Finish("stop", invalid, notes.NO_ANSWER))
        if situation.has_text:
            return rewind, Finish("stop", flush=True)
        if situation.tried(RewindCause.LEAD_IN):
            return rewind, Finish("stop", text=notes.NO_ANSWER)
        return with_lead_in(rewind, self.format)


def _mentions(said: str, fault: Fault) -> bool:
    """Whether the model's reply has a word of the tool's name, or of a key or value at fault."""
    subjects = [fault.name, *(f"{rule.path} {rule.value!s:.40}" for rule in fault.violations)]
    return not set(_WORD.findall(said.casefold())).isdisjoint(
        _WORD.findall(" ".join(subjects).casefold())
    )
