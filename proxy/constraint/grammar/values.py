"""The literals that a schema allows, in JSON, in Python's spelling, or with custom quotes.

llguidance's own `%json` fixes the order of keys, so it is used for single numbers and strings only.
A `path` such as `$.items[]` says where in the schema a rule is, for the report of a relaxed keyword.
An `option` is one alternative of a flattened schema, free of `$ref`, `anyOf` and `allOf`.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from proxy.constraint.grammar.free_form import input_rule, letters
from proxy.constraint.grammar.lark import (
    MAX_TRACKED,
    NOTHING,
    LarkBuilder,
    Relaxed,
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
    whole_match,
)
from proxy.constraint.grammar.spec import ANSWER
from proxy.core.schema import TYPES, UNMET, Node, Schema, type_of
from proxy.core.schema.defects import has_room, is_satisfiable

# The keywords that no grammar enforces, by the type that they apply to ("" for all). Each has the
# values with which it constrains nothing, and so need not be reported as relaxed.
_UNENFORCED: dict[str, dict[str, tuple[Any, ...]]] = {
    "": {"not": (False,), "if": ()},
    "array": {"uniqueItems": (False,), "contains": (), "unevaluatedItems": (True, {})},
    "object": {
        "patternProperties": ({},),
        "minProperties": (0,),
        "maxProperties": (),
        "dependentSchemas": ({},),
        "unevaluatedProperties": (True, {}),
    },
}
_UNICODE = (  # never half of a surrogate pair
    r"u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}"
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_BARE_KEY = r"/[\p{L}\p{N}_$@\/.#][\p{L}\p{N}_.$@\/#+ -]{0,127}/"
"""An undeclared key without quotes. A Python keyword ends at `=`, so it may contain colons too."""
_KEYWORD = _BARE_KEY.replace("+ -", "+: -")
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_MAX_DEPTH = 40
_MAX_RULES = 4000
"""Once one schema's rules are nested deeper or number more than this, its other parts take any value."""
_MAX_ITEMS = 10_000
"""A higher `minItems` or `maxItems` is relaxed."""
_ALWAYS_ENFORCED = frozenset(
    {"type", "description", "enum", "const", "anyOf"}
    | {"properties", "required", "additionalProperties", "items"}
)
_MAX_PLAIN_PARTS = 400
"""A schema with no more parts than this stays well below `_MAX_RULES`."""


@dataclass(frozen=True)
class Spelling:
    """How literals are written. The default is JSON."""

    python: bool = False
    """Python's literals are allowed too, such as `True` and `'text'`."""
    quote: str = ""
    """The marker that a format puts around a string, which then has no escapes."""
    repaired: bool = True
    """The parser repairs this text, so the open grammar may allow slips such as a trailing comma."""


@dataclass(frozen=True)
class Property:
    """A member of an object. With no `key`, it stands for the undeclared keys that match `names`."""

    key: str | None
    schema: Schema
    path: str
    required: bool = False
    names: str | None = None


class ValueRules:
    """Writes the rules for one tool's schema, or for the answer's. It lives on its builder's thread.

    `_rules` has the name of each subschema's rule from before its body is written, which lets a
    schema refer to itself. `_depth` counts the bodies that are being written at the moment.
    """

    def __init__(
        self, lark: LarkBuilder, owner: str, free_form: tuple[str, str] | None = None
    ) -> None:
        """`owner` names the schema in reports. `free_form` is a custom tool's grammar for its string."""
        self.lark = lark
        self.free_form = free_form
        self._owner = owner
        self._rules: dict[tuple[object, str], str] = {}
        self._first_rule = len(lark)
        self._depth = 0
        self._numbers = NumberRules(lark)

    def relaxer(self, path: str) -> Callable[[str], None]:
        """A function that records a keyword at `path` as relaxed."""
        return lambda keyword: self.lark.relax(Relaxed(self._owner, keyword, path))

    def alternatives(self, schema: Schema, path: str) -> Iterator[tuple[str, Node]]:
        """Each type that is allowed here, with the keywords that apply to it."""
        relax = self.relaxer(path)
        for option in schema.options:
            for keyword in option.get(UNMET, ()):
                relax(keyword)
            for kind in option.get("type", TYPES):
                if kind == "integer" and "number" in option.get("type", TYPES):
                    continue
                for keyword, harmless in (_UNENFORCED[""] | _UNENFORCED.get(kind, {})).items():
                    if keyword in option and option[keyword] not in harmless:
                        relax(keyword)
                kept = self.lark.enforceable(kind, option, relax)
                if "enum" in kept:
                    if allowed := _valid_enum_values(kind, kept, schema):
                        yield kind, kept | {"enum": allowed}
                elif has_room(kind, kept):
                    yield "number" if kept.get("type") == ["number"] else kind, kept

    def shared(self, key: object, schema: Schema, path: str, body: Callable[[Schema], str]) -> str:
        """The rule for `schema` in the role `key`. `body` writes it, the first time only."""
        identity = (key, json.dumps(schema.node))
        if identity not in self._rules:
            if self._depth > _MAX_DEPTH or len(self.lark) - self._first_rule > _MAX_RULES:
                if schema.node is not True:
                    self.relaxer(path)("$ref")
                    return self.shared(key, Schema(), path, body)
            name = self._rules[identity] = self.lark.fresh()
            self._depth += 1
            self.lark.define(name, body(schema))
            self._depth -= 1
        return self._rules[identity]

    def value(
        self, schema: Schema, spelling: Spelling, path: str, kinds: tuple[str, ...] = TYPES
    ) -> str:
        """A rule for the schema's literals of these types. If it has none, any such literal will do."""

        def body(schema: Schema) -> str:
            found = [(k, o) for k, o in self.alternatives(schema, path) if k in kinds]
            found = found or [(kind, {}) for kind in kinds]
            return one_of(self._typed(kind, schema.at(o), spelling, path) for kind, o in found)

        return self.shared((spelling, kinds), schema, path, body)

    def properties(self, schema: Schema, path: str) -> list[Property]:
        """The members of one object alternative: the required, the optional, then the undeclared."""
        option = schema.node
        declared, required = option.get("properties", {}), option.get("required", [])
        found = [
            Property(key, schema.member(key), f"{path}.{key}", key in required)
            for key in dict.fromkeys([*required, *declared])
            if key in required or is_satisfiable(schema.member(key))
        ]
        if len(required) > MAX_TRACKED:
            self.relaxer(path)("required")
        if self.lark.closed and option.get("maxProperties", math.inf) <= len(required):
            return found[: len(required)]
        return found + self._other_properties(schema, path)

    def _other_properties(self, schema: Schema, path: str) -> list[Property]:
        """The undeclared members: one for each of `patternProperties`, and one for all other keys."""
        option, relax = schema.node, self.relaxer(path)
        naming = schema.at(option.get("propertyNames", True)).options
        if not naming:
            return []
        if len(naming) > 1:
            relax("propertyNames")
        names = plain_text(naming[0], relax) if len(naming) == 1 else None
        if len(naming) == 1 and naming[0].get("enum"):
            names = one_of(quoted(str(name)) for name in naming[0]["enum"])
        patterns = {whole_match(p): node for p, node in option.get("patternProperties", {}).items()}
        if patterns and not (self.lark.tokenizer and all(map(compiles, patterns))):
            return [Property(None, Schema(), f"{path}.*", names=names)]
        # JSON Schema allows additional keys by default. The closed grammar does so only for a schema
        # that describes no key, which could otherwise only be empty.
        describes_keys = "properties" in option or patterns
        default = (
            option.get("unevaluatedProperties", not describes_keys) if self.lark.closed else True
        )
        unmatched = f"~{one_of(patterns)}" if patterns else ""
        kinds = {**patterns, unmatched: option.get("additionalProperties", default)}
        return [
            Property(None, schema.at(node), f"{path}.*", names=_all_of(names, matching))
            for matching, node in kinds.items()
            if is_satisfiable(schema.at(node))
        ]

    def other_key(self, schema: Schema, other: Property, characters: str) -> str:
        """A terminal for a key that is not declared."""
        taken = [*schema.node.get("properties", ()), *schema.node.get("required", ())]
        return self.lark.excluding(
            f"({characters} & {other.names})" if other.names else characters, taken
        )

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

    def any_order(
        self, found: list[Property], rules: list[str], separator: str, *, trailing: bool = False
    ) -> str:
        """An object's members, given what `properties` found and a rule for each."""
        declared = sum(member.key is not None for member in found)
        others = self.lark.rule(one_of(rules[declared:])) if rules[declared:] else None
        required = sum(member.required for member in found)
        return self.lark.any_order(rules[:declared], required, others, separator, trailing)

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

    def items(
        self, schema: Schema, path: str, item: Callable[[Schema, str], str], separator: str
    ) -> str:
        """The items of one array alternative, without brackets. `item` gives the rule for each."""
        option = schema.node
        fixed = [
            item(schema.at(node), f"{path}[{i}]")
            for i, node in enumerate(option.get("prefixItems", ()))
        ]
        default = option.get("unevaluatedItems", True) if "contains" not in option else True
        later = schema.at(option.get("items", default))
        least, most = _item_counts(option, self.relaxer(path))
        if not is_satisfiable(later):
            most = min(most, len(fixed))
        # The text is built from its end: the repeated items, and around them each fixed one, as in
        # `(a (, b (, c)*)?)?`. The first item is always fixed, because no separator precedes it.
        body = ""
        if most > len(fixed):
            fixed = fixed or [item(later, f"{path}[]")]
            bounds = {"minItems": least - len(fixed), "maxItems": most - len(fixed)}
            if most > len(fixed):
                body = f"({separator} {item(later, f'{path}[]')}){length_of(bounds, *bounds)}"
        for index in reversed(range(int(min(len(fixed), most)))):
            body = f"({separator if index else ''} {fixed[index]} {body})" + "?" * (index >= least)
        return body or NOTHING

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


def is_plain(schema: Schema) -> bool:
    """Whether the schema is so small and simple that its rules are certain to relax nothing.

    This is much cheaper than writing the rules to find out, which matters with hundreds of tools.
    """
    places = [(schema.node, 0)]
    for node, depth in places:  # the list grows meanwhile
        if isinstance(node, dict):
            if node.keys() - _ALWAYS_ENFORCED or len(node.get("required", ())) > MAX_TRACKED:
                return False
            listed = [*node.get("enum", ()), node.get("const")]
            if any(isinstance(value, dict | list) for value in listed):
                return False
            inner = [node[key] for key in ("items", "additionalProperties") if key in node]
            inner += [*node.get("properties", {}).values(), *node.get("anyOf", ()), *listed[:-1]]
            places += [(part, depth + 1) for part in inner]
        if len(places) > _MAX_PLAIN_PARTS or depth > _MAX_DEPTH // 4:
            return False
    return True


def _item_counts(option: Node, relax: Callable[[str], None]) -> tuple[int, float]:
    """The least and the greatest number of items that the grammar allows."""
    least = max(int(min(option.get("minItems", 0), 1e9)), 0)
    most = option.get("maxItems", math.inf)
    if least > _MAX_ITEMS:
        relax("minItems")
        least = 0
    if _MAX_ITEMS < most < math.inf:
        relax("maxItems")
        most = math.inf
    return least, most


def _all_of(*terminals: str | None) -> str | None:
    return f"({' & '.join(filter(None, terminals))})" if any(terminals) else None


def _quotes(spelling: Spelling) -> str:
    return "\"'" if spelling.python else '"'


def _valid_enum_values(kind: str, option: Node, schema: Schema) -> list[Any]:
    """The enum's values of this type that meet the other keywords too."""
    kinds = ("integer", "number") if kind in ("integer", "number") else (kind,)
    rest = {key: value for key, value in option.items() if key != "enum"}
    values = [value for value in option["enum"] if type_of(value) in kinds]
    may_be_fraction = kind == "integer" and any(type(value) is float for value in values)
    check = schema.at(rest) if len(rest) > 1 or may_be_fraction else None
    return [value for value in values if not check or check.violation(value) is None]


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
