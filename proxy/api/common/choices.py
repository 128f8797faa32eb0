"""What Chat Completions and Completions share: both answer with a list of `choices`."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import Field

from proxy.api.common.fields import SamplingBody, Stop, Stops
from proxy.api.common.timings import TimingFields, prompt_progress, timings
from proxy.api.http.bodies import LenientModel, refuse
from proxy.api.http.failures import Failure, Json
from proxy.api.http.replies import Writer, new_id, sse
from proxy.core.request import Request
from proxy.turn.events import Finished, PrefillProgress, Timed, TurnEvent

MAX_CHOICES = 32


class _StreamOptions(LenientModel):
    include_usage: bool | None = None


class ChoicesBody(SamplingBody, TimingFields):
    """The fields that the bodies of Chat Completions and Completions share."""

    max_tokens: int | None = Field(None, ge=-1)
    stop: Stop | Stops | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    stream_options: _StreamOptions | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def base_request(self) -> Request:
        """A request with only these shared fields. A `max_tokens` of -1 is the same as none."""
        if self.max_tokens == 0:
            refuse("max_tokens", "must be at least 1")
        return Request(
            sampling=self.sampling(),
            cache_salt=self.cache_salt or "",
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            reports_prefill=bool(self.return_progress),
            reports_timings=bool(self.timings_per_token),
        )


class ChoicesWriter(Writer):
    """Makes the chunks, the usage and the ending that both protocols' streams have.

    It owns `head`, the fields that every chunk and the whole response repeat. The `count` choices
    are numbered prompt by prompt, and each of the `prompts` has equally many. Like any writer, it
    is used only by the event loop once it is made.
    """

    def __init__(
        self,
        prefix: str,
        kind: str,
        model: str,
        choices: int,
        *,
        include_usage: bool,
        empty: Json,
        prompts: int = 1,
    ) -> None:
        """`empty` holds the fields of a choice that adds nothing to its answer."""
        super().__init__()
        self.head: Json = {
            "id": new_id(prefix),
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self.count = choices
        self._prompts = prompts
        self._include_usage = include_usage
        self._empty = empty
        self._timings: dict[int, Json] = {}
        """The field that each choice's chunks carry, once it has been timed."""

    def take(self, choice: int, event: TurnEvent) -> Iterable[str]:
        if isinstance(event, PrefillProgress):
            return (self.chunk(choice, self._empty, **prompt_progress(event)),)
        if isinstance(event, Timed | Finished):
            self._timings[choice] = timings(event)
        return super().take(choice, event)

    def chunk(
        self, choice: int, fields: Json, finished: Finished | None = None, **more: Any
    ) -> str:
        """The chunk that finishes the last choice also carries our extension field."""
        body = {
            "index": choice,
            "logprobs": None,
            "finish_reason": finished and finished.reason,
        } | fields
        if finished and len(self.finished) == self.count:
            more |= self.extension()
        return sse({**self.head, "choices": [body], **self._timings.get(choice, {}), **more})

    def totals(self) -> Json:
        """The usage, and the timings of the first choice."""
        return {"usage": self._usage()} | self._timings[0]

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has.

        Later choices find the prompt in the cache because the first one prefilled it. So we report
        the smallest of their cached counts, which is what was cached before this request.
        """
        usages = [self.finished[choice].usage for choice in range(self.count)]
        each = self.count // self._prompts
        groups = [usages[start : start + each] for start in range(0, self.count, each)]
        prompt = sum(group[0].prompt_tokens for group in groups)
        completion = sum(usage.completion_tokens for usage in usages)
        reasoning = sum(usage.reasoning_tokens for usage in usages)
        cached = sum(min(usage.cached_tokens for usage in group) for group in groups)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def end(self) -> Iterator[str]:
        if self._include_usage:
            yield sse(self.head | {"choices": []} | self.totals())
        yield "data: [DONE]\n\n"

    def fail(self, failure: Failure) -> Iterable[str]:
        return sse({"error": failure.body()["error"]}), "data: [DONE]\n\n"
