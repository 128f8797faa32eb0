"""Embedding models on a device, compared with what they give on the CPU."""

import asyncio
from contextlib import closing

import pytest

from proxy.core.settings import ModelSettings
from proxy.drivers.llama.embedding.loading import load_embedder
from tests.tiny_embedding import write_embedding_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("kind", "pooling"), [("encoder", "mean"), ("decoder", "last")])
def test_a_device_gives_the_vectors_of_the_cpu(tmp_path, kind, pooling):
    path = write_embedding_model(tmp_path / "m.gguf", kind, pooling=pooling)
    vectors = []
    for layers in (None, 0):
        with closing(
            load_embedder(path, "m", ModelSettings(gpu_layers=layers, threads=1))
        ) as model:
            assert bool(model.info.memory.gpu) == (layers is None)
            texts = [model.tokenize(f"text {'number ' * count}") for count in range(10)]
            vectors.append(asyncio.run(model.embed(texts)))
    assert vectors[0] == pytest.approx(vectors[1], abs=0.05)
