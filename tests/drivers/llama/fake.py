"""A model whose every logit depends on all of its sequence, so that a wrong cache shows."""

import itertools
import pickle
import re
import zlib
from array import array

import numpy as np

from proxy.core.errors import ModelError
from proxy.core.vocabulary import Vocabulary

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
    """Each sequence is a list of cells, and a cell is an id and a token. A copy shares the ids."""

    def __init__(self, size=4096, sequences=6, can_truncate=True, batch_size=128, max_outputs=32):
        self.size, self.sequences, self.batch_size = size, sequences, batch_size
        self.max_outputs, self.window, self.snapshots = max_outputs, 0, 0
        self.can_truncate = self.can_roll_back = can_truncate
        self.cells = [[] for _ in range(sequences)]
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
            self.cells[feed.sequence] += [(next(self._ids), token) for token in feed.tokens]
            if POISON in feed.tokens:
                raise ModelError("poisoned")
            tokens = self._tokens(feed.sequence)
            rows = np.zeros((feed.outputs, len(WORDS.pieces)), np.float32)
            for row, end in zip(rows, range(len(tokens) - feed.outputs, len(tokens)), strict=True):
                row[next_token(tokens[: end + 1])] = 5
            results.append(list(rows))
        return results

    def copy(self, source, target):
        assert not self.cells[target]
        self.cells[target] = self.cells[source].copy()

    def truncate(self, sequence, length):
        assert self.can_truncate or length in (0, len(self.cells[sequence]))
        del self.cells[sequence][length:]

    def state_size(self, sequence, *, partial=False):
        return len(self.save(sequence, partial=partial))

    def save(self, sequence, *, partial=False):
        return bytearray(pickle.dumps(self._tokens(sequence)))

    def load(self, sequence, state, *, partial=False):
        tokens = pickle.loads(state)
        if partial:
            assert self._tokens(sequence)[: len(tokens)] == tokens
            del self.cells[sequence][len(tokens) :]
        elif len(tokens) > self._free():
            return False
        else:
            self.cells[sequence] = [(next(self._ids), token) for token in tokens]
        return True

    def save_file(self, sequence, path):
        return bool(path.write_bytes(self.save(sequence)))

    def load_file(self, sequence, path):
        return self.load(sequence, path.read_bytes())
