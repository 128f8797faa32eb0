"""From a grammar file to a `Format`. Lark reads the file; a mistake is reported with its line."""

import itertools
import json
import re
from pathlib import Path
from typing import Any, NoReturn

from lark import Token, Tree
from lark.exceptions import LarkError
from lark.load_grammar import load_grammar

from proxy.core.errors import FormatError
from proxy.formats.format import Format, Span
from proxy.formats.rules import (
    VALUES,
    CallObject,
    Choice,
    Kind,
    Marker,
    Member,
    Node,
    Repeat,
    Rule,
    Sequence,
    Slot,
    Space,
    Tolerated,
    walk,
)
from proxy.support.files import read_text

_EMPTY = Sequence(())
_Word = tuple[str | Kind, ...]


def read_format(path: Path, imports: Path) -> Format:
    return _Loader(path, read_text(path)).load(imports)


def parse_format(name: str, source: str, imports: Path) -> Format:
    """The format of a grammar that is in no file."""
    return _Loader(Path(f"{name}.lark"), source).load(imports)


def _plain(name: str) -> str:
    """A name without the namespace that Lark gives to what an import brings along."""
    return str(name).rpartition("__")[2]


def _children(tree: Tree[Any]) -> list[Any]:
    return tree.children or [None]


class _Loader:
    def __init__(self, path: Path, source: str) -> None:
        self._path = path
        self._source = source
        self._trees: dict[str, Any] = {}
        self._rules: dict[str, Node] = {}
        self._current = "start"

    def load(self, imports: Path) -> Format:
        self._parse(imports)
        for needed in ("start", "call"):
            if needed not in self._trees:
                self._fail(f"the grammar has no rule named `{needed}`")
        self._rule("start")
        self._check()
        comment = re.match(r"\s*//(.*)", self._source)
        format = Format(
            name=self._path.stem,
            description=comment[1].strip() if comment else "",
            rules=self._rules,
            reasoning=self._span("reasoning", Kind.REASONING),
            text=self._span("text", Kind.TEXT),
            frames=self._strings("frame"),
            quote="".join(self._strings("QUOTE")[:1]),
            item="".join(self._strings("ITEM")[:1]),
            no_call="".join(self._strings("NO_CALL")[:1]),
            code_tool="".join(self._strings("CODE_TOOL")[:1]),
            stops=self._strings("STOP"),
            hints=self._strings("HINT"),
            to_user=self._strings("TO_USER"),
        )
        needs = {Kind.QUOTED_ARGUMENTS: "QUOTE", Kind.CODE: "CODE_TOOL"}
        for kind in format.kinds(Rule("start")) & needs.keys():
            if needs[kind] not in self._trees:
                self._fail(f'{kind.name} needs a definition such as {needs[kind]}: "…"', kind.name)
        return format

    def _runs_on(self) -> bool:
        """Whether the rule `argument` can end with its value."""
        ends: list[Node] = [self._rules["argument"]]
        for node in ends:
            match node:
                case Slot(kind) if kind in VALUES:
                    return True
                case Sequence(items):
                    ends += items[-1:]
                case Choice(options):
                    ends += options
                case Rule(name) if self._rules[name] not in ends:
                    ends.append(self._rules[name])
        return False

    def _parse(self, imports: Path) -> None:
        try:
            grammar, _ = load_grammar(self._source, str(self._path), [str(imports)], False)  # type: ignore[no-untyped-call]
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
        """Raise at the line that holds `word`, or else that defines the rule being read."""
        pattern = rf"(?<!\w){re.escape(word)}(?!\w)" if word else rf"^\W*{self._current}\s*:"
        lines = [
            number
            for number, line in enumerate(self._source.split("\n"), 1)
            if re.search(pattern, re.sub(r'"(\\.|[^"\\])*"|//.*', "", line))
        ]
        raise FormatError(f"{self._path}:{lines[-1 if last else 0] if lines else 1}: {cause}")

    def _rule(self, name: str) -> Node:
        outer, self._current = self._current, name
        node: Node = Rule(name)
        if _plain(name) == "object":
            node = self._object(self._trees[name])
        elif name not in self._rules:
            self._rules[name] = _EMPTY
            self._rules[name] = self._node(self._trees[name])
        self._current = outer
        return node

    def _node(self, tree: Tree[Any]) -> Node:
        first, *others = _children(tree)
        match tree.data:
            case "expansions":
                options = tuple(self._node(child) for child in tree.children)
                return options[0] if len(options) == 1 else Choice(options)
            case "expansion":
                return _framed([self._node(child) for child in tree.children])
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
                return Slot(self._kind(first.name))
        self._fail("only `?`, `*` and `+` can repeat a part")

    def _kind(self, name: str) -> Kind:
        if _plain(name) not in Kind.__members__:
            self._fail(f"unknown terminal {name}; choose from {', '.join(Kind.__members__)}", name)
        return Kind[_plain(name)]

    def _string(self, tree: Tree[Any]) -> str:
        token = tree.children[0]
        if tree.data != "literal" or not isinstance(token, Token) or not token.endswith('"'):
            self._fail("only plain strings can be markers: no patterns, ranges or flags")
        try:
            text: str = json.loads(token, strict=False)
        except ValueError:
            self._fail(f"{token} has an escape that JSON does not")
        return text

    def _words(self, tree: Tree[Any], depth: int = 0) -> list[_Word]:
        """Every spelling of a rule that has few of them, the usual one first."""
        first, *others = _children(tree)
        if depth > 40 or (others and isinstance(others[0], Token) and others[0] != "?"):
            self._fail("this rule must list its spellings: it cannot repeat or nest")
        if tree.data == "value" and isinstance(first, Tree):
            return [(self._string(first),)] if first.data != "expansions" else self._words(first)
        if tree.data == "value":
            defined = self._trees.get(first.name)
            return self._words(defined, depth + 1) if defined else [(self._kind(first.name),)]
        parts = [self._words(c, depth + 1) for c in tree.children if isinstance(c, Tree)]
        if tree.data == "expansion":
            return [sum(choice, ()) for choice in itertools.product(*parts)]
        words = [word for part in parts for word in part]
        return [*words, ()] if tree.data in ("maybe", "expr") else words

    def _spellings(self, name: str) -> list[_Word]:
        outer, self._current = self._current, name
        words = self._words(self._trees[name]) if name in self._trees else []
        self._current = outer
        return words

    def _joined(self, words: list[_Word], name: str) -> tuple[str, ...]:
        if any(isinstance(part, Kind) for word in words for part in word):
            self._fail(f"`{name}` can hold only markers here", name)
        texts = ("".join(map(str, word)) for word in words)
        return tuple(text for text in dict.fromkeys(texts) if text.strip())

    def _strings(self, name: str) -> tuple[str, ...]:
        return self._joined(self._spellings(name), name)

    def _span(self, name: str, kind: Kind) -> Span:
        words = self._spellings(name)
        if any(word.count(kind) != 1 for word in words):
            self._fail(f"`{name}` must hold {kind.name} once", name)
        span = Span(
            self._joined([word[: word.index(kind)] for word in words], name),
            self._joined([word[word.index(kind) + 1 :] for word in words], name),
        )
        if words and kind is Kind.REASONING and not (span.openers and span.closers):
            self._fail("`reasoning` needs a marker before and after REASONING", name)
        return span

    def _object(self, tree: Tree[Any]) -> CallObject:
        words = self._words(tree)
        if words == [(Kind.NAME, Kind.ARGUMENTS)]:
            return CallObject((Member(None, Kind.ARGUMENTS),))
        longest = max(words, key=len)
        keys, values = longest[::2], longest[1::2]
        if len(keys) != len(values) or not {Kind.NAME, Kind.ARGUMENTS} <= set(values):
            self._fail('`object` lists keys and values, such as "name" NAME "arguments" ARGUMENTS')
        return CallObject(
            tuple(
                Member(str(key), value, optional=any(key not in word[::2] for word in words))
                for key, value in zip(keys, values, strict=True)
            )
        )

    def _check(self) -> None:
        for name, body in self._rules.items():
            self._current = name
            self._can_be_empty(body, (name,))
            for node in walk(body, self._rules, set(self._rules)):
                if isinstance(node, Repeat) and self._can_be_empty(node.item, ()):
                    self._fail("a repeated part must not be able to match nothing")
                if isinstance(node, Slot) and node.kind in (Kind.TEXT, Kind.REASONING):
                    self._fail(f"{node.kind.name} belongs in the rule `{node.kind.name.lower()}`")
        self._current = "start"
        if "call" not in self._rules:
            self._fail("`start` never reaches `call`")
        self._current = "call"
        nodes = list(walk(Rule("call"), self._rules))
        kinds = {node.kind for node in nodes if isinstance(node, Slot)}
        if Kind.NAME not in kinds and not any(isinstance(node, CallObject) for node in nodes):
            self._fail("`call` needs a NAME or an `object`")
        if Kind.KEY in kinds or kinds & set(VALUES):
            inner = walk(self._rules.get("argument", _EMPTY), self._rules)
            held = {node.kind for node in inner if isinstance(node, Slot)}
            if Kind.KEY not in held or not held & set(VALUES):
                self._fail("KEY and its value must stand together in a rule named `argument`")
            self._current = "argument"
            if self._runs_on():
                self._fail("a value must be followed by a marker that ends it")

    def _can_be_empty(self, node: Node, entered: tuple[str, ...]) -> bool:
        match node:
            case Rule(name) if name in entered:
                self._fail(f"`{name}` begins with itself; repeat with `*` or `+` instead")
            case Rule(name):
                return self._can_be_empty(self._rules[name], (*entered, name))
            case Sequence(items):
                return all(self._can_be_empty(item, entered) for item in items)
            case Choice(options):
                return True in [self._can_be_empty(option, entered) for option in options]
            case Repeat(item, least):
                return self._can_be_empty(item, entered) or not least
            case Tolerated(item):
                return self._can_be_empty(item, entered)
        return isinstance(node, Space)


def _literal(text: str) -> Node:
    core = text.strip()
    if not core:
        return Space(text)
    before, _, after = text.partition(core)
    parts: tuple[Node, ...] = (Space(before), Marker(core), Space(after))
    return Sequence(tuple(part for part in parts if not isinstance(part, Space) or part.text))


def _framed(parts: list[Node]) -> Node:
    """A sequence in which each raw value has taken the whitespace next to it as its framing."""
    items = [i for part in parts for i in (part.items if isinstance(part, Sequence) else (part,))]
    result: list[Node] = []
    for item in items:
        last = result[-1] if result else None
        if isinstance(item, Slot) and item.kind in VALUES and isinstance(last, Space):
            result[-1] = Slot(item.kind, last.text, item.after)
        elif isinstance(item, Space) and isinstance(last, Slot) and last.kind in VALUES:
            result[-1] = Slot(last.kind, last.before, last.after + item.text)
        else:
            result.append(item)
    return result[0] if len(result) == 1 else Sequence(tuple(result))
