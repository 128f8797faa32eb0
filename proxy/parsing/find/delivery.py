"""Turning the blocks that count into events, whole or streamed.

Some models repeat a call right behind its closer, without the opener. That echo is sent only once.
"""

from collections.abc import Callable
from dataclasses import replace

from proxy.core.events import (
    ArgumentsDelta,
    CallStart,
    Event,
    Repair,
    RepairKind,
    Site,
    ToolCall,
    dropping,
    locate,
)
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.record import Attempt, Block
from proxy.parsing.source import Source

_LONGEST_ECHO_GAP = 200
"""How much whitespace may stand between a call and its echo."""
_ECHO = "a call came again without its opener, and is sent once"


class Delivery:
    """Emits the calls of one turn, and remembers what has gone out.

    The finder sets `start` and `in_reasoning` before it tries a place, and each attempt that is sent
    gets their values.
    """

    def __init__(self, source: Source, emit: Callable[[Event], None]) -> None:
        self._source = source
        self._emit = emit
        self.start = 0
        """Where the possible call that is being read begins."""
        self.in_reasoning = False
        """Whether that stands inside reasoning."""
        self.attempts: list[Attempt] = []
        """One for each event that `is_attempt`, in order."""
        self._streamed: tuple[OpenCall, int] | None = None
        """The call that was streamed last, and how many of its pieces have gone out."""
        self._last_block: tuple[int, list[ToolCall]] = (0, [])
        """Where the last block in the model's own markup ended, and its calls."""

    def stream(self, block: Block) -> None:
        """Emit what the block's open call has gained."""
        call = block.call
        if not call or len(call.pieces) == 1:
            return  # with only a name, the block may still fail and be read by another grammar
        if not call.tool or call.tool.must_be_valid:
            return  # the turn may take it back
        if any(call.name == earlier.name for earlier in self.echoable(block)):
            return  # it may turn out to be an echo
        if self._streamed is None or self._streamed[0] is not call:
            if self._may_be_repeat(call):
                return  # the turn drops it if it belongs to a loop
            self._emit(CallStart(call.name))
            self._streamed = (call, 0)
        if text := "".join(call.pieces[self._streamed[1] :]):
            self._emit(ArgumentsDelta(text))
        self._streamed = (call, len(call.pieces))

    def _may_be_repeat(self, call: OpenCall) -> bool:
        earlier = [each.outcome for each in self.attempts if isinstance(each.outcome, ToolCall)]
        alike = [each.arguments_json for each in earlier if each.name == call.name]
        so_far = "".join(call.pieces) if alike else ""
        return any(arguments.startswith(so_far) for arguments in alike)

    def flush(self, block: Block) -> None:
        """Emit the calls and repairs that the block has finished."""
        for item in block.finished:
            if isinstance(item, Attempt) and item.outcome in self.echoable(block):
                self.send(dropping(item.outcome, Repair(RepairKind.ECHOED_CALL, _ECHO)))
            else:
                self.send(item)
        block.finished.clear()

    def send(self, item: Repair | Attempt) -> None:
        if isinstance(item, Repair):
            return self._emit(item)
        # Blocks that count only together, such as those in a fence, share one start, so
        # each after the first is reported as a later call of the same block.
        follows = bool(self.attempts) and self.attempts[-1].block_start == self.start
        if follows and item.block_start > self.start:
            item = replace(item, within_block=item.within_block or item.block_start)
        self.attempts.append(replace(item, block_start=self.start, in_reasoning=self.in_reasoning))
        self._emit(item.outcome)

    def end_block(self, block: Block) -> None:
        """Note that the block and its stray closers end at the cursor."""
        calls = (
            block.calls
            if block.entry.native and block.evidence.has_markup
            else self.echoable(block)
        )
        self._last_block = (self._source.position, calls)

    def echoable(self, block: Block) -> list[ToolCall]:
        """The calls that `block` would only echo: it follows them at once, and has no opener."""
        end, calls = self._last_block
        has_opener = block.evidence.has_markup and not block.entry.lost
        if not calls or has_opener or block.start - end > _LONGEST_ECHO_GAP:
            return []
        return [] if self._source.slice(end, block.start).strip() else calls


def stray_tag(marker: str, start: int) -> Repair:
    """The repair for dropping the `marker` that stands at `start`."""
    repair = Repair(RepairKind.STRAY_TAG, f"dropped {marker!r}")
    return locate(repair, Site(start, start + len(marker), ""))
