"""A format's rules, with NAME, KEY and the values filled in from the request's tools."""

import json
from dataclasses import dataclass

from proxy.constraint.grammar.lark import ANYTHING, NOTHING, Lark, one_of, quoted
from proxy.constraint.grammar.tags import Tags, marker
from proxy.constraint.grammar.values import Spelling, Values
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
from proxy.formats.writing import write_calls

_WORDS = {
    Kind.ID: "/[A-Za-z0-9_-]{1,64}/",
    Kind.INDEX: "/[0-9]{1,6}/",
    Kind.ORDINAL: "/[0-9]{1,6}/",
    Kind.TYPE: r"/[a-z][A-Za-z0-9_\[\]|, ]{0,63}/",
}
ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class _Filling:
    """The tool whose call is being written, its values, and the names that it goes by."""

    tool: Tool
    values: Values
    names: tuple[str, ...]


class Calls:
    def __init__(
        self,
        lark: Lark,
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
        """One block of calls."""
        if may_be_empty and self._format.no_call:
            none = self._call(Tool(self._format.no_call, "", _NO_PARAMETERS))
            self._call_rule = self._lark.rule(one_of([*self._calls, none or NOTHING]))
        return f"{self._write(Rule('start'), None, needed=not may_be_empty)}"

    def _call(self, tool: Tool, names: tuple[str, ...] = ()) -> str | None:
        values = Values(
            self._lark,
            f"tool {tool.name!r}",
            tool.grammar if self._lark.tokenizer else None,
        )
        filling = _Filling(tool, values, names or (tool.name,))
        written = self._write(self._format.rules["call"], filling)
        return self._lark.rule(written) if written else None

    def _write(self, node: Node, filling: _Filling | None, *, needed: bool = False) -> str | None:
        """With `needed`, only the ways through `node` that hold a call. None if there is no way."""
        format = self._format
        match node:
            case Marker(text):
                return marker(self._lark, text)
            case Space():
                return NOTHING
            case Sequence(items):
                return self._sequence(items, filling, needed=needed)
            case Choice(options):
                kept = [o for o in options if not needed or format.contains(o, "call")]
                if filling and any(format.contains(option, "argument") for option in options):
                    kept = [o for o in kept if not isinstance(o, Sequence) or o.items]
                if filling and filling.tool.schema.requires_keys:
                    kept = [o for o in kept if self._holds_arguments(o)] or kept
                ways = [way for o in kept if (way := self._write(o, filling, needed=needed))]
                return one_of(ways) if ways else None
            case Repeat() | Rule("argument") if filling and format.contains(node, "argument"):
                if free := self._lark.free_arguments():
                    return free
                tags = Tags(
                    format, filling.values, lambda part: self._write(part, filling) or NOTHING
                )
                return tags.arguments(filling.tool.schema, "$")
            case Repeat(item, least):
                once = self._write(item, filling, needed=needed)
                if self._single and format.contains(item, "call"):
                    return once and f"({once})" + "?" * (not least and not needed)
                repeated = once and f"({once})" + ("+" if least or needed else "*")
                if repeated and not self._lark.closed and _begins_with_comma(item):
                    # Refusing the bracket after a trailing comma would invent a call.
                    return f"({repeated} {marker(self._lark, ',')}?)"
                return repeated
            case Rule("call"):
                return self._call_rule
            case Rule(name):
                return self._write(format.rules[name], filling, needed=needed)
            case CallObject() if filling:
                return self._object(node, filling)
            case Slot(kind):
                return self._slot(kind, filling, spaced=True)
        return None

    def _holds_arguments(self, node: Node) -> bool:
        parts = self._format.nodes(node)
        kinds = self._format.kinds(node) & {*ARGUMENT_LISTS, Kind.KEY, Kind.CODE}
        return bool(kinds) or any(isinstance(part, CallObject) for part in parts)

    def _sequence(
        self, items: tuple[Node, ...], filling: _Filling | None, *, needed: bool
    ) -> str | None:
        parts, called = [], False
        for index, item in enumerate(items):
            holds = self._format.contains(item, "call")
            if holds and called and self._single:
                continue
            before = items[index - 1] if index else None
            spaced = (
                before is None
                or isinstance(before, Space)
                or (isinstance(before, Marker) and before.text[-1] in ">[]")
            )
            if isinstance(item, Slot):
                parts.append(self._slot(item.kind, filling, spaced=spaced))
            else:
                parts.append(self._write(item, filling, needed=needed and holds and not called))
            called |= holds
        if None in parts:
            return None
        return f"({' '.join(part for part in parts if part and part != NOTHING) or NOTHING})"

    def _slot(self, kind: Kind, filling: _Filling | None, *, spaced: bool) -> str | None:
        lark, space = self._lark, f"{self._lark.space}?"
        if kind in (Kind.NAME, Kind.RECIPIENT):
            names = one_of(map(quoted, filling.names if filling else self._names))
            return lark.terminal(f"{space} {names}" if spaced else names)
        if kind in _WORDS:
            return lark.terminal(f"{space} {_WORDS[kind]}" if spaced else _WORDS[kind])
        if filling is None:
            return None
        tool, values = filling.tool, filling.values
        if kind is Kind.CODE:
            return lark.terminal("/(?s:.+)/") if tool.name == self._format.code_tool else None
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

    def _object(self, node: CallObject, filling: _Filling) -> str:
        lark, space = self._lark, f"{self._lark.space}?"
        arguments = self._slot(Kind.ARGUMENTS, filling, spaced=True)

        def text(*values: str) -> str:
            spellings = (quoted(json.dumps(value, ensure_ascii=False)) for value in values)
            return lark.terminal(f"{space} {one_of(spellings)}")

        name = text(*filling.names)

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

        members = list(node.members)
        orders = [members]
        if not lark.closed and len(members) > 1:
            orders.append(sorted(members, key=lambda member: member.value is not Kind.ARGUMENTS))
            if not filling.tool.schema.requires_keys:
                orders.append([member for member in members if member.value is not Kind.ARGUMENTS])
        return f"({marker(lark, '{')} {one_of(map(joined, orders))} {marker(lark, '}')})"


def _begins_with_comma(node: Node) -> bool:
    first = node.items[0] if isinstance(node, Sequence) and node.items else None
    return isinstance(first, Marker) and first.text == ","


def turn(
    lark: Lark,
    format: Format,
    calls: str | None,
    answer: str | None,
    *,
    single: bool,
    may_think: bool,
) -> str:
    """What may follow where a turn must be calls or data: frames, then reasoning or one of those."""

    def opening(text: str, then: str = "") -> str:
        # The lexer never goes back, so a start that a call shares must be the same terminal.
        text = text.lstrip()
        for shared in format.automaton.start.markers:
            if text.startswith(shared) and (rest := text.removeprefix(shared)):
                return f"({marker(lark, shared)} {lark.terminal(f'{lark.marker(rest)} {then}')})"
        return lark.terminal(f"{lark.space}? {lark.marker(text)} {then}")

    def markers(texts: tuple[str, ...], most: int) -> str:
        return f"{lark.rule(one_of(map(opening, texts)))}{{0,{most}}}" if texts else ""

    def unlike_calls(openers: tuple[str, ...]) -> tuple[str, ...]:
        """An opener that begins as the usual call does would take the lexer away from that call."""
        head = write_calls(format, [("", {})]).split()[0]
        return tuple(text for text in openers if not text.startswith(head)) or openers

    ways = [f"({calls} {markers(format.frames, 3)})" + "+" * (not single)] if calls else []
    if answer:
        ending = markers(format.text.closers + format.frames, 3)
        opener = markers(unlike_calls(format.text.openers), 1)
        # A model that wanted to write prose would stall in any more whitespace than this.
        gap = lark.terminal(r"/[ \n]{1,2}/")
        ways.append(f"({opener} {gap}? {answer} {ending} {gap}?)")
    if may_think:
        ways += [opening(opener, ANYTHING) for opener in unlike_calls(format.reasoning.openers)]
    lone_closers = format.reasoning.closers if may_think else ()
    return f"{markers(format.frames + lone_closers, 3)} {one_of(ways)}"
