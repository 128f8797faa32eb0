"""The agent loop: ask the model, run the calls that it makes, and ask again with their results."""

import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from pydantic_core import from_json

from proxy.agent.terminal import Terminal
from proxy.agent.tools import McpTool
from proxy.core.errors import ProxyError
from proxy.support.client import Answer, Client, Json, ServerError

_FULL_SHARE = 0.85
"""Above this share of the context we shrink the history, to leave the model room to answer."""
_CHARACTERS_PER_TOKEN = 4
_SHORT_CHARACTERS = 300
"""How much is kept of an old tool result. No result is truncated to less."""
_TRUNCATION_NOTE = "\n[shortened to fit the context]"
_SUMMARY_PROMPT = (
    "Above is what an agent has done so far. Summarise it briefly, keeping every name, number and "
    "finding that its task still needs."
)


class ContextWindow:
    """The messages of one run: the task, a summary of old turns, and the turns since.

    Each of `_turns` is an assistant message followed by the results of its calls. A turn is only ever
    dropped whole, so no call loses its result. `_size` is the model's context in tokens.
    """

    def __init__(self, task: str, client: Client, terminal: Terminal) -> None:
        self._task = task
        self._client = client
        self._terminal = terminal
        self._size: int = client.model()["context_length"] or 8192
        self._summary = ""
        self._turns: list[list[Json]] = []
        self._tokens = 0.0
        """The server's last count, corrected by an estimate of what changed since."""

    @property
    def messages(self) -> list[Json]:
        done = f"\n\nWhat has been done so far:\n{self._summary}" if self._summary else ""
        turns = (message for turn in self._turns for message in turn)
        return [{"role": "user", "content": self._task + done}, *turns]

    @property
    def is_full(self) -> bool:
        return self._tokens > _FULL_SHARE * self._size

    def add(self, answer: Answer, results: list[Json]) -> None:
        self._turns.append([answer.message, *results])
        added = sum(len(result["content"]) for result in results) / _CHARACTERS_PER_TOKEN
        self._tokens = answer.usage.get("total_tokens", 0) + added

    def shrink(self) -> bool:
        """Take one step to shorten the history. Returns False if no step is left.

        We first truncate old tool results, then replace the old turns by a summary, and only then
        truncate the latest results, which the model has yet to act on. A latest result that is huge
        is truncated before anything is summarised, since it is the likely cause.
        """
        before, old, last = len(str(self.messages)), self._turns[:-1], self._turns[-1:]
        longest = max((len(result["content"]) for turn in last for result in turn[1:]), default=0)
        if _truncate_results(old, _SHORT_CHARACTERS):
            self._terminal.notice("The window is full: shortened old tool results.")
        elif old and longest < self._size:
            self._summary, self._turns = self._summarise(old), last
            self._terminal.notice(f"The window is full: summarised {len(old)} old turns.")
        elif _truncate_results(last, max(_SHORT_CHARACTERS, min(longest // 2, self._size * 2))):
            self._terminal.notice("The window is full: shortened the latest tool results.")
        else:
            return False
        self._tokens -= (before - len(str(self.messages))) / _CHARACTERS_PER_TOKEN
        return True

    def _summarise(self, turns: list[list[Json]]) -> str:
        """The turns may not fit in the context either, so they are folded in chunk by chunk."""
        lines = []
        for message in (message for turn in turns for message in turn):
            lines.append(f"{message['role']}: {message['content'][: 2 * _SHORT_CHARACTERS]}")
            for function in (call["function"] for call in message.get("tool_calls", ())):
                lines.append(
                    f"call: {function['name']} {function['arguments'][:_SHORT_CHARACTERS]}"
                )
        record, summary = "\n".join(lines), self._summary
        chunk = self._size // 2  # at worst, a character is a token
        for start in range(0, len(record), chunk):
            text = f"Task: {self._task[: chunk // 4]}\n{summary}\n{record[start : start + chunk]}"
            body = {
                "model": self._client.model_name,
                "messages": [{"role": "user", "content": f"{text}\n\n{_SUMMARY_PROMPT}"}],
                "max_tokens": min(self._size // 8, 1024),
                "reasoning_effort": "none",
            }
            summary = self._client.ask(body).text.strip() or summary
        return summary


def _truncate_results(turns: list[list[Json]], length: int) -> bool:
    """Truncates in place, and returns whether any result was long enough for that."""
    long = [
        r for turn in turns for r in turn[1:] if len(r["content"]) > length + len(_TRUNCATION_NOTE)
    ]
    for result in long:
        result["content"] = result["content"][:length] + _TRUNCATION_NOTE
    return bool(long)


@dataclass(frozen=True)
class Agent:
    client: Client
    tools: dict[str, McpTool]
    terminal: Terminal
    temperature: float | None = None

    def run(self, task: str, max_steps: int) -> str:
        """The model's final answer."""
        window = ContextWindow(task, self.client, self.terminal)
        for step in range(1, max_steps + 1):
            answer = self._ask(window)
            self.terminal.step(step, answer)
            if not answer.calls:
                return answer.text
            window.add(answer, [self._run_call(call) for call in answer.calls])
        raise ProxyError(f"no answer within the step limit of {max_steps}; see --max-steps")

    def _ask(self, window: ContextWindow) -> Answer:
        """The model's next answer.

        The window's size is only an estimate. So if the server refuses the prompt as too long, or the
        answer is truncated before it makes a call, we shrink the window and retry.
        """
        tools = [{"type": "function", "function": tool.definition} for tool in self.tools.values()]
        body = {"model": self.client.model_name, "tools": tools, "temperature": self.temperature}
        while window.is_full and window.shrink():
            pass
        while True:
            try:
                answer = self.client.ask(body | {"messages": window.messages})
            except ServerError as error:
                if error.code != "context_length_exceeded" or not window.shrink():
                    raise
            else:
                if answer.finish != "length" or answer.calls:
                    return answer
                if not window.shrink():
                    self.terminal.notice("The answer was truncated at the token limit.")
                    return answer

    def _run_call(self, call: Json) -> Json:
        """The tool message for a call. Every failure becomes its text, so the model can react."""
        name, arguments_json = call["function"]["name"], call["function"]["arguments"]
        self.terminal.call(name, arguments_json)
        tool, began = self.tools.get(name), time.perf_counter()
        arguments, fault = {}, None
        try:
            arguments = read_arguments(arguments_json or "{}")
        except ValueError as error:
            fault = error
        if tool is None:
            text = f"Error: there is no tool named {name!r}."
        elif fault:
            text = f"Error: {fault}. The call was not run."
        elif not tool.concern or self.terminal.approves(name, tool.concern):
            began = time.perf_counter()  # the wait for approval does not count
            text = tool.call(arguments)
        else:
            text = "Error: the user declined this call, so it was not run."
        self.terminal.result(text, time.perf_counter() - began)
        return {"role": "tool", "tool_call_id": call["id"], "content": text}


def read_arguments(text: str) -> dict[str, Any]:
    """Parse a call's arguments, which reach the tool as the user saw them or not at all.

    A `ValueError` tells the model why they cannot be sent.
    """
    try:
        from_json(text, allow_inf_nan=False)  # unlike `json`, it refuses what MCP cannot carry
    except ValueError as error:
        raise ValueError(f"the arguments are not valid JSON: {error}") from None
    arguments = json.loads(text, parse_float=_exact_float, object_pairs_hook=_object)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not a JSON object")
    return arguments


def _exact_float(digits: str) -> float:
    number = float(digits)
    with suppress(InvalidOperation):  # the exponent is too large even for a `Decimal`
        if Decimal(repr(number)) == Decimal(digits):
            return number
    raise ValueError(f"the number {digits} would reach the tool as {number}")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given {count} times")
    return dict(pairs)
