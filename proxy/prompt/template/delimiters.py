"""Role tokens: the control tokens with which a template begins a turn, such as `<|im_start|>`.

A model that writes one has gone on to another speaker's turn, so its own has ended.
"""

from collections.abc import Callable

from proxy.core.errors import RequestError
from proxy.core.request import Message, Request
from proxy.core.vocabulary import Vocabulary, any_of
from proxy.formats import Format, builtin_formats, drift_format
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.template.probing import CALLS, RESULTS, TOOLS, USER

_SYSTEM, _ANSWER = Message("system", "Keep to the point."), Message("assistant", "Good morning.")
_CALL = Message("assistant", calls=CALLS[:1])


def role_tokens(builder: PromptBuilder, format: Format, vocabulary: Vocabulary) -> frozenset[str]:
    """The control tokens that the template writes between messages, and a model should not.

    Tokens that are part of any known format's markup are left out, since a model does write those.
    The exception is one that only begins a longer frame of this format, as `<|start|>` does in
    `<|start|>assistant`: what follows it decides, and `RoleTokenFilter` waits for that.
    """
    between = "\n".join(_text_between_turns(builder, vocabulary))
    formats = (format, drift_format(), *builtin_formats().values())
    markup = [tag for each in formats for tag in each.tags - set(each.stops)]
    return frozenset(
        token
        for token in vocabulary.control_pattern.findall(between)
        if any(frame.startswith(token) and frame != token for frame in format.frames)
        or (token.strip() and not any(token.strip() in tag for tag in markup))
    )


def _text_between_turns(builder: PromptBuilder, vocabulary: Vocabulary) -> list[str]:
    """Render two short conversations, and cut out the text that belongs to no turn of the model.

    That is the generation prompt, and all from the stop token that ends the model's turn up to the
    next message. What a template puts before that stop token, such as a wrapper, is the model's own.
    """
    stop = any_of(text for text, token in vocabulary.controls.items() if token in vocabulary.stops)
    frames = []
    for messages, last_own, following in (
        ((_SYSTEM, USER, _ANSWER, USER), _ANSWER.content, USER.content),
        ((USER, _CALL, RESULTS[0]), CALLS[0].arguments["place"], RESULTS[0].content),
    ):
        try:
            text = builder.build(Request(messages, TOOLS)).text
        except RequestError:
            continue
        before, _, generation_prompt = text.rpartition(following)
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
    It then waits in `_held` until it is clear whose turn follows. This runs on the event loop.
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
