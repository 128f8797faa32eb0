"""A model whose every logit depends on all of its sequence, so that a wrong cache shows."""

import itertools
import re
import zlib
from array import array

import numpy as np

from proxy.core.errors import ModelError
from proxy.core.vocabulary import Vocabulary
from proxy.drivers.llama.backend import StateSizes

_CONTROLS = {"<|im_start|>": 257, "<|im_end|>": 258}


def _tokenize(text, continues):
    parts = re.split(r"(<\|im_\w+\|>)", text)
    return [
        t for part in parts for t in ([_CONTROLS[part]] if part in _CONTROLS else part.encode())
    ]


_PIECES = [*(bytes([byte]) for byte in range(256)), b"ab", *map(str.encode, _CONTROLS)]
WORDS = Vocabulary(_PIECES, _CONTROLS, {}, frozenset({258}), _tokenize, eos=258)
"""The tokens of the tiny models, so that one prompt serves them and the fake."""
POISON = 7
"""A pass that holds this token fails."""


def next_token(tokens):
    """Mostly what came 20 tokens ago, so that drafts are often accepted."""
    checksum = zlib.crc32(array("i", tokens).tobytes())
    copied = tokens[-20] if len(tokens) >= 20 else 0
    return copied if checksum % 8 and 97 <= copied <= 122 else 97 + checksum // 8 % 26


def cold(prompt, count):
    """The greedy answer, worked out with no engine and no cache."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeBackend:
    """Each sequence is a list of cells, and a cell is an id and a token. A copy shares the ids.

    A model that cannot truncate also has a state, which is the checksum of the tokens that it is valid
    for. A cell takes four bytes, and a checkpoint `checkpoint_bytes`.
    """

    checkpoint_bytes = 16
    can_abort = False

    def __init__(self, size=4096, sequences=6, can_truncate=True, batch_size=128, max_outputs=32):
        self.size, self.sequences, self.batch_size = size, sequences, batch_size
        self.max_outputs, self.window, self.snapshots = max_outputs, 0, 0
        self.can_truncate = self.can_roll_back = can_truncate
        self.cells = [[] for _ in range(sequences)]
        self.states = [0] * sequences
        self._ids = itertools.count()

    def length(self, sequence):
        return len(self.cells[sequence])

    def _free(self):
        return self.size - len({cell for cells in self.cells for cell in cells})

    def _tokens(self, sequence):
        return [token for _, token in self.cells[sequence]]

    def decode(self, feeds):
        size = sum(len(feed.tokens) for feed in feeds)
        if size > self._free():
            return None
        results = []
        for feed in feeds:
            assert feed.position == len(self.cells[feed.sequence])
            assert self.can_truncate or self.states[feed.sequence] == self._checksum(feed.sequence)
            self.cells[feed.sequence] += [(next(self._ids), token) for token in feed.tokens]
            self.states[feed.sequence] = self._checksum(feed.sequence)
            if POISON in feed.tokens:
                raise ModelError("poisoned")
            tokens = self._tokens(feed.sequence)
            rows = np.zeros((feed.outputs, len(WORDS.pieces)), np.float32)
            for row, end in zip(rows, range(len(tokens) - feed.outputs, len(tokens)), strict=True):
                row[next_token(tokens[: end + 1])] = 5
            results.append(list(rows))
        return results

    def truncate(self, sequence, length):
        self.states[sequence] = self.states[sequence] if length else 0
        del self.cells[sequence][length:]

    def abort_when(self, condition):
        pass

    def measure_state(self):
        return StateSizes(4, 0 if self.can_truncate else self.checkpoint_bytes)

    def reserve_buffers(self, size):
        pass

    def buffer(self, size):
        return np.empty(size, np.uint8)

    def share_cells(self, source, target, length):
        assert source == target or not self.cells[target]
        self.cells[target], self.states[target] = self.cells[source][:length], 0

    def save_cells(self, sequence, positions):
        """Each cell has its position in its upper half."""
        tokens = self._tokens(sequence)
        return np.array([at << 16 | tokens[at] for at in positions], np.uint32).view(np.uint8)

    def load_cells(self, sequence, state, positions):
        assert positions.start == len(self.cells[sequence])
        if len(state) // 4 > self._free():
            return False
        tokens = dict(divmod(cell, 1 << 16) for cell in state.view(np.uint32).tolist())
        self.cells[sequence] += [(next(self._ids), tokens[at]) for at in positions]
        return True

    def checkpoint_size(self, sequence):
        return self.checkpoint_bytes

    def save_checkpoint(self, sequence, *, for_undo=False):
        return np.full(self.checkpoint_bytes // 4, self.states[sequence], np.uint32).view(np.uint8)

    def load_checkpoint(self, sequence, state, *, for_undo=False):
        self.states[sequence] = int(state.view(np.uint32)[0])
        return True

    def _checksum(self, sequence):
        return zlib.crc32(array("i", self._tokens(sequence)).tobytes())
