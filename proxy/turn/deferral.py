"""A grammar on an upstream that applies it only once the reasoning has ended.

There a grammar must not cover open reasoning, and a turn with no reasoning has no grammar at all.
So such a turn gets an empty reasoning block, which only the model and the upstream see.
"""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.drivers import Job, Output, Piece
from proxy.parsing import Scanner
from proxy.turn.context import TurnModel
from proxy.turn.transcript import Transcript

_MAX_SPACE = 8
"""A model that writes more whitespace than this is not about to reason."""


class Deferral:
    """Knows whether one turn's reasoning has ended as the upstream sees it, and can end it."""

    def __init__(self, model: TurnModel, transcript: Transcript, prompt_end: str) -> None:
        self._model = model
        self._transcript = transcript
        format = model.format
        self._openers = [text.strip() for text in format.reasoning.openers]
        self._closers = [text.strip() for text in format.reasoning.closers]
        closer = "|".join(map(re.escape, self._closers))
        framing = "|".join([r"\s", *map(re.escape, format.frames + format.text.openers)])
        self._ended_in_prompt = bool(re.search(f"({closer})({framing})*$", prompt_end))

    def is_open(self, scanner: Scanner) -> bool:
        """Whether the next token is one of reasoning. `scanner` must be a new one."""
        scanner.feed(self._transcript.text)
        return scanner.thinking

    def once_closed(self, written: TurnPrefix) -> TurnPrefix:
        """The turn as it will stand when the upstream begins to apply the grammar."""
        return TurnPrefix(written.tokens, written.text + self._model.format.reasoning.closers[0])

    @property
    def has_ended(self) -> bool:
        text = self._transcript.text_as_read
        return self._ended_in_prompt or any(closer in text for closer in self._closers)

    def may_begin(self, plan: Plan) -> bool:
        """Whether the model is still free to reason."""
        is_held = plan.call_next or plan.reasoning_budget == 0
        return not is_held and not self._transcript.text.strip()

    async def end(self) -> None:
        """Begin the turn with an empty reasoning block."""
        reasoning, asides = self._model.format.reasoning, self._transcript.asides
        text = f"{reasoning.openers[0]}\n\n{reasoning.closers[0]}"
        tokens = await asyncio.to_thread(self._model.prompt_encoder.continuation, text)
        after = asides.get(0, TurnPrefix([], ""))
        self._transcript.asides = asides | {0: TurnPrefix(tokens + after.tokens, text + after.text)}

    async def if_it_reasons(self, job: Job) -> AsyncGenerator[list[Output]]:
        """The job's outputs if they begin with reasoning. Others had no grammar, and are dropped."""
        marks, text = (*self._openers, *self._closers), ""
        held: list[Output] = []
        async with aclosing(self._model.driver.generate(job)) as stream:
            async for outputs in stream:
                held += outputs
                text += "".join(each.text for each in outputs if isinstance(each, Piece))
                begun = text.lstrip()
                if begun.startswith(marks):
                    yield held
                    async for later in stream:
                        yield later
                    return
                if len(text) - len(begun) > _MAX_SPACE:
                    return
                if not any(mark.startswith(begun) for mark in marks):
                    return
