"""Completions: from the request body to a `Request` and its raw prompts."""

from dataclasses import replace
from typing import Annotated, TypeVar

from pydantic import Field, StrictInt

from proxy.api.common.choices import MAX_CHOICES, ChoicesBody
from proxy.api.http.bodies import refuse
from proxy.core.request import Request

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

    def translated(self) -> tuple[Request, list[str | list[int]]]:
        """The request and its prompts. `prompt` is a text, a list of token ids, or a list of either."""
        self.refuse_fields(
            dict.fromkeys(("tools", "response_format"), "use /v1/chat/completions") | {"suffix": ""}
        )
        given: list[object] = [self.prompt] if isinstance(self.prompt, str) else [*self.prompt]
        tokens = [token for token in given if isinstance(token, int)]
        prompts = [prompt for prompt in given if isinstance(prompt, str | list)] or [tokens]
        if not given or len(prompts) * (self.n or 1) > MAX_CHOICES:
            refuse(
                "prompt", f"must hold at least one prompt, and give at most {MAX_CHOICES} choices"
            )
        if self.echo and (self.logprobs is not None or not isinstance(prompts[0], str)):
            refuse("echo", "is supported only for text prompts, and without logprobs")
        return replace(self.base_request(), logprobs=self.logprobs), prompts
