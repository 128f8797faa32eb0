"""A template's text with slots in it, and the places at which it can be cut into markers.

No marker is known beforehand. Only typography says where one ends: brackets, sigils and whitespace.
A poor cut costs no correctness, since the markers still spell the same text. It costs repairs.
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
_LONG = LISTS + "".join(SLOT[kind] for kind in VALUES)

_LETTER = r"[\w\u2581]"  # the second is SentencePiece's underscore
_SYMBOL = rf"[^\x00-\x7f\w\u2581\s{SLOTS}]"
_TAG = re.compile(
    rf"""<(?:<{{2}}[^<>\n{_LONG}]{{1,80}}>{{2}}|<[^<>\n{_LONG}]{{1,80}}>|[^<>\n{_LONG}]{{1,80}})>
    | \[\[[^\[\]\n{_LONG}]{{1,80}}\]\] | \[[^\[\]<>{{}}\n{_LONG}]{{1,80}}\] | \[<[^\[\]\s{SLOTS}]+>\]
    | \{{\{{[^{{}}"\n{_LONG}]{{1,80}}\}}\}} | \{{[^{{}}"\n{_LONG}]{{1,80}}\}}
    | \(\([^()\n{_LONG}]{{1,80}}\)\) | \([^()\n{_LONG}]{{1,80}}\)
    """,
    re.VERBOSE,
)
_FENCED = re.compile(rf"(([@#$%&*+=~^|!:]|{_SYMBOL})\2{{0,5}})/?(?:{_LETTER}|-){{1,60}}\1")
_SIGIL_WORD = re.compile(
    rf"(?:(?P<twice>[%&*+=~^|!:`])(?P=twice)+|(?P<once>[@#$\\]|{_SYMBOL})(?P=once)*)/?{_LETTER}+"
)
_QUOTED = re.compile(rf"({_SYMBOL})\1{{0,2}}[^\n{_LONG}]{{1,80}}?({_SYMBOL})\2{{0,2}}")
_PAIRS = {("Ps", "Pe"), ("Pi", "Pf"), ("Pf", "Pi"), *product(("So", "Sm"), repeat=2)}
"""The Unicode categories of an opening and a closing bracket, quotation mark or symbol."""
_WORD = re.compile(f"{_LETTER}+")
_RUN = re.compile(r"\s+|(.)\1*", re.DOTALL)
_HEADING = re.compile(r" \w")
_OPENS_DATA = re.compile(rf"""\s*[{{"{LISTS}{SLOT[Kind.NAME]}]""")


class Cut(IntEnum):
    """How well a place suits as the end of a marker. From `CLEAN` up, a marker always ends there."""

    NEVER = 0
    POSSIBLE = 1
    AFTER_TAG = 2
    CLEAN = 3
    LINE = 4


class _Sort(Enum):
    SPACE = auto()
    TAG = auto()
    LABELLED_TAG = auto()
    """A tag and the word that clings to it, such as `<|channel|>final`."""
    PUNCTUATION = auto()
    """The brackets and commas of a list of calls, or a fence."""
    OTHER = auto()


@dataclass(frozen=True)
class _Atom:
    start: int
    end: int
    sort: _Sort


@dataclass(frozen=True)
class Markup:
    """Text, and for each place in it how well that suits as a cut. A slice keeps its context."""

    text: str
    cuts: tuple[Cut, ...]

    @staticmethod
    def of(text: str) -> "Markup":
        cuts = [Cut.NEVER] * (len(text) + 1)
        for left, right in pairwise(_atoms(text)):
            cuts[left.end] = _cut_between(left.sort, right.sort)
        for space in re.finditer(r"\s+", text):
            ends = (space.start(), space.end())
            if cut := Cut.LINE if "\n" in space[0] else max(cuts[at] for at in ends):
                cuts[ends[0]] = cuts[ends[1]] = cut
        cuts[0] = cuts[-1] = Cut.LINE
        return Markup(text, tuple(cuts))

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, part: slice) -> "Markup":
        start, end, _ = part.indices(len(self))
        end = max(start, end)
        inner = self.cuts[start + 1 : end]
        return Markup(self.text[start:end], (Cut.LINE, *inner, *[Cut.LINE] * (end > start)))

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

    def joined_up_to(self, end: int) -> "Markup":
        """This text, with all before `end` as part of one marker."""
        cuts = (min(cut, Cut.POSSIBLE) for cut in self.cuts[1:end])
        return Markup(self.text, (self.cuts[0], *cuts, *self.cuts[max(end, 1) :]))

    def find(self, slots: str) -> list[int]:
        return [at for at, character in enumerate(self.text) if character in slots]


def markers(text: str) -> list[str]:
    return [piece for piece in Markup.of(text).pieces if piece.strip()]


def is_markup(marker: str) -> bool:
    """Whether a marker is one that an answer would not hold by chance."""
    return len(marker) > 2 and not marker[0].isalnum()


def same_but_for_spacing(one: str, other: str) -> bool:
    return "".join(one.split()) == "".join(other.split())


def common_start(one: str, other: str) -> tuple[int, int]:
    """In each text, the end of the whole markers with which both begin. Spacing may differ."""
    texts = (one, other)
    first, second = ([a for a in _atoms(text) if a.sort is not _Sort.SPACE] for text in texts)
    same = 0
    for left, right in zip(first, second, strict=False):
        if one[left.start : left.end] != other[right.start : right.end]:
            break
        same += 1
    cuts = Markup.of(one).cuts
    while 0 < same < len(first) and cuts[first[same].start] < Cut.CLEAN:
        if first[same].sort in (_Sort.TAG, _Sort.LABELLED_TAG):
            break
        same -= 1
    return (first[same - 1].end, second[same - 1].end) if same else (0, 0)


def repetition(first: Markup, between: Markup, last: Markup) -> tuple[int, int]:
    """The lengths of a repeated part's opener and closer, from the gaps around its repeats.

    The opener ends both `first` and `between`, and the closer begins both `between` and `last`.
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
    # Both claim the middle, and any cut in it spells the same text.
    cut = max(
        range(size - openers[-1], closers[-1] + 1),
        key=lambda at: (0 < at < size, between.cuts[at], between.text[at - 1 : at].isspace()),
    )
    return size - cut, cut


def _atoms(text: str) -> list[_Atom]:
    return list(_scan(text))


def _scan(text: str) -> Iterator[_Atom]:
    at, after_data = 0, False
    while at < len(text):
        end, sort = _atom_at(text, at, after_data=after_data)
        yield _Atom(at, end, sort)
        if sort is not _Sort.SPACE:
            after_data = text[at] in LISTS or (after_data and sort is _Sort.PUNCTUATION)
        at = end


def _atom_at(text: str, at: int, *, after_data: bool) -> tuple[int, _Sort]:
    character = text[at]
    if character in SLOTS:
        return at + 1, _Sort.OTHER
    if tag := _TAG.match(text, at) or _between_sigils(text, at) or _in_brackets(text, at):
        label = _WORD.match(text, tag.end())
        return (label.end(), _Sort.LABELLED_TAG) if label else (tag.end(), _Sort.TAG)
    if sigil := _SIGIL_WORD.match(text, at):
        return sigil.end(), _Sort.TAG
    if word := _WORD.match(text, at):
        return word.end(), _Sort.OTHER
    run = _RUN.match(text, at)
    assert run
    if character.isspace():
        return run.end(), _Sort.SPACE
    fence = len(run[0]) > 2 and not _HEADING.match(text, run.end())
    opens = character in "[{(" and _OPENS_DATA.match(text, run.end())
    if opens or (after_data and character in "]}),;") or fence:
        return run.end(), _Sort.PUNCTUATION
    return run.end(), _Sort.OTHER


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


def _cut_between(left: _Sort, right: _Sort) -> Cut:
    opens = right in (_Sort.TAG, _Sort.LABELLED_TAG)
    if _Sort.PUNCTUATION in (left, right):
        return Cut.CLEAN
    if (left is _Sort.TAG and (opens or right is _Sort.SPACE)) or (left is _Sort.SPACE and opens):
        return Cut.CLEAN
    return Cut.AFTER_TAG if left is _Sort.TAG else Cut.POSSIBLE
