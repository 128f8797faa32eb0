"""The conversation, kept within the model's context."""

from proxy.agent.terminal import Terminal
from proxy.support.client import Answer, Client, Json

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
    """Owns the messages of one run: the task, a summary of old turns, and the turns since.

    Each of `_turns` is an assistant message followed by the results of its calls. A turn is only ever
    dropped whole, so no call loses its result. `_size` is the model's context in tokens. Only the
    thread that runs the agent uses this.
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
            self._summary, self._turns = self._summarised(old), last
            self._terminal.notice(f"The window is full: summarised {len(old)} old turns.")
        elif _truncate_results(last, max(_SHORT_CHARACTERS, min(longest // 2, self._size * 2))):
            self._terminal.notice("The window is full: shortened the latest tool results.")
        else:
            return False
        self._tokens -= (before - len(str(self.messages))) / _CHARACTERS_PER_TOKEN
        return True

    def _summarised(self, turns: list[list[Json]]) -> str:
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
