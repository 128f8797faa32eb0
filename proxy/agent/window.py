"""The conversation, kept within the model's context."""

from proxy.agent.terminal import Terminal
from proxy.support.client import Answer, Client, Json

_FULL = 0.85
_CHARACTERS_PER_TOKEN = 4
_SHORT = 300
_CUT = "\n[shortened to fit the context]"
_SUMMARISE = (
    "Above is what an agent has done so far. Summarise it briefly, keeping every name, number and "
    "finding that its task still needs."
)


class Window:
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
        return self._tokens > _FULL * self._size

    def add(self, answer: Answer, results: list[Json]) -> None:
        self._turns.append([answer.message, *results])
        added = sum(len(result["content"]) for result in results) / _CHARACTERS_PER_TOKEN
        self._tokens = answer.usage.get("total_tokens", 0) + added

    def shrink(self) -> bool:
        """Give up what matters least. False if nothing is left to give up."""
        before, old, last = len(str(self.messages)), self._turns[:-1], self._turns[-1:]
        longest = max((len(result["content"]) for turn in last for result in turn[1:]), default=0)
        if _shorten(old, _SHORT):
            self._terminal.notice("The window is full: shortened old tool results.")
        elif old and longest < self._size:
            self._summary, self._turns = self._summarised(old), last
            self._terminal.notice(f"The window is full: summarised {len(old)} old turns.")
        elif _shorten(last, max(_SHORT, min(longest // 2, self._size * 2))):
            self._terminal.notice("The window is full: shortened the latest tool results.")
        else:
            return False
        self._tokens -= (before - len(str(self.messages))) / _CHARACTERS_PER_TOKEN
        return True

    def _summarised(self, turns: list[list[Json]]) -> str:
        lines = []
        for message in (message for turn in turns for message in turn):
            lines.append(f"{message['role']}: {message['content'][: 2 * _SHORT]}")
            for function in (call["function"] for call in message.get("tool_calls", ())):
                lines.append(f"call: {function['name']} {function['arguments'][:_SHORT]}")
        record, summary = "\n".join(lines), self._summary
        piece = self._size // 2  # at worst, a character is a token
        for start in range(0, len(record), piece):
            text = f"Task: {self._task[: piece // 4]}\n{summary}\n{record[start : start + piece]}"
            body = {
                "model": self._client.model_name,
                "messages": [{"role": "user", "content": f"{text}\n\n{_SUMMARISE}"}],
                "max_tokens": min(self._size // 8, 1024),
                "reasoning_effort": "none",
            }
            summary = self._client.ask(body).text.strip() or summary
        return summary


def _shorten(turns: list[list[Json]], length: int) -> bool:
    long = [r for turn in turns for r in turn[1:] if len(r["content"]) > length + len(_CUT)]
    for result in long:
        result["content"] = result["content"][:length] + _CUT
    return bool(long)
