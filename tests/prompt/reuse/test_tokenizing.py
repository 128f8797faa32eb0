"""A prompt that is tokenized in pieces has the tokens of the whole."""

import random
import re
from contextlib import closing
from dataclasses import replace

import pytest

from proxy.drivers.llama import binding
from proxy.prompt.reuse import tokenizing
from proxy.prompt.reuse.tokenizing import CachingTokenizer
from tests.scripted import vocabulary

PARTS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|im_",
    "\n",
    "\n\n",
    " ",
    "  ",
    "the",
    " tool",
    "é",
    "12",
    ".",
]


def check_random_texts(words, parts):
    rng, tokenize = random.Random(0), CachingTokenizer(words)
    for _ in range(30):
        text = "".join(rng.choices(parts, k=200))
        for continues in (False, True, False):
            assert tokenize(text, continues) == words.tokenize(text, continues)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(tokenizing, "_PIECE_CHARACTERS", 7)


def test_on_a_real_tokenizer(small, short_pieces):
    with closing(binding.Model(small, vocabulary_only=True)) as model:
        check_random_texts(model.vocabulary(), PARTS)


def test_on_tokens_that_overlap_or_swallow_whitespace_and_a_space_before_the_text(short_pieces):
    words = vocabulary(["[e~[", "<a<|im_end|>>", "<|mask|>"])

    def tokenize(text, continues):
        return words.tokenize(" " * (not continues) + re.sub(r"\s+<\|mask", "<|mask", text), True)

    parts = [*PARTS, "[e~[", "e~[", "<a", ">", "<|mask|>"]
    check_random_texts(replace(words, tokenize=tokenize), parts)


def test_a_step_tokenizes_little_more_than_what_is_new():
    words, seen = vocabulary(), []
    counting = replace(words, tokenize=lambda text, c: seen.append(text) or words.tokenize(text, c))
    tokenize = CachingTokenizer(counting)
    messages = [f"<|im_start|>tool\n{'line ' * 60}{n}\n<|im_end|>\n" for n in range(202)]
    tokenize("".join(messages[:200]), False)
    seen.clear()
    assert tokenize("".join(messages), False) == words.tokenize("".join(messages), False)
    assert sum(map(len, seen)) < 3000
