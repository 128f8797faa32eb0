"""Completions: from its body to raw prompts, and from events to its chunks and its answer."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, TypeVar

from pydantic import Field, StrictInt
from starlette.responses import Response

from proxy.api.common.choices import MAX_CHOICES, ChoicesBody, ChoicesWriter
from proxy.api.common.responder import PostRoute, Responder
from proxy.api.http.bodies import refuse
from proxy.api.http.failures import Json
from proxy.core.events import Text
from proxy.core.request import Request
from proxy.turn.events import Finished, TokenLogprob, TurnEvent

_T = TypeVar("_T")
_FailFastList = Annotated[list[_T], Field(fail_fast=True)]
"""A list whose validation stops at the first bad item.

Pydantic tries each member of a union. Without this, a long prompt of token ids would cost one error
for each token when it is tried as a list of strings.
"""


class CompletionBody(ChoicesBody):
    prompt: str | _FailFastList[str] | _FailFastList[StrictInt] | _FailFastList[list[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    suffix: str | None = None

    def translated(self) -> tuple[Request, list[str | list[int]]]:
        """The request and its prompts. `prompt` is a text, a list of token ids, or a list of either."""
        self.refuse_fields(dict.fromkeys(("tools", "response_format"), "use /v1/chat/completions"))
        given: list[object] = [self.prompt] if isinstance(self.prompt, str) else [*self.prompt]
        tokens = [token for token in given if isinstance(token, int)]
        prompts = [prompt for prompt in given if isinstance(prompt, str | list)] or [tokens]
        if not given or len(prompts) * (self.n or 1) > MAX_CHOICES:
            refuse(
                "prompt", f"must hold at least one prompt, and give at most {MAX_CHOICES} choices"
            )
        if self.echo and (self.logprobs is not None or not isinstance(prompts[0], str)):
            refuse("echo", "is supported only for text prompts, and without logprobs")
        if self.suffix and not isinstance(prompts[0], str):
            refuse("suffix", "is supported only for text prompts")
        request = replace(self.base_request(), logprobs=self.logprobs, suffix=self.suffix or "")
        return request, prompts


class CompletionsWriter(ChoicesWriter):
    """The text and the logprobs of each choice, in lists that are indexed by choice.

    A choice's `_texts` begin with its prompt if the request set `echo`. `_lengths` counts only the
    generated characters, and each of `_scores` is paired with that count as it stood when the token
    came, which is its `text_offset`.
    """

    def __init__(self, model: str, body: CompletionBody, prompts: list[str | list[int]]) -> None:
        each = body.n or 1
        super().__init__(
            "cmpl-",
            "text_completion",
            model,
            len(prompts) * each,
            include_usage=body.include_usage,
            empty={"text": ""},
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
        return self.head | {"choices": choices} | self.totals() | self.extension()


def _logprobs(scores: list[tuple[int, TokenLogprob]]) -> Json:
    return {
        "tokens": [score.piece.decode(errors="replace") for _, score in scores],
        "token_logprobs": [score.logprob for _, score in scores],
        "top_logprobs": [
            {p.decode(errors="replace"): v for p, v in s.alternatives} for _, s in scores
        ],
        "text_offset": [offset for offset, _ in scores],
    }


def completions(responder: Responder, body: CompletionBody) -> Response:
    model = responder.choose()
    request, prompts = body.translated()
    writer = CompletionsWriter(model.card.name, body, prompts)
    return responder.generate(
        model, request, writer, stream=body.stream, choices=body.n or 1, raw_prompts=prompts
    )


COMPLETIONS_ROUTES = (PostRoute("/v1/completions", CompletionBody, completions),)
