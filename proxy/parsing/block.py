"""One attempt to read a block of calls by one grammar, supplying and dropping markers as needed."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from proxy.core.events import Repair, RepairKind, ToolCall
from proxy.formats.automaton import END_OF_CALL, Edge, Path, State
from proxy.formats.rules import ARGUMENT_LISTS, VALUES, CallObject, Kind, Marker, Slot, is_tag
from proxy.formats.writing import write_argument_head
from proxy.parsing.attempts import Attempt
from proxy.parsing.call_object import ObjectReader, holds_object, read_arguments
from proxy.parsing.calls import Boundary, OpenCall
from proxy.parsing.entries import Entry, is_prose
from proxy.parsing.keys import padded_key_follows, read_equals_sign, read_key
from proxy.parsing.names import NAME, Toolbox
from proxy.parsing.near_misses import as_element, read_false_key_opener, read_self_closing
from proxy.parsing.raw import RawReader
from proxy.parsing.source import SPACE, Markers, Reading, Source, Unreadable, markers
from proxy.parsing.strings import escape
from proxy.parsing.values import Dialect
from proxy.parsing.words import read_name, read_word, watched

_WORDS = (Kind.END_KEY, Kind.TYPE, Kind.ID, Kind.INDEX, Kind.ORDINAL)
_OPENS_LIST = {Kind.ARGUMENTS: '{"(', Kind.PYTHON_ARGUMENTS: "(", Kind.QUOTED_ARGUMENTS: "{("}
_ANYTHING = re.compile(r"(?s).*")


@dataclass(frozen=True)
class BlockContext:
    """What a block needs to know of the turn around it."""

    source: Source
    toolbox: Toolbox
    closers: frozenset[str]
    """Every family's closers: the markers that may be dropped as strays."""
    stream: bool = False
    walls: frozenset[str] = frozenset()


class Block:
    """`marked`: more than punctuation says that this is a call. `sure`: it is one, if it ends."""

    def __init__(
        self,
        setting: BlockContext,
        entry: Entry,
        on_call: Callable[["Block"], None],
        *,
        opened: bool = False,
    ) -> None:
        """With `opened`, the model's own opener stands before the cursor."""
        self.entry = entry
        self.start = self.checkpoint = setting.source.position
        self.marked = opened
        self.sure = self.cut = self.named = False
        self.has_keyword = False
        """Whether a word of the model's own syntax, such as `call:`, has come."""
        self.call: OpenCall | None = None
        self.finished: list[Repair | Attempt] = []
        self.calls: list[ToolCall] = []
        self.last_call_end = self.start
        self.first_call_start: int | None = None
        """Set once that call is finished."""
        self.cause = ""
        """Why the block could not be read, where a reader said so."""
        self._call_start = self.start
        self._object: ObjectReader | None = None
        self._setting = setting
        self._source = setting.source
        self._format = entry.format
        self._state = entry.state
        self._on_call = on_call
        self._trusted = opened
        self._tagged = False
        self._previous = ""
        self._notes: list[tuple[str, str]] = []
        self._after_value = False
        self._object_state: State | None = None
        self._before_comma: State | None = None
        if not entry.own:
            self._note(RepairKind.FORMAT_DRIFT, f"the call was read as {entry.format.name}")
        elif entry.lost:
            self._note(RepairKind.MISSING_OPEN_TAG, f"supplied {entry.lost!r}")

    def read(self) -> Reading[None]:
        """Raises `Unreadable` where the text stops being this block. Finished calls stand."""
        try:
            while (yield from self._step()):
                if self._state.accepting and self.call is None:
                    self.checkpoint = self._source.position
        except Unreadable as error:
            self.cause = str(error)
            wanted = watched(self._state, self._setting.closers | {self._format.quote})
            self.cut = (yield from self._source.dangling(wanted)) and self._source.ended == "length"
            raise
        self.finished += [Repair(*note) for note in self._notes]

    def _step(self) -> Reading[bool]:
        source, state = self._source, self._state
        if state.accepting and not (state.markers or state.object):
            return self._end(())
        start = source.position
        value = next((edge for kind, edge in state.slots.items() if kind in VALUES), None)
        if value and not state.markers:
            return (yield from self._raw(value))
        if self.call and (key := state.slots.get(Kind.KEY)):
            if (yield from padded_key_follows(source, self.call.value_schema.keys)):
                yield from self._key(key)
                return True
        character = yield from source.run(SPACE)
        also = frozenset(value.target.markers) if value else self._setting.closers
        wanted = watched(state, also | {self._previous} if is_tag(self._previous) else also)
        marker = as_element((yield from source.match(wanted)), state, self.call)
        if marker in state.markers:
            return self._take(marker, (state.markers[marker],))
        if value:
            source.seek(start)
            return (yield from self._raw(value))
        if state.accepting and not (state.object and character == "{"):
            source.seek(start)
            return self._end(())
        if self.call and (yield from self._near_miss(self.call)):
            return True
        if marker in self._format.automaton.outer_closers and self._is_empty_wrapper:
            source.skip(marker)
            return False
        if marker in state.repairs and self._may_supply(state.repairs[marker]):
            return self._take(marker, state.repairs[marker])
        if marker and (marker == self._previous or (self.named and marker not in state.repairs)):
            if not (yield from source.dangling(watched(state))):
                return self._drop(marker)
        if character and (yield from self._read_slot(character)):
            return True
        if (yield from source.dangling(watched(state, self._format.automaton.closers))):
            return (yield from self._end_early(start))
        if character in ("}", "]") and self.named and self._between_values:
            if self._previous == "," and self._before_comma:
                self._state, self._previous = self._before_comma, ""
                return True
            return self._drop(character)
        trusted = self._tagged or (self._trusted and self.has_object)
        if trusted and not marker and (yield from self._find_slot(start)):
            return True
        return (yield from self._end_early(start))

    def _near_miss(self, call: OpenCall) -> Reading[bool]:
        """Take a tag that closes itself, or one that stands for the opener of a key."""
        source, state, edge = self._source, self._state, None
        if not call.given and (edge := (yield from read_self_closing(source, state))):
            call.has_arguments = True
        elif state.argument_next:
            keys = call.missing - self._setting.toolbox.by_name.keys()
            if edge := (yield from read_false_key_opener(source, self._format, state, keys)):
                self._note(
                    RepairKind.MISSING_INNER_TAG, f"another tag stood for {_spelled((edge,))!r}"
                )
        return edge is not None and self._pass(_spelled((edge,)), edge)

    def _find_slot(self, start: int) -> Reading[bool]:
        """Supply the markers before something that can only be the next part of the call."""
        source, here = self._source, self._source.position
        character = yield from source.peek()
        if self._object_state and self._between_values:
            source.skip(character if character in ",;" else "")
            if (yield from source.run(SPACE)) == "{":
                self._note(RepairKind.PARALLEL_CALLS, "a second call stood in the same wrapper")
                self._finish_call()
                self._state = self._object_state
                return True
            source.seek(here)
        word = yield from source.take(NAME)
        following = yield from source.run(SPACE)
        source.seek(here)
        for path, state in self._state.reachable():
            if path and word in state.markers and following == "<":
                return self._take(word, (*path, state.markers[word]))
            for kind, edge in state.slots.items() if path else ():
                if self._fits(kind, character, word, following):
                    if isinstance(edge.leaf, Slot) and edge.leaf.before:
                        source.seek(start)
                    self._note(RepairKind.MISSING_INNER_TAG, f"supplied {_spelled(path)!r}")
                    for step in path:
                        self._supply(step)
                    return True
        return False

    def _fits(self, kind: Kind, character: str, word: str, following: str) -> bool:
        if kind is Kind.NAME:
            return following in "<[{(" and self._setting.toolbox.resolve(word)[0] is not None
        if kind is Kind.KEY:
            return bool(self.call and word in self.call.missing and following == "<")
        openers = "{" if kind is Kind.ARGUMENTS else _OPENS_LIST.get(kind, "")
        return kind is Kind.RAW_VALUE or character in openers

    def attempt(self, outcome: Repair | ToolCall) -> Attempt:
        """The open call, or the block if there is none, with what became of it."""
        later = (self.last_call_end, self._call_start) if self.count else None
        return Attempt(outcome, self.call, self.start, later, self.entry.native, cause=self.cause)

    @property
    def count(self) -> int:
        return len(self.calls)

    @property
    def has_unnamed_values(self) -> bool:
        return bool(self._object and self._object.has_unnamed_values)

    @property
    def has_object(self) -> bool:
        return self._object_state is not None

    @property
    def _is_empty_wrapper(self) -> bool:
        """Whether only the model's own opener has come, and not in mid-sentence, as a mention would."""
        opened = self._previous in self._format.automaton.outer_openers and self.entry.native
        return (
            opened
            and not self.named
            and self._source.slice(max(self.start - 1, 0), self.start) != " "
        )

    @property
    def _between_values(self) -> bool:
        return self.call is None or self.call.has_arguments

    def _may_supply(self, path: Path) -> bool:
        """Only once this is known to be a call. Arguments count as left out only before a closer."""
        if _skips_list(path) and _spelled(path[-1:]) not in self._setting.closers:
            return bool(self.call and self.call.may_end_early and len(path) == 2)
        return self.named or (self._tagged and not path[-1].target.accepting)

    def _drop(self, text: str) -> bool:
        self._source.skip(text)
        self._note(RepairKind.STRAY_TAG, f"dropped {text!r}")
        return True

    def _end_early(self, start: int) -> Reading[bool]:
        """Supply the block's ending, if what was read visibly ended."""
        source, path = self._source, self._state.ending
        at_end = yield from source.dangling(watched(self._state, self._format.automaton.closers))
        if at_end and self._previous == ";" and self._before_comma and self._before_comma.accepting:
            self._state = self._before_comma
            source.skip_rest()
            self._note(RepairKind.STRAY_TAG, "dropped ';'")
            return self._end(())
        if path is None or not self.named or (at_end and source.ended == "length"):
            raise Unreadable
        call = self.call
        if call and not (call.has_arguments or (at_end and self.marked and call.may_end_early)):
            raise Unreadable
        if at_end and self._previous in (",", ";"):
            raise Unreadable
        if at_end:
            source.skip_rest()
        elif (yield from source.peek()) in ',"{(':
            raise Unreadable  # more of the call was to come
        else:
            source.seek(start)
        self._note(RepairKind.MISSING_CLOSE_TAG, f"supplied {_spelled(path)!r}")
        return self._end(path)

    def _end(self, path: Path) -> bool:
        for edge in path:
            self._supply(edge)
        self._finish_call()
        return False

    def _take(self, marker: str, path: Path) -> bool:
        if len(path) > 1:
            kind = RepairKind.ZERO_ARGUMENTS if _skips_list(path) else RepairKind.MISSING_INNER_TAG
            self._note(
                kind, f"supplied {_spelled(path[:-1]) or 'an empty list'!r} before {marker!r}"
            )
        for edge in path[:-1]:
            self._supply(edge)
        self._source.skip(marker)
        return self._pass(marker, path[-1])

    def _pass(self, marker: str, edge: Edge) -> bool:
        """Go on behind a marker that the model wrote."""
        tag = is_tag(marker)
        self._trusted |= self.entry.native and (tag or is_prose(marker))
        self.marked |= tag or self._trusted
        self._tagged |= tag
        opens = tag and marker not in self._format.shared_markers
        self.sure |= (opens and self.entry.native) or (self.named and self.marked)
        self.has_keyword |= self.entry.own and is_prose(marker)
        self._previous, self._before_comma = marker, self._state
        self._enter(edge)
        self._leave(edge)
        if self._tagged and self.entry.native and Kind.NAME in self._state.slots:
            self.sure |= marker not in self._format.automaton.frames
        return True

    def _supply(self, edge: Edge) -> None:
        self._enter(edge)
        if isinstance(edge.leaf, Slot) and edge.leaf.kind is Kind.END_KEY:
            self._end_key()
        self._leave(edge)

    def _enter(self, edge: Edge) -> None:
        for note in sorted(edge.notes - {END_OF_CALL}):
            self._note(note, "")
        if END_OF_CALL in edge.notes:
            self._finish_call()

    def _leave(self, edge: Edge) -> None:
        self._state = edge.target
        if edge.target.ends_call:
            self._finish_call()
        elif edge.target.argument_next and (call := self.call) and not call.in_value:

            def head(key: str) -> str:
                is_string = "string" in call.schema.member(key).types
                return write_argument_head(self._format, key, is_string=is_string)

            call.boundary = Boundary(self._source.position, head)

    def _read_slot(self, character: str) -> Reading[bool]:
        source, state = self._source, self._state
        if state.object and character == "{":
            assert isinstance(state.object.leaf, CallObject)
            self._enter(state.object)
            self._object_state = state
            dialect = Dialect(closers=self._closers(state.object.target))
            self._call_start = source.position
            self._object = ObjectReader(
                source, dialect, state.object.leaf, self._begin, strict=not self.marked
            )
            yield from self._object.read()
            self._previous = ""
            self._leave(state.object)
            return True
        for kind, edge in state.slots.items():
            if character not in _OPENS_LIST.get(kind, character):
                continue
            if kind in (Kind.NAME, Kind.RECIPIENT) and character in "{[]}<":
                continue
            if (
                kind is Kind.ARGUMENTS
                and character == "("
                and not (yield from holds_object(source))
            ):
                continue
            if kind is Kind.ID and not (self.marked or self.named):
                continue  # any word of the answer would fit
            self._enter(edge)
            if kind in (Kind.NAME, Kind.RECIPIENT):
                start = source.position
                name = yield from read_name(source, edge.target, self._setting.toolbox)
                if kind is Kind.NAME:
                    self._begin(name)
                    self._call_start = start
                elif self.call and not self.call.has_arguments:
                    self._name_again(self.call, name)
            elif kind is Kind.KEY:
                yield from self._key(edge)
                return True
            elif kind in _WORDS:
                yield from read_word(source, kind, edge.target)
                if kind is Kind.END_KEY:
                    self._end_key()
            elif kind is Kind.CODE:
                yield from self._code(character)
            else:
                yield from self._argument_list(kind, edge.target)
            self._previous = ""
            self._leave(edge)
            return True
        return False

    def _begin(self, name: str) -> OpenCall:
        self._finish_call()
        call = OpenCall(name, self._setting.toolbox)
        if not name.strip() or not (call.tool or self._trusted):
            raise Unreadable
        self.call, self.named = call, True
        self.sure |= self.has_object and call.tool is not None
        return call

    def _name_again(self, call: OpenCall, name: str) -> None:
        """A header names a second recipient. It may correct one that is no tool, but not a tool."""
        tool = self._setting.toolbox.resolve(name)[0]
        if tool and call.tool and tool is not call.tool:
            raise Unreadable("the header names two tools")
        if tool and not call.tool:
            self.call = None
            self._begin(name)

    def _open_call(self) -> OpenCall:
        if self.call is None:
            raise Unreadable
        return self.call

    def _key(self, edge: Edge) -> Reading[None]:
        call = self._open_call()
        key = yield from read_key(self._source, edge.target, call.value_schema.keys)
        call.open_value(key, self._format.item)
        self._previous = ""
        self._leave(edge)
        if path := (yield from read_equals_sign(self._source, edge.target)):
            self._note(RepairKind.MISSING_INNER_TAG, f"'=' stood for {_spelled(path)!r}")
            for step in path:
                self._supply(step)

    def _end_key(self) -> None:
        if not self._after_value:
            self._open_call().close_value()
        self._after_value = False

    def _raw(self, edge: Edge) -> Reading[bool]:
        call, setting = self._open_call(), self._setting
        self._enter(edge)
        automaton = self._format.automaton
        reader = RawReader(self._source, automaton, edge, call, setting.walls, self._previous)
        yield from reader.read(stream=setting.stream, nested=bool(self._format.item))
        call.close_value()
        self._after_value, self._previous = True, ""
        self._leave(edge)
        return True

    def _argument_list(self, kind: Kind, after: State) -> Reading[None]:
        source, call = self._source, self._open_call()
        # A format without markers has only its name and bracket to say that this is a call.
        self.marked |= self.entry.native and call.tool is not None
        self.sure |= self.entry.own or self.marked
        quote = self._format.quote if kind is Kind.QUOTED_ARGUMENTS else ""
        dialect = Dialect(kind is Kind.PYTHON_ARGUMENTS, quote, self._closers(after))
        start = source.position
        yield from read_arguments(source, dialect, call)
        self.marked |= (
            bool(quote) and self.entry.own and quote in source.slice(start, source.position)
        )
        quoted = source.slice(source.position - 2, source.position - 1) in ('"', "'")
        if quoted and after.ends_call and (yield from source.peek()) in ('"', "'"):
            raise Unreadable  # the bracket stood between quotes inside a string
        if after.accepting and "," not in after.markers:
            end = source.position
            if (yield from source.run(SPACE)) == "," and (yield from self._key_follows()):
                raise Unreadable  # the bracket closed too early
            source.seek(end)

    def _key_follows(self) -> Reading[bool]:
        self._source.at += 1
        return (yield from self._source.run(SPACE)) == '"'

    def _code(self, first: str) -> Reading[None]:
        """Source code to the end of the turn, or the arguments of the tool that runs it."""
        source = self._source
        self._trusted = False
        if not self.entry.own:
            raise Unreadable
        call = self._begin(self._format.code_tool)
        if first == "{":
            return (yield from read_arguments(source, Dialect(), call))
        call.open_value(next(iter(call.schema.keys), "code"))
        call.write('"')
        yield from source.run(_ANYTHING, lambda text: call.write(escape(text)))
        if source.ended == "length":
            raise Unreadable
        call.write('"')
        call.close_value()

    def _closers(self, after: State) -> Markers:
        tags = (t for t in (*after.markers, *after.repairs, *self._format.stops) if len(t) > 2)
        return markers(
            tags, self._setting.walls, () if self._format.quote else self._setting.closers
        )

    def _note(self, kind: str, detail: str) -> None:
        if self.call:
            self.call.note(kind, detail)
        elif (kind, detail) not in self._notes:
            self._notes.append((kind, detail))

    def _finish_call(self) -> None:
        call = self.call
        if call is None:
            return
        arguments = call.close()
        for note in self._notes:
            call.note(*note)
        self._notes.clear()
        if call.tool or call.name != self._format.no_call:
            outcome = ToolCall(call.name, arguments)
            self.finished += [*call.repairs, self.attempt(outcome)]
            if not self.count:
                self.first_call_start = self._call_start
            self.calls.append(outcome)
        self.checkpoint = self.last_call_end = self._source.position
        self._on_call(self)
        self.call = None


def _spelled(path: Path) -> str:
    return "".join(edge.leaf.text for edge in path if isinstance(edge.leaf, Marker))


def _skips_list(path: Path) -> bool:
    return any(isinstance(edge.leaf, Slot) and edge.leaf.kind in ARGUMENT_LISTS for edge in path)
