"""The rules `start`, `call` and `argument`: what repeats in a block of calls, and what is around it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from proxy.core.request import Message, PastCall
from proxy.formats.rules import Kind
from proxy.prompt.template.learning.grammar import (
    Rules,
    alternatives,
    either,
    joined,
    string,
    terms,
)
from proxy.prompt.template.learning.layout import TurnLayout
from proxy.prompt.template.learning.markup import (
    LISTS,
    OBJECT,
    SLOT,
    RatedText,
    is_markup,
    last_marker,
    markers,
    repetition,
    same_but_for_spacing,
)
from proxy.prompt.template.learning.sketch import PROBES, Sketch, sketch_of, with_key, with_names
from proxy.prompt.template.learning.turns import TurnRenderer, UnlearnableError

_NAME, _KEY, _VALUE, _TYPE = (SLOT[k] for k in (Kind.NAME, Kind.KEY, Kind.RAW_VALUE, Kind.TYPE))
_COUNTERS = SLOT[Kind.INDEX] + SLOT[Kind.ORDINAL]
_CORE = _NAME + LISTS + _KEY + _VALUE + SLOT[Kind.END_KEY]
"""The slots that every call has, which show where each call lies in a sketch."""
_ID = re.compile(rf"[\w.:/#{_NAME}{_COUNTERS}-]*{_NAME}[\w.:/#{_COUNTERS}-]*")
"""A word with the tool's name in it, such as `functions.NAME:INDEX`."""
_NO_CALL = re.compile(r'"(no[_-]\w{1,30}|none)", ?"\w{1,30}": ?\{\}')
"""A call object in a prompt, with which the model is told to say that no tool fits."""
_EMPTY_LISTS = {
    SLOT[Kind.ARGUMENTS]: "{}",
    SLOT[Kind.QUOTED_ARGUMENTS]: "{}",
    SLOT[Kind.PYTHON_ARGUMENTS]: "()",
}

_OUTER_KEY, _INNER_KEY, _WORD = "alpha_key", "inner_key", "redword"
_SPECIAL_STRING = 'red <b> & "word"\nblue'
"""A string that a template may treat specially, for example by putting it in CDATA."""
_NUMBER = 7319
_OTHER_TYPES = (0.25, [_NUMBER], {_INNER_KEY: _NUMBER}, False, None)
_WORD_AFTER_KEY = re.compile(r'" *\w+ *"$')
_PUNCTUATION = re.compile(r'"(?: |\\n)*(?:[!#-\[\]-~]|\\["\\]){1,2}(?: |\\n)*"')
"""A grammar's string of one or two ASCII characters, and whitespace."""
_LETTERS = re.compile(r"([^\W\d_]+)")
_BOUNDED_TYPE = re.compile(rf"(?s){_KEY}.*[^\w\s].*{_TYPE}[^\w\[\]|, ]")
"""A TYPE that the parser can delimit: punctuation separates it from the key, and the character
after it cannot be part of a type's name.
"""


@dataclass(frozen=True)
class _Block:
    """A sketch of calls, divided as `before call (separator call)* after`."""

    before: RatedText
    call: RatedText
    separator: RatedText | None
    """None where the template takes one call in a turn."""
    after: RatedText


class CallLearner:
    """Learns the rules for one spelling of a template's calls. It is used once.

    `rules` fills `_rules`, which begins with `start` and `call` so that they lead the file. It also
    sets `stops`, if the block's last marker is what ends the turn.
    """

    def __init__(self, renderer: TurnRenderer, layout: TurnLayout) -> None:
        self.stops: tuple[str, ...] = ()
        self._renderer = renderer
        self._layout = layout
        self._rules: Rules = {"start": "", "call": ""}

    def rules(self) -> Rules:
        """Learns the rules from a block of several calls, and checks them against a single call."""
        probes = PROBES if self._renderer.quirks.parallel_calls else PROBES[:1]
        if probes[-1].name not in self._write(probes):
            probes = probes[:2]  # some templates end the turn after a second call
        sketch = sketch_of(self._write(probes), probes)
        block = _split_block(self._markup_of(sketch.text), len(probes))
        if not self._has_known_ending(probes):
            block = self._take_stop(block, last_marker(sketch.text))
        single = _without_counters(sketch_of(self._write(PROBES[:1]), PROBES[:1]).text)
        before, found, after = single.partition(_without_counters(block.call.text).strip())
        if not found:
            raise UnlearnableError("it writes a single call unlike one of several")
        self._rules["start"] = self._start_rule(block, before, after)
        self._rules["call"] = self._call_rule(block.call, after)
        self._define_extras(sketch)
        return self._rules

    def _take_stop(self, block: _Block, last: str) -> _Block:
        """Makes the block's `last` marker a stop, unless that marker also ends each of several calls."""
        if not is_markup(last):
            return block
        if block.separator is None and block.call.text.endswith(last):
            block = replace(block, call=block.call[: -len(last)], after=block.call[-len(last) :])
        if block.after.text.endswith(last):
            self.stops = (last,)
        return block

    def _markup_of(self, text: str) -> RatedText:
        """The sketch with its possible cuts.

        If the calls begin with a frame, that frame is joined to the next marker. On its own, the
        parser would drop it like any other frame.
        """
        lead = self._layout.call_lead
        if not lead or not text.lstrip().startswith(lead):
            return RatedText.of(text)
        text = text.lstrip()
        return RatedText.of(text).joined_up_to(
            len(text) - len(text.removeprefix(lead).lstrip()) + 1
        )

    def _write(self, calls: tuple[PastCall, ...]) -> str:
        """The block that the template writes for these calls, or "" if it refuses them."""
        turn = self._renderer.turn(Message("assistant", calls=calls))
        return self._layout.block(turn.output) if turn else ""

    def _write_one(self, arguments: dict[str, Any]) -> str:
        return self._write((replace(PROBES[0], arguments=arguments),))

    def _has_known_ending(self, calls: tuple[PastCall, ...]) -> bool:
        """Whether a known ending follows the calls. If none does, their last marker may be one."""
        message = Message("assistant", calls=calls)
        turns = (self._renderer.turn(message), self._renderer.past_turn(message))
        return any(turn and self._layout.until_end(turn.output) != turn.output for turn in turns)

    def _start_rule(self, block: _Block, single_before: str, single_after: str) -> str:
        """The body of `start`, with a second alternative if a single call has other markers."""
        before, after = terms(block.before), terms(block.after)
        wrapped = bool(block.before.text.strip())
        if self.stops:  # generation ends at a stop, so the parser may never see that marker
            after[-1] = f"{after[-1]}?" if wrapped else f"( | {after[-1]})"
        may_be_empty = wrapped and len(markers(block.after.text)) > len(self.stops)
        if block.separator is None:
            calls = "call"
        elif block.separator.text:
            calls = f"call ({joined(terms(block.separator))} call)*"
            calls = f"({calls})?" if may_be_empty else calls
        else:
            calls = "call*" if may_be_empty else "call+"
        several = joined(before, calls, after)
        if same_but_for_spacing(single_before, block.before.text) and same_but_for_spacing(
            single_after, block.after.text
        ):
            return several
        single = RatedText.of(single_before + OBJECT + single_after)
        at = len(single_before)
        return f"{several}\n     | {joined(terms(single[:at]), 'call', terms(single[at + 1 :]))}"

    def _call_rule(self, call: RatedText, block_end: str) -> str:
        """The body of `call`. `block_end` is what follows the call in a block that has no other."""
        if OBJECT in call.text:
            return joined(terms(call))
        name, first = call.text.find(_NAME), min(call.find(LISTS + _KEY))
        if not 0 <= name < first:
            return joined(terms(call))
        start, end, arguments = first, first + 1, terms(call[first : first + 1])
        if _KEY in call.text:
            start, end = self._define_argument(call[name + 1 :], name + 1)
            arguments = ["argument*"]
        empty = _EMPTY_LISTS.get(call.text[first], "")
        expected = call.text[name + 1 : start] + empty + call.text[end:]
        bare = self._after_name_without_arguments(_mentions(call, name), block_end)
        if same_but_for_spacing(_without_counters(expected), bare) or (
            not bare and not self._write_one({})
        ):
            return joined(self._head(call[:start]), arguments, terms(call[end:]))
        # In a call without arguments, the template also leaves out the markers around them. So the
        # rule needs one alternative with arguments, and one without.
        shared = _common_head(call[name + 1 : start], bare)
        filled = joined(
            terms(call[name + 1 + shared : start]),
            [term.replace("*", "+") for term in arguments],
            terms(call[end:]),
        )
        unfilled = joined(terms(RatedText.of(bare)[shared:]))
        return joined(self._head(call[: name + 1 + shared]), either([filled, unfilled]))

    def _after_name_without_arguments(self, mentions: int, block_end: str) -> str:
        """What the template writes after the name, in a call that has no arguments."""
        text = with_names(self._write_one({}), PROBES[:1])
        rest = re.split(f"[{_NAME}{SLOT[Kind.RECIPIENT]}]", text, maxsplit=mentions)[-1]
        return rest.rstrip().removesuffix(block_end.rstrip())

    def _head(self, head: RatedText) -> list[str]:
        """A call up to its arguments. A name and a counter that form one word are the call's id."""
        found = _ID.search(head.text)
        counted = found and any(counter in found[0] for counter in _COUNTERS)
        if not found or not counted or self._renderer.quirks.short_ids:
            return terms(head)
        self._rules["id"] = joined(terms(head[found.start() : found.end()]))
        return [*terms(head[: found.start()]), "id", *terms(head[found.end() :])]

    def _define_argument(self, rest: RatedText, offset: int) -> tuple[int, int]:
        """Defines `argument` from `rest`, the part of a call after its name, which begins at `offset`.

        Returns the start and the end of the arguments within the call.
        """
        keys, ends = rest.find(_KEY), rest.find(SLOT[Kind.END_KEY]) or rest.find(_VALUE)
        if len(keys) != 2 or len(ends) != 2 or not keys[0] < ends[0] < keys[1] < ends[1]:
            raise UnlearnableError("it does not write each argument as a key and then a value")
        between = rest[ends[0] + 1 : keys[1]]
        opener, closer = repetition(rest[: keys[0]], between, rest[ends[1] + 1 :])
        first_argument = rest[keys[0] - opener : ends[0] + 1 + closer]
        self._rules |= _ArgumentLearner(self._write_one, first_argument).rules()
        separator = between[closer : len(between) - opener]
        if separator.text.strip():
            self._rules["argument"] += f" ({joined(terms(separator))})?"
        elif separator.text:
            self._rules["argument"] += f" {string(separator.text)}"
        return offset + keys[0] - opener, offset + ends[1] + 1 + closer

    def _define_extras(self, sketch: Sketch) -> None:
        """Defines `object`, `QUOTE` and `NO_CALL`, where the template calls for them."""
        if OBJECT in sketch.text:
            members = (
                joined(string(key), value.name if isinstance(value, Kind) else string(value))
                for key, value in sketch.members
            )
            self._rules["object"] = joined(members) or "NAME ARGUMENTS"
        if sketch.quote:
            self._rules["QUOTE"] = string(sketch.quote)
        if shown := _NO_CALL.search(self._renderer.instructions().replace("\\", "")):
            self._rules["NO_CALL"] = string(shown[1])


def _split_block(markup: RatedText, count: int) -> _Block:
    """Splits a sketch of `count` calls. Each call's core runs from its name to its last value."""
    cores = markup.find(_CORE)
    size = len(cores) // count
    if not size or len(cores) % count or len(markup.find(_NAME + OBJECT)) != count:
        raise UnlearnableError("it does not write each call in the same way")
    start, end, last = cores[0], cores[size - 1] + 1, cores[-1] + 1
    lead = len(markup.text) - len(markup.text.lstrip())
    # A block that begins with a word keeps the space before it, as in " to=".
    lead -= markup.text[lead - 1 : lead] == " " and markup.text[lead].isalpha()
    if count == 1:
        return _Block(markup[:0], markup[lead:], None, markup[:0])
    between = markup[end : cores[size]]
    opener, closer = repetition(markup[lead:start], between, markup[last:])
    # Whitespace alone is no opener or closer, and is left to the separator.
    opener *= bool(markup.text[start - opener : start].strip())
    closer *= bool(markup.text[end : end + closer].strip())
    return _Block(
        markup[lead : start - opener],
        markup[start - opener : end + closer],
        between[closer : len(between) - opener],
        markup[last + closer :],
    )


def _mentions(call: RatedText, name: int) -> int:
    """How often the tool is mentioned up to and including its name."""
    return call.text[:name].count(SLOT[Kind.RECIPIENT]) + 1


def _common_head(filled: RatedText, bare: str) -> int:
    """The length of the whole markers that follow the name both with arguments and without."""
    plain = _without_counters(filled.text)
    ends = [0]
    for piece in filled.pieces:
        ends.append(ends[-1] + len(piece))
    return max(end for end in ends if bare.startswith(plain[:end]))


def _without_counters(text: str) -> str:
    """`text` with the first call's numbers in place of the counters' slots."""
    return text.replace(SLOT[Kind.INDEX], "0").replace(SLOT[Kind.ORDINAL], "1")


@dataclass(frozen=True)
class _Wrapping:
    """The text before and after an argument's value, with slots for its key."""

    before: str
    after: str

    def terms(self, value: Kind) -> list[str]:
        return terms(RatedText.of(self.before + SLOT[value] + self.after))


class _ArgumentLearner:
    """Learns the rule `argument`, for calls that give each argument markers of its own.

    It renders one argument with a value of each type, and sees how the markers around it change.
    `_head` and `_tail` are the text of a one-argument call before and after that argument. Cutting
    them off any other such call leaves its argument.
    """

    def __init__(self, write: Callable[[dict[str, Any]], str], string_argument: RatedText) -> None:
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
        before, found, after = self._write({_OUTER_KEY: value}).partition(spelling)
        return with_key(before, after, _OUTER_KEY, _VALUE) if found else ""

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
        markup = RatedText(text, self._string_argument.cuts)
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
        opener = re.escape(self._for_string.before.strip()).replace(_KEY, r"([\w:.-]{1,40})")
        nested = self._write({_OUTER_KEY: {_INNER_KEY: _WORD}})
        if _INNER_KEY not in re.findall(opener, nested):
            return ""
        keys = re.findall(opener, self._write({_OUTER_KEY: [_WORD]}).partition(_WORD)[0])
        return keys[-1] if keys and keys[-1] != _OUTER_KEY else ""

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
