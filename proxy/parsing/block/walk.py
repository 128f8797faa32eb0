"""Reading one block of calls by one grammar, supplying and dropping markers as needed.

A block is what a grammar's rule `start` describes: one or more calls with the markers around them.
`Block` walks the grammar's automaton, one marker or slot at a time. Where the text does not fit,
it tries repairs, and where none applies it raises `Unreadable`. finder.py decides which grammars
to try, and whether the result counts.

The state of a block has four parts.

**The place in the grammar** is `_state`. Three fields remember the step that led there:

- `_last_marker` is the marker that was just passed. Reading a slot clears it. A second copy of it
  is a stray.
- `_state_before_marker` is the state before that marker. It is used only while `_last_marker` is
  a separator, to take back the comma of `[call, ]` or a final semicolon.
- `_value_is_closed` is set from the end of a raw value to the `END_KEY` of its closing tag. In
  nested tags, an `END_KEY` that comes without it closes the element around the value.

**The calls** move one way::

    no open call --(a name)--> `call` is open --(the end of the rule `call`)--> no open call

Closing a call appends it to `calls`, and its repairs and its `Attempt` to `finished`, which
`Delivery` empties. A closed call stands even if the block breaks later. A repair that is made while
no call is open waits in `_pending_repairs` for the next call, or for the end of the block.

**The positions** are in order: `start` <= `last_call_end` <= `consumed_end`. The last is the
latest place at which a call or the block was complete, and so where text resumes after a break. If
nothing of a broken block counts, the finder moves it to where reading broke.

**The evidence** says whether this is a call at all, and which repairs are allowed. See evidence.py.
"""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.core.events import Repair, RepairKind, Site, ToolCall, locate
from proxy.formats import drift_format
from proxy.formats.automaton import END_OF_CALL, Edge, Path, State
from proxy.formats.rules import (
    ARGUMENT_LISTS,
    VALUES,
    CallObject,
    Kind,
    Marker,
    Placeholder,
    is_tag,
)
from proxy.parsing.block.arguments import (
    ObjectReader,
    check_list_end,
    check_string_end,
    holds_object,
    read_arguments,
    read_code,
)
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.names import (
    NAME,
    Toolbox,
    padded_key_follows,
    read_equals_sign,
    read_key,
    read_name,
    read_word,
    watched,
)
from proxy.parsing.block.near_misses import (
    as_element,
    closing_tag,
    read_false_key_opener,
    read_self_closing,
)
from proxy.parsing.block.raw import RawReader
from proxy.parsing.block.record import Attempt, Evidence
from proxy.parsing.find.entries import Entry
from proxy.parsing.source import SPACE, Markers, Part, Reading, Source, Unreadable, markers
from proxy.parsing.values.reader import Dialect

_WORDS = (Kind.END_KEY, Kind.TYPE, Kind.ID, Kind.INDEX, Kind.ORDINAL)
_OPENS_LIST = {Kind.ARGUMENTS: '{"(', Kind.PYTHON_ARGUMENTS: "(", Kind.QUOTED_ARGUMENTS: "{("}
"""The characters with which each kind of argument list may begin."""


@dataclass(frozen=True)
class BlockContext:
    """What a block needs to know of the turn around it."""

    source: Source
    toolbox: Toolbox
    closers: frozenset[str]
    """Every family's closers: the markers that may be dropped as strays."""
    structure: Markers
    """What may follow a call: those closers, the model's own tags, and a fence."""
    encodes_arguments: bool = False
    """As in `Dialect`."""
    stream: bool = False
    """Whether raw values are written to their call while they grow."""
    reasoning_closers: frozenset[str] = frozenset()
    """For a block inside reasoning, the markers that end it. No raw value runs past one."""


class Block:
    """One try at reading a block from the cursor. It owns the calls that it finds.

    The module's docstring says how its fields relate. It runs on the thread that feeds the scanner.
    """

    def __init__(
        self,
        context: BlockContext,
        entry: Entry,
        on_call: Callable[["Block"], None],
        *,
        opened: bool = False,
        misspelt_at: int | None = None,
    ) -> None:
        """With `opened`, the model's own opener stands before the cursor.

        `misspelt_at` is where the text begins that was taken for the entry's lost opener.
        """
        self.entry = entry
        self.evidence = Evidence(entry, opened=opened)
        self.call: OpenCall | None = None
        self.calls: list[ToolCall] = []
        self.finished: list[Repair | Attempt] = []
        self.start = self.last_call_end = self.consumed_end = context.source.position
        self.cut = False
        """Whether reading failed only because the token limit ended the text."""
        self.cause = ""
        """Why the block could not be read, where a reader said so."""
        self._context = context
        self._source = context.source
        self._format = entry.format
        self._on_call = on_call
        self._state = entry.state
        self._last_marker = ""
        self._state_before_marker: State | None = None
        self._value_is_closed = False
        self._pending_repairs: dict[tuple[str, str], Site | None] = {}
        self._object: ObjectReader | None = None
        self._object_state: State | None = None
        """The state before the last call object, from which a second one in its wrapper is read."""
        if not entry.own:
            has_family = entry.format is not drift_format()
            how = f"read as {entry.format.name}" if has_family else "in the syntax of no family"
            self._note(RepairKind.FORMAT_DRIFT, f"the call was {how}")
        elif entry.lost:
            site = Site(self.start if misspelt_at is None else misspelt_at, self.start, entry.lost)
            self._note(RepairKind.MISSING_OPEN_TAG, f"supplied {entry.lost!r}", site)

    @property
    def count(self) -> int:
        return len(self.calls)

    @property
    def has_object(self) -> bool:
        """Whether a call in the block is written as one JSON object."""
        return self._object_state is not None

    @property
    def has_unnamed_values(self) -> bool:
        """Whether such an object has begun its arguments before the tool's name."""
        return bool(self._object and self._object.has_unnamed_values)

    def attempt(self, outcome: Repair | ToolCall) -> Attempt:
        """The open call, or the block if there is none, with what became of it."""
        later = self.last_call_end if self.count else None
        return Attempt(outcome, self.call, self.start, later, cause=self.cause)

    def read(self) -> Reading[None]:
        """Raises `Unreadable` where the text stops being this block. Finished calls stand."""
        try:
            while (yield from self._step()):
                if self._state.accepting and self.call is None:
                    self.consumed_end = self._source.position
        except Unreadable as error:
            self.cause = str(error)
            wanted = watched(self._state, self._context.closers | {self._format.quote})
            self.cut = (yield from self._source.dangling(wanted)) and self._source.ended == "length"
            raise
        whole = Site(self.start, self._source.position)
        for note, site in self._pending_repairs.items():
            self.finished.append(locate(Repair(*note), site or whole))

    def _step(self) -> Reading[bool]:
        """Read one marker or slot, or make one repair. Returns whether the block goes on."""
        source, state = self._source, self._state
        if state.accepting and not (state.markers or state.object):
            return self._end(())
        start = source.position

        # Whitespace may belong to a raw value or to a key, so those are tried before it is skipped.
        value = next((edge for kind, edge in state.slots.items() if kind in VALUES), None)
        if value and not state.markers:
            return (yield from self._read_raw_value(value))
        if self.call and (key := state.slots.get(Kind.KEY)):
            if (yield from padded_key_follows(source, self.call.value_schema.keys)):
                yield from self._read_key(key)
                return True

        # What the grammar expects: a marker, a raw value, or the end of the block.
        character = yield from source.run(SPACE)
        marker = as_element((yield from source.match(self._watched(value))), state, self.call)
        if marker in state.markers:
            return self._take(marker, (state.markers[marker],))
        if value:
            source.seek(start)
            return (yield from self._read_raw_value(value))
        if state.accepting and not (state.object and character == "{"):
            source.seek(start)
            return self._end(())

        # A marker that is out of place. These come first, since a slot might swallow it.
        if self.call and (yield from self._take_near_miss(self.call)):
            return True
        if marker in self._format.automaton.outer_closers and self._is_empty_wrapper:
            source.skip(marker)
            return False
        if marker in state.repairs and self._may_supply(state.repairs[marker]):
            return self._take(marker, state.repairs[marker])
        if marker and (yield from self._is_stray(marker)):
            return self._drop(marker)

        # A call object, or a slot such as a name or an argument list.
        if state.object and character == "{":
            return (yield from self._read_object(state.object))
        if character and (kind := (yield from self._choose_slot(character))):
            return (yield from self._read_slot(kind, state.slots[kind], character))
        return (yield from self._recover(start, character, marker))

    # Markers

    def _watched(self, value: Edge | None) -> Markers:
        """The markers to look for next. If a raw value may come, foreign closers are its text."""
        also = frozenset(value.target.markers) if value else self._context.closers
        last = self._last_marker
        return watched(self._state, also | {last} if is_tag(last) else also)

    def _take(self, marker: str, path: Path) -> bool:
        """Pass the marker at the cursor. It is the last edge of `path`, and the others are missing."""
        if len(path) > 1:
            self._supply_before(marker, path)
        self._source.skip(marker)
        self._follow_marker(marker, path[-1])
        return True

    def _supply_before(self, marker: str, path: Path) -> None:
        missing = path[:-1]
        kind = RepairKind.ZERO_ARGUMENTS if _skips_list(path) else RepairKind.MISSING_INNER_TAG
        detail = f"supplied {_spelled(missing) or 'an empty list'!r} before {marker!r}"
        self._note(kind, detail, self._supplied(missing, self._source.position))
        self._supply(missing)

    def _follow_marker(self, marker: str, edge: Edge) -> None:
        """Move on in the grammar after a marker that the model wrote, which counts as evidence."""
        self.evidence.saw_marker(marker)
        self._last_marker, self._state_before_marker = marker, self._state
        self._enter(edge)
        self._leave(edge)
        self.evidence.saw_state_after(marker, self._state)

    def _supply(self, path: Path) -> None:
        """Move on in the grammar over parts that the model left out, which are no evidence."""
        for edge in path:
            self._enter(edge)
            if isinstance(edge.leaf, Placeholder) and edge.leaf.kind is Kind.END_KEY:
                self._end_key()
            self._leave(edge)

    def _enter(self, edge: Edge) -> None:
        """Before an edge's text: report the spellings that the grammar only tolerates."""
        for note in sorted(edge.notes - {END_OF_CALL}):
            self._note(note, "")
        if END_OF_CALL in edge.notes:
            self._finish_call()

    def _leave(self, edge: Edge) -> None:
        """After an edge's text: close the call, if it ends here."""
        self._state = edge.target
        if edge.target.ends_call:
            self._finish_call()

    # Slots

    def _choose_slot(self, character: str) -> Reading[Kind | None]:
        """The first of the state's slots that can begin with `character`."""
        for kind in self._state.slots:
            if character not in _OPENS_LIST.get(kind, character):
                continue
            if kind in (Kind.NAME, Kind.RECIPIENT) and character in "{[]}<":
                continue
            if kind is Kind.ARGUMENTS and character == "(":
                if not (yield from holds_object(self._source)):
                    continue
            if kind is not Kind.ID or self.evidence.allows_id:
                return kind
        return None

    def _read_slot(self, kind: Kind, edge: Edge, character: str) -> Reading[bool]:
        self._enter(edge)
        if kind is Kind.KEY:
            yield from self._read_key(edge)
            return True
        if kind in (Kind.NAME, Kind.RECIPIENT):
            yield from self._read_name(kind, edge.target)
        elif kind in _WORDS:
            yield from read_word(self._source, kind, edge.target)
            if kind is Kind.END_KEY:
                self._end_key()
        elif kind is Kind.CODE:
            yield from read_code(self._source, self._begin_code_call(), character)
        else:
            yield from self._read_argument_list(kind, edge.target)
        return self._leave_slot(edge)

    def _leave_slot(self, edge: Edge) -> bool:
        self._last_marker = ""
        self._leave(edge)
        return True

    def _read_object(self, edge: Edge) -> Reading[bool]:
        assert isinstance(edge.leaf, CallObject)
        self._enter(edge)
        self._object_state = self._state
        closers = self._list_closers(edge.target)
        dialect = Dialect(closers=closers, encodes_arguments=self._context.encodes_arguments)
        self._object = ObjectReader(
            self._source, dialect, edge.leaf, self._begin_call, strict=not self.evidence.has_markup
        )
        yield from self._object.read()
        yield from check_string_end(self._source, self._context.structure)
        return self._leave_slot(edge)

    def _read_name(self, kind: Kind, after: State) -> Reading[None]:
        name = yield from read_name(self._source, after, self._context.toolbox)
        if kind is Kind.NAME:
            self._begin_call(name)
        elif self.call and not self.call.has_arguments:
            self._check_second_recipient(self.call, name)

    def _check_second_recipient(self, call: OpenCall, name: str) -> None:
        """A tool's name replaces an earlier name that is no tool. Two tools have no one reading."""
        tool = self._context.toolbox.resolve(name)[0]
        if tool and call.tool and tool is not call.tool:
            raise Unreadable("the header names two tools")
        if tool and not call.tool:
            self.call = None
            self._begin_call(name)

    def _read_key(self, edge: Edge) -> Reading[None]:
        call, start = self._require_call(), self._source.position
        key = yield from read_key(self._source, edge.target, call.value_schema.keys)
        required = key in call.value_schema.ever_required
        call.parts.append(Part("key", start, self._source.position, required=required))
        call.open_value(key, self._format.item)
        self._leave_slot(edge)
        start = self._source.position
        if path := (yield from read_equals_sign(self._source, edge.target)):
            detail = f"'=' stood for {_spelled(path)!r}"
            self._note(RepairKind.MISSING_INNER_TAG, detail, self._supplied(path, start))
            self._supply(path)

    def _end_key(self) -> None:
        if not self._value_is_closed:
            self._require_call().close_value()
        self._value_is_closed = False

    def _read_raw_value(self, edge: Edge) -> Reading[bool]:
        call, context, format = self._require_call(), self._context, self._format
        self._enter(edge)
        call.begin_raw_value()
        reader = RawReader(
            self._source, format.automaton, edge, call, context.reasoning_closers, self._last_marker
        )
        yield from reader.read(stream=context.stream, nested=bool(format.item))
        call.close_value()
        self._value_is_closed = True
        return self._leave_slot(edge)

    def _read_argument_list(self, kind: Kind, after: State) -> Reading[None]:
        source, call = self._source, self._require_call()
        self.evidence.saw_argument_list(declared=call.tool is not None)
        quote = self._format.quote if kind is Kind.QUOTED_ARGUMENTS else ""
        dialect = Dialect(kind is Kind.PYTHON_ARGUMENTS, quote, self._list_closers(after))
        start = source.position
        yield from read_arguments(source, dialect, call)
        if quote and quote in source.slice(start, source.position):
            self.evidence.saw_custom_quote()
        yield from check_list_end(source, after)
        yield from check_string_end(source, self._context.structure)

    def _list_closers(self, after: State) -> Markers:
        """The markers that show that an argument list has ended without its closing bracket.

        Short markers such as `]` are only punctuation. A custom-quoted string has no escapes and
        may hold another family's closer, so those do not count in such a format.
        """
        context, format = self._context, self._format
        tags = (t for t in (*after.markers, *after.repairs, *format.stops) if len(t) > 2)
        return markers(tags, context.reasoning_closers, () if format.quote else context.closers)

    # Repairs

    def _take_near_miss(self, call: OpenCall) -> Reading[bool]:
        """Take a tag that closes itself, or one that stands for the opener of a key."""
        source, state, edge = self._source, self._state, None
        start = source.position
        if not call.given and (edge := (yield from read_self_closing(source, state))):
            call.has_arguments = True
        elif state.expects_argument:
            # A key that is also a tool's name may as well begin the next call.
            keys = call.missing - self._context.toolbox.by_name.keys()
            if edge := (yield from read_false_key_opener(source, self._format, state, keys)):
                detail = f"another tag stood for {_spelled((edge,))!r}"
                self._note(RepairKind.MISSING_INNER_TAG, detail, self._supplied((edge,), start))
        if edge:
            self._follow_marker(_spelled((edge,)), edge)
        return edge is not None

    @property
    def _is_empty_wrapper(self) -> bool:
        """Whether only the model's own opener has come. After a space, it is only being mentioned."""
        opened = self._last_marker in self._format.automaton.outer_openers and self.entry.native
        return (
            opened
            and not self.evidence.has_name
            and self._source.slice(max(self.start - 1, 0), self.start) != " "
        )

    def _may_supply(self, path: Path) -> bool:
        """Whether the parts that `path` lacks before its last marker may be supplied."""
        if _skips_list(path) and _spelled(path[-1:]) not in self._context.closers:
            # Only a closer shows that the arguments were left out. Before another marker, they
            # must be all that is missing, and the tool must do without them.
            return bool(self.call and self.call.may_end_early and len(path) == 2)
        return self.evidence.allows_supplying(up_to_end=path[-1].target.accepting)

    def _supplied(self, path: Path, start: int) -> Site | None:
        """The markers on `path`, if it has any, in place of the text from `start` to the cursor."""
        return Site(start, self._source.position, text) if (text := _spelled(path)) else None

    def _is_stray(self, marker: str) -> Reading[bool]:
        """Whether the marker is doubled, or has no place in a call that has its name."""
        state = self._state
        if marker == self._last_marker or (self.evidence.has_name and marker not in state.repairs):
            return not (yield from self._source.dangling(watched(state)))
        return False

    def _drop(self, text: str) -> bool:
        start = self._source.position
        self._source.skip(text)
        self._note(RepairKind.STRAY_TAG, f"dropped {text!r}", Site(start, start + len(text), ""))
        return True

    def _recover(self, start: int, character: str, marker: str) -> Reading[bool]:
        """Nothing fits at the cursor. Drop a bracket, supply markers, or end the block."""
        if (yield from self._text_ends()):
            return (yield from self._end_early(start))
        if character in ("}", "]") and self.evidence.has_name and self._between_values:
            if self._last_marker == "," and self._state_before_marker:  # a trailing comma
                self._state, self._last_marker = self._state_before_marker, ""
                return True
            return self._drop(character)
        if not marker and self.evidence.has_name and self._between_values:
            if tag := (yield from closing_tag(self._source, self._known_tags)):
                return self._drop(tag)
        if not marker and self.evidence.allows_guessing_slot(has_object=self.has_object):
            if (yield from self._second_object()) or (yield from self._guess_slot(start)):
                return True
        return (yield from self._end_early(start))

    @property
    def _known_tags(self) -> frozenset[str]:
        return self._format.tags | self._context.reasoning_closers

    def _text_ends(self) -> Reading[bool]:
        """Whether the turn ends at the cursor, or within a marker that begins there."""
        return self._source.dangling(watched(self._state, self._format.automaton.closers))

    @property
    def _between_values(self) -> bool:
        return self.call is None or self.call.has_arguments

    def _second_object(self) -> Reading[bool]:
        """Move to another call object that stands in the wrapper of the last one, if there is one."""
        source, here = self._source, self._source.position
        if not (self._object_state and self._between_values):
            return False
        character = yield from source.peek()
        source.skip(character if character in ",;" else "")
        if (yield from source.run(SPACE)) != "{":
            source.seek(here)
            return False
        self._note(RepairKind.PARALLEL_CALLS, "a second call stood in the same wrapper")
        self._finish_call()
        self._state = self._object_state
        return True

    def _guess_slot(self, start: int) -> Reading[bool]:
        """Supply the markers before text that can only be the next part of the call.

        For example, a missing parameter's name with a tag after it is a key without its opener.
        """
        source, here = self._source, self._source.position
        character = yield from source.peek()
        word = yield from source.take(NAME)
        following = yield from source.run(SPACE)
        source.seek(here)
        for path, state in self._state.reachable():
            if path and word in state.markers and following == "<":
                return self._take(word, (*path, state.markers[word]))
            for kind, edge in state.slots.items() if path else ():
                if self._fits(kind, character, word, following):
                    if isinstance(edge.leaf, Placeholder) and edge.leaf.before:
                        source.seek(start)  # the value takes its own framing off the whitespace
                    site = self._supplied(path, source.position)
                    self._note(RepairKind.MISSING_INNER_TAG, f"supplied {_spelled(path)!r}", site)
                    self._supply(path)
                    return True
        return False

    def _fits(self, kind: Kind, character: str, word: str, following: str) -> bool:
        """Whether a slot could begin with `character` and `word`, given the character after those."""
        if kind is Kind.NAME:
            return following in "<[{(" and self._context.toolbox.resolve(word)[0] is not None
        if kind is Kind.KEY:
            return bool(self.call and word in self.call.missing and following == "<")
        openers = "{" if kind is Kind.ARGUMENTS else _OPENS_LIST.get(kind, "")
        return kind is Kind.RAW_VALUE or character in openers

    def _end_early(self, start: int) -> Reading[bool]:
        """Supply the block's closers, if its last call is visibly complete."""
        source, path, earlier = self._source, self._state.ending, self._state_before_marker
        at_end = yield from self._text_ends()
        if at_end and self._last_marker == ";" and earlier and earlier.accepting:
            self._state = earlier
            source.skip_rest()
            self._note(RepairKind.STRAY_TAG, "dropped ';'", Site(start - 1, source.position, ""))
            return self._end(())
        if path is None or not self._looks_complete(at_end=at_end):
            raise Unreadable
        if at_end:
            source.skip_rest()
        elif (yield from source.peek()) in ',"{(':
            raise Unreadable  # more of the call was to come
        else:
            source.seek(start)
        detail = f"supplied {_spelled(path)!r}"
        self._note(RepairKind.MISSING_CLOSE_TAG, detail, self._supplied(path, start))
        return self._end(path)

    def _looks_complete(self, *, at_end: bool) -> bool:
        """Whether only closers are missing. After a cut or a separator, more may have been meant."""
        if not self.evidence.has_name:
            return False
        if at_end and (self._source.ended == "length" or self._last_marker in (",", ";")):
            return False
        if self.call is None or self.call.has_arguments:
            return True
        return at_end and self.evidence.has_markup and self.call.may_end_early

    def _end(self, path: Path) -> bool:
        self._supply(path)
        self._finish_call()
        return False

    # Calls

    def _begin_call(self, name: str) -> OpenCall:
        self._finish_call()
        call = OpenCall(name, self._context.toolbox, self._source)
        # In `[find(), other()]`, the call to a declared tool shows that this is a list of calls.
        may_be_undeclared = self.evidence.allows_undeclared_tool or (
            self.count and self.entry.native and self._last_marker == ","
        )
        if not name.strip() or not (call.tool or may_be_undeclared):
            raise Unreadable
        self.call = call
        self.evidence.saw_name(declared=call.tool is not None, in_object=self.has_object)
        return call

    def _begin_code_call(self) -> OpenCall:
        self.evidence.saw_code()
        if not self.entry.own:
            raise Unreadable
        return self._begin_call(self._format.code_tool)

    def _require_call(self) -> OpenCall:
        if self.call is None:
            raise Unreadable
        return self.call

    def _note(self, kind: str, detail: str, site: Site | None = None) -> None:
        if self.call:
            self.call.note(kind, detail, site)
        else:
            self._pending_repairs.setdefault((kind, detail), site)

    def _finish_call(self) -> None:
        """Close the open call, if there is one. A format's name for "no call" gives no event."""
        call = self.call
        if call is None:
            return
        outcome = call.close(self.last_call_end, self._source.position)
        for note, site in self._pending_repairs.items():
            call.note(*note, site)
        self._pending_repairs.clear()
        if call.tool or call.name != self._format.no_call:
            self.finished += [*call.repairs(outcome), self.attempt(outcome)]
            self.calls.append(outcome)
        self.consumed_end = self.last_call_end = self._source.position
        self._on_call(self)
        self.call = None


def _spelled(path: Path) -> str:
    """The text of the markers on a path."""
    return "".join(edge.leaf.text for edge in path if isinstance(edge.leaf, Marker))


def _skips_list(path: Path) -> bool:
    """Whether following the path would leave out a whole argument list."""
    return any(
        isinstance(edge.leaf, Placeholder) and edge.leaf.kind in ARGUMENT_LISTS for edge in path
    )
