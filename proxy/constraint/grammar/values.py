"""The literals that a schema allows, in JSON, in Python's spelling, or with custom quotes.

llguidance's own `%json` fixes the order of keys, so it is used for single numbers and strings only.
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
    Lark,
    Relaxed,
    compiles,
    one_of,
    quoted,
)
from proxy.constraint.grammar.numbers import NUMBER_BOUNDS, NUMBERS, Numbers
from proxy.constraint.grammar.patterns import (
    length_of,
    patterns_of,
    plain_text,
    raw_text,
    short_bounds,
    whole_match,
)
from proxy.core.schema import TYPES, UNMET, Node, Schema, type_of
from proxy.core.schema.defects import has_room, is_satisfiable

# The keywords that no grammar holds, each with the values that make it demand nothing.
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
_KEYWORD = _BARE_KEY.replace("+ -", "+: -")
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_MAX_DEPTH = 40
_MAX_RULES = 4000
_MAX_ITEMS = 10_000
_ALWAYS_HELD = frozenset(
    {"type", "description", "enum", "const", "anyOf"}
    | {"properties", "required", "additionalProperties", "items"}
)
_MAX_PLAIN_PARTS = 400


@dataclass(frozen=True)
class Spelling:
    """`mended`: the parser will read this, so slips that it mends without loss may stand."""

    python: bool = False
    quote: str = ""
    mended: bool = True


@dataclass(frozen=True)
class Property:
    """With no `key`: any other key that the schema allows, described by `names`."""

    key: str | None
    schema: Schema
    path: str
    required: bool = False
    names: str | None = None


class Values:
    """The rules for one tool's schema, or for the answer's."""

    def __init__(self, lark: Lark, owner: str, free_form: tuple[str, str] | None = None) -> None:
        """With `free_form`, a custom tool's grammar, the string follows that."""
        self.lark = lark
        self.free_form = free_form
        self._owner = owner
        self._rules: dict[tuple[object, str], str] = {}
        self._first_rule = len(lark)
        self._depth = 0
        self._numbers = Numbers(lark)

    def relaxer(self, path: str) -> Callable[[str], None]:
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
                for keyword, idle in (_UNENFORCED[""] | _UNENFORCED.get(kind, {})).items():
                    if keyword in option and option[keyword] not in idle:
                        relax(keyword)
                kept = self.lark.enforceable(kind, option, relax)
                if "enum" in kept:
                    if allowed := _allowed(kind, kept, schema):
                        yield kind, kept | {"enum": allowed}
                elif has_room(kind, kept):
                    yield "number" if kept.get("type") == ["number"] else kind, kept

    def shared(self, key: object, schema: Schema, path: str, body: Callable[[Schema], str]) -> str:
        """One rule for each schema and purpose, so that a schema may refer to itself."""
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
        def body(schema: Schema) -> str:
            found = [(k, o) for k, o in self.alternatives(schema, path) if k in kinds]
            found = found or [(kind, {}) for kind in kinds]
            return one_of(self._typed(kind, schema.at(o), spelling, path) for kind, o in found)

        return self.shared((spelling, kinds), schema, path, body)

    def properties(self, schema: Schema, path: str) -> list[Property]:
        """Of one object alternative: the required first, and last the other keys that it allows."""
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
        # A closed grammar has only the keys that the schema speaks of.
        spoken_of = self.lark.closed and ("properties" in option or patterns)
        unsaid = option.get("unevaluatedProperties", not spoken_of) if self.lark.closed else True
        unmatched = f"~{one_of(patterns)}" if patterns else ""
        kinds = {**patterns, unmatched: option.get("additionalProperties", unsaid)}
        return [
            Property(None, schema.at(node), f"{path}.*", names=_all_of(names, matching))
            for matching, node in kinds.items()
            if is_satisfiable(schema.at(node))
        ]

    def other_key(self, schema: Schema, other: Property, characters: str) -> str:
        """A terminal for a key that is not declared."""
        taken = [*schema.node.get("properties", ()), *schema.node.get("required", ())]
        return self.lark.but(
            f"({characters} & {other.names})" if other.names else characters, taken
        )

    def members(
        self, schema: Schema, spelling: Spelling, path: str, *, keywords: bool = False
    ) -> str:
        """What stands between an object's braces or, with `keywords`, a Python call's parentheses."""
        lark, space = self.lark, f"{self.lark.space}?"
        bare = keywords or bool(spelling.quote)
        rules = []
        found = self.properties(schema, path)
        for member in found:
            if member.key is not None:
                key = self._key(member.key, spelling, bare=bare)
            elif bare:
                key = lark.terminal(
                    self.other_key(schema, member, _KEYWORD if keywords else _BARE_KEY)
                )
                if not keywords and not lark.closed:
                    # The lexer never goes back, so the parts around a colon are terminals apart.
                    key = lark.rule(f'({lark.terminal(_BARE_KEY)} ":")* {key}')
            elif len(found) == 1 and not member.names:
                key = self._string({}, spelling, path)
            else:
                name = self.other_key(schema, member, r"""/[^"'\\\x00-\x1f\x7f]{0,128}/""")
                key = lark.terminal(
                    one_of(f"{q} {name} {q}" for q in map(quoted, _quotes(spelling)))
                )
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
        return spelling.mended and not self.lark.closed

    def _key(self, key: str, spelling: Spelling, *, bare: bool) -> str:
        spellings = self._literals(key, Spelling(spelling.python))
        plain = key and key == key.strip() and not set(key) & set("\n=,{}()[]\"'<`")
        if spelling.quote:
            spellings = self._literals(key, spelling)
        return self.lark.terminal(
            one_of(
                [quoted(key), *spellings[: bool(spelling.quote)]] if bare and plain else spellings
            )
        )

    def _typed(self, kind: str, schema: Schema, spelling: Spelling, path: str) -> str:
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

    def plain_scalars(self, kind: str, option: Node, path: str) -> str:
        """A terminal for a number, a boolean or null. It cannot hold a number's bounds."""
        if values := option.get("enum") or _CONSTANTS.get(kind):
            return one_of(
                t for value in values for t in self._literals(value, Spelling(python=True))
            )
        for keyword in sorted(option.keys() & NUMBER_BOUNDS):
            self.relaxer(path)(keyword)
        return NUMBERS[kind]

    def _literals(self, value: Any, spelling: Spelling) -> list[str]:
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
                f"{lark.marker(spelling.quote)} {inside} {lark.spelled(spelling.quote)}"
            )
        if patterns := patterns_of(option, relax):
            demands = {"type": "string", "allOf": [{"pattern": each} for each in patterns]}
            escaped = f"%json {json.dumps(demands | short_bounds(option, relax))}"
            simple = rf"""({plain_text(option, relax)} & /[^"'\\\x00-\x1f]*/)"""
            options = [lark.terminal(f"{q} {simple} {q}") for q in map(quoted, _quotes(spelling))]
            return one_of([lark.rule(escaped), *options[1:]] if compiles(escaped) else options)
        length, lenient = length_of(option), self._lenient(spelling)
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
        return lark.terminal(one_of(options))

    def items(
        self, schema: Schema, path: str, item: Callable[[Schema, str], str], separator: str
    ) -> str:
        """An array alternative's items, each by `item`."""
        option, relax = schema.node, self.relaxer(path)
        fixed = [
            item(schema.at(node), f"{path}[{i}]")
            for i, node in enumerate(option.get("prefixItems", ()))
        ]
        unsaid = option.get("unevaluatedItems", True) if "contains" not in option else True
        later = schema.at(option.get("items", unsaid))
        least, most = (
            max(int(min(option.get("minItems", 0), 1e9)), 0),
            option.get("maxItems", float("inf")),
        )
        if least > _MAX_ITEMS:
            relax("minItems")
            least = 0
        if _MAX_ITEMS < most < float("inf"):
            relax("maxItems")
            most = float("inf")
        if not is_satisfiable(later):
            most = min(most, len(fixed))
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
            # A trailing comma is let through: refusing the bracket after it would invent an item.
            listed = f'({listed.removesuffix("?")} ("," {space})?)' + "?" * listed.endswith("?")
        brackets = ("[]", "()") if spelling.python and self._lenient(spelling) else ("[]",)
        listed = self.lark.rule(f"{space} {listed}")
        return one_of(f'("{pair[0]}" {listed} "{pair[1]}")' for pair in brackets)


def is_plain(schema: Schema) -> bool:
    """Whether the schema is so small and simple that its rules surely relax nothing."""
    places = [(schema.node, 0)]
    for node, depth in places:  # the list grows meanwhile
        if isinstance(node, dict):
            if node.keys() - _ALWAYS_HELD or len(node.get("required", ())) > MAX_TRACKED:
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


def _all_of(*terminals: str | None) -> str | None:
    return f"({' & '.join(filter(None, terminals))})" if any(terminals) else None


def _quotes(spelling: Spelling) -> str:
    return "\"'" if spelling.python else '"'


def _allowed(kind: str, option: Node, schema: Schema) -> list[Any]:
    """The enum's values of this type that meet the other keywords too."""
    kinds = ("integer", "number") if kind in ("integer", "number") else (kind,)
    rest = {key: value for key, value in option.items() if key != "enum"}
    values = [value for value in option["enum"] if type_of(value) in kinds]
    may_be_fraction = kind == "integer" and any(type(value) is float for value in values)
    check = schema.at(rest) if len(rest) > 1 or may_be_fraction else None
    return [value for value in values if not check or check.violation(value) is None]


def _exactly(value: Any) -> Node:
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
