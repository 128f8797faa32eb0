"""`/v1/responses/compact`: the model sums a conversation up, and one item then stands for all of it.

The request for the summary is the conversation's own next request, with the same instructions and tools
and one more message. So the prompt cache has all but that message.
"""

import json
import time
from collections.abc import Iterable
from itertools import takewhile

from pydantic import Field

from proxy.api.common.fields import Objects
from proxy.api.http.bodies import refuse
from proxy.api.http.failures import Failure, Json
from proxy.api.http.replies import Writer
from proxy.api.responses.compacted import Compacted
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.resource import usage_of
from proxy.core.errors import ContextOverflowError, RequestError, SchemaNotMetError
from proxy.core.events import Text
from proxy.turn.events import TurnEvent
from proxy.turn.policy.notes import NO_ANSWER

_INSTRUCTION = (
    "Stop here, and do not call a tool. Write a summary of this conversation, which will replace it. "
    "Say what the user wants, what has been done, what was found, and what is left to do. "
    "Keep names, paths and numbers exact, but copy no long text."
)
LEAD_IN = "Summary of the conversation:\n- The user asked"
"""The summary's first words. Without them a small model often answers the task, or only agrees."""
_SETTING_TYPES = ("additional_tools", "configuration_update")
_SHORT_HISTORY = 2000
"""This many characters of the user's messages are kept, however short the rest was."""
_FILE_CHARACTERS = 4000
"""An image takes about as many tokens as a text of this length."""


class CompactBody(ResponsesBody):
    model: str | None
    max_output_tokens: int | None = Field(4096, ge=1)
    """It replaces `--max-tokens`, under which a summary might never end."""

    def inherited(self, response: Json) -> Json:
        """What shaped the prompt of the conversation's last `response`, and this request leaves out.

        OpenAI's Agents SDK, for one, sends neither the instructions nor the tools.
        """
        fields = {name: response.get(name) for name in ("instructions", "tools", "reasoning")}
        fields["text"] = {"verbosity": response.get("text", {}).get("verbosity")}
        return {name: value for name, value in fields.items() if getattr(self, name) is None}

    def asking_for_summary(self, items: Objects) -> Json:
        """The fields that make this a request to `/v1/responses` for a summary of `items`.

        Models heed a user's message best. But that begins a new task, so that many templates would drop
        the reasoning of the present one, and all from its start would be prefilled again.
        """
        if not items:
            refuse("input", "must hold the conversation to compact")
        if self.stream:
            refuse("stream", "is not supported for a compaction")
        task = takewhile(lambda item: item.get("role") != "user", reversed(items))
        has_reasoning = any(item.get("type") == "reasoning" for item in task)
        is_mid_task = str(items[-1].get("type")).endswith("_output")
        role = "system" if has_reasoning and is_mid_task else "user"
        return {
            "input": [*items, {"role": role, "content": _INSTRUCTION}],
            "previous_response_id": None,
            "tool_choice": "none",
            "max_output_tokens": self.max_output_tokens,
        }


def kept_items(items: Objects, context_size: int) -> Objects:
    """What outlasts the compaction word for word: settings, system messages, and the user's messages.

    Those of the user get a quarter of the history's size, and about a quarter of the context at most.
    The newest come first in that, and one that is too long for the rest is left to the summary.
    """
    items = [kept for item in items for kept in _unpacked(item)]
    room = min(max(sum(map(_size, items)) // 4, _SHORT_HISTORY), context_size or _SHORT_HISTORY)
    kept: dict[str, Json] = {}
    for item in reversed(items):
        if item.get("role") == "user" and (size := _size(item)) <= room:
            room -= size
        elif (
            item.get("role") not in ("system", "developer")
            and item.get("type") not in _SETTING_TYPES
        ):
            continue
        kept.setdefault(json.dumps(item), item)  # clients repeat their context after a compaction
    return list(reversed(kept.values()))


def _unpacked(item: Json) -> Objects:
    return Compacted.of(item, "input").items if item.get("type") == "compaction" else [item]


def _size(value: object) -> int:
    """The characters of its texts."""
    if isinstance(value, dict):
        return _FILE_CHARACTERS if "image_url" in value else sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, list) else len(str(value))


class CompactionWriter(Writer):
    """Collects the summary. The route has no stream, so there are no frames."""

    def __init__(self, kept: Objects, context_size: int) -> None:
        super().__init__()
        self._kept = kept
        self._context_size = context_size
        self._texts: list[str] = []

    def begin(self) -> Iterable[str]:
        return ()

    keep_alive = end = begin

    def write(self, choice: int, event: TurnEvent) -> Iterable[str]:
        if isinstance(event, Text):
            self._texts.append(event.text)
        return ()

    def fail(self, failure: Failure) -> Iterable[str]:
        return ()

    def whole(self) -> Json:
        """The client drops its history for this, so half a summary is an error."""
        finished, summary = self.finished[0], "".join(self._texts).rstrip()
        if finished.context_is_full:
            raise ContextOverflowError(self._context_size + 1, self._context_size, exact=False)
        if finished.reason == "length":
            why = "the summary reached the token limit or began to repeat itself"
            raise RequestError(f"{why}, so nothing was compacted", "input", "summary_incomplete")
        if summary.strip() in ("", NO_ANSWER):
            raise SchemaNotMetError("it wrote no summary, so nothing was compacted", "input")
        content = Compacted(items=self._kept, summary=LEAD_IN + summary).content
        return {
            "id": f"resp_{self.request_id}",
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": [
                {"id": f"cmp_{self.request_id}", "type": "compaction", "encrypted_content": content}
            ],
            "usage": usage_of(finished.usage),
        } | self.extension()
