"""A client's Lark grammar or regular expression, parsed into a tree in linear time.

Lark's own loader copies each terminal into those that use it. With `A0: A1 A1`, `A1: A2 A2` and so on,
a few lines then take exponential time. A mistake in the text raises `ValueError`.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from lark import Token
from lark.exceptions import LarkError
from lark.load_grammar import PrepareLiterals

MAX_NESTING = 50
"""How deep groups may be nested, since the tree is walked by recursion."""
_MAX_COUNT = 1 << 30
"""The highest count in a repeat such as `a{2,5}`."""
_SYNTAX = r"\(\?[a-zA-Z]*[:)]|\(\?P?<\w+>|\{\d*+,?\d*+\}|[()|?*+]"
_CHARACTER = r"\\[pP]\{\w+\}|\\x\w\w|\\u\w{4}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|."
_REGEX_PART = re.compile(f"({_SYNTAX})|([$^])|({_CHARACTER})", re.DOTALL)
"""One part of a regular expression. Its groups are an operator, an anchor, and a character or class."""
_LARK_TOKEN = re.compile(
    r"""(?:[ \t\r]|\\[ \r]*\n|(?://|\#)[^\n]*)*+
    (?: (?P<newline>\n(?:\s|(?://|\#)[^\n]*)*+(?P<continued>\|)?)
      | (?P<string>"(?:\\.|[^"\\\n])*+"i?)
      | (?P<regexp>/(?:\\[\s\S]|[^/\\])++/[imslux]*)
      | (?P<name>_?[a-z][_a-z0-9]*|_?[A-Z][_A-Z0-9]*)
      | (?P<number>-?\d+)
      | (?P<sign>%[a-z]+|->|\.\.|.)
    )""",
    re.VERBOSE,
)
_COMMON = "COMMON."
"""The prefix of the names from Lark's `common` grammar, which keeps them apart from the client's."""


@dataclass(frozen=True)
class Character:
    """One character or one class of them, as a regular expression spells it."""

    spelling: str
    flags: str


@dataclass(frozen=True)
class Literal:
    """A string, a range or a regular expression within a Lark grammar."""

    regex: str


@dataclass(frozen=True)
class Name:
    text: str

    @property
    def is_terminal(self) -> bool:
        return self.text.isupper()


@dataclass(frozen=True)
class Choice:
    """Each option is a sequence."""

    options: list[list["Expression"]]


@dataclass(frozen=True)
class Repeat:
    item: "Expression"
    least: int
    most: int | None


Expression = Character | Literal | Name | Choice | Repeat


@dataclass(frozen=True)
class Definitions:
    """A grammar's rules and terminals by name, and the bodies of its `%ignore` statements."""

    named: dict[Name, Choice] = field(default_factory=dict)
    ignored: list[Choice] = field(default_factory=list)


def read_regex(pattern: str) -> Choice:
    """Anchors are dropped, since the whole input must match. Of the flags, only `i` and `s` count."""
    # `groups` and `flags` are stacks, with one entry for each group that is open.
    groups, flags, repeated = [Choice([[]])], [""], False
    for part in _REGEX_PART.finditer(pattern):
        syntax, _, character = part.groups("")
        items = groups[-1].options[-1]
        if character == "[":
            raise ValueError(f"{pattern[:80]!r} has a class that is never closed")
        if character:
            items.append(Character(character, flags[-1]))
        elif syntax.startswith("("):
            own = "" if "<" in syntax else syntax.strip("(?:)")
            active = "".join(flag for flag in "is" if flag in flags[-1] + own)
            if syntax.endswith(")"):  # `(?i)` sets flags, and opens no group
                flags[-1] = active
            else:
                _check_nesting(len(groups))
                flags.append(active)
                groups.append(Choice([[]]))
        elif syntax == "|":
            groups[-1].options.append([])
        elif syntax == ")" and len(groups) > 1:
            flags.pop()
            groups[-2].options[-1].append(groups.pop())
        elif syntax and (syntax in (")", "{}") or not items):
            raise ValueError(f"{pattern[:80]!r} looks around, or is malformed")
        elif syntax and not repeated:  # the `?` of `a*?` only says how greedy the repeat is
            items[-1] = _repeat(items[-1], syntax)
        repeated = syntax.startswith(("?", "*", "+", "{"))
    if len(groups) > 1:
        raise ValueError(f"{pattern[:80]!r} has a group that is never closed")
    return groups[0]


def read_lark(text: str) -> Definitions:
    return _LarkReader(text).definitions()


def _check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"its groups are nested more than {MAX_NESTING} deep")


def _repeat(item: Expression, sign: str) -> Repeat:
    """`sign` is `?`, `*`, `+` or counts in braces."""
    counts = {"?": "0,1", "*": "0,", "+": "1,"}.get(sign, sign.strip("{}")).split(",")
    least, most = int(counts[0] or 0), int(counts[-1]) if counts[-1] else None
    if not 0 <= least <= (least if most is None else most) <= _MAX_COUNT:
        raise ValueError(f"the counts {sign[:40]} are out of order, or above {_MAX_COUNT}")
    return Repeat(item, least, most)


@cache
def _common() -> dict[Name, Choice]:
    text = (files("lark") / "grammars" / "common.lark").read_text(encoding="utf-8")
    return _LarkReader(text, _COMMON).definitions().named


class _LarkReader:
    """A recursive descent parser for one grammar's text, which is used once.

    It keeps the definitions so far and one token of lookahead: `_kind` and `_text`, which lie from
    `_start` to `_end`. The kind of a sign is its own text. All in `_used` must be defined by the end.
    """

    def __init__(self, source: str, prefix: str = "") -> None:
        self._source = source + "\n"
        self._prefix = prefix
        self._definitions = Definitions()
        self._used: dict[Name, None] = {}
        self._kind = self._text = ""
        self._start = self._end = 0
        self._advance()

    def definitions(self) -> Definitions:
        while self._kind != "end":
            if self._kind != "newline":
                self._statement()
            self._expect("newline")
        for name in self._used:
            if name not in self._definitions.named:
                raise ValueError(f"{name.text} is not defined")
        return self._definitions

    def _statement(self) -> None:
        if self._skip("%import"):
            self._import()
        elif self._skip("%ignore"):
            self._definitions.ignored.append(self._choice(0))
        elif self._skip("%declare"):
            while self._kind == "name":
                self._advance()
        else:
            self._definition(extends=self._skip("%extend"), overrides=self._skip("%override"))

    def _definition(self, *, extends: bool, overrides: bool) -> None:
        while self._skip("?") or self._skip("!"):
            continue  # these shape Lark's tree, and so do priorities and aliases
        name, named = self._name(), self._definitions.named
        if self._skip("."):
            self._skip("+")
            self._expect("number")
        self._expect(":")
        if (name in named) != (extends or overrides):
            raise ValueError(
                f"{name.text} is {'defined twice' if name in named else 'not defined'}"
            )
        body = self._choice(0)
        named[name] = Choice(named[name].options + body.options) if extends else body

    def _import(self) -> None:
        if self._text != "common":
            raise ValueError("only `common` can be imported")
        self._advance()
        if self._skip("."):
            name = self._expect("name")
            aliases = {self._expect("name") if self._skip("->") else name: name}
        else:
            self._expect("(")
            names = [self._expect("name")]
            while self._skip(","):
                names.append(self._expect("name"))
            self._expect(")")
            aliases = {name: name for name in names}
        self._definitions.named.update(_common())
        for alias, name in aliases.items():
            body = Choice([[Name(_COMMON + name)]])
            if self._definitions.named.get(Name(alias), body) != body:
                raise ValueError(f"{alias} is defined twice")
            if Name(_COMMON + name) in _common():
                self._definitions.named[Name(alias)] = body

    def _choice(self, depth: int) -> Choice:
        _check_nesting(depth)
        options: list[list[Expression]] = []
        while not options or self._skip("|"):
            options.append([])
            while self._kind in ("string", "regexp", "name", "(", "["):
                options[-1].append(self._repeated(self._atom(depth)))
            if self._skip("->"):
                self._expect("name")
        return Choice(options)

    def _repeated(self, item: Expression) -> Expression:
        if self._kind in ("?", "*", "+"):
            return _repeat(item, self._advance())
        if self._skip("~"):
            least = self._expect("number")
            most = self._expect("number") if self._skip("..") else least
            return _repeat(item, f"{{{least},{most}}}")
        return item

    def _atom(self, depth: int) -> Expression:
        if self._kind == "name":
            self._used[name := self._name()] = None
            return name
        if self._kind in ("string", "regexp"):
            return self._literal()
        optional = self._advance() == "["
        group = self._choice(depth + 1)
        self._expect("]" if optional else ")")
        return Repeat(group, 0, 1) if optional else group

    def _name(self) -> Name:
        name = Name(self._prefix + self._expect("name"))
        if self._kind == "{":
            raise ValueError("rule templates are not supported")
        return name

    def _literal(self) -> Literal:
        tokens = [Token(self._kind.upper(), self._advance())]
        if self._skip(".."):
            tokens.append(Token("STRING", self._expect("string")))
        elif plain := re.fullmatch(r'"([^\\]+)"', tokens[0]):
            return Literal(re.escape(plain[1]))
        decode = getattr(PrepareLiterals(), "range" if tokens[1:] else "literal")
        try:
            return Literal(decode(*tokens).children[0].to_regexp())
        except (LarkError, AssertionError):
            raise ValueError(f"{'..'.join(tokens)[:80]} is empty or malformed") from None

    def _skip(self, kind: str) -> bool:
        found = self._kind == kind
        if found:
            self._advance()
        return found

    def _expect(self, kind: str) -> str:
        if self._kind != kind:
            line = self._source.count("\n", 0, self._start) + 1
            found = repr(self._text.strip()[:40]) if self._text.strip() else "end"
            raise ValueError(f"line {line} has an unexpected {found}")
        return self._advance()

    def _advance(self) -> str:
        """Move on by one token, and return the text of the one that was passed."""
        passed, found = self._text, _LARK_TOKEN.match(self._source, self._end)
        if found and found.lastgroup:
            kind = found.lastgroup
            self._text, self._start, self._end = found[kind], found.start(kind), found.end()
            self._kind = "|" if found["continued"] else self._text if kind == "sign" else kind
        else:
            self._kind, self._text = "end", ""
        return passed
