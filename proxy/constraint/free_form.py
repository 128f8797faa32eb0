"""A custom tool's own Lark or regex grammar, as rules for the string that holds its input.

Each character is a terminal of its own. llguidance's lexer never goes back, so a longer terminal
would swallow the backslash of an escape, or the start of a closer, that belongs to what follows.
"""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from lark import Tree
from lark.exceptions import LarkError
from lark.load_grammar import PrepareLiterals, load_grammar
from llguidance import LLMatcher, LLTokenizer

from proxy.constraint.lark import LIMITS, NOTHING, Lark, one_of, quoted
from proxy.errors import RequestError
from proxy.schema import Violation
from proxy.tools import Tool
from proxy.vocabulary import any_of

_SYNTAX = r"\(\?[a-zA-Z]*[:)]|\(\?P?<\w+>|\{\d*,?\d*\}|[()|?*+]"
_CHARACTER = r"\\[pP]\{\w+\}|\\x\w\w|\\u\w{4}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|."
REGEX_PART = re.compile(f"({_SYNTAX})|([$^])|({_CHARACTER})", re.DOTALL)
_FOREIGN_IMPORT = re.compile(r"%\s*import(?!\s+common\b)")
_BEYOND_ASCII = r"/\\u(?i:00[89a-f][0-9a-f]|0[1-9a-f][0-9a-f]{2}|[1-9a-f][0-9a-f]{3})/"
_ESCAPED = '"\\\n\r\t'


def input_rule(lark: Lark, tool: Tool, *, escaped: bool) -> str:
    """With `escaped`, the input stands inside a JSON string."""
    assert tool.grammar
    syntax, definition = tool.grammar

    def terminal(pattern: str) -> str:
        return lark.rule(_as_rule(lark, pattern, escaped=escaped))

    if syntax == "regex":
        return terminal(definition)
    return _Translator(lark, terminal).start(definition)


def check_grammar(tool: Tool) -> None:
    """Refuse a grammar that cannot be enforced."""
    try:
        cause = _matcher(tool.grammar).get_error()
    except (LarkError, ValueError, OSError, RecursionError, re.error) as error:
        cause = str(error) or type(error).__name__
    if cause:
        cause = " ".join(cause.split())[:200]
        raise RequestError(f"tool {tool.name!r}: its grammar cannot be enforced: {cause}", "tools")


def violations(tool: Tool, arguments: dict[str, Any]) -> list[Violation]:
    """The rules of the tool's schema, or of its grammar, that these arguments break."""
    if (found := tool.schema.violations(arguments)) or not tool.grammar:
        return found
    matcher = _matcher(tool.grammar).deep_copy()
    text = list(arguments["input"].encode(errors="replace"))
    fits = matcher.try_consume_tokens(text)
    if fits == len(text) and matcher.is_accepting():
        return []
    before = bytes(text[max(fits - 40, 0) : fits]).decode(errors="ignore")
    where = f"after {before!r}" if before else "at its start"
    return [Violation(("input",), "format", f"it leaves the tool's grammar {where}")]


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(maxsize=64)
def _matcher(grammar: tuple[str, str] | None) -> LLMatcher:
    lark = Lark(any_of(()), _bytes(), closed=True)
    text = lark.text(input_rule(lark, Tool("", grammar=grammar), escaped=False))
    return LLMatcher(_bytes(), LLMatcher.grammar_from_lark(text), log_level=0, limits=LIMITS)


def letters(lark: Lark, marker: str) -> str:
    """A marker that follows the input."""
    spelled = json.loads(lark.marker(marker))
    return f"({' '.join(map(quoted, spelled))})" if spelled else NOTHING


def _as_rule(lark: Lark, pattern: str, *, escaped: bool) -> str:
    parts, flags = [NOTHING], [""]
    for syntax, _, character in REGEX_PART.findall(pattern):
        if character:
            parts.append(lark.terminal(_one_character(character, flags[-1], escaped=escaped)))
        elif syntax.startswith("("):
            said = "" if "<" in syntax else syntax.strip("(?:)")
            if syntax.endswith(")"):
                flags[-1] += said
            else:
                flags.append(flags[-1] + said)
                parts += ["(", NOTHING]
        elif syntax == "|":
            parts += ["|", NOTHING]
        elif syntax == ")" and len(flags) > 1:
            flags.pop()
            parts.append(")")
        elif syntax and (syntax == ")" or parts[-1] == NOTHING):
            raise ValueError(f"{pattern!r} looks around, or is malformed")
        elif syntax and parts[-1][0] not in "?*+{":  # a second one only says how greedy it is
            parts.append(syntax.replace("{,", "{0,"))
    return " ".join(parts)


def _one_character(character: str, flags: str, *, escaped: bool) -> str:
    """A terminal for it, in which what JSON escapes is `escaped`."""
    if re.fullmatch(r"\\[bBAZz1-9]", character):
        raise ValueError(f"{character} is not supported")
    if character == ".":
        character = r"[\s\S]" if "s" in flags else r"[^\n]"
    elif len(character) == 1 or (len(character) == 2 and not character[1].isalnum()):
        character = rf"\x{{{ord(character[-1]):x}}}"
    own = re.sub(r"(?s)\\.|[/\n]", lambda f: {"/": r"\/", "\n": r"\n"}.get(f[0], f[0]), character)
    refused = r'"\\\x00-\x1f\x7f' if escaped else r"\x7f"
    options = [rf"/\x7f?[{own}&&[^{refused}]]/" + "i" * ("i" in flags)]
    if escaped and all(_matches(character, sample) for sample in "é€中"):
        options.append(_BEYOND_ASCII)
    specials = (special for special in _ESCAPED if escaped and _matches(character, special))
    return one_of([*options, *(quoted(json.dumps(special)[1:-1]) for special in specials)])


def _matches(character: str, special: str) -> bool:
    if code := re.fullmatch(r"\\x\{(\w+)\}", character):
        return int(code[1], 16) == ord(special)
    # Python has no `\p`, which is mostly used for letters and numbers.
    plain = re.sub(r"\\P\{\w+\}", r"\\W", re.sub(r"\\p\{\w+\}", r"\\w", character))
    return re.fullmatch(plain, special) is not None


class _Translator:
    def __init__(self, lark: Lark, terminal: Callable[[str], str]) -> None:
        self._lark = lark
        self._terminal = terminal
        self._terminals: dict[str, Any] = {}
        self._rules: dict[str, str] = {}
        self._written: dict[int, str] = {}
        self._ignored = ""

    def start(self, definition: str) -> str:
        if _FOREIGN_IMPORT.search(definition):
            raise ValueError("only `common` can be imported")
        grammar, _ = load_grammar(definition, "<grammar>", [], False)  # type: ignore[no-untyped-call]
        self._terminals = {str(name): tree for name, (tree, _) in grammar.term_defs if tree}
        self._rules = {str(name): self._lark.fresh() for name, *_ in grammar.rule_defs}
        if grammar.ignore:
            self._ignored = f"{one_of(self._symbol(name) for name in grammar.ignore)}*"
        for name, parameters, tree, _ in grammar.rule_defs:
            if parameters:
                raise ValueError("rule templates are not supported")
            self._lark.define(self._rules[name], self._write(tree, in_rule=True))
        return self._lark.rule(f"{self._ignored} {self._symbol('start')}")

    def _symbol(self, name: str) -> str:
        if name in self._terminals:
            return self._named(self._terminals[name])
        if name not in self._rules:
            raise ValueError(f"{name} is not defined")
        return self._rules[name]

    def _named(self, tree: Tree[Any]) -> str:
        """Lark puts a terminal's tree wherever it is used. Each is written once."""
        if id(tree) not in self._written:
            self._written[id(tree)] = self._lark.rule(self._write(tree, in_rule=False))
        return self._written[id(tree)]

    def _write(self, tree: Tree[Any], *, in_rule: bool) -> str:
        first, *others = tree.children or [None]
        if tree.data in ("literal", "range"):
            pattern = getattr(PrepareLiterals(), tree.data)(*tree.children).children[0]
            return self._terminal(pattern.to_regexp())
        if tree.data == "value":
            name = self._named(first) if isinstance(first, Tree) else self._symbol(first.name)
            is_terminal = isinstance(first, Tree) or first.is_term
            return f"({name} {self._ignored})" if in_rule and is_terminal else name
        parts = [self._write(c, in_rule=in_rule) for c in tree.children if isinstance(c, Tree)]
        if tree.data == "expansions":
            return one_of(parts)
        if tree.data == "maybe":
            return f"({parts[0]})?"
        if tree.data == "expr":
            repeat = f"{{{others[1]},{others[-1]}}}" if others[0] == "~" else others[0]
            return f"({parts[0]}){repeat}"
        return f"({' '.join(parts)})" if parts else NOTHING
