"""The rule `argument`, for calls that give each argument markers of its own."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from proxy.formats.rules import Kind
from proxy.prompt.learning.grammar import Rules, alternatives, joined, string, terms
from proxy.prompt.learning.markup import SLOT, Markup
from proxy.prompt.learning.sketch import with_key
from proxy.prompt.learning.turns import UnlearnableError

_KEY, _INNER_KEY, _WORD = "alpha_key", "inner_key", "redword"
_SPECIAL = 'red <b> & "word"\nblue'
_NUMBER = 7319
_OTHER_TYPES = (0.25, [_NUMBER], {_INNER_KEY: _NUMBER}, False, None)
_WORD_AFTER_KEY = re.compile(r'" *\w+ *"$')
_PUNCTUATION = re.compile(r'"(?: |\\n)*(?:[!#-\[\]-~]|\\["\\]){1,2}(?: |\\n)*"')
"""A grammar's string of one or two ASCII characters, and whitespace."""
_LETTERS = re.compile(r"([^\W\d_]+)")
_VALUE, _TYPE = SLOT[Kind.RAW_VALUE], SLOT[Kind.TYPE]
_BOUNDED_TYPE = re.compile(rf"(?s){SLOT[Kind.KEY]}.*[^\w\s].*{_TYPE}[^\w\[\]|, ]")
"""Punctuation parts it from the key, and what follows it cannot be part of a type's name."""


@dataclass(frozen=True)
class _Form:
    """The text before and after an argument's value, with slots for its key."""

    before: str
    after: str

    def terms(self, value: Kind) -> list[str]:
        return terms(Markup.of(self.before + SLOT[value] + self.after))


class ArgumentLearner:
    """Writes one argument with a value of each type, and sees how the markers around it change."""

    def __init__(self, write: Callable[[dict[str, Any]], str], usual: Markup) -> None:
        """`write` gives the block of a call with these arguments. `usual` is a string argument."""
        self._write = write
        self._usual = usual
        self._string = _Form(*usual.text.split(_VALUE))
        before, _, after = self._sketch(_WORD, _WORD).partition(_VALUE)
        self._head = before.removesuffix(self._string.before)
        self._tail = after.removeprefix(self._string.after)

    def rules(self) -> Rules:
        number = self._form(_NUMBER, str(_NUMBER))
        if not number:
            raise UnlearnableError("it does not write a number as it writes other arguments")
        if self._form(_SPECIAL, json.dumps(_SPECIAL)) == number:
            return {"argument": joined(self._checked(number.terms(Kind.JSON_VALUE)))}
        rules: Rules = {}
        if number != self._string:
            ways = self._typed_ways(number)
        else:
            ways = [terms(self._usual)]
            if item := self._item_key():
                rules["ITEM"] = string(item)
                ways.append([term.replace("RAW_VALUE", "argument+") for term in ways[0]])
        special = self._form(_SPECIAL, _SPECIAL)
        if special and special != self._string:
            ways.append(self._special_terms(special))
        return {"argument": alternatives([self._checked(way) for way in ways])} | rules

    def _sketch(self, value: Any, spelling: str) -> str:
        before, found, after = self._write({_KEY: value}).partition(spelling)
        return with_key(before, after, _KEY, _VALUE) if found else ""

    def _form(self, value: Any, *spellings: str) -> _Form | None:
        for spelling in spellings:
            text = self._sketch(value, spelling)
            if text and text.startswith(self._head) and text.endswith(self._tail):
                before, _, after = text.partition(_VALUE)
                return _Form(before.removeprefix(self._head), after.removesuffix(self._tail))
        return None

    def _typed_ways(self, number: _Form) -> list[list[str]]:
        """A string's markers, and those of other values: with TYPE if it can be read, or listed."""
        found = (self._form(value, json.dumps(value), str(value)) for value in _OTHER_TYPES)
        forms = list(dict.fromkeys([number, *filter(None, found)]))
        typed = next(filter(None, (_with_type(number, other) for other in forms[1:])), None)
        forms = [typed] if typed else forms
        return [self._string_terms(forms[0]), *(form.terms(Kind.JSON_VALUE) for form in forms)]

    def _string_terms(self, other: _Form) -> list[str]:
        """A string's markers, cut where the other values' TYPE begins, so that both begin alike."""
        lead, typed, _ = other.before.partition(_TYPE)
        text = self._usual.text.replace(_VALUE, SLOT[Kind.STRING_VALUE])
        markup = Markup(text, self._usual.cuts)
        if typed and text.startswith(lead):
            return terms(markup[: len(lead)]) + terms(markup[len(lead) :])
        return terms(markup)

    def _special_terms(self, special: _Form) -> list[str]:
        """The markers of a string that needs guarding. They often lie inside the usual ones."""
        usual = self._string
        if not (special.before.startswith(usual.before) and special.after.endswith(usual.after)):
            return special.terms(Kind.STRING_VALUE)
        inner = special.before.removeprefix(usual.before), special.after.removesuffix(usual.after)
        at = len(usual.before)
        guarded = _Form(*inner).terms(Kind.STRING_VALUE)
        return [*terms(self._usual[:at]), *guarded, *terms(self._usual[at + 1 :])]

    def _item_key(self) -> str:
        """Where containers nest as arguments do: the key of an array's items."""
        opener = re.escape(self._string.before.strip()).replace(SLOT[Kind.KEY], r"([\w:.-]{1,40})")
        nested = self._write({_KEY: {_INNER_KEY: _WORD}})
        if _INNER_KEY not in re.findall(opener, nested):
            return ""
        keys = re.findall(opener, self._write({_KEY: [_WORD]}).partition(_WORD)[0])
        return keys[-1] if keys and keys[-1] != _KEY else ""

    @staticmethod
    def _checked(way: list[str]) -> list[str]:
        if any(_WORD_AFTER_KEY.match(term) for key, term in pairwise(way) if key == "KEY"):
            raise UnlearnableError("a key ends at a plain word, which keys may hold too")
        if not json.loads(way[-1] if way[-1].startswith('"') else '""').strip():
            raise UnlearnableError("no marker ends an argument's value")
        if way[-2] in ("RAW_VALUE", "STRING_VALUE") and _PUNCTUATION.fullmatch(way[-1]):
            raise UnlearnableError("a value ends at punctuation, which values may hold too")
        return way


def _with_type(one: _Form, other: _Form) -> _Form | None:
    """Both forms as one, with TYPE for the word in which they differ between key and value."""
    ours, theirs = _LETTERS.split(one.before), _LETTERS.split(other.before)
    if one.after != other.after or len(ours) != len(theirs):
        return None
    before = "".join(a if a == b else _TYPE for a, b in zip(ours, theirs, strict=True))
    readable = before.count(_TYPE) == 1 and _BOUNDED_TYPE.search(before)
    return _Form(before, one.after) if readable else None
