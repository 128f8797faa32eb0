"""Recognising our own turns when a client sends them back, so that their tokens are reused.

Clients re-serialise arguments, fill in defaults and trim or drop reasoning, and the template then
renders the turn in its own way. The prompt would differ from what the KV cache holds, and all from that
turn on would be prefilled again. So a turn that still means what we generated goes back into the prompt
as the very tokens that were generated. That takes two steps:

1. Before rendering, `restore_history` puts back what the client never saw, dropped or respelled.
2. After rendering, `reuse_tokens` replaces the template's text for each such turn with its tokens.
"""

import hashlib
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from proxy.core.events import Reasoning, Text, ToolCall
from proxy.core.request import Message, Request, request_id_of
from proxy.core.tools import Tool
from proxy.core.vocabulary import Generated, Markup, Prompt, Segment, Vocabulary
from proxy.formats import Format
from proxy.formats.writing import Call
from proxy.parsing import PROMPT_END, Scanner
from proxy.prompt.render.history import add_paragraph, split_reasoning
from proxy.prompt.reuse.canonical import canonical_form, history_digests, same_arguments, utf8
from proxy.prompt.reuse.store import OwnTurn, TurnStore
from proxy.prompt.template.delimiters import stop_pattern


class Parsed(NamedTuple):
    content: str
    calls: list[Call]
    reasoning: str


class TurnTokenCache:
    """Puts one model's turns into its `TurnStore`, and finds them there for all its clients."""

    def __init__(
        self, format: Format, vocabulary: Vocabulary, store: TurnStore, *, keep_reasoning: bool
    ) -> None:
        self._keeps_reasoning = keep_reasoning
        self._format = format
        self._stop_pattern = stop_pattern(vocabulary)
        self._store = store

    def remember(
        self,
        request_id: str,
        request: Request,
        rendered: str,
        generated: Generated,
        parsed: str,
        notes: tuple[str, ...],
    ) -> None:
        """Keep a finished turn.

        `rendered` is its prompt as the template wrote it. `generated` is the turn with the server's
        asides, and `parsed` is its text without them. `request` allows the calls that the turn did.
        """
        sent = seen = self.parse(rendered, parsed, request)
        if generated.text != parsed:
            seen = self.parse(rendered, generated.text, request)
        start, messages = self._turn_start(rendered), self._split_reasoning(request.messages)
        was_told = notes or seen.reasoning != sent.reasoning
        self._store.add_turn(
            OwnTurn(
                id_digest=_salted(request, request_id).hexdigest(),
                history_digest=history_digests(request, messages)[-1],
                start=start,
                prompt_digest=_salted(request, rendered[:start]).hexdigest(),
                prompt_tail=rendered[start:],
                text=generated.text,
                tokens=list(generated.tokens),
                content=sent.content,
                calls=sent.calls,
                reasoning=seen.reasoning,
                sent_reasoning=sent.reasoning,
                notes=list(notes),
                allowed_tools=[tool.name for tool in request.callable_tools] if was_told else [],
                demand=_demand(request),
            )
        )

    def restore_history(self, request: Request) -> list[Message]:
        """The messages, with each turn that is recognised as we generated it, after its notes.

        A turn is looked up by the id of its first call, and then by the messages before it, since
        some clients make ids of their own. The template still decides whether reasoning is shown.
        """
        messages = self._split_reasoning(request.messages)
        if not any(message.role == "assistant" for message in messages):
            return messages
        known: defaultdict[str, list[OwnTurn]] = defaultdict(list)
        for each in self._store.newest_turns_first():
            known[each.id_digest].append(each)
            known[each.history_digest].append(each)
        result: list[Message] = []
        digests = pairwise(history_digests(request, messages))
        for message, (before, through) in zip(messages, digests, strict=True):
            ids = (_salted(request, request_id_of(call.id)) for call in message.calls[:1])
            by_id = [turn for id in ids for turn in known[id.hexdigest()]]
            candidates = [*by_id, *known[before]] if message.role == "assistant" else []
            if turn := _turn_of(message, candidates, request.tools):
                if not _notes_hold(turn, request):
                    turn = replace(turn, notes=[], reasoning=turn.sent_reasoning)
                for note in turn.notes:
                    add_paragraph(result, note)
                message = _as_generated(message, turn)
            elif self._keeps_reasoning and message.role == "assistant":
                # Claude Code sends old reasoning in some requests, and leaves it out of others.
                if message.reasoning:
                    self._store.add_reasoning(through, message.reasoning)
                message = replace(
                    message, reasoning=message.reasoning or self._store.reasoning_of(through)
                )
            result.append(message)
        return result

    def reuse_tokens(self, prompt: Prompt, request: Request) -> Prompt:
        """The prompt, with the generated tokens in place of each turn that is recognised.

        Turns are tried in the order of their positions, so that the prompt is hashed only once. Of
        several at one position, the most recently used comes first.
        """
        turns = sorted(self._store.newest_turns_first(), key=lambda turn: turn.start)
        text, digest = prompt.text, _salted(request)
        segments: list[Segment] = []
        hashed = copied = 0
        for turn in turns:
            if not copied <= turn.start < len(text):
                continue
            digest.update(utf8(text[hashed : turn.start]))
            hashed = turn.start
            if digest.hexdigest() != turn.prompt_digest:
                continue
            if end := self._end_of(turn, prompt, request):
                segments += prompt.slice(copied, turn.start)
                segments += [Markup(turn.prompt_tail), Generated(turn.text, tuple(turn.tokens))]
                copied = end
                self._store.mark_used(turn)
        return Prompt((*segments, *prompt.slice(copied, len(text)))) if copied else prompt

    def parse(self, before: str, text: str, request: Request) -> Parsed:
        """The parts of a turn's `text`, which follows the prompt `before`."""
        scanner = Scanner(
            self._format,
            request.tools,
            before[-PROMPT_END:],
            has_unlisted_tools=request.has_unlisted_tools,
        )
        events = scanner.feed(text) + scanner.finish("stop")
        return Parsed(
            "".join(event.text for event in events if isinstance(event, Text)),
            [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)],
            "".join(event.text for event in events if isinstance(event, Reasoning)).strip(),
        )

    def _split_reasoning(self, messages: tuple[Message, ...]) -> list[Message]:
        return [split_reasoning(message, self._format) for message in messages]

    def _end_of(self, turn: OwnTurn, prompt: Prompt, request: Request) -> int | None:
        """Where the template's rendering of `turn` ends, or None if something else is in its place.

        The rendering runs up to the next stop token that the template wrote. It matches if it has
        the same text as the turn, or parses to the same canonical form and reasoning.
        """
        text = prompt.text
        stops = (found.start() for found in self._stop_pattern.finditer(text, turn.start))
        end = next((at for at in stops if isinstance(prompt.slice(at, at + 1)[0], Markup)), None)
        own = turn.prompt_tail + turn.text
        if end is None or text[turn.start : end] == own:
            return turn.start + len(own) if text.startswith(own, turn.start) else None
        # Each request repeats every earlier turn, and to parse them all would be most of its work.
        rendering = hashlib.sha256(utf8(text[turn.start : end])).digest()
        if rendering not in turn.renderings:
            found = self.parse(text[: turn.start], text[turn.start : end], request)
            canonical = (canonical_form(found.content, found.calls), found.reasoning)
            turn.renderings[rendering] = canonical == (turn.canonical, turn.reasoning)
        return end if turn.renderings[rendering] else None

    def _turn_start(self, rendered: str) -> int:
        """The length of a prompt without the `<think>` or `<think></think>` that may end it."""
        head = rendered
        for markers in (self._format.reasoning.closers, self._format.reasoning.openers):
            bare = head.rstrip()
            head = next(
                (bare.removesuffix(marker) for marker in markers if bare.endswith(marker)), head
            )
        return len(head)


def _turn_of(
    message: Message, candidates: list[OwnTurn], tools: tuple[Tool, ...]
) -> OwnTurn | None:
    """The first candidate that `message` still means. One with the same reasoning is preferred."""
    parameters = {tool.name: tool.parameters for tool in tools} if message.calls else {}

    def is_meant(turn: OwnTurn) -> bool:
        return (
            turn.content.strip() == message.content.strip()
            and [name for name, _ in turn.calls] == [call.name for call in message.calls]
            and all(
                same_arguments(ours, call.arguments, parameters.get(name, {}))
                for (name, ours), call in zip(turn.calls, message.calls, strict=True)
            )
        )

    reasoning = message.reasoning.strip()
    ordered = sorted(
        candidates, key=lambda turn: bool(reasoning) and turn.sent_reasoning != reasoning
    )
    return next(filter(is_meant, ordered), None)


def _notes_hold(turn: OwnTurn, request: Request) -> bool:
    """A note may state a rule, such as that no tool can be used. It must not outlive that rule."""
    if not turn.notes and turn.reasoning == turn.sent_reasoning:
        return True
    may_call = {tool.name for tool in request.callable_tools}
    return may_call.issubset(turn.allowed_tools) and turn.demand in ("", _demand(request))


def _demand(request: Request) -> str:
    return "call" if request.demands_call else "answer" if request.answer_schema else ""


def _salted(request: Request, text: str = "") -> "hashlib._Hash":
    return hashlib.sha256(utf8(f"{request.cache_salt!r}{text}"))


def _as_generated(message: Message, turn: OwnTurn) -> Message:
    """Reasoning that the client has edited is left as it is."""
    calls = zip(message.calls, turn.calls, strict=True)
    is_unedited = message.reasoning.strip() in ("", turn.sent_reasoning)
    return replace(
        message,
        content=turn.content,
        calls=tuple(replace(call, arguments=ours) for call, (_, ours) in calls),
        reasoning=turn.reasoning if is_unedited else message.reasoning,
    )
