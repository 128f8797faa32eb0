"""A model that follows a script, so that a schema can be tried against the constraint with no weights.

It has one token for each byte, and behaves as real models were seen to. A refused token does not make
it think again: it goes on as if it had written that token, which is how a mask turns 2500 into 250.
"""

import codecs
import os
from collections.abc import AsyncGenerator, Iterator

from proxy.core.events import FinishReason
from proxy.core.request import Sampling
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Ended, Job, Mask, ModelInfo, Output, Piece

_STOP = 256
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
    """Owns the model's place in what it wants to write, for one turn.

    It writes `output` and then stops. Once a token of its own has been refused, or the turn has gone
    back, it follows `second_choice` for as long as the turn's text is a start of that.
    """

    def __init__(self, output: str, second_choice: str | None, finish: FinishReason) -> None:
        self._output = [*output.encode(errors="replace"), _STOP]
        self._second = second_choice and [*second_choice.encode(errors="replace"), _STOP]
        self._finish = finish
        self._script, self._at = self._output, 0
        self._written: list[int] = []
        self._begun = False

    @property
    def wanted(self) -> int:
        return self._script[self._at]

    @property
    def is_cut(self) -> bool:
        """Whether the token limit ends the text here."""
        return self._finish == "length" and self._script is self._output and self.wanted == _STOP

    def begin(self, written: list[int]) -> None:
        """A generation begins, after the turn's text so far."""
        same = len(os.path.commonprefix([written, self._output]))  # noqa: RUF071 - not paths
        self._script, self._at, self._written = self._output, same, written[:same]
        for token in written[same:]:
            self.accept(token)
        if self._begun:
            self._reconsider()
        self._begun = True

    def resample(self, mask: Mask) -> int:
        """The first allowed byte that lies ahead in the script, or else the lowest allowed one."""
        self._reconsider()
        for at in range(self._at, len(self._script)):
            if mask[self._script[at]]:
                self._at = at
                return self.wanted
        return int(mask.argmax())

    def accept(self, token: int) -> None:
        self._written.append(token)
        self._at += token == self.wanted != _STOP

    def _reconsider(self) -> None:
        if self._second and self._second[: len(self._written)] == self._written:
            self._script, self._at = self._second, len(self._written)


class ScriptedDriver:
    """Its template ends the prompt with the variable `prompt_end`. Set `script` before each turn."""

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
            if script.is_cut:
                break
            token, overruled = script.wanted, None
            if guide and (forced := guide.forced()):
                token = forced[0]
            elif guide:
                token, overruled = guide.choose(token, script.resample)
            yield Piece(token, decoder.decode(_VOCABULARY.pieces[token]), overruled=overruled)
            if token == _STOP:
                yield Ended("stop")
                return
            script.accept(token)
            if guide:
                guide.accept(token)
        yield Ended("length")
