"""Keeping text from users, tools and models from becoming control tokens.

Before rendering, the first character of a marker is swapped for a stand-in that the template does
not react to. After rendering, each stand-in becomes a `Plain` segment with the original character.
"""

import json
import re
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from proxy.core.errors import RequestError
from proxy.core.request import Message
from proxy.core.vocabulary import Markup, Plain, Prompt, Segment

_T = TypeVar("_T")
# Hieroglyphs: they have no case and are printable, so no filter and no `repr` changes them.
_STAND_INS = range(0x13000, 0x13400)
_SURROGATE = re.compile("[\ud800-\udfff]")


class ControlTokenEscaper:
    def __init__(self, pattern: re.Pattern[str], context: str) -> None:
        """Guards each place where `pattern` matches. `context` holds all text that will be rendered."""
        self._suspect = re.compile(f"{pattern.pattern}|{_SURROGATE.pattern}")
        self._pattern = re.compile(f"(?={pattern.pattern})(?s:.)")
        self._free = (
            c for c in map(chr, _STAND_INS) if c not in context and _ascii(c) not in context
        )
        self._stand_ins: dict[str, str] = {}

    @property
    def used(self) -> bool:
        return bool(self._stand_ins)

    def hide(self, value: _T) -> _T:
        """A copy of `value` with every string in it guarded."""
        hidden: Any = value
        if isinstance(value, str):
            if self._suspect.search(value):  # several times as fast as looking ahead
                hidden = self._pattern.sub(self._stand_in, _SURROGATE.sub("\ufffd", value))
        elif isinstance(value, Message):  # a history may have many thousands
            texts = (value.content, value.reasoning, value.call_id, value.name)
            if value.calls or any(map(self._suspect.search, texts)):
                hidden = self._hide_fields(value)
        elif isinstance(value, dict):
            hidden = {self.hide(key): self.hide(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            hidden = type(value)(map(self.hide, value))
        elif is_dataclass(value) and not isinstance(value, type):
            hidden = self._hide_fields(value)
        result: _T = hidden
        return result

    def _hide_fields(self, value: Any) -> Any:
        names = (field.name for field in fields(value) if field.name != "role")
        return replace(value, **{name: self.hide(getattr(value, name)) for name in names})

    def reveal(self, text: str) -> Prompt:
        originals = {
            spelling: original
            for original, stand_in in self._stand_ins.items()
            for spelling in (stand_in, _ascii(stand_in))
        }
        parts = re.split(f"({'|'.join(map(re.escape, originals)) or '(?!)'})", text)
        segments: list[Segment] = [
            Plain(originals[part]) if index % 2 else Markup(part)
            for index, part in enumerate(parts)
        ]
        return Prompt(tuple(segment for segment in segments if segment.text))

    def _stand_in(self, found: re.Match[str]) -> str:
        character = found.group()
        if character not in self._stand_ins:
            self._stand_ins[character] = next(self._free, "")
        if not self._stand_ins[character]:
            raise RequestError(
                "the messages hold every Egyptian hieroglyph; leave some out", "messages"
            )
        return self._stand_ins[character]


def _ascii(character: str) -> str:
    return json.dumps(character)[1:-1]
