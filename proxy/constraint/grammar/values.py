"""The literals that a schema allows, in JSON, in Python's spelling, or with custom quotes.

llguidance's own `%json` fixes the order of keys, so it is used for single numbers and strings only.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from proxy.constraint.grammar.free_form import input_rule, letters
from proxy.constraint.grammar.lark import (
    NOTHING,
    LarkBuilder,
    compiles,
    one_of,
    quoted,
)
from proxy.constraint.grammar.numbers import NUMBER_BOUNDS, NUMBERS, NumberRules
from proxy.constraint.grammar.patterns import (
    length_of,
    patterns_of,
    plain_text,
    raw_text,
    short_bounds,
)
from proxy.constraint.grammar.schemas import Property, SchemaRules
from proxy.constraint.grammar.spec import ANSWER
from proxy.core.schema import TYPES, Node, Schema

_UNICODE = (  # never half of a surrogate pair
    r"u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_BARE_KEY = r"/[\p{L}\p{N}_$@\/.#][\p{L}\p{N}_.$@\/#+ -]{0,127}/"
"""An undeclared key without quotes."""
_KEYWORD = _BARE_KEY.replace("+ -", "+: -")
"""A Python keyword ends at `=`, so it may contain colons too."""
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


@dataclass(frozen=True)
class Spelling:
    """How literals are written. The default is JSON."""

    python: bool = False
    """Python's literals are allowed too, such as `True` and `'text'`."""
    quote: str = ""
    """The marker that a format puts around a string, which then has no escapes."""
    repaired: bool = True
    """The parser repairs this text, so the open grammar may allow slips such as a trailing comma."""


class ValueRules(SchemaRules):
    """Writes the literals of one tool's schema, or of the answer's. It lives on its builder's thread."""

    def __init__(
        self, lark: LarkBuilder, owner: str, free_form: tuple[str, str] | None = None
    ) -> None:
        """`free_form` is a custom tool's grammar for its string."""
        super().__init__(lark, owner)
        self.free_form = free_form
        self._numbers = NumberRules(lark)

    def value(
        self, schema: Schema, spelling: Spelling, path: str, kinds: tuple[str, ...] = TYPES
    ) -> str:
        """A rule for the schema's literals of these types. If it has none, any such literal will do."""

        def body(schema: Schema) -> str:
            found = [(k, o) for k, o in self.alternatives(schema, path) if k in kinds]
            found = found or [(kind, {}) for kind in kinds]
            return one_of(self._typed(kind, schema.at(o), spelling, path) for kind, o in found)

        return self.shared((spelling, kinds), schema, path, body)

    def members(
        self, schema: Schema, spelling: Spelling, path: str, *, keywords: bool = False
    ) -> str:
        """What stands between an object's braces or, with `keywords`, a Python call's parentheses."""
        lark, space = self.lark, f"{self.lark.space}?"
        rules = []
        found = self.properties(schema, path)
        for member in found:
            if member.key is not None:
                key = self._declared_key(member.key, spelling, keywords=keywords)
            elif keywords or spelling.quote:
                key = self._undeclared_bare_key(schema, member, keywords=keywords)
            elif len(found) == 1 and not member.names:
                key = self._string({}, spelling, path)
            else:
                key = self._undeclared_quoted_key(schema, member, spelling)
            value = self.value(member.schema, spelling, member.path)
            sign = quoted("=" if keywords else ":")
            rules.append(lark.rule(f"{key} {space} {sign} {space} {value} {space}"))
        listed = self.any_order(found, rules, f'"," {space}', trailing=self._lenient(spelling))
        return f"{space} {listed}"

    def _lenient(self, spelling: Spelling) -> bool:
        return spelling.repaired and not self.lark.closed

    def _declared_key(self, key: str, spelling: Spelling, *, keywords: bool) -> str:
        """Python's keywords and formats with custom quotes write a key bare, if it can be."""
        spellings = self._literals(key, spelling if spelling.quote else Spelling(spelling.python))
        can_be_bare = key and key == key.strip() and not set(key) & set("\n=,{}()[]\"'<`")
        if can_be_bare and spelling.quote:
            spellings = [quoted(key), spellings[0]]
        elif can_be_bare and keywords:
            spellings = [quoted(key)]
        return self.lark.terminal(one_of(spellings))

    def _undeclared_bare_key(self, schema: Schema, member: Property, *, keywords: bool) -> str:
        lark = self.lark
        key = lark.terminal(self.other_key(schema, member, _KEYWORD if keywords else _BARE_KEY))
        if keywords or lark.closed:
            return key
        # A key may contain colons, as in `og:title:1`. One terminal for it would swallow the colon
        # before the value, since the lexer never backtracks. So each part is a terminal of its own.
        return lark.rule(f'({lark.terminal(_BARE_KEY)} ":")* {key}')

    def _undeclared_quoted_key(self, schema: Schema, member: Property, spelling: Spelling) -> str:
        name = self.other_key(schema, member, r"""/[^"'\\\x00-\x1f\x7f]{0,128}/""")
        return self.lark.terminal(one_of(f"{q} {name} {q}" for q in map(quoted, _quotes(spelling))))

    def _typed(self, kind: str, schema: Schema, spelling: Spelling, path: str) -> str:
        """The literals of one alternative, whose type is `kind`."""
        option, lark = schema.node, self.lark
        if "enum" in option and kind in ("array", "object"):
            return one_of(
                self.value(schema.at(_exactly(v)), spelling, path) for v in option["enum"]
            )
        values = option.get("enum") or _CONSTANTS.get(kind)
        if values:
            return lark.terminal(
                one_of(text for v in values for text in self._literals(v, spelling))
            )
        if kind == "string":
            return self._string(option, spelling, path)
        if kind == "object":
            return f'("{{" {self.members(schema, spelling, path)} "}}")'
        if kind == "array":
            return self._array(schema, spelling, path)
        if bounded := self._numbers.bounded(kind, option, self.relaxer(path)):
            return bounded
        if kind == "number" and self._lenient(spelling):
            return lark.terminal(rf"{NUMBERS[kind]} | /-?\.[0-9]{{1,80}}/")
        return lark.terminal(NUMBERS[kind])

    def scalar_terminal(self, kind: str, option: Node, path: str) -> str:
        """A terminal for a number, a boolean or null. A terminal cannot enforce a number's bounds."""
        if values := option.get("enum") or _CONSTANTS.get(kind):
            return one_of(
                t for value in values for t in self._literals(value, Spelling(python=True))
            )
        for keyword in sorted(option.keys() & NUMBER_BOUNDS):
            self.relaxer(path)(keyword)
        return NUMBERS[kind]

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

    def _string(self, option: Node, spelling: Spelling, path: str) -> str:
        lark, relax = self.lark, self.relaxer(path)
        if self.free_form:
            quote = letters(lark, spelling.quote or '"')
            return (
                f"({quote} {input_rule(lark, self.free_form, escaped=not spelling.quote)} {quote})"
            )
        if spelling.quote:
            inside = raw_text(option, relax, lark, [spelling.quote]) or lark.without(
                [spelling.quote]
            )
            return lark.terminal(
                f"{lark.marker(spelling.quote)} {inside} {lark.any_tokenization(spelling.quote)}"
            )
        if patterns := patterns_of(option, relax):
            return self._string_with_patterns(option, patterns, spelling, relax)
        return self._string_of_length(length_of(option), spelling)

    def _string_with_patterns(
        self, option: Node, patterns: list[str], spelling: Spelling, relax: Callable[[str], None]
    ) -> str:
        """Only `%json` can match a pattern through escapes, and only between double quotes.

        Between single quotes, or if `%json` does not compile, the string can have no escapes.
        """
        lark = self.lark
        keywords = {"type": "string", "allOf": [{"pattern": each} for each in patterns]}
        escaped = f"%json {json.dumps(keywords | short_bounds(option, relax))}"
        simple = rf"""({plain_text(option, relax)} & /[^"'\\\x00-\x1f]*/)"""
        options = [lark.terminal(f"{q} {simple} {q}") for q in map(quoted, _quotes(spelling))]
        return one_of([lark.rule(escaped), *options[1:]] if compiles(escaped) else options)

    def _string_of_length(self, length: str, spelling: Spelling) -> str:
        """`length` is a repetition such as `{1,20}`. An escape counts as one character.

        A lenient string may contain raw line breaks and, if its length is free, invalid escapes.
        """
        lenient = self._lenient(spelling)
        options = []
        for quote in _quotes(spelling):
            refused = "" if lenient else r"\x00-\x1f"
            escapes = rf"""["\\\/bfnrt{"'" if spelling.python else ""}]|{_UNICODE}"""
            if length == "*":
                character = rf"[^{quote}\\{refused}]|\\({'(?s:.)' if lenient else escapes})"
            else:
                character = rf"\x7f?[^{quote}\\\x7f{refused}]|\\({escapes})"
            options.append(f"/{quote}({character}){length}{quote}/")
            if spelling.python and lenient and length == "*":
                options.append(rf"/{quote * 3}({quote}{{0,2}}({character}))*{quote * 3}/")
        return self.lark.terminal(one_of(options))

    def _array(self, schema: Schema, spelling: Spelling, path: str) -> str:
        space = f"{self.lark.space}?"

        def item(node: Schema, place: str) -> str:
            return f"{self.value(node, spelling, place)} {space}"

        listed = self.items(schema, path, item, f'"," {space}')
        if self._lenient(spelling) and listed != NOTHING:
            # A trailing comma is allowed. Masking the `]` of `[1, ]` would force a second item.
            listed = f'({listed.removesuffix("?")} ("," {space})?)' + "?" * listed.endswith("?")
        brackets = ("[]", "()") if spelling.python and self._lenient(spelling) else ("[]",)
        listed = self.lark.rule(f"{space} {listed}")
        return one_of(f'("{pair[0]}" {listed} "{pair[1]}")' for pair in brackets)


def answer_rule(lark: LarkBuilder, schema: Schema) -> str:
    """A rule for a JSON answer. The client gets that text unrepaired, so it may have no slips."""
    return ValueRules(lark, ANSWER).value(schema, Spelling(repaired=False), "$")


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
    return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
