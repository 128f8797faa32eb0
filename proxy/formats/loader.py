"""From a grammar file, built in or the user's own, to a `Format`. A mistake is reported with its line.

Only Lark's loader is used, and none of its parsers. `start` and the rules under it become trees of
nodes. The other rules and definitions, such as `reasoning` and `STOP`, have only a few spellings,
so they are expanded into lists.
"""

import difflib
import itertools
import json
import os
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NoReturn

from lark import Token, Tree
from lark.exceptions import LarkError
from lark.load_grammar import load_grammar

from proxy.core.errors import FormatError
from proxy.formats.format import Enclosure, Format
from proxy.formats.rules import (
    VALUES,
    CallObject,
    Choice,
    Kind,
    Marker,
    Member,
    Node,
    Placeholder,
    Repeat,
    Rule,
    Sequence,
    Space,
    Tolerated,
    walk,
)
from proxy.support.files import read_text

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
GRAMMARS = next(
    path for root in (_PACKAGE, _PACKAGE.parent) if (path := root / "grammars").is_dir()
)
_MAX_DEPTH = 40
"""A rule that is expanded into spellings counts as recursive when its references go deeper."""
_EMPTY = Sequence(())
_Spelling = tuple[str | Kind, ...]
"""One way to write a rule, as a run of literal strings and declared terminals."""


@cache
def builtin_formats() -> dict[str, Format]:
    paths = sorted(GRAMMARS.glob("*.lark"), key=lambda path: path.stem)
    return {path.stem: _read_format(path) for path in paths}


@cache
def drift_format() -> Format:
    """The call syntax that belongs to no family, and that models of any family may drift into."""
    return _read_format(GRAMMARS / "shared" / "drift.lark")


def load_format(name: str | os.PathLike[str]) -> Format:
    """A format by its name, or from a grammar file."""
    formats = builtin_formats()
    if isinstance(name, str) and name in formats:
        return formats[name]
    path = Path(name).expanduser()
    if path.is_file():
        return _user_format(path, path.resolve(), path.stat().st_mtime_ns)
    if path.suffix == ".lark" or len(path.parts) > 1:
        raise FormatError(f"no such grammar file: {path}")
    close = difflib.get_close_matches(str(name).lower(), formats, n=1)
    advice = f"did you mean {close[0]!r}?" if close else "`toolcall-proxy formats` lists them"
    raise FormatError(f"unknown format {str(name)!r}; {advice}")


def format_from_text(name: str, source: str) -> Format:
    """A format from the text of a grammar file that is not on disk."""
    return _Loader(Path(f"{name}.lark"), source).load()


@lru_cache(maxsize=16)
def _user_format(path: Path, _location: Path, _modified: int) -> Format:
    """The unused arguments are part of the cache key, so a file that was edited is loaded again."""
    return _read_format(path)


def _read_format(path: Path) -> Format:
    return _Loader(path, read_text(path)).load()


def _unqualified(name: str) -> str:
    """A name without the namespace that Lark gives to what an import brings along."""
    return str(name).rpartition("__")[2]


def _children(tree: Tree[Any]) -> list[Any]:
    return tree.children or [None]


class _Loader:
    """Converts and checks one grammar file.

    `_trees` holds Lark's tree for each rule and definition, and `_rules` those that have been
    converted so far. `_current` names the rule in hand, so that an error can give its line.
    """

    def __init__(self, path: Path, source: str) -> None:
        self._path = path
        self._source = source
        self._trees: dict[str, Any] = {}
        self._rules: dict[str, Node] = {}
        self._current = "start"

    def load(self) -> Format:
        self._parse()
        for needed in ("start", "call"):
            if needed not in self._trees:
                self._fail(f"the grammar has no rule named `{needed}`")
        self._rule("start")
        self._check_rules()
        self._check_call()
        comment = re.match(r"\s*//(.*)", self._source)
        format = Format(
            name=self._path.stem,
            description=comment[1].strip() if comment else "",
            rules=self._rules,
            reasoning=self._enclosure("reasoning", Kind.REASONING),
            text=self._enclosure("text", Kind.TEXT),
            frames=self._strings("frame"),
            quote="".join(self._strings("QUOTE")[:1]),
            item="".join(self._strings("ITEM")[:1]),
            no_call="".join(self._strings("NO_CALL")[:1]),
            code_tool="".join(self._strings("CODE_TOOL")[:1]),
            stops=self._strings("STOP"),
            hints=self._strings("HINT"),
            to_user=self._strings("TO_USER"),
            encodes_after=self._strings("ENCODES_ARGUMENTS_AFTER"),
        )
        self._check_definitions(format)
        return format

    def _parse(self) -> None:
        try:
            grammar, _ = load_grammar(self._source, str(self._path), [str(GRAMMARS)], False)  # type: ignore[no-untyped-call]
        except OSError as error:
            self._fail(f"cannot import {error.filename}", "%import")
        except LarkError as error:
            message = str(error).strip().splitlines()[0]
            if place := re.search(r" at line (\d+),? col(?:umn)? (\d+)", message):
                cause = message.replace(place[0], "").rstrip(": ")
                raise FormatError(f"{self._path}:{place[1]}: {cause} (column {place[2]})") from None
            name = re.search(r"'(\w+)'", message)
            self._fail(message, name[1] if name else "", last="more than once" in message)
        for name, parameters, tree, _ in grammar.rule_defs:
            if parameters:
                self._fail("rule templates are not supported", name)
            self._trees[str(name)] = tree
        self._trees.update({name: tree for name, (tree, _) in grammar.term_defs if tree})

    def _fail(self, cause: str, word: str | None = None, *, last: bool = False) -> NoReturn:
        """Raises at the first (or `last`) line with `word`, or else at the line of the current rule."""
        pattern = rf"(?<!\w){re.escape(word)}(?!\w)" if word else rf"^\W*{self._current}\s*:"
        lines = [
            number
            for number, line in enumerate(self._source.split("\n"), 1)
            if re.search(pattern, re.sub(r'"(\\.|[^"\\])*"|//.*', "", line))
        ]
        raise FormatError(f"{self._path}:{lines[-1 if last else 0] if lines else 1}: {cause}")

    def _rule(self, name: str) -> Node:
        """The node for a reference to a rule. The rule is converted when it is first met."""
        outer, self._current = self._current, name
        node: Node = Rule(name)
        if _unqualified(name) == "object":
            node = self._object(self._trees[name])
        elif name not in self._rules:
            self._rules[name] = _EMPTY  # a placeholder, since the rule may refer to itself
            self._rules[name] = self._node(self._trees[name])
        self._current = outer
        return node

    def _node(self, tree: Tree[Any]) -> Node:
        """In Lark's trees, "expansions" are alternatives and an "expansion" is a sequence."""
        first, *others = _children(tree)
        match tree.data:
            case "expansions":
                options = tuple(self._node(child) for child in tree.children)
                return options[0] if len(options) == 1 else Choice(options)
            case "expansion":
                return _with_framing([self._node(child) for child in tree.children])
            case "alias":
                return Tolerated(self._node(first), others[0].name.replace("_", "-"))
            case "maybe" | "expr" if not others or others[0] == "?":
                return Choice((self._node(first), _EMPTY))
            case "expr" if others[0] in ("*", "+"):
                return Repeat(self._node(first), int(others[0] == "+"))
            case "value" if isinstance(first, Tree):
                return _literal(self._string(first))
            case "value" if not first.is_term:
                return self._rule(first.name)
            case "value" if first.name in self._trees:
                spellings = tuple(_literal(text) for text in self._strings(first.name))
                return spellings[0] if len(spellings) == 1 else Choice(spellings)
            case "value":
                return Placeholder(self._kind(first.name))
        self._fail("only `?`, `*` and `+` can repeat a part")

    def _kind(self, name: str) -> Kind:
        if _unqualified(name) not in Kind.__members__:
            self._fail(f"unknown terminal {name}; choose from {', '.join(Kind.__members__)}", name)
        return Kind[_unqualified(name)]

    def _string(self, tree: Tree[Any]) -> str:
        token = tree.children[0]
        if tree.data != "literal" or not isinstance(token, Token) or not token.endswith('"'):
            self._fail("only plain strings can be markers: no patterns, ranges or flags")
        try:
            text: str = json.loads(token, strict=False)
        except ValueError:
            self._fail(f"{token} has an escape that JSON does not")
        return text

    def _expand(self, tree: Tree[Any], depth: int = 0) -> list[_Spelling]:
        """Every spelling of a rule that neither repeats nor nests, in the order of its alternatives."""
        first, *others = _children(tree)
        if depth > _MAX_DEPTH or (others and isinstance(others[0], Token) and others[0] != "?"):
            self._fail("this rule must list its spellings: it cannot repeat or nest")
        if tree.data == "value" and isinstance(first, Tree):
            return [(self._string(first),)] if first.data != "expansions" else self._expand(first)
        if tree.data == "value":
            defined = self._trees.get(first.name)
            return self._expand(defined, depth + 1) if defined else [(self._kind(first.name),)]
        parts = [self._expand(c, depth + 1) for c in tree.children if isinstance(c, Tree)]
        if tree.data == "expansion":
            return [sum(choice, ()) for choice in itertools.product(*parts)]
        spellings = [spelling for part in parts for spelling in part]
        return [*spellings, ()] if tree.data in ("maybe", "expr") else spellings

    def _spellings(self, name: str) -> list[_Spelling]:
        outer, self._current = self._current, name
        spellings = self._expand(self._trees[name]) if name in self._trees else []
        self._current = outer
        return spellings

    def _joined(self, spellings: list[_Spelling], name: str) -> tuple[str, ...]:
        """Each spelling as one string, without repeats and without blank ones."""
        if any(isinstance(part, Kind) for spelling in spellings for part in spelling):
            self._fail(f"`{name}` can hold only markers here", name)
        texts = ("".join(map(str, spelling)) for spelling in spellings)
        return tuple(text for text in dict.fromkeys(texts) if text.strip())

    def _strings(self, name: str) -> tuple[str, ...]:
        return self._joined(self._spellings(name), name)

    def _enclosure(self, name: str, kind: Kind) -> Enclosure:
        """The markers before and after `kind` in the rule `name`."""
        spellings = self._spellings(name)
        if any(spelling.count(kind) != 1 for spelling in spellings):
            self._fail(f"`{name}` must hold {kind.name} once", name)
        found = Enclosure(
            self._joined([spelling[: spelling.index(kind)] for spelling in spellings], name),
            self._joined([spelling[spelling.index(kind) + 1 :] for spelling in spellings], name),
        )
        if spellings and kind is Kind.REASONING and not (found.openers and found.closers):
            self._fail("`reasoning` needs a marker before and after REASONING", name)
        return found

    def _object(self, tree: Tree[Any]) -> CallObject:
        """The rule `object`. A member is optional if some spelling of the rule lacks it."""
        spellings = self._expand(tree)
        if spellings == [(Kind.NAME, Kind.ARGUMENTS)]:
            return CallObject((Member(None, Kind.ARGUMENTS),))
        longest = max(spellings, key=len)
        keys, values = longest[::2], longest[1::2]
        if len(keys) != len(values) or not {Kind.NAME, Kind.ARGUMENTS} <= set(values):
            self._fail('`object` lists keys and values, such as "name" NAME "arguments" ARGUMENTS')
        return CallObject(
            tuple(
                Member(
                    str(key),
                    value,
                    optional=any(key not in spelling[::2] for spelling in spellings),
                )
                for key, value in zip(keys, values, strict=True)
            )
        )

    def _check_rules(self) -> None:
        """Refuses what would make the automaton loop, and slots that stand in the wrong rule."""
        for name, body in self._rules.items():
            self._current = name
            self._can_be_empty(body, (name,))
            for node in walk(body, self._rules, set(self._rules)):
                if isinstance(node, Repeat) and self._can_be_empty(node.item, ()):
                    self._fail("a repeated part must not be able to match nothing")
                if isinstance(node, Placeholder) and node.kind in (Kind.TEXT, Kind.REASONING):
                    self._fail(f"{node.kind.name} belongs in the rule `{node.kind.name.lower()}`")

    def _check_call(self) -> None:
        self._current = "start"
        if "call" not in self._rules:
            self._fail("`start` never reaches `call`")
        self._current = "call"
        nodes = list(walk(Rule("call"), self._rules))
        kinds = {node.kind for node in nodes if isinstance(node, Placeholder)}
        if Kind.NAME not in kinds and not any(isinstance(node, CallObject) for node in nodes):
            self._fail("`call` needs a NAME or an `object`")
        if Kind.KEY in kinds or kinds & set(VALUES):
            self._check_argument()

    def _check_argument(self) -> None:
        inner = walk(self._rules.get("argument", _EMPTY), self._rules)
        held = {node.kind for node in inner if isinstance(node, Placeholder)}
        if Kind.KEY not in held or not held & set(VALUES):
            self._fail("KEY and its value must stand together in a rule named `argument`")
        self._current = "argument"
        if self._ends_with_value():
            self._fail("a value must be followed by a marker that ends it")

    def _check_definitions(self, format: Format) -> None:
        needs = {Kind.QUOTED_ARGUMENTS: "QUOTE", Kind.CODE: "CODE_TOOL"}
        for kind in format.kinds(Rule("start")) & needs.keys():
            if needs[kind] not in self._trees:
                self._fail(f'{kind.name} needs a definition such as {needs[kind]}: "…"', kind.name)

    def _ends_with_value(self) -> bool:
        """Whether the rule `argument` can end with its value."""
        ends: list[Node] = [self._rules["argument"]]
        for node in ends:
            match node:
                case Placeholder(kind) if kind in VALUES:
                    return True
                case Sequence(items):
                    ends += items[-1:]
                case Choice(options):
                    ends += options
                case Rule(name) if self._rules[name] not in ends:
                    ends.append(self._rules[name])
        return False

    def _can_be_empty(self, node: Node, entered: tuple[str, ...]) -> bool:
        """Whether `node` can match no text. It also refuses left recursion.

        `entered` are the rules that have been entered without consuming anything.
        """
        match node:
            case Rule(name) if name in entered:
                self._fail(f"`{name}` begins with itself; repeat with `*` or `+` instead")
            case Rule(name):
                return self._can_be_empty(self._rules[name], (*entered, name))
            case Sequence(items):
                return all(self._can_be_empty(item, entered) for item in items)
            case Choice(options):
                # Every option is visited, since each may turn out to be left-recursive.
                return True in [self._can_be_empty(option, entered) for option in options]
            case Repeat(item, least):
                return self._can_be_empty(item, entered) or not least
            case Tolerated(item):
                return self._can_be_empty(item, entered)
        return isinstance(node, Space)


def _literal(text: str) -> Node:
    """A grammar's string as a marker, with the whitespace at its ends as separate nodes."""
    core = text.strip()
    if not core:
        return Space(text)
    before, _, after = text.partition(core)
    parts: tuple[Node, ...] = (Space(before), Marker(core), Space(after))
    return Sequence(tuple(part for part in parts if not isinstance(part, Space) or part.text))


def _with_framing(parts: list[Node]) -> Node:
    """A flat sequence in which the whitespace beside each raw value has moved into the value's slot."""
    items = [i for part in parts for i in (part.items if isinstance(part, Sequence) else (part,))]
    result: list[Node] = []
    for item in items:
        last = result[-1] if result else None
        if isinstance(item, Placeholder) and item.kind in VALUES and isinstance(last, Space):
            result[-1] = Placeholder(item.kind, last.text, item.after)
        elif isinstance(item, Space) and isinstance(last, Placeholder) and last.kind in VALUES:
            result[-1] = Placeholder(last.kind, last.before, last.after + item.text)
        else:
            result.append(item)
    return result[0] if len(result) == 1 else Sequence(tuple(result))
