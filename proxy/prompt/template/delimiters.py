"""The tokens and the text with which a template begins and ends a message.

Role tokens are the control tokens that begin a turn, such as `<|im_start|>`. A model that writes one
has gone on to another speaker's turn, so its own has ended.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from os.path import commonprefix

from proxy.core.vocabulary import Vocabulary, any_of
from proxy.formats import Format, builtin_formats, drift_format
from proxy.prompt.render.renderer import Renderer
from proxy.prompt.template.probes import (
    ANSWER,
    CALLS,
    FOLLOW_UP,
    RESULTS,
    ROUND,
    SYSTEM,
    TALK,
    USER,
    render_probe,
    text_between,
)

_render = partial(render_probe, ignore_limits=True)
"""A model can be served without its delimiters, so no failure here stops it from loading."""


def stop_pattern(vocabulary: Vocabulary) -> re.Pattern[str]:
    return any_of(text for text, token in vocabulary.controls.items() if token in vocabulary.stops)


def message_headers(renderer: Renderer) -> tuple[str, str]:
    """What the template always writes before the text of a later user message, and after that text."""
    prompts = [_render(renderer, each) for each in ((USER,), TALK, (*ROUND, FOLLOW_UP))]
    reversed_starts = [prompt.partition(FOLLOW_UP.content)[0][::-1] for prompt in prompts[1:]]
    endings = [prompt.partition(USER.content)[2] for prompt in prompts]
    return commonprefix(reversed_starts)[::-1], commonprefix(endings)  # noqa: RUF071 - not paths


def message_ends(renderer: Renderer, vocabulary: Vocabulary) -> frozenset[int]:
    """The first control token after each message's text, unless a stop token ends that message.

    The engine places checkpoints by both kinds of token.
    """
    text, ends = _render(renderer, TALK, ()), set()
    for message, following in pairwise(TALK):
        gap = text_between(text, message.content, following.content)
        tokens = [vocabulary.controls[found] for found in vocabulary.control_pattern.findall(gap)]
        if vocabulary.stops.isdisjoint(tokens):
            ends.update(tokens[:1])
    return frozenset(ends)


def role_tokens(renderer: Renderer, vocabulary: Vocabulary) -> frozenset[str]:
    """The control tokens that the template writes between messages, and a model should not.

    Tokens that are part of any known format's markup are left out, since a model does write those.
    The exception is one that only begins a longer frame of this format, as `<|start|>` does in
    `<|start|>assistant`: what follows it decides, and `RoleTokenFilter` waits for that.
    """
    between = "\n".join(_text_between_turns(renderer, vocabulary))
    format = renderer.format
    formats = (format, drift_format(), *builtin_formats().values())
    markup = [tag for each in formats for tag in each.tags - set(each.stops)]
    return frozenset(
        token
        for token in vocabulary.control_pattern.findall(between)
        if any(frame.startswith(token) and frame != token for frame in format.frames)
        or (token.strip() and not any(token.strip() in tag for tag in markup))
    )


def _text_between_turns(renderer: Renderer, vocabulary: Vocabulary) -> list[str]:
    """Render two short conversations, and cut out the text that belongs to no turn of the model.

    That is the generation prompt, and all from the stop token that ends the model's turn up to the
    next message. What a template puts before that stop token, such as a wrapper, is the model's own.
    """
    stop, frames = stop_pattern(vocabulary), []
    for messages, last_own, following in (
        ((SYSTEM, *TALK), ANSWER.content, FOLLOW_UP.content),
        (ROUND, CALLS[0].arguments["place"], RESULTS[0].content),
    ):
        before, _, generation_prompt = _render(renderer, messages).rpartition(following)
        gap = before.rpartition(last_own)[2] if last_own in before else ""
        ending = stop.search(gap)
        frames += [gap[ending.start() :] if ending else "", generation_prompt if before else ""]
    return frames


class RoleTokenFilter:
    """Stands between the driver and the parser, and stops the text at a role token.

    A role token counts only when it comes whole, in one piece. The same characters from ordinary
    tokens are text, and so is a role token in a call's value or in reasoning, where models quote
    their prompt. `ended` is set once one counts.

    A role token may also begin a marker of the format, as `<|start|>` does in `<|start|>assistant`.
    It then waits in `_held` until it is clear whose turn follows.
    """

    def __init__(self, tokens: frozenset[str], format: Format) -> None:
        self.ended = False
        self._pattern = any_of(tokens)
        self._tags = [tag.replace(" ", "") for tag in format.tags - tokens]
        self._held = ""

    def feed(self, text: str, parse: Callable[[str], None], is_text: Callable[[], bool]) -> None:
        """Give `parse` the text that belongs to this turn."""
        text, self._held = self._held + text, ""
        while found := self._pattern.search(text):
            parse(text[: found.start()])
            text = text[found.start() :]
            begun = text.replace(" ", "")
            if not is_text() and not any(map(begun.startswith, self._tags)):
                if any(tag.startswith(begun) for tag in self._tags):
                    self._held = text
                else:
                    self.ended = True
                return
            parse(found.group())
            text = text[len(found.group()) :]
        parse(text)
