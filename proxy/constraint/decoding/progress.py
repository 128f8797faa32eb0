"""Where a generation stands in its turn, and so whether the grammar or the model decides there."""

import codecs
from collections.abc import Sequence

from proxy.constraint.decoding.plan import Plan
from proxy.constraint.grammar.spec import Masking
from proxy.core.events import ToolCall
from proxy.core.vocabulary import Vocabulary
from proxy.formats import Format
from proxy.formats.rules import Kind, Rule
from proxy.parsing import AnswerReader, Scanner, Stage

TEXT_WINDOW = 200
"""How many characters are looked at for a marker or a piece of framing that has begun.

This keeps the work for each token constant, however long the turn is.
"""


class Progress:
    """Owns a parser of the turn's text, and the counts that a plan is compared with.

    The turn's own parser runs later, on the event loop, so the guide needs this second one. It has
    been fed the whole turn: first what earlier generations wrote, and then each accepted token. The
    counts are of the whole turn too. Only `feed` changes anything, and the properties are questions
    about the next token. An instance belongs to one guide, and runs on its thread.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: Format,
        plan: Plan,
        scanner: Scanner,
        written: Sequence[int],
    ) -> None:
        self._vocabulary = vocabulary
        self._format = format
        self._plan = plan
        self._scanner = scanner
        answer = plan.spec.answer if plan.spec else None
        self._answer = AnswerReader(scanner, answer.parsed) if answer else None
        self._keys_are_tags = Kind.KEY in format.kinds(Rule("call"))
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._reasoning_tokens = 0
        self.recent_text = ""
        """The end of the turn's text: the last token, and up to `TEXT_WINDOW` characters before it."""
        self.calls = 0
        """How many finished calls the parser has reported."""
        self.opening = scanner.opening
        """The parser's open block. It is asked for many times a token, and takes long to work out."""
        for token in written:
            self.feed(token)
        self.earlier_calls = max(self.calls, plan.calls_before)
        """How many calls precede this generation. `calls` is lower while the last is unreported."""

    def feed(self, token: int) -> None:
        text = self._decoder.decode(self._vocabulary.pieces[token])
        self.recent_text = self.recent_text[-TEXT_WINDOW:] + text
        self._reasoning_tokens += self._scanner.thinking
        for event in self._scanner.feed(text):
            self.calls += isinstance(event, ToolCall)
        self.opening = self._scanner.opening
        if self._answer:
            self._answer.advance()

    @property
    def between_characters(self) -> bool:
        """False while the tokens end in the first bytes of a UTF-8 character."""
        return not self._decoder.getstate()[0]

    @property
    def budget_is_spent(self) -> bool:
        budget = self._plan.reasoning_budget
        return budget is not None and self._reasoning_tokens >= budget

    @property
    def has_called(self) -> bool:
        """Whether this generation has finished a call."""
        return self.calls > self.earlier_calls

    @property
    def answer_has_begun(self) -> bool:
        return bool(self._answer and self._answer.has_begun)

    @property
    def needs_call_or_answer(self) -> bool:
        """Whether the plan requires a call or a JSON answer, and no call has met that yet."""
        plan = self._plan
        return (plan.required and not self.calls) or (plan.call_next and not self.has_called)

    @property
    def masking(self) -> Masking:
        """The plan's masking applies to the call that is being retried, and not to later ones."""
        return Masking.NAME if self.has_called else self._plan.masking

    @property
    def retries_later_call(self) -> bool:
        """Whether the turn was rewound to a call that follows a sent one in the same block."""
        plan = self._plan
        return bool(plan.calls_before) and not plan.call_next and self.masking is Masking.KEYS

    @property
    def at_value(self) -> bool:
        """Whether replacing the next token could change a value, and not only the framing."""
        answer = self._open_answer
        return answer.in_value if answer else self._scanner.stage is Stage.VALUES

    @property
    def grammar_decides(self) -> bool:
        """What happens if the grammar refuses the model's token here.

        If True, the token is resampled under the mask. If False, it stands and the matcher is released.
        """
        if self._open_answer or self.masking is Masking.VALUES:
            return True
        one_call_only = bool(self._plan.spec and self._plan.spec.single)
        match self._scanner.stage:
            case Stage.BEFORE_NAME if self.calls and one_call_only:
                return True  # all that the grammar still allows is the block's closing markers
            case Stage.BEFORE_NAME:
                return self.needs_call_or_answer or self.masking is Masking.KEYS
            case Stage.NAMED:
                return self.masking is Masking.KEYS
            case Stage.VALUES:
                return False
            case Stage.AFTER_CALL:
                # Resampling could pick the separator between calls, and so begin one that the model
                # did not mean. That is safe only if no call can follow, or if the model wrote one.
                return one_call_only or self.retries_later_call
        return True

    @property
    def may_fast_forward(self) -> bool:
        """Whether tokens to which the grammar has no alternative may be appended without sampling.

        Nobody then learns what the model would have written, so no repair can be reported. That is
        harmless in framing. In a value it would change the model's meaning silently: with the enum
        ["metres"], a model that meant "miles" would get "metres" after its "m".
        """
        if answer := self._open_answer:
            return not answer.in_value
        if self.grammar_decides:
            return True
        if self._scanner.stage in (Stage.BEFORE_NAME, Stage.AFTER_CALL):
            return not self._tag_is_ambiguous
        # After the name, only the framing before the arguments is safe. Where keys are tags, nothing
        # marks the start of the arguments, so the forced text could run on into a key.
        call = self.opening.call if self.opening else None
        if not call or call.in_arguments or call.given or self._keys_are_tags:
            return False
        return not self._tag_is_ambiguous

    @property
    def _open_answer(self) -> AnswerReader | None:
        """The reader of the JSON answer, unless the model is calling a tool instead."""
        return None if self.opening or self.calls else self._answer

    @property
    def _tag_is_ambiguous(self) -> bool:
        """Whether the text ends in a start that several of the format's tags share.

        The grammar may allow only one of them, while the model means another that the parser tolerates.
        """
        start = self._scanner.decided
        begun = self._scanner.text(start, start + TEXT_WINDOW)
        return bool(begun) and sum(tag.startswith(begun) for tag in self._format.tags) > 1
