"""A call written as one JSON object, such as `{"name": "now", "arguments": {}}`.

Models rename, reorder and flatten its keys, so each key is judged by itself.
"""

from collections.abc import Callable

from proxy.core.events import RepairKind
from proxy.formats.rules import CallObject, Kind
from proxy.parsing.block.arguments import read_argument, read_arguments
from proxy.parsing.block.calls import ARGUMENT_KEYS, OpenCall
from proxy.parsing.source import SPACE, Reading, Source, Unreadable
from proxy.parsing.values.reader import Dialect, ValueReader

_NAME_KEYS = ("name", "tool_name", "tool", "function", "function_name")
_METADATA_KEYS = ("id", "type", "index", "tool_call_id", "call_id")
_KEYS_SHOWN = 8
"""How many of the keys that were left out a repair's detail lists."""


class ObjectReader:
    """Reads one call object, and remembers the members that it cannot place yet.

    `_call` is None until the name has come, and values cannot be typed without the tool's schema.
    So earlier members are skipped, listed in `_before_name` with their positions, and read again
    at the end. Later members that belong neither to a call nor to the tool wait in `_unknown`.
    It runs on the thread that feeds the scanner.
    """

    def __init__(
        self,
        source: Source,
        dialect: Dialect,
        shape: CallObject,
        begin: Callable[[str], OpenCall],
        *,
        strict: bool,
    ) -> None:
        """`begin` opens the call for a name. With `strict`, any key but a call's makes it data."""
        self._source = source
        self._dialect = dialect
        self._shape = shape
        self._begin = begin
        self._strict = strict
        self._repairs: set[str] = set()
        self._reader = ValueReader(source, dialect, self._note)
        self._call: OpenCall | None = None
        self._before_name: list[tuple[str, int]] = []
        self._unknown: list[tuple[str, int]] = []

    @property
    def has_unnamed_values(self) -> bool:
        """Whether arguments have begun before the tool's name."""
        return self._call is None and bool(self._before_name)

    def read(self) -> Reading[None]:
        source = self._source
        own_keys = tuple(member.key for member in self._shape.members if member.key)
        yield from self._reader.members(self._member, own_keys + _NAME_KEYS + ARGUMENT_KEYS)
        call, end = self._call, source.position
        if call is None:
            raise Unreadable
        if self._before_name:
            yield from self._reread_members_before_name(call)
        if self._unknown and not call.has_arguments:
            yield from self._read_unknown_as_arguments(call)
        elif self._unknown:
            ignored = ", ".join(key for key, _ in self._unknown[:_KEYS_SHOWN])
            detail = f"keys beside the arguments were left out: {ignored}"
            call.note(RepairKind.ARGUMENT_ENVELOPE, detail)
        source.seek(end)
        if not call.has_arguments:
            # Without its closing brace, the object may have been meant to go on.
            if not call.may_end_early and source.slice(end - 1, end) != "}":
                raise Unreadable
            call.note(RepairKind.ZERO_ARGUMENTS, "the call had only a name")
        for kind in sorted(self._repairs):
            call.note(kind)
        call.has_arguments = True

    def _reread_members_before_name(self, call: OpenCall) -> Reading[None]:
        kinds = [member.value for member in self._shape.members]
        if Kind.NAME not in kinds[kinds.index(Kind.ARGUMENTS) :]:  # this format has the name first
            call.note(RepairKind.ARGUMENT_ENVELOPE)
        for key, position in self._before_name:
            self._source.seek(position)
            self._reader = ValueReader(self._source, self._dialect, self._note)
            yield from self._member(key)

    def _note(self, kind: str) -> None:
        self._repairs.add(kind)

    def _member(self, key: str) -> Reading[None]:
        source, call, shape = self._source, self._call, self._shape
        first = yield from source.run(SPACE)
        holds_arguments = key == shape.key_of(Kind.ARGUMENTS) or key in ARGUMENT_KEYS
        is_metadata = key in _METADATA_KEYS or any(key == member.key for member in shape.members)
        if call is None:
            if shape.key_of(Kind.NAME) is None and first == "{" and not holds_arguments:
                self._call = self._begin(key)  # in this format, the name is the key
                yield from read_arguments(source, self._dialect, self._call)
            elif key == "function" and first == "{":
                self._note(RepairKind.ARGUMENT_ENVELOPE)  # OpenAI's shape, one level deeper
                yield from self._reader.members(self._member)
            elif key == shape.key_of(Kind.NAME) or key in _NAME_KEYS:
                self._call = self._begin((yield from self._reader.string()))
            elif self._strict and not holds_arguments and not is_metadata:
                raise Unreadable
            else:
                if holds_arguments or not is_metadata:
                    self._before_name.append((key, source.position))
                yield from self._reader.skip()
        elif holds_arguments and not call.given and self._is_list(key, first, call):
            if key != shape.key_of(Kind.ARGUMENTS):
                call.note(RepairKind.ARGUMENT_ENVELOPE)
            yield from read_arguments(source, self._dialect, call)
        elif key in call.missing and not self._strict and not (is_metadata and call.has_arguments):
            # A parameter stands beside the name. One called `id` or `type` may still be metadata,
            # so it does not show that the arguments have come.
            call.note(RepairKind.ARGUMENT_ENVELOPE)
            had_list = call.has_arguments
            yield from read_argument(self._reader, call, key)
            call.has_arguments = had_list or not is_metadata
        elif key in _NAME_KEYS or shape.key_of(Kind.NAME) is None:
            raise Unreadable  # a second call in the same object
        elif is_metadata and not holds_arguments:
            yield from self._reader.skip()
        elif self._strict:
            raise Unreadable
        else:
            self._unknown.append((key, source.position))
            yield from self._reader.skip()

    def _is_list(self, key: str, first: str, call: OpenCall) -> bool:
        """Whether `key` holds the argument list, and is not a parameter of the same name."""
        return key == self._shape.key_of(Kind.ARGUMENTS) or first == "{" or key not in call.missing

    def _read_unknown_as_arguments(self, call: OpenCall) -> Reading[None]:
        """With no argument list, the other keys are the arguments, or one of them holds those."""
        call.note(RepairKind.ARGUMENT_ENVELOPE)
        for key, position in self._unknown:
            self._source.seek(position)
            if len(self._unknown) == 1 and (yield from self._source.peek()) == "{":
                yield from read_arguments(self._source, self._dialect, call)
            else:
                reader = ValueReader(self._source, self._dialect, call.note)
                yield from read_argument(reader, call, key)
