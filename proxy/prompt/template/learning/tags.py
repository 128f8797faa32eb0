"""The rule `argument`, for calls that give each argument markers of its own."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from proxy.formats.rules import Kind
from proxy.prompt.template.learning.grammar import Rules, alternatives, joined, string, terms
from proxy.prompt.template.learning.markup import SLOT, Markup
from proxy.prompt.template.learning.sketch import with_key
from proxy.prompt.template.learning.turns import UnlearnableError

_KEY, _INNER_KEY, _WORD = "alpha_key", "inner_key", "redword"
_SPECIAL_STRING = 'red <b> & "word"\nblue'
"""A string that a template may treat specially, for example by putting it in CDATA."""
_NUMBER = 7319
_OTHER_TYPES = (0.25, [_NUMBER], {_INNER_KEY: _NUMBER}, False, None)
_WORD_AFTER_KEY = re.compile(r'" *\w+ *"$')
_PUNCTUATION = re.compile(r'"(?: |\\n)*(?:[!#-\[\]-~]|\\["\\]){1,2}(?: |\\n)*"')
"""A grammar's string of one or two ASCII characters, and whitespace."""
_LETTERS = re.compile(r"([^\W\d_]+)")
_VALUE, _TYPE = SLOT[Kind.RAW_VALUE], SLOT[Kind.TYPE]
_BOUNDED_TYPE = re.compile(rf"(?s){SLOT[Kind.KEY]}.*[^\w\s].*{_TYPE}[^\w\[\]|, ]")
"""A TYPE that the parser can delimit: punctuation separates it from the key, and the character
after it cannot be part of a type's name.
"""


@dataclass(frozen=True)
class _Wrapping:
    """The text before and after an argument's value, with slots for its key."""

    before: str
    after: str

    def terms(self, value: Kind) -> list[str]:
        return terms(Markup.of(self.before + SLOT[value] + self.after))


class ArgumentLearner:
    """Renders one argument with a value of each type, and sees how the markers around it change.

    `_head` and `_tail` are the text of a one-argument call before and after that argument. Cutting
    them off any other such call leaves its argument. No field changes after construction, and it is
    used by the thread of the `CallLearner` that made it.
    """

    def __init__(self, write: Callable[[dict[str, Any]], str], string_argument: Markup) -> None:
        """`write` renders a call with these arguments. `string_argument` is a sketch of one."""
        self._write = write
        self._string_argument = string_argument
        self._for_string = _Wrapping(*string_argument.text.split(_VALUE))
        before, _, after = self._sketch(_WORD, _WORD).partition(_VALUE)
        self._head = before.removesuffix(self._for_string.before)
        self._tail = after.removeprefix(self._for_string.after)

    def rules(self) -> Rules:
        """The rule `argument`, and the definition `ITEM` if arguments nest."""
        number = self._wrapping_of(_NUMBER, str(_NUMBER))
        if not number:
            raise UnlearnableError("it does not write a number as it writes other arguments")
        if self._wrapping_of(_SPECIAL_STRING, json.dumps(_SPECIAL_STRING)) == number:
            # Even strings are written as JSON, so one alternative covers every value.
            return {"argument": joined(self._checked(number.terms(Kind.JSON_VALUE)))}
        rules: Rules = {}
        if number != self._for_string:
            options = self._typed_alternatives(number)
        else:
            options = [terms(self._string_argument)]
            if item := self._item_key():
                rules["ITEM"] = string(item)
                options.append([term.replace("RAW_VALUE", "argument+") for term in options[0]])
        special = self._wrapping_of(_SPECIAL_STRING, _SPECIAL_STRING)
        if special and special != self._for_string:
            options.append(self._special_terms(special))
        return {"argument": alternatives([self._checked(option) for option in options])} | rules

    def _sketch(self, value: Any, spelling: str) -> str:
        before, found, after = self._write({_KEY: value}).partition(spelling)
        return with_key(before, after, _KEY, _VALUE) if found else ""

    def _wrapping_of(self, value: Any, *spellings: str) -> _Wrapping | None:
        """The text around `value`, if the template writes it in one of these spellings."""
        for spelling in spellings:
            text = self._sketch(value, spelling)
            if text and text.startswith(self._head) and text.endswith(self._tail):
                before, _, after = text.partition(_VALUE)
                return _Wrapping(before.removeprefix(self._head), after.removesuffix(self._tail))
        return None

    def _typed_alternatives(self, number: _Wrapping) -> list[list[str]]:
        """The alternatives where strings have other markers than numbers, as with `type="string"`.

        The other types share one alternative with a TYPE slot if the parser could delimit it.
        Otherwise each of their wrappings is listed.
        """
        found = (self._wrapping_of(value, json.dumps(value), str(value)) for value in _OTHER_TYPES)
        wrappings = list(dict.fromkeys([number, *filter(None, found)]))
        typed = next(filter(None, (_with_type(number, other) for other in wrappings[1:])), None)
        wrappings = [typed] if typed else wrappings
        return [
            self._string_terms(wrappings[0]),
            *(wrapping.terms(Kind.JSON_VALUE) for wrapping in wrappings),
        ]

    def _string_terms(self, other: _Wrapping) -> list[str]:
        """A string's markers, cut where the other values' TYPE begins, so that both begin alike."""
        lead, typed, _ = other.before.partition(_TYPE)
        text = self._string_argument.text.replace(_VALUE, SLOT[Kind.STRING_VALUE])
        markup = Markup(text, self._string_argument.cuts)
        if typed and text.startswith(lead):
            return terms(markup[: len(lead)]) + terms(markup[len(lead) :])
        return terms(markup)

    def _special_terms(self, special: _Wrapping) -> list[str]:
        """The markers around `_SPECIAL_STRING`. Like CDATA, they often lie inside a plain string's."""
        plain = self._for_string
        if not (special.before.startswith(plain.before) and special.after.endswith(plain.after)):
            return special.terms(Kind.STRING_VALUE)
        inner = special.before.removeprefix(plain.before), special.after.removesuffix(plain.after)
        at = len(plain.before)
        wrapped = _Wrapping(*inner).terms(Kind.STRING_VALUE)
        return [
            *terms(self._string_argument[:at]),
            *wrapped,
            *terms(self._string_argument[at + 1 :]),
        ]

    def _item_key(self) -> str:
        """The key of an array's items. It is empty unless containers nest as arguments do."""
        opener = re.escape(self._for_string.before.strip()).replace(
            SLOT[Kind.KEY], r"([\w:.-]{1,40})"
        )
        nested = self._write({_KEY: {_INNER_KEY: _WORD}})
        if _INNER_KEY not in re.findall(opener, nested):
            return ""
        keys = re.findall(opener, self._write({_KEY: [_WORD]}).partition(_WORD)[0])
        return keys[-1] if keys and keys[-1] != _KEY else ""

    @staticmethod
    def _checked(option: list[str]) -> list[str]:
        """Refuses an alternative in which the parser could not tell where a key or a value ends."""
        if any(_WORD_AFTER_KEY.match(term) for key, term in pairwise(option) if key == "KEY"):
            raise UnlearnableError("a key ends at a plain word, which keys may hold too")
        if not json.loads(option[-1] if option[-1].startswith('"') else '""').strip():
            raise UnlearnableError("no marker ends an argument's value")
        if option[-2] in ("RAW_VALUE", "STRING_VALUE") and _PUNCTUATION.fullmatch(option[-1]):
            raise UnlearnableError("a value ends at punctuation, which values may hold too")
        return option


def _with_type(one: _Wrapping, other: _Wrapping) -> _Wrapping | None:
    """Both wrappings as one, with TYPE for the one word between key and value in which they differ."""
    ours, theirs = _LETTERS.split(one.before), _LETTERS.split(other.before)
    if one.after != other.after or len(ours) != len(theirs):
        return None
    before = "".join(a if a == b else _TYPE for a, b in zip(ours, theirs, strict=True))
    readable = before.count(_TYPE) == 1 and _BOUNDED_TYPE.search(before)
    return _Wrapping(before, one.after) if readable else None
