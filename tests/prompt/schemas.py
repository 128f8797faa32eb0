"""A schema of each kind that some template hides.

Each word that starts with `zz`, and each number from 80000 up, must reach the model.
"""

import json
import re
from enum import IntEnum
from itertools import count
from typing import Annotated, Literal

from pydantic import BaseModel, Field

KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum", "default")
_numbers = count(81000)


def number():
    return next(_numbers)


def word():
    return f"zz{number()}"


def text():
    return {"type": "string", "description": word()}


def choice():
    return {"type": "string", "enum": [word(), word()]}


def of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


def record(**more):
    return of(**{word(): text(), word(): choice()}, **more)


def array(items):
    return {"type": "array", "items": items}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def keywords(**more):
    return of(**{name: text() for name in KEYWORDS} | more)


def nested(depth):
    return record(inner=nested(depth - 1)) if depth else text()


class Depth(IntEnum):
    SHALLOW = 89001
    DEEP = 89002


class Sail(BaseModel):
    """zzSailDoc"""

    type: Literal["zzsail"]
    zzarea: float = Field(gt=89003, description="zzSquareMetres")


class Motor(BaseModel):
    type: Literal["zzmotor"]
    zzfuel: Literal["zzdiesel", "zzpetrol"] | None = None


class Boat(BaseModel):
    description: str = Field(description="zzOneLine")
    zzdrive: Annotated[Sail | Motor, Field(discriminator="type")]
    zztender: "Boat | None" = None


class Berth(BaseModel):
    zzboats: list[Boat]
    zzdepth: Depth = Depth.DEEP
    zzspot: tuple[Depth, Literal["zznorth"]] | None = None
    zzspares: dict[str, Motor] = {}


KINDS = {
    "ref": of(a=ref("A")) | {"$defs": {"A": record(b=ref("B")), "B": record()}},
    "definitions": of(a={"$ref": "#/definitions/A"}) | {"definitions": {"A": record()}},
    "ref_with_siblings": of(a=ref("A") | record() | {"description": word()})
    | {"$defs": {"A": record()}},
    "ref_at_root": ref("A") | {"$defs": {"A": record()}},
    "recursive": of(a=ref("A")) | {"$defs": {"A": record(more=array(ref("A")))}},
    "recursive_root": record(more={"$ref": "#"}),
    "optional": of(a={"anyOf": [record(), {"type": "null"}], "default": None}),
    "any_of": of(a={"anyOf": [record(), choice(), array(record())]}),
    "one_of": of(a={"oneOf": [record(tag={"const": word()}), record(tag={"const": word()})]}),
    "all_of": of(a={"allOf": [record(), record()]}),
    "two_unions": of(a={"allOf": [{"anyOf": [record(), record()]} for _ in range(2)]}),
    "union_beside_fields": of(a=record() | {"oneOf": [record(), record()]}),
    "any_of_at_root": {"anyOf": [record(tag={"const": word()}), record(tag={"const": word()})]},
    "one_of_at_root": record() | {"oneOf": [record(), record()]},
    "all_of_at_root": {"allOf": [record(), record()]},
    "type_list": of(
        a={"type": ["string", "null"], "enum": [word(), None]},
        b=record() | {"type": ["object", "null"]},
        c=array(record()) | {"type": ["array", "string"]},
    ),
    "const": of(a={"const": word()}, b={"type": "integer", "const": number()}),
    "labelled_enum": of(a={"oneOf": [{"const": number(), "title": word()} for _ in range(2)]}),
    "string_enum": of(a=choice()),
    "integer_enum": of(a={"type": "integer", "enum": [80998, 80999], "default": 80999}),
    "mixed_enum": of(a={"enum": [word(), number(), True, None]}),
    "array_of_objects": of(a=array(record())),
    "array_of_enums": of(a=array(choice()), b=array({"type": "integer", "enum": [number()]})),
    "nested_arrays": of(a=array(array(record())), b=array(array(array(choice())))),
    "tuple": of(a={"type": "array", "prefixItems": [choice(), record()]}),
    "old_tuple": of(a=array([choice(), record()])),
    "map": of(a={"type": "object", "additionalProperties": record()}),
    "map_beside_fields": of(a=record() | {"additionalProperties": choice()}),
    "map_at_root": record() | {"additionalProperties": choice()},
    "pattern_map": of(a={"type": "object", "patternProperties": {word(): record()}}),
    "nested_descriptions": nested(9),
    "keyword_names": keywords(),
    "nested_keyword_names": of(a=keywords(properties=keywords()), b=array(keywords())),
    "rules": of(
        a={"type": "integer", "minimum": number(), "default": number()},
        b={"type": "string", "pattern": word(), "format": word(), "maxLength": number()},
        c=of(d={"type": "number", "exclusiveMaximum": number()}),
    ),
    "condition": of(a=record() | {"if": of(b={"const": word()}), "then": record()}),
    "pydantic": Berth.model_json_schema(),
}


def declared(kind):
    return {"type": "function", "function": {"name": kind, "parameters": KINDS[kind]}}


def hidden_words(kind, prompt):
    words = set(re.findall(r"\bzz\w+|\b8\d{4}\b", json.dumps(KINDS[kind])))
    assert words
    return sorted(word for word in words if word not in prompt)
