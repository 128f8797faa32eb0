"""The literals that a schema allows, in JSON, in Python's spelling, or with custom quotes.

llguidance's own `%json` fixes the order of keys, so it is used for single strings only.
"""

import json
from dataclasses import dataclass
from typing import Any

from proxy.constraint.grammar.lark import compiles, one_of, quoted
from proxy.constraint.grammar.patterns import patterns_of, plain_text, raw_text
from proxy.constraint.grammar.schemas import SchemaRules
from proxy.core.schema import TYPES, Node, Schema

_UNICODE = (  # never half of a surrogate pair
    r"u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_BARE_KEY = r"/[\p{L}\p{N}_$@\/.#][\p{L}\p{N}_.$@\/#+ -]{0,127}/"
"""An undeclared key without quotes."""
_KEYWORD = _BARE_KEY.replace("+ -", "+: -")
"""A Python keyword ends at `=`, so it may contain colons too."""
_NUMBER = r"/-?(0|[1-9][0-9]{0,79})(\.[0-9]{1,80})?([eE](\+?[0-9]{1,2}|-[0-9]{1,3}))?/"
"""It stands for an integer too, or 12.75 would be cut. The digits are counted, so that it must end."""
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


@dataclass(frozen=True)
class Spelling:
    """How literals are written. The default is JSON."""

    python: bool = False
    """Python's literals are allowed too, such as `True` and `'text'`."""
    quote: str = ""
    """The marker that a format puts around a string, which then has no escapes."""


class ValueRules(SchemaRules):
    """Writes the literals of one tool's schema, or of the answer's. It lives on its builder's thread."""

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
            return self._array(schema, spelling)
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
            inside = raw_text(option, lark, [quote]) or lark.without([quote])
            return lark.terminal(f"{lark.marker(quote)} {inside} {lark.any_tokenization(quote)}")
        if patterns := patterns_of(option):
            return self._string_with_patterns(option, patterns, spelling)
        # A raw line break is allowed. To refuse it would change the string, and it can be escaped later.
        escapes = rf"""["\\\/bfnrt{"'" if spelling.python else ""}]|{_UNICODE}"""
        return lark.terminal(
            one_of(rf"/{q}([^{q}\\]|\\({escapes}))*{q}/" for q in _quotes(spelling))
        )

    def _string_with_patterns(self, option: Node, patterns: list[str], spelling: Spelling) -> str:
        """Only `%json` can match a pattern through escapes, and only between double quotes.

        Between single quotes, or if `%json` does not compile, the string can have no escapes.
        """
        lark = self.lark
        keywords = {"type": "string", "allOf": [{"pattern": each} for each in patterns]}
        escaped = f"%json {json.dumps(keywords)}"
        simple = rf"""({plain_text(option)} & /[^"'\\\x00-\x1f]*/)"""
        options = [lark.terminal(f"{q} {simple} {q}") for q in map(quoted, _quotes(spelling))]
        return one_of([lark.rule(escaped), *options[1:]] if compiles(escaped) else options)

    def _array(self, schema: Schema, spelling: Spelling) -> str:
        space = f"{self.lark.space}?"
        items = self.items(
            schema, lambda item: f"{self.value(item, spelling)} {space}", f'"," {space}'
        )
        return f'("[" {self.lark.rule(f"{space} {items}")} "]")'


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
