"""A model that follows a script, so that a schema can be tried against the constraint with no weights.

It has one token for each byte, and behaves as real models were seen to. When the mask refuses a token,
it does not choose another value: it goes on as if it had written that token. That is how a mask can
turn 2500 into 250.
"""

import codecs
import os
from collections.abc import AsyncGenerator, Iterator

from proxy.core.events import FinishReason
from proxy.core.request import Sampling
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Ended, Job, Mask, ModelInfo, Output, Piece

_STOP = 256
"""The only token that is not a byte."""
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "assistant: {{ prompt_end }}"
)
_VOCABULARY = Vocabulary(
    pieces=[*(bytes([byte]) for byte in range(_STOP)), b""],
    controls={},
    added={},
    stops=frozenset({_STOP}),
    tokenize=lambda text, _continues: list(text.encode(errors="replace")),
    eos=_STOP,
)


class Script:
    """The model's place in what it wants to write, for one turn.

    It writes `output` and then stops. After a token is refused or the turn is rewound, it switches
    to `second_choice` if the turn's text so far is a prefix of that. The position always lies within
    the script being followed, since it never moves past the stop token.
    """

    def __init__(self, output: str, second_choice: str | None, finish: FinishReason) -> None:
        self._output = [*output.encode(errors="replace"), _STOP]
        self._second_choice = second_choice and [*second_choice.encode(errors="replace"), _STOP]
        self._finish = finish
        self._script, self._position = self._output, 0
        self._written: list[int] = []
        self._begun = False

    @property
    def next_token(self) -> int:
        return self._script[self._position]

    @property
    def at_token_limit(self) -> bool:
        """Whether the token limit ends the text here."""
        return (
            self._finish == "length" and self._script is self._output and self.next_token == _STOP
        )

    def begin(self, written: list[int]) -> None:
        """Start a job after `written`, the turn's text so far. A later job counts as a rewind."""
        same = len(os.path.commonprefix([written, self._output]))  # noqa: RUF071 - not paths
        self._script, self._position, self._written = self._output, same, written[:same]
        for token in written[same:]:
            self.accept(token)
        if self._begun:
            self._try_second_choice()
        self._begun = True

    def resample(self, mask: Mask) -> int:
        """The first allowed byte that lies ahead in the script, or else the lowest allowed one."""
        self._try_second_choice()
        for at in range(self._position, len(self._script)):
            if mask[self._script[at]]:
                self._position = at
                return self.next_token
        return int(mask.argmax())

    def accept(self, token: int) -> None:
        self._written.append(token)
        # A token that the constraint put in leaves the script where it was.
        if token == self.next_token and token != _STOP:
            self._position += 1

    def _try_second_choice(self) -> None:
        if self._second_choice and self._second_choice[: len(self._written)] == self._written:
            self._script, self._position = self._second_choice, len(self._written)


class ScriptedDriver:
    """A driver that plays `script`, which the caller replaces before each turn.

    So it serves one turn at a time, wholly on the event loop. Its template ends the prompt with the
    variable `prompt_end`.
    """

    def __init__(self) -> None:
        self.info = ModelInfo("scripted", "none", 1 << 24, _VOCABULARY, _TEMPLATE, Sampling())
        self.script = Script("", None, "stop")

    async def generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        self.script.begin(list(job.generated))
        for output in self._outputs(job):
            yield [output]

    def close(self) -> None:
        """There is nothing to free."""

    def _outputs(self, job: Job) -> Iterator[Output]:
        script, guide = self.script, job.guide
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for _ in range(job.max_tokens):
            if script.at_token_limit:
                break
            piece = Piece(script.next_token, "")
            if guide and (forced := guide.forced()):
                piece.token, piece.inserted = forced[0], True
            elif guide:
                piece.sampled, piece.token = piece.token, guide.choose(piece.token, script.resample)
            token = piece.token
            piece.text = decoder.decode(_VOCABULARY.pieces[token])
            yield piece
            if token == _STOP:
                yield Ended("stop")
                return
            script.accept(token)
            if guide:
                guide.accept(token)
        yield Ended("length")
