"""The facts that decide whether a block is a call, and how boldly it may be repaired.

Text that fits a grammar is not always a call. `{"name": "now"}` may be data and `now()` may be
prose, while `<tool_call>{"name": "now"}` is a call even with its closer missing. So the parser
collects evidence while it reads a block, and repairs more as the evidence grows.
"""

from dataclasses import dataclass

from proxy.core.events import Event, Repair, RepairKind, ToolCall
from proxy.formats.automaton import State
from proxy.formats.rules import Kind, is_tag
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.find.entries import Entry, is_keyword


@dataclass(frozen=True)
class Attempt:
    """A place where the model meant to call: a call, a broken one, a cut one or an empty list."""

    outcome: ToolCall | Repair
    call: OpenCall | None
    block_start: int
    within_block: int | None = None
    """If it is not its block's first call: where the one before it ended."""
    in_reasoning: bool = False
    cause: str = ""
    """Why it could not be read, where a reader said so."""


@dataclass(frozen=True)
class Opening:
    """The block that is being read, once it is certain to be a call."""

    start: int
    call: OpenCall | None


def is_attempt(event: Event) -> bool:
    """Whether the event is the outcome of an `Attempt`."""
    kinds = (RepairKind.EMPTY_CALL_LIST, RepairKind.UNPARSEABLE_CALL, RepairKind.TRUNCATED_CALL)
    return isinstance(event, ToolCall) or (isinstance(event, Repair) and event.kind in kinds)


class Evidence:
    """What one block has shown so far of being a call. `Block` reports it through `saw_…`.

    The facts start as False and stay True once they are set, with the one exception of `saw_code`.
    A tag or a marker of the model's own always counts as markup. Neither of `has_markup` and
    `is_certain` implies the other: a lone tag of another family is markup and not yet certain,
    and JSON that names a declared tool is certain without any markup.

    It runs on the thread that feeds the scanner.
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

    def saw_marker(self, marker: str) -> None:
        entry, tag, keyword = self._entry, is_tag(marker), is_keyword(marker)
        self._has_tag |= tag
        self._has_own_marker |= entry.native and (tag or keyword)
        self.has_keyword |= entry.own and keyword
        self.has_markup |= tag or self._has_own_marker
        # A tag that also opens reasoning or text, such as `<|channel|>`, announces no call.
        announces_call = tag and marker not in entry.format.shared_markers and entry.native
        self.is_certain |= announces_call or (self.has_name and self.has_markup)

    def saw_state_after(self, marker: str, state: State) -> None:
        """Even after shared tags, a call is certain once the model's own syntax asks for a name."""
        if self._has_tag and self._entry.native and Kind.NAME in state.slots:
            self.is_certain |= marker not in self._entry.format.automaton.frames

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
