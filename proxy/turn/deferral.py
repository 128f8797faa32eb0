"""Support for an upstream that defers a grammar, and applies it only once the reasoning has ended.

vLLM can be set up that way, which has two consequences. A grammar must describe only what follows the
reasoning. And a turn without reasoning would have no grammar at all, so such a turn is given an empty
reasoning block, which only the model and the upstream see.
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

_MAX_LEADING_SPACE = 8
"""A model that begins with more characters of whitespace than this is not about to reason."""


class Deferral:
    """Knows whether one turn's reasoning has ended as the upstream sees it, and can end it.

    Its own fields never change. It works from the transcript that it shares with its `Chat`, to which
    it may add an aside, and it runs on the event loop.
    """

    def __init__(self, model: TurnModel, transcript: Transcript, prompt_end: str) -> None:
        self._model = model
        self._transcript = transcript
        format = model.format
        self._openers = [text.strip() for text in format.reasoning.openers]
        self._closers = [text.strip() for text in format.reasoning.closers]
        closer = "|".join(map(re.escape, self._closers))
        framing = "|".join([r"\s", *map(re.escape, format.frames + format.text.openers)])
        self._ended_in_prompt = bool(re.search(f"({closer})({framing})*$", prompt_end))

    def is_reasoning(self, scanner: Scanner) -> bool:
        """Whether the turn is inside its reasoning. `scanner` must be a new one."""
        scanner.feed(self._transcript.text)
        return scanner.thinking

    def with_reasoning_closed(self, written: TurnPrefix) -> TurnPrefix:
        """The turn as it will stand when the upstream begins to apply the grammar."""
        return TurnPrefix(written.tokens, written.text + self._model.format.reasoning.closers[0])

    @property
    def reasoning_has_ended(self) -> bool:
        text = self._transcript.text_with_asides
        return self._ended_in_prompt or any(closer in text for closer in self._closers)

    def may_reason(self, plan: Plan) -> bool:
        """Whether the model is still free to reason."""
        is_ruled_out = plan.call_next or plan.reasoning_budget == 0
        return not is_ruled_out and not self._transcript.text.strip()

    async def insert_empty_reasoning(self) -> None:
        """Begin the turn with an empty reasoning block."""
        reasoning, asides = self._model.format.reasoning, self._transcript.asides
        text = f"{reasoning.openers[0]}\n\n{reasoning.closers[0]}"
        tokens = await asyncio.to_thread(self._model.prompt_encoder.continuation, text)
        after = asides.get(0, TurnPrefix([], ""))
        self._transcript.asides = asides | {0: TurnPrefix(tokens + after.tokens, text + after.text)}

    async def generate_if_reasoning(self, job: Job) -> AsyncGenerator[list[Output]]:
        """Run the job, and yield its outputs only if they begin with a reasoning marker.

        Any other output was generated without the grammar, so the job is stopped and nothing is kept.
        """
        markers, text = (*self._openers, *self._closers), ""
        held: list[Output] = []
        async with aclosing(self._model.driver.generate(job)) as stream:
            async for outputs in stream:
                held += outputs
                text += "".join(each.text for each in outputs if isinstance(each, Piece))
                begun = text.lstrip()
                if begun.startswith(markers):
                    yield held
                    async for later in stream:
                        yield later
                    return
                if len(text) - len(begun) > _MAX_LEADING_SPACE:
                    return
                if not any(marker.startswith(begun) for marker in markers):
                    return
