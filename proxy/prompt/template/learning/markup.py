"""A template's text with slots in it, and the places at which it can be cut into markers.

A slot is one reserved character that stands for a name, a key or a value.

No marker is known beforehand, so only typography says where one ends: brackets, sigils and
whitespace. For example, `<call><name>` is best cut between the two tags. A poor cut still parses
well-formed calls, since the markers spell the same text. But the parser repairs calls marker by
marker, so it can repair less.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cached_property
from itertools import pairwise, product

from proxy.formats.rules import ARGUMENT_LISTS, VALUES, Kind

# Unicode keeps these code points for a program's internal use, so no template has a use for them.
SLOT = {kind: chr(0xFDD0 + number) for number, kind in enumerate(Kind)}
OBJECT = "\ufdef"
"""The slot of a whole call object."""
SLOTS = "".join(SLOT.values()) + OBJECT
LISTS = "".join(SLOT[kind] for kind in ARGUMENT_LISTS) + OBJECT
"""The slots that hold all of a call's arguments."""
_DATA = LISTS + "".join(SLOT[kind] for kind in VALUES)
"""The slots of values and argument lists. A tag may have a name or a key in it, but none of these."""

_LETTER = r"[\w\u2581]"  # the second is SentencePiece's underscore
_SYMBOL = rf"[^\x00-\x7f\w\u2581\s{SLOTS}]"
_TAG = re.compile(
    rf"""<(?:<{{2}}[^<>\n{_DATA}]{{1,80}}>{{2}}|<[^<>\n{_DATA}]{{1,80}}>|[^<>\n{_DATA}]{{1,80}})>
    | \[\[[^\[\]\n{_DATA}]{{1,80}}\]\] | \[[^\[\]<>{{}}\n{_DATA}]{{1,80}}\] | \[<[^\[\]\s{SLOTS}]+>\]
    | \{{\{{[^{{}}"\n{_DATA}]{{1,80}}\}}\}} | \{{[^{{}}"\n{_DATA}]{{1,80}}\}}
    | \(\([^()\n{_DATA}]{{1,80}}\)\) | \([^()\n{_DATA}]{{1,80}}\)
    """,
    re.VERBOSE,
)
"""A tag in ASCII brackets, such as `<call>`, `<<call>>`, `[[call]]`, `{call}` or `((call))`."""
_FENCED = re.compile(rf"(([@#$%&*+=~^|!:]|{_SYMBOL})\2{{0,5}})/?(?:{_LETTER}|-){{1,60}}\1")
"""A word between two equal runs of sigils, such as `@@call@@`."""
_SIGIL_WORD = re.compile(
    rf"(?:(?P<twice>[%&*+=~^|!:`])(?P=twice)+|(?P<once>[@#$\\]|{_SYMBOL})(?P=once)*)/?{_LETTER}+"
)
"""A word after sigils, such as `@call` or `::call`."""
_QUOTED = re.compile(rf"({_SYMBOL})\1{{0,2}}[^\n{_DATA}]{{1,80}}?({_SYMBOL})\2{{0,2}}")
_PAIRS = {("Ps", "Pe"), ("Pi", "Pf"), ("Pf", "Pi"), *product(("So", "Sm"), repeat=2)}
"""The Unicode categories of an opening and a closing bracket, quotation mark or symbol."""
_WORD = re.compile(f"{_LETTER}+")
_RUN = re.compile(r"\s+|(.)\1*", re.DOTALL)
_HEADING = re.compile(r" \w")
"""After a run such as `###`, this makes it the start of a heading, and not a fence."""
_OPENS_DATA = re.compile(rf"""\s*[{{"{LISTS}{SLOT[Kind.NAME]}]""")
"""After a bracket, this shows that it opens a list of calls or a JSON object."""


class Cut(IntEnum):
    """How well a place suits as the end of a marker. From `CLEAN` up, a marker always ends there."""

    NEVER = 0
    POSSIBLE = 1
    AFTER_TAG = 2
    CLEAN = 3
    LINE = 4


class _AtomKind(Enum):
    SPACE = auto()
    TAG = auto()
    LABELLED_TAG = auto()
    """A tag and the word that clings to it, such as `<|channel|>final`."""
    PUNCTUATION = auto()
    """The brackets and commas of a list of calls, or a fence."""
    OTHER = auto()


@dataclass(frozen=True)
class _Atom:
    """Text that is never cut: a tag, a word, a slot, whitespace or a run of one character."""

    start: int
    end: int
    kind: _AtomKind


@dataclass(frozen=True)
class RatedText:
    """Text with a rating for each position in it, which says how well a marker could end there.

    `cuts[i]` rates the position before `text[i]`, so there is one more rating than there are
    characters. A slice keeps the ratings that were made with the whole text in view.
    """

    text: str
    cuts: tuple[Cut, ...]

    @staticmethod
    def of(text: str) -> "RatedText":
        cuts = [Cut.NEVER] * (len(text) + 1)
        for left, right in pairwise(_atoms(text)):
            cuts[left.end] = _cut_between(left.kind, right.kind)
        for space in re.finditer(r"\s+", text):
            ends = (space.start(), space.end())
            if cut := Cut.LINE if "\n" in space[0] else max(cuts[at] for at in ends):
                cuts[ends[0]] = cuts[ends[1]] = cut
        cuts[0] = cuts[-1] = Cut.LINE
        return RatedText(text, tuple(cuts))

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, part: slice) -> "RatedText":
        start, end, _ = part.indices(len(self))
        end = max(start, end)
        inner = self.cuts[start + 1 : end]
        return RatedText(self.text[start:end], (Cut.LINE, *inner, *[Cut.LINE] * (end > start)))

    @cached_property
    def pieces(self) -> list[str]:
        """The markers, the slots and the whitespace between them, in order."""
        ends = [at for at, cut in enumerate(self.cuts) if cut >= Cut.CLEAN]
        return [
            piece
            for start, end in pairwise(ends)
            for part in re.split(f"([{SLOTS}])", self.text[start:end])
            for piece in (part.partition(part.strip()) if part.strip() else [part])
            if piece
        ]

    def joined_up_to(self, end: int) -> "RatedText":
        """This text, rated so that everything before `end` belongs to one marker."""
        cuts = (min(cut, Cut.POSSIBLE) for cut in self.cuts[1:end])
        return RatedText(self.text, (self.cuts[0], *cuts, *self.cuts[max(end, 1) :]))

    def find(self, slots: str) -> list[int]:
        """The positions of all the slots that are among `slots`."""
        return [at for at, character in enumerate(self.text) if character in slots]


def markers(text: str) -> list[str]:
    """The markers and slots of `text`, without the whitespace between them."""
    return [piece for piece in RatedText.of(text).pieces if piece.strip()]


def last_marker(text: str) -> str:
    """The last of `markers(text)`, or nothing if there is none."""
    return "".join(markers(text)[-1:])


def is_markup(marker: str) -> bool:
    """Whether a marker is one that an answer would not hold by chance."""
    return len(marker) > 2 and not marker[0].isalnum()


def same_but_for_spacing(one: str, other: str) -> bool:
    return "".join(one.split()) == "".join(other.split())


def common_start(one: str, other: str) -> tuple[int, int]:
    """In each text, the end of the whole markers with which both begin. Spacing may differ."""
    texts = (one, other)
    first, second = ([a for a in _atoms(text) if a.kind is not _AtomKind.SPACE] for text in texts)
    same = 0
    for left, right in zip(first, second, strict=False):
        if one[left.start : left.end] != other[right.start : right.end]:
            break
        same += 1
    cuts = RatedText.of(one).cuts
    while 0 < same < len(first) and cuts[first[same].start] < Cut.CLEAN:
        if first[same].kind in (_AtomKind.TAG, _AtomKind.LABELLED_TAG):
            break
        same -= 1
    return (first[same - 1].end, second[same - 1].end) if same else (0, 0)


def repetition(first: RatedText, between: RatedText, last: RatedText) -> tuple[int, int]:
    """The lengths of a repeated part's opener and closer, from the gaps around its repeats.

    The opener ends both `first` and `between`, and the closer begins both `between` and `last`. In
    `<all><a>1</a>, <a>2</a></all>`, the gaps are `<all><a>`, `</a>, <a>` and `</a></all>`. So the
    opener is `<a>`, the closer is `</a>`, and the comma is left over as a separator.
    """
    size = len(between)
    openers = [
        n
        for n in range(min(len(first), size) + 1)
        if first.cuts[len(first) - n] and between.cuts[size - n]
        if first.text.endswith(between.text[size - n :])
    ]
    closers = [
        n
        for n in range(min(len(last), size) + 1)
        if last.cuts[n] and between.cuts[n] and last.text.startswith(between.text[:n])
    ]
    if openers[-1] + closers[-1] <= size:
        return openers[-1], closers[-1]
    # The longest opener and the longest closer overlap. Any cut within the overlap spells the same
    # text, so the one that looks most like the end of a marker is taken.
    cut = max(
        range(size - openers[-1], closers[-1] + 1),
        key=lambda at: (0 < at < size, between.cuts[at], between.text[at - 1 : at].isspace()),
    )
    return size - cut, cut


def _atoms(text: str) -> Iterator[_Atom]:
    at, after_data = 0, False
    while at < len(text):
        end, kind = _atom_at(text, at, after_data=after_data)
        yield _Atom(at, end, kind)
        if kind is not _AtomKind.SPACE:
            after_data = text[at] in LISTS or (after_data and kind is _AtomKind.PUNCTUATION)
        at = end


def _atom_at(text: str, at: int, *, after_data: bool) -> tuple[int, _AtomKind]:
    """The end and the kind of the atom that begins at `at`.

    `after_data` says that only punctuation has come since a call's arguments, so a closing bracket
    or a comma here belongs to the list of calls.
    """
    character = text[at]
    if character in SLOTS:
        return at + 1, _AtomKind.OTHER
    if tag := _TAG.match(text, at) or _between_sigils(text, at) or _in_brackets(text, at):
        label = _WORD.match(text, tag.end())
        return (label.end(), _AtomKind.LABELLED_TAG) if label else (tag.end(), _AtomKind.TAG)
    if sigil := _SIGIL_WORD.match(text, at):
        return sigil.end(), _AtomKind.TAG
    if word := _WORD.match(text, at):
        return word.end(), _AtomKind.OTHER
    run = _RUN.match(text, at)
    assert run
    if character.isspace():
        return run.end(), _AtomKind.SPACE
    fence = len(run[0]) > 2 and not _HEADING.match(text, run.end())
    opens = character in "[{(" and _OPENS_DATA.match(text, run.end())
    if opens or (after_data and character in "]}),;") or fence:
        return run.end(), _AtomKind.PUNCTUATION
    return run.end(), _AtomKind.OTHER


def _between_sigils(text: str, at: int) -> re.Match[str] | None:
    """A tag such as `@@call@@`, if the text shows that these sigils also close tags."""
    found = _FENCED.match(text, at)
    return found if found and re.search(rf"\w{re.escape(found[1])}(?!\w)", text) else None


def _in_brackets(text: str, at: int) -> re.Match[str] | None:
    """A tag between brackets or symbols from beyond ASCII, such as `«call»`."""
    found = _QUOTED.match(text, at)
    if not found or found[1] == found[2]:
        return None
    return found if tuple(map(unicodedata.category, found.groups())) in _PAIRS else None


def _cut_between(left: _AtomKind, right: _AtomKind) -> Cut:
    opens = right in (_AtomKind.TAG, _AtomKind.LABELLED_TAG)
    if _AtomKind.PUNCTUATION in (left, right):
        return Cut.CLEAN
    if (left is _AtomKind.TAG and (opens or right is _AtomKind.SPACE)) or (
        left is _AtomKind.SPACE and opens
    ):
        return Cut.CLEAN
    return Cut.AFTER_TAG if left is _AtomKind.TAG else Cut.POSSIBLE
