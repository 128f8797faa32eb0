"""The tokens with which a template frames a turn. A model that writes one has ended its own turn."""

from collections.abc import Callable

from proxy.core.errors import RequestError
from proxy.core.request import Message, Request
from proxy.core.vocabulary import Vocabulary, any_of
from proxy.formats import Format, builtin_formats, drift_format
from proxy.prompt.builder import PromptBuilder
from proxy.prompt.probing import CALLS, RESULTS, TOOLS, USER

_SYSTEM, _ANSWER = Message("system", "Keep to the point."), Message("assistant", "Good morning.")
_CALL = Message("assistant", calls=CALLS[:1])


def role_tokens(builder: PromptBuilder, format: Format, vocabulary: Vocabulary) -> frozenset[str]:
    """The control tokens between messages that a model does not write itself.

    Those are the ones in the generation prompt, and from the token that ends the model's turn up to
    the next message. What a template puts inside the turn, such as a wrapper, is the model's own.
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
    formats = (format, drift_format(), *builtin_formats().values())
    markup = [tag for each in formats for tag in each.tags - set(each.stops)]
    return frozenset(
        token
        for token in vocabulary.control_pattern.findall("\n".join(frames))
        if any(frame.startswith(token) and frame != token for frame in format.frames)
        or (token.strip() and not any(token.strip() in tag for tag in markup))
    )


class RoleTokenFilter:
    """Stands between the driver and the parser, and owns the text that it has not passed on yet.

    A role token counts when it comes whole, in one piece. The same characters from ordinary tokens
    are text, and so is a role token in a call's value or in reasoning, where models quote their
    prompt. One that begins a marker of the format, as `<|start|>` does in `<|start|>assistant`,
    waits until it is clear whose turn follows.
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
