"""A long run of one kind of character overflowed the stack of llama.cpp's tokenizer."""

from contextlib import closing

import gguf
import pytest

from proxy.drivers.llama.binding import Model
from proxy.drivers.llama.binding.model import safe_parts
from tests.tiny import write_model


@pytest.mark.parametrize("splitter", ["tekken", "gpt-4o", "deepseek-v3"])
def test_a_long_run_is_tokenized_whole(tmp_path, monkeypatch, splitter):
    add = gguf.GGUFWriter.add_tokenizer_pre
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda self, _: add(self, splitter))
    with closing(Model(write_model(tmp_path / "m.gguf"), vocabulary_only=True)) as model:
        vocabulary = model.vocabulary()
        for text in (run * 50_000 for run in ("x", "中", "1", " ", "!")):
            assert vocabulary.tokenize(text, False) == [*text.encode()]
        for size in range(8188, 8194):
            assert vocabulary.tokenize("-" * size + "<|im_end|>", False)[size:] == [vocabulary.eos]


def test_a_long_text_without_spaces_is_not_cut():
    text = '{"tide":[1,2],"at":"Leith"}' * 1000
    assert safe_parts(text) == [text]
