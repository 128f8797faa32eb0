"""Constraining one generation token by token, for a model that runs in this process.

The driver samples without a mask, and then asks the guide whether that token may stand (`choose`).
It tells the guide of each token that it appends (`accept`). A mask is computed only after a refusal.

A mask that refuses a token inside a value does not correct the model. The model goes on as if it had
written that token: under `maximum: 500`, its `2500` becomes `250`. So the grammar decides only as far
into a call as the plan's `masking` says (see `Progress.grammar_decides`). Beyond that, a token that
the grammar refuses stands, and the matcher is released. The parser then repairs what it can, and the
turn validates the whole call.

Phases
------

After each token, the phase is the first of these whose condition is true:

    Phase      Condition                     What `choose` returns
    FORCED     `_queue` has tokens           the first of them, whatever was sampled
    REASONING  the parser is in reasoning    the sampled token, cut short if it runs on into prose
    CALL       there is a `_matcher`         the sampled token, unless the grammar refuses and decides
    TEXT       otherwise                     the sampled token, unless it reopens spent reasoning

No code moves from one phase to another directly. It changes the queue or the matcher, and the phase
follows. A generation can begin in any phase, since it may continue a turn that was rewound.

    From        To          When
    TEXT, CALL  REASONING   The model opens its reasoning. Any matcher is released.
    REASONING   FORCED      The reasoning budget is spent, so the closer is queued.
    REASONING,  CALL        The reasoning has ended, and a call or a JSON answer must come.
      FORCED    TEXT        The reasoning has ended, and nothing is required.
    TEXT        CALL        The parser has recognised a block of calls in the model's own format, and
                            the grammar accepts the block's text so far.
    CALL        TEXT        The block has ended and no call is required; or the grammar has refused a
                            token where the model decides; or llguidance has failed.
    CALL        FORCED      The only call that is allowed is complete, so the stop token is queued.

Invariants
----------

- The parser has been fed every accepted token. A matcher has consumed the text from the position in
  `_active_from` on, so it can be activated late: it catches up on the text that it has missed. The one
  exception is `_activate_on_block`, which may skip a block's earlier calls.
- There is no matcher during reasoning. There can be one in FORCED, if the parser sees the reasoning
  end before the last token of the queued closer.
- A block activates a matcher only when it is first seen (`_last_block`). So a matcher that is released
  inside a block stays released to the end of that block.
- `_closed` only ever changes from False to True.
- `choose` may release the matcher or fill the queue, so `_phase` can be stale until the next `accept`.
  The driver always accepts the chosen token next, unless that is a stop token and ends the generation.
- `forced`, `allowed` and `expected` change nothing, so speculative decoding cannot change the output.
"""

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np

from proxy.constraint.decoding.matcher import ActiveMatcher
from proxy.constraint.decoding.plan import Plan
from proxy.constraint.decoding.predictor import OPENER, CallPredictor
from proxy.constraint.decoding.progress import TEXT_WINDOW, Progress
from proxy.constraint.grammar.compiler import LlguidanceConstraint, Scope
from proxy.constraint.grammar.spec import Masking
from proxy.constraint.grammar.tokens import Tokens
from proxy.core.errors import ModelError
from proxy.core.events import Repair, RepairKind
from proxy.drivers import GRAMMAR, Mask
from proxy.formats import Format
from proxy.parsing import Opening, Scanner, Stage

_REPAIR_CONTEXT = 24
"""How many characters before a replaced token its repair quotes."""
_MIN_OPENER_START = 3
"""A shorter start of a reasoning opener, such as `<t`, could as well begin ordinary text."""

Resample = Callable[[Mask], int]


class Phase(Enum):
    REASONING = auto()
    TEXT = auto()
    """No matcher is active: in prose, or in a call whose matcher was released."""
    CALL = auto()
    """A matcher is active: in a call, or anywhere in a turn that must be calls or a JSON answer."""
    FORCED = auto()
    """The next tokens are queued, whatever the model would say."""


class Guide:
    """Owns one generation's matcher, its queue of forced tokens, and its `Progress`.

    The module's docstring says how they relate. A worker thread makes the guide, and from then on only
    the driver uses it, which for llama.cpp means the engine thread.
    """

    def __init__(
        self,
        tokens: Tokens,
        format: Format,
        plan: Plan,
        constraint: LlguidanceConstraint | None,
        scanner: Scanner,
        written: Sequence[int],
    ) -> None:
        """`scanner` is new, and `written` is the turn so far. No spec means no `constraint`."""
        self._tokens = tokens
        self._vocabulary = tokens.vocabulary
        self._format = format
        self._plan = plan
        self._constraint = constraint
        self._scanner = scanner
        """Only `_progress` feeds it."""
        self._progress = Progress(tokens.vocabulary, format, plan, scanner, written)
        self._predictor = CallPredictor(format, plan.spec.tools if plan.spec else ())
        self._queue: deque[int] = deque()
        self._matcher: ActiveMatcher | None = None
        self._active_from = (Scope.BLOCK, 0)
        """The scope of the last activation, and the position in the text at which its grammar starts."""
        self._closed = plan.masking is not Masking.NAME
        """Whether to prefer the closed grammar, which has only declared keys and little whitespace."""
        self._last_block: int | None = None
        """Where the last block of calls began, or None until there is one."""
        self._phase = Phase.TEXT
        if not scanner.thinking:
            self._activate_at_start()
        self._update_phase()

    def choose(self, token: int, resample: Resample) -> tuple[int, Repair | None]:
        """The token to append for the sampled `token`, and a repair if the model was overruled."""
        match self._phase:
            case Phase.FORCED:
                return self._queue[0], None
            case Phase.REASONING:
                chosen = self._choose_in_reasoning(token)
            case Phase.TEXT:
                chosen = self._choose_in_text(token, resample)
            case Phase.CALL:
                chosen = self._choose_in_call(token, resample)
        return chosen, None if chosen == token else self._repair(token, chosen)

    def accept(self, token: int) -> None:
        if self._queue:
            self._queue.popleft()
        if self._matcher and not self._matcher.accept(token):
            self._on_matcher_error(self._matcher.error)
        self._progress.feed(token)
        self._update_phase()

    def forced(self) -> Sequence[int]:
        """The tokens that the driver may append without sampling. It must `accept` each of them."""
        if self._phase is Phase.FORCED:
            return list(self._queue)
        return self._matcher.forced() if self._matcher and self._progress.may_fast_forward else ()

    def allowed(self, tokens: list[int]) -> int:
        """How many tokens at the start of a draft the active grammar accepts."""
        return self._matcher.allowed(tokens) if self._matcher else len(tokens)

    def expected(self) -> tuple[str, bytes] | None:
        """The kind of prediction and the predicted text, for a draft.

        Inside a call the result is never None, although its text may be empty. That tells
        the drafter that text which is copied from the prompt may be JSON-escaped here.
        """
        scanner, opening = self._scanner, self._progress.opening
        if opening and opening.call:
            kind, text = self._predictor.predict_in_call(opening.call, self._progress.recent_text)
        elif scanner.thinking or self._plan.no_calls:
            return None
        else:
            kind, start = (GRAMMAR, opening.start) if opening else (OPENER, scanner.decided)
            begun = scanner.text(start) if scanner.size - start < TEXT_WINDOW else ""
            text = self._predictor.predict_start(begun) if begun else ""
        return (kind, text.encode(errors="ignore")) if text or opening else None

    # Choosing a token, in each phase.

    def _choose_in_reasoning(self, token: int) -> int:
        """Where prose is not allowed, cut a token that both ends the reasoning and begins prose.

        After `</think`, the token `>The` becomes `>`. No matcher is active yet that could refuse it.
        """
        if not self._progress.needs_call_or_answer or self._scanner.in_draft:
            return token
        piece = self._vocabulary.token_text(token)
        for closer in self._format.reasoning.closers:
            before = self._progress.recent_text[1 - len(closer) :]
            _, found, after = (before + piece).partition(closer)
            if found and after.strip():
                self._enqueue(piece[: len(piece) - len(after)])
                return self._queue[0]
        return token

    def _choose_in_text(self, token: int, resample: Resample) -> int:
        """Text is free, except that the model may not reason again once its budget is spent."""
        if self._progress.budget_is_spent and self._scanner.at_boundary:
            if self._reopens_reasoning(token):
                return resample(np.arange(len(self._vocabulary.pieces)) != token)
        return token

    def _reopens_reasoning(self, token: int) -> bool:
        """Whether, with this token, the text begins a second reasoning opener and no other marker."""
        scanner, format = self._scanner, self._format
        begun = (scanner.text(scanner.decided) + self._vocabulary.token_text(token)).lstrip()
        if not scanner.reasoning_end or len(begun) < _MIN_OPENER_START:
            return False
        others = (*format.text.openers, *format.frames, *format.automaton.start.markers)
        reopens = any(opener.lstrip().startswith(begun) for opener in format.reasoning.openers)
        return reopens and not any(other.lstrip().startswith(begun) for other in others)

    def _choose_in_call(self, token: int, resample: Resample) -> int:
        matcher = self._matcher
        assert matcher
        is_stop = token in self._vocabulary.stops
        fits = self._may_stop(matcher) if is_stop else matcher.allowed([token])
        if fits:
            return token
        if matcher.complete and not self._scanner.in_value:
            # The model wants prose after a finished call or answer. Resampling could begin a call
            # that it never meant, so the turn ends instead.
            return self._tokens.stop
        if not self._progress.grammar_decides:
            self._matcher = None
            return token
        return self._resample_under_mask(self._switch_to_closed(matcher), token, resample)

    def _may_stop(self, matcher: ActiveMatcher) -> bool:
        """A stop may also leave a block unclosed after a whole call, since the parser repairs that."""
        between_calls = self._scanner.stage in (Stage.OUTSIDE, Stage.AFTER_CALL)
        after_call = bool(self._progress.calls) and between_calls
        return matcher.complete or self._scanner.in_draft or after_call

    def _switch_to_closed(self, matcher: ActiveMatcher) -> ActiveMatcher:
        """From the first masked token on, use the closed grammar if the text so far fits it.

        A model that is denied its token takes the next best. The open grammar would let that be
        whitespace or an undeclared key, again and again.
        """
        if not self._closed:
            self._closed = True
            self._activate(*self._active_from)
            matcher = self._matcher = self._matcher or matcher
        return matcher

    def _resample_under_mask(self, matcher: ActiveMatcher, refused: int, resample: Resample) -> int:
        mask = matcher.mask()
        if matcher.error:
            self._on_matcher_error(matcher.error)
            return refused
        # A refused token such as `"}` shows that the model meant its string to end. The next best token
        # might make the string longer, so those that begin with the same quote are preferred.
        same_quote = self._tokens.starting_with_quote.get(self._vocabulary.pieces[refused][:1])
        if same_quote is not None and (narrowed := mask & same_quote).any():
            mask = narrowed
        return resample(mask)

    def _repair(self, sampled: int, chosen: int) -> Repair:
        wanted, got = self._vocabulary.token_text(sampled), self._vocabulary.token_text(chosen)
        before = self._progress.recent_text[-_REPAIR_CONTEXT:]
        in_value = self._phase is Phase.CALL and self._progress.at_value
        return Repair(
            RepairKind.OVERRULED if in_value else RepairKind.FORCED_STRUCTURE,
            f"after {before!r} the model chose {wanted!r} and was held to {got!r}",
        )

    # Moving between the phases.

    def _update_phase(self) -> None:
        """Bring the matcher and the queue up to date with the parser, and derive the phase."""
        scanner = self._scanner
        if scanner.thinking:
            self._matcher = None
            self._close_reasoning_if_due()
        else:
            self._activate_after_reasoning()
            self._activate_on_new_block()
            self._release_if_done()
            self._load_lazy_schema()
        if self._queue:
            self._phase = Phase.FORCED
        elif scanner.thinking:
            self._phase = Phase.REASONING
        else:
            self._phase = Phase.CALL if self._matcher else Phase.TEXT

    def _close_reasoning_if_due(self) -> None:
        """The closer waits for the end of a character, and for that of a call inside the reasoning."""
        if self._progress.budget_is_spent and self._progress.between_characters:
            if not self._queue and not self._scanner.in_draft:
                self._enqueue(self._scanner.closer_at_budget)

    def _activate_at_start(self) -> None:
        """Activate a matcher before the first token, if a call or a JSON answer must come.

        After a rewind, that call or answer may have begun already.
        """
        scanner, progress, plan = self._scanner, self._progress, self._plan
        if not progress.needs_call_or_answer:
            return
        start = scanner.size
        if scanner.opening and progress.calls < progress.earlier_calls:
            # The open block's call is whole, although the parser has not reported it yet.
            self._last_block = scanner.opening.start
        elif scanner.opening:
            if progress.calls:
                return  # `_activate_on_new_block` matches the block from its opener
            start = self._last_block = scanner.opening.start
        elif progress.answer_has_begun and not plan.call_next:
            start = scanner.answer_start
        may_think = scanner.at_boundary and not (progress.budget_is_spent or plan.call_next)
        self._activate(Scope.TURN if may_think else Scope.AFTER_REASONING, start)
        if not self._matcher and not scanner.opening:
            self._on_matcher_error("it does not compile")

    def _activate_after_reasoning(self) -> None:
        was_reasoning = self._phase in (Phase.REASONING, Phase.FORCED)
        if was_reasoning and self._progress.needs_call_or_answer and not self._matcher:
            # After a call inside reasoning, the parser may recognise the closer only once more text
            # has followed. If the grammar refuses that text, it starts at the next token instead.
            self._activate(Scope.AFTER_REASONING, self._scanner.reasoning_end)
            if not self._matcher:
                self._activate(Scope.AFTER_REASONING, self._scanner.size)

    def _activate_on_new_block(self) -> None:
        opening, spec = self._progress.opening, self._plan.spec
        if opening and opening.start != self._last_block:
            self._last_block = opening.start
            if not self._matcher and opening.native and spec and spec.tools:
                self._activate_on_block(opening)

    def _activate_on_block(self, opening: Opening) -> None:
        """Match the block from its opener.

        When a later call of the block is retried, the calls before it may have values that the
        grammar refuses. They are then skipped, and the retried call is matched as the block's first.
        """
        self._activate(Scope.BLOCK, opening.start)
        if not self._matcher and self._progress.retries_later_call:
            if not opening.call and opening.first_call_start is not None:
                self._activate(Scope.BLOCK, opening.start, opening.first_call_start)

    def _release_if_done(self) -> None:
        """Release the matcher at the end of a block. If calls are required, it stays to refuse prose."""
        matcher, opening, spec = self._matcher, self._progress.opening, self._plan.spec
        progress = self._progress
        if not matcher or not spec or (self._last_block is None and not progress.calls):
            return
        has_call = progress.calls or (opening and opening.call)
        if matcher.complete and spec.single and has_call:
            self._queue.append(self._tokens.stop)
            self._matcher = None
        elif not self._plan.required:
            if matcher.complete or (progress.has_called and not opening):
                self._matcher = None

    def _load_lazy_schema(self) -> None:
        """Compile the called tool's schema, if it is lazy and the grammar may decide beyond the name.

        That happens as soon as the text ends in a tool's name, before the parser knows that the name
        is whole, since the next token may already begin the arguments.
        """
        lazy_tools = self._constraint.lazy_tools if self._constraint else {}
        if self._matcher and lazy_tools and self._progress.masking is not Masking.NAME:
            opening, stage = self._progress.opening, self._scanner.stage
            if stage in (Stage.NAMED, Stage.VALUES) and opening and opening.call:
                self._matcher.load_schema(opening.call.name)
            elif stage is Stage.BEFORE_NAME:
                names = filter(self._progress.recent_text.endswith, lazy_tools)
                self._matcher.load_schema(max(names, key=len, default=""))

    def _activate(self, scope: Scope, start: int, end: int | None = None) -> None:
        """Feed a new matcher the text from `start` to `end`. If it refuses that, there is no matcher."""
        assert self._constraint
        text = self._scanner.text(start, end)
        tokens = self._vocabulary.tokenize(text, True)
        self._active_from = (scope, start)
        self._matcher = ActiveMatcher.activate(self._constraint, scope, tokens, closed=self._closed)

    def _on_matcher_error(self, cause: str) -> None:
        """Release a matcher that llguidance cannot go on with, for example at a resource limit.

        Usually the generation goes on, since its call is validated afterwards. It fails if only the
        mask was making sure of a required call or answer.
        """
        self._matcher = None
        if self._progress.needs_call_or_answer and self._progress.grammar_decides:
            raise ModelError(f"the constraint could not be kept: {cause}")

    def _enqueue(self, text: str) -> None:
        self._queue.extend(self._vocabulary.tokenize(text, True))
