"""Walking one grammar over the text of a block, supplying and dropping markers as needed.

Each step passes one marker or slot of the grammar's automaton. Where the text does not fit, the
step tries repairs, as far as the block's evidence allows, and where none applies the block breaks off.
"""

from dataclasses import dataclass

from proxy.core.events import RepairKind, Site
from proxy.formats.automaton import END_OF_CALL, Edge, Path, State, spell
from proxy.formats.rules import ARGUMENT_LISTS, VALUES, CallObject, Kind, Placeholder, is_tag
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
from proxy.parsing.block.record import Block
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
    encodes_arguments: bool
    """Whether it is usual for a call's arguments to be a string that holds their JSON."""
    stream: bool
    """Whether raw values are written to their call while they grow."""
    reasoning_closers: frozenset[str] = frozenset()
    """For a block inside reasoning, the markers that end it. No raw value runs past one."""


class Walk:
    """A place in a grammar, which moves on with the cursor and puts what it passes into a `Block`.

    Beside the place itself, `_state`, four fields remember the way there:

    - `_last_marker` is the marker that was just passed. Reading a slot clears it. A second copy of
      it is a stray.
    - `_state_before_marker` is used only while `_last_marker` is a separator, to take back the comma
      of `[call, ]` or a final semicolon.
    - `_state_before_object` is where a second call object in the same wrapper is read from.
    - `_value_is_closed` is set from the end of a raw value to the `END_KEY` of its closing tag. In
      nested tags, an `END_KEY` that comes without it closes the element around the value.
    """

    def __init__(self, context: BlockContext, block: Block) -> None:
        self._context = context
        self._source = context.source
        self._block = block
        self._evidence = block.evidence
        self._format = block.entry.format
        self._state = block.entry.state
        self._last_marker = ""
        self._state_before_marker: State | None = None
        self._state_before_object: State | None = None
        self._value_is_closed = False

    def read(self) -> Reading[bool]:
        """Read until the block ends or breaks off. Returns whether it stands."""
        source, block = self._source, self._block
        try:
            while (yield from self._step()):
                if self._state.accepting and block.call is None:
                    block.consumed_end = source.position
            block.finish()
        except Unreadable as error:
            wanted = watched(self._state, self._context.closers | {self._format.quote})
            cut = (yield from source.dangling(wanted)) and source.ended == "length"
            return block.break_off(str(error), cut=cut)
        return True

    def _step(self) -> Reading[bool]:
        """Read one marker or slot, or make one repair. Returns whether the block goes on."""
        source, state, call = self._source, self._state, self._block.call
        if state.accepting and not (state.markers or state.object):
            return False
        start = source.position

        # Whitespace may belong to a raw value or to a key, so those are tried before it is skipped.
        value = next((edge for kind, edge in state.slots.items() if kind in VALUES), None)
        if value and not state.markers:
            return (yield from self._read_raw_value(value))
        if call and (key := state.slots.get(Kind.KEY)):
            if (yield from padded_key_follows(source, call.value_schema.keys)):
                return (yield from self._read_key(key))

        # What the grammar expects: a marker, a raw value, or the end of the block.
        character = yield from source.run(SPACE)
        marker = as_element((yield from source.match(self._watched(value))), state, call)
        if marker in state.markers:
            return self._take(marker, (state.markers[marker],))
        if value:
            source.seek(start)
            return (yield from self._read_raw_value(value))
        if state.accepting and not (state.object and character == "{"):
            source.seek(start)
            return False

        # A marker that is out of place. These come first, since a slot might swallow it.
        if call and (yield from self._take_near_miss(call)):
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
        if missing := path[:-1]:
            kind = RepairKind.ZERO_ARGUMENTS if _skips_list(path) else RepairKind.MISSING_INNER_TAG
            detail = f"supplied {spell(missing) or 'an empty list'!r} before {marker!r}"
            self._supply(missing, kind, detail, self._source.position)
        self._source.skip(marker)
        return self._follow_marker(marker, path[-1])

    def _follow_marker(self, marker: str, edge: Edge) -> bool:
        """Move on in the grammar after a marker that the model wrote, which counts as evidence."""
        self._evidence.saw_marker(marker, edge.target)
        self._last_marker, self._state_before_marker = marker, self._state
        self._enter(edge)
        self._leave(edge)
        return True

    def _supply(self, path: Path, kind: RepairKind, detail: str, start: int) -> None:
        """Move on in the grammar over parts that the model left out, which are no evidence.

        They are reported as standing in place of the text from `start` to the cursor.
        """
        text = spell(path)
        self._block.note(kind, detail, Site(start, self._source.position, text) if text else None)
        for edge in path:
            self._enter(edge)
            if isinstance(edge.leaf, Placeholder) and edge.leaf.kind is Kind.END_KEY:
                self._end_key()
            self._leave(edge)

    def _enter(self, edge: Edge) -> None:
        """Before an edge's text: report the spellings that the grammar only tolerates."""
        for note in sorted(edge.notes - {END_OF_CALL}):
            self._block.note(note, "")
        if END_OF_CALL in edge.notes:
            self._block.finish_call()

    def _leave(self, edge: Edge) -> None:
        """After an edge's text: close the call, if it ends here."""
        self._state = edge.target
        if edge.target.ends_call:
            self._block.finish_call()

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
            if kind is not Kind.ID or self._evidence.allows_id:
                return kind
        return None

    def _read_slot(self, kind: Kind, edge: Edge, character: str) -> Reading[bool]:
        self._enter(edge)
        if kind is Kind.KEY:
            return (yield from self._read_key(edge))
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
        self._state_before_object = self._state
        closers = self._list_closers(edge.target)
        dialect = Dialect(closers=closers, encodes_arguments=self._context.encodes_arguments)
        self._block.object = ObjectReader(
            self._source, dialect, edge.leaf, self._begin_call, strict=not self._evidence.has_markup
        )
        yield from self._block.object.read()
        yield from check_string_end(self._source, self._context.structure)
        return self._leave_slot(edge)

    def _read_name(self, kind: Kind, after: State) -> Reading[None]:
        """A tool as recipient replaces an earlier name that is no tool. Two tools are unreadable."""
        toolbox, call = self._context.toolbox, self._block.call
        name = yield from read_name(self._source, after, toolbox)
        if kind is Kind.NAME:
            self._begin_call(name)
        elif call and not call.has_arguments and (tool := toolbox.resolve(name)[0]):
            if not call.tool:
                self._block.call = None
                self._begin_call(name)
            elif tool is not call.tool:
                raise Unreadable("the header names two tools")

    def _begin_call(self, name: str) -> OpenCall:
        return self._block.begin_call(name, after_comma=self._last_marker == ",")

    def _begin_code_call(self) -> OpenCall:
        self._evidence.saw_code()
        if not self._block.entry.own:
            raise Unreadable
        return self._begin_call(self._format.code_tool)

    def _require_call(self) -> OpenCall:
        if self._block.call is None:
            raise Unreadable
        return self._block.call

    def _read_key(self, edge: Edge) -> Reading[bool]:
        call, start = self._require_call(), self._source.position
        key = yield from read_key(self._source, edge.target, call.value_schema.keys)
        required = key in call.value_schema.ever_required
        call.parts.append(Part("key", start, self._source.position, required=required))
        call.open_value(key, self._format.item)
        self._leave_slot(edge)
        start = self._source.position
        if path := (yield from read_equals_sign(self._source, edge.target)):
            detail = f"'=' stood for {spell(path)!r}"
            self._supply(path, RepairKind.MISSING_INNER_TAG, detail, start)
        return True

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
        self._evidence.saw_argument_list(declared=call.tool is not None)
        quote = self._format.quote if kind is Kind.QUOTED_ARGUMENTS else ""
        dialect = Dialect(kind is Kind.PYTHON_ARGUMENTS, quote, self._list_closers(after))
        start = source.position
        yield from read_arguments(source, dialect, call)
        if quote and quote in source.slice(start, source.position):
            self._evidence.saw_custom_quote()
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
        source, state, start = self._source, self._state, self._source.position
        if not call.given and (edge := (yield from read_self_closing(source, state))):
            call.has_arguments = True
            return self._follow_marker(spell((edge,)), edge)
        if state.expects_argument:
            # A key that is also a tool's name may as well begin the next call.
            keys = call.missing - self._context.toolbox.by_name.keys()
            if edge := (yield from read_false_key_opener(source, self._format, state, keys)):
                meant = spell((edge,))
                detail = f"another tag stood for {meant!r}"
                call.note(RepairKind.MISSING_INNER_TAG, detail, Site(start, source.position, meant))
                return self._follow_marker(meant, edge)
        return False

    @property
    def _is_empty_wrapper(self) -> bool:
        """Whether only the model's own opener has come. After a space, it is only being mentioned."""
        block, openers = self._block, self._format.automaton.outer_openers
        opened = self._last_marker in openers and block.entry.native
        return opened and not self._evidence.has_name and self._source.before(block.start) != " "

    def _may_supply(self, path: Path) -> bool:
        """Whether the parts that `path` lacks before its last marker may be supplied."""
        if _skips_list(path) and spell(path[-1:]) not in self._context.closers:
            # Only a closer shows that the arguments were left out. Before another marker, they
            # must be all that is missing, and the tool must do without them.
            call = self._block.call
            return bool(call and call.may_end_early and len(path) == 2)
        return self._evidence.allows_supplying(up_to_end=path[-1].target.accepting)

    def _is_stray(self, marker: str) -> Reading[bool]:
        """Whether the marker is doubled, or has no place in a call that has its name."""
        state = self._state
        if marker == self._last_marker or (self._evidence.has_name and marker not in state.repairs):
            return not (yield from self._source.dangling(watched(state)))
        return False

    def _drop(self, text: str) -> bool:
        site = Site(self._source.position, self._source.position + len(text), "")
        self._source.skip(text)
        self._block.note(RepairKind.STRAY_TAG, f"dropped {text!r}", site)
        return True

    def _recover(self, start: int, character: str, marker: str) -> Reading[bool]:
        """Nothing fits at the cursor. Drop a bracket, supply markers, or end the block."""
        if (yield from self._text_ends()):
            return (yield from self._end_early(start))
        if character in ("}", "]") and self._evidence.has_name and self._between_values:
            if self._last_marker == "," and self._state_before_marker:  # a trailing comma
                self._state, self._last_marker = self._state_before_marker, ""
                return True
            return self._drop(character)
        if not marker and self._evidence.has_name and self._between_values:
            known = self._format.tags | self._context.reasoning_closers
            if tag := (yield from closing_tag(self._source, known)):
                return self._drop(tag)
        has_object = self._block.object is not None
        if not marker and self._evidence.allows_guessing_slot(has_object=has_object):
            if (yield from self._second_object()) or (yield from self._guess_slot(start)):
                return True
        return (yield from self._end_early(start))

    def _text_ends(self) -> Reading[bool]:
        """Whether the turn ends at the cursor, or within a marker that begins there."""
        return self._source.dangling(watched(self._state, self._format.automaton.closers))

    @property
    def _between_values(self) -> bool:
        return self._block.call is None or self._block.call.has_arguments

    def _second_object(self) -> Reading[bool]:
        """Move to another call object that stands in the wrapper of the last one, if there is one."""
        source, here = self._source, self._source.position
        if not (self._state_before_object and self._between_values):
            return False
        character = yield from source.peek()
        source.skip(character if character in ",;" else "")
        if (yield from source.run(SPACE)) != "{":
            source.seek(here)
            return False
        self._block.note(RepairKind.PARALLEL_CALLS, "a second call stood in the same wrapper")
        self._block.finish_call()
        self._state = self._state_before_object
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
                    detail = f"supplied {spell(path)!r}"
                    self._supply(path, RepairKind.MISSING_INNER_TAG, detail, source.position)
                    return True
        return False

    def _fits(self, kind: Kind, character: str, word: str, following: str) -> bool:
        """Whether a slot could begin with `character` and `word`, given the character after those."""
        if kind is Kind.NAME:
            return following in "<[{(" and self._context.toolbox.resolve(word)[0] is not None
        if kind is Kind.KEY:
            call = self._block.call
            return bool(call and word in call.missing and following == "<")
        openers = "{" if kind is Kind.ARGUMENTS else _OPENS_LIST.get(kind, "")
        return kind is Kind.RAW_VALUE or character in openers

    def _end_early(self, start: int) -> Reading[bool]:
        """Supply the block's closers, if its last call is visibly complete."""
        source, path, earlier = self._source, self._state.ending, self._state_before_marker
        at_end = yield from self._text_ends()
        if at_end and self._last_marker == ";" and earlier and earlier.accepting:
            source.skip_rest()
            site = Site(start - 1, source.position, "")
            self._block.note(RepairKind.STRAY_TAG, "dropped ';'", site)
            return False
        if path is None or not self._looks_complete(at_end=at_end):
            raise Unreadable
        if at_end:
            source.skip_rest()
        elif (yield from source.peek()) in ',"{(':
            raise Unreadable  # more of the call was to come
        else:
            source.seek(start)
        self._supply(path, RepairKind.MISSING_CLOSE_TAG, f"supplied {spell(path)!r}", start)
        return False

    def _looks_complete(self, *, at_end: bool) -> bool:
        """Whether only closers are missing. After a cut or a separator, more may have been meant."""
        if not self._evidence.has_name:
            return False
        if at_end and (self._source.ended == "length" or self._last_marker in (",", ";")):
            return False
        if self._between_values:
            return True
        return at_end and self._evidence.has_markup and self._require_call().may_end_early


def _skips_list(path: Path) -> bool:
    """Whether following the path would leave out a whole argument list."""
    return any(
        isinstance(edge.leaf, Placeholder) and edge.leaf.kind in ARGUMENT_LISTS for edge in path
    )
