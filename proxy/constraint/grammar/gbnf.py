"""The same rules in GBNF, for an upstream server.

An upstream applies a grammar from the first token on, and cannot wait for our parser to recognise a
call. So a grammar is sent only where a call or a JSON answer must come next. Nor does an upstream say
where it masked a token, or release the grammar at a value. So each level of `Masking` has a grammar of
its own, which enforces no more than that level allows.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import combinations

from proxy.constraint.grammar.calls import CallRules
from proxy.constraint.grammar.custom_syntax import REGEX_PART
from proxy.constraint.grammar.lark import NOTHING, LarkBuilder, Relaxed, one_of, quoted
from proxy.constraint.grammar.numbers import NUMBER_BOUNDS
from proxy.constraint.grammar.schemas import is_plain
from proxy.constraint.grammar.spec import CompiledConstraint, ConstraintSpec, Masking
from proxy.constraint.grammar.turns import turn_rule
from proxy.constraint.grammar.values import answer_rule
from proxy.core.schema import MORE_PATTERNS, Node
from proxy.core.schema.string_formats import STRING_FORMATS
from proxy.core.vocabulary import any_of
from proxy.formats import Format

_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/')
# The spellings of llguidance that GBNF lacks, by where they occur.
_CLASSES = {".": r"[^\x00]", r"\s": r"[ \t\r\n]"}
_IN_CLASS = {r"\p{L}": r"a-zA-Z\u00c0-\ud7ff", r"\p{N}": "0-9", r"\/": "/"}
_IN_STRING = {r"\b": r"\x08", r"\f": r"\x0c"}
_ESCAPE = re.compile(r"\\p\{\w\}|\\.")
_UNENFORCED = {
    "string": ("pattern",),
    "object": ("propertyNames",),
    "integer": NUMBER_BOUNDS,
    "number": NUMBER_BOUNDS,
}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_STRUCTURE = ("type", "properties", "required", "additionalProperties", "items", "prefixItems")
"""The keywords that are enforced below `Masking.VALUES`."""
_MAX_COUNT = 256
"""Bounds lengths, numbers of items and ranges of integers, all of which are expanded one by one."""
_MAX_UNORDERED = 5
"""How many keys are tracked in any order. That takes a rule for each subset of them."""


def _translated(found: re.Match[str]) -> str:
    """A string or a regular expression of llguidance's dialect, in GBNF."""
    if found[0].startswith('"'):
        return _ESCAPE.sub(lambda escape: _IN_STRING.get(escape[0], escape[0]), found[0])
    return _translated_regex(found[0][1:-1])


@lru_cache(maxsize=256)
def _translated_regex(regex: str) -> str:
    """This covers the expressions that our own rules use. A client's patterns never come here."""
    parts = []
    for syntax, _, character in REGEX_PART.findall(regex):
        if syntax:
            parts.append(" (" if syntax.startswith("(") else syntax)
        elif character.startswith("["):
            parts.append(" " + _ESCAPE.sub(lambda e: _IN_CLASS.get(e[0], e[0]), character))
        elif character in _CLASSES or character.startswith(r"\x"):
            parts.append(" " + _CLASSES.get(character, f'"{character}"'))
        else:
            parts.append(" " + quoted(character[-1]))
    return f"({''.join(parts)})"


def _none_of(characters: Iterable[str]) -> str:
    codes = (f"\\x{c:02x}" if c < 128 else f"\\U{c:08x}" for c in sorted(map(ord, characters)))
    return f"[^{''.join(codes)}]"


class GbnfBuilder(LarkBuilder):
    """Owns the lines of one GBNF grammar, which is always closed. A worker thread writes it.

    The writers of rules use llguidance's dialect, and `define` translates each body. GBNF has no
    intersection, negation or parameters, so the methods that need those are replaced.
    """

    def __init__(self, masking: Masking = Masking.VALUES) -> None:
        super().__init__(any_of(()), None, closed=True)
        self._masking = masking
        self._without: dict[tuple[str, ...], str] = {}
        # Room for indented JSON, but not for the blank lines that a model writes to stall.
        self.space = self.terminal(r"/[ ]{1,2}|[ ]?[\n]{1,3}[ \t]{0,32}/")

    def text(self, start: str) -> str:
        return "\n".join([f"root ::= {_LITERAL.sub(_translated, start)}", *self._lines, ""])

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name} ::= {_LITERAL.sub(_translated, body)}")
        return name

    def any_tokenization(self, text: str) -> str:
        return quoted(text)

    def free_arguments(self) -> str | None:
        return self.rule(r"/[^\x00]*/") if self._masking is Masking.NAME else None

    def excluding(self, terminal: str, texts: list[str]) -> str:
        """GBNF cannot exclude a text, so a declared key also matches as an undeclared one."""
        return terminal

    def without(self, markers: Iterable[str]) -> str:
        if (whole := tuple(markers)) not in self._without:
            self._without[whole] = self._avoiding(whole)
        return self._without[whole]

    def _avoiding(self, whole: tuple[str, ...]) -> str:
        """Text without any of these markers, as an automaton with one rule for each state.

        A state is the longest start of a marker that the text ends in. To avoid `ab`, the states are
        "" and "a", and in the state "a" no rule allows a `b`.
        """
        starts = {text[:end] for text in whole for end in range(len(text))}
        names = {start: self.fresh() for start in sorted(starts, key=lambda s: (-len(s), s))}
        for start, name in names.items():
            steps: dict[str, str | None] = {}
            for character in sorted(set("".join(whole))):
                longest = next(other for other in names if (start + character).endswith(other))
                if (start + character).endswith(whole):
                    steps[character] = None
                elif longest:
                    steps[character] = f"{quoted(character)} {names[longest]}"
            ways = [NOTHING, f"{_none_of(steps)} {names['']}", *filter(None, steps.values())]
            self.define(name, " | ".join(ways))
        return names[""]

    def until(self, closers: list[str], avoiding: list[str]) -> str:
        return self.rule(f"{self.without(closers + avoiding)} {one_of(map(quoted, closers))}")

    def enforceable(self, kind: str, option: Node, relax: Callable[[str], None]) -> Node:
        if self._masking is not Masking.VALUES:
            return _structure_only(kind, option, relax)
        # GBNF has no bounds on numbers, but a short range of integers can be listed.
        low, high = (option.get(key) for key in ("minimum", "maximum"))
        if kind == "integer" and "enum" not in option and low is not None and high is not None:
            if high - low <= _MAX_COUNT:
                others = {k: v for k, v in option.items() if k not in ("minimum", "maximum")}
                return others | {"enum": list(range(math.ceil(low), math.floor(high) + 1))}
        if "enum" in option:
            return option
        dropped = [key for key in _UNENFORCED.get(kind, ()) if key in option]
        dropped += ["format"] * (option.get("format") in STRING_FORMATS)
        dropped += [key for key in _COUNTS if option.get(key, 0) > _MAX_COUNT]
        for keyword in dropped:
            relax(keyword)
        return {k: v for k, v in option.items() if k not in (*dropped, "format", MORE_PATTERNS)}

    def any_order(
        self,
        members: list[str],
        required: int,
        extra: str | None,
        separator: str = "",
        trailing: bool = False,
    ) -> str:
        """One rule for each set of members that are still to come.

        That is feasible for `_MAX_UNORDERED` members. With more, the optional ones are not tracked and
        so may repeat. If the required ones alone are too many, they must come in their given order.
        """
        tracked = len(members) if len(members) <= _MAX_UNORDERED else required
        free = [*members[tracked:], *filter(None, [extra])]
        everything = tuple(range(tracked))
        states = [everything[start:] for start in range(tracked + 1)]
        if tracked <= _MAX_UNORDERED:
            states = [left for n in range(tracked + 1) for left in combinations(everything, n)]
        rests = {left: self.fresh() for left in states}
        steps = {}
        for left, rest in rests.items():
            after = {index: tuple(other for other in left if other != index) for index in left}
            ways = [f"{members[i]} {rests[after[i]]}" for i in left if after[i] in rests]
            ways += [f"{self.rule(one_of(free))} {rest}"] if free else []
            steps[left] = self.rule(one_of(ways)) if ways else ""
            may_end = [NOTHING] if all(index >= required for index in left) else []
            self.define(rest, " | ".join([f"{separator} {steps[left]}"] * bool(ways) + may_end))
        return steps[everything] + "?" * (not required) if steps[everything] else NOTHING


def _structure_only(kind: str, option: Node, relax: Callable[[str], None]) -> Node:
    """`option` without its constraints on values. An integer becomes a number, or 12.75 would be 12."""
    for keyword in [*(option.keys() - _STRUCTURE), *["type"] * (kind == "integer")]:
        relax(keyword)
    kept = {key: value for key, value in option.items() if key in _STRUCTURE}
    return kept | {"type": ["number"]} if kind == "integer" else kept


class _TurnGrammar:
    """Owns the rules for a turn that must be calls or a JSON answer, at one level of masking.

    They are all written at construction. `text` only adds a start rule, so worker threads share it.
    """

    def __init__(self, format: Format, spec: ConstraintSpec, masking: Masking) -> None:
        self.gbnf = gbnf = GbnfBuilder(masking)
        block = answer = None
        if spec.tools:
            calls = CallRules(gbnf, format, spec.tools, single=spec.single)
            block = f"({calls.block(may_be_empty=False)} {gbnf.space}?)"
        if spec.answer:
            answer = answer_rule(gbnf, spec.answer.parsed)
        self._after_reasoning = gbnf.rule(
            turn_rule(gbnf, format, block, answer, single=spec.single, may_think=False)
        )
        self._rest_of_reasoning = self._optional_reasoning = ""
        if format.reasoning.openers:
            self._rest_of_reasoning = gbnf.until(
                [text.strip() for text in format.reasoning.closers], []
            )
            opener = one_of(quoted(text.lstrip()) for text in format.reasoning.openers)
            lone_closer = quoted(format.reasoning.closers[0].strip())
            self._optional_reasoning = (
                f"({gbnf.space}? ({opener} {self._rest_of_reasoning} | {lone_closer}))?"
            )

    def text(self, *, thinking: bool, may_think: bool) -> str:
        """With `thinking` the text begins inside reasoning, and with `may_think` it may open it."""
        lead = self._rest_of_reasoning if thinking else self._optional_reasoning * may_think
        return self.gbnf.text(f"{lead} {self._after_reasoning}")


class GbnfConstraint(CompiledConstraint):
    """Owns one spec's GBNF grammars, one for each level of masking.

    Each is written on first use, because most turns need none or only the first. Worker threads share
    an instance, and at worst two of them write the same grammar.
    """

    def __init__(self, format: Format, spec: ConstraintSpec) -> None:
        super().__init__(spec)
        self._level = cache(lambda masking: _TurnGrammar(format, spec, masking))
        # Only the tools that are not plain can relax anything, so only their rules are written now.
        not_plain = replace(spec, tools=tuple(t for t in spec.tools if not is_plain(t.schema)))
        free_form = (tool for tool in spec.tools if tool.grammar)
        self.relaxed = _TurnGrammar(format, not_plain, Masking.VALUES).gbnf.relaxed + [
            Relaxed(f"tool {t.name!r}", "format", "$") for t in free_form
        ]
        # A grammar cannot begin inside an answer, so a faulty one must be retried from its start. If
        # the first level's grammar allows a faulty answer, none of it can be sent until it is whole.
        self.streams_answer = not (spec.answer and self._level(Masking.NAME).gbnf.relaxed)

    def text(self, masking: Masking, *, thinking: bool, may_think: bool) -> str:
        return self._level(masking).text(thinking=thinking, may_think=may_think)
