"""Chat Completions: from events to chunks, and to the whole answer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from proxy.api.common.choices import ChoicesWriter
from proxy.api.common.declarations import custom_tool_input
from proxy.api.common.logprobs import logprob_entry
from proxy.api.common.toolset import Toolset
from proxy.api.http.failures import Json
from proxy.core.events import ArgumentsDelta, CallStart, Reasoning, Text, ToolCall
from proxy.core.ids import new_call_id
from proxy.turn.events import Finished, TokenLogprob, TurnEvent


@dataclass
class _Answer:
    """What one choice has produced so far. It belongs to its `ChatWriter`.

    `calls` holds the finished calls. `calls_begun` counts those that the stream has given an index,
    so it also counts one that was begun and never finished. The first `logprobs_sent` entries of
    `logprobs` have been streamed, and the rest go with the next chunk.
    """

    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    logprobs_sent: int = 0
    calls_begun: int = 0
    streamed_arguments: list[str] | None = None
    """The pieces sent so far, while a call's arguments are being streamed. Otherwise None."""


class ChatWriter(ChoicesWriter):
    """Owns an `_Answer` for each choice. Once it is made, only the event loop uses it."""

    def __init__(
        self,
        model: str,
        choices: int,
        toolset: Toolset,
        *,
        include_usage: bool,
        logprobs: bool,
        echoed: str = "",
    ) -> None:
        """`echoed` is the text with which each answer begins."""
        super().__init__(
            "chatcmpl-", "chat.completion.chunk", model, choices, include_usage=include_usage
        )
        self._answers = [_Answer([echoed]) for _ in range(choices)]
        self._toolset = toolset
        self._logprobs = logprobs

    def begin(self) -> Iterable[str]:
        return (
            self._delta(choice, {"role": "assistant", "content": answer.content[0]})
            for choice, answer in enumerate(self._answers)
        )

    def keep_alive(self) -> Iterable[str]:
        # Some clients time out unless a chunk arrives; a comment line does not count for them.
        waiting = [choice for choice in range(self.count) if choice not in self.finished]
        return (self._delta(choice, {}) for choice in waiting[:1])

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        answer = self._answers[choice]
        match event:
            case Text(text):
                answer.content.append(text)
                yield self._delta(choice, {"content": text})
            case Reasoning(text):
                answer.reasoning.append(text)
                yield self._delta(choice, {"reasoning_content": text})
            case TokenLogprob():
                answer.logprobs.append(logprob_entry(event))
            case CallStart(name):
                # A custom tool's input is text inside the JSON, so its call is only sent whole.
                is_function = self._toolset.origin(name).kind == "function"
                answer.streamed_arguments = [] if is_function else None
                if is_function:
                    yield self._begin_call(choice, self._call(ToolCall(name, "")))
            case ArgumentsDelta(text) if answer.streamed_arguments is not None:
                answer.streamed_arguments.append(text)
                delta = {"index": answer.calls_begun - 1, "function": {"arguments": text}}
                yield self._delta(choice, {"tool_calls": [delta]})
            case ToolCall():
                answer.calls.append(self._call(event))
                # Unless the stream has already carried exactly this call, send it in one piece.
                if "".join(answer.streamed_arguments or ()) != event.arguments_json:
                    yield self._begin_call(choice, answer.calls[-1])
                answer.streamed_arguments = None
            case Finished():
                yield self._delta(choice, {}, event)

    def whole(self) -> Json:
        choices = []
        for index, answer in enumerate(self._answers):
            content = "".join(answer.content)
            message: Json = {
                "role": "assistant",
                "content": content or (None if answer.calls else ""),
            }
            if answer.reasoning:
                message["reasoning_content"] = "".join(answer.reasoning)
            if answer.calls:
                message["tool_calls"] = answer.calls
            logprobs = {"content": answer.logprobs} if self._logprobs else None
            reason = self.finished[index].reason
            choices.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}
            )
        body = {"object": "chat.completion", "choices": choices, "usage": self.usage()}
        return self.head | body | self.extension()

    def _call(self, call: ToolCall) -> Json:
        if self._toolset.origin(call.name).kind == "custom":
            kind, body = "custom", {"name": call.name, "input": custom_tool_input(call)}
        else:
            kind, body = "function", {"name": call.name, "arguments": call.arguments_json}
        return {"id": new_call_id("call_", self.request_id), "type": kind, kind: body}

    def _begin_call(self, choice: int, call: Json) -> str:
        answer = self._answers[choice]
        answer.calls_begun += 1
        return self._delta(choice, {"tool_calls": [{"index": answer.calls_begun - 1} | call]})

    def _delta(self, choice: int, delta: Json, finished: Finished | None = None) -> str:
        answer, fields = self._answers[choice], {"delta": delta}
        if logprobs := answer.logprobs[answer.logprobs_sent :]:
            fields["logprobs"], answer.logprobs_sent = {"content": logprobs}, len(answer.logprobs)
        return self.chunk(choice, fields, finished)
