"""Keeping text from users, tools and models from becoming control tokens.

Once a template has been rendered, an `<|end|>` that a user typed looks like one that the template
wrote. So before rendering, the user's `<` is swapped for a placeholder that the template does not
react to. After rendering, each placeholder becomes a `Plain` segment with the original character,
and no control token can begin in such a segment.

`Tags` carry larger things through a template in the same way.
"""

import json
import re
import secrets
from dataclasses import fields, is_dataclass, replace
from typing import Any, Generic, TypeVar

from proxy.core.errors import RequestError
from proxy.core.request import Message
from proxy.core.vocabulary import Markup, Plain, Prompt, Segment

_T = TypeVar("_T")
# Egyptian hieroglyphs have no case and are printable, so no filter and no `repr` changes them.
_PLACEHOLDERS = range(0x13000, 0x13400)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tags(Generic[_T]):
    """Words that stand for values during one rendering, and show where the template has put each.

    They are random, so that no text from a user or a tool can hold one.
    """

    def __init__(self, start: str) -> None:
        self.prefix = f"{start}{secrets.token_hex(8)}n"
        self.values: dict[str, _T] = {}

    def add(self, value: _T) -> str:
        tag = f"{self.prefix}{len(self.values)}e"
        self.values[tag] = value
        return tag

    def split(self, text: str) -> list[str]:
        """The parts of `text`, of which those at odd indexes are tags."""
        return re.split(rf"({self.prefix}\d+e)", text) if self.values else [text]


class ControlTokenEscaper:
    """Puts placeholders into the data of one rendering, and takes them out of its result.

    Each escaped character has one placeholder, which occurs nowhere in the request or the template.
    That is why `restore` can undo `escape` exactly.
    """

    def __init__(self, pattern: re.Pattern[str], context: str) -> None:
        """The first character of each match of `pattern` will be escaped.

        `context` holds all text that will be rendered, so that the placeholders can avoid it.
        """
        self._needs_escaping = re.compile(f"{pattern.pattern}|{_SURROGATE.pattern}")
        self._first_character = re.compile(f"(?={pattern.pattern})(?s:.)")
        self._unused = (
            c
            for c in map(chr, _PLACEHOLDERS)
            if c not in context and _json_escape(c) not in context
        )
        self._placeholders: dict[str, str] = {}

    @property
    def used(self) -> bool:
        return bool(self._placeholders)

    def escape(self, value: _T) -> _T:
        """A copy of `value` with every string in it escaped. Lone surrogates become U+FFFD."""
        escaped: Any = value
        if isinstance(value, str):
            if self._needs_escaping.search(value):  # much faster than the lookahead
                escaped = self._first_character.sub(
                    self._placeholder, _SURROGATE.sub("\ufffd", value)
                )
        elif isinstance(value, Message):  # a fast path, since a history may hold thousands
            texts = [value.content, value.reasoning, value.call_id, value.name]
            for call in value.calls:
                texts += (call.id, call.name, *_strings_in(call.arguments))
            if self._needs_escaping.search("".join(texts)):
                escaped = self._escape_fields(value)
        elif isinstance(value, dict):
            escaped = {self.escape(key): self.escape(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            escaped = type(value)(map(self.escape, value))
        elif is_dataclass(value) and not isinstance(value, type):
            escaped = self._escape_fields(value)
        result: _T = escaped
        return result

    def _escape_fields(self, value: Any) -> Any:
        names = (field.name for field in fields(value) if field.name != "role")
        return replace(value, **{name: self.escape(getattr(value, name)) for name in names})

    def restore(self, text: str) -> Prompt:
        """The rendered text as segments. A placeholder also counts where `tojson` has escaped it."""
        originals = {
            spelling: original
            for original, placeholder in self._placeholders.items()
            for spelling in (placeholder, _json_escape(placeholder))
        }
        parts = re.split(f"({'|'.join(map(re.escape, originals)) or '(?!)'})", text)
        segments: list[Segment] = [
            Plain(originals[part]) if index % 2 else Markup(part)
            for index, part in enumerate(parts)
        ]
        return Prompt(tuple(segment for segment in segments if segment.text))

    def _placeholder(self, found: re.Match[str]) -> str:
        character = found.group()
        if character not in self._placeholders:
            self._placeholders[character] = next(self._unused, "")
        if not self._placeholders[character]:
            raise RequestError(
                "the messages hold every Egyptian hieroglyph; leave some out", "messages"
            )
        return self._placeholders[character]


def _strings_in(value: Any) -> list[str]:
    """The keys and the strings of JSON data."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings_in(item)]
    return [value] if isinstance(value, str) else []


def _json_escape(character: str) -> str:
    return json.dumps(character)[1:-1]
