"""A custom tool's own Lark or regex grammar, as rules that its input is checked against.

Each character is a terminal of its own. llguidance's lexer never backtracks, so a longer terminal
would swallow the start of what follows it.
"""

import os
import re
from functools import lru_cache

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
from proxy.constraint.grammar.lark import NOTHING, LarkBuilder, one_of

_START = Name("start")
_SIZE_OF_CHARACTER = 40
_SIZE_OF_CLASS = 300
_SIZE_OF_COUNT_BIT = 50
"""What a character, a class and each bit of a repeat's count cost to compile.

The unit is that of `max_size`: the characters of grammar text that would take as long.
"""


def input_rule(lark: LarkBuilder, grammar: tuple[str, str]) -> str:
    """A rule for the inputs that fit `grammar`."""
    return _Writer(lark, _definitions(*grammar)).start()


@lru_cache(maxsize=16)
def _definitions(syntax: str, text: str) -> Definitions:
    return read_lark(text) if syntax == "lark" else Definitions({_START: read_regex(text)})


class _Writer:
    """Owns the names of the rules for one custom grammar. It lives on its builder's thread.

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
            [self._group(Repeat(Choice([[each] for each in ignored]), 0, None))] if ignored else []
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

    def _group(self, expression: Expression) -> str:
        return self._lark.rule(" ".join(self._symbols(expression, [])) or NOTHING)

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
