"""A format's rules, with NAME, KEY and the values filled in for one call to one tool.

Arguments are either one list of literals, or tags. In `<parameter=city>Paris</parameter>` the value has
no quotes or escapes. Only the closing marker says where it ends, so a value and its closer are always
written together.
"""

import json
import string
from functools import cached_property

from proxy.constraint.grammar.lark import NOTHING, LarkBuilder, one_of, quoted
from proxy.constraint.grammar.values import Spelling, ValueRules, raw_text
from proxy.core.schema import TYPES, Schema
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.rules import (
    ARGUMENT_LISTS,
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
)

_WORDS = {
    Kind.ID: "/[A-Za-z0-9_-]{1,64}/",
    Kind.INDEX: "/[0-9]{1,6}/",
    Kind.ORDINAL: "/[0-9]{1,6}/",
    Kind.TYPE: r"/[a-z][A-Za-z0-9_\[\]|, ]{0,63}/",
}
"""Terminals for the slots whose text does not depend on the tools."""
_Items = tuple[Node, ...]
_LITERAL = Spelling(python=True)
"""A value between tags that is not a string may be in JSON or in Python's spelling."""


class CallRules:
    """Writes the rule for a block that has one call to the tool."""

    def __init__(self, lark: LarkBuilder, format: Format, tool: Tool) -> None:
        self._lark = lark
        self._format = format
        self._tool = tool
        self._values = ValueRules(lark)

    def block(self) -> str:
        return self._write(Rule("start")) or NOTHING

    def _write(self, node: Node) -> str | None:
        """The grammar text for a node of the format, or None if it cannot be written."""
        format = self._format
        match node:
            case Marker(text):
                return self._marker(text)
            case Space():
                return NOTHING
            case Sequence(items):
                return self._sequence(items)
            case Choice(options):
                return self._choice(options)
            case Repeat(item) if format.contains(item, "call"):
                return self._write(item)
            case Rule(name) if name != "argument":
                return self._write(format.rules[name])
            case Repeat() | Rule() if format.contains(node, "argument"):
                return self._values.shared("arguments", self._tool.schema, self._tagged_arguments)
            case Repeat(item, least):
                return (once := self._write(item)) and f"({once}){'+' if least else '*'}"
            case CallObject():
                return self._object(node)
            case Placeholder(kind):
                return self._slot(kind, spaced=True)
        return None

    def _choice(self, options: tuple[Node, ...]) -> str | None:
        format = self._format
        kept = [option for option in options if format.contains(option, "call")] or list(options)
        if any(format.contains(option, "argument") for option in options):
            # The schema says whether the arguments may be empty, so the format's empty option goes.
            kept = [o for o in kept if not isinstance(o, Sequence) or o.items]
        if self._tool.schema.requires_keys:
            kept = [o for o in kept if self._has_arguments(o)] or kept
        ways = [way for option in kept if (way := self._write(option))]
        return one_of(ways) if ways else None

    def _has_arguments(self, node: Node) -> bool:
        parts = self._format.nodes(node)
        kinds = self._format.kinds(node) & {*ARGUMENT_LISTS, Kind.KEY, Kind.CODE}
        return bool(kinds) or any(isinstance(part, CallObject) for part in parts)

    def _sequence(self, items: tuple[Node, ...]) -> str | None:
        parts, after_call = [], False
        for index, item in enumerate(items):
            has_call = self._format.contains(item, "call")
            if isinstance(item, Placeholder):
                spaced = _allows_space(items[index - 1] if index else None)
                parts.append(self._slot(item.kind, spaced=spaced))
            elif not (has_call and after_call):
                parts.append(self._write(item))
            after_call |= has_call
        if None in parts:
            return None
        return f"({' '.join(part for part in parts if part and part != NOTHING) or NOTHING})"

    def _slot(self, kind: Kind, *, spaced: bool) -> str | None:
        """With `spaced`, whitespace may come before a name or a word."""
        lark, name = self._lark, self._tool.name
        if word := quoted(name) if kind in (Kind.NAME, Kind.RECIPIENT) else _WORDS.get(kind):
            return lark.terminal(f"{lark.space}? {word}" if spaced else word)
        if kind is Kind.CODE:
            return lark.terminal("/(?s:.+)/") if name == self._format.code_tool else None
        return self._argument_list(kind)

    def _argument_list(self, kind: Kind) -> str:
        """All the arguments as one object in braces, or as Python's keywords in parentheses."""
        lark, schema, values = self._lark, self._tool.schema, self._values
        spelling = Spelling(
            kind is Kind.PYTHON_ARGUMENTS, self._format.quote * (kind is Kind.QUOTED_ARGUMENTS)
        )
        opener, closer = "()" if spelling.python else "{}"
        ways = (
            f"({values.members(each, spelling, keywords=spelling.python)})"
            for each in values.objects(schema)
        )
        return lark.rule(f"{self._marker(opener)} {one_of(ways)} {quoted(closer)}")

    def _object(self, node: CallObject) -> str:
        """A call that is one JSON object, such as `{"name": ..., "arguments": ...}`."""
        lark, space, name = self._lark, f"{self._lark.space}?", self._tool.name

        def text(value: str) -> str:
            return lark.terminal(f"{space} {quoted(json.dumps(value, ensure_ascii=False))}")

        def pair(member: Member) -> str:
            value = member.value
            if value is Kind.ARGUMENTS:
                written = self._argument_list(value)
            elif value is Kind.NAME or isinstance(value, str):
                written = text(value if isinstance(value, str) else name)
            else:
                written = lark.terminal(f'{space} "\\"" {_WORDS[Kind.ID]} "\\""')
            return f"""{text(member.key or name)} {lark.terminal(f'{space} ":"')} {written}"""

        pairs = (pair(member) for member in node.members if not member.optional)
        members = f" {self._marker(',')} ".join(pairs)
        return f"({self._marker('{')} {members} {self._marker('}')})"

    def _marker(self, text: str) -> str:
        """A terminal for a marker, with optional whitespace before it.

        A marker that ends a name or a key, as `>` does in `<function=find>`, must follow it directly.
        """
        lark = self._lark
        ends_word = text[0] in '>":.' and not text.startswith((">>", "::"))
        return lark.terminal(
            lark.marker(text) if ends_word else f"{lark.space}? {lark.marker(text)}"
        )

    def _tagged_arguments(self, schema: Schema) -> str:
        return one_of(map(self._members, self._values.objects(schema)))

    def _members(self, schema: Schema) -> str:
        """The members of one object alternative, each as the format's rule `argument`."""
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
            written = self._tag((self._format.rules["argument"],), key, schema, ())
            # If the format cannot write any of the schema's values, the key takes any value.
            return written or self._argument(key, Schema())

        return self._values.shared(("argument", key), schema, body)

    def _tag(self, items: _Items, key: str, schema: Schema, rivals: _Items) -> str | None:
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
                return self._tag((*inner, *rest), key, schema, rivals)
            case Rule(name) if name != "argument":
                return self._tag((self._format.rules[name], *rest), key, schema, rivals)
            case Choice(options) if self._format.kinds(head) & {*VALUES, Kind.KEY}:
                ways = [self._tag((option, *rest), key, schema, options) for option in options]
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
                written = self._write(head) or NOTHING
        following = self._tag(rest, key, schema, ())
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
        following = self._tag(after, key, schema, ())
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
                closing = one_of(self._marker(closer) for closer in closers)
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


def _allows_space(before: Node | None) -> bool:
    """Whether whitespace may follow this node: it may after `<invoke>`, but not after `name="`."""
    if isinstance(before, Marker):
        return before.text[-1] in ">[]"
    return before is None or isinstance(before, Space)
