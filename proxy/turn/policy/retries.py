"""What to do with a faulty call or JSON answer: retry it, send it as it is, or withhold it.

One rule explains most choices here: only the model decides whether to call, which tool, and with
what. So a faulty call is taken back, the model is told why, and it writes freely again. Only where
the request demands a call does the server ever write a part of it, and that as the last resort.

A JSON answer that does not fit its schema is retried likewise. A strict format then gets a mask
where that can help, and otherwise fails. Any other is sent as the model wrote it.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from proxy.constraint.guide import Masked
from proxy.core.errors import FormatError, SchemaNotMetError
from proxy.core.request import AnswerSchema
from proxy.core.schema import Schema, Violation
from proxy.core.tools import Tool
from proxy.formats.writing import write_call_start, write_call_up_to
from proxy.turn.policy import notes
from proxy.turn.policy.faults import Fault, FaultKind
from proxy.turn.policy.steps import (
    Finish,
    Inject,
    Rewind,
    RewindCause,
    Situation,
    Steps,
)

_MAX_NOTES = 3
"""How many rules of one answer the model is told."""
_NOT_JSON = Violation((), "", "it is not JSON")
_OPENERS = {frozenset({"object"}): "{", frozenset({"array"}): "["}
_MASKABLE = ("", "required", "additionalProperties", "type", "enum", "const", "pattern", "format")
"""The keywords that a mask may help with. The empty one stands for bad syntax."""


@dataclass(frozen=True)
class FaultyCall:
    """Chooses the remedy for one try of a call that has a fault."""

    situation: Situation
    fault: Fault
    position: int
    """The last position at which the model could still decide not to make this call."""
    closer: str = ""
    """If the call stood inside reasoning: the closer to insert, so that the retry stands outside."""
    is_within_block: bool = False
    """Whether a call before it in the same block has been sent."""

    def steps(self) -> Steps:
        """The next remedy. With no steps, the call is sent, or its text if it is unreadable."""
        fault, situation = self.fault, self.situation
        if situation.streaming or (fault.rank and situation.tried(RewindCause.RESTORED)):
            return ()
        has_broken_rule = any(each.violations for each in self._tries)
        is_masked_in_vain = has_broken_rule and situation.tried(RewindCause.MASKED)
        if fault.kind is FaultKind.TRUNCATED and not is_masked_in_vain:
            # A long call would reach the limit again. A retry that does was probably rambling.
            if any(map(_is_usable, situation.faults)):
                return self._restore_better_try()
            return self._insist() if situation.faults and self._must_call else ()
        if fault.kind is FaultKind.NO_CALL and not self._must_call:
            return self._restore_better_try()
        if note := self._note():
            is_prose = fault.kind is FaultKind.NO_CALL
            begun = situation.tried(RewindCause.BEGUN)
            start = begun[-1].inserted if begun else self.closer
            cause = RewindCause.PROSE if is_prose else RewindCause.RETRY
            return self._rewind(cause, start), Inject(note)
        if steps := self._insist():
            return steps
        if self._must_call and has_broken_rule:
            if not any(map(_is_usable, self._tries)):  # So the tool is strict.
                return self._withhold()
        if steps := self._restore_better_try():
            return steps
        return () if fault.rank else self._withhold()

    def _note(self) -> str:
        """What to tell the model before it writes again. It is empty if no free try is left."""
        fault, situation, must_call = self.fault, self.situation, self._must_call
        tries = [each for each in situation.faults if each.kind is not FaultKind.NO_CALL]
        is_new = all(each.kind is not fault.kind for each in tries)
        if situation.tried(RewindCause.MASKED, RewindCause.RESTORED):
            return ""
        match fault.kind:
            case FaultKind.NO_CALL if not situation.faults:
                return notes.call_needed(fault.text, self._only_tool)
            case FaultKind.ANSWERED if is_new and must_call:
                return notes.answered(fault.name)
            case FaultKind.DOUBTFUL:
                return notes.DOUBTFUL
            case FaultKind.INVALID if is_new and fault.tool and fault.tool.must_be_valid:
                return notes.broken_rule(fault.name, fault.violations, must_call=must_call)
            case _ if tries:
                return ""
            case FaultKind.MARKED_TEXT if not must_call:
                return notes.MARKED_TEXT
            case FaultKind.UNREADABLE | FaultKind.MARKED_TEXT:
                return notes.ill_formed(fault.name, fault.detail)
            case FaultKind.UNDECLARED:
                names = [tool.name for tool in self.situation.request.callable_tools]
                return notes.undeclared(fault.name, names, must_call=must_call)
            case FaultKind.INVALID if fault.has_expression:
                return notes.ill_formed(fault.name, "")
            case FaultKind.INVALID if any(rule.keyword == "required" for rule in fault.violations):
                return notes.incomplete(fault.name, fault.violations, must_call=must_call)
        return ""

    def _insist(self) -> Steps:
        """The remedies for when telling has failed, and no try is a call that the client could use."""
        situation, tries = self.situation, self._tries
        if not self._must_call:
            is_text = all(each.kind is FaultKind.MARKED_TEXT for each in tries)
            if is_text and not situation.tried(RewindCause.LEAD_IN):
                # The model goes on with its own sentence. After "Answer:", it would invent one.
                start = self.closer + situation.format.text.opener + self.fault.first_word
                return (self._rewind(RewindCause.LEAD_IN, start),)
            return ()
        if any(map(_is_usable, tries)):
            return ()
        if situation.tried(RewindCause.MASKED, RewindCause.RESTORED):
            return ()
        if steps := self._write_missing_key():
            return steps
        kinds = (FaultKind.INVALID, FaultKind.UNREADABLE, FaultKind.TRUNCATED)
        named = [
            t for t in tries if t.kind in kinds and t.tool in self.situation.request.callable_tools
        ]
        if named and named[-1].tool:
            return self._mask(named[-1].tool, named[-1].violations)
        if self._only_tool and situation.tried(RewindCause.BEGUN) and not self.fault.arguments:
            return self._mask(self.situation.request.callable_tools[0], ())
        names_a_tool = any(
            each.kind in (FaultKind.UNDECLARED, FaultKind.ANSWERED) for each in tries
        )
        if situation.tried(RewindCause.BEGUN) or (names_a_tool and not self._only_tool):
            return ()
        start = self._after_prompt(write_call_start(self.situation.format, self._only_tool))
        return (self._rewind(RewindCause.BEGUN, start),)

    def _write_missing_key(self) -> Steps:
        """If the call only lacks a key, the model is given its own call again, up to the value."""
        fault, broken = self.fault, self.fault.violations
        if not broken or any(each.path or each.keyword != "required" for each in broken):
            return ()
        assert fault.tool
        assert fault.call
        key = next(key for key in broken[0].rule if key not in fault.call.arguments)
        is_string = fault.tool.schema.member(key).types == {"string"}
        try:
            start = self._after_prompt(
                write_call_up_to(self.situation.format, fault.call, key, is_string=is_string)
            )
        except FormatError:
            return ()
        if any(each.inserted == start for each in self.situation.rewinds):
            return ()
        return (self._rewind(RewindCause.KEY_WRITTEN, start),)

    def _mask(self, tool: Tool, broken: tuple[Violation, ...]) -> Steps:
        if not self.situation.guided or tool.grammar or not _mask_can_help(broken):
            return ()
        target = Tool(tool.name, "", _masked_schema(tool, self._tries))
        start = write_call_start(self.situation.format, tool.name)
        rewind = self._rewind(RewindCause.MASKED, self._after_prompt(start))
        return _masking(rewind, Masked(target, start))

    def _restore_better_try(self) -> Steps:
        """Of two tries that are as good, the first is better: no note has had a hand in it."""
        ranked = [
            (rank, rewind)
            for rewind in self.situation.rewinds
            if rewind.fault and (rank := rewind.fault.rank)
        ]
        if not ranked or self.situation.tried(RewindCause.RESTORED):
            return ()
        rank, best = min(ranked, key=lambda pair: pair[0])
        if best.fault == self.fault or (self.fault.rank and self.fault.rank < rank):
            return ()
        # A later call of a block, such as `, b()]`, makes sense only in its own place.
        position = best.position if best.is_within_block else self.position
        return _restoring(best, position, self.situation, self.closer)

    def _withhold(self) -> Steps:
        """Give up on a call that must not be sent. The turn ends on earlier calls, or else in text."""
        situation = self.situation
        fault = next((each for each in reversed(self._tries) if each.violations), self.fault)
        if self._must_call:
            raise SchemaNotMetError(fault.detail, "tools")
        rewind = self._rewind(RewindCause.WITHHELD, self.closer)
        rewind = replace(rewind, rules=situation.rules_without_calls)
        if situation.sent_blocks:
            return rewind, Finish("stop", flush=True)
        told = (
            notes.not_possible(fault.name, fault.violations) if fault.violations else notes.NO_CALL
        )
        return rewind, Inject(told)

    def _rewind(self, cause: RewindCause, inserted: str) -> Rewind:
        fault, situation = self.fault, self.situation
        return Rewind(
            self.position,
            situation.rules_without_mask,
            fault.detail,
            cause,
            inserted,
            fault,
            is_last_text=situation.has_stopped,
            is_within_block=self.is_within_block,
        )

    def _after_prompt(self, start: str) -> str:
        """What to insert to begin a call. Some prompts end with the opener already."""
        if not self.position:
            for opener in self.situation.format.automaton.start.markers:
                if self.situation.prompt_end.rstrip().endswith(opener):
                    return start.removeprefix(opener)
        return self.closer + start

    @property
    def _tries(self) -> list[Fault]:
        """The earlier tries of this call, and then this one."""
        return [*self.situation.faults, self.fault]

    @property
    def _must_call(self) -> bool:
        """Whether the request demands a call and none has been sent yet."""
        return self.situation.request.demands_call and not self.situation.sent_blocks

    @property
    def _only_tool(self) -> str | None:
        tools = self.situation.request.callable_tools
        return tools[0].name if len(tools) == 1 else None


def _is_usable(fault: Fault) -> bool:
    """Whether the try is a call to a declared tool, and may be sent."""
    return fault.kind is FaultKind.INVALID and fault.rank is not None


def _masked_schema(tool: Tool, tries: list[Fault]) -> dict[str, Any]:
    """The mask must not add an optional key, so it is offered only those that the model has written.

    A tool that is not strict has no rules for values, since those are sent as they are written.
    """
    schema = tool.schema
    required = [*schema.always_required]
    keys = [k for k in schema.keys if k in required or any(k in each.text for each in tries)]
    if not tool.strict:
        return {"properties": dict.fromkeys(keys, True), "required": required}
    if len(schema.options) != 1 or not schema.keys:
        return tool.parameters
    properties = {key: schema.member(key).node for key in keys}
    return schema.options[0] | {"properties": properties, "$defs": schema.definitions}


@dataclass(frozen=True)
class FaultyAnswer:
    """Chooses the remedy for a JSON answer that has gone wrong. With no steps, it is sent as it is."""

    situation: Situation
    position: int
    """Where the answer can be written again from. The client may have all that precedes this."""
    begun: str = ""
    """The answer up to `position`."""

    def on_prose(self, said: str) -> Steps:
        """The model has answered in words. From here on the turn can only become the JSON answer."""
        situation, opener = self.situation, self.situation.format.text.opener
        if not situation.tried(RewindCause.PROSE):
            rewind = self._rewind(RewindCause.PROSE, replace(_NOT_JSON, value=said))
            # Without tools no call could have followed, so the prose was ended at its first word.
            whole = said if situation.request.callable_tools else ""
            return rewind, Inject(notes.answer_needed(whole))
        if self._opener and not situation.tried(RewindCause.BEGUN) and not self._is_restored:
            return (self._rewind(RewindCause.BEGUN, _NOT_JSON, opener + self._opener),)
        return self._last_resort(_NOT_JSON, opener)

    def on_broken_rule(self, rule: Violation, place_for_key: int | None) -> Steps:
        situation = self.situation
        retries = (each.violation for each in situation.tried(RewindCause.RETRY))
        told = [(each.path, each.keyword) for each in retries if each]
        is_new = (rule.path, rule.keyword) not in told and len(told) < _MAX_NOTES
        if rule.is_about_number and not self._wanted.strict:
            return ()  # A second try could only change the number.
        if is_new and not situation.tried(RewindCause.MASKED) and not self._is_restored:
            start = self._opener if situation.tried(RewindCause.BEGUN) and not self.begun else ""
            note = notes.broken_answer(rule, self._wanted.parsed)
            return self._rewind(RewindCause.RETRY, rule, start), Inject(note)
        if place_for_key is not None and self._wanted.strict:
            key = next(key for key in rule.rule if key not in rule.value)
            start = ", " * bool(rule.value) + f"{json.dumps(key, ensure_ascii=False)}:"
            rewind = self._rewind(RewindCause.KEY_WRITTEN, rule, start)
            return (replace(rewind, position=place_for_key),)
        return self._last_resort(rule)

    def on_altered(self, broken: Violation | None) -> Steps:
        """The mask has decided on something that it may not. A rule may be `broken` besides."""
        return self._last_resort(broken or self.situation.rewinds[-1].violation or _NOT_JSON)

    def _last_resort(self, rule: Violation, inserted: str = "") -> Steps:
        """An answer that is not strict has only its syntax held."""
        situation, schema, strict = self.situation, self._wanted.parsed, self._wanted.strict
        masked = situation.tried(RewindCause.MASKED)
        if self._is_restored:
            return ()
        may_mask = _mask_can_help((rule,)) if strict else self._opener and not rule.keyword
        if situation.guided and may_mask and not masked:
            syntax = Schema({"type": sorted(schema.types)})
            rewind = self._rewind(RewindCause.MASKED, rule, inserted)
            return _masking(rewind, Masked(schema if strict else syntax, self.begun))
        if strict:
            raise SchemaNotMetError(_detail(rule), "response_format")
        is_ill_formed = not rule.keyword
        for prose in situation.tried(RewindCause.PROSE):
            if is_ill_formed and not self.begun and prose.violation and prose.violation.value:
                # The model's own words are better than no JSON.
                return _restoring(prose, prose.position, situation)
        if masked:
            return _restoring(masked[0], masked[0].position, situation)
        for earlier in situation.tried(RewindCause.RETRY):
            was_well_formed = earlier.violation and earlier.violation.keyword
            if is_ill_formed and was_well_formed and earlier.position == self.position:
                return _restoring(earlier, self.position, situation)
        return ()

    def _rewind(self, cause: RewindCause, rule: Violation, inserted: str = "") -> Rewind:
        return Rewind(
            self.position,
            self.situation.rules_without_calls,
            _detail(rule),
            cause,
            inserted,
            violation=rule,
            is_last_text=self.situation.has_stopped,
        )

    @property
    def _wanted(self) -> AnswerSchema:
        wanted = self.situation.request.demanded_answer
        assert wanted
        return wanted

    @property
    def _is_restored(self) -> bool:
        """Whether this is an earlier try of the answer, which was put back to be sent."""
        return any(each.restores and each.restores.violation for each in self.situation.rewinds)

    @property
    def _opener(self) -> str:
        """The bracket with which every valid answer begins, if there is one.

        A raw prompt takes no note, so there the quote of a first key shows the model that JSON is due.
        """
        bracket = _OPENERS.get(self._wanted.parsed.types, "")
        return '{"' if bracket == "{" and not self.situation.request.messages else bracket


def _detail(rule: Violation) -> str:
    return f"the answer does not fit its schema at {rule}"


def _restoring(earlier: Rewind, position: int, situation: Situation, inserted: str = "") -> Steps:
    """Put back the try that `earlier` removed. The turn ends on it, if it did the first time."""
    detail, cause = "the earlier try was the better one", RewindCause.RESTORED
    rules = situation.rules_without_mask
    rewind = Rewind(position, rules, detail, cause, inserted, restores=earlier)
    return (rewind, Finish("stop", flush=True)) if earlier.is_last_text else (rewind,)


def _masking(rewind: Rewind, masked: Masked) -> Steps:
    return (replace(rewind, rules=replace(rewind.rules, masked=masked)),)


def _mask_can_help(broken: tuple[Violation, ...]) -> bool:
    """Whether punctuation, a required key or the beginning of a value might meet all these rules."""
    return all(rule.keyword in _MASKABLE and not rule.is_about_number for rule in broken)
