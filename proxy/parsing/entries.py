"""The ways into a call: the model's own, its own with the opener lost, and every other family's."""

from dataclasses import dataclass
from functools import lru_cache

from proxy.formats import Format, builtin_formats, drift_format
from proxy.formats.automaton import LABELS, State
from proxy.formats.rules import CallObject, Kind, Marker, is_control, is_tag
from proxy.parsing.near_misses import stem
from proxy.parsing.newlines import accepting_crlf


@dataclass(frozen=True)
class Entry:
    """A state in which to begin. `lost` is the markers that should have come before it."""

    format: Format
    state: State
    own: bool
    lost: str = ""

    @property
    def native(self) -> bool:
        return self.own and not self.lost


def is_prose(marker: str) -> bool:
    """Whether a marker that is no tag still says "call", which JSON's punctuation does not."""
    is_usual_fence = marker.startswith("`") and marker.strip("`") in ("", "json", "python")
    return not is_tag(marker) and len(marker) > 2 and not is_usual_fence


class Entries:
    """`by_trigger` holds those that begin with a marker. `bare` can only begin an answer."""

    def __init__(self, own: Format) -> None:
        self.by_trigger: dict[str, list[Entry]] = {}
        self.bare: list[Entry] = []
        others = [format for format in builtin_formats().values() if format is not own]
        formats = [own, *others, drift_format()]
        for format in formats:
            self._add(accepting_crlf(format), own=format is own)
        for entries in self.by_trigger.values():
            # Of two families that share a tag, the one that needs less text supplied goes first.
            lost = {entry.format: len(entry.lost) for entry in reversed(entries)}
            entries.sort(key=lambda entry: (not entry.own, bool(entry.lost), lost[entry.format]))
        for opener in own.automaton.outer_openers:
            self.by_trigger.setdefault(stem(opener), [])  # it may begin a misspelling
        self.new_message = frozenset(
            trigger
            for trigger, entries in self.by_trigger.items()
            if any(entry.native or (entry.own and is_control(trigger)) for entry in entries)
        )
        """The triggers that count even in a message to the user, since they begin another."""
        self.line_openers = {
            text
            for entry in self.bare
            if entry.own and not entry.state.object
            for text in ("", *entry.state.markers)
            if Kind.NAME in (entry.state.markers[text].target if text else entry.state).slots
            if not is_tag(text)
        }
        """What may stand before a tool's name where a line begins a call without its opener."""
        self.closers = frozenset().union(*(format.automaton.closers for format in formats))

    def _add(self, format: Format, *, own: bool) -> None:
        for path, state in format.automaton.start.reachable((Kind.RECIPIENT, *LABELS)):
            if any(edge.target.accepting for edge in path):
                continue
            lost = "".join(edge.leaf.text for edge in path if isinstance(edge.leaf, Marker))
            entry = Entry(format, state, own, lost)
            onward = [text for text, edge in state.markers.items() if _leads_on(edge.target)]
            triggers = [t for t in onward if is_tag(t) or (entry.native and is_prose(t))]
            if own and lost and state.object:
                triggers.append(_first_key(state))
            if own and lost and "[" in onward and (listed := state.markers["["].target).object:
                triggers.append("[" + _first_key(listed))
            # Before custom quotes, a word such as `call:` is enough: the quotes confirm it.
            words = filter(is_prose, onward) if own and lost and format.quote else ()
            for trigger in filter(None, (*triggers, *words)):
                self.by_trigger.setdefault(trigger, []).append(entry)
            unmarked = state.names_next or any(
                not is_tag(text) for text in onward if text not in triggers
            )
            if unmarked and (own or (not path and (format is drift_format() or "{" in onward))):
                self.bare.append(entry)


def _leads_on(state: State) -> bool:
    calls = state.leads_to_name or Kind.CODE in state.slots
    return calls and not state.accepting


def _first_key(state: State) -> str:
    assert state.object
    assert isinstance(state.object.leaf, CallObject)
    key = next(member.key for member in state.object.leaf.members if not member.optional)
    return f'{{"{key}"' if key else ""


entries_of = lru_cache(maxsize=64)(Entries)
