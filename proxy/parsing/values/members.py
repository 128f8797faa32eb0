"""An object's members as JSON text, without those that the model left unset or wrote twice."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from proxy.core.events import RepairKind
from proxy.core.schema import Schema
from proxy.parsing.source import Sink, Unreadable
from proxy.parsing.values.scalars import escape

_UNSET = ("", "None", "null")
_LONGEST_UNSET = 16
"""A value with more characters of JSON than this is set, so it can be passed on as it grows."""


@dataclass
class _Member:
    """One key and its JSON so far. Its `MemberWriter` sets `written` once the sink has it."""

    key: str
    parts: list[str] = field(default_factory=list)
    size: int = 0
    written: bool = False
    retype: Callable[[Schema], str] | None = None
    """For text between tags: its JSON under a given schema."""
    repeats: "list[_Member]" = field(default_factory=list)
    """In nested tags: the later elements of the same name."""

    @property
    def text(self) -> str:
        return "".join(self.parts)


class MemberWriter:
    """Writes what stands between one object's braces.

    Text that reached the sink is final, since a client may have it already. So members wait:

    - Any member waits until it is too long to be an unset value such as `null`, which is left out.
    - A repeated key waits until it is whole, and is then compared with its first value.
    - From the first member whose type depends on the branch of a union, or that may become a list,
      `_waits_for_end` is set and all wait for `finish`.

    `_members` holds the closed members that count, and `_current` the open one.
    """

    def __init__(
        self,
        schema: Schema,
        sink: Sink,
        note: Callable[[str], None],
        *,
        repeats_make_list: bool = False,
    ) -> None:
        """With `repeats_make_list`, a repeated key is treated as a repeated element is in XML."""
        self._repeats_make_list = repeats_make_list
        self._schema = schema
        self._sink = sink
        self._note = note
        self._members: dict[str, _Member] = {}
        self._written: dict[str, _Member] = {}
        self._current = _Member("")
        self._waits_for_end = False
        self._separator = ""

    def open(self, key: str) -> None:
        self._current = _Member(key)
        self._waits_for_end |= self._may_be_list(key)

    def allow_retyping(self, retype: Callable[[Schema], str]) -> None:
        """Say that the open value is untyped text, before it is written."""
        key = self._current.key
        by_branch = (
            len(self._schema.of_type("object")) > 1 and len(self._schema.member(key).types) != 1
        )
        if by_branch or self._may_be_list(key):
            self._current.retype, self._waits_for_end = retype, True

    def write(self, text: str) -> None:
        member = self._current
        member.parts.append(text)
        if member.written:
            return self._sink(text)
        member.size += len(text)
        if member.size > _LONGEST_UNSET and member.key not in self._members:
            if not self._waits_for_end:
                self._write_out(member)

    def close(self) -> None:
        """Raises `Unreadable` if the key came before with another value."""
        member = self._current
        if member.size <= _LONGEST_UNSET and self._is_unset(member):
            return self._note(RepairKind.UNSET_OPTIONAL)
        if earlier := self._members.get(member.key):
            if self._may_be_list(member.key):
                return earlier.repeats.append(member)
            if _canonical(earlier.text) != _canonical(member.text):
                raise Unreadable(f"the key {member.key!r} has two values")
            return self._note(RepairKind.REPEATED_KEY)
        self._members[member.key] = member
        if not member.written and not self._waits_for_end:
            self._write_out(member)

    def finish(self) -> None:
        if self._waits_for_end:
            for member in self._members.values():
                self._merge_repeats(member)
            for key, text in self._typed_by_branch().items():
                if not self._members[key].written:
                    self._write_out(_Member(key, [text]))

    def written(self, key: str) -> str:
        """The JSON that the sink got for `key`, which is nothing for a member that was left out."""
        return self._written[key].text if key in self._written else ""

    def _may_be_list(self, key: str) -> bool:
        return self._repeats_make_list and self._schema.member(key).allows("array")

    def _merge_repeats(self, member: _Member) -> None:
        """Make one list of a member and its repeats. Where no list is declared, copies count once."""
        if not member.repeats:
            return
        self._note(RepairKind.REPEATED_KEY)
        schema, elements = self._schema.member(member.key), [member, *member.repeats]
        if schema.types or len({_canonical(each.text) for each in elements}) > 1:
            items = (e.retype(schema.later_item) if e.retype else e.text for e in elements)
            member.parts, member.retype = [f"[{', '.join(items)}]"], None

    def _write_out(self, member: _Member) -> None:
        self._sink(f'{self._separator}"{escape(member.key)}": {member.text}')
        self._separator, member.written = ", ", True
        self._written[member.key] = member

    def _is_unset(self, member: _Member) -> bool:
        """Whether an optional parameter is empty or null, where its schema allows no such value."""
        text, schema = member.text, self._schema
        if text != "null" and not (text.startswith('"') and json.loads(text).strip() in _UNSET):
            return False
        if member.key not in schema.keys or member.key in schema.ever_required:
            return False
        return bool(schema.member(member.key).violations(json.loads(text)))

    def _typed_by_branch(self) -> dict[str, str]:
        """Each member's JSON, with raw text typed by the branch of a union that the object fits.

        With `{kind: "zip", value: string} | {kind: "age", value: integer}`, the text `42` is a string
        or a number depending on `kind`. The first valid reading wins. If none is valid, the one
        branch whose enum members match does.
        """
        as_read = {key: member.text for key, member in self._members.items()}
        if len(self._schema.of_type("object")) < 2:
            return as_read
        readings, tagged = [as_read], []
        for option in self._schema.of_type("object"):
            branch = self._schema.at(option)
            retyped = {k: m.retype(branch.member(k)) for k, m in self._members.items() if m.retype}
            readings.append(as_read | retyped)
            tags = [key for key in as_read if branch.member(key).is_enum]
            if tags and not any(branch.member(k).violations(_load(readings[-1])[k]) for k in tags):
                tagged.append(readings[-1])
        valid = (each for each in readings if not self._schema.violations(_load(each)))
        return next(valid, tagged[0] if len(tagged) == 1 else as_read)


def _load(texts: dict[str, str]) -> dict[str, Any]:
    return {key: json.loads(text) for key, text in texts.items()}


def _canonical(text: str) -> str:
    """For comparing values with their types: in Python, 1 == True."""
    return json.dumps(json.loads(text), sort_keys=True)
