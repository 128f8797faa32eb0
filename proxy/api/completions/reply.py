"""Completions: from events to chunks, and to the whole answer."""

from collections.abc import Iterable, Iterator

from proxy.api.common.choices import ChoicesWriter
from proxy.api.completions.request import CompletionBody
from proxy.api.http.failures import Json
from proxy.core.events import Text
from proxy.turn.events import Finished, TokenLogprob, TurnEvent


class CompletionsWriter(ChoicesWriter):
    """Owns the text and the logprobs of each choice, in lists that are indexed by choice.

    A choice's `_texts` begin with its prompt if the request set `echo`. `_lengths` counts only the
    generated characters, and each of `_scores` is paired with that count as it stood when the token
    came, which is its `text_offset`. Once the writer is made, only the event loop uses it.
    """

    def __init__(self, model: str, body: CompletionBody, prompts: list[str | list[int]]) -> None:
        each = body.n or 1
        super().__init__(
            "cmpl-",
            "text_completion",
            model,
            len(prompts) * each,
            include_usage=body.include_usage,
            prompts=len(prompts),
        )
        self._texts = [
            [str(prompt) if body.echo else ""] for prompt in prompts for _ in range(each)
        ]
        self._scores: list[list[tuple[int, TokenLogprob]]] = [[] for _ in self._texts]
        self._lengths = [0] * self.count
        self._logprobs = body.logprobs is not None

    def begin(self) -> Iterable[str]:
        return (
            self.chunk(choice, {"text": texts[0]})
            for choice, texts in enumerate(self._texts)
            if texts[0]
        )

    def keep_alive(self) -> Iterable[str]:
        return (": keep-alive\n\n",)

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        if isinstance(event, TokenLogprob):
            self._scores[choice].append((self._lengths[choice], event))
            yield self.chunk(choice, {"text": "", "logprobs": _logprobs(self._scores[choice][-1:])})
        elif isinstance(event, Text) and event.text:
            self._texts[choice].append(event.text)
            self._lengths[choice] += len(event.text)
            yield self.chunk(choice, {"text": event.text})
        elif isinstance(event, Finished):
            yield self.chunk(choice, {"text": ""}, event)

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "text": "".join(texts),
                "logprobs": _logprobs(self._scores[index]) if self._logprobs else None,
                "finish_reason": self.finished[index].reason,
            }
            for index, texts in enumerate(self._texts)
        ]
        return self.head | {"choices": choices, "usage": self.usage()} | self.extension()


def _logprobs(scores: list[tuple[int, TokenLogprob]]) -> Json:
    return {
        "tokens": [score.piece.decode(errors="replace") for _, score in scores],
        "token_logprobs": [score.logprob for _, score in scores],
        "top_logprobs": [
            {p.decode(errors="replace"): v for p, v in s.alternatives} for _, s in scores
        ],
        "text_offset": [offset for offset, _ in scores],
    }
