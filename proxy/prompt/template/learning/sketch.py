"""A sketch: a rendered block of probe calls, with a slot for each name, id, number, key and value."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from proxy.core.request import PastCall
from proxy.formats.rules import Kind
from proxy.prompt.template.learning.markup import LISTS, OBJECT, SLOT
from proxy.prompt.template.learning.turns import UnlearnableError

# No word contains another, so each can be found by a plain search. None has a digit, which would be
# taken for a counter. The keys are sorted, so it makes no difference if a template sorts them.
PROBES = tuple(
    PastCall(
        f"idprobe{mark}x",
        f"probe_{word}",
        {f"alpha_{word}": f"red{word}", f"beta_{word}": f"blue{word}"},
    )
    for mark, word in (("a", "one"), ("b", "two"), ("c", "three"))
)
_MAX_OBJECTS = 200
"""How many opening braces in a block are tried as the start of a JSON object."""


@dataclass(frozen=True)
class Sketch:
    text: str
    members: tuple[tuple[str, Kind | str], ...] = ()
    """A call object's keys and values. There are none where the name is its key."""
    quote: str = ""


def sketch_of(block: str, calls: tuple[PastCall, ...]) -> Sketch:
    """`block` is what the template wrote for `calls`, which are the first few of `PROBES`.

    The four styles of call are tried from the most specific to the most general.
    """
    if not all(call.name in block for call in calls):
        raise UnlearnableError("it does not write the name of the tool that is called")
    found = (
        _as_objects(block, calls)
        or _as_json(block, calls)
        or _as_literals(block, calls)
        or _as_tags(block, calls)
    )
    text = with_names(found.text, calls)
    return Sketch(_with_counters(text, len(calls)), found.members, found.quote)


def with_names(text: str, calls: tuple[PastCall, ...]) -> str:
    """Puts slots in place of the calls' ids and names.

    A template may mention the tool twice, as in a message header and again in the call. The last
    mention before the arguments becomes NAME, and the others become RECIPIENT.
    """
    for call in calls:
        text = text.replace(call.id, SLOT[Kind.ID]).replace(call.name, SLOT[Kind.RECIPIENT])
    if OBJECT in text:
        return text
    mention, data = SLOT[Kind.RECIPIENT], LISTS + SLOT[Kind.KEY]
    if text.count(mention) == len(calls):
        return text.replace(mention, SLOT[Kind.NAME])
    return re.sub(f"{mention}(?=[^{mention}{data}]*[{data}])", SLOT[Kind.NAME], text)


def _json_objects(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every JSON object in the text, nested ones too, each with its spelling."""
    decoder = json.JSONDecoder()
    for brace in list(re.finditer(r'\{\s*"', text))[:_MAX_OBJECTS]:
        try:
            value, end = decoder.raw_decode(text, brace.start())
        except (ValueError, RecursionError):
            continue
        yield text[brace.start() : end], value


def _as_objects(block: str, calls: tuple[PastCall, ...]) -> Sketch | None:
    """Each call is one JSON object that holds both the name and the arguments."""
    objects = []
    for call in calls:
        for spelling, value in _json_objects(block):
            held = list(value.values())
            named = call.name in held and all(
                isinstance(v, str) or v == call.arguments for v in held
            )
            if call.arguments in held and (named or list(value) == [call.name]):
                objects.append(value)
                block = block.replace(spelling, OBJECT)
                break
        else:
            return None
    if list(objects[0]) == [calls[0].name]:
        return Sketch(block)
    members = ((key, _member([each.get(key) for each in objects], calls)) for key in objects[0])
    return Sketch(block, tuple(members))


def _member(values: list[Any], calls: tuple[PastCall, ...]) -> Kind | str:
    """What a key of the call object holds, from its value in each call."""
    first = values[0]
    if first in (calls[0].name, calls[0].arguments):
        return Kind.NAME if isinstance(first, str) else Kind.ARGUMENTS
    for kind, start in ((Kind.INDEX, 0), (Kind.ORDINAL, 1)):
        if values == [str(start + number) for number in range(len(calls))]:
            return kind
    return Kind.ID if calls[0].id in first or values.count(first) < len(values) else str(first)


def _as_json(block: str, calls: tuple[PastCall, ...]) -> Sketch | None:
    """The arguments are a JSON object, and the name stands outside it."""
    for call in calls:
        spelling = next((s for s, value in _json_objects(block) if value == call.arguments), None)
        if not spelling:
            return None
        block = block.replace(spelling, SLOT[Kind.ARGUMENTS])
    return Sketch(block)


def _as_literals(block: str, calls: tuple[PastCall, ...]) -> Sketch | None:
    """The arguments are `(key="value")`, or `{key:value}` with a quote of the family's own."""
    shapes = (
        (Kind.PYTHON_ARGUMENTS, r"""\(\s*{}\s*=\s*(["']){}\1\s*,\s*{}\s*=\s*\1{}\1\s*\)"""),
        (Kind.QUOTED_ARGUMENTS, r"\{{\s*{}\s*:\s*(\S{{1,40}}?){}\1\s*,\s*{}\s*:\s*\1{}\1\s*\}}"),
    )
    for kind, pattern in shapes:
        text, quote = block, ""
        for call in calls:
            words = (word for member in call.arguments.items() for word in member)
            if not (found := re.search(pattern.format(*words), text)):
                break
            text, quote = text.replace(found[0], SLOT[kind]), found[1]
        else:
            return Sketch(text, quote=quote * (kind is Kind.QUOTED_ARGUMENTS))
    return None


def _as_tags(block: str, calls: tuple[PastCall, ...]) -> Sketch:
    """Each argument is a key and then a value, with markers of any kind around them."""
    for call in calls:
        for key, value in call.arguments.items():
            before, _, after = block.partition(value)
            if before.count(key) != 1 or (not after and value not in block) or value in after:
                raise UnlearnableError("it does not write each argument as a key and then a value")
            block = with_key(before, after, key, SLOT[Kind.RAW_VALUE])
    return Sketch(block)


def with_key(before: str, after: str, key: str, value: str) -> str:
    """The sketch of one argument. The key is KEY before the value, and END_KEY after it."""
    return before.replace(key, SLOT[Kind.KEY]) + value + after.replace(key, SLOT[Kind.END_KEY])


def _with_counters(text: str, count: int) -> str:
    """Puts slots in place of digits that count the calls, from 0 or from 1.

    Digits belong to one counter if they have the same characters on either side.
    """
    places: dict[str, list[re.Match[str]]] = defaultdict(list)
    for number in re.finditer(r"(?<![0-9])[0-9](?![0-9])", text):
        start, end = number.span()
        places[text[max(start - 1, 0) : start].strip() + text[end : end + 1].strip()].append(number)
    for numbers in places.values():
        mentions = len(numbers) // count
        for kind, first in ((Kind.INDEX, 0), (Kind.ORDINAL, 1)):
            counted = [str(first + call) for call in range(count) for _ in range(mentions)]
            if count > 1 and [number[0] for number in numbers] == counted:
                for number in numbers:
                    text = text[: number.start()] + SLOT[kind] + text[number.end() :]
    return text
