"""Which reading of a possible call counts: the repair policy, one candidate after another."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from proxy.core.events import Event, Repair, RepairKind, ToolCall
from proxy.formats import Format
from proxy.formats.rules import is_tag
from proxy.parsing.attempts import Attempt, Opening, Stage
from proxy.parsing.block import Block, BlockContext
from proxy.parsing.delivery import Delivery
from proxy.parsing.entries import Entry, entries_of
from proxy.parsing.named_tags import read_named_tags
from proxy.parsing.names import Toolbox
from proxy.parsing.near_misses import read_misspelt
from proxy.parsing.newlines import accepting_crlf
from proxy.parsing.prose import RUNS
from proxy.parsing.source import SPACE, Reading, Source, Unreadable, markers

_FENCES = markers(["```", "~~~"])
_LABEL = re.compile(r"[^\n`{\[<]*")
_SHOWN = 200
_ALIKE = 0.8
"""How like a tag a misspelling must be. Half is enough where the model's own next tag follows it."""


@dataclass
class Found:
    """The outcome at one place. Without blocks, the text up to the cursor is no call."""

    blocks: list[Block] = field(default_factory=list)
    repairs: list[Repair | Attempt] = field(default_factory=list)


class CallFinder:
    def __init__(
        self,
        source: Source,
        format: Format,
        toolbox: Toolbox,
        emit: Callable[[Event], None],
        *,
        stream: bool,
    ) -> None:
        self._source = source
        self._format = accepting_crlf(format)
        self._entries = entries_of(format)
        self._delivery = Delivery(source, emit)
        self._setting = BlockContext(source, toolbox, self._entries.closers, stream)
        self._strays = markers(self._entries.closers, "}];")
        self._idle = markers(format.frames, format.stops)
        self._live: Block | None = None
        self._direct = False
        self.triggers = markers(self._entries.by_trigger)
        self.new_message = self._entries.new_message
        self.line_openers = markers(
            lead + name for lead in self._entries.line_openers for name in toolbox.by_name
        )
        self.closed_at = 0
        """Where the reasoning closed after such a call, while the end of the turn is awaited."""
        self.attempts = self._delivery.attempts

    @property
    def drafting(self) -> bool:
        """Whether a possible call inside reasoning is being read."""
        return self._delivery.in_reasoning

    @property
    def stage(self) -> Stage:
        """Of the reading that is being tried, even if it may still turn out to be no call."""
        block, source = self._live, self._source
        if not block:
            return Stage.OUTSIDE
        if block.call:
            return Stage.VALUES if block.call.given else Stage.NAMED
        if block.has_unnamed_values:
            return Stage.VALUES
        if block.count and not source.slice(block.last_call_end, source.size).strip():
            return Stage.AFTER_CALL
        return Stage.BEFORE_NAME

    @property
    def draft_start(self) -> int | None:
        """Where the possible call inside reasoning begins, while one is being read."""
        return self._delivery.start if self.drafting else None

    def open_attempt(self, outcome: Repair) -> Attempt | None:
        """The call that is being read, for a turn that gives up on it before its end."""
        block = self._live
        return replace(block.attempt(outcome), block_start=self._delivery.start) if block else None

    @property
    def in_value(self) -> bool:
        block = self._live
        return bool(block and (block.call.in_value if block.call else block.has_unnamed_values))

    @property
    def opening(self) -> Opening | None:
        block = self._live
        if not block or not block.sure or self._setting.walls:
            return None
        if not block.marked and block.call and not block.call.in_arguments:
            return None  # JSON with a tool's name may still be data
        native = block.entry.native and block.start == self._delivery.start
        return Opening(self._delivery.start, native, block.call, block.first_call_start)

    def marked(self, trigger: str) -> Reading[bool]:
        """At a trigger in the answer. If it is no call, the cursor ends where text resumes."""
        self._delivery.start = self._source.position
        found = yield from self._at_trigger(trigger, direct=True)
        return (yield from self._deliver(found))

    def unmarked(self, *, first: bool, opened: bool) -> Reading[bool]:
        """Where an answer or a message begins. Only the `first` may be bare or fenced JSON."""
        source = self._source
        start = self._delivery.start = source.position
        if (yield from source.match(_FENCES)):
            found = (yield from self._fenced()) if first else Found()
        else:
            found = yield from self._bare(direct=True, opened=opened, whole=first)
            if found.blocks and not found.blocks[0].marked:
                if not found.blocks[0].entry.native:
                    found.repairs.append(
                        Repair(RepairKind.BARE_JSON_CALL, "the whole answer was a call")
                    )
                yield from self._more_blocks(found, bare=True)
                if not (yield from self._turn_ends(found)):
                    found = Found()
        if not found.blocks:
            source.seek(start)
            if first and not found.repairs and (yield from self._named_tags()):
                return True
            found = Found([], [each for each in found.repairs if isinstance(each, Attempt)])
        return (yield from self._deliver(found))

    def in_reasoning(self, trigger: str, closers: frozenset[str]) -> Reading[bool]:
        """At a trigger in reasoning. It counts only if the turn ends on it."""
        source, plain = self._source, self._setting
        start = self._delivery.start = source.position
        self._setting, self._delivery.in_reasoning = (
            replace(plain, walls=closers, stream=False),
            True,
        )
        found = yield from self._at_trigger(trigger, direct=False)
        if found.blocks:
            yield from self._more_blocks(found, bare=False)
        self._setting = plain
        end = source.position
        if any(block.count for block in found.blocks):
            yield from source.run(SPACE)
            if closer := (yield from source.match(markers(closers))):
                source.skip(closer)
                self.closed_at = source.position
            yield from source.run(SPACE)
            # A call with a header of its own was a message, if the next one begins as usual.
            is_message = found.blocks[0].entry.native and not closers.isdisjoint(
                self._format.frames
            )
            headers = markers(self._format.frames, map(str.lstrip, self._format.text.openers))
            if is_message and (yield from source.match(headers)):
                found.repairs.append(
                    Repair(RepairKind.CALL_IN_REASONING, "the reasoning lacked its closer")
                )
                return (yield from self._deliver(found))
            if (yield from self._nothing_follows(found)) and source.ended == "stop":
                found.repairs.append(
                    Repair(RepairKind.CALL_IN_REASONING, "the turn ended on this call")
                )
                return (yield from self._deliver(found))
        self._delivery.in_reasoning, self.closed_at = False, 0
        source.seek(end if found.blocks or not source.can_replay else start)
        return False

    def stream(self) -> None:
        """Emit what the open call has gained."""
        block = self._live
        if block and self._direct and block.sure and block.marked:
            self._delivery.stream(block)

    def _at_trigger(self, trigger: str, *, direct: bool) -> Reading[Found]:
        source = self._source
        start = resume = source.position
        failed: list[Block] = []
        for entry in self._entries.by_trigger[trigger]:
            block = yield from self._attempt(entry, direct=direct, failed=failed)
            if block and block.marked:
                return Found([block])
            if not source.can_replay:
                break
            source.seek(start)
        else:
            found = Found()
            if is_tag(trigger) and trigger in self._format.automaton.start.markers:
                found = yield from self._wrapped(trigger)
            elif trigger not in self._format.tags:
                found = yield from self._misspelt(direct=direct)
            if found.blocks:
                return found
            # What a broken call had read is its own: a call quoted in its values must not come out.
            resume = max(
                (b.checkpoint for b in failed if b.call and b.sure and b.marked), default=start
            )
            source.seek(resume)
        # With no call read, an opener in the middle of a sentence is more likely a mention of it.
        alone = source.slice(max(start - 1, 0), start) in ("", "\n", ">")
        began = [b for b in failed if b.marked and (b.call or b.has_unnamed_values)]
        return _broken(began or [b for b in failed if b.marked and b.entry.native and alone])

    def _wrapped(self, opener: str) -> Reading[Found]:
        """The model's own opener around another family's body, a fence, or itself again."""
        source = self._source
        source.skip(opener)
        yield from source.run(SPACE)
        fence = yield from self._open_fence()
        start = source.position
        trigger = yield from source.match(self.triggers)
        candidates = self._entries.by_trigger.get(trigger, []) + self._entries.bare[-1:]
        for entry in candidates:
            if block := (yield from self._attempt(entry, opened=entry is candidates[-1])):
                if fence:
                    yield from self._close_fence(fence)
                return Found(
                    [block], [Repair(RepairKind.FORMAT_DRIFT, f"another body stood in {opener!r}")]
                )
            source.seek(start)
        return Found()

    def _misspelt(self, *, direct: bool) -> Reading[Found]:
        """A tag that is nearly the model's own opener, and then the rest of its block."""
        source, automaton = self._source, self._format.automaton
        start = source.position
        opener, likeness = yield from read_misspelt(source, automaton.outer_openers)
        if likeness < _ALIKE / 2 or source.slice(start, source.position) in self._format.tags:
            return Found()
        entry = Entry(self._format, automaton.start.markers[opener].target, own=True, lost=opener)
        yield from source.run(SPACE)
        tag_follows = is_tag((yield from source.match(markers(entry.state.markers))))
        if likeness < _ALIKE and not tag_follows:
            return Found()
        block = yield from self._attempt(entry, direct=direct, opened=tag_follows)
        return Found([block] if block else [])

    def _named_tags(self) -> Reading[bool]:
        source, start = self._source, self._source.position
        calls = yield from read_named_tags(source, self._setting.toolbox)
        if not calls:
            source.seek(start)
            return False
        self._delivery.send(
            Repair(
                RepairKind.FORMAT_DRIFT, "the whole answer was a call in tags named for the tool"
            )
        )
        for index, call in enumerate(calls):
            outcome = ToolCall(call.name, call.close())
            later = (source.position, source.position) if index else None
            for repair in call.repairs:
                self._delivery.send(repair)
            self._delivery.send(Attempt(outcome, call, start, later))
        return True

    def _bare(self, *, direct: bool, opened: bool, whole: bool) -> Reading[Found]:
        start = self._source.position
        failed: list[Block] = []
        for entry in self._entries.bare:
            block = yield from self._attempt(
                entry, direct=direct, opened=opened and entry.native, failed=failed
            )
            echoes = block and block.calls and block.calls == self._delivery.echoable(block)
            if block and (
                block.marked or block.has_keyword or echoes or (whole and _may_go_unmarked(block))
            ):
                return Found([block])
            self._source.seek(start)
            if not self._source.can_replay:
                break
        return _broken([b for b in failed if b.entry.native and b.call and b.call.in_arguments])

    def _fenced(self) -> Reading[Found]:
        found = Found(
            [], [Repair(RepairKind.FENCED_JSON_CALL, "the whole answer was a fenced call")]
        )
        while fence := (yield from self._open_fence()):
            before = len(found.blocks)
            yield from self._more_blocks(found, bare=True)
            if len(found.blocks) == before or any(block.cut for block in found.blocks):
                return Found()
            yield from self._close_fence(fence)
            yield from self._source.run(SPACE)
        ends = not (yield from self._source.peek()) and self._source.ended == "stop"
        return found if ends else Found()

    def _open_fence(self) -> Reading[str]:
        source = self._source
        if not (fence := (yield from source.match(_FENCES))):
            return ""
        yield from source.run(RUNS[fence[0]])
        yield from source.take(_LABEL)
        yield from source.run(SPACE)
        return fence

    def _close_fence(self, fence: str) -> Reading[None]:
        yield from self._source.run(SPACE)
        if (yield from self._source.match(_FENCES)) == fence:
            yield from self._source.run(RUNS[fence[0]])

    def _more_blocks(self, found: Found, *, bare: bool) -> Reading[None]:
        """Add the blocks that follow at once. The cursor ends after the last."""
        source = self._source
        while True:
            if found.blocks:
                yield from self._drop_strays(found)
            end = source.position
            more = Found()
            if (yield from source.run(SPACE)):
                start = source.position
                if trigger := (yield from source.match(self.triggers)):
                    more = yield from self._at_trigger(trigger, direct=False)
                if bare and not more.blocks:
                    source.seek(start)
                    more = yield from self._bare(direct=False, opened=False, whole=True)
            if not more.blocks:
                return source.seek(end)
            found.blocks += more.blocks
            found.repairs += more.repairs

    def _turn_ends(self, found: Found) -> Reading[bool]:
        if not (yield from self._nothing_follows(found)):
            return False
        return self._source.ended == "stop" or found.blocks[0].entry.own

    def _nothing_follows(self, found: Found) -> Reading[bool]:
        """Pass whitespace, frames and stop markers, and say whether the turn ends there."""
        source = self._source
        while (yield from source.run(SPACE)):
            if not (marker := (yield from source.match(self._idle))):
                return False
            source.skip(marker)
            if marker in self._format.stops:
                found.repairs.append(Repair(RepairKind.STRAY_TAG, f"dropped {marker!r}"))
        return True

    def _attempt(
        self,
        entry: Entry,
        *,
        direct: bool = False,
        opened: bool = False,
        failed: list[Block] | None = None,
    ) -> Reading[Block | None]:
        """With `direct`, calls in the model's own markup go out as soon as each is whole."""
        source = self._source
        block = self._live = Block(self._setting, entry, self._on_call, opened=opened)
        self._direct = direct and entry.own
        try:
            yield from block.read()
        except Unreadable:
            if block.cut and (block.sure or block.count):
                source.skip_rest()
                if block.call or not block.count:
                    cut = source.slice(block.checkpoint, block.checkpoint + _SHOWN).strip()
                    why = Repair(RepairKind.TRUNCATED_CALL, f"the limit cut {cut!r}")
                    block.finished.append(block.attempt(why))
            elif block.count and block.marked:
                if block.call or block.has_unnamed_values:
                    why = Repair(RepairKind.UNPARSEABLE_CALL, "a later call was broken")
                    block.finished.append(block.attempt(why))
                source.seek(block.checkpoint)
            else:
                block.checkpoint = source.position
                if failed is not None:
                    failed.append(block)
                return None
        finally:
            self._live = None
        if not block.count and not block.cut:
            if not (entry.native and block.marked) and not opened:
                return None
            why = Repair(RepairKind.EMPTY_CALL_LIST, "an empty list is no call")
            block.finished.append(block.attempt(why))
        return block

    def _on_call(self, block: Block) -> None:
        if self._direct and block.marked:
            if self._setting.stream and block.count:
                self.stream()
            self._delivery.flush(block)

    def _deliver(self, found: Found) -> Reading[bool]:
        for repair in found.repairs:
            self._delivery.send(repair)
        for block in found.blocks:
            self._delivery.flush(block)
        if found.blocks:
            after = Found()
            yield from self._drop_strays(after)
            for repair in after.repairs:
                self._delivery.send(repair)
            self._delivery.end_block(found.blocks[-1])
        return bool(found.blocks)

    def _drop_strays(self, found: Found) -> Reading[None]:
        source = self._source
        while True:
            end = source.position
            yield from source.run(SPACE)
            stray = yield from source.match(self._strays)
            if not stray and (yield from source.match(self.triggers)) not in self._format.tags:
                start, closers = source.position, self._format.automaton.outer_closers
                if (yield from read_misspelt(source, closers))[1] >= _ALIKE:
                    stray = source.slice(start, source.position)
                source.seek(start)
            frames = (*self._format.frames, *self._setting.walls)
            opens = stray and self._entries.by_trigger.get((yield from source.match(self.triggers)))
            if not stray or stray in frames or opens:
                return source.seek(end)
            source.skip(stray)
            repair = Repair(RepairKind.STRAY_TAG, f"dropped {stray!r}")
            if repair not in found.repairs[-8:]:
                found.repairs.append(repair)


def _broken(failed: list[Block]) -> Found:
    """No call. If one of the readings that failed was sure of one, that is reported."""
    why = Repair(RepairKind.UNPARSEABLE_CALL, "a broken call was returned as text")
    sure = [block for block in failed if block.sure]
    return Found([], [block.attempt(why) for block in sure[:1]])


def _may_go_unmarked(block: Block) -> bool:
    """JSON may, and so may the model's own list of calls."""
    return block.has_object or (block.entry.own and "[" in block.entry.state.markers)
