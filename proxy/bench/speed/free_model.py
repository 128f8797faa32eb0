"""A model that costs nothing: a large vocabulary, and a backend that hands back ready logits."""

import re
import time
from collections.abc import Callable, Sequence
from itertools import islice, product

import numpy as np
from numpy.typing import NDArray

from proxy.core.vocabulary import Vocabulary, any_of
from proxy.drivers.llama.backend import CANDIDATES, Candidates, Feed, Logits, Row, State, StateSizes

VOCABULARY_SIZE = 262_144
ANY_WORD = -1
"""In a script, this leaves the choice among several words to the sampler."""

_CONTROLS = ("<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>")
_FIRST_WORD = 256 + len(_CONTROLS)
_SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprst" for vowel in "aeiou"]
_ROWS = 32
"""The rows of logits are used in turn. So none is in the core's own cache, as after a real pass."""
_RIVALS = 40
_RIVAL_LOGITS = (21 - 2 * np.log(np.arange(_RIVALS, 0, -1))).astype(np.float32)
"""The best comes last, and has 60% of the probability. The other tokens' logits stay below 14."""
_CERTAIN_LOGIT = 35


def made_up_vocabulary() -> Vocabulary:
    """A token for each byte, a few control tokens, and words of three syllables."""
    words = (" " + "".join(parts) for parts in product(_SYLLABLES, repeat=3))
    texts = [*_CONTROLS, *islice(words, VOCABULARY_SIZE - _FIRST_WORD)]
    tokens = {text: token for token, text in enumerate(texts, 256)}
    part = re.compile(f"{any_of(_CONTROLS).pattern}| [a-z]{{6}}|.", re.DOTALL)

    def tokenize(text: str, _continues: bool) -> list[int]:
        parts = ([tokens[p]] if p in tokens else p.encode() for p in part.findall(text))
        return [token for each in parts for token in each]

    pieces = [*(bytes([byte]) for byte in range(256)), *map(str.encode, texts)]
    controls, eos = {text: tokens[text] for text in _CONTROLS}, tokens["<|im_end|>"]
    return Vocabulary(pieces, controls, {}, frozenset({eos}), tokenize, eos=eos)


def random_words(random: np.random.Generator, *shape: int) -> NDArray[np.int64]:
    """Tokens that follow Zipf's law. As in a real vocabulary, the common ones have low ids."""
    ranks = (VOCABULARY_SIZE - _FIRST_WORD) ** random.random(shape)
    return _FIRST_WORD + ranks.astype(np.int64)


class FreeBackend:
    """A `Backend` with no state. It owns some rows of noise, and raises a few tokens in each.

    The model writes `script`, whose first token goes at the position `start`. Elsewhere it writes
    words. A pass takes no CPU time to speak of, but sleeps for `pass_seconds`, as if it waited for
    a GPU, which also picks each row's best tokens if `picks`. The caller may set these four between
    requests, and the engine thread reads them.
    """

    size, sequences, batch_size, max_outputs = 16_384, _ROWS, 512, _ROWS
    window = snapshots = 0
    can_truncate = can_roll_back = True
    can_abort = False

    def __init__(self) -> None:
        self.script: Sequence[int] = ()
        self.start = 0
        self.pass_seconds = 0.0
        self.picks = False
        self.gaps: list[tuple[int, float]] = []
        """For each pass, its requests and the seconds since the one before it ended."""
        self._ended = 0.0
        random = np.random.default_rng(0)
        noise = random.standard_normal((_ROWS, VOCABULARY_SIZE), np.float32)
        self._rows: list[Logits] = list(2.5 * noise)
        self._rivals = random_words(random, self.size + 1, _RIVALS)
        """For each position, the words that the model hesitates between."""
        self._raised = list(self._rivals[:_ROWS])
        """For each row, the tokens that stand out from its noise."""
        self._turn = 0

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        began = time.perf_counter()
        self.gaps.append((len(feeds), began - self._ended))
        ends = (feed.position + len(feed.tokens) + 1 for feed in feeds)
        rows = [
            [self._row(position) for position in range(end - feed.outputs, end)]
            for feed, end in zip(feeds, ends, strict=True)
        ]
        self._ended = max(began + self.pass_seconds, time.perf_counter())
        if self.pass_seconds:
            time.sleep(max(self._ended - time.perf_counter(), 0))
        return rows

    def _row(self, position: int) -> Row:
        logits = self._logits(position)
        if not self.picks:
            return logits
        raised = np.unique(self._raised[self._turn])
        tokens = np.append(raised, np.arange(CANDIDATES - len(raised))).astype(np.int32)
        return Candidates(tokens, logits[tokens])

    def _logits(self, position: int) -> Logits:
        turn = self._turn = (self._turn + 1) % _ROWS
        row, rivals, at = self._rows[turn], self._rivals[position], position - self.start
        row[self._raised[turn]] = 0
        row[rivals] = _RIVAL_LOGITS
        if 0 <= at < len(self.script) and self.script[at] != ANY_WORD:
            rivals = np.append(rivals, self.script[at])
            row[self.script[at]] = _CERTAIN_LOGIT
        self._raised[turn] = rivals
        return row

    def abort_when(self, condition: Callable[[], bool] | None) -> None:
        pass

    def hidden_state(self, index: int) -> NDArray[np.float32]:
        return np.zeros(0, np.float32)

    def truncate(self, sequence: int, length: int) -> None:
        """There is no state to truncate, to share or to save."""

    def measure_state(self) -> StateSizes:
        return StateSizes(0, 0)

    def reserve_buffers(self, size: int) -> None:
        pass

    def buffer(self, size: int) -> State:
        return np.empty(size, np.uint8)

    def share_cells(self, source: int, target: int, length: int) -> None:
        pass

    def save_cells(self, sequence: int, positions: range) -> State:
        return self.buffer(0)

    def load_cells(self, sequence: int, state: State, positions: range) -> bool:
        return True

    def checkpoint_size(self, sequence: int) -> int:
        return 0

    def save_checkpoint(self, sequence: int, *, for_undo: bool = False) -> State:
        return self.buffer(0)

    def load_checkpoint(self, sequence: int, state: State, *, for_undo: bool = False) -> bool:
        return True
