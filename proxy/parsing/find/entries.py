"""The places in the grammars at which a block may begin.

A model may write its own format, its own without the opener, or another family's. A trigger is a
marker at which the scanner stops to try the entries that begin with it.
"""

from functools import lru_cache

from proxy.formats import Format, builtin_formats, drift_format
from proxy.formats.automaton import LABELS, State, spell
from proxy.formats.rules import CallObject, Kind, is_control, is_tag
from proxy.parsing.block.near_misses import stem, tolerant
from proxy.parsing.block.record import Entry, is_keyword


class Entries:
    """All entries for a model with one format, each list in the order in which to try it.

    `by_trigger` holds those that begin with a marker, and may be tried anywhere in the text. `bare`
    holds those that begin with a name or punctuation, and are tried only where a message or a line
    begins.
    """

    def __init__(self, own: Format) -> None:
        self.by_trigger: dict[str, list[Entry]] = {}
        self.bare: list[Entry] = []
        others = [format for format in builtin_formats().values() if format is not own]
        formats = [own, *others, drift_format()]
        for format in formats:
            self._add(tolerant(format, own=format is own), own=format is own)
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
        """Add an entry for the start of a grammar, and for each state between that and a name."""
        for path, state in format.automaton.start.reachable((Kind.RECIPIENT, *LABELS)):
            if any(edge.target.accepting for edge in path):
                continue
            lost = spell(path)
            entry = Entry(format, state, own, lost)
            onward = [text for text, edge in state.markers.items() if _leads_to_call(edge.target)]
            triggers = _triggers(entry, onward)
            # Before custom quotes, a word such as `call:` is enough: the quotes confirm it.
            words = filter(is_keyword, onward) if own and lost and format.quote else ()
            for trigger in filter(None, (*triggers, *words)):
                self.by_trigger.setdefault(trigger, []).append(entry)
            unmarked = state.expects_name or any(
                not is_tag(text) for text in onward if text not in triggers
            )
            if unmarked and (own or (not path and (format is drift_format() or "{" in onward))):
                self.bare.append(entry)


def _triggers(entry: Entry, onward: list[str]) -> list[str]:
    """The texts that announce an entry, given the markers that lead from it towards a call."""
    state = entry.state
    triggers = [text for text in onward if is_tag(text) or (entry.native and is_keyword(text))]
    if entry.own and entry.lost:
        # Where the model's own opener is lost, `{"name"` or `[{"name"` has to stand for it.
        if state.object:
            triggers.append(_first_key(state))
        if "[" in onward and (listed := state.markers["["].target).object:
            triggers.append("[" + _first_key(listed))
    return triggers


def _leads_to_call(state: State) -> bool:
    calls = state.leads_to_name or Kind.CODE in state.slots
    return calls and not state.accepting


def _first_key(state: State) -> str:
    """How the state's call object begins. Nothing, if its first key is the tool's name."""
    assert state.object
    assert isinstance(state.object.leaf, CallObject)
    key = next(member.key for member in state.object.leaf.members if not member.optional)
    return f'{{"{key}"' if key else ""


entries_of = lru_cache(maxsize=64)(Entries)
