"""Recognising, planning and running embedding models."""

import asyncio
import json
from contextlib import closing

import gguf
import numpy as np
import pytest

from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings
from proxy.drivers import OutOfMemoryError
from proxy.drivers.llama import binding
from proxy.drivers.llama.binding import measuring
from proxy.drivers.llama.embedding.loading import embedding_info, is_embedding_model, load_embedder
from proxy.drivers.llama.fit import fitting
from proxy.drivers.llama.fit.planner import Planner
from proxy.drivers.llama.fit.shape import GIB, MIB, Gpu, Machine
from proxy.drivers.llama.loading import load_engine
from tests.common import ROOT
from tests.tiny_embedding import CLS, SEP, UNK, WIDTH, WORD_PIECES, write_embedding_model

ROOMY = Machine(64 * GIB)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_embedding_model(tmp_path_factory.mktemp("embedding") / "encoder.gguf")


@pytest.fixture(scope="module")
def embedder(encoder):
    with loaded(encoder) as embedder:
        yield embedder


def loaded(path, **settings):
    return closing(load_embedder(path, "tiny", ModelSettings(threads=1, **settings), ROOMY))


def plan_embedder(path, name, settings, machine):
    """What would be loaded, or None if nothing fits."""
    with (
        binding.measure_model(path, name, embedding=True) as shape,
        closing(binding.Model(path, layout_only=True, embedding=True)) as model,
    ):
        planner = Planner(shape, machine, settings)
        return (plan := planner.best()) and embedding_info(model, planner, plan)


def embed(embedder, texts):
    return asyncio.run(embedder.embed([np.array(tokens, np.int32) for tokens in texts]))


def random_texts(*lengths):
    return [np.random.default_rng(n).integers(5, 100, length) for n, length in enumerate(lengths)]


def test_a_file_is_recognised_by_its_header(encoder, tiny, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(encoder.read_bytes()[:200])
    writer = gguf.GGUFWriter(odd := tmp_path / "odd.gguf", "llama")
    writer.add_array("llama.pooling_type", [1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    decoder = write_embedding_model(tmp_path / "decoder.gguf", "decoder", pooling="last")
    files = [encoder, decoder, tiny, cut, odd, tmp_path / "missing.gguf"]
    assert list(map(is_embedding_model, files)) == [True, True, False, False, False, False]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pooling": "rank", "kind": "decoder"}, "is a reranker"),
        ({"pooling": None, "classifier": True}, "is a reranker"),
        ({"pooling": None}, "does not say how to pool"),
    ],
)
def test_a_model_that_gives_no_vector_is_refused(tmp_path, options, words):
    path = write_embedding_model(tmp_path / "m.gguf", **options)
    assert is_embedding_model(path)
    with pytest.raises(ModelError, match=words):
        plan_embedder(path, "m", ModelSettings(), ROOMY)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_a_text_gets_the_same_vector_alone_and_in_a_batch(tmp_path, kind, pooling):
    texts = random_texts(1, 40, 7, 600, 2, 40)
    with loaded(
        write_embedding_model(tmp_path / "m.gguf", kind, pooling=pooling, context=600)
    ) as m:
        alone = np.concatenate([embed(m, [text]) for text in texts])
        assert embed(m, texts) == pytest.approx(alone, abs=0.02)
    assert alone[1] != pytest.approx(alone[5], abs=0.1)


def test_each_pooling_is_that_of_the_file(tmp_path):
    """In a causal model, a token's state is the last one of the text that ends with it."""
    text, vectors = [7, 20, 9, 31], {}
    for pooling in ("mean", "cls", "last"):
        with loaded(write_embedding_model(tmp_path / "m.gguf", "decoder", pooling=pooling)) as m:
            vectors[pooling] = embed(m, [text[:end] for end in range(1, 5)])
    assert vectors["mean"][-1] == pytest.approx(vectors["last"].mean(axis=0), abs=0.02)
    assert vectors["cls"][-1] == pytest.approx(vectors["last"][0], abs=0.02)


def test_a_causal_model_reads_a_long_text_in_pieces(tmp_path, monkeypatch):
    path = write_embedding_model(tmp_path / "m.gguf", "decoder", pooling="last", context=1024)
    with loaded(path) as pieces:
        vector = embed(pieces, random_texts(1024))
    monkeypatch.setattr(measuring, "is_causal", lambda metadata: False)
    with loaded(path) as whole:
        assert vector == pytest.approx(embed(whole, random_texts(1024)), abs=0.02)
    assert pieces.info.memory.ram < whole.info.memory.ram


@pytest.mark.parametrize("text", [[], [5] * 129, [len(WORD_PIECES)]], ids=["empty", "long", "id"])
def test_the_context_itself_refuses_what_would_end_the_process(embedder, text):
    with pytest.raises(ModelError):
        embed(embedder, [text])
    assert embed(embedder, [[5]]).shape == (1, WIDTH)


def test_a_decoder_ends_each_text_with_its_eos(tmp_path):
    with loaded(write_embedding_model(tmp_path / "m.gguf", "decoder", pooling="last")) as model:
        assert model.tokenize("xyz").tolist() == [*b"xyz", 258]


@pytest.mark.parametrize("run", ["x", " ", "/\n"])
def test_a_long_run_does_not_overflow_the_stack_of_the_tokenizer(tmp_path, monkeypatch, run):
    add = gguf.GGUFWriter.add_tokenizer_pre
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda self, _: add(self, "tekken"))
    text = run * 50_000
    with loaded(write_embedding_model(tmp_path / "m.gguf", "decoder", pooling="last")) as model:
        assert model.tokenize(text).tolist() == [257, *text.encode(), 258]


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("Éa\u0301!", "▁e a ▁!"),
        ("\ud55c", "▁\u1112 \u1161 \u11ab"),
        ("\u0915\u093e", "▁\u0915 \u093e"),
        ("a\x0cb\x00\u200b\tc", "▁a b ▁c"),
        ("a [SEP] b", "▁a [SEP] ▁b"),
        ("x" * 100, "▁x" + " x" * 99),
        (f"a={'x' * 101}.b", "▁a ▁= [UNK] ▁. ▁b"),
    ],
    ids=["accents", "Korean", "vowel sign", "controls", "control token", "word", "long word"],
)
def test_word_pieces_are_those_of_bert(embedder, text, pieces):
    assert embedder.tokenize(text).tolist() == [CLS, *map(WORD_PIECES.index, pieces.split()), SEP]


@pytest.mark.parametrize(
    ("flag", "size"), [(None, 2048), (100, 100), (4000, 4000), (1 << 20, 8192)]
)
def test_the_context_follows_the_flag_up_to_the_trained_size(tmp_path, flag, size):
    path = write_embedding_model(tmp_path / "m.gguf", "decoder", pooling="last", context=8192)
    assert plan_embedder(path, "m", ModelSettings(ctx_size=flag), ROOMY).context_size == size


def test_a_context_must_leave_room_for_a_text(encoder):
    with pytest.raises(ModelError, match="raise --ctx-size"):
        loaded(encoder, ctx_size=2)
    with loaded(encoder, ctx_size=3) as model:
        assert embed(model, [[CLS, UNK, SEP]]).shape == (1, WIDTH)


@pytest.mark.parametrize(
    ("cards", "ram", "gpu_layers", "device"),
    [
        ([GIB, 2 * GIB], GIB, None, "card 1"),
        ([GIB], GIB, 1, "card 0"),
        ([GIB], GIB, 0, "CPU, 1 thread"),
        ([MIB], GIB, None, "CPU, 1 thread"),
        ([], GIB, 99, "CPU, 1 thread"),
        ([MIB], GIB, 99, None),
        ([], MIB, None, None),
    ],
)
def test_it_goes_wholly_on_one_device(encoder, cards, ram, gpu_layers, device):
    machine = Machine(ram, tuple(Gpu(i, f"card {i}", free) for i, free in enumerate(cards)))
    settings = ModelSettings(gpu_layers=gpu_layers, threads=1)
    info = plan_embedder(encoder, "m", settings, machine)
    assert (info and info.device) == device
    if info:
        assert (info.context_size, bool(info.memory.gpu)) == (128, device.startswith("card"))
    else:
        with pytest.raises(
            ModelError, match=f"too little memory .* {'on card' if cards else 'of RAM'}"
        ):
            load_embedder(encoder, "m", settings, machine)


@pytest.mark.parametrize("gpu_layers", [None, 99])
def test_a_card_that_runs_out_gives_way_to_the_cpu_unless_it_is_demanded(
    encoder, monkeypatch, gpu_layers
):
    def load_weights(path, planner, plan):
        if plan.gpu_names:
            raise OutOfMemoryError("the card is full")
        return fitting.load_weights(path, planner, plan)

    monkeypatch.setattr("proxy.drivers.llama.embedding.loading.load_weights", load_weights)
    machine = Machine(GIB, (Gpu(0, "card", 8 * GIB),))
    settings = ModelSettings(gpu_layers=gpu_layers, threads=1)
    if gpu_layers:
        with pytest.raises(OutOfMemoryError, match="the card is full"):
            load_embedder(encoder, "m", settings, machine)
    else:
        with closing(load_embedder(encoder, "m", settings, machine)) as embedder:
            assert embedder.info.device == "CPU, 1 thread"


def test_the_plan_describes_what_is_loaded(encoder, embedder):
    info = plan_embedder(encoder, "tiny", ModelSettings(threads=1), ROOMY)
    assert info == embedder.info
    assert (info.file.width, info.file.architecture) == (WIDTH, "bert")
    assert info.memory.ram > info.file.size > 0


def test_fit_shows_the_plan(encoder, command):
    status, text = command("fit", encoder, "--gpu-memory", "0", "--ctx-size", "64")
    assert status == 0 and "embedding, 64 dimensions, mean pooling" in text
    assert "--ctx-size allows texts of up to 128 tokens" in text
    plan = json.loads(command("fit", encoder, "--gpu-memory", "8", "--json")[1])
    assert (plan["context"], plan["layers"], plan["gpu_layers"]) == (128, 2, 2)
    assert plan["gpu_bytes"] > 0


def test_what_needs_a_chat_model_says_so(encoder, tiny, command):
    with pytest.raises(ModelError, match="is an embedding model"):
        load_engine(encoder, "m", ModelSettings())
    for arguments in (["formats", "--learn", encoder], ["fit", tiny, "--draft-model", encoder]):
        status, text = command(*arguments)
        assert status == 1 and "is an embedding model" in text


@pytest.mark.real_model
def test_minilm_finds_the_text_that_answers_a_question():
    if not (path := next(ROOT.glob(".models/minilm/*.gguf"), None)):
        pytest.skip("run `make test-models` first")
    texts = [
        "How do I bake bread?",
        "Knead the dough and put it in the oven.",
        "Stocks fell today.",
    ]
    with loaded(path) as model:
        assert model.tokenize("Hello, world!").tolist() == [101, 7592, 1010, 2088, 999, 102]
        vectors = embed(model, map(model.tokenize, texts))
    question, answer, other = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert question @ answer > 0.4 > 0.15 > question @ other
