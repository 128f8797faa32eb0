"""Whether a custom tool's grammar can be checked at a bounded cost, and whether an input fits it.

The grammar comes from a client, so its size and the CPU time that it takes are limited. Matching here
is byte by byte and needs no model's vocabulary, so it is the same in front of an upstream.
"""

import os
import re
import time
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from proxy.constraint.grammar.custom_syntax import (
    MAX_NESTING,
    Character,
    Choice,
    Definitions,
    Expression,
    Literal,
    Name,
    Repeat,
    read_lark,
    read_regex,
)
from proxy.constraint.grammar.lark import (
    LIMITS,
    NOTHING,
    LarkBuilder,
    TooLargeError,
    cause_of,
    new_matcher,
    one_of,
)
from proxy.core.errors import RequestError
from proxy.core.schema import Violation
from proxy.core.tools import Tool
from proxy.core.vocabulary import any_of

_MAX_SIZE = 400_000
"""The most characters of the translated grammar. A list of 8,000 words comes close."""
_MAX_CHAIN = 800
"""llguidance follows rules by recursion, and at about 2,000 levels overflows the stack."""
_RULE = re.compile(r"\br\d+")
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=200_000,
    initial_lexer_fuel=LIMITS.initial_lexer_fuel,
    step_lexer_fuel=LIMITS.step_lexer_fuel,
    max_grammar_size=LIMITS.max_grammar_size,
    verbose_errors=False,
)
"""Fewer parser items than in decoding, so that a very ambiguous grammar fails here first."""
_TRIAL_BYTES = 16
_TRIAL_SECONDS = 0.25
"""A new grammar must generate that many bytes in this much CPU time."""
_MAX_SECONDS = 1.0
"""The CPU time for all of a request's grammars, or for one input. Each grammar or byte adds a little."""
_SECONDS_A_GRAMMAR = 0.01
_SECONDS_A_BYTE = 50e-6
_BYTES_AT_ONCE = 8
"""How many bytes of an input are matched between two looks at the clock."""
_PAST_A_LIMIT = re.compile("too many|too complex|max is", re.IGNORECASE)
_START = Name("start")
_SIZE_OF_CHARACTER = 40
_SIZE_OF_CLASS = 300
_SIZE_OF_COUNT_BIT = 50
"""What a character, a class and each bit of a repeat's count cost to compile.

The unit is that of `max_size`: the characters of grammar text that would take as long.
"""


def check_grammars(tools: Iterable[Tool]) -> None:
    """Refuse a grammar that cannot be enforced, and grammars that take too long together."""
    deadline = time.thread_time() + _MAX_SECONDS
    for grammar, name in {tool.grammar: tool.name for tool in tools if tool.grammar}.items():
        if time.thread_time() > deadline:
            raise RequestError("the tools' grammars together take too long to compile", "tools")
        deadline += _SECONDS_A_GRAMMAR
        try:
            _matcher(grammar)
        except ValueError as error:
            cause = " ".join(str(error).split())[:200]
            message = f"tool {name!r}: its grammar cannot be enforced: {cause}"
            raise RequestError(message, "tools") from None


def violations(tool: Tool, arguments: dict[str, Any]) -> list[Violation]:
    """The rules of the tool's schema, or of its grammar, that these arguments break."""
    if (found := tool.schema.violations(arguments)) or not tool.grammar:
        return found
    fault = _fault(_matcher(tool.grammar).deep_copy(), arguments["input"].encode(errors="replace"))
    return [Violation(("input",), "format", fault)] if fault else []


def _fault(matcher: LLMatcher, text: bytes) -> str | None:
    """Why the input does not fit, or None if it does. One that takes too long to check is invalid."""
    began, fits = time.thread_time(), 0
    while part := list(text[fits : fits + _BYTES_AT_ONCE]):
        taken = matcher.try_consume_tokens(part)
        fits += taken
        late = time.thread_time() - began > _MAX_SECONDS + fits * _SECONDS_A_BYTE
        if late or matcher.is_error():
            return "checking it against the tool's grammar takes too long"
        if taken < len(part):
            break
    if fits == len(text) and matcher.is_accepting():
        return None
    before = text[max(fits - 40, 0) : fits].decode(errors="ignore")
    return "it leaves the tool's grammar " + (f"after {before!r}" if before else "at its start")


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(maxsize=64)
def _matcher(grammar: tuple[str, str]) -> LLMatcher:
    """A shared matcher, to be copied before use. Raises `ValueError` if the grammar is refused."""
    syntax, source = grammar
    definitions = (
        read_lark(source) if syntax == "lark" else Definitions({_START: read_regex(source)})
    )
    lark = LarkBuilder(any_of(()), _byte_tokenizer(), max_size=_MAX_SIZE)
    try:
        text = lark.text(_Writer(lark, definitions).start())
    except TooLargeError:
        raise ValueError("it has too many rules, character classes or counted repeats") from None
    if _longest_chain(text) > _MAX_CHAIN:
        raise ValueError("its rules refer to each other in too long a chain")
    matcher = new_matcher(_byte_tokenizer(), text, _LIMITS)
    if error := matcher.get_error():
        raise ValueError(cause_of(error))
    _trial_run(matcher.deep_copy())
    return matcher


def _longest_chain(text: str) -> int:
    """The length of the longest chain of rules from `start`. A chain ends at a rule that is on it."""
    lines = (line.partition(": ") for line in text.split("\n"))
    uses = {name: _RULE.findall(body) for name, _, body in lines if not name.startswith("T")}
    heights, path = {"start": 0}, [("start", iter(uses["start"]))]
    while path:
        rule, unvisited = path[-1]
        if used := next((name for name in unvisited if name not in heights), None):
            heights[used] = 0
            path.append((used, iter(uses[used])))
        else:
            heights[rule] = 1 + max((heights[name] for name in uses[rule]), default=0)
            path.pop()
    return heights["start"]


def _trial_run(matcher: LLMatcher) -> None:
    """Generate a few bytes under the grammar, since a small one can still be slow at every step."""
    deadline = time.thread_time() + _TRIAL_SECONDS
    for _ in range(_TRIAL_BYTES):
        # The highest ASCII byte that is allowed, or -1.
        byte = len(matcher.compute_logit_bias()[:0x7F].rstrip(b"\0")) - 1
        if time.thread_time() > deadline or _PAST_A_LIMIT.search(matcher.get_error()):
            raise ValueError("it is too ambiguous, or too repetitive, to be matched quickly")
        if byte < 0 or not matcher.consume_token(byte):
            return


class _Writer:
    """Writes one custom grammar as rules for llguidance.

    Each character is a terminal of its own. llguidance's lexer never backtracks, so a longer terminal
    would swallow the start of what follows it.

    A definition gets its name in `_rules` when it is first used, and waits in `_unwritten` for its
    body. So unused definitions cost nothing, and a long chain of them needs no recursion.
    """

    def __init__(self, lark: LarkBuilder, definitions: Definitions) -> None:
        self._lark = lark
        self._definitions = definitions
        self._rules: dict[Name, str] = {}
        self._unwritten: list[Name] = []
        self._characters: dict[Character, str] = {}

    def start(self) -> str:
        named, ignored = self._definitions.named, self._definitions.ignored
        if _START not in named:
            raise ValueError("start is not defined")
        gap = (
            self._symbols(Repeat(Choice([[each] for each in ignored]), 0, None), [])
            if ignored
            else []
        )
        start = self._lark.rule(" ".join([*gap, self._rule(_START)]))
        while self._unwritten:
            name = self._unwritten.pop()
            body = self._symbols(named[name], [] if name.is_terminal else gap)
            self._lark.define(self._rules[name], " ".join(body) or NOTHING)
        return start

    def _rule(self, name: Name) -> str:
        if name not in self._rules:
            self._rules[name] = self._lark.fresh()
            self._unwritten.append(name)
        return self._rules[name]

    def _symbols(self, expression: Expression, gap: list[str]) -> list[str]:
        """The sequence of rules for `expression`. `gap` is what `%ignore` allows after a terminal."""
        match expression:
            case Character():
                return [self._character(expression)]
            case Literal(regex):
                return self._symbols(read_regex(regex), []) + gap
            case Name():
                return [self._rule(expression), *(gap if expression.is_terminal else ())]
            case Choice(options):
                return self._factored(
                    [[s for item in each for s in self._symbols(item, gap)] for each in options], 0
                )
            case Repeat(item, least, most):
                if most == 0 or not (once := self._symbols(item, gap)):
                    return []
                sign = {(0, 1): "?", (0, None): "*", (1, None): "+"}.get((least, most))
                if not sign:
                    sign = f"{{{least},{most or ''}}}"
                    self._lark.spend((most or least).bit_length() * _SIZE_OF_COUNT_BIT)
                return [self._lark.rule(f"({' '.join(once)}){sign}")]

    def _factored(self, options: list[list[str]], depth: int) -> list[str]:
        """A choice among sequences, with common prefixes factored out: `ab | ac` becomes `a (b | c)`.

        Otherwise llguidance would track every word of a long list at once.
        """
        if len(options) == 1:
            return options[0]
        shared = list(os.path.commonprefix(options))  # noqa: RUF071 - these are not paths
        ways = [option[len(shared) :] for option in options]
        if depth < MAX_NESTING and any(ways):
            alike: dict[tuple[str, ...], list[list[str]]] = {}
            for way in ways:
                alike.setdefault(tuple(way[:1]), []).append(way)
            ways = [self._factored(group, depth + 1) for group in alike.values()]
        if not any(ways):
            return shared
        return [*shared, self._lark.rule(one_of(" ".join(way) or NOTHING for way in ways))]

    def _character(self, character: Character) -> str:
        """A rule, because llguidance spends one of its symbols on each use of a terminal."""
        if character not in self._characters:
            spelling, lark = character.spelling, self._lark
            is_class = spelling == "." or (len(spelling) > 1 and spelling[0] in "[\\")
            lark.spend(_SIZE_OF_CLASS if is_class else _SIZE_OF_CHARACTER)
            terminal = _one_character(spelling, character.flags)
            self._characters[character] = lark.rule(lark.terminal(terminal))
        return self._characters[character]


def _one_character(character: str, flags: str) -> str:
    """A terminal for one character or class."""
    if re.fullmatch(r"\\[bBAZz1-9]", character):
        raise ValueError(f"{character} is not supported")
    if character == ".":
        character = r"[\s\S]" if "s" in flags else r"[^\n]"
    elif len(character) == 1 or (len(character) == 2 and not character[1].isalnum()):
        character = rf"\x{{{ord(character[-1]):x}}}"
    own = re.sub(r"(?s)\\.|[/\n]", lambda f: {"/": r"\/", "\n": r"\n"}.get(f[0], f[0]), character)
    return rf"/\x7f?[{own}&&[^\x7f]]/" + "i" * ("i" in flags)
