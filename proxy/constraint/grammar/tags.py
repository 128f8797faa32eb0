"""Arguments written as tags: the format's rule `argument`, filled in for each key of a schema.

In `<parameter=city>Paris</parameter>` the value has no quotes or escapes. Only the closing marker says
where it ends, so a value and its closer are always written together.
"""

import string
from collections.abc import Callable
from functools import cached_property

from proxy.constraint.grammar.lark import LarkBuilder, one_of, quoted
from proxy.constraint.grammar.patterns import raw_text
from proxy.constraint.grammar.values import Spelling, ValueRules
from proxy.core.schema import TYPES, Schema
from proxy.formats import Format
from proxy.formats.rules import (
    VALUES,
    Choice,
    Kind,
    Marker,
    Node,
    Placeholder,
    Repeat,
    Rule,
    Sequence,
    Space,
    Tolerated,
)

_Items = tuple[Node, ...]
_LITERAL = Spelling(python=True)
"""A value between tags that is not a string may be in JSON or in Python's spelling."""


def marker(lark: LarkBuilder, text: str) -> str:
    """A terminal for a marker, with optional whitespace before it.

    A marker that ends a name or a key, as `>` does in `<function=find>`, must follow it directly.
    """
    ends_word = text[0] in '>":.' and not text.startswith((">>", "::"))
    return lark.terminal(lark.marker(text) if ends_word else f"{lark.space}? {lark.marker(text)}")


class TagRules:
    """Writes the rules for one tool's arguments. Its builder and its `values` keep all the state."""

    def __init__(self, format: Format, values: ValueRules, fixed: Callable[[Node], str]) -> None:
        """`fixed` gives the rule for a part that does not depend on the schema."""
        self._format = format
        self._values = values
        self._lark = values.lark
        self._fixed = fixed

    def arguments(self, schema: Schema) -> str:
        def body(schema: Schema) -> str:
            found = [o for kind, o in self._values.alternatives(schema) if kind == "object"]
            return one_of(self._members(schema.at(option)) for option in found or [{}])

        return self._values.shared("arguments", schema, body)

    def _members(self, schema: Schema) -> str:
        found = self._values.properties(schema)
        rules = []
        for member in found:
            key = (
                self._values.other_key(schema, self._other_key)
                if member.key is None
                else quoted(member.key)
            )
            rules.append(self._argument(self._lark.terminal(key), member.schema))
        return self._values.any_order(found, rules, "")

    @cached_property
    def _other_key(self) -> str:
        """An undeclared key: text on one line, without punctuation that could begin the next marker."""
        nodes = self._format.nodes(Rule("argument"))
        initials = {node.text[0] for node in nodes if isinstance(node, Marker)} | set('<>"')
        ends = "".join(rf"\x{ord(c):02x}" for c in sorted(initials) if c in string.punctuation)
        # A key that names its tag cannot begin with `/`.
        closing = r"\x2f" * bool(self._format.item)
        return rf"/[^ {closing}{ends}\x00-\x1f\x7f][^{ends}\x00-\x1f\x7f]{{0,127}}/"

    def _argument(self, key: str, schema: Schema) -> str:
        def body(schema: Schema) -> str:
            written = self._write((self._format.rules["argument"],), key, schema, ())
            # If the format cannot write any of the schema's values, the key takes any value.
            return written or self._argument(key, Schema())

        return self._values.shared(("argument", key), schema, body)

    def _write(self, items: _Items, key: str, schema: Schema, rivals: _Items) -> str | None:
        """The grammar text for `items`, or None if they cannot express any of the schema's values.

        `items` is what remains of the rule `argument`. Groups and rules are expanded in place, so that
        a value always sees the closer that follows it. If `items` begins with an option of a choice,
        `rivals` has all the options of that choice.
        """
        if not items:
            return ""
        head, rest = items[0], items[1:]
        written: str | None
        match head:
            case Sequence(inner):
                return self._write((*inner, *rest), key, schema, rivals)
            case Rule(name) if name != "argument":
                return self._write((self._format.rules[name], *rest), key, schema, rivals)
            case Choice(options) if self._format.kinds(head) & {*VALUES, Kind.KEY}:
                ways = [self._write((option, *rest), key, schema, options) for option in options]
                return one_of(filter(None, ways)) if any(ways) else None
            case Tolerated():
                return None
            case Placeholder(kind) if kind in VALUES:
                return self._value(head, rest, key, schema, rivals)
            case Placeholder(Kind.KEY | Kind.END_KEY):
                written = key
            case Repeat() if self._format.contains(head, "argument"):
                written = self._nested(schema)
            case _:
                written = self._fixed(head)
        following = self._write(rest, key, schema, ())
        return None if written is None or following is None else f"{written} {following}"

    def _nested(self, schema: Schema) -> str | None:
        """An object or an array as tags inside a tag. An array's items have the format's `item` key."""
        item = self._lark.terminal(quoted(self._format.item))
        ways = [
            self._members(schema.at(option))
            if kind == "object"
            else self._values.items(schema.at(option), lambda each: self._argument(item, each), "")
            for kind, option in self._values.alternatives(schema)
            if kind in ("object", "array") and "enum" not in option
        ]
        return one_of(ways) if ways else None

    def _value(
        self, slot: Placeholder, rest: _Items, key: str, schema: Schema, rivals: _Items
    ) -> str | None:
        """The value in `slot`, its closer, and the rest of the argument."""
        openings = self._first_markers(rest)
        closers, after = [text for text, _ in openings], openings[0][1] if openings else ()
        following = self._write(after, key, schema, ())
        if not closers or following is None:
            return None
        texts, literal_kinds = self._value_forms(slot, schema, closers)
        if None in texts:
            nested = [text for rival in rivals for text, _ in self._first_markers((rival,))]
            ways = [self._lark.until(closers, nested)]
        else:
            ways = [
                self._text_and_closer(text, slot, closers) for text in texts if text is not None
            ]
            if literal_kinds and slot.kind is not Kind.STRING_VALUE:
                space = quoted(slot.before) if texts else f"{self._lark.space}?"
                closing = one_of(marker(self._lark, closer) for closer in closers)
                literal = self._values.value(schema, _LITERAL, literal_kinds)
                ways.append(f"{space} {literal} {closing}")
        return f"{one_of(ways)} {following}" if ways else None

    def _value_forms(
        self, slot: Placeholder, schema: Schema, closers: list[str]
    ) -> tuple[list[str | None], tuple[str, ...]]:
        """The terminals for the values that are bare text, and the types that are written as literals.

        None among the terminals stands for any text at all.
        """
        values = self._values
        found = list(values.alternatives(schema))
        strings = [option for kind, option in found if kind == "string"]
        ends = sorted({*self._format.tags, *closers})
        texts = [self._text(o, ends) for o in strings if slot.kind is not Kind.JSON_VALUE]
        all_json = not self._format.kinds(Rule("argument")) & {Kind.RAW_VALUE, Kind.STRING_VALUE}
        kinds = {kind for kind, _ in found if all_json or kind != "string"}
        literal_kinds = tuple(kind for kind in TYPES if kind in kinds)
        if slot.kind is Kind.STRING_VALUE or not texts or all("enum" in o for o in strings):
            return texts, literal_kinds
        # A literal such as `7` or `null` begins as the string could, and the lexer cannot follow both.
        # So scalars become terminals like the string's. An array or an object cannot be a terminal,
        # and if one is allowed, any text is.
        if {"array", "object"} & kinds and None not in texts:
            texts.append(None)
        if None not in texts:
            scalars = [(k, o) for k, o in found if k in literal_kinds]
            texts += [values.scalar_terminal(k, o) for k, o in scalars]
        return texts, ()

    def _text_and_closer(self, text: str, slot: Placeholder, closers: list[str]) -> str:
        closing = f"{quoted(slot.after)} {one_of(map(self._lark.marker, closers))}"
        return f"{quoted(slot.before)} {self._lark.terminal(f'{text} {closing}')}"

    def _text(self, option: dict[str, object], ends: list[str]) -> str | None:
        """A terminal for one alternative of type string, or None if any text will do."""
        if isinstance(listed := option.get("enum"), list):
            return one_of(map(quoted, listed))
        return raw_text(option, self._lark, ends)

    def _first_markers(self, items: _Items) -> list[tuple[str, _Items]]:
        """The markers with which `items` can begin, each with what follows it."""
        head, rest = (items[0], items[1:]) if items else (None, ())
        match head:
            case Marker(text):
                return [(text, rest)]
            case Space():
                return self._first_markers(rest)
            case Sequence(inner):
                return self._first_markers((*inner, *rest))
            case Choice(options):
                return [
                    found for option in options for found in self._first_markers((option, *rest))
                ]
            case Repeat(item):
                return self._first_markers((item, *rest))
            case Rule(name):
                return self._first_markers((self._format.rules[name], *rest))
        return []
