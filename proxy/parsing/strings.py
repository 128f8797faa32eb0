"""Quoted strings, rewritten as the inside of a JSON string while they arrive."""

import json
import re
from collections.abc import Callable, Iterable

from proxy.parsing.paths import read_path
from proxy.parsing.source import SPACE, Reading, Sink, Source, Unreadable, markers

# An escape after a colon is left to the slow path, since a Windows path may begin there.
_ESCAPE = r'(?<!:)\\(?:["\\bfnrt]|u[0-9a-fA-F]{4})'
_PLAIN = {'"': r'[^"\\\x00-\x1f]', "'": r"""[^'"\\\x00-\x1f]"""}
_UNTIL_ESCAPE = {quote: re.compile(f"{plain}*+") for quote, plain in _PLAIN.items()}
_VALID_JSON = {quote: re.compile(f"(?:{plain}++|{_ESCAPE})*+") for quote, plain in _PLAIN.items()}
"""A run that can be copied to the sink as it is."""
_HEX = re.compile(r"[0-9a-fA-F]*")
_DIGITS = {"u": 4, "x": 2, "U": 8}
_PYTHON_ESCAPES = {"\n": "", "/": "\\/"}
_TRIPLES = markers(['"""', "'''"])


def escape(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


def read_escaped(
    source: Source, sink: Sink, note_repair: Callable[[], None], *, python: bool
) -> Reading[None]:
    """A string in either quote. An escape that means nothing keeps its backslash, as a path does."""
    quote = source.text[source.at]
    closer = (python and (yield from source.match(_TRIPLES))) or quote
    source.skip(closer)
    start = source.position
    until_escape, valid_json = _UNTIL_ESCAPE[quote].match, _VALID_JSON[quote].match
    # The first backslash, and any after a colon, is checked for being part of a path. Between
    # those, one match copies all the valid text there is.
    has_escapes = after_colon = False
    while True:
        match = valid_json if has_escapes and not after_colon else until_escape
        found = match(source.text, source.at)
        if found and (text := found.group()):
            source.at, after_colon = found.end(), text[-1] == ":"
            sink(text)
        if source.at == len(source.text):
            if source.ended:
                raise Unreadable
            yield
            continue
        character = source.text[source.at]
        if character == quote and (closer == quote or (yield from source.match(_TRIPLES))):
            source.skip(closer)
            return
        path = ""
        if character == "\\" and (after_colon or not has_escapes):
            path = yield from read_path(source, start, quote, first=not has_escapes, python=python)
            has_escapes = True
        after_colon = False
        if path:
            note_repair()
            sink(escape(path))
            continue
        source.at += 1
        if character == "\\":
            sink((yield from _read_escape(source, note_repair, python=python)))
        else:
            if character < " ":
                note_repair()
            sink(escape(character))


def read_raw(source: Source) -> Reading[str]:
    """The text of a Python string whose prefix `r` has been passed."""
    quote = (yield from source.match(_TRIPLES)) or source.text[source.at]
    source.skip(quote)
    start = source.position
    while (marker := (yield from source.find(markers([quote, "\\\\", "\\" + quote[0]])))) != quote:
        if not marker:
            raise Unreadable
        source.skip(marker)
    text = source.slice(start, source.position)
    source.skip(quote)
    return text


def _read_escape(source: Source, note_repair: Callable[[], None], *, python: bool) -> Reading[str]:
    """Just behind a backslash: pass the escape, and return it as JSON spells it."""
    letter = yield from source.peek()
    source.skip(letter)
    if python and letter == "\r" and (yield from source.peek()) == "\n":
        letter = "\n"  # a continued line, which ends with CRLF
        source.skip(letter)
    if python and letter in _PYTHON_ESCAPES:
        return escape(_PYTHON_ESCAPES[letter])
    if letter and letter in '"\\/bfnrt':
        return "\\" + letter
    digits = ""
    if letter == "u" or (python and letter in _DIGITS):
        digits = yield from source.take(_HEX, _DIGITS[letter])
        if len(digits) == _DIGITS[letter] and int(digits, 16) <= 0x10FFFF:
            return "\\u" + digits if letter == "u" else escape(chr(int(digits, 16)))
    note_repair()
    return letter if letter == "'" else escape("\\" + letter + digits)


def read_delimited(
    source: Source,
    sink: Sink,
    note_repair: Callable[[], None],
    quote: str,
    keys: Iterable[str],
    closers: Iterable[str],
) -> Reading[None]:
    """A string between two `quote` tokens, with no escapes.

    If the second is lost, the string ends before one of `keys`, as at `,days:`, or where a brace
    and one of `closers` end the turn.
    """
    source.skip(quote)
    next_keys = {f",{key}:" for key in keys}
    endings = [plain + "}" + closer for closer in closers for plain in ("", '"', "'")]
    wanted = markers([quote], next_keys, endings)
    while marker := (yield from source.find(wanted, lambda text: sink(escape(text)))):
        start = source.position
        source.skip(marker)
        if marker == quote:
            return
        if marker not in next_keys:
            lost = not (yield from source.run(SPACE)) and source.ended == "stop"
        elif not (lost := (yield from _is_unclosed(source, quote))):
            wanted = markers([quote])  # the quote is coming, so no later key can end the string
        # A plain quote stood for the lost one, and is passed. If none was lost, one character is.
        source.seek(start + (marker[0] in "\"'" or not lost))
        if lost:
            return note_repair()
        sink(escape(marker[0]))
    raise Unreadable


def _is_unclosed(source: Source, quote: str) -> Reading[bool]:
    """Whether no further quote comes, or the next one opens another string."""
    if not (yield from source.find(markers([quote]))):
        return source.ended == "stop"
    opens = source.slice(source.position - 1, source.position) in ":["
    source.skip(quote)
    return opens and (yield from source.run(SPACE)) not in ("", ",", "}", "]")
