"""What has been found in a block: its calls, their repairs, and the evidence that they are calls.

A block is what a grammar's rule `start` describes: one or more calls with the markers around them.
A `Walk` fills in the `Block`, and the finder then decides from it whether the calls count.
"""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.core.events import Event, Repair, RepairKind, Site, ToolCall, locate
from proxy.formats import Format, drift_format
from proxy.formats.automaton import State
from proxy.formats.rules import Kind, is_tag
from proxy.parsing.block.arguments import ObjectReader
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.names import Toolbox
from proxy.parsing.source import Source, Unreadable

_CUT_TEXT_SHOWN = 200
"""How many characters of a cut call its repair quotes."""


@dataclass(frozen=True)
class Attempt:
    """A place where the model meant to call: a call, a broken one, a cut one or an empty list.

    It holds what the parser knows beyond the event, by which the turn and the constraint steer.
    """

    outcome: ToolCall | Repair
    call: OpenCall | None
    block_start: int
    within_block: int | None = None
    """If it is not its block's first call: where the one before it ended."""
    in_reasoning: bool = False
    cause: str = ""
    """Why it could not be read, where a reader said so."""


def is_attempt(event: Event) -> bool:
    """Whether the event is the outcome of an `Attempt`."""
    kinds = (RepairKind.EMPTY_CALL_LIST, RepairKind.UNPARSEABLE_CALL, RepairKind.TRUNCATED_CALL)
    return isinstance(event, ToolCall) or (isinstance(event, Repair) and event.kind in kinds)


@dataclass(frozen=True)
class Entry:
    """A state of one grammar in which to begin reading a block."""

    format: Format
    state: State
    own: bool
    """Whether the grammar is the model's own."""
    lost: str = ""
    """The markers that should have come before this state."""

    @property
    def native(self) -> bool:
        """Whether the block begins exactly as the model's own format says."""
        return self.own and not self.lost


def is_keyword(marker: str) -> bool:
    """Whether a marker is a word such as `call:` or `functools`: no tag, and not mere punctuation."""
    is_usual_fence = marker.startswith("`") and marker.strip("`") in ("", "json", "python")
    return not is_tag(marker) and len(marker) > 2 and not is_usual_fence


class Evidence:
    """The facts that decide whether a block is a call, and how boldly it may be repaired.

    Text that fits a grammar is not always a call. `{"name": "now"}` may be data and `now()` may be
    prose, while `<tool_call>{"name": "now"}` is a call even with its closer missing. So the parser
    repairs more as the evidence grows.

    The facts start as False and stay True once they are set, with the one exception of `saw_code`.
    A tag or a marker of the model's own always counts as markup. Neither of `has_markup` and
    `is_certain` implies the other: a lone tag of another family is markup and not yet certain,
    and JSON that names a declared tool is certain without any markup.
    """

    def __init__(self, entry: Entry, *, opened: bool) -> None:
        """With `opened`, the model's own opener stands before the block."""
        self._entry = entry
        self.has_markup = opened
        """Whether more than punctuation says that this is a call, so that it counts amid text."""
        self.is_certain = False
        """Whether the block will be a call if it ends, so that a cut or a break is reported."""
        self.has_name = False
        """Whether a tool's name has been read."""
        self.has_keyword = False
        """Whether a word of the model's own syntax, such as `call:`, has come."""
        self._has_tag = False
        """Whether a tag of any family has come."""
        self._has_own_marker = opened
        """Whether the block began as the model's own format says, and has one of its markers."""

    @property
    def allows_undeclared_tool(self) -> bool:
        """Whether a name that is no declared tool still makes a call. Otherwise it is text."""
        return self._has_own_marker

    @property
    def allows_id(self) -> bool:
        """Whether a word may be read as a call's id. Without evidence, any answer would fit."""
        return self.has_markup or self.has_name

    def allows_supplying(self, *, up_to_end: bool) -> bool:
        """Whether missing markers may be supplied before a marker that the model wrote.

        Before the name, that takes a tag, and must not lead `up_to_end` of the block.
        """
        return self.has_name or (self._has_tag and not up_to_end)

    def allows_guessing_slot(self, *, has_object: bool) -> bool:
        """Whether missing markers may be supplied before plain text, such as a name or a value."""
        return self._has_tag or (self._has_own_marker and has_object)

    def saw_marker(self, marker: str, after: State) -> None:
        entry, tag, keyword = self._entry, is_tag(marker), is_keyword(marker)
        self._has_tag |= tag
        self._has_own_marker |= entry.native and (tag or keyword)
        self.has_keyword |= entry.own and keyword
        self.has_markup |= tag or self._has_own_marker
        # A tag that also opens reasoning or text, such as `<|channel|>`, announces no call.
        announces_call = tag and marker not in entry.format.shared_markers and entry.native
        self.is_certain |= announces_call or (self.has_name and self.has_markup)
        # Even after shared tags, a call is certain once the model's own syntax asks for a name.
        if self._has_tag and entry.native and Kind.NAME in after.slots:
            self.is_certain |= marker not in entry.format.automaton.frames

    def saw_name(self, *, declared: bool, in_object: bool) -> None:
        self.has_name = True
        self.is_certain |= in_object and declared

    def saw_argument_list(self, *, declared: bool) -> None:
        """In a format without markers, a declared name and its bracket are all the markup there is."""
        self.has_markup |= self._entry.native and declared
        self.is_certain |= self._entry.own or self.has_markup

    def saw_custom_quote(self) -> None:
        """The model's own string delimiter is markup, even where the opener was lost."""
        self.has_markup |= self._entry.own

    def saw_code(self) -> None:
        """Code names no tool, so it is a call only if the format's tool for code is declared."""
        self._has_own_marker = False


class Block:
    """The outcome so far of one try at reading a block from the cursor.

    At most one `call` is open. Closing it appends it to `calls`, and its repairs and its `Attempt`
    to `finished`, which the finder empties. A closed call stands even if the block breaks later. A
    repair that is made while no call is open waits for the next call, or for the end of the block.

    The positions are in order: `start` <= `_last_call_end` <= `consumed_end`. The last is the latest
    place at which a call or the block was complete, and so where text resumes after a break. If
    nothing of a broken block stands, it is where reading broke.
    """

    def __init__(
        self,
        source: Source,
        toolbox: Toolbox,
        entry: Entry,
        on_call: Callable[["Block"], None],
        *,
        opened: bool,
        misspelt_at: int | None,
    ) -> None:
        """With `opened`, the model's own opener stands before the cursor.

        `misspelt_at` is where the text begins that was taken for the entry's lost opener.
        """
        self.entry = entry
        self.evidence = Evidence(entry, opened=opened)
        self.call: OpenCall | None = None
        self.object: ObjectReader | None = None
        """The reader of the last call that is written as one JSON object, if there is any."""
        self.calls: list[ToolCall] = []
        self.finished: list[Repair | Attempt] = []
        self.start = self._last_call_end = self.consumed_end = source.position
        self.cut = False
        """Whether reading failed only because the token limit ended the text."""
        self._cause = ""
        self._source = source
        self._toolbox = toolbox
        self._on_call = on_call
        self._pending_repairs: dict[tuple[str, str], Site | None] = {}
        if not entry.own:
            has_family = entry.format is not drift_format()
            how = f"read as {entry.format.name}" if has_family else "in the syntax of no family"
            self.note(RepairKind.FORMAT_DRIFT, f"the call was {how}")
        elif entry.lost:
            site = Site(self.start if misspelt_at is None else misspelt_at, self.start, entry.lost)
            self.note(RepairKind.MISSING_OPEN_TAG, f"supplied {entry.lost!r}", site)

    @property
    def has_unnamed_values(self) -> bool:
        """Whether a call object has begun its arguments before the tool's name."""
        return bool(self.object and self.object.has_unnamed_values)

    def note(self, kind: str, detail: str, site: Site | None = None) -> None:
        if self.call:
            self.call.note(kind, detail, site)
        else:
            self._pending_repairs.setdefault((kind, detail), site)

    def begin_call(self, name: str, *, after_comma: bool) -> OpenCall:
        """Raises `Unreadable` if the name is no declared tool, and too little shows a call."""
        self.finish_call()
        call = OpenCall(name, self._toolbox, self._source)
        # In `[find(), other()]`, the call to a declared tool shows that this is a list of calls.
        is_listed = after_comma and self.calls and self.entry.native
        if not name.strip() or not (call.tool or is_listed or self.evidence.allows_undeclared_tool):
            raise Unreadable
        self.call = call
        self.evidence.saw_name(declared=call.tool is not None, in_object=self.object is not None)
        return call

    def finish_call(self) -> None:
        """Close the open call, if there is one. A format's name for "no call" gives no event."""
        call = self.call
        if call is None:
            return
        outcome = call.close(self._last_call_end, self._source.position)
        for note, site in self._pending_repairs.items():
            call.note(*note, site)
        self._pending_repairs.clear()
        if call.tool or call.name != self.entry.format.no_call:
            self.finished += [*call.repairs(outcome), self._attempt(outcome)]
            self.calls.append(outcome)
        self.consumed_end = self._last_call_end = self._source.position
        self._on_call(self)
        self.call = None

    def finish(self) -> None:
        """End the block at the cursor."""
        self.finish_call()
        whole = Site(self.start, self._source.position)
        for note, site in self._pending_repairs.items():
            self.finished.append(locate(Repair(*note), site or whole))

    def break_off(self, cause: str, *, cut: bool) -> bool:
        """Give up at the cursor. Returns whether the block stands, as cut or for its closed calls."""
        source, end = self._source, self.consumed_end
        self._cause, self.cut = cause, cut
        if cut and (self.evidence.is_certain or self.calls):
            source.skip_rest()
            if self.call or not self.calls:
                detail = f"the limit cut {source.slice(end, end + _CUT_TEXT_SHOWN).strip()!r}"
                site = Site(end, source.position, "")
                self.finished.append(self.failure(RepairKind.TRUNCATED_CALL, detail, site))
            return True
        if self.calls and self.evidence.has_markup:
            if self.call or self.has_unnamed_values:
                detail, site = "a later call was broken", Site(end, source.position)
                self.finished.append(self.failure(RepairKind.UNPARSEABLE_CALL, detail, site))
            source.seek(end)
            return True
        self.consumed_end = source.position
        return False

    def failure(self, kind: RepairKind, detail: str, site: Site) -> Attempt:
        """The open call, or the block if there is none, as an attempt that gave no call."""
        return self._attempt(locate(Repair(kind, detail), site))

    def _attempt(self, outcome: Repair | ToolCall) -> Attempt:
        later = self._last_call_end if self.calls else None
        return Attempt(outcome, self.call, self.start, later, cause=self._cause)
