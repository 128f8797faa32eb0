"""The policy: which steps a turn takes when the model's output cannot be sent as it is.

Each problem has a short list of remedies, from the mildest to the most forceful. The causes of the
earlier rewinds show which of them have failed, and the next one is chosen. Every list ends, so a
model that keeps making the same mistake costs only a few retries.

There is no state here: each `on_` function depends only on a `Situation` and on what has happened.
"""

import re
from dataclasses import replace

from proxy.constraint.guide import GuideRules
from proxy.core.errors import SchemaNotMetError
from proxy.core.events import Repair, RepairKind, Site, locate
from proxy.core.request import Request
from proxy.core.settings import ModelSettings
from proxy.formats import Format
from proxy.parsing import Attempt
from proxy.turn.context import Prepared
from proxy.turn.policy import notes, stalls
from proxy.turn.policy.faults import Fault, FaultKind
from proxy.turn.policy.retries import FaultyAnswer, FaultyCall
from proxy.turn.policy.steps import Finish, Inject, Rewind, RewindCause, Situation, Steps

_WORD = re.compile(r"[^\W_]{3,}|\d+")


def first_rules(prepared: Prepared, format: Format, *, recovers: bool) -> GuideRules:
    """With recovery, the reasoning's budget is at most what leaves room for an answer."""
    request = prepared.request
    budgets = [] if request.reasoning_budget is None else [request.reasoning_budget]
    if recovers and (limit := stalls.reasoning_limit(prepared.max_tokens)):
        budgets.append(limit + len(prepared.prefill))
    return GuideRules(
        no_calls=request.tool_choice == "none" and bool(request.tools),
        reasoning_budget=min(budgets, default=None) if format.reasoning.openers else None,
    )


def retries_calls(request: Request, settings: ModelSettings) -> bool:
    """Without `constrain`, calls are retried only if the request itself asks for a guarantee."""
    has_strict_tool = any(tool.must_be_valid for tool in request.callable_tools)
    asks = request.demands_call or request.allowed_tools or request.answer_schema
    return settings.constrain or has_strict_tool or bool(asks)


def on_attempt(situation: Situation, attempt: Attempt, fault: Fault | None) -> Steps:
    """The model tried to call. With no steps, the call is sent, or its text if it is broken."""
    closer = situation.format.reasoning_closer if attempt.in_reasoning else ""
    if situation.rules.no_calls:
        return on_forbidden_call(situation, attempt.block_start, closer)
    if not fault or not situation.retries_calls:
        return ()
    # One block can hold several calls, as in `[a(), b()]`. Once `a` is sent, it must stay.
    if attempt.within_block and attempt.block_start in situation.sent_blocks:
        later = FaultyCall(situation, fault, attempt.within_block, closer, is_within_block=True)
        return later.steps()
    return FaultyCall(situation, fault, attempt.block_start, closer).steps()


def on_forbidden_call(situation: Situation, start: int, closer: str = "") -> Steps:
    """A call began where none is allowed, so it is removed and the model is told not to call.

    Masking the call's opener would not help, since the model would then only misspell it.
    """
    detail = "the model began a call, and none is allowed"
    rewind = Rewind(start, situation.rules_without_calls, detail, RewindCause.FORBIDDEN, closer)
    is_told = situation.tried(RewindCause.FORBIDDEN, RewindCause.WITHHELD)
    if is_told or (situation.request.demanded_answer and not closer):
        return _insist_on_text(situation, rewind)
    return rewind, Inject(notes.NO_CALL)


def on_prose(situation: Situation, position: int, said: str) -> Steps:
    """The model has `said` something, or nothing, where a call or a JSON answer is demanded."""
    if situation.request.demanded_answer:
        return FaultyAnswer(situation, position).on_prose(said)
    fault = Fault(FaultKind.NO_CALL, "a call is required, and the model made none", said)
    return FaultyCall(situation, fault, position).steps()


def on_empty_answer(situation: Situation, position: int, *, empty_list: bool) -> Steps:
    """The turn has ended with neither text nor a call. `position` is where an answer belongs.

    A model may choose to say nothing. The server insists on text only if it wrote an empty list
    of calls, or if it fell silent after the server took a call away from it.
    """
    detail = "an empty list was all that the model wrote" if empty_list else "the answer was empty"
    if situation.faults and not situation.rules.no_calls:
        silence = Fault(FaultKind.NO_CALL, detail)
        if steps := FaultyCall(situation, silence, position).steps():
            return steps
    was_stopped = any(each.kind is RepairKind.REGENERATED for each in situation.rewinds)
    if not empty_list and not (situation.rules.no_calls and was_stopped):
        return stalls.on_empty_turn(situation, position) if situation.recovers else ()
    rewind = Rewind(position, situation.rules_without_calls, detail, RewindCause.EMPTY_ANSWER)
    return _insist_on_text(situation, rewind)


def on_stop_in_reasoning(situation: Situation, position: int) -> Steps:
    """The model stopped before it had closed its reasoning. The server closes it, once."""
    cause, request = RewindCause.STOPPED_IN_REASONING, situation.request
    if situation.tried(cause):
        if request.demands_call or request.answer_schema:
            param = "tools" if request.demands_call else "response_format"
            raise SchemaNotMetError("it kept stopping inside its reasoning", param)
        return ()
    detail = "the model stopped inside its reasoning, which was closed"
    # A budget of 0 keeps the model from opening another reasoning block.
    rules = replace(situation.rules_without_mask, reasoning_budget=0)
    return (Rewind(position, rules, detail, cause, situation.format.reasoning_closer),)


def on_role_token(situation: Situation, token: Site, *, answered: bool) -> Steps:
    """The model began another speaker's turn, which normally ends its own.

    If the model has not answered yet, the token is replaced by a line break, once, so that it
    gets another chance.
    """
    if answered or situation.tried(RewindCause.ROLE_TOKEN):
        detail = "the model began another turn, so its own ended there"
        return (Finish("stop", locate(Repair(RepairKind.ROLE_TOKEN, detail), token), flush=True),)
    detail = "the model began another turn before it had answered"
    return (Rewind(token.start, situation.rules, detail, RewindCause.ROLE_TOKEN, "\n"),)


def on_spent_budget(situation: Situation, position: int, closing: str) -> Steps:
    """Close the reasoning of an upstream's model. In process, the guide does that itself."""
    detail = "the reasoning was closed at its budget"
    return (_closing_reasoning(situation, position, closing, detail),)


def on_loop_in_reasoning(situation: Situation, position: int, closing: str, loop: Repair) -> Steps:
    """The reasoning is closed as if its budget were spent."""
    rewind = _closing_reasoning(situation, position, closing, loop.detail)
    return (replace(rewind, kind=RepairKind.LOOP_INTERRUPTED),)


def _closing_reasoning(situation: Situation, position: int, closing: str, detail: str) -> Rewind:
    rules = replace(situation.rules, reasoning_budget=0)
    return Rewind(position, rules, detail, RewindCause.REASONING_BUDGET, closing)


def on_late_closer(situation: Situation, start: int, end: int) -> Steps:
    """The model thought on after the server's closer, from `start` to `end`, and then closed."""
    detail = "the model went on reasoning after its budget, and that is no part of the answer"
    cause = RewindCause.REASONING_BUDGET
    return (Rewind(start, situation.rules, detail, cause, hides_until=end),)


def on_loop_in_value(situation: Situation, position: int, loop: Repair) -> Steps:
    """A file may well repeat itself. So the model is told once, and may then write the same."""
    rules, kind = situation.rules_without_mask, RepairKind.LOOP_INTERRUPTED
    return Rewind(position, rules, loop.detail, RewindCause.LOOP, kind=kind), Inject(notes.LOOP)


def on_finish(situation: Situation, finish: Finish, said: str) -> Finish:
    """Tell the client of a call that was withheld, since the model may not have `said` why.

    The result has a repair only for that. The one in `finish` has been reported already.
    """
    kinds = (FaultKind.INVALID, FaultKind.UNDECLARED, FaultKind.ANSWERED)
    withheld = [each for each in situation.faults if each.kind in kinds and not each.rank]
    if not withheld:
        return replace(finish, repair=None)
    fault = next((each for each in withheld if each.violations), withheld[0])
    sentence = notes.withheld(fault)
    finish = replace(finish, repair=Repair(RepairKind.WITHHELD_CALL, sentence))
    if situation.request.demanded_answer or fault.kind is FaultKind.ANSWERED:
        return finish
    if not situation.tried(RewindCause.WITHHELD) and _mentions(said, fault):
        return finish
    return replace(finish, text="\n\n" * bool(said.strip()) + sentence)


def _insist_on_text(situation: Situation, rewind: Rewind) -> Steps:
    """Get a reply from a model that was told not to call, or wrote an empty list, and gives none.

    Text that it wrote earlier will do. Otherwise it gets a lead-in, and if that fails, the
    server writes the reply.
    """
    if situation.request.demanded_answer:
        invalid = Repair(RepairKind.INVALID_ANSWER, "the model gave no answer")
        steps = on_prose(situation, rewind.position, "")
        return steps or (rewind, Finish("stop", invalid, notes.NO_ANSWER))
    if situation.has_text:
        return rewind, Finish("stop", flush=True)
    if situation.tried(RewindCause.LEAD_IN):
        return rewind, Finish("stop", text=notes.NO_ANSWER)
    inserted = rewind.inserted + situation.format.text.opener
    rewind = replace(rewind, cause=RewindCause.LEAD_IN, inserted=inserted)
    return rewind, Inject(notes.LEAD_IN, "lead-in")


def _mentions(said: str, fault: Fault) -> bool:
    """Whether the model's reply has a word of the tool's name, or of a key or value at fault."""
    subjects = [fault.name, *(f"{rule.path} {rule.value!s:.40}" for rule in fault.violations)]
    return not set(_WORD.findall(said.casefold())).isdisjoint(
        _WORD.findall(" ".join(subjects).casefold())
    )
