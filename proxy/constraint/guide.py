"""The constraint of one generation. It reads along with its own parser, and holds the model to the
grammar only where that parser is sure of a call, or where the request demands calls or data."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from proxy.constraint.compiler import Constraint, Scope
from proxy.constraint.free_form import violation
from proxy.constraint.hold import Hold
from proxy.constraint.plan import Demand, Enforcer, Plan, Strayed, Written
from proxy.constraint.tokens import Tokens
from proxy.constraint.usual import Usual
from proxy.drivers import Mask
from proxy.errors import ModelError
from proxy.events import Repair, Text, ToolCall
from proxy.formats import Format
from proxy.formats.rules import Kind, Rule
from proxy.parsing.scanner import Scanner
from proxy.vocabulary import Vocabulary, any_of

_RECENT = 200
_SHOWN = 24
_MAX_STOP_TRIALS = 8


class GuideCompiler(Enforcer[Constraint]):
    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        super().__init__()
        self._tokens = Tokens(vocabulary)
        self._format = format

    def _compile(self, demand: Demand) -> Constraint:
        return Constraint(self._tokens, self._format, demand)

    def restraint(
        self, plan: Plan[Constraint], new_scanner: Callable[[], Scanner], written: Written
    ) -> "Guide":
        return Guide(self._tokens, self._format, plan, new_scanner, written.tokens)


class Guide:
    def __init__(
        self,
        tokens: Tokens,
        format: Format,
        plan: Plan[Constraint],
        new_scanner: Callable[[], Scanner],
        written: Sequence[int],
    ) -> None:
        self._tokens = tokens
        self._vocabulary = tokens.vocabulary
        self._format = format
        self._plan = plan
        self._new_scanner = new_scanner
        self._scanner = new_scanner()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._recent = ""
        self._queue: deque[int] = deque()
        self._hold: Hold | None = None
        self._block: int | None = None
        self._closed, self._called, self._thinking = plan.closed, False, False
        self._strayed_at: int | None = None
        self._required, self._avoid = plan.required, plan.avoid
        self._owes_text = bool(plan.avoid)
        self._thought = self._stop_trials = 0
        constraint = plan.constraint
        self._usual = Usual(format, constraint.demand.tools if constraint else ())
        for token in written:
            self._read(token)
        self._thinking = self._scanner.thinking
        if self._avoid and self._scanner.at_boundary and not self._required:
            self._force("".join(format.text.openers[:1]))
        if self._required and not self._thinking:
            may_think = self._scanner.at_boundary and not self._spent
            scope = Scope.TURN if may_think else Scope.AFTER_REASONING
            opening = self._scanner.opening
            if not self._take_hold(scope, opening.start if opening else self._scanner.source.size):
                self._lose_hold()
        self._update()

    def choose(self, token: int, resample: Callable[[Mask], int]) -> tuple[int, Repair | None]:
        if self._queue:
            return self._queue[0], None
        if self._thinking:
            chosen = self._choose_in_reasoning(token)
        elif self._hold:
            chosen = self._choose_by_grammar(self._hold, token, resample)
        else:
            chosen = self._choose_in_text(token, resample)
        if chosen == token:
            return token, None
        wanted, got = self._vocabulary.spell(token), self._vocabulary.spell(chosen)
        detail = (
            f"after {self._recent[-_SHOWN:]!r} the model chose {wanted!r} and was held to {got!r}"
        )
        position, self._strayed_at = self._strayed_at, None
        if position is None:
            return chosen, Repair("overruled", detail)
        return chosen, Strayed("overruled", detail, position)

    def accept(self, token: int) -> None:
        if self._queue:
            self._queue.popleft()
        elif self._vocabulary.pieces[token].strip():
            self._avoid = ""
        if self._hold and not self._hold.accept(token):
            self._lose_hold()
        self._read(token)
        self._update()

    def forced(self) -> Sequence[int]:
        if self._queue:
            return list(self._queue)
        return self._hold.forced() if self._hold else ()

    def allowed(self, tokens: list[int]) -> int:
        return self._hold.allowed(tokens) if self._hold else len(tokens)

    def expected(self) -> tuple[str, bytes] | None:
        source, opening = self._scanner.source, self._scanner.opening
        if opening and opening.call:
            kind, text = self._usual.within(opening.call, self._recent)
        elif self._thinking or self._plan.no_calls:
            return None
        else:
            start = opening.start if opening else source.position
            begun = source.slice(start, source.size) if source.size - start < _RECENT else ""
            kind, text = "grammar" if opening else "opener", begun and self._usual.opening(begun)
        return (kind, text.encode(errors="ignore")) if text or opening else None

    @property
    def _spent(self) -> bool:
        budget = self._plan.reasoning_budget
        return budget is not None and self._thought >= budget

    def _read(self, token: int) -> None:
        text = self._decoder.decode(self._vocabulary.pieces[token])
        self._recent = self._recent[-_RECENT:] + text
        self._thought += self._scanner.thinking
        self._called |= any(isinstance(event, ToolCall) for event in self._scanner.feed(text))

    def _update(self) -> None:
        """Take hold, or let go, after what was just written."""
        scanner, was_thinking = self._scanner, self._thinking
        self._thinking = scanner.thinking
        if self._thinking:
            self._hold = None
            between_characters = not self._decoder.getstate()[0]
            if self._spent and between_characters and not self._queue and not scanner.in_draft:
                self._close_reasoning()
            return
        if was_thinking and self._required:
            # A draft can delay the parser's verdict on the closer, until other text has followed.
            if not self._take_hold(Scope.AFTER_REASONING, scanner.reasoning_end):
                self._take_hold(Scope.AFTER_REASONING, scanner.source.size)
        opening = scanner.opening
        if self._hold is None:
            constraint = self._plan.constraint
            if (
                opening
                and opening.native
                and opening.start != self._block
                and constraint
                and constraint.demand.tools
            ):
                self._block = opening.start
                self._take_hold(Scope.BLOCK, opening.start)
        elif opening and self._block is None:
            self._block = opening.start
        if self._hold and (self._block is not None or self._called):
            self._let_go_after_block(self._hold)

    def _let_go_after_block(self, hold: Hold) -> None:
        """Where calls are required, the grammar holds to the end of the turn."""
        opening = self._scanner.opening
        has_call = self._called or bool(opening and opening.call)
        if hold.complete and hold.constraint.demand.single and has_call:
            self._queue.append(self._tokens.stop)
        elif not (opening and opening.mended):
            in_block = not self._called or (opening and opening.start == self._block)
            if self._required or (in_block and not hold.complete):
                return
        self._hold, self._required = None, False

    def _take_hold(self, scope: Scope, start: int) -> bool:
        """Enforce `scope` from `start`, unless the text since then has already left it."""
        assert self._plan.constraint
        source = self._scanner.source
        tokens = self._vocabulary.split(source.slice(start, source.size), True)
        self._hold = Hold.take(self._plan.constraint, scope, tokens, closed=self._closed)
        return self._hold is not None

    def _lose_hold(self) -> None:
        """A call that slipped out is validated afterwards. What was demanded must not slip."""
        cause = self._hold.error if self._hold else "it does not compile"
        self._hold = None
        if self._required:
            raise ModelError(f"the constraint could not be kept: {cause.splitlines()[0]}")

    def _choose_by_grammar(self, hold: Hold, token: int, resample: Callable[[Mask], int]) -> int:
        if token in self._vocabulary.stops:
            if hold.complete or self._may_stop():
                return token
        elif hold.allowed([token]):
            return token
        if self._quotes_tags(token):
            # The grammar took a quoted tag for structure. The call is validated when it is whole.
            self._hold, self._required = None, False
            return token
        if hold.complete:
            return self._tokens.stop  # anything else that the grammar allows would be invented
        if not self._closed:
            self._close(hold)
        if self._force_required_key(hold):
            return self._queue[0]
        mask = hold.mask()
        if hold.error:
            self._lose_hold()
            return token
        quoting = self._tokens.quoting.get(self._vocabulary.pieces[token][:1])
        if quoting is not None and (alike := mask & quoting).any():
            mask = alike  # the model meant the string to end here, whatever it put after it
        return resample(mask)

    def _close(self, hold: Hold) -> None:
        """This call would not have been valid, so nothing is lost by leaving less room to stray."""
        self._closed = True
        if (rest := hold.close()) is not None and self._has_undeclared_key:
            text = b"".join(self._vocabulary.pieces[token] for token in rest)
            self._strayed_at = self._scanner.source.size - len(text.decode(errors="ignore"))

    @property
    def _has_undeclared_key(self) -> bool:
        call = opening.call if (opening := self._scanner.opening) else None
        return bool(call and call.given.keys() - call.schema.keys)

    def _force_required_key(self, hold: Hold) -> bool:
        """For a call that has strayed and cannot be taken back."""
        kind, text = (self._has_undeclared_key and self.expected()) or ("", b"")
        tokens = self._vocabulary.split(text.decode(), True) if kind != "optional key" else []
        if tokens and hold.allowed(tokens) == len(tokens):
            self._queue.extend(tokens)
        return bool(self._queue)

    def _quotes_tags(self, token: int) -> bool:
        opening = self._scanner.opening
        if not opening or not opening.call or Kind.KEY not in self._format.kinds(Rule("call")):
            return False
        text = self._recent + self._vocabulary.spell(token)[:1]
        return opening.call.quotes_a_call or self._quoted_closers.search(text) is not None

    @cached_property
    def _quoted_closers(self) -> re.Pattern[str]:
        closers = any_of(self._format.automaton.closers).pattern
        return re.compile(rf"""(["'`])(?:{closers}){{2,}}\1\Z""")

    def _choose_in_reasoning(self, token: int) -> int:
        if self._owes_text and token in self._vocabulary.stops:
            return self._close_reasoning()
        if not self._required or (self._scanner.in_draft and token not in self._vocabulary.stops):
            return token
        if token in self._vocabulary.stops:
            return token if self._may_stop() else self._close_reasoning()
        piece = self._vocabulary.spell(token)
        for closer in self._format.reasoning.closers:
            # One token may end the closer and begin the prose that must not come.
            _, found, after = (self._recent[1 - len(closer) :] + piece).partition(closer)
            if found and after.strip():
                self._force(piece[: len(piece) - len(after)])
                return self._queue[0]
        return token

    def _choose_in_text(self, token: int, resample: Callable[[Mask], int]) -> int:
        vocabulary = self._vocabulary
        banned: list[int] = []
        start = self._format.automaton.start
        # Where the tool's name comes before the opener, only going back takes the name out.
        if self._plan.no_calls and not self._scanner.quoting and not start.names_next:
            openers = start.markers.keys() - self._format.shared_markers
            banned += [vocabulary.controls[text] for text in openers if text in vocabulary.controls]
        self._owes_text |= token in banned
        if self._owes_text and not self._scanner.spoken:
            banned += vocabulary.stops
        if self._spent and self._scanner.at_boundary and self._reopens_reasoning(token):
            banned.append(token)
        initial = self._avoid.encode(errors="replace")[:1]
        if token not in banned and not (
            initial and vocabulary.pieces[token].lstrip()[:1] == initial
        ):
            return token
        mask = (
            self._tokens.initials != initial[0]
            if initial
            else np.ones(len(vocabulary.pieces), bool)
        )
        mask[banned] = False
        return resample(mask)

    def _reopens_reasoning(self, token: int) -> bool:
        """Whether the token leaves a second reasoning block as the only marker that can be meant."""
        source, format = self._scanner.source, self._format
        begun = (
            source.slice(source.position, source.size) + self._vocabulary.spell(token)
        ).lstrip()
        if not self._scanner.reasoning_end or len(begun) < 3:
            return False
        others = (*format.text.openers, *format.frames, *format.automaton.start.markers)
        thinks = any(opener.lstrip().startswith(begun) for opener in format.reasoning.openers)
        return thinks and not any(other.lstrip().startswith(begun) for other in others)

    def _may_stop(self) -> bool:
        """Whether stopping here gives valid calls, once the parser has supplied what is missing."""
        constraint, source = self._plan.constraint, self._scanner.source
        in_call = self._called or self._scanner.opening or self._scanner.in_draft
        if not constraint or not in_call or self._stop_trials >= _MAX_STOP_TRIALS:
            return False
        self._stop_trials += 1
        trial = self._new_scanner()
        events, last = trial.feed(source.slice(0, source.size)), trial.finish("stop")
        if any(isinstance(event, Text) and event.text.strip() for event in last):
            return False
        events += last
        calls = [event for event in events if isinstance(event, ToolCall)]
        tools = {tool.name: tool for tool in constraint.demand.tools}
        ends_in_call = self._called or len(calls) > len(self._scanner.call_starts)
        return ends_in_call and all(
            call.name in tools and violation(tools[call.name], call.arguments) is None
            for call in calls
        )

    def _close_reasoning(self) -> int:
        self._force(self._format.reasoning.closers[0])
        return self._queue[0]

    def _force(self, text: str) -> None:
        self._queue.extend(self._vocabulary.split(text, True) if text else ())
