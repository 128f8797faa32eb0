"""The part of the policy that deals with a JSON answer that does not fit its schema.

As with a call, the model is told what is wrong and writes freely again. A strict format then gets a
mask where that can help, and otherwise fails. Any other is sent as the model wrote it.
"""

import json
from dataclasses import dataclass, replace

from proxy.constraint.decoding.plan import Masked
from proxy.core.errors import SchemaNotMetError
from proxy.core.request import AnswerSchema
from proxy.core.schema import Schema, Violation
from proxy.formats import Format
from proxy.turn.policy import notes
from proxy.turn.policy.steps import (
    Inject,
    Rewind,
    RewindCause,
    Situation,
    Steps,
    mask_can_help,
    restoring,
)

_MAX_NOTES = 3
"""How many rules of one answer the model is told."""
_NOT_JSON = Violation((), "", "it is not JSON")
_OPENERS = {frozenset({"object"}): "{", frozenset({"array"}): "["}


@dataclass(frozen=True)
class FaultyAnswer:
    """An answer that has gone wrong. With no steps, it is sent as it is."""

    wanted: AnswerSchema
    position: int
    """Where it can be written again from. The client may have all that precedes it."""
    begun: str
    """The answer up to there."""
    situation: Situation
    format: Format
    guided: bool

    def on_prose(self, said: str, *, is_whole: bool) -> Steps:
        """The model has answered in words. From here on the turn can only become the JSON answer."""
        situation = self.situation
        if not situation.tried(RewindCause.PROSE):
            rewind = self._rewind(RewindCause.PROSE, replace(_NOT_JSON, value=said))
            return rewind, Inject(notes.answer_needed(said if is_whole else ""))
        if self._opener and not situation.tried(RewindCause.BEGUN) and not self._is_restored:
            return (
                self._rewind(RewindCause.BEGUN, _NOT_JSON, self.format.text.opener + self._opener),
            )
        return self._last_resort(_NOT_JSON, self.format.text.opener)

    def on_broken_rule(self, rule: Violation, place_for_key: int | None) -> Steps:
        situation = self.situation
        told = [(r.rule.path, r.rule.keyword) for r in situation.tried(RewindCause.RETRY) if r.rule]
        is_new = (rule.path, rule.keyword) not in told and len(told) < _MAX_NOTES
        if rule.is_about_number and not self.wanted.strict:
            return ()  # A second try could only change the number.
        if is_new and not situation.tried(RewindCause.MASKED) and not self._is_restored:
            start = self._opener if situation.tried(RewindCause.BEGUN) and not self.begun else ""
            note = notes.broken_answer(rule, self.wanted.parsed)
            return self._rewind(RewindCause.RETRY, rule, start), Inject(note)
        if place_for_key is not None and self.wanted.strict:
            key = next(key for key in rule.rule if key not in rule.value)
            start = ", " * bool(rule.value) + f"{json.dumps(key, ensure_ascii=False)}:"
            rewind = self._rewind(RewindCause.KEY_WRITTEN, rule, start)
            return (replace(rewind, position=place_for_key),)
        return self._last_resort(rule)

    def on_altered(self, broken: Violation | None) -> Steps:
        """The mask has decided on something that it may not. A rule may be `broken` besides."""
        return self._last_resort(broken or self.situation.rewinds[-1].rule or _NOT_JSON)

    def _last_resort(self, rule: Violation, inserted: str = "") -> Steps:
        """An answer that is not strict has only its syntax held."""
        situation, schema, strict = self.situation, self.wanted.parsed, self.wanted.strict
        masked = situation.tried(RewindCause.MASKED)
        if self._is_restored:
            return ()
        may_mask = mask_can_help((rule,)) if strict else self._opener and not rule.keyword
        if self.guided and may_mask and not masked:
            syntax = Schema({"type": sorted(schema.types)})
            rewind = self._rewind(RewindCause.MASKED, rule, inserted)
            plan = replace(rewind.plan, masked=Masked(schema if strict else syntax, self.begun))
            return (replace(rewind, plan=plan),)
        if strict:
            raise SchemaNotMetError(_detail(rule), "response_format")
        is_ill_formed = not rule.keyword
        for prose in situation.tried(RewindCause.PROSE):
            if is_ill_formed and not self.begun and prose.rule and prose.rule.value:
                # The model's own words are better than no JSON.
                return restoring(prose, prose.position, situation)
        if masked:
            return restoring(masked[0], masked[0].position, situation)
        for earlier in situation.tried(RewindCause.RETRY):
            was_well_formed = earlier.rule and earlier.rule.keyword
            if is_ill_formed and was_well_formed and earlier.position == self.position:
                return restoring(earlier, self.position, situation)
        return ()

    def _rewind(self, cause: RewindCause, rule: Violation, inserted: str = "") -> Rewind:
        return Rewind(
            self.position,
            self.situation.plan_without_calls,
            _detail(rule),
            cause,
            inserted,
            rule=rule,
            is_last_text=self.situation.has_stopped,
        )

    @property
    def _is_restored(self) -> bool:
        """Whether this is an earlier try of the answer, which was put back to be sent."""
        return any(each.restores and each.restores.rule for each in self.situation.rewinds)

    @property
    def _opener(self) -> str:
        """The bracket with which every valid answer begins, if there is one."""
        return _OPENERS.get(self.wanted.parsed.types, "")


def _detail(rule: Violation) -> str:
    return f"the answer does not fit its schema at {rule}"
