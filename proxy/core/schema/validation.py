"""Which rules of a normalised schema a value breaks. `jsonschema` does the work, in bounded time."""

import math
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from proxy.core.schema.normalize import PatternProperties, objects_in
from proxy.core.schema.patterns import MATCH_SECONDS, STRING_FORMATS, finds

_MAX_SECONDS = 1.0
"""The CPU time for one validation. With references, a short schema can take exponential time."""
_MAX_VIOLATIONS = 8
_MAX_QUOTED = 100
"""How many characters of the value a message may quote."""
_MAX_MESSAGE = 500
_NUMBER_RULES = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", "enum", "const"),
)
_STANDARD = Draft202012Validator.VALIDATORS


@dataclass(frozen=True)
class Violation:
    """One broken rule. `path` leads from the validated value to the part that breaks it."""

    path: tuple[str | int, ...]
    keyword: str
    message: str
    value: Any = field(default=None, compare=False)
    rule: Any = field(default=None, compare=False)
    """What the keyword is set to, such as 500 for a `maximum`."""

    @property
    def is_about_number(self) -> bool:
        """Whether a number breaks the rule, and another number would not."""
        wants_integer = self.keyword == "type" and "integer" in self.rule
        return _is_number(self.value) and (self.keyword in _NUMBER_RULES or wants_integer)

    def is_evaded_by(self, later: Any) -> bool:
        """Whether a later try has another number in the place of the one that broke the rule."""
        try:
            return self.is_about_number and _is_number(reduce(getitem, self.path, later))
        except (LookupError, TypeError):
            return False

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return f"${''.join(steps)}: {self.message}"


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def violations(schema: Any, value: Any) -> list[Violation]:
    """The first few rules that `value` breaks. One that cannot be checked in time is invalid."""
    try:
        _budget.set(_Budget(time.thread_time() + _MAX_SECONDS))
        keys = {key for each in objects_in(value) for key in each}
        # An empty registry: a remote reference would be an error, never a fetch.
        validator = _Validator(_with_literal_keys(schema, keys), registry=Registry())
        errors = islice(validator.iter_errors(value), _MAX_VIOLATIONS)
        return [_as_violation(_closest(error)) for error in errors]
    except (TimeoutError, RecursionError):
        return [Violation((), "", "checking it against the schema takes too long")]


def _closest(error: ValidationError) -> ValidationError:
    """For a union, the error of the branch that the value comes closest to.

    "Fits none of the alternatives" would not tell a model what to change. The closest branch has
    the value's type, then its discriminator, and then the fewest errors.
    """

    def distance(errors: list[ValidationError]) -> tuple[bool, bool, int]:
        other_type = any(e.validator == "type" and not e.relative_path for e in errors)
        other_tag = any(e.validator in ("const", "enum") and e.relative_path for e in errors)
        return other_type, other_tag, len(errors)

    while error.context:
        branches: dict[Any, list[ValidationError]] = {}
        for inner in error.context:
            branches.setdefault(tuple(islice(inner.relative_schema_path, 1)), []).append(inner)
        error = min(branches.values(), key=distance)[0]
    return error


def _as_violation(error: ValidationError) -> Violation:
    keyword, message, shown = str(error.validator), error.message, repr(error.instance)
    if len(shown) > _MAX_QUOTED:
        message = message.replace(shown, shown[:_MAX_QUOTED] + "...")
    # These messages of jsonschema do not say what the limit is.
    if message.endswith(("too long", "too short", "non-empty", "properties")):
        message += f" ({keyword} is {error.validator_value})"
    path = tuple(error.absolute_path)
    return Violation(path, keyword, message[:_MAX_MESSAGE], error.instance, error.validator_value)


@dataclass
class _Budget:
    """The CPU time that one validation has left: in all, and for its patterns.

    It belongs to the validating thread, and `deadline` is on that thread's CPU clock, so a busy
    machine does not use it up. jsonschema passes nothing of ours to the keyword functions below,
    so they find it in a context variable.
    """

    deadline: float
    pattern_seconds: float = MATCH_SECONDS

    def finds(self, pattern: str, text: str) -> bool:
        began = time.thread_time()
        found = finds(pattern, text, self.pattern_seconds)
        self.pattern_seconds -= time.thread_time() - began
        return found


_budget: ContextVar[_Budget] = ContextVar("budget")


def _with_literal_keys(schema: Any, keys: set[str]) -> Any:
    """`schema` with each pattern for keys replaced by those of `keys` that it matches.

    jsonschema runs the patterns of `patternProperties` itself, for that keyword and for
    `additionalProperties` and `unevaluatedProperties`, with no limit on time. So we run them first,
    within our limit, and give it harmless ones: with the keys `n1`, `n2` and `x`, the pattern `^n`
    becomes one for exactly `n1` or `n2`. A comment with its index keeps two of them from being equal.
    """
    if not keys:
        return schema
    if isinstance(schema, PatternProperties):
        literal = {}
        for index, (pattern, node) in enumerate(schema.items()):
            matched = [re.escape(key) for key in sorted(keys) if _budget.get().finds(pattern, key)]
            either = "|".join(matched) if matched else "(?!)"
            literal[rf"(?#{index})^(?:{either})\Z"] = _with_literal_keys(node, keys)
        return literal
    if isinstance(schema, dict):
        return {key: _with_literal_keys(node, keys) for key, node in schema.items()}
    return [_with_literal_keys(n, keys) for n in schema] if isinstance(schema, list) else schema


def _pattern(_validator: Any, pattern: str, value: Any, _node: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _budget.get().finds(pattern, value):
        yield ValidationError(f"{value!r} does not match the pattern {pattern}")


def _format(_validator: Any, name: str, value: Any, _node: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and name in STRING_FORMATS:
        if not re.fullmatch(STRING_FORMATS[name], value):
            needs = ", with seconds and a time zone" * ("time" in name)
            yield ValidationError(f"{value!r} is not a valid {name}{needs}")


def _multiple_of(_validator: Any, step: float, value: Any, _node: Any) -> Iterator[ValidationError]:
    """In decimal, as the numbers were written: in binary, 19.99 is no multiple of 0.01."""
    if _is_number(value):
        if abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value!r} is not a multiple of {step}")


def _additional_properties(
    validator: Any, others: Any, value: Any, node: Any
) -> Iterator[ValidationError]:
    """jsonschema's message would quote the patterns that `_with_literal_keys` made."""
    for error in _STANDARD["additionalProperties"](validator, others, value, node):
        if others is False and "patternProperties" in node:
            error.message = (
                error.message.rpartition(" any of the regexes")[0] + " patternProperties"
            )
        yield error


def _reference(validator: Any, target: str, value: Any, node: Any) -> Iterator[ValidationError]:
    """Only references can make the work explode, so this is where the deadline is checked."""
    if time.thread_time() > _budget.get().deadline:
        raise TimeoutError
    yield from _STANDARD["$ref"](validator, target, value, node)


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "additionalProperties": _additional_properties,
        "$ref": _reference,
    },
)
