"""The constraint of one generation: where the grammar decides on a token, and where the model does.

A mask that refuses a token inside a value does not correct the model. The model goes on as if it had
written that token, and `2500` becomes `250`. So the grammar decides only as far into a call as the
plan's `masking` says. Beyond that, the first token that it would refuse releases it. The parser
then mends what it can, and the turn judges the whole call.
"""

import codecs
from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np

from proxy.constraint.decoding.backend import GrammarBackend
from proxy.constraint.decoding.matcher import ActiveMatcher
from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.constraint.decoding.predictor import CallPredictor
from proxy.constraint.grammar.compiler import Constraint, Scope
from proxy.constraint.grammar.spec import ConstraintSpec, Masking
from proxy.constraint.grammar.tokens import Tokens
from proxy.core.errors import ModelError
from proxy.core.events import Repair, RepairKind, ToolCall
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Mask
from proxy.formats import Format
from proxy.formats.rules import Kind, Rule
from proxy.parsing import AnswerReader, Opening, Scanner, Stage

_RECENT = 200
_SHOWN = 24

Resample = Callable[[Mask], int]


class LlguidanceBackend(GrammarBackend[Constraint]):
    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        super().__init__()
        self._tokens = Tokens(vocabulary)
        self._format = format

    def _compile(self, spec: ConstraintSpec) -> Constraint:
        return Constraint(self._tokens, self._format, spec)

    def for_generation(
        self, plan: Plan, new_scanner: Callable[[], Scanner], written: TurnPrefix
    ) -> "Guide":
        constraint = self.compile(plan.spec) if plan.spec else None
        return Guide(self._tokens, self._format, plan, constraint, new_scanner(), written.tokens)


class Phase(Enum):
    REASONING = auto()
    TEXT = auto()
    """No grammar is active: in prose, or in a call that has left its grammar."""
    CALL = auto()
    """A grammar is active: in a call, or anywhere in a turn that must be calls or data."""
    FORCED = auto()
    """The next tokens are queued, whatever the model would say."""


class Guide:
    """Owns a parser that reads along, and the active grammar. The driver's thread calls it.

    `_phase` is brought up to date after each token. There is a `_matcher` in the phase CALL, and
    `_queue` has tokens in the phase FORCED.
    """

    def __init__(
        self,
        tokens: Tokens,
        format: Format,
        plan: Plan,
        constraint: Constraint | None,
        scanner: Scanner,
        written: Sequence[int],
    ) -> None:
        self._tokens = tokens
        self._vocabulary = tokens.vocabulary
        self._format = format
        self._plan = plan
        self._constraint = constraint
        self._scanner = scanner
        spec = plan.spec or ConstraintSpec()
        self._answer = AnswerReader(scanner, spec.answer.parsed) if spec.answer else None
        self._usual = CallPredictor(format, spec.tools)
        self._keys_are_tags = Kind.KEY in format.kinds(Rule("call"))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._recent = ""
        self._queue: deque[int] = deque()
        self._matcher: ActiveMatcher | None = None
        self._active_from = (Scope.BLOCK, 0)
        self._closed = plan.masking is not Masking.NAME
        """Whether to use the grammar with only declared keys and little whitespace."""
        self._block: int | None = None
        """Where the last block began that a grammar was tried on. None is tried twice."""
        self._thought = self._calls = 0
        for token in written:
            self._read(token)
        self._earlier_calls = max(self._calls, plan.calls_before)
        self._phase = Phase.TEXT
        if not scanner.thinking:
            self._activate_at_start()
        self._update()

    def choose(self, token: int, resample: Resample) -> tuple[int, Repair | None]:
        match self._phase:
            case Phase.FORCED:
                return self._queue[0], None
            case Phase.REASONING:
                chosen = self._choose_in_reasoning(token)
            case Phase.TEXT:
                chosen = self._choose_in_text(token, resample)
            case Phase.CALL:
                chosen = self._choose_by_grammar(token, resample)
        if chosen == token:
            return token, None
        wanted, got = self._vocabulary.token_text(token), self._vocabulary.token_text(chosen)
        detail = (
            f"after {self._recent[-_SHOWN:]!r} the model chose {wanted!r} and was held to {got!r}"
        )
        in_value = self._phase is Phase.CALL and self._at_value
        return chosen, Repair(
            RepairKind.OVERRULED if in_value else RepairKind.FORCED_STRUCTURE, detail
        )

    def accept(self, token: int) -> None:
        if self._queue:
            self._queue.popleft()
        if self._matcher and not self._matcher.accept(token):
            self._fail(self._matcher.error)
        self._read(token)
        self._update()

    def forced(self) -> Sequence[int]:
        if self._phase is Phase.FORCED:
            return list(self._queue)
        return self._matcher.forced() if self._matcher and self._may_fast_forward else ()

    def allowed(self, tokens: list[int]) -> int:
        return self._matcher.allowed(tokens) if self._matcher else len(tokens)

    def expected(self) -> tuple[str, bytes] | None:
        scanner, opening = self._scanner, self._scanner.opening
        if opening and opening.call:
            kind, text = self._usual.within(opening.call, self._recent)
        elif self._scanner.thinking or self._plan.no_calls:
            return None
        else:
            start = opening.start if opening else scanner.decided
            begun = scanner.text(start) if scanner.size - start < _RECENT else ""
            kind, text = "grammar" if opening else "opener", begun and self._usual.opening(begun)
        return (kind, text.encode(errors="ignore")) if text or opening else None

    @property
    def _budget_is_spent(self) -> bool:
        budget = self._plan.reasoning_budget
        return budget is not None and self._thought >= budget

    @property
    def _has_called(self) -> bool:
        """Whether this generation has finished a call."""
        return self._calls > self._earlier_calls

    @property
    def _masking(self) -> Masking:
        """The plan's masking is for the call that is written again, and not for later ones."""
        return Masking.NAME if self._has_called else self._plan.masking

    @property
    def _rewrites_later_call(self) -> bool:
        """Whether the turn went back to a call that follows a sent one in the same block."""
        plan = self._plan
        return bool(plan.calls_before) and not plan.call_next and self._masking is Masking.KEYS

    @property
    def _owes_call_or_data(self) -> bool:
        plan = self._plan
        return (plan.required and not self._calls) or (plan.call_next and not self._has_called)

    @property
    def _open_answer(self) -> AnswerReader | None:
        """The answer's reader, unless the model is calling a tool instead."""
        return None if self._scanner.opening or self._calls else self._answer

    @property
    def _at_value(self) -> bool:
        answer = self._open_answer
        return answer.in_value if answer else self._scanner.stage is Stage.VALUES

    @property
    def _grammar_decides(self) -> bool:
        """Whether a token that the grammar refuses here is masked. If not, it is released."""
        if self._open_answer or self._masking is Masking.VALUES:
            return True
        one_call_only = bool(self._plan.spec and self._plan.spec.single)
        match self._scanner.stage:
            case Stage.BEFORE_NAME if self._calls and one_call_only:
                return True  # only the block's closers are left
            case Stage.BEFORE_NAME:
                return self._owes_call_or_data or self._masking is Masking.KEYS
            case Stage.NAMED:
                return self._masking is Masking.KEYS
            case Stage.VALUES:
                return False
            case Stage.AFTER_CALL:  # a mask could pick a separator, and so invent a call
                return one_call_only or self._rewrites_later_call
        return True

    @property
    def _may_fast_forward(self) -> bool:
        """Forced tokens skip the model, so in a value they would decide without any report."""
        if answer := self._open_answer:
            return not answer.in_value
        if self._grammar_decides:
            return True
        if self._tag_is_undecided:
            return False
        if self._scanner.stage in (Stage.BEFORE_NAME, Stage.AFTER_CALL):
            return True
        call = opening.call if (opening := self._scanner.opening) else None
        return bool(call and not (call.in_arguments or call.given or self._keys_are_tags))

    @property
    def _tag_is_undecided(self) -> bool:
        """Whether the model has begun one of several tags. It may mean one that the parser tolerates."""
        start = self._scanner.decided
        begun = self._scanner.text(start, start + _RECENT)
        return bool(begun) and sum(tag.startswith(begun) for tag in self._format.tags) > 1

    def _read(self, token: int) -> None:
        text = self._decoder.decode(self._vocabulary.pieces[token])
        self._recent = self._recent[-_RECENT:] + text
        self._thought += self._scanner.thinking
        self._calls += sum(isinstance(event, ToolCall) for event in self._scanner.feed(text))
        if self._answer:
            self._answer.advance()

    def _activate_at_start(self) -> None:
        """The generation may go on in the middle of a call or an answer."""
        scanner = self._scanner
        if not self._owes_call_or_data:
            return
        start = scanner.size
        if scanner.opening and self._calls < self._earlier_calls:
            self._block = scanner.opening.start  # its call is whole, and the next begins here
        elif scanner.opening:
            if self._calls:
                return
            start = self._block = scanner.opening.start
        elif self._answer and self._answer.has_begun and not self._plan.call_next:
            start = scanner.answer_start
        may_think = scanner.at_boundary and not (self._budget_is_spent or self._plan.call_next)
        self._activate(Scope.TURN if may_think else Scope.AFTER_REASONING, start)
        if not self._matcher and not scanner.opening:
            self._fail("it does not compile")

    def _update(self) -> None:
        """Move to the phase that the last token leads to."""
        scanner = self._scanner
        if scanner.thinking:
            self._matcher = None
            between_characters = not self._decoder.getstate()[0]
            if self._budget_is_spent and between_characters:
                if not self._queue and not scanner.in_draft:
                    self._force(scanner.closer_at_budget)
        else:
            self._activate_if_due()
            self._release_if_done()
            self._hold_to_named_tool()
        if self._queue:
            self._phase = Phase.FORCED
        elif scanner.thinking:
            self._phase = Phase.REASONING
        else:
            self._phase = Phase.CALL if self._matcher else Phase.TEXT

    def _activate_if_due(self) -> None:
        scanner, opening = self._scanner, self._scanner.opening
        after_reasoning = self._phase in (Phase.REASONING, Phase.FORCED)
        if after_reasoning and self._owes_call_or_data and not self._matcher:
            # A draft can delay the parser's verdict on the closer, until other text has followed.
            self._activate(Scope.AFTER_REASONING, scanner.reasoning_end)
            if not self._matcher:
                self._activate(Scope.AFTER_REASONING, scanner.size)
        if opening and opening.start != self._block:
            self._block = opening.start
            if not self._matcher and opening.native and self._plan.spec:
                if self._plan.spec.tools:
                    self._activate_on_block(opening)

    def _activate_on_block(self, opening: Opening) -> None:
        """A later call that is written again is matched as its block's first, if need be.

        The calls before it may have values that the grammar refuses, since values are free.
        """
        self._activate(Scope.BLOCK, opening.start)
        if not self._matcher and self._rewrites_later_call:
            if not opening.call and opening.first_call_start is not None:
                self._activate(Scope.BLOCK, opening.start, opening.first_call_start)

    def _release_if_done(self) -> None:
        """Where calls are required, the grammar stays active to the end of the turn."""
        matcher, opening, spec = self._matcher, self._scanner.opening, self._plan.spec
        if not matcher or not spec or (self._block is None and not self._calls):
            return
        has_call = self._calls or (opening and opening.call)
        if matcher.complete and spec.single and has_call:
            self._queue.append(self._tokens.stop)
            self._matcher = None
        elif not self._plan.required:
            if matcher.complete or (self._has_called and not opening):
                self._matcher = None

    def _hold_to_named_tool(self) -> None:
        """Where tools are held by name, a schema is needed only if a mask may go beyond the name.

        It comes in as soon as the text ends in a name, since the next token may begin the arguments.
        """
        on_demand = self._constraint.on_demand if self._constraint else {}
        if self._matcher and on_demand and self._masking is not Masking.NAME:
            opening, stage = self._scanner.opening, self._scanner.stage
            if stage in (Stage.NAMED, Stage.VALUES) and opening and opening.call:
                self._matcher.hold_to(opening.call.name)
            elif stage is Stage.BEFORE_NAME:
                ended = filter(self._recent.endswith, on_demand)
                self._matcher.hold_to(max(ended, key=len, default=""))

    def _activate(self, scope: Scope, start: int, end: int | None = None) -> None:
        """Match `scope` from `start`, unless the text since then, up to `end`, has left it."""
        assert self._constraint
        text = self._scanner.text(start, end)
        tokens = self._vocabulary.tokenize(text, True)
        self._active_from = (scope, start)
        self._matcher = ActiveMatcher.activate(self._constraint, scope, tokens, closed=self._closed)

    def _fail(self, cause: str) -> None:
        """llguidance gave up. A call is validated afterwards, but what was demanded must not slip."""
        self._matcher = None
        if self._owes_call_or_data and self._grammar_decides:
            raise ModelError(f"the constraint could not be kept: {cause}")

    def _choose_by_grammar(self, token: int, resample: Resample) -> int:
        matcher = self._matcher
        assert matcher
        if token in self._vocabulary.stops:
            between_calls = self._scanner.stage in (Stage.OUTSIDE, Stage.AFTER_CALL)
            if matcher.complete or self._scanner.in_draft or (self._calls and between_calls):
                return token
        elif matcher.allowed([token]):
            return token
        if matcher.complete and not self._scanner.in_value:
            return self._tokens.stop  # anything else that the grammar allows would be invented
        if not self._grammar_decides:
            self._matcher = None
            return token
        if not self._closed:  # a model that has to be led would stall in whitespace or stray keys
            self._closed = True
            self._activate(*self._active_from)
            matcher = self._matcher = self._matcher or matcher
        mask = matcher.mask()
        if matcher.error:
            self._fail(matcher.error)
            return token
        quoting = self._tokens.quoting.get(self._vocabulary.pieces[token][:1])
        if quoting is not None and (alike := mask & quoting).any():
            mask = alike  # the model meant the string to end here, whatever it put after it
        return resample(mask)

    def _choose_in_reasoning(self, token: int) -> int:
        """One token may end the closer and begin the prose that must not come."""
        if not self._owes_call_or_data or self._scanner.in_draft:
            return token
        piece = self._vocabulary.token_text(token)
        for closer in self._format.reasoning.closers:
            _, found, after = (self._recent[1 - len(closer) :] + piece).partition(closer)
            if found and after.strip():
                self._force(piece[: len(piece) - len(after)])
                return self._queue[0]
        return token

    def _choose_in_text(self, token: int, resample: Resample) -> int:
        """Text is free, except that reasoning which was closed for the model is not opened again."""
        if self._budget_is_spent and self._scanner.at_boundary and self._reopens_reasoning(token):
            return resample(np.arange(len(self._vocabulary.pieces)) != token)
        return token

    def _reopens_reasoning(self, token: int) -> bool:
        """Whether the token leaves a second reasoning block as the only marker that can be meant."""
        scanner, format = self._scanner, self._format
        begun = (scanner.text(scanner.decided) + self._vocabulary.token_text(token)).lstrip()
        if not self._scanner.reasoning_end or len(begun) < 3:
            return False
        others = (*format.text.openers, *format.frames, *format.automaton.start.markers)
        thinks = any(opener.lstrip().startswith(begun) for opener in format.reasoning.openers)
        return thinks and not any(other.lstrip().startswith(begun) for other in others)

    def _force(self, text: str) -> None:
        self._queue.extend(self._vocabulary.tokenize(text, True))
