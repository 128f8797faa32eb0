"""The `Model` that does the work, in the process that has loaded it."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace

from proxy.core.errors import ProxyError, RequestError
from proxy.core.request import Request
from proxy.core.vocabulary import Markup, Plain, Prompt, Vocabulary, any_of
from proxy.prompt.contents import Share
from proxy.runtime.catalog import Aliases, Catalog, ModelCard
from proxy.runtime.embedding import EmbeddingModel
from proxy.runtime.interface import (
    Accepted,
    Embedded,
    EmbeddingTask,
    GenerationTask,
    Model,
    Models,
    Update,
)
from proxy.runtime.model import LoadedModel
from proxy.turn.events import TurnEvent
from proxy.turn.snapshot import ObservedChat, PromptAnalysis, PromptSnapshot, TurnSnapshot

_Turn = AsyncGenerator[list[TurnEvent]]


class InProcessModel(Model):
    """Whatever could hold up the event loop, such as rendering and tokenizing, runs on a thread."""

    def __init__(
        self, model: LoadedModel | EmbeddingModel, on_snapshot: Callable[[TurnSnapshot], None]
    ) -> None:
        self._model = model
        self._on_snapshot = on_snapshot
        self._observed: dict[str, list[ObservedChat]] = {}
        self.cache = model.cache if isinstance(model, LoadedModel) else None

    @property
    def card(self) -> ModelCard:
        return self._model.card

    async def generate(self, task: GenerationTask) -> AsyncGenerator[Update]:
        accepted, turns, self._observed[task.id] = await asyncio.to_thread(self._prepare, task)
        try:
            yield accepted
            async with aclosing(_interleaved(turns)) as updates:
                async for update in updates:
                    yield update
        finally:
            del self._observed[task.id]

    async def embed(self, task: EmbeddingTask) -> Embedded:
        if not isinstance(self._model, EmbeddingModel):
            raise RequestError(f"{self.card.name} is now a chat model", "model")
        return await self._model.embed(task)

    async def load(self) -> None:
        pass

    async def preview(self, request: Request) -> tuple[str, int]:
        return await asyncio.to_thread(self._chat_model.preview, request)

    async def tokenize(
        self, text: str, *, add_bos: bool, parse_controls: bool, with_pieces: bool
    ) -> list[tuple[int, bytes]]:
        def tokenized(vocabulary: Vocabulary) -> list[tuple[int, bytes]]:
            if with_pieces and vocabulary.detokenize:
                why = "with_pieces is not supported in front of an upstream server"
                raise RequestError(why, "with_pieces")
            if not parse_controls:
                vocabulary = vocabulary.with_controls_in(text)
            if not add_bos:
                vocabulary = replace(vocabulary, adds_bos=False)
            tokens = vocabulary.encode(Prompt((Markup(text) if parse_controls else Plain(text),)))
            return [(token, vocabulary.pieces[token] if with_pieces else b"") for token in tokens]

        return await asyncio.to_thread(tokenized, self._chat_model.info.vocabulary)

    async def detokenize(self, tokens: list[int]) -> str:
        model = self._chat_model
        await asyncio.to_thread(model.check_tokens, tokens, "tokens")
        return await asyncio.to_thread(model.vocabulary.decode, tokens)

    async def publish_snapshots(self) -> None:
        for chats in self._observed.values():
            for chat in chats:
                chat.publish()

    async def analyse_prompt(self, prompt: PromptSnapshot, turn: TurnSnapshot) -> PromptAnalysis:
        return await asyncio.to_thread(_analyse, self._chat_model, prompt, turn)

    async def clear_cache(self) -> None:
        if isinstance(self._model, LoadedModel):
            await self._model.clear_cache()

    async def prefetch_progress(self) -> tuple[int, int]:
        return self.cache.prefetch_progress() if self.cache else (0, 0)

    @property
    def _chat_model(self) -> LoadedModel:
        """The request was routed by the model's card, but its file may have been replaced since."""
        if not isinstance(self._model, LoadedModel):
            raise RequestError(f"{self.card.name} is now an embedding model", "model")
        return self._model

    def _prepare(self, task: GenerationTask) -> tuple[Accepted, list[_Turn], list[ObservedChat]]:
        model, choices, observed = self._chat_model, range(task.choices), []
        if task.raw_prompts:
            prompts = [model.prepare_raw(prompt, task.request) for prompt in task.raw_prompts]
            turns = [model.complete(prompt, choice) for prompt in prompts for choice in choices]
            prepared = prompts[0]
        else:
            prepared = replace(model.prepare(task.request), id=task.id)
            chats = [model.chat(prepared, choice) for choice in choices]
            if task.is_traced:
                observed = [ObservedChat(chats[i], i, self._on_snapshot) for i in choices]
            turns = [chat.run() for chat in observed or chats]
        sizes = {image.digest: (image.width, image.height) for image in prepared.prompt.images}
        may_refuse, sampling = model.info.capabilities.may_refuse, prepared.request.sampling
        return Accepted(prepared.size, may_refuse, sizes, sampling), turns, observed


class OneModel(Models):
    """A server's only model, which stays in the server's own process."""

    can_unload = False

    def __init__(self, model: LoadedModel | EmbeddingModel, aliases: Aliases = ()) -> None:
        name = model.card.name
        self.catalog = Catalog([model.card], aliases)
        self.catalog.loaded[name] = None
        self.loads, self.crashes = Counter([name]), Counter()
        self.on_snapshot = lambda _: None
        self._model = InProcessModel(model, lambda snapshot: self.on_snapshot(snapshot))

    def model(self, name: str, keep_alive: float | None = None) -> Model:
        return self._model

    async def unload(self, name: str) -> None:
        raise RequestError(f"{name} runs in the server's own process, and stays loaded")

    async def clear_caches(self) -> None:
        await self._model.clear_cache()

    async def prefetch_progress(self) -> tuple[int, int]:
        return await self._model.prefetch_progress()


async def _interleaved(turns: list[_Turn]) -> AsyncGenerator[Update]:
    """Run the turns at once. The first error ends them all."""
    if len(turns) == 1:  # a queue would cost each token one more round of the event loop
        async with aclosing(turns[0]):
            async for events in turns[0]:
                yield 0, events
        return
    queue: asyncio.Queue[Update | asyncio.Task[None]] = asyncio.Queue()

    async def run(choice: int) -> None:
        async with aclosing(turns[choice]):
            async for events in turns[choice]:
                queue.put_nowait((choice, events))

    tasks = [asyncio.create_task(run(choice)) for choice in range(len(turns))]
    for task in tasks:
        task.add_done_callback(queue.put_nowait)
    try:
        for _ in tasks:
            while not isinstance(item := await queue.get(), asyncio.Task):
                yield item
            item.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _analyse(model: LoadedModel, prompt: PromptSnapshot, turn: TurnSnapshot) -> PromptAnalysis:
    shares = None
    with suppress(ProxyError):  # an upstream that is down cannot count tokens
        shares = _shares(model, prompt, turn)
    return PromptAnalysis(shares, _matched_characters(model.vocabulary, prompt, turn))


def _shares(model: LoadedModel, prompt: PromptSnapshot, turn: TurnSnapshot) -> list[Share]:
    """The largest first. What no other share accounts for is the template's own."""
    encoder, asides = model.prompt_encoder, turn.asides.values()
    shares = prompt.contents.shares(prompt.text, asides, encoder.count, encoder.count_tools)
    shares.append(Share("start of the answer", turn.prefill_tokens))
    rest = turn.usage.prompt_tokens - sum(share.tokens for share in shares)
    shares.append(Share("template's markup", rest))
    return sorted((share for share in shares if share.tokens > 0), key=lambda share: -share.tokens)


def _matched_characters(
    vocabulary: Vocabulary, prompt: PromptSnapshot, turn: TurnSnapshot
) -> int | None:
    """It is counted from the end, since a tokenizer may put a BOS token or a space at the start."""
    if vocabulary.discover:  # an upstream does not list its tokens
        return None
    if (new := turn.usage.prompt_tokens - turn.usage.diverged_at) <= 0:
        return len(prompt.text)
    text = b"".join([*_pieces(prompt, vocabulary)][-new:]).decode(errors="ignore")
    return max(len(prompt.text) - len(text), 0)


def _pieces(prompt: PromptSnapshot, vocabulary: Vocabulary) -> Iterator[bytes]:
    """The text of each of the prompt's tokens. An image's last token has all of its label."""
    sizes = {image.label: image.tokens for image in prompt.contents.images}
    for index, part in enumerate(re.split(f"({any_of(sizes).pattern})", prompt.text)):
        if index % 2:
            yield from [b""] * (sizes[part] - 1) + [part.encode()]
        elif part:
            yield from (vocabulary.pieces[token] for token in vocabulary.tokenize(part, index > 0))
