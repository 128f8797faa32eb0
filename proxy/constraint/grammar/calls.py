"""A format's rules, with NAME, KEY and the values filled in for one call to one tool."""

import json

from proxy.constraint.grammar.lark import NOTHING, LarkBuilder, one_of, quoted
from proxy.constraint.grammar.tags import TagRules, marker
from proxy.constraint.grammar.values import Spelling, ValueRules
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.rules import (
    ARGUMENT_LISTS,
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
)

_WORDS = {
    Kind.ID: "/[A-Za-z0-9_-]{1,64}/",
    Kind.INDEX: "/[0-9]{1,6}/",
    Kind.ORDINAL: "/[0-9]{1,6}/",
    Kind.TYPE: r"/[a-z][A-Za-z0-9_\[\]|, ]{0,63}/",
}
"""Terminals for the slots whose text does not depend on the tools."""


class CallRules:
    """Writes the rule for a block that has one call to the tool. It lives on its builder's thread."""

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
                return marker(self._lark, text)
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
                tags = TagRules(format, self._values, lambda part: self._write(part) or NOTHING)
                return tags.arguments(self._tool.schema)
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
        objects = [option for name, option in values.alternatives(schema) if name == "object"]
        ways = (
            f"({values.members(schema.at(option), spelling, keywords=spelling.python)})"
            for option in objects or [{}]
        )
        return lark.rule(f"{marker(lark, opener)} {one_of(ways)} {quoted(closer)}")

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
        members = f" {marker(lark, ',')} ".join(pairs)
        return f"({marker(lark, '{')} {members} {marker(lark, '}')})"


def _allows_space(before: Node | None) -> bool:
    """Whether whitespace may follow this node: it may after `<invoke>`, but not after `name="`."""
    if isinstance(before, Marker):
        return before.text[-1] in ">[]"
    return before is None or isinstance(before, Space)
