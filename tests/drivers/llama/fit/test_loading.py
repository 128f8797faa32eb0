"""A plan against what llama.cpp really allocates, and what happens when an allocation fails."""

import logging
from contextlib import closing

import pytest

from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings, Placement
from proxy.drivers import OutOfMemoryError
from proxy.drivers.llama import binding
from proxy.drivers.llama.fit import fitting
from proxy.drivers.llama.fit.shape import MIB
from proxy.drivers.llama.loading import load_engine
from tests.drivers.llama.fit.allocated import planned_and_allocated
from tests.drivers.llama.headed import write_headed
from tests.shapes import qwen3, write_sparse
from tests.tiny import KINDS, write_model

FLAGS = [{}, {"ctx_size": 300, "parallel": 32}, {"ctx_size": 65536, "cache_type": "q8_0"}]


@pytest.mark.parametrize("flags", FLAGS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_plan_is_what_is_allocated(tmp_path, kind, flags):
    write_model(tmp_path / "tiny.gguf", kind, split=20)
    path = min(tmp_path.iterdir())
    plan, allocated = planned_and_allocated(path, ModelSettings(gpu_layers=0, threads=1, **flags))
    assert plan.allocation.ram.total == pytest.approx(allocated["RAM"], rel=0.05)


@pytest.mark.parametrize("draft", ["own head", "head", "model"])
def test_what_drafts_is_planned_as_it_is_allocated(tmp_path, tiny, draft):
    path = write_headed(tmp_path / "model.gguf")
    file = {"head": write_headed(tmp_path / "mtp.gguf", trunk=False), "model": tiny}.get(draft)
    settings = ModelSettings(ctx_size=512, gpu_layers=0, threads=1)
    plan, allocated = planned_and_allocated(path, settings, file)
    assert plan.allocation.ram.total == pytest.approx(allocated["RAM"], rel=0.03)
    assert plan.draft.layout.head == (draft != "model")


@pytest.mark.parametrize(("extra", "kept"), [(0.01, True), (0.05, False)])
def test_snapshots_that_slow_every_pass_are_dropped(tmp_path, monkeypatch, caplog, extra, kept):
    now, decode = [0.0], binding.Context.decode

    def timed(context, feeds):
        now[0] += (1 + extra * bool(context.snapshots)) / 100
        return decode(context, feeds)

    monkeypatch.setattr(binding.Context, "decode", timed)
    monkeypatch.setattr("proxy.drivers.llama.fit.trials.perf_counter", lambda: now[0])
    path = write_model(tmp_path / "m.gguf", "hybrid")
    settings = ModelSettings(ctx_size=512, threads=1, gpu_layers=0)
    with (
        caplog.at_level(logging.INFO, "proxy"),
        closing(fitting.load_fitted(path, "model", settings)) as fitted,
    ):
        assert bool(fitted.context.snapshots) == kept
    assert ("snapshots slow each pass by 5%" in caplog.text) != kept


def test_a_real_models_plan_is_what_is_allocated(small):
    plan, allocated = planned_and_allocated(small, ModelSettings(gpu_layers=0, threads=1))
    assert plan.allocation.ram.total == pytest.approx(allocated["RAM"], rel=0.05)


def test_the_log_says_what_gave_way_and_what_would_help(tiny, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "available_memory", lambda: 16 * MIB)
    with (
        caplog.at_level(logging.INFO, "proxy"),
        closing(fitting.load_fitted(tiny, "tiny", ModelSettings(gpu_layers=0))) as fitted,
    ):
        assert 256 <= fitted.context.size < 8192
    assert "the context is cut to what fits, since with 8192 tokens it needs" in caplog.text
    assert "--cache-type q8_0 would give" in caplog.text


def test_a_refusal_names_the_model_and_not_its_file(tiny):
    with pytest.raises(ModelError, match="too little memory for qwen3:8b: "):
        fitting.load_fitted(tiny, "qwen3:8b", ModelSettings(gpu_layers=0, ctx_size=1 << 28))


def test_a_failed_allocation_is_planned_again_but_a_given_size_is_kept(tiny, monkeypatch, caplog):
    def limited(model, layout, *more):
        if layout.size > 5000:
            raise OutOfMemoryError("failed to allocate buffer for kv cache")
        return open_context(model, layout, *more)

    open_context = binding.open_context
    monkeypatch.setattr(binding, "open_context", limited)
    monkeypatch.setattr(fitting, "available_memory", lambda: 40 * MIB)
    with closing(fitting.load_fitted(tiny, "tiny", ModelSettings(gpu_layers=0))) as fitted:
        assert 2500 < fitted.context.size <= 5000
    assert "trying again with less" in caplog.text
    with pytest.raises(ModelError, match=r"failed to allocate .* lower --ctx-size"):
        fitting.load_fitted(tiny, "tiny", ModelSettings(gpu_layers=0, ctx_size=6000))


def test_a_split_mode_that_cannot_apply_warns_and_loads(tiny, monkeypatch, caplog):
    monkeypatch.setattr(binding, "find_gpus", list)
    with closing(
        fitting.load_fitted(tiny, "tiny", ModelSettings(placement=Placement("tensor")))
    ) as fitted:
        assert fitted.device.startswith("CPU")
    assert "finds no GPU" in caplog.text


def test_a_model_without_a_tokenizer_is_an_error_and_no_crash(tmp_path):
    path = write_sparse(tmp_path / "m.gguf", qwen3(1, 259, 256, 256, 2, 1))
    with pytest.raises(ModelError, match="has no tokenizer"):
        load_engine(path, "m", ModelSettings(ctx_size=256, cache_dir=tmp_path))
