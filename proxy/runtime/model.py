"""A loaded model: what its turns share, and the checks that a request must pass."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from proxy.constraint.grammar.custom_checks import check_grammars
from proxy.constraint.grammar.matcher import Tokens
from proxy.core.errors import ContextOverflowError, RequestError
from proxy.core.events import Repair, RepairKind
from proxy.core.request import Message, Request, Sampling, leading_system
from proxy.core.schema.defects import cached_defects
from proxy.core.settings import ModelSettings
from proxy.core.vocabulary import Generated, Markup, Plain, Prompt, Vocabulary
from proxy.drivers import Caching, Driver, Piece
from proxy.formats import Format
from proxy.formats.rules import is_tag
from proxy.prompt.encoder import EncodedPrompt, PromptEncoder, prefill_text
from proxy.prompt.limits import OverflowCheck
from proxy.prompt.reuse.tokenizing import CachingTokenizer
from proxy.prompt.truncation import truncated
from proxy.runtime.describing import describe, sampling_defaults
from proxy.runtime.images import ImageReader
from proxy.turn.chat import Chat
from proxy.turn.context import Prepared, pieces_of
from proxy.turn.events import TurnEvent
from proxy.turn.jobs import complete

_log = logging.getLogger(__name__)
_SEED_STRIDE = 0x9E3779B97F4A7C15
"""The distance between the seeds of two choices. It is large, because each rewind adds 1 to a seed."""
_ANSWER_SHARE = 8
"""A truncated prompt leaves an eighth of the context to its answer, unless that is limited to less."""


class LoadedModel:
    """What all turns on one model share: its driver, vocabulary, format and prompt encoder.

    The vocabulary is the driver's, with the tags of the template and the format made control tokens.
    No field changes after construction. `prepare` can take long, so worker threads call it, several
    at once; each cache that they share has its own lock. The turns that `chat` and `complete` return run
    on the event loop. Whoever made the driver closes it.
    """

    def __init__(
        self, driver: Driver, settings: ModelSettings, format: Format | None = None
    ) -> None:
        """A `format` overrides both `--format` and detection."""
        self.driver = driver
        self.info = info = driver.info
        self.settings = settings
        self.card, self.detection, template, plain = describe(info, settings, format)
        self._sampling = {on: sampling_defaults(info, settings, on)[0] for on in (True, False)}
        source = self.card.template
        self.format = format = self.detection.format
        markup = "\n".join([source, *format.tags])
        vocabulary = plain.with_controls_in(markup).promote(
            lambda t: is_tag(t) and t in markup, format.stops
        )
        self._overflow = OverflowCheck(vocabulary, format, info.context_size)
        if not vocabulary.discover:  # an upstream would get a request for each piece
            vocabulary = replace(vocabulary, tokenize=CachingTokenizer(vocabulary))
        self.vocabulary = vocabulary
        self.cache: Caching | None = driver if isinstance(driver, Caching) else None
        self.prompt_encoder = PromptEncoder(
            template,
            format,
            vocabulary,
            settings,
            cache=self.cache,
            finds_branch_points=info.capabilities.takes_checkpoints,
        )
        if not (settings.chat_template or info.template):
            _log.warning("the model has no chat template, so ChatML is used; see --chat-template")
        for warning in self.prompt_encoder.warnings:
            _log.warning("%s", warning)
        self._images = ImageReader(info)
        self.checkpoint_tokens = _checkpoint_tokens(vocabulary, format)

    @cached_property
    def grammar_tokens(self) -> Tokens:
        """Made on a worker thread when the first mask is needed, which on most servers is never."""
        return Tokens(self.vocabulary)

    def prepare(self, request: Request) -> Prepared:
        """Everything that can refuse a request happens here, before any answer begins."""
        if self.settings.strict_tools:
            request = replace(request, tools=tuple(replace(t, strict=True) for t in request.tools))
        if not self.settings.recover:
            request = replace(request, has_unlisted_tools=False)
        self._overflow.check(Prompt((Markup(request.prefill_reasoning + request.prefill),)))
        prepared = self._fitted(request) if request.truncate else self._encoded(request)
        check_grammars(request.callable_tools)
        return prepared

    def preview(self, request: Request) -> tuple[str, int]:
        """All that the model would be given, and its size in tokens, even if that is too long."""
        request = self._images.read(request, only_counting=True)
        prompt = self.prompt_encoder.render(self._completed(request))
        prefill = self._prefill_pieces(request, prompt)
        text = prompt.text + "".join(piece.text for piece in prefill)
        return text, len(prompt.tokens) + len(prefill)

    def prepare_raw(self, prompt: str | list[int], request: Request) -> Prepared:
        """Prepare a raw completion. The client did the templating, so its control tokens count."""
        vocabulary, text = self.vocabulary, ""
        if isinstance(prompt, str):
            whole = (
                self._infill(prompt, request.suffix)
                if request.suffix
                else Prompt((Markup(prompt),))
            )
            self._overflow.check(whole)
            text, tokens = whole.text, vocabulary.encode(whole)
        else:
            tokens = prompt
        self.check_tokens(tokens, "prompt")
        if not tokens and vocabulary.bos is None:
            raise RequestError("prompt must not be empty", "prompt")
        return self._check_and_apply_defaults(
            request, EncodedPrompt("", text, tokens or [vocabulary.bos or 0], is_raw=True)
        )

    def chat(self, prepared: Prepared, choice: int = 0) -> Chat:
        return Chat(self, _for_choice(prepared, choice))

    def complete(self, prepared: Prepared, choice: int = 0) -> AsyncGenerator[list[TurnEvent]]:
        """A raw completion. One that must be JSON needs all the checks and retries of a chat."""
        if prepared.request.answer_schema:
            return self.chat(prepared, choice).run()
        return complete(self, _for_choice(prepared, choice))

    async def clear_cache(self) -> None:
        self.prompt_encoder.turn_store.clear()
        if self.cache:
            await asyncio.wrap_future(self.cache.clear())

    def _encoded(self, request: Request) -> Prepared:
        request = self._completed(self._images.read(request))
        prompt = self.prompt_encoder.render(request, overflow=self._overflow)
        return self._check_and_apply_defaults(
            request, prompt, self._prefill_pieces(request, prompt)
        )

    def _fitted(self, request: Request) -> Prepared:
        """The request without as many of its oldest messages as it takes to leave room for an answer."""
        limit = self.info.context_size
        room = min(request.max_tokens or self.settings.max_tokens or limit, limit // _ANSWER_SHARE)

        def fitting(shortened: Request) -> Prepared | None:
            with suppress(ContextOverflowError):
                prepared = self._encoded(shortened)
                return prepared if prepared.size + room <= limit else None
            return None

        return fitting(request) or self._encoded(truncated(request, lambda r: bool(fitting(r))))

    def _infill(self, prefix: str, suffix: str) -> Prompt:
        """Both are a file's text, so no control token counts in them."""
        vocabulary = self.vocabulary
        if not vocabulary.infill:
            why = (
                f"{self.card.name} has no tokens for filling in the middle, or an upstream runs it"
            )
            raise RequestError(f"suffix is not supported: {why}", "suffix")
        before, after, middle = (
            Generated(vocabulary.token_text(t), (t,)) for t in vocabulary.infill
        )
        return Prompt((before, Plain(prefix), after, Plain(suffix), middle))

    def _completed(self, request: Request) -> Request:
        """The request with what the model adds: its system prompt and its examples."""
        messages, settings = request.messages, self.settings
        system = messages[: (count := leading_system(messages))]
        if settings.system and not any(message.content.strip() for message in system):
            system = (Message("system", settings.system),)
        if request.style:
            system += (Message("system", request.style),)
        return replace(request, messages=(*system, *settings.examples, *messages[count:]))

    def _default_sampling(self, rendered: Request) -> Sampling:
        """It can depend on whether the template was told to think."""
        thinking = rendered.template_kwargs.get("enable_thinking", rendered.thinking)
        return self._sampling[thinking] if isinstance(thinking, bool) else self.card.sampling

    def _prefill_pieces(self, request: Request, prompt: EncodedPrompt) -> tuple[Piece, ...]:
        text = prefill_text(request, self.format, prompt.ending)
        return tuple(pieces_of(text, self.prompt_encoder.continuation(text))) if text else ()

    def _check_and_apply_defaults(
        self, request: Request, prompt: EncodedPrompt, prefill: tuple[Piece, ...] = ()
    ) -> Prepared:
        settings, limit = self.settings, self.info.context_size
        size = len(prompt.tokens) + len(prefill)
        if size >= limit:
            # A prompt that fills the context exactly leaves no room for an answer.
            raise ContextOverflowError(size, limit - (size == limit))
        self.check_tokens(list(request.sampling.logit_bias or ()), "logit_bias")
        if request.logprobs is not None and not self.info.capabilities.gives_logprobs:
            raise RequestError(
                "logprobs is not supported in front of an upstream server", "logprobs"
            )
        budget = request.reasoning_budget
        budget = settings.reasoning_budget if budget is None else budget
        request = replace(
            request,
            sampling=request.sampling.with_defaults(self._default_sampling(prompt.rendered)),
            stop=request.stop or settings.stop,
            reasoning_budget=None if budget == -1 else budget,
        )
        wanted = settings.max_tokens or limit if request.max_tokens is None else request.max_tokens
        return Prepared(
            request, prompt, min(wanted, limit - size), _unchecked_rules(request), prefill
        )

    def check_tokens(self, tokens: list[int], param: str) -> None:
        size = len(self.info.vocabulary.pieces)
        for token in tokens:
            if not 0 <= token < size:
                raise RequestError(f"{param}: {token} is not among this model's tokens", param)


def _unchecked_rules(request: Request) -> tuple[Repair, ...]:
    """The places that nothing can check or no value can fit. A strict schema must have none."""
    schemas = [
        (f"tool {t.name!r}", "tools", t.parameters, t.strict) for t in request.callable_tools
    ]
    if answer := request.demanded_answer:
        schemas.append(("response_format", "response_format", answer.schema, answer.strict))
    found = []
    for owner, param, schema, strict in schemas:
        for defect in cached_defects(json.dumps(schema)):
            if strict:
                message = f"{owner}: {defect}, so it cannot be strict"
                raise RequestError(message, param, "unsupported_schema")
            found.append(Repair(RepairKind.RELAXED_SCHEMA, f"{owner}: {defect}"))
    return tuple(found)


def _checkpoint_tokens(vocabulary: Vocabulary, format: Format) -> frozenset[int]:
    """The tokens before which a note or a tool's definition may be inserted.

    The engine saves a checkpoint there, so that a model that cannot truncate its state can rewind.
    """
    closers = [closer.strip() for closer in format.reasoning.closers]
    return vocabulary.stops | {
        token
        for text, token in vocabulary.controls.items()
        if any(c.startswith(text) for c in closers)
    }


def _for_choice(prepared: Prepared, choice: int) -> Prepared:
    """Each of a request's `n` choices gets its own seed, or they would all be the same."""
    sampling = prepared.request.sampling
    if sampling.seed is None or not choice:
        return prepared
    sampling = replace(sampling, seed=sampling.seed + choice * _SEED_STRIDE)
    return replace(prepared, request=replace(prepared.request, sampling=sampling))
