"""Arguments written as tags: the rule `argument`, filled in for each key of a schema."""

import string
from collections.abc import Callable
from functools import cached_property

from proxy.constraint.grammar.free_form import input_rule, letters
from proxy.constraint.grammar.lark import ANYTHING, Lark, one_of, quoted
from proxy.constraint.grammar.patterns import raw_text, relax_all
from proxy.constraint.grammar.values import Spelling, Values
from proxy.core.schema import TYPES, Schema
from proxy.formats import Format
from proxy.formats.rules import (
    VALUES,
    Choice,
    Kind,
    Marker,
    Node,
    Repeat,
    Rule,
    Sequence,
    Slot,
    Space,
    Tolerated,
)

_Items = tuple[Node, ...]
_LITERAL = Spelling(python=True)


def marker(lark: Lark, text: str) -> str:
    """A marker with the whitespace before it, unless it clings to the word that it ends."""
    clings = text[0] in '>":.' and not text.startswith((">>", "::"))
    return lark.terminal(lark.marker(text) if clings else f"{lark.space}? {lark.marker(text)}")


class Tags:
    def __init__(self, format: Format, values: Values, fixed: Callable[[Node], str]) -> None:
        """`fixed` gives the rule for a part that does not depend on the schema."""
        self._format = format
        self._values = values
        self._lark = values.lark
        self._fixed = fixed

    def arguments(self, schema: Schema, path: str) -> str:
        def body(schema: Schema) -> str:
            found = [o for kind, o in self._values.alternatives(schema, path) if kind == "object"]
            return one_of(self._members(schema.at(option), path) for option in found or [{}])

        return self._values.shared("arguments", schema, path, body)

    def _members(self, schema: Schema, path: str) -> str:
        found = self._values.properties(schema, path)
        rules = []
        for member in found:
            key = (
                self._values.other_key(schema, member, self._other_key)
                if member.key is None
                else quoted(member.key)
            )
            rules.append(self._argument(self._lark.terminal(key), member.schema, member.path))
        return self._values.any_order(found, rules, "")

    @cached_property
    def _other_key(self) -> str:
        """Any text on one line, without the characters with which a marker after it could begin."""
        nodes = self._format.nodes(Rule("argument"))
        initials = {node.text[0] for node in nodes if isinstance(node, Marker)} | set('<>"')
        ends = "".join(rf"\x{ord(c):02x}" for c in sorted(initials) if c in string.punctuation)
        closing = r"\x2f" * bool(self._format.item)  # where a key is the tag's own name
        return rf"/[^ {closing}{ends}\x00-\x1f\x7f][^{ends}\x00-\x1f\x7f]{{0,127}}/"

    def _argument(self, key: str, schema: Schema, path: str) -> str:
        def body(schema: Schema) -> str:
            written = self._write((self._format.rules["argument"],), key, schema, path, ())
            return written or self._argument(key, Schema(), path)

        return self._values.shared(("argument", key), schema, path, body)

    def _write(
        self, items: _Items, key: str, schema: Schema, path: str, rivals: _Items
    ) -> str | None:
        """None if this way of writing an argument cannot hold the schema's values."""
        if not items:
            return ""
        head, rest = items[0], items[1:]
        written: str | None
        match head:
            case Sequence(inner):
                return self._write((*inner, *rest), key, schema, path, rivals)
            case Rule(name) if name != "argument":
                return self._write((self._format.rules[name], *rest), key, schema, path, rivals)
            case Choice(options) if self._format.kinds(head) & {*VALUES, Kind.KEY}:
                ways = [
                    self._write((option, *rest), key, schema, path, options) for option in options
                ]
                return one_of(filter(None, ways)) if any(ways) else None
            case Tolerated():
                return None
            case Slot(kind) if kind in VALUES:
                return self._value(head, rest, key, schema, path, rivals)
            case Slot(Kind.KEY | Kind.END_KEY):
                written = key
            case Repeat() if self._format.contains(head, "argument"):
                written = self._nested(schema, path)
            case _:
                written = self._fixed(head)
        following = self._write(rest, key, schema, path, ())
        return None if written is None or following is None else f"{written} {following}"

    def _nested(self, schema: Schema, path: str) -> str | None:
        item = self._lark.terminal(quoted(self._format.item))
        ways = [
            self._members(schema.at(option), path)
            if kind == "object"
            else self._values.items(
                schema.at(option), path, lambda s, p: self._argument(item, s, p), ""
            )
            for kind, option in self._values.alternatives(schema, path)
            if kind in ("object", "array") and "enum" not in option
        ]
        return one_of(ways) if ways else None

    def _value(
        self, slot: Slot, rest: _Items, key: str, schema: Schema, path: str, rivals: _Items
    ) -> str | None:
        """The value and its closer, which belong together: only the closer says where text ends."""
        lark, values = self._lark, self._values
        openings = self._first(rest)
        closers, after = [text for text, _ in openings], openings[0][1] if openings else ()
        following = self._write(after, key, schema, path, ())
        if not closers or following is None:
            return None
        found = list(values.alternatives(schema, path))
        strings = [option for kind, option in found if kind == "string"]
        ends = sorted({*self._format.tags, *closers})
        texts = [self._text(o, path, ends) for o in strings if slot.kind is not Kind.JSON_VALUE]
        all_json = not self._format.kinds(Rule("argument")) & {Kind.RAW_VALUE, Kind.STRING_VALUE}
        kinds = {kind for kind, _ in found if all_json or kind != "string"}
        others = tuple(kind for kind in TYPES if kind in kinds)
        if slot.kind is not Kind.STRING_VALUE and any("enum" not in o for o in strings if texts):
            # A number or null begins as such a string could, and the lexer cannot try both.
            if {"array", "object"} & set(others) and None not in texts:
                relax_all(strings, values.relaxer(path))
                texts.append(None)
            scalars = [(k, o) for k, o in found if k in others and k not in ("array", "object")]
            texts += [values.plain_scalars(k, o, path) for k, o in scalars if None not in texts]
            others = ()
        ways = []
        if values.free_form and texts:
            rule = input_rule(lark, values.free_form, escaped=False)
            closing = one_of(letters(lark, slot.after + closer) for closer in closers)
            ways.append(f"{quoted(slot.before)} {rule} {closing}")
        elif None in texts:
            ways.append(self._free_text(closers, after, rivals))
        else:
            for text in texts:
                closing = f"{quoted(slot.after)} {one_of(map(lark.marker, closers))}"
                ways.append(f"{quoted(slot.before)} {lark.terminal(f'{text} {closing}')}")
            if others and slot.kind is not Kind.STRING_VALUE:
                space = quoted(slot.before) if texts else f"{lark.space}?"
                closing = one_of(marker(lark, closer) for closer in closers)
                ways.append(f"{space} {values.value(schema, _LITERAL, path, others)} {closing}")
        return f"{one_of(ways)} {following}" if ways else None

    def _text(self, option: dict[str, object], path: str, ends: list[str]) -> str | None:
        if isinstance(listed := option.get("enum"), list):
            return one_of(map(quoted, listed))
        return raw_text(option, self._values.relaxer(path), self._lark, ends)

    def _free_text(self, closers: list[str], after: _Items, rivals: _Items) -> str:
        """Text up to a closer. As for the parser, a closer that no tag follows is part of the text."""
        lark = self._lark
        closer = one_of(map(lark.spelled, closers))
        text = f"{ANYTHING} {closer}"

        nested = [text for rival in rivals for text, _ in self._first((rival,))]
        first = lark.until(closers, nested)
        if self._format.kinds(Sequence(after)) or lark.closed:
            return first
        tagged = f"/\\s*/ {one_of(map(lark.spelled, sorted(self._format.tags)))} {ANYTHING}"
        more = lark.shortest(f"(({text}) & ~({tagged})) | /\\s*/ {closer}")
        return f"{first} {more}*"

    def _first(self, items: _Items) -> list[tuple[str, _Items]]:
        """The markers with which `items` can begin, each with what follows it."""
        head, rest = (items[0], items[1:]) if items else (None, ())
        match head:
            case Marker(text):
                return [(text, rest)]
            case Space():
                return self._first(rest)
            case Sequence(inner):
                return self._first((*inner, *rest))
            case Choice(options):
                return [found for option in options for found in self._first((option, *rest))]
            case Repeat(item):
                return self._first((item, *rest))
            case Rule(name):
                return self._first((self._format.rules[name], *rest))
        return []
