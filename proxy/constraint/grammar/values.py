"""Walking a schema to write the literals that it allows: in JSON, as Python's, or with custom quotes.

An `option` is one alternative of a flattened schema, free of `$ref`, `anyOf` and `allOf`.
llguidance's own `%json` fixes the order of keys, so it is used for single strings only.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from proxy.constraint.grammar.lark import (
    NOTHING,
    LarkBuilder,
    any_tokenization,
    compiles,
    containing,
    lexer_can_match,
    one_of,
    quoted,
    without,
)
from proxy.core.schema import MORE_PATTERNS, TYPES, Node, Schema, type_of
from proxy.core.schema.defects import has_room, is_satisfiable
from proxy.core.schema.patterns import PATTERN_PART, STRING_FORMATS

_MAX_DEPTH = 40
_MAX_RULES = 4000
"""Once one schema's rules are nested deeper or number more than this, its other parts take any value."""
_UNICODE = (  # never half of a surrogate pair
    r"u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_BARE_KEY = r"/[\p{L}\p{N}_$@\/.#][\p{L}\p{N}_.$@\/#+ -]{0,127}/"
"""An undeclared key without quotes."""
_KEYWORD = _BARE_KEY.replace("+ -", "+: -")
"""A Python keyword ends at `=`, so it may contain colons too."""
_NUMBER = r"/-?(0|[1-9][0-9]{0,79})(\.[0-9]{1,80})?([eE](\+?[0-9]{1,2}|-[0-9]{1,3}))?/"
"""This stands for an integer too, or 12.75 would be cut. The digits are counted, so that it must end."""
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}
"""In JSON Schema, `\\d` and `\\w` are ASCII only. A slash or a line break would end the literal."""


@dataclass(frozen=True)
class Spelling:
    """How literals are written. The default is JSON."""

    python: bool = False
    """Python's literals are allowed too, such as `True` and `'text'`."""
    quote: str = ""
    """The marker that a format puts around a string, which then has no escapes."""


@dataclass(frozen=True)
class Property:
    """A member of an object. With no `key`, it stands for the undeclared keys."""

    key: str | None
    schema: Schema
    required: bool = False


class ValueRules:
    """Writes the rules for one tool's schema, or for the answer's.

    `_rules` has the name of each subschema's rule from before its body is written, which lets a
    schema refer to itself. `_depth` counts the bodies that are being written at the moment.
    """

    def __init__(self, lark: LarkBuilder) -> None:
        self.lark = lark
        self._rules: dict[tuple[object, str], str] = {}
        self._depth = 0

    def alternatives(self, schema: Schema) -> Iterator[tuple[str, Node]]:
        """Each type that is allowed here, with the keywords that apply to it."""
        for option in schema.options:
            for kind in option.get("type", TYPES):
                if kind == "integer" and "number" in option.get("type", TYPES):
                    continue
                if "enum" in option:
                    if allowed := _valid_enum_values(kind, option, schema):
                        yield kind, option | {"enum": allowed}
                elif has_room(kind, option):
                    yield kind, option

    def objects(self, schema: Schema) -> list[Schema]:
        """The alternatives that can be a call's arguments. If there is none, any object will do."""
        found = [option for kind, option in self.alternatives(schema) if kind == "object"]
        return [schema.at(option) for option in found or [{}]]

    def shared(self, key: object, schema: Schema, body: Callable[[Schema], str]) -> str:
        """The rule for `schema` in the role `key`. `body` writes it, the first time only."""
        identity = (key, json.dumps(schema.node))
        if identity not in self._rules:
            is_past_limit = self._depth > _MAX_DEPTH or len(self.lark) > _MAX_RULES
            if is_past_limit and schema.node is not True:
                return self.shared(key, Schema(), body)
            name = self._rules[identity] = self.lark.fresh()
            self._depth += 1
            self.lark.define(name, body(schema))
            self._depth -= 1
        return self._rules[identity]

    def properties(self, schema: Schema) -> list[Property]:
        """The members of one object alternative: the required, the optional, then the undeclared."""
        option = schema.node
        declared, required = option.get("properties", {}), option.get("required", [])
        found = [
            Property(key, schema.member(key), key in required)
            for key in dict.fromkeys([*required, *declared])
            if key in required or is_satisfiable(schema.member(key))
        ]
        others = option.get("additionalProperties", True)
        others = schema.at(True if option.get("patternProperties") else others)
        return found + [Property(None, others)] * is_satisfiable(others)

    def other_key(self, schema: Schema, characters: str) -> str:
        """A terminal for a key that is not declared."""
        taken = [*schema.node.get("properties", ()), *schema.node.get("required", ())]
        return f"({characters} & ~{one_of(map(quoted, taken))})" if taken else characters

    def any_order(self, found: list[Property], rules: list[str], separator: str) -> str:
        """An object's members, given what `properties` found and a rule for each."""
        declared = sum(member.key is not None for member in found)
        others = self.lark.rule(one_of(rules[declared:])) if rules[declared:] else None
        required = sum(member.required for member in found)
        return self.lark.any_order(rules[:declared], required, others, separator)

    def items(self, schema: Schema, item: Callable[[Schema], str], separator: str) -> str:
        """The items of one array alternative, without brackets. `item` gives the rule for each."""
        option = schema.node
        fixed = [item(schema.at(node)) for node in option.get("prefixItems", ())]
        later = schema.at(option.get("items", True))
        # The text is built from its end: the repeated items, and around them each fixed one, as in
        # `(a (, b (, c)*)?)?`. The first item is always fixed, because no separator precedes it.
        body = ""
        if is_satisfiable(later):
            fixed, body = fixed or [item(later)], f"({separator} {item(later)})*"
        for index in reversed(range(len(fixed))):
            body = f"({separator if index else ''} {fixed[index]} {body})?"
        return body or NOTHING

    def value(self, schema: Schema, spelling: Spelling, kinds: tuple[str, ...] = TYPES) -> str:
        """A rule for the schema's literals of these types. If it has none, any such literal will do."""

        def body(schema: Schema) -> str:
            found = [(k, o) for k, o in self.alternatives(schema) if k in kinds]
            found = found or [(kind, {}) for kind in kinds]
            return one_of(self._typed(kind, schema.at(o), spelling) for kind, o in found)

        return self.shared((spelling, kinds), schema, body)

    def members(self, schema: Schema, spelling: Spelling, *, keywords: bool = False) -> str:
        """What stands between an object's braces or, with `keywords`, a Python call's parentheses."""
        lark, space = self.lark, f"{self.lark.space}?"
        rules = []
        found = self.properties(schema)
        for member in found:
            if member.key is not None:
                key = self._declared_key(member.key, spelling, keywords=keywords)
            elif keywords or spelling.quote:
                key = lark.terminal(self.other_key(schema, _KEYWORD if keywords else _BARE_KEY))
            elif len(found) == 1:
                key = self._string({}, spelling)
            else:
                key = self._undeclared_quoted_key(schema, spelling)
            value = self.value(member.schema, spelling)
            sign = quoted("=" if keywords else ":")
            rules.append(lark.rule(f"{key} {space} {sign} {space} {value} {space}"))
        listed = self.any_order(found, rules, f'"," {space}')
        return f"{space} {listed}"

    def _declared_key(self, key: str, spelling: Spelling, *, keywords: bool) -> str:
        """Python's keywords and formats with custom quotes write a key bare, if it can be."""
        spellings = self._literals(key, spelling if spelling.quote else Spelling(spelling.python))
        can_be_bare = key and key == key.strip() and not set(key) & set("\n=,{}()[]\"'<`")
        if can_be_bare and spelling.quote:
            spellings = [quoted(key), spellings[0]]
        elif can_be_bare and keywords:
            spellings = [quoted(key)]
        return self.lark.terminal(one_of(spellings))

    def _undeclared_quoted_key(self, schema: Schema, spelling: Spelling) -> str:
        name = self.other_key(schema, r"""/[^"'\\\x00-\x1f\x7f]{0,128}/""")
        return self.lark.terminal(one_of(f"{q} {name} {q}" for q in map(quoted, _quotes(spelling))))

    def _typed(self, kind: str, schema: Schema, spelling: Spelling) -> str:
        """The literals of one alternative, whose type is `kind`."""
        option, lark = schema.node, self.lark
        if "enum" in option and kind in ("array", "object"):
            return one_of(self.value(schema.at(_exactly(v)), spelling) for v in option["enum"])
        values = option.get("enum") or _CONSTANTS.get(kind)
        if values:
            return lark.terminal(
                one_of(text for v in values for text in self._literals(v, spelling))
            )
        if kind == "string":
            return self._string(option, spelling)
        if kind == "object":
            return f'("{{" {self.members(schema, spelling)} "}}")'
        if kind == "array":
            space = f"{lark.space}?"
            items = self.items(
                schema, lambda at: f"{self.value(at, spelling)} {space}", f'"," {space}'
            )
            return f'("[" {lark.rule(f"{space} {items}")} "]")'
        return lark.terminal(_NUMBER)

    def scalar_terminal(self, kind: str, option: Node) -> str:
        """A terminal for a number, a boolean or null."""
        values = option.get("enum") or _CONSTANTS.get(kind, ())
        texts = [text for value in values for text in self._literals(value, Spelling(python=True))]
        return one_of(texts or [_NUMBER])

    def _literals(self, value: Any, spelling: Spelling) -> list[str]:
        """The ways to write one given value, such as `2` and `2.0`."""
        if isinstance(value, str) and spelling.quote:
            quote = self.lark.marker(spelling.quote)
            return [f"{quote} {quoted(value)} {quote}"]
        texts = [json.dumps(value, ensure_ascii=False), json.dumps(value)]
        if spelling.python or spelling.quote:
            texts.append(repr(value))
        if type(value) in (int, float) and abs(value) < 1e15 and value == int(value):
            texts += [str(int(value)), str(float(value))]
        return [quoted(text) for text in texts]

    def _string(self, option: Node, spelling: Spelling) -> str:
        lark, quote = self.lark, spelling.quote
        if quote:
            inside = raw_text(option, lark, [quote]) or without([quote])
            return lark.terminal(f"{lark.marker(quote)} {inside} {any_tokenization(quote)}")
        if patterns := _patterns_of(option):
            return self._string_with_patterns(patterns, spelling)
        # A raw line break is allowed. To refuse it would change the string, and it can be escaped later.
        escapes = rf"""["\\\/bfnrt{"'" if spelling.python else ""}]|{_UNICODE}"""
        return lark.terminal(
            one_of(rf"/{q}([^{q}\\]|\\({escapes}))*{q}/" for q in _quotes(spelling))
        )

    def _string_with_patterns(self, patterns: list[str], spelling: Spelling) -> str:
        """Only `%json` can match a pattern through escapes, and only between double quotes.

        Between single quotes, or if `%json` does not compile, the string can have no escapes.
        """
        lark = self.lark
        keywords = {"type": "string", "allOf": [{"pattern": each} for each in patterns]}
        escaped = f"%json {json.dumps(keywords)}"
        simple = rf"""({_matching(patterns)} & /[^"'\\\x00-\x1f]*/)"""
        options = [lark.terminal(f"{q} {simple} {q}") for q in map(quoted, _quotes(spelling))]
        return one_of([lark.rule(escaped), *options[1:]] if compiles(escaped) else options)


def _valid_enum_values(kind: str, option: Node, schema: Schema) -> list[Any]:
    """The enum's values of this type that meet the other keywords too."""
    kinds = ("integer", "number") if kind in ("integer", "number") else (kind,)
    rest = {key: value for key, value in option.items() if key != "enum"}
    values = [value for value in option["enum"] if type_of(value) in kinds]
    may_be_fraction = kind == "integer" and any(type(value) is float for value in values)
    check = schema.at(rest) if len(rest) > 1 or may_be_fraction else None
    return [value for value in values if not check or check.violation(value) is None]


def _quotes(spelling: Spelling) -> str:
    return "\"'" if spelling.python else '"'


def _exactly(value: Any) -> Node:
    """A schema for just this object or array, so that its spacing and order of keys stay free."""
    if isinstance(value, dict):
        members = {key: {"const": item} for key, item in value.items()}
        return {
            "type": "object",
            "properties": members,
            "required": list(value),
            "additionalProperties": False,
        }
    items = [{"const": item} for item in value]
    return {"type": "array", "prefixItems": items, "items": False}


def _patterns_of(option: Node) -> list[str]:
    """The enforceable patterns that the string must match, with one for its `format`.

    As in JSON Schema, a pattern may match anywhere in the string unless it has anchors.
    """
    given = (option.get("pattern"), *option.get(MORE_PATTERNS, ()))
    patterns = [each for each in given if isinstance(each, str) and compiles(_whole_match(each))]
    known = STRING_FORMATS.get(str(option.get("format")))
    return [*patterns, f"^{known}$"] if known else patterns


def _whole_match(pattern: str) -> str:
    """A terminal for the strings in which `pattern` finds a match.

    A terminal must match the whole string and has no anchors, so `^a|b$` becomes `a.*|.*b`.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in (part[0] for part in PATTERN_PART.finditer(pattern)):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    for atoms in branches:
        atoms[:] = atoms[1:] if atoms[:1] == ["^"] else ["(?s:.*)", *atoms]
        atoms[:] = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, "(?s:.*)"]
    joined = "|".join("".join(atoms) for atoms in branches)
    return "/(?:" + re.sub(r"(?s)\\.|.", lambda f: _ASCII.get(f.group(), f.group()), joined) + ")/"


def _matching(patterns: list[str]) -> str:
    """A terminal for a string that matches all the patterns, written without escapes."""
    return f"({' & '.join(map(_whole_match, patterns))})"


def raw_text(option: Node, lark: LarkBuilder, ends: list[str]) -> str | None:
    """A terminal for a string with no escapes and none of `ends`, or None if any text will do."""
    if patterns := _patterns_of(option):
        terminal = f"({_matching(patterns)} & ~{containing(ends)})"
        if lexer_can_match(terminal, lark.tokenizer):
            return terminal
    return None
