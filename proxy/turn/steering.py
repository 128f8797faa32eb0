"""The policy: what a turn does about a faulty call or answer. docs/tool-calls.md states it in words.

Each fault has a ladder of responses, and the setbacks since the last call was sent say how far up
the turn has come. Every ladder ends, so a model that never changes its mind costs a few tries.
"""

import difflib
from dataclasses import dataclass, replace

from proxy.constraint.decoding.plan import Plan
from proxy.constraint.grammar.spec import ConstraintSpec, Masking
from proxy.core.errors import SchemaNotMetError
from proxy.core.events import Repair, RepairKind
from proxy.core.request import Request
from proxy.core.schema import Violation
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.parsing import AnswerReader, Attempt, OpenCall
from proxy.turn import notes
from proxy.turn.faults import Fault, FaultKind
from proxy.turn.steps import Finish, Inject, Rewind, Setback, Steps

_TRIES_UNDER_MASK = 3
_MAX_ANSWER_NOTES = 3
_MAX_FORCED_KEYS = 16
_LED = 3
"""A model that had this many tokens of one call's framing overruled does not know the format."""


@dataclass(frozen=True)
class Situation:
    """Where a turn stands when something has to be decided."""

    plan: Plan
    rewinds: tuple[Rewind, ...] = ()
    """Those since the last call was sent."""
    has_text: bool = False
    sent_blocks: frozenset[int] = frozenset()
    """Where the blocks begin of which a call has been sent."""
    streaming: bool = False
    """Whether the client has part of the open call already."""
    forced_tokens: int = 0
    """How many tokens of framing the grammar has overruled in this generation."""

    def after(self, *setbacks: Setback) -> list[Rewind]:
        """The rewinds that had one of these causes."""
        return [back for back in self.rewinds if back.setback in setbacks]


@dataclass(frozen=True)
class Steering:
    """Decides on the steps of one request's turn. It has no state, and no step means "go on"."""

    request: Request
    format: Format
    guided: bool
    """Whether the driver holds each token to a guide. An upstream takes only a whole grammar."""

    def first_plan(self, spec: ConstraintSpec | None) -> Plan:
        request = self.request
        return Plan(
            spec,
            required=request.tool_choice == "required" or request.answer_schema is not None,
            no_calls=request.tool_choice == "none" and bool(request.tools),
            reasoning_budget=request.reasoning_budget if self.format.reasoning.openers else None,
        )

    def on_attempt(self, attempt: Attempt, fault: Fault | None, now: Situation) -> Steps:
        """With no step, a call is sent as it is written, and a broken one as text."""
        if now.plan.no_calls:
            return self.on_forbidden_call(attempt.block_start, now, self._closer(attempt))
        if not fault or not now.plan.spec:
            return ()
        tool = self._tool(attempt)
        if now.streaming and not (tool and tool.must_be_valid):
            return self._force_key(attempt, fault, now)
        match fault.kind:
            case FaultKind.MARKED_TEXT if not (now.plan.required or now.plan.call_next):
                return self._marked_text(attempt, fault, now)
            case FaultKind.UNREADABLE | FaultKind.MARKED_TEXT:
                return self._unreadable(attempt, fault, now)
            case FaultKind.CUT:
                return self._cut(attempt, fault, now)
            case FaultKind.UNDECLARED:
                return self._undeclared(attempt, fault, now)
        return self._invalid(attempt, fault, now)

    def on_forbidden_call(self, start: int, now: Situation, closer: str = "") -> Steps:
        """The model is told that it may not call. Banning the marker only makes it misspell that."""
        why = "the model began a call, and none is allowed"
        back = Rewind(start, self._without_calls(now.plan), why, Setback.FORBIDDEN, closer)
        if not now.after(Setback.FORBIDDEN, Setback.WITHHELD):
            return back, Inject(notes.NO_CALL)
        return self._insist_on_text(back, now)

    def on_silence(self, position: int, now: Situation, *, empty_list: bool) -> Steps:
        """The turn has ended with neither text nor a call. `position` is where an answer belongs."""
        if not empty_list and not (now.plan.no_calls and now.rewinds):
            return ()
        why = "an empty list was all that the model wrote" if empty_list else "the answer was empty"
        back = Rewind(position, self._without_calls(now.plan), why, Setback.SILENCE)
        if back.plan.required and not now.after(Setback.SILENCE):
            return (back,)  # the grammar now leaves only the answer
        return self._insist_on_text(back, now)

    def on_stop_in_reasoning(self, position: int, now: Situation) -> Steps:
        if now.after(Setback.REASONING):
            if now.plan.required:
                param = "tools" if self._must_call(now) else "response_format"
                raise SchemaNotMetError("it kept stopping inside its reasoning", param)
            return ()
        why = "the model stopped inside its reasoning, which was closed"
        plan = replace(now.plan, reasoning_budget=0)  # or it might open another block
        return (Rewind(position, plan, why, Setback.REASONING, self.format.reasoning_closer),)

    def on_role_token(self, empty_until: int | None, now: Situation) -> Steps:
        """The model began another turn. If its own has no answer yet, it gets a new line for one."""
        if empty_until is None or now.after(Setback.ROLE):
            why = Repair(
                RepairKind.ROLE_TOKEN, "the model began another turn, so its own ended there"
            )
            return (Finish("stop", why, flush=True),)
        cause = "the model began another turn before it had answered"
        return (Rewind(empty_until, now.plan, cause, Setback.ROLE, "\n"),)

    def on_spent_budget(self, position: int, closer: str, now: Situation) -> Steps:
        """For an upstream, which has no guide to close the reasoning."""
        plan, why = replace(now.plan, reasoning_budget=0), "the reasoning was closed at its budget"
        return (Rewind(position, plan, why, Setback.BUDGET, closer),)

    def on_prose(self, position: int, now: Situation) -> Steps:
        """The answer is text, although the request demands a call."""
        why, spec = "the answer was no call", now.plan.spec
        plan = replace(now.plan, call_next=True, masking=Masking.KEYS)
        if not now.after(Setback.PROSE):
            return (Rewind(position, plan, why, Setback.PROSE),)
        all_strict = spec and spec.tools and all(tool.must_be_valid for tool in spec.tools)
        if not all_strict or now.after(Setback.MASK):
            return ()
        plan = replace(plan, masking=Masking.VALUES)
        return (Rewind(position, plan, why, Setback.MASK, report=_overruled(why)),)

    def on_overruled_answer(self, answer: AnswerReader, now: Situation) -> Steps:
        """The grammar is about to decide on a value of the answer. First the model is told the rule."""
        note = notes.answer_rule(*answer.place)
        told = [back.subject for back in now.after(Setback.ANSWER_OVERRULED)]
        if note in told or len(told) >= _MAX_ANSWER_NOTES:
            return ()
        why = "a value of the answer did not fit its schema"
        plan = replace(now.plan, masking=Masking.KEYS)
        back = Rewind(answer.safe_position, plan, why, Setback.ANSWER_OVERRULED, subject=note)
        return back, Inject(note)

    def on_broken_answer(self, position: int | None, rule: Violation, now: Situation) -> Steps:
        """`position` is None if the answer cannot be taken back. With no step it is sent as it is."""
        assert self.request.answer_schema
        strict, tries = self.request.answer_schema.strict, len(now.after(Setback.ANSWER_BROKEN))
        why = f"the answer does not fit its schema at {rule}"
        if position is None or tries > (_TRIES_UNDER_MASK if strict else 1):
            if strict:
                raise SchemaNotMetError(why, "response_format")
            return ()
        back = Rewind(position, now.plan, why, Setback.ANSWER_BROKEN)
        if tries == 1 and not self.guided:
            plan = replace(now.plan, masking=Masking.VALUES)
            back = replace(back, plan=plan, report=_overruled(why))
        return back, Inject(notes.broken_answer(rule))

    def _marked_text(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        """The model may have put its answer in a call's tags, so a forced call would be invented."""
        back = Rewind(
            attempt.block_start, now.plan, fault.detail, Setback.MARKED_TEXT, self._closer(attempt)
        )
        if not now.after(Setback.MARKED_TEXT):
            return back, Inject(notes.MARKED_TEXT)
        return () if now.after(Setback.LEAD_IN) else self._lead_in(back)

    def _unreadable(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        if not attempt.call and not now.after(Setback.FRAMING) and now.plan.masking is Masking.NAME:
            return (self._back_to_call(attempt, fault, now, Setback.FRAMING, self._up_to_values),)
        if not now.after(Setback.UNREADABLE) and now.plan.masking is not Masking.VALUES:
            return self._write_again(attempt, fault, now)
        return self._under_mask(attempt, fault, now) if self._mask_may_decide(attempt, now) else ()

    def _cut(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        """An honest call would only reach the limit again. One that had gone astray may not."""
        astray = now.rewinds or (attempt.call and _first_undeclared(attempt.call))
        if (
            astray
            and now.plan.masking is not Masking.VALUES
            and self._mask_may_decide(attempt, now)
        ):
            return self._under_mask(attempt, fault, now)
        return ()

    def _undeclared(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        """A client answers an unknown name with an error. It would run a tool that it has ruled out."""
        if not now.after(Setback.UNDECLARED):
            return (
                self._back_to_call(attempt, fault, now, Setback.UNDECLARED, self._up_to_values),
            )
        return self._withhold(attempt, fault, now) if self._tool(attempt) else ()

    def _invalid(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        tool, call = self._tool(attempt), attempt.call
        assert tool
        assert call
        if now.plan.masking is Masking.VALUES:
            return self._under_mask(attempt, fault, now) if tool.must_be_valid else ()
        if not now.after(Setback.UNREADABLE) and any(
            r.kind == RepairKind.NOT_A_LITERAL for r in call.repairs
        ):
            return self._write_again(attempt, fault, now)
        missing = [rule for rule in fault.violations if rule.keyword == "required"]
        if steps := self._force_key(attempt, fault, now):
            return steps
        if not tool.must_be_valid:
            if not missing or now.after(Setback.INCOMPLETE, Setback.UNREADABLE):
                return ()
            back = self._back_to_call(attempt, fault, now, Setback.INCOMPLETE, Masking.KEYS)
            return back, Inject(notes.incomplete(tool.name, missing))
        must_call = self._must_call(now)
        if not now.after(Setback.RULE):
            plan = replace(now.plan, call_next=False, masking=Masking.NAME)
            back = Rewind(
                self._before(attempt, now), plan, fault.detail, Setback.RULE, self._closer(attempt)
            )
            return back, Inject(notes.broken_rule(tool.name, fault.violations, must_call=must_call))
        return (
            self._under_mask(attempt, fault, now)
            if must_call
            else self._withhold(attempt, fault, now)
        )

    def _force_key(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        """Write a required key that the call lacks, so that the model gives its value."""
        call = attempt.call
        if not (self.guided and attempt.native and call and call.tool and fault.violations):
            return ()
        forced = [back.subject for back in now.after(Setback.KEY_FORCED)]
        missing = [key for key in _required(call) if key not in call.given]
        # A model that wrote an undeclared key most likely misnamed the required one.
        misnamed = None if now.streaming else _first_undeclared(call)
        boundary = call.given[misnamed] if misnamed else call.boundary
        if not missing or not boundary or attempt.in_reasoning or len(forced) >= _MAX_FORCED_KEYS:
            return ()
        key = difflib.get_close_matches(misnamed, missing, 1, 0)[0] if misnamed else missing[0]
        if key in forced or not (head := boundary.head(key)):
            return ()
        why = f"the call to {call.name!r} lacked the required key {key!r}"
        return (Rewind(boundary.position, now.plan, why, Setback.KEY_FORCED, head, subject=key),)

    def _write_again(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        """A greedy model would repeat an ill-formed call, so it is told how to write one."""
        knows_format = attempt.call and attempt.call.given and not now.forced_tokens
        masking = Masking.NAME if knows_format else Masking.KEYS
        note = notes.ill_formed(attempt.call.name if attempt.call else "", attempt.cause)
        return self._back_to_call(attempt, fault, now, Setback.UNREADABLE, masking), Inject(note)

    def _back_to_call(
        self,
        attempt: Attempt,
        fault: Fault,
        now: Situation,
        setback: Setback,
        masking: Masking,
    ) -> Rewind:
        """To the start of the call, where the model has to call again."""
        later = attempt.within_block if attempt.block_start in now.sent_blocks else None
        plan = replace(now.plan, call_next=not later, masking=masking)
        position = later[1] if later else attempt.block_start
        return Rewind(position, plan, fault.detail, setback, self._closer(attempt))

    def _under_mask(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        """The last resort for a call that the request demands. It is the turn's only call."""
        assert now.plan.spec
        tool, tries = self._tool(attempt), len(now.after(Setback.MASK))
        if tries >= _TRIES_UNDER_MASK:
            raise SchemaNotMetError(fault.detail, "tools")
        allowed = now.plan.spec.tools
        chosen = tuple(each for each in allowed if tool and each.name == tool.name)
        spec = ConstraintSpec(chosen or allowed, single=True)
        plan = replace(now.plan, spec=spec, call_next=True, masking=Masking.VALUES)
        report = None if tries else _overruled(fault.detail)
        back = Rewind(
            attempt.block_start, plan, fault.detail, Setback.MASK, self._closer(attempt), report
        )
        if not tool:
            return (back,)
        if fault.violations:
            return back, Inject(notes.broken_rule(tool.name, fault.violations, must_call=True))
        return back, Inject(notes.must_fit(f"The arguments of {tool.name}", tool.schema))

    def _withhold(self, attempt: Attempt, fault: Fault, now: Situation) -> Steps:
        """The call must not be sent. The turn ends on the calls before it, or else in text."""
        if self._must_call(now):
            raise SchemaNotMetError(fault.detail, "tools")
        plan, report = self._without_calls(now.plan), Repair(RepairKind.WITHHELD_CALL, fault.detail)
        position, closer = self._before(attempt, now), self._closer(attempt)
        back = Rewind(position, plan, fault.detail, Setback.WITHHELD, closer, report)
        if now.sent_blocks:
            return back, Finish("stop", flush=True)
        if not fault.violations or not attempt.call:
            return back, Inject(notes.NO_CALL)
        return back, Inject(notes.not_possible(attempt.call.name, fault.violations))

    def _insist_on_text(self, back: Rewind, now: Situation) -> Steps:
        """For a model that has been told not to call, or that said so itself with an empty list."""
        if now.has_text:
            return back, Finish("stop", flush=True)
        if now.after(Setback.LEAD_IN) or back.plan.required:
            withheld = "".join(each.why for each in now.after(Setback.WITHHELD))
            return back, Finish("stop", text=notes.no_answer(withheld))
        return self._lead_in(back)

    def _lead_in(self, back: Rewind) -> Steps:
        opener = "".join(self.format.text.openers[:1])
        back = replace(back, setback=Setback.LEAD_IN, inserted=back.inserted + opener)
        return back, Inject(notes.LEAD_IN, "lead-in")

    @property
    def _up_to_values(self) -> Masking:
        """An upstream's grammar for keys also shapes values, and would end an ill-formed one."""
        return Masking.KEYS if self.guided else Masking.NAME

    def _must_call(self, now: Situation) -> bool:
        return self.request.tool_choice == "required" and not now.sent_blocks

    def _mask_may_decide(self, attempt: Attempt, now: Situation) -> bool:
        """A model that had to be led through its call token by token has no call of its own to keep."""
        tool = self._tool(attempt)
        led = now.forced_tokens >= _LED
        return self._must_call(now) and (led or bool(tool and tool.must_be_valid))

    def _before(self, attempt: Attempt, now: Situation) -> int:
        """The last place at which the model could still decide against this call."""
        later = attempt.within_block if attempt.block_start in now.sent_blocks else None
        return later[0] if later else attempt.block_start

    def _closer(self, attempt: Attempt) -> str:
        """What ends the reasoning in which the call stood, so that the next one stands outside."""
        return self.format.reasoning_closer if attempt.in_reasoning else ""

    @staticmethod
    def _tool(attempt: Attempt) -> Tool | None:
        return attempt.call.tool if attempt.call else None

    @staticmethod
    def _without_calls(plan: Plan) -> Plan:
        answer = plan.spec.answer if plan.spec else None
        spec = ConstraintSpec(answer=answer) if answer else None
        return Plan(spec, bool(spec), no_calls=True, reasoning_budget=plan.reasoning_budget)


def _overruled(rule: str) -> Repair:
    return Repair(RepairKind.OVERRULED, f"the grammar decided on the values, because {rule}")


def _required(call: OpenCall) -> list[str]:
    """The keys that every alternative requires."""
    options = call.schema.of_type("object")
    first = options[0].get("required", ()) if options else ()
    return [key for key in first if all(key in option.get("required", ()) for option in options)]


def _first_undeclared(call: OpenCall) -> str | None:
    """None too where the schema asks for keys of the model's own choice."""
    schema = call.schema
    if any(o.get("additionalProperties") or o.get("patternProperties") for o in schema.options):
        return None
    known = {*schema.keys, *schema.ever_required}
    return next((key for key in call.given if key not in known), None)
