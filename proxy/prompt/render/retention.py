"""`--keep-reasoning`, for a template that has no variable for it.

Such a template shows a turn's reasoning while the task lasts, and omits it afterwards. Probing has
compared the two renderings, and so knows the template's own text around the reasoning. With that,
each turn of an earlier task is put back as the template wrote it in mid-task.
"""

import re
import secrets
from dataclasses import replace

from proxy.core.request import Message
from proxy.prompt.template.quirks import ReasoningFrame, TurnShape


class ReasoningKeeper:
    """Owns the turns that were marked for one rendering, on the thread that renders.

    A turn is marked by a tag before its text or, if it has none, before its first call's name. The tag
    is random, so that no message can hold it, and `put_back` removes it from the prompt.
    """

    def __init__(self, frames: tuple[ReasoningFrame, ...]) -> None:
        self._frames = frames
        self._tag = f"r{secrets.token_hex(12)}"
        self._turns: dict[str, Message] = {}

    def mark(self, turn: Message) -> Message:
        if turn.role != "assistant" or not self._frames:
            return turn
        # Templates trim in different ways, so they are left nothing to trim.
        turn = replace(turn, content=turn.content.lstrip(), reasoning=turn.reasoning.strip())
        tag = f"{self._tag}n{len(self._turns)}e"
        self._turns[tag] = turn
        if turn.content or not turn.calls:
            return replace(turn, content=tag + turn.content)
        first = replace(turn.calls[0], name=tag + turn.calls[0].name)
        return replace(turn, calls=(first, *turn.calls[1:]))

    def put_back(self, prompt: str) -> str:
        if not self._turns:
            return prompt
        parts = re.split(rf"({self._tag}n\d+e)", prompt)
        for index in range(1, len(parts), 2):
            if turn := self._turns.pop(parts[index], None):  # a result may repeat the call's name
                parts[index - 1] = self._as_in_mid_task(parts[index - 1], turn)
        return "".join(parts[::2])

    def _as_in_mid_task(self, text: str, turn: Message) -> str:
        """`text` leads up to the turn's tag. Its longest known ending says how it was rendered."""
        shape = TurnShape.of(turn)
        endings: dict[str, str] = {}
        for frame in (frame for frame in self._frames if frame.shape == shape):
            current = frame.before + turn.reasoning + frame.after
            endings |= {frame.past: current, current: current}
        found = max((ending for ending in endings if text.endswith(ending)), key=len, default=None)
        return text if found is None else text.removesuffix(found) + endings[found]
