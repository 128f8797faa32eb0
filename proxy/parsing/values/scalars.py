"""Numbers and constants as models spell them, and the JSON for each."""

import re

from proxy.core.schema import Schema

NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
CONSTANTS = {"true": "true", "false": "false", "null": "null"}
CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
LONGEST_NUMBER = 400
"""Longer text is not converted to a number, since Python refuses to convert very long integers."""

_LOOSE_NUMBER = re.compile(r"(?:\+|(-))?(0|[1-9][0-9_]*|(?=\.[0-9]))(?:\.([0-9]*))?")
_LEADING_ZEROS = re.compile(r"^([+-]?)0+(?=[0-9])")
_OTHER_BASE = re.compile(r"(?i)[+-]?0(?:x[0-9a-f]+|o[0-7]+|b[01]+)")


def loose_number(word: str) -> str:
    """JSON for a decimal number as Python spells it, such as `1_000` or `.5`. Otherwise nothing."""
    if NUMBER.fullmatch(word):
        return word
    loose = _LOOSE_NUMBER.fullmatch(word)
    if not loose:
        return ""
    fraction = "" if loose[3] is None else "." + (loose[3] or "0")
    return (loose[1] or "") + (loose[2].replace("_", "") or "0") + fraction


def as_json_scalar(word: str, schema: Schema) -> str:
    """JSON for a spelling such as `08` or `TRUE`, if the schema leaves one reading. Otherwise nothing.

    Where a string is allowed, `007` may be meant as it stands.
    """
    if schema.allows("string") or len(word) > LONGEST_NUMBER or word in CONSTANTS:
        return ""
    if "boolean" in schema.types and word.lower() in ("true", "false"):
        return word.lower()
    if not {"integer", "number"} & schema.types or NUMBER.fullmatch(word):
        return ""
    if _OTHER_BASE.fullmatch(word):
        return str(int(word, 0))
    return loose_number(_LEADING_ZEROS.sub(r"\1", word))
