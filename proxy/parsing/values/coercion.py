"""Giving a piece of text the type that its schema declares, such as 3 for "3" and an integer.

A value changes its type only where the schema leaves one reading. Results are JSON text.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from proxy.core.events import RepairKind
from proxy.core.schema import ANY, Schema, type_of
from proxy.parsing.values.scalars import CONSTANTS, LONGEST_NUMBER, NUMBER, as_json_scalar
from proxy.parsing.values.strings import escape

Note = Callable[[str], None]
"""Reports a repair by its kind."""


@dataclass(frozen=True)
class Coercer:
    """Converts whole texts, and reports each conversion to `note`. `values.coercer` makes one.

    Text may hold an object or an array, whose strings may need converting in turn. The reader of
    values therefore depends on this class, and hands itself in as `read_container`.
    """

    note: Note
    read_container: Callable[[str, Schema, Note], str | None]

    def from_string(self, text: str, schema: Schema) -> str:
        """For text that was written as a string. It stays one unless the schema forbids that."""
        if not schema.allows("string") and (typed := self._literal(text, schema, self.note)):
            self.note(RepairKind.WRONG_TYPE)
            return typed
        return self._string(text, schema)

    def from_untyped(self, text: str, schema: Schema) -> str:
        """For raw text between tags, which takes its type from the schema.

        Where a string and another type are both allowed, only an exact literal gets the other
        type: `3` is then a number, while ` 3` and `03` stay strings.
        """
        if not schema.allows("string"):
            return self.from_json(text, schema)
        if schema.types != {"string"} and text == text.strip():
            repairs: list[str] = []
            typed = self._literal(text, schema, repairs.append)
            # A key that the schema forbids has no options, and so no type to check against.
            if typed and not repairs:
                if not (schema.options and schema.violations(json.loads(typed))):
                    return typed
        return self._string(text, schema)

    def from_json(self, text: str, schema: Schema) -> str:
        """For raw text that should be a literal. Text that is not one stays a string."""
        typed = self._literal(text, schema, self.note)
        if typed is None and text.lstrip().startswith('"'):
            try:
                return self.from_string(json.loads(text, strict=False), schema)
            except ValueError:
                pass
        if typed is None and "string" not in schema.types:
            typed = self._literal(text, ANY, self.note)
        if typed is None and text.strip() and not schema.allows("string"):
            self.note(RepairKind.NOT_A_LITERAL)
        return typed or self._string(text, schema)

    def _literal(self, text: str, schema: Schema, note: Note) -> str | None:
        """`text` as JSON, if all of it is one literal of an allowed type other than a string.

        The repairs that this takes are reported only if it succeeds.
        """
        stripped = text.strip()
        if not stripped or stripped[0] in "\"'":
            return None
        repairs: list[str] = []
        if respelled := as_json_scalar(stripped, schema):
            stripped = respelled
            repairs.append(RepairKind.WRONG_TYPE)
        if stripped[0] in "{[(":
            literal = self.read_container(stripped, schema, repairs.append)
            if literal is None:
                return None
            kind = "object" if literal[0] == "{" else "array"
        elif stripped in CONSTANTS or (
            len(stripped) < LONGEST_NUMBER and NUMBER.fullmatch(stripped)
        ):
            literal = CONSTANTS.get(stripped, stripped)
            value = json.loads(literal)
            kind = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
        else:
            return None
        if not schema.allows(kind) and not (kind == "integer" and schema.allows("number")):
            return None
        for repair in repairs:
            note(repair)
        return literal

    def _string(self, text: str, schema: Schema) -> str:
        """An enum's member that differs only in letter case gets its declared spelling."""
        if (listed := schema.enum_strings) and text not in listed:
            alike = [member for member in listed if member.casefold() == text.casefold()]
            if len(alike) == 1:
                self.note(RepairKind.WRONG_CASE_VALUE)
                text = alike[0]
        return f'"{escape(text)}"'
