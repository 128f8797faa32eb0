"""A request's prompt as tokens: the template's text, our own past turns, and tools on demand."""

import re
import secrets
from dataclasses import dataclass, field, replace

from proxy.core.errors import RequestError
from proxy.core.images import Image
from proxy.core.request import Message, Request
from proxy.core.settings import ModelSettings
from proxy.core.tools import Tool
from proxy.core.vocabulary import Generated, Markup, Plain, Prompt, Vocabulary
from proxy.drivers import Caching
from proxy.formats import Format
from proxy.parsing import PROMPT_END
from proxy.prompt.limits import OverflowCheck
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.render.history import add_paragraph, escape_reasoning_closers
from proxy.prompt.render.tool_index import ToolBudget
from proxy.prompt.reuse.branch_points import BranchPointFinder
from proxy.prompt.reuse.own_turns import TurnTokenCache
from proxy.prompt.reuse.store import TurnStore
from proxy.prompt.template.delimiters import message_ends, role_tokens
from proxy.prompt.template.sandbox import Template


@dataclass(frozen=True)
class EncodedPrompt:
    """A rendered prompt. `text` and `tokens` are what the model gets."""

    template_text: str
    """The prompt as the template wrote it, before `TurnTokenCache` replaced past turns."""
    text: str
    tokens: list[int]
    unseen: frozenset[str] = frozenset()
    """Under a tool budget, the tools that the prompt lists without their definitions."""
    branch_points: frozenset[int] = frozenset()
    """See `Job.branch_points`. They are found only for a driver that takes checkpoints."""
    rendered: Request = field(default_factory=Request)
    """The request as the template got it, with its notes and under the tool budget."""
    notes: tuple[str, ...] = ()
    """The notes that this turn has added to the last message."""
    images: tuple[Image, ...] = ()
    """See `Job.images`. In `text`, each is its label."""
    is_raw: bool = False
    """Whether the client wrote all of it, so that it has no messages to add a note or an answer to."""

    @property
    def ending(self) -> str:
        """As much as the parser needs to tell, for example, whether the prompt opened reasoning."""
        return self.text[-PROMPT_END:]


class PromptEncoder:
    """Turns requests into tokens for one model."""

    def __init__(
        self,
        template: Template,
        format: Format,
        vocabulary: Vocabulary,
        settings: ModelSettings,
        *,
        cache: Caching | None = None,
        finds_branch_points: bool = False,
    ) -> None:
        """With a `cache`, our own turns are stored beside it."""
        self.turn_store = TurnStore(cache)
        self._builder = PromptBuilder(
            template,
            format,
            vocabulary.controls,
            stable_prefix=settings.stable_prefix,
            keep_reasoning=settings.keep_reasoning,
        )
        self.token_cache = TurnTokenCache(
            format, vocabulary, self.turn_store, keep_reasoning=self._builder.quirks.keeps_reasoning
        )
        self.warnings = self._builder.warnings
        renderer = self._builder.renderer
        self.role_tokens = role_tokens(renderer, vocabulary)
        self.message_ends = message_ends(renderer, vocabulary)
        self._finder = BranchPointFinder(renderer, vocabulary) if finds_branch_points else None
        self.prints_date = "strftime_now" in template.source or "datetime" in template.variables
        self._format = format
        self._vocabulary = vocabulary
        self._thinking = settings.thinking
        self._budget = (
            ToolBudget(settings.tool_budget, self._builder, format, vocabulary)
            if settings.tool_budget
            else None
        )

    def count(self, text: str) -> int:
        return len(self._vocabulary.tokenize(text, True))

    def count_tools(self, tools: tuple[Tool, ...]) -> int:
        """The tokens that listing `tools` adds to a prompt, with the instructions on how to call."""
        messages = (Message("system", "Be brief."), Message("user", "Hello."))
        texts = (self._build(Request(messages, listed))[0].text for listed in (tools, ()))
        with_tools, without = map(self.count, texts)
        return max(with_tools - without, 0)

    def render(
        self,
        request: Request,
        defined_tools: tuple[str, ...] = (),
        notes: tuple[str, ...] = (),
        overflow: OverflowCheck | None = None,
    ) -> EncodedPrompt:
        """Render and tokenize. The `notes` and the `defined_tools` go at the end of the last message.

        With `overflow`, a prompt that is far too long is refused before all of it is tokenized.
        """
        shown, indexed = self._to_render(request, defined_tools, notes, overflow)
        template_text, prompt, vocabulary = self._render(shown, request)
        if overflow:
            overflow.check(prompt)
        unseen = self._budget.missing(indexed, prompt.text) if self._budget else frozenset()
        tokens = vocabulary.encode(prompt)
        points = self._branch_points(request.messages, tokens)
        return EncodedPrompt(
            template_text, prompt.text, tokens, unseen, points, shown, notes, prompt.images
        )

    def render_next(self, request: Request, answer: Message) -> EncodedPrompt | None:
        """The prompt that follows if the user replies to `answer`, up to the user's own words.

        An answer without text may never come back, so that prompt ends where its text would be.
        None if the template does not show the reply.
        """
        unknown = secrets.token_hex(12)
        answer = answer if answer.content.strip() else Message("assistant", unknown)
        history = (*request.messages, answer)
        following = replace(
            request, messages=(*history, Message("user", unknown)), prefill="", prefill_reasoning=""
        )
        try:
            _, prompt, vocabulary = self._render(self._to_render(following)[0], request)
        except RequestError:
            return None
        if (end := prompt.text.find(unknown)) < 0:
            return None
        known = Prompt(tuple(prompt.slice(0, end)))
        tokens = vocabulary.encode(known)[:-1]  # the last may merge with the words that follow
        points = self._branch_points(history, tokens)
        return EncodedPrompt("", "", tokens, branch_points=points, images=known.images)

    def _branch_points(self, messages: tuple[Message, ...], tokens: list[int]) -> frozenset[int]:
        return self._finder.find(messages, tokens) if self._finder else frozenset()

    def _to_render(
        self,
        request: Request,
        defined_tools: tuple[str, ...] = (),
        notes: tuple[str, ...] = (),
        overflow: OverflowCheck | None = None,
    ) -> tuple[Request, list[Tool]]:
        """The request that the template is to get, and the tools that it has only in an index."""
        thinking = self._thinking if request.thinking is None else request.thinking
        if (request.prefill or request.prefill_reasoning) and not request.is_digression:
            thinking = _prefill_thinks(request, self._format)
        request = replace(request, thinking=thinking)
        if overflow:
            # Under a tool budget most definitions stay out of the prompt, so they must not count.
            always_rendered = replace(request, tools=()) if self._budget else request
            overflow.check_request(always_rendered, lambda part: self._build(part)[0])
        messages = self.token_cache.restore_history(request)
        for note in notes:
            add_paragraph(messages, note)
        request = replace(request, messages=tuple(messages))
        return self._budget.apply(request, defined_tools) if self._budget else (request, [])

    def _render(self, shown: Request, request: Request) -> tuple[str, Prompt, Vocabulary]:
        """The template's text, the prompt with our own turns, and its vocabulary.

        `request` has all the tools that were declared, by which those turns were parsed.
        """
        rendered, vocabulary = self._build(shown)
        return rendered.text, self.token_cache.reuse_tokens(rendered, request), vocabulary

    def _build(self, request: Request) -> tuple[Prompt, Vocabulary]:
        """The template's text, and a vocabulary that knows each control token that occurs in it.

        An upstream may not list its control tokens. They are then discovered in the request's text,
        so that the builder can escape them.
        """
        vocabulary, builder = self._vocabulary, self._builder
        if vocabulary.discover:
            vocabulary = vocabulary.with_controls_in(repr(request))
            builder = (
                builder
                if vocabulary is self._vocabulary
                else builder.with_controls(vocabulary.controls)
            )
        return builder.build(request), vocabulary

    def definition(self, tool: Tool) -> str:
        assert self._budget
        return self._budget.definition(tool)

    def aside(self, text: str) -> Generated:
        """Tokenize a note or a definition for use within the model's turn. It has no control tokens."""
        text = escape_reasoning_closers(text, self._format)
        vocabulary = self._vocabulary.with_controls_in(text)
        return Generated(text, tuple(vocabulary.encode(Prompt((Plain(text),)), continues=True)))

    def continuation(self, text: str) -> list[int]:
        """Tokens for text within the model's turn. Only the format's own markers are control tokens."""
        vocabulary = self._vocabulary.with_controls_in(text)
        markup = [tag for tag in self._format.tags if tag not in self._format.stops]
        parts = re.split(f"({vocabulary.control_pattern.pattern})", text)
        segments = (
            Plain(part) if index % 2 and not any(part in tag for tag in markup) else Markup(part)
            for index, part in enumerate(parts)
        )
        return vocabulary.encode(Prompt(tuple(segments)), continues=True)


def _prefill_thinks(request: Request, format: Format) -> bool:
    """Whether the prefill begins with reasoning, in its own field or in the model's own markers."""
    openers = format.reasoning.openers
    return bool(openers and request.prefill_reasoning) or request.prefill.startswith(openers)


def prefill_text(request: Request, format: Format, prompt_end: str) -> str:
    """The start of the answer that a client supplies, as the model itself would have written it.

    Reasoning stays open unless the answer's text has begun.
    """
    answer = request.prefill and format.text.opener + request.prefill
    is_open = format.opens_reasoning(prompt_end)
    frame = _message_opener(format)
    start = "" if prompt_end.endswith(frame) else frame
    if not _prefill_thinks(request, format):
        if prompt_end.endswith(format.text.openers):
            return request.prefill
        return answer and format.reasoning_closer * is_open + start + answer
    if request.prefill.startswith(format.reasoning.openers):
        opener = next(filter(request.prefill.startswith, format.reasoning.openers))
        thought = request.prefill.removeprefix(opener)
    else:
        # Markers that frame whole messages touch their text. Others stand on lines of their own.
        opener, newline = format.reasoning.openers[0], "" if format.frames else "\n"
        thought = newline + request.prefill_reasoning
        if answer:
            thought += newline + format.reasoning_closer + newline * 2 + frame + answer
    if not is_open:
        return start + opener + thought
    return thought.removeprefix("\n") if prompt_end.endswith("\n") else thought


def _message_opener(format: Format) -> str:
    """In a format whose reasoning is a message of its own, the marker that opens each message."""
    closer = format.reasoning_closer
    others = [frame for frame in format.frames if frame != closer]
    return others[0] if closer in format.frames and others else ""
