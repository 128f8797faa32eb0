"""What happened in a turn, written down as it happens: its repairs, rewinds and notes.

A rewind removes text that earlier repairs were about, so each entry takes its own copy of that text.
Nothing is written for a token that is merely generated.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from proxy.core.events import Repair, Site, sites_of
from proxy.drivers import JobProgress, Output, Piece, Started

_MAX_OF_A_KIND = 32
"""Further repairs of one kind in one turn are neither recorded, logged nor sent."""
_MAX_NOTES = 64
_MAX_CHARACTERS = 20_000
"""A longer text is recorded without its middle."""
_SURROUNDING_CHARACTERS = 40

Stage = Literal["queued", "upstream", "prefill", "generating"]
"""What a job is doing. An upstream does not say whether it is queueing or prefilling."""
Place = Literal["prompt", "reasoning", "answer"]


@dataclass
class Change:
    """One site of a repair: the text `before` and `after` it, and what stood on each side."""

    start: int
    end: int
    lead: str
    before: str
    trail: str
    after: str | None
    how: Literal["mended", "overruled", "rewound"]
    in_output: bool = True
    """Whether `start` and `end` still count in the turn's text, or a rewind has removed the place."""


@dataclass(frozen=True)
class Repaired:
    kind: str
    detail: str
    changes: list[Change]


@dataclass(frozen=True)
class Injected:
    """Words that the model was shown at the end of `place`, and that the client never sees."""

    kind: str
    text: str
    place: Place


class TurnRecord:
    """The entries of one turn, in order, and how far its present job has come.

    The repairs among `entries` are exactly those that go to the client, and `counts` also has those
    beyond the limit. `_rewritten` holds the changes of the last rewind, whose `after` is all that has
    been generated since.
    """

    def __init__(self, text: Callable[[], str]) -> None:
        """`text` gives the turn's text so far."""
        self.entries: list[Repaired | Injected] = []
        self.counts: Counter[str] = Counter()
        self.stage: Stage = "queued"
        self.has_started = False
        """Whether the driver has said that the turn left its queue, and how much was cached."""
        self.evaluated = self.to_evaluate = 0
        """During a prefill: how many of the job's tokens are done, and how many it has."""
        self._text = text
        self._notes = 0
        self._rewritten: list[Change] = []

    @property
    def unreported(self) -> int:
        return sum(max(count - _MAX_OF_A_KIND, 0) for count in self.counts.values())

    def begin_job(self, tokens: int, *, observed: bool) -> None:
        """Unless the job is `observed`, its driver will not say how far it has come."""
        self.stage = "queued" if observed else "upstream"
        self.evaluated, self.to_evaluate = 0, tokens

    def note_progress(self, output: Output) -> None:
        if isinstance(output, Piece):
            self.stage = "generating"
        elif isinstance(output, Started | JobProgress) and self.stage != "upstream":
            tokens = output.cached if isinstance(output, Started) else output.evaluated
            self.has_started = True
            self.stage, self.evaluated = ("queued", 0) if tokens is None else ("prefill", tokens)

    def add_repair(self, repair: Repair) -> bool:
        """Return whether the repair is within the limit for its kind, and so is to be reported."""
        self.counts[repair.kind] += 1
        if self.counts[repair.kind] > _MAX_OF_A_KIND:
            return False
        text = self._text()
        changes = [_change(site, text) for site in sites_of(repair)]
        self.entries.append(Repaired(repair.kind, repair.detail, changes))
        return True

    def add_note(self, kind: str, text: str, place: Place) -> None:
        self._notes += 1
        if self._notes <= _MAX_NOTES:
            self.entries.append(Injected(kind, _shortened(text), place))

    @contextmanager
    def rewinding(self, position: int) -> Iterator[None]:
        """The repairs that are added inside are about the text from `position` on, which is to go."""
        self.catch_up()
        for change in self._changes(0):
            change.in_output &= change.end <= position
        first, text = len(self.entries), self._text()
        yield
        lead = _lead(text, position)
        for entry in self.entries[first:]:
            assert isinstance(entry, Repaired)
            entry.changes.append(
                Change(position, position, lead, _shortened(text[position:]), "", "", "rewound")
            )
        self._rewritten = self._changes(first)

    def catch_up(self) -> None:
        """Bring the last rewind up to date with what has been generated in place of its text."""
        for change in self._rewritten:
            change.after = _shortened(self._text()[change.start :])

    def _changes(self, first: int) -> list[Change]:
        repairs = (entry for entry in self.entries[first:] if isinstance(entry, Repaired))
        return [change for repair in repairs for change in repair.changes]


def _change(site: Site, text: str) -> Change:
    """Whitespace at the ends of a site only frames it, unless the constraint put it there."""
    start, end = site.start, site.end
    before, after = text[start:end], site.result
    if site.refused is not None:
        before = site.refused
    elif trimmed := before.strip():
        start += len(before) - len(before.lstrip())
        before, end = trimmed, start + len(trimmed)
    return Change(
        start,
        end,
        _lead(text, start),
        _shortened(before),
        _trail(text, end),
        after and _shortened(after),
        "mended" if site.refused is None else "overruled",
    )


def _lead(text: str, position: int) -> str:
    """The end of the line before `position`, or of the last line that has any text."""
    start = max(position - _SURROUNDING_CHARACTERS, 0)
    line_start = start + text[start:position].rstrip().rfind("\n") + 1
    return "…" * (0 < start == line_start) + text[line_start:position]


def _trail(text: str, position: int) -> str:
    line = text[position : position + _SURROUNDING_CHARACTERS].partition("\n")[0]
    return line + "…" * (len(line) == _SURROUNDING_CHARACTERS)


def _shortened(text: str) -> str:
    half, left_out = _MAX_CHARACTERS // 2, len(text) - _MAX_CHARACTERS
    if left_out <= 0:
        return text
    return f"{text[:half]}\n[{left_out:,} characters are left out]\n{text[-half:]}"
