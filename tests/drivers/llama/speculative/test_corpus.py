from random import Random

import pytest

from proxy.drivers.llama.speculative import lookup
from proxy.drivers.llama.speculative.lookup import Corpus


@pytest.mark.parametrize("multiplier", [lookup._MULTIPLIER, 1], ids=["hashed", "colliding"])
@pytest.mark.parametrize("size", [3, 6, 8, 12, 32])
def test_a_growing_text_is_searched_as_rfind_does(monkeypatch, size, multiplier):
    monkeypatch.setattr(lookup, "_MULTIPLIER", multiplier)
    random = Random(size)
    words = [random.randbytes(random.randint(1, 40)) for _ in range(400)]
    searched = Corpus(text := bytearray().join(random.choices(words, k=300)))
    indexed, found = set(), set()
    for _ in range(1500):
        text += random.choice(words)
        start = random.choice([0, len(text) - size, random.randrange(len(text) - size)])
        needle = random.choice([text[start : start + size], random.randbytes(size)])
        end = random.choice([0, size, start + size - 1, start + size, len(text) - 1, len(text)])
        assert searched.rfind(needle, end) == text.rfind(needle, 0, end)
        indexed.add(len(searched._indexes[size].keys))
        found.add(text.rfind(needle, 0, end) >= 0)
    # There was no index at first, and then one that was renewed.
    assert (0 in indexed, len(indexed) > 2, found) == (True, True, {True, False})
