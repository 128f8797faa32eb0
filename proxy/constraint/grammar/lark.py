"""The builder of a grammar in llguidance's Lark dialect, and helpers for writing its text."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CONTROL = "\x7f"
"""llguidance sees a control token as this character and then its text, and no other token has it.

So a marker that is a control token is matched only by that token, and not by the same text in ordinary
tokens. Unlike llguidance's own special tokens, it can still occur inside a string.
"""
ANYTHING = "/(?s:.*)/"
NOTHING = '""'
_MAX_TRACKED = 64
"""How many keys of an object are tracked as written or not. A rule's parameter has 64 bits."""
LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    step_max_items=2_000_000,
    initial_lexer_fuel=50_000_000,
    step_lexer_fuel=5_000_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)
"""Bounds on llguidance's work, in compiling and for each token. A matcher fails at any of them."""
_as_json = json.JSONEncoder(ensure_ascii=False).encode


class TooLargeError(Exception):
    """A grammar has outgrown the size that it was allowed."""


def cause_of(error: str) -> str:
    """An error of llguidance's as one line. It panics where a grammar has too many symbols."""
    return "the grammar is too large" if "panic" in error else error.partition("\n")[0][:200]


def quoted(text: str) -> str:
    """A string literal of the grammar."""
    return _as_json(text.encode(errors="replace").decode()).replace(CONTROL, "\\u007f")


def one_of(options: Iterable[str]) -> str:
    unique = list(dict.fromkeys(options))
    return unique[0] if len(unique) == 1 else f"({' | '.join(unique)})"


def new_matcher(tokenizer: LLTokenizer, grammar: str, limits: LLParserLimits = LIMITS) -> LLMatcher:
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)


@lru_cache(maxsize=4096)
def compiles(body: str) -> bool:
    """Whether llguidance accepts this as the body of a rule."""
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {body}"))


@lru_cache(maxsize=1024)
def lexer_can_match(terminal: str, tokenizer: LLTokenizer) -> bool:
    """This computes one mask, since a terminal that is too complex compiles and only fails in use."""
    matcher = new_matcher(tokenizer, f'start: T\nT: {terminal} "\\n</end>"')
    matcher.compute_logit_bias()
    return not matcher.is_error()


@lru_cache(maxsize=1024)
def any_tokenization(text: str) -> str:
    """A literal in control tokens or in ordinary ones, since the parser sees only their text.

    It has an optional `CONTROL` at its start and before each punctuation mark.
    """
    parts = [quoted(part) for part in re.split(r"(?=[^\w\s])", text) if part]
    return f"({' '.join(f'{quoted(CONTROL)}? {part}' for part in parts)})"


def containing(texts: Iterable[str]) -> str:
    """Any text that contains one of `texts`."""
    return f"({ANYTHING} {one_of(map(any_tokenization, texts))} {ANYTHING})"


def without(texts: Iterable[str]) -> str:
    """Any text that contains none of `texts`."""
    return f"({ANYTHING} & ~{containing(texts)})"


class LarkBuilder:
    """Collects the lines of one grammar while it is being written.

    `rule` and `terminal` give the same name for the same body, so each is defined once. All that is
    defined is charged to `_size_left`.
    """

    def __init__(self, controls: re.Pattern[str], tokenizer: LLTokenizer, *, max_size: int) -> None:
        """`controls` finds the texts of control tokens.

        `max_size` is in characters of the grammar's text, to which the time to compile is proportional.
        """
        self._size_left = max_size
        self.tokenizer = tokenizer
        self._controls = controls
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self.space = self.terminal(r"/[ \t\r\n]{1,40}/")
        """A run of whitespace. It is bounded, so that a masked model cannot write it for ever."""

    def __len__(self) -> int:
        return len(self._lines)

    def spend(self, size: int) -> None:
        """Charge for `size` characters, or for work that takes as long to compile as they would."""
        self._size_left -= size
        if self._size_left < 0:
            raise TooLargeError

    def text(self, start: str) -> str:
        """The whole grammar, with `start` as the body of its start rule."""
        return "\n".join([f"start: {start}", *self._lines])

    def fresh(self, prefix: str = "r") -> str:
        """An unused name, to `define` later. Lark takes a name in capitals for a terminal."""
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> str:
        self.spend(len(name) + len(body))
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        return self._named("r", "", body)

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def marker(self, text: str) -> str:
        """A literal in which the text of a control token matches only that token."""
        return quoted(self._controls.sub(lambda found: CONTROL + found.group(), text))

    def until(self, closers: list[str], avoiding: list[str]) -> str:
        """Text that contains none of `avoiding`, up to and including the first of `closers`."""
        text = without(avoiding) if avoiding else ANYTHING
        return self._named("r", "[lazy]", f"{text} {one_of(map(any_tokenization, closers))}")

    def any_order(
        self, members: list[str], required: int, extra: str | None, separator: str = ""
    ) -> str:
        """Each member at most once and the first `required` at least once, in any order.

        `extra` may come any number of times, but only after the required members. A model that may
        not close its object yet would otherwise stall in undeclared keys.
        """
        if not members:
            return f"({extra} ({separator} {extra})*)?" if extra else NOTHING
        # Both rules take a parameter with one bit for each member that has been written. `name` is one
        # more member, and `rest` is what follows a member: a separator and `name`, or the end.
        name, rest = self.fresh(), self.fresh()
        options = [
            f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members[:_MAX_TRACKED])
        ]
        if_complete = f" %if is_ones([0:{min(required, _MAX_TRACKED)}])" if required else ""
        repeatable = [f"{other} {rest}::_" for other in members[_MAX_TRACKED:]]
        repeatable += [f"{extra} {rest}::_{if_complete}"] if extra else []
        self.define(f"{name}::_", " | ".join(options + repeatable))
        if_any_left = "" if repeatable else f" %if not(is_ones([0:{len(members)}]))"
        self.define(f"{rest}::_", f"{separator} {name}::_{if_any_left} | {NOTHING}{if_complete}")
        return self.rule(f"{name}::0x0") + "?" * (not required)

    def _named(self, prefix: str, options: str, body: str) -> str:
        key = (prefix + options, body)
        if key not in self._names:
            self._names[key] = self.fresh(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]
