"""A format's rules, with NAME, KEY and the values filled in from the request's tools."""

import json
from dataclasses import dataclass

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
    Repeat,
    Rule,
    Sequence,
    Slot,
    Space,
)

_WORDS = {
    Kind.ID: "/[A-Za-z0-9_-]{1,64}/",
    Kind.INDEX: "/[0-9]{1,6}/",
    Kind.ORDINAL: "/[0-9]{1,6}/",
    Kind.TYPE: r"/[a-z][A-Za-z0-9_\[\]|, ]{0,63}/",
}
"""Terminals for the slots whose text does not depend on the tools."""
ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class _Callee:
    """The tool whose call is being written. It has several `names` if it stands for lazy tools."""

    tool: Tool
    values: ValueRules
    names: tuple[str, ...]


class CallRules:
    """Writes a rule for a call to each tool, and the rule for a block of such calls.

    It walks the format's rule `call` once for each tool. `_calls` has the results, without the tools
    that the format cannot call, and `_call_rule` is the choice among them that stands for `call` in a
    block. An instance lives on its builder's thread.
    """

    def __init__(
        self,
        lark: LarkBuilder,
        format: Format,
        tools: tuple[Tool, ...],
        *,
        single: bool,
        names_only: tuple[str, ...] = (),
    ) -> None:
        """The tools in `names_only` share one rule, in which they take any arguments."""
        self._lark = lark
        self._format = format
        self._names = (*(tool.name for tool in tools), *names_only)
        self._single = single
        rules = [self._call(tool) for tool in tools]
        if names_only:
            name = format.code_tool if format.code_tool in names_only else names_only[0]
            rules.append(self._call(Tool(name, "", ANY_OBJECT), names_only))
        self._calls = [rule for rule in rules if rule]
        self._call_rule = lark.rule(one_of(self._calls))

    def block(self, *, may_be_empty: bool) -> str:
        """One block of calls. If it `may_be_empty`, the format's way to say "no call" is allowed too."""
        if may_be_empty and self._format.no_call:
            none = self._call(Tool(self._format.no_call, "", _NO_PARAMETERS))
            self._call_rule = self._lark.rule(one_of([*self._calls, none or NOTHING]))
        return f"{self._write(Rule('start'), None, needed=not may_be_empty)}"

    def _call(self, tool: Tool, names: tuple[str, ...] = ()) -> str | None:
        values = ValueRules(
            self._lark,
            f"tool {tool.name!r}",
            tool.grammar if self._lark.tokenizer else None,
        )
        callee = _Callee(tool, values, names or (tool.name,))
        written = self._write(self._format.rules["call"], callee)
        return self._lark.rule(written) if written else None

    def _write(self, node: Node, callee: _Callee | None, *, needed: bool = False) -> str | None:
        """The grammar text for a node of the format, or None if it cannot be written.

        Outside a call there is no `callee`. With `needed`, the text must contain at least one call.
        """
        format = self._format
        match node:
            case Marker(text):
                return marker(self._lark, text)
            case Space():
                return NOTHING
            case Sequence(items):
                return self._sequence(items, callee, needed=needed)
            case Choice(options):
                return self._choice(options, callee, needed=needed)
            case Repeat() | Rule("argument") if callee and format.contains(node, "argument"):
                return self._lark.free_arguments() or self._tagged_arguments(callee)
            case Repeat():
                return self._repeat(node, callee, needed=needed)
            case Rule("call"):
                return self._call_rule
            case Rule(name):
                return self._write(format.rules[name], callee, needed=needed)
            case CallObject() if callee:
                return self._object(node, callee)
            case Slot(kind):
                return self._slot(kind, callee, spaced=True)
        return None

    def _choice(
        self, options: tuple[Node, ...], callee: _Callee | None, *, needed: bool
    ) -> str | None:
        format = self._format
        kept = [o for o in options if not needed or format.contains(o, "call")]
        if callee and any(format.contains(option, "argument") for option in options):
            # The schema says whether the arguments may be empty, so the format's empty option goes.
            kept = [o for o in kept if not isinstance(o, Sequence) or o.items]
        if callee and callee.tool.schema.requires_keys:
            kept = [o for o in kept if self._has_arguments(o)] or kept
        ways = [way for o in kept if (way := self._write(o, callee, needed=needed))]
        return one_of(ways) if ways else None

    def _repeat(self, node: Repeat, callee: _Callee | None, *, needed: bool) -> str | None:
        once = self._write(node.item, callee, needed=needed)
        at_least_once = node.least or needed
        if self._single and self._format.contains(node.item, "call"):
            return once and f"({once})" + "?" * (not at_least_once)
        repeated = once and f"({once})" + ("+" if at_least_once else "*")
        if repeated and not self._lark.closed and _begins_with_comma(node.item):
            # A trailing comma is allowed. Masking the `]` of `[f(), ]` would force a second call.
            return f"({repeated} {marker(self._lark, ',')}?)"
        return repeated

    def _tagged_arguments(self, callee: _Callee) -> str:
        tags = TagRules(
            self._format, callee.values, lambda part: self._write(part, callee) or NOTHING
        )
        return tags.arguments(callee.tool.schema, "$")

    def _has_arguments(self, node: Node) -> bool:
        parts = self._format.nodes(node)
        kinds = self._format.kinds(node) & {*ARGUMENT_LISTS, Kind.KEY, Kind.CODE}
        return bool(kinds) or any(isinstance(part, CallObject) for part in parts)

    def _sequence(
        self, items: tuple[Node, ...], callee: _Callee | None, *, needed: bool
    ) -> str | None:
        parts, after_call = [], False
        for index, item in enumerate(items):
            has_call = self._format.contains(item, "call")
            if has_call and after_call and self._single:
                continue
            if isinstance(item, Slot):
                spaced = _allows_space(items[index - 1] if index else None)
                parts.append(self._slot(item.kind, callee, spaced=spaced))
            else:
                is_first_call = has_call and not after_call
                parts.append(self._write(item, callee, needed=needed and is_first_call))
            after_call |= has_call
        if None in parts:
            return None
        return f"({' '.join(part for part in parts if part and part != NOTHING) or NOTHING})"

    def _slot(self, kind: Kind, callee: _Callee | None, *, spaced: bool) -> str | None:
        """With `spaced`, whitespace may come before a name or a word."""
        lark, space = self._lark, f"{self._lark.space}?"
        if kind in (Kind.NAME, Kind.RECIPIENT):
            names = one_of(map(quoted, callee.names if callee else self._names))
            return lark.terminal(f"{space} {names}" if spaced else names)
        if kind in _WORDS:
            return lark.terminal(f"{space} {_WORDS[kind]}" if spaced else _WORDS[kind])
        if callee is None:
            return None
        if kind is Kind.CODE:
            is_code_tool = callee.tool.name == self._format.code_tool
            return lark.terminal("/(?s:.+)/") if is_code_tool else None
        return self._argument_list(kind, callee)

    def _argument_list(self, kind: Kind, callee: _Callee) -> str:
        """All the arguments as one object in braces, or as Python's keywords in parentheses."""
        lark, tool, values = self._lark, callee.tool, callee.values
        spelling = Spelling(
            kind is Kind.PYTHON_ARGUMENTS, self._format.quote * (kind is Kind.QUOTED_ARGUMENTS)
        )
        opener, closer = "()" if spelling.python else "{}"
        if free := lark.free_arguments():
            return lark.rule(f"{marker(lark, opener)} {free} {quoted(closer)}")
        objects = [
            option for name, option in values.alternatives(tool.schema, "$") if name == "object"
        ]
        ways = (
            values.members(tool.schema.at(o), spelling, "$", keywords=spelling.python)
            for o in objects or [{}]
        )
        return lark.rule(
            f"{marker(lark, opener)} {one_of(f'({way})' for way in ways)} {quoted(closer)}"
        )

    def _object(self, node: CallObject, callee: _Callee) -> str:
        """A call that is one JSON object, such as `{"name": ..., "arguments": ...}`."""
        lark, space = self._lark, f"{self._lark.space}?"
        arguments = self._argument_list(Kind.ARGUMENTS, callee)

        def text(*values: str) -> str:
            spellings = (quoted(json.dumps(value, ensure_ascii=False)) for value in values)
            return lark.terminal(f"{space} {one_of(spellings)}")

        name = text(*callee.names)

        def pair(member: Member) -> str:
            value = member.value
            if value is Kind.ARGUMENTS:
                written = arguments
            elif value is Kind.NAME or isinstance(value, str):
                written = text(value) if isinstance(value, str) else name
            else:
                written = lark.terminal(f'{space} "\\"" {_WORDS[Kind.ID]} "\\""')
            key = text(member.key) if member.key else name
            return f"""{key} {lark.terminal(f'{space} ":"')} {written}"""

        def joined(members: list[Member]) -> str:
            # An optional member brings its own comma: after it until a required one has come.
            comma, parts, begun = marker(lark, ","), [], False
            for member in members:
                part = (
                    f"{comma} {pair(member)}"
                    if begun
                    else f"{pair(member)} {comma * member.optional}"
                )
                parts.append(f"({part})" + "?" * member.optional)
                begun |= not member.optional
            return f"({' '.join(parts)})"

        orders = self._member_orders(node, callee.tool)
        return f"({marker(lark, '{')} {one_of(map(joined, orders))} {marker(lark, '}')})"

    def _member_orders(self, node: CallObject, tool: Tool) -> list[list[Member]]:
        """The open grammar also allows the arguments first or, if none is required, left out."""
        members = list(node.members)
        orders = [members]
        if not self._lark.closed and len(members) > 1:
            orders.append(sorted(members, key=lambda member: member.value is not Kind.ARGUMENTS))
            if not tool.schema.requires_keys:
                orders.append([member for member in members if member.value is not Kind.ARGUMENTS])
        return orders


def _allows_space(before: Node | None) -> bool:
    """Whether whitespace may follow this node: it may after `<invoke>`, but not after `name="`."""
    if isinstance(before, Marker):
        return before.text[-1] in ">[]"
    return before is None or isinstance(before, Space)


def _begins_with_comma(node: Node) -> bool:
    first = node.items[0] if isinstance(node, Sequence) and node.items else None
    return isinstance(first, Marker) and first.text == ","
