"""Numbers, constants and quoted strings as models spell them, and the JSON for each.

A string is rewritten as the inside of a JSON string while it arrives.
"""

import json
import re
from collections.abc import Callable, Iterable

from proxy.core.schema import Schema
from proxy.parsing.source import SPACE, Reading, Sink, Source, Unreadable, markers

NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
CONSTANTS = {"true": "true", "false": "false", "null": "null"}
CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
LONGEST_NUMBER = 400
"""Longer text is not converted to a number, since Python refuses to convert very long integers."""

_LOOSE_NUMBER = re.compile(r"(?:\+|(-))?(0|[1-9][0-9_]*|(?=\.[0-9]))(?:\.([0-9]*))?")
_LEADING_ZEROS = re.compile(r"^([+-]?)0+(?=[0-9])")
_OTHER_BASE = re.compile(r"(?i)[+-]?0(?:x[0-9a-f]+|o[0-7]+|b[01]+)")
QUOTES = ('"', "'")
_QUOTE_OR_ESCAPE = re.compile(r'\\.|"')
_ESCAPE = r'\\(?:["\\bfnrt]|u[0-9a-fA-F]{4})'
_PLAIN = {'"': r'[^"\\\x00-\x1f]', "'": r"""[^'"\\\x00-\x1f]"""}
_UNTIL_ESCAPE = {quote: re.compile(f"{plain}*+") for quote, plain in _PLAIN.items()}
_VALID_JSON = {quote: re.compile(f"(?:{plain}++|{_ESCAPE})*+") for quote, plain in _PLAIN.items()}
"""A run that can be copied to the sink as it is."""
_CHANGES_TEXT = re.compile(r"\\[\\bfnrt]")
"""An escape that has another reading, if the model was not escaping its backslashes."""
_TEX_COMMAND = (
    r"\\(?:times|theta|tilde|triangle|nabla|neq|notin|rho|right|rightarrow|rangle|rfloor|rceil)"
    r"(?![A-Za-z])|\\text[a-z]*\{|[ $({=^_]\\(?:tan|tanh|tau|to|top|ne|neg|not|nu)(?![A-Za-z])"
)
r"""The short names count only in mid-line, since `\nu = 1` is also a new line of code."""
_PATH_ROOT = r"(?:^[a-z]:|(?<!\w)[A-Z]:|^\x00[\w.-]+)"
_DOUBTFUL = re.compile(rf"\\[bf][A-Za-z{{]|{_PATH_ROOT}\\[nrt][a-z]|{_TEX_COMMAND}")
r"""Valid escapes that were probably not meant as such: `\bword`, `\times`, `C:\temp`, `\\nas\temp`."""
_TWO_READINGS = "a string has a single backslash that is no escape, beside escapes"
_HEX = re.compile(r"[0-9a-fA-F]*")
_DIGITS = {"u": 4, "x": 2, "U": 8}
_PYTHON_ESCAPES = {"\n": "", "/": "\\/"}
_TRIPLES = markers(['"""', "'''"])
_LONGEST_PATH = 1000
_UNTIL_QUOTE = {quote: re.compile(rf"[^{quote}\x00-\x1f]*") for quote in "\"'"}
_FILE_NAME = r"[\w$.*][\w .()'&~$*-]*+(?<! )"
_ROOTED = rf"(?:[A-Za-z]:|\\|%\w+%|\.\.?)(?:\\{_FILE_NAME})+\\?"
_RELATIVE_FILE = r"(?:\w[\w-]*+\\)+\w[\w-]*+(?:\.\w+)+"
_PATH = re.compile(f"{_ROOTED}|{_RELATIVE_FILE}")
_INVALID_ESCAPE = re.compile(r"\\(?![\\bfnrt]|u[0-9a-fA-F]{4}|$)")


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


def escape(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


def has_odd_quotes(text: str) -> bool:
    """Whether `text` has an odd number of double quotes that are not escaped."""
    return _QUOTE_OR_ESCAPE.findall(text).count('"') % 2 == 1


def read_escaped(
    source: Source, sink: Sink, note_repair: Callable[[], None], *, python: bool
) -> Reading[bool]:
    r"""A string in either quote. Returns whether it is valid, but has an escape that is doubtful.

    An escape that means nothing keeps its backslash, as in `\d+`. It also shows that the model was
    not escaping, so a `\t` in the same string has two readings, and the string is unreadable.
    """
    quote = source.text[source.at]
    closer = (python and (yield from source.match(_TRIPLES))) or quote
    source.skip(closer)
    start = source.position
    # The first backslash is checked for being part of a path. After it, one match copies all the
    # valid text there is.
    match = _UNTIL_ESCAPE[quote].match
    has_escapes = has_invalid = False
    while True:
        if (found := match(source.text, source.at)) and (text := found.group()):
            source.at = found.end()
            sink(text)
        if source.at == len(source.text):
            if source.ended:
                raise Unreadable
            yield
            continue
        character = source.text[source.at]
        if character == quote and (closer == quote or (yield from source.match(_TRIPLES))):
            break
        if character != "\\":
            source.at += 1
            if character < " ":
                note_repair()
            sink(escape(character))
        elif not has_escapes and (path := (yield from _read_path(source, start, quote))):
            note_repair()
            sink(escape(path))
        else:
            has_escapes, match = True, _VALID_JSON[quote].match
            has_invalid |= not (yield from _read_escape(source, sink, note_repair, python=python))
    written = source.slice(start, source.position) if has_escapes else ""
    source.skip(closer)
    if has_invalid and _CHANGES_TEXT.search(written):
        raise Unreadable(_TWO_READINGS)
    return _DOUBTFUL.search(_without_pairs(written)) is not None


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


def _read_escape(
    source: Source, sink: Sink, note_repair: Callable[[], None], *, python: bool
) -> Reading[bool]:
    """Pass the backslash at the cursor with what it escapes. Returns whether that is an escape."""
    source.at += 1
    letter = yield from source.peek()
    source.skip(letter)
    if python and letter == "\r" and (yield from source.peek()) == "\n":
        letter = "\n"  # a continued line, which ends with CRLF
        source.skip(letter)
    digits = ""
    if letter == "u" or (python and letter in _DIGITS):
        digits = yield from source.take(_HEX, _DIGITS[letter])
    if python and letter in _PYTHON_ESCAPES:
        sink(escape(_PYTHON_ESCAPES[letter]))
    elif letter and letter in '"\\/bfnrt':
        sink("\\" + letter)
    elif digits and len(digits) == _DIGITS[letter] and int(digits, 16) <= 0x10FFFF:
        sink("\\u" + digits if letter == "u" else escape(chr(int(digits, 16))))
    else:
        note_repair()
        sink(letter if letter == "'" else escape("\\" + letter + digits))
        return letter == "'"
    return True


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
    begins = source.position
    endings = [*(f",{key}:" for key in keys), *("}" + closer for closer in closers)]
    wanted = markers([quote], (plain + ending for ending in endings for plain in ("", '"')))
    while marker := (yield from source.find(wanted, lambda text: sink(escape(text)))):
        start = source.position
        source.skip(marker)
        if marker == quote:
            return
        if marker.removeprefix('"').startswith("}"):
            lost = not (yield from source.run(SPACE)) and source.ended == "stop"
        elif not (lost := (yield from _is_unclosed(source, quote))):
            wanted = markers([quote])  # the quote is coming, so no later key can end the string
        if not lost:
            source.seek(start + 1)
            sink(escape(marker[0]))
            continue
        source.seek(start + marker.startswith('"'))
        text = source.slice(begins, source.position)
        if text.endswith("'") or has_piece_of(quote, text[-len(quote) :]):
            raise Unreadable("it is unclear where a string ends")
        # A plain quote stands for the lost one, unless it closes a pair, as in `echo "done"`.
        if marker.startswith('"') and text.count('"') % 2 == 0:
            sink(escape('"'))
        return note_repair()
    raise Unreadable


def has_piece_of(quote: str, text: str) -> bool:
    """Whether `text` has the start or the end of a format's `quote`, which may have been damaged."""
    return quote[:2] in text or quote[-2:] in text


def _is_unclosed(source: Source, quote: str) -> Reading[bool]:
    """Whether no further quote comes, or the next one opens another string."""
    if not (yield from source.find(markers([quote]))):
        return source.ended == "stop"
    opens = source.before(source.position) in ":["
    source.skip(quote)
    return opens and (yield from source.run(SPACE)) not in ("", ",", "}", "]")


def _without_pairs(written: str) -> str:
    r"""Each escaped backslash becomes a NUL, so that the `\d` in `\\d` is not taken for an escape."""
    return written.replace("\\\\", "\x00")


def _read_path(source: Source, begins: int, quote: str) -> Reading[str]:
    r"""At the first backslash of the string that `begins` there: pass the rest, if all is a path.

    In the Windows path `D:\Sailing\trips`, `\t` is a valid escape and `\S` is not. The invalid one
    shows that the model was not escaping, so each backslash is literal. A path amid other text is
    not read like this, since that text may well mean `\t` as a tab.
    """
    start = source.position
    if start - begins > _LONGEST_PATH or not source.can_replay:
        return ""
    before = source.slice(begins, start)
    rest = yield from source.take(_UNTIL_QUOTE[quote], _LONGEST_PATH)
    is_path = (yield from source.peek()) == quote and bool(_PATH.fullmatch(before + rest))
    if is_path and rest.endswith("\\"):  # That backslash may instead escape the quote.
        source.skip(quote)
        is_path = (yield from source.run(SPACE)) in (",", "}", "]", ")")
    path = rest if is_path and _INVALID_ESCAPE.search(_without_pairs(rest)) else ""
    source.seek(start + len(path))
    return path
