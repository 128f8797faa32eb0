"""Following one generation token by token, for a model that runs in this process.

The driver samples without a mask, and then asks the guide whether that token may stand (`choose`).
It tells the guide of each token that it appends (`accept`). The guide has three jobs:

- It predicts a call's framing, which the driver drafts. The model verifies each draft token, so that
  saves time and decides nothing.
- It closes reasoning that has used up its budget, by queueing the tokens for that.
- If the plan is `masked`, it resamples each token that the grammar refuses.

A mask does not correct a model. The model goes on as if it had written the refused token, so that
`prod-canary` becomes `prod`. The guide does not judge that. Each piece says which token the model
had chosen, and turn/authorship.py decides from those whether the result may be sent.
"""

import codecs
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from proxy.constraint.decoding.plan import BUDGET_SENTENCE, GuideRules
from proxy.constraint.decoding.predictor import OPENER, CallPredictor
from proxy.constraint.grammar.matcher import Matcher
from proxy.core.tools import Tool
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import GRAMMAR, Mask
from proxy.formats import Format
from proxy.parsing import Scanner

_TEXT_WINDOW = 200
"""How many characters are looked at for framing that has begun. It keeps each token's work constant."""
_MIN_OPENER_START = 3
"""A shorter start of a reasoning opener, such as `<t`, could as well begin ordinary text."""

Resample = Callable[[Mask], int]


class Guide:
    """Owns a parser of the turn's text, the queue of forced tokens, and any matcher.

    The turn's own parser runs later, on the event loop, so the guide needs this second one. It has
    been fed the whole turn: first what earlier generations wrote, and then each accepted token. A
    worker thread makes the guide, and from then on only the driver uses it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: Format,
        plan: GuideRules,
        tools: tuple[Tool, ...],
        scanner: Scanner,
        written: Sequence[int],
        matcher: Matcher | None = None,
    ) -> None:
        """`scanner` is new, and `written` is the turn so far. Calls to `tools` are predicted."""
        self._vocabulary = vocabulary
        self._format = format
        self._budget = plan.reasoning_budget
        self._scanner = scanner
        self._matcher = matcher
        self.has_grammar = matcher is not None
        self._predictor = CallPredictor(format, tools) if tools and not plan.no_calls else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._queue: deque[int] = deque()
        self._reasoning_tokens = 0
        self._recent_text = ""
        for token in written:
            self._feed(token)
        self._close_reasoning_if_due()

    def choose(self, token: int, resample: Resample) -> int:
        """The token to append for the sampled `token`."""
        if self._queue:
            return self._queue[0]
        if self._matcher:
            return self._matcher.choose(token, resample)
        if self._budget_is_spent and self._scanner.at_boundary and self._reopens_reasoning(token):
            return resample(np.arange(len(self._vocabulary.pieces)) != token)
        return token

    def accept(self, token: int) -> None:
        if self._queue:
            self._queue.popleft()
        if self._matcher and not self._matcher.accept([token]):
            self._matcher = None  # llguidance has failed, which leaves the rest to validation
        self._feed(token)
        self._close_reasoning_if_due()

    def forced(self) -> Sequence[int]:
        """The tokens that the driver may append without sampling. It must `accept` each of them."""
        return list(self._queue)

    def expected(self) -> tuple[str, bytes] | None:
        """The kind of prediction and the predicted text, for a draft.

        Inside a call the result is never None, although its text may be empty. That tells
        the drafter that text which is copied from the prompt may be JSON-escaped here.
        """
        scanner = self._scanner
        if not self._predictor or scanner.thinking:
            return None
        opening = scanner.opening
        if opening and opening.call:
            kind, text = self._predictor.predict_in_call(opening.call, self._recent_text)
        else:
            kind, start = (GRAMMAR, opening.start) if opening else (OPENER, scanner.decided)
            begun = scanner.text(start) if scanner.size - start < _TEXT_WINDOW else ""
            text = self._predictor.predict_start(begun) if begun else ""
        return (kind, text.encode(errors="ignore")) if text or opening else None

    def _feed(self, token: int) -> None:
        text = self._decoder.decode(self._vocabulary.pieces[token])
        self._recent_text = self._recent_text[-_TEXT_WINDOW:] + text
        self._reasoning_tokens += self._scanner.thinking
        self._scanner.feed(text)

    @property
    def _budget_is_spent(self) -> bool:
        return self._budget is not None and self._reasoning_tokens >= self._budget

    def _close_reasoning_if_due(self) -> None:
        """The closer waits for the end of a character, and for that of a call inside the reasoning."""
        scanner = self._scanner
        if self._budget_is_spent and scanner.thinking and not scanner.in_sketch:
            if not self._queue and not self._decoder.getstate()[0]:
                text = scanner.cut_reasoning(BUDGET_SENTENCE)
                self._queue.extend(self._vocabulary.tokenize(text, True))

    def _reopens_reasoning(self, token: int) -> bool:
        """Whether, with this token, the text begins a second reasoning opener and no other marker."""
        scanner, format = self._scanner, self._format
        begun = (scanner.text(scanner.decided) + self._vocabulary.token_text(token)).lstrip()
        if not scanner.reasoning_end or len(begun) < _MIN_OPENER_START:
            return False
        others = (*format.text.openers, *format.frames, *format.automaton.start.markers)
        reopens = any(opener.lstrip().startswith(begun) for opener in format.reasoning.openers)
        return reopens and not any(other.lstrip().startswith(begun) for other in others)
