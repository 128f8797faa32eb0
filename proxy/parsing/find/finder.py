"""Deciding whether the text at one place is a call, by trying one grammar after another.

A `Walk` repairs a call within one grammar. This module holds the policy around that: the order of
the tries, when a call without markup counts, and what is reported when none of them works.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from proxy.core.events import Event, Repair, RepairKind, Site, locate, shown_call, sites_of
from proxy.formats import Format
from proxy.formats.rules import is_tag
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.names import Toolbox
from proxy.parsing.block.near_misses import LIKENESS, closing_tag, read_misspelt, tolerant
from proxy.parsing.block.raw import read_named_tags
from proxy.parsing.block.record import Attempt, Block, Entry
from proxy.parsing.block.walk import BlockContext, Walk
from proxy.parsing.find.delivery import Delivery, stray_tag
from proxy.parsing.find.entries import entries_of
from proxy.parsing.source import FENCE_RUNS, SPACE, Reading, Source, markers

_RECENT_REPAIRS = 8
"""How many repairs are searched for a duplicate, so that a long run of strays stays cheap."""
_FENCES = markers(["```", "~~~"])
_FENCE_LABEL = re.compile(r"[^\n`{\[<]*")
_LACKED_CLOSER = "the reasoning lacked its closer"


@dataclass(frozen=True)
class Opening:
    """The block that is being read, once it is certain to be a call."""

    start: int
    call: OpenCall | None


@dataclass
class Found:
    """The outcome at one place. Without blocks, the text up to the cursor is no call."""

    blocks: list[Block] = field(default_factory=list)
    repairs: list[Repair | Attempt] = field(default_factory=list)


class CallFinder:
    """Tries the entries at a place where the scanner suspects a call, and delivers what counts.

    `_block` is the one block that is being read, and None between tries. `_sends_early` says whether
    its calls may go out before it ends, which is so only for the model's own format, in the answer.
    Any other block waits in a `Found`, since what follows may still show it to be text.

    A possible call inside reasoning is a sketch. While one is read, `_context` is a copy that has
    the reasoning's closers.
    """

    def __init__(
        self,
        source: Source,
        format: Format,
        toolbox: Toolbox,
        emit: Callable[[Event], None],
        *,
        stream: bool,
        encodes_arguments: bool,
    ) -> None:
        self._source = source
        self._format = tolerant(format, own=True)
        self._entries = entries_of(format)
        self._delivery = Delivery(source, emit)
        closers = self._entries.closers
        structure = markers(filter(is_tag, closers), format.tags, _FENCES.texts)
        self._context = BlockContext(source, toolbox, closers, structure, encodes_arguments, stream)
        self._strays = markers(self._entries.closers, "}];")
        self._ignorable = markers(format.frames, format.stops)
        self._block: Block | None = None
        self._sends_early = False
        self._is_trial = False
        self.triggers = markers(self._entries.by_trigger)
        self.new_message = self._entries.new_message
        self.line_openers = markers(
            lead + name for lead in self._entries.line_openers for name in toolbox.by_name
        )
        """The texts with which a line may begin a call that lacks its opener."""
        self.reasoning_closed_at = 0
        """Where the reasoning closed behind a sketched call that may still count. Otherwise 0."""
        self.attempts = self._delivery.attempts

    @property
    def in_block(self) -> bool:
        """Whether a block is being read, even if it may still turn out to be no call."""
        return self._block is not None

    @property
    def sketch_start(self) -> int | None:
        """Where the possible call inside reasoning begins, while one is being read."""
        return self._delivery.start if self._delivery.in_reasoning else None

    @property
    def in_value(self) -> bool:
        block = self._block
        return bool(block and (block.call.in_value if block.call else block.has_unnamed_values))

    @property
    def opening(self) -> Opening | None:
        """The present block, once it is certain to be a call. A sketch in reasoning never is."""
        block = self._block
        if not block or not block.evidence.is_certain:
            return None
        if self._context.reasoning_closers or self._is_trial:
            return None
        if not block.evidence.has_markup and block.call and not block.call.in_arguments:
            return None  # JSON with a tool's name may still be data
        return Opening(self._delivery.start, block.call)

    def read_marked(self, trigger: str) -> Reading[bool]:
        """At a trigger in the answer. If it is no call, the cursor ends where text resumes."""
        self._delivery.start = self._source.position
        found = yield from self._at_trigger(trigger, send_early=True)
        return (yield from self._deliver(found))

    def pass_flawless_block(self, trigger: str) -> Reading[None]:
        """Pass the calls that begin at the trigger, if they need no repair. Nothing is emitted."""
        start, self._is_trial = self._source.position, True
        found = yield from self._at_trigger(trigger, send_early=False)
        self._is_trial = False
        outcomes = [each for block in found.blocks for each in block.finished]
        if not outcomes or found.repairs or any(isinstance(each, Repair) for each in outcomes):
            self._source.seek(start)

    def read_unmarked(self, *, first: bool, opened: bool) -> Reading[bool]:
        """Where a message or a line begins with no trigger. If it is no call, the cursor stays.

        Bare or fenced JSON counts only if it comes `first` in the answer and nothing follows it.
        With `opened`, the prompt ends with the model's own opener.
        """
        source = self._source
        start = self._delivery.start = source.position
        if (yield from source.match(_FENCES)):
            found = (yield from self._fenced()) if first else Found()
        else:
            found = yield from self._bare(send_early=True, opened=opened, whole=first)
            if found.blocks and not found.blocks[0].evidence.has_markup:
                found = yield from self._if_whole_answer(found)
        if not found.blocks:
            source.seek(start)
            if first and not found.repairs and (yield from self._named_tags()):
                return True
            found = Found([], [each for each in found.repairs if isinstance(each, Attempt)])
        return (yield from self._deliver(found))

    def read_in_reasoning(self, trigger: str, closers: frozenset[str]) -> Reading[bool]:
        """At a trigger in reasoning. Models sketch calls there, so most of them stay reasoning."""
        source, outside = self._source, self._context
        start = self._delivery.start = source.position
        self._context = replace(outside, reasoning_closers=closers, stream=False)
        self._delivery.in_reasoning = True
        found = yield from self._at_trigger(trigger, send_early=False)
        if found.blocks:
            yield from self._more_blocks(found, bare=False)
        self._context = outside
        end = source.position
        if any(block.calls for block in found.blocks):
            if reason := (yield from self._why_sketch_counts(found, closers)):
                found.repairs.append(Repair(RepairKind.CALL_IN_REASONING, reason))
                yield from self._deliver(found)
                if reason == _LACKED_CLOSER:  # the turn goes on, and may reason again
                    self._delivery.in_reasoning, self.reasoning_closed_at = False, 0
                return True
        self._delivery.in_reasoning, self.reasoning_closed_at = False, 0
        source.seek(end if found.blocks or not source.can_replay else start)
        return False

    def stream(self) -> None:
        """Emit what the open call has gained."""
        block = self._block
        if block and self._sends_early and block.evidence.is_certain and block.evidence.has_markup:
            self._delivery.stream(block)

    def _why_sketch_counts(self, found: Found, closers: frozenset[str]) -> Reading[str]:
        """Read on behind calls in reasoning. Returns why they count, or nothing if they do not."""
        source, format = self._source, self._format
        yield from source.run(SPACE)
        if closer := (yield from source.match(markers(closers))):
            source.skip(closer)
            self.reasoning_closed_at = source.position
        yield from source.run(SPACE)
        # In a format of messages, a call that has its own header and is followed by the next
        # header was a message of its own. The model only forgot to close the reasoning before it.
        is_message = found.blocks[0].entry.native and not closers.isdisjoint(format.frames)
        headers = markers(format.frames, map(str.lstrip, format.text.openers))
        if is_message and (yield from source.match(headers)):
            return _LACKED_CLOSER
        if (yield from self._nothing_follows(found)) and source.ended == "stop":
            return "the turn ended on this call"
        return ""

    def _at_trigger(self, trigger: str, *, send_early: bool) -> Reading[Found]:
        """Try the trigger's entries in order, and then a foreign body or a misspelt opener."""
        source, start = self._source, self._source.position
        failed: list[Block] = []
        for entry in self._entries.by_trigger[trigger]:
            block = yield from self._try_entry(entry, send_early=send_early, failed=failed)
            if block and block.evidence.has_markup:
                return Found([block])
            if not source.can_replay:
                return self._no_call_at(start, failed)
            source.seek(start)
        found = Found()
        if is_tag(trigger) and trigger in self._format.automaton.start.markers:
            found = yield from self._wrapped(trigger)
        elif trigger not in self._format.tags:
            found = yield from self._misspelt(send_early=send_early)
        if found.blocks:
            return found
        # Text resumes where a broken call broke, so that a call quoted in its values is not sent.
        broken = (b for b in failed if b.call and b.evidence.is_certain and b.evidence.has_markup)
        source.seek(max((block.consumed_end for block in broken), default=start))
        return self._no_call_at(start, failed)

    def _no_call_at(self, start: int, failed: list[Block]) -> Found:
        """Choose which of the blocks that failed at a trigger is reported as a broken call."""
        marked = [block for block in failed if block.evidence.has_markup]
        began = [block for block in marked if block.call or block.has_unnamed_values]
        # With no call read, an opener in the middle of a sentence is more likely a mention of it.
        alone = self._source.before(start) in ("", "\n", ">")
        return _broken(began or [block for block in marked if block.entry.native and alone])

    def _wrapped(self, opener: str) -> Reading[Found]:
        """The model's own opener, followed by another family's call, a fenced one, or itself again."""
        source = self._source
        source.skip(opener)
        yield from source.run(SPACE)
        fence = yield from _open_fence(self._source)
        start = source.position
        trigger = yield from source.match(self.triggers)
        # The last bare entry is that of the drift grammar, for calls that belong to no family.
        candidates = self._entries.by_trigger.get(trigger, []) + self._entries.bare[-1:]
        for entry in candidates:
            if block := (yield from self._try_entry(entry, opened=entry is candidates[-1])):
                if fence:
                    yield from _close_fence(self._source, fence)
                return Found(
                    [block], [Repair(RepairKind.FORMAT_DRIFT, f"another body stood in {opener!r}")]
                )
            source.seek(start)
        return Found()

    def _misspelt(self, *, send_early: bool) -> Reading[Found]:
        """A tag that is nearly the model's own opener, and then the rest of its block."""
        source, automaton = self._source, self._format.automaton
        start = source.position
        opener, likeness = yield from read_misspelt(source, automaton.outer_openers)
        if likeness < LIKENESS / 2 or source.slice(start, source.position) in self._format.tags:
            return Found()
        entry = Entry(self._format, automaton.start.markers[opener].target, own=True, lost=opener)
        yield from source.run(SPACE)
        tag_follows = is_tag((yield from source.match(markers(entry.state.markers))))
        # Half of the likeness is enough where the model's own next tag follows.
        if likeness < LIKENESS and not tag_follows:
            return Found()
        block = yield from self._try_entry(
            entry, send_early=send_early, opened=tag_follows, misspelt_at=start
        )
        return Found([block] if block else [])

    def _named_tags(self) -> Reading[bool]:
        """Send the rest of the turn as calls, if all of it is `<tool><key>value</key></tool>`."""
        source, start = self._source, self._source.position
        calls = yield from read_named_tags(source, self._context.toolbox)
        if not calls:
            source.seek(start)
            return False
        detail = "the whole answer was a call in tags named for the tool"
        site = Site(start, source.position, "\n".join(shown_call(outcome) for _, outcome in calls))
        self._delivery.send(locate(Repair(RepairKind.FORMAT_DRIFT, detail), site))
        for index, (call, outcome) in enumerate(calls):
            later = source.position if index else None
            for repair in call.repairs(outcome):
                self._delivery.send(repair)
            self._delivery.send(Attempt(outcome, call, start, later))
        return True

    def _bare(self, *, send_early: bool, opened: bool, whole: bool) -> Reading[Found]:
        """Try the entries that have no trigger. With `whole`, the block may be the whole answer."""
        start = self._source.position
        failed: list[Block] = []
        for entry in self._entries.bare:
            block = yield from self._try_entry(
                entry, send_early=send_early, opened=opened and entry.native, failed=failed
            )
            echoes = block and block.calls and block.calls == self._delivery.echoable(block)
            marked = block and (block.evidence.has_markup or block.evidence.has_keyword)
            if block and (marked or echoes or (whole and _may_go_unmarked(block))):
                return Found([block])
            self._source.seek(start)
            if not self._source.can_replay:
                break
        return _broken([b for b in failed if b.entry.native and b.call and b.call.in_arguments])

    def _if_whole_answer(self, found: Found) -> Reading[Found]:
        """Keep a block without markup, and those that follow it, only if the turn ends on them."""
        entry = found.blocks[0].entry
        if not entry.native:
            found.repairs.append(Repair(RepairKind.BARE_JSON_CALL, "the whole answer was a call"))
        yield from self._more_blocks(found, bare=True)
        # After a cut, text might have followed, so only the model's own format counts then.
        ends = yield from self._nothing_follows(found)
        return found if ends and (self._source.ended == "stop" or entry.own) else Found()

    def _fenced(self) -> Reading[Found]:
        """The calls in the fences at the cursor, if the turn holds nothing else."""
        found = Found(
            [], [Repair(RepairKind.FENCED_JSON_CALL, "the whole answer was a fenced call")]
        )
        while fence := (yield from _open_fence(self._source)):
            before = len(found.blocks)
            yield from self._more_blocks(found, bare=True)
            if len(found.blocks) == before or any(block.cut for block in found.blocks):
                return Found()
            yield from _close_fence(self._source, fence)
            yield from self._source.run(SPACE)
        ends = not (yield from self._source.peek()) and self._source.ended == "stop"
        return found if ends else Found()

    def _more_blocks(self, found: Found, *, bare: bool) -> Reading[None]:
        """Add the blocks that follow with only whitespace between. The cursor ends after the last."""
        source = self._source
        while True:
            if found.blocks:
                yield from self._drop_strays(found)
            end = source.position
            more = Found()
            if (yield from source.run(SPACE)):
                start = source.position
                if trigger := (yield from source.match(self.triggers)):
                    more = yield from self._at_trigger(trigger, send_early=False)
                if bare and not more.blocks:
                    source.seek(start)
                    more = yield from self._bare(send_early=False, opened=False, whole=True)
            if not more.blocks:
                return source.seek(end)
            found.blocks += more.blocks
            found.repairs += more.repairs

    def _nothing_follows(self, found: Found) -> Reading[bool]:
        """Pass whitespace, frames and stop markers, and say whether the turn ends there."""
        source = self._source
        while (yield from source.run(SPACE)):
            if not (marker := (yield from source.match(self._ignorable))):
                return False
            source.skip(marker)
            if marker in self._format.stops:
                found.repairs.append(stray_tag(marker, source.position - len(marker)))
        return True

    def _try_entry(
        self,
        entry: Entry,
        *,
        send_early: bool = False,
        opened: bool = False,
        misspelt_at: int | None = None,
        failed: list[Block] | None = None,
    ) -> Reading[Block | None]:
        """Read a block from the cursor. One that breaks and leaves nothing is added to `failed`.

        With `send_early`, calls in the model's own markup go out as soon as each is whole.
        """
        source, context = self._source, self._context
        block = Block(
            source, context.toolbox, entry, self._on_call, opened=opened, misspelt_at=misspelt_at
        )
        self._block, self._sends_early = block, send_early and entry.own
        stands = yield from Walk(context, block).read()
        self._block = None
        if not stands:
            if failed is not None:
                failed.append(block)
            return None
        if not block.calls and not block.cut:
            if not (entry.native and block.evidence.has_markup) and not opened:
                return None
            detail, site = "an empty list is no call", Site(block.start, source.position, "")
            block.finished.append(block.failure(RepairKind.EMPTY_CALL_LIST, detail, site))
        return block

    def _on_call(self, block: Block) -> None:
        if self._sends_early and block.evidence.has_markup:
            if self._context.stream and block.calls:
                self.stream()
            self._delivery.flush(block)

    def _deliver(self, found: Found) -> Reading[bool]:
        """Emit what was found. Returns whether any text was taken as a block.

        A repair that has no site yet is about all that was found.
        """
        whole = None
        for repair in found.repairs:
            if isinstance(repair, Repair) and not sites_of(repair):
                whole = whole or self._site_of(found)
                locate(repair, whole)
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

    def _site_of(self, found: Found) -> Site:
        calls = (shown_call(call) for block in found.blocks for call in block.calls)
        return Site(self._delivery.start, self._source.position, "\n".join(calls))

    def _drop_strays(self, found: Found) -> Reading[None]:
        """Pass spare closers and brackets behind a block, unless one begins or ends something else."""
        source = self._source
        while True:
            end = source.position
            yield from source.run(SPACE)
            stray = yield from source.match(self._strays)
            if not stray and (yield from source.match(self.triggers)) not in self._format.tags:
                start, closers = source.position, self._format.automaton.outer_closers
                if (yield from read_misspelt(source, closers))[1] >= LIKENESS:
                    stray = source.slice(start, source.position)
                source.seek(start)
                stray = stray or (yield from closing_tag(source, self._format.tags))
            frames = (*self._format.frames, *self._context.reasoning_closers)
            opens = stray and self._entries.by_trigger.get((yield from source.match(self.triggers)))
            if not stray or stray in frames or opens:
                return source.seek(end)
            repair = stray_tag(stray, source.position)
            source.skip(stray)
            if repair not in found.repairs[-_RECENT_REPAIRS:]:
                found.repairs.append(repair)


def _broken(failed: list[Block]) -> Found:
    """No call was found. The first failed block that was certain to be one is reported."""
    block = next((block for block in failed if block.evidence.is_certain), None)
    if not block:
        return Found()
    detail, site = "a broken call was returned as text", Site(block.start, block.consumed_end)
    return Found([], [block.failure(RepairKind.UNPARSEABLE_CALL, detail, site)])


def _may_go_unmarked(block: Block) -> bool:
    """Whether a block counts without markup: a JSON call, or the model's own `[call(), ...]`."""
    return block.object is not None or (block.entry.own and "[" in block.entry.state.markers)


def _open_fence(source: Source) -> Reading[str]:
    """Pass a fence and its label, such as `json`. Returns the fence, or nothing if none is here."""
    if not (fence := (yield from source.match(_FENCES))):
        return ""
    yield from source.run(FENCE_RUNS[fence[0]])
    yield from source.take(_FENCE_LABEL)
    yield from source.run(SPACE)
    return fence


def _close_fence(source: Source, fence: str) -> Reading[None]:
    """Pass the closing fence, if the model wrote it."""
    yield from source.run(SPACE)
    if (yield from source.match(_FENCES)) == fence:
        yield from source.run(FENCE_RUNS[fence[0]])
