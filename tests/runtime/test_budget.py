"""Whether a model has room beside others, by the plans of generated weights on imagined machines."""

import pytest

from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings
from proxy.drivers import MemoryUse
from proxy.drivers.llama.fit.shape import GIB, MIB, Gpu, Machine
from proxy.models.resolve import LocalModel
from proxy.runtime import budget
from proxy.runtime.spec import ModelSpec
from tests.tiny import write_model
from tests.tiny_embedding import write_embedding_model

CPU = Machine(8 * GIB)
CARD = Machine(8 * GIB, (Gpu(0, "card", 4 * GIB),))
SHARED = Machine(8 * GIB, (Gpu(0, "chip", 8 * GIB, integrated=True),))


def spec(path, **settings):
    return ModelSpec("model", ModelSettings(**settings), LocalModel("model", path))


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("room") / "long.gguf", context=1 << 17)


@pytest.fixture
def free(monkeypatch):
    return lambda machine: monkeypatch.setattr(budget, "free_memory", lambda _: machine)


def test_a_model_gets_more_than_an_agents_context_only_from_what_the_others_leave(long):
    others = (None, [], [MemoryUse(GIB)], [MemoryUse(8 * GIB)])
    sizes = [budget.plan_budget(spec(long), CPU, each).card.context_size for each in others]
    assert sizes == [32768, 65536, 65536, 32768]


@pytest.mark.parametrize(
    ("at_start", "now", "loaded", "short"),
    [
        (CPU, CPU, MemoryUse(GIB), None),
        (CPU, CPU, MemoryUse(int(7.7 * GIB)), "ram"),
        (CPU, Machine(64 * MIB), MemoryUse(MIB), "ram"),
        (CARD, CARD, MemoryUse(GIB, GIB), None),
        (CARD, CARD, MemoryUse(GIB, int(3.6 * GIB)), "gpu"),
        (CARD, Machine(8 * GIB, (Gpu(0, "card", 32 * MIB),)), MemoryUse(GIB, MIB), "gpu"),
        (CARD, CARD, MemoryUse(int(7.75 * GIB), GIB), "ram"),
        (CARD, CARD, MemoryUse(8 * GIB, 4 * GIB), "ram"),
        (SHARED, SHARED, MemoryUse(GIB, GIB), None),
        (SHARED, SHARED, MemoryUse(4 * GIB, 4 * GIB), "ram"),
    ],
)
def test_less_context_or_fewer_layers_on_the_gpu_is_no_room(
    long, free, at_start, now, loaded, short
):
    free(now)
    assert (
        budget.missing_memory(spec(long), budget.plan_budget(spec(long), at_start, None), [loaded])
        == short
    )


def test_a_model_on_the_cpu_needs_no_room_on_the_gpu(long, free, tmp_path):
    free(CARD)
    full, embedder = [MemoryUse(GIB, 4 * GIB)], write_embedding_model(tmp_path / "embedder.gguf")
    for model, short in [
        (spec(long, gpu_layers=0), None),
        (spec(embedder), None),
        (spec(embedder, gpu_layers=-1), "gpu"),
    ]:
        assert budget.missing_memory(model, budget.plan_budget(model, CARD, None), full) == short


def test_a_load_keeps_the_listed_context_and_spares_the_room_of_unloaded_models(long, free):
    free(CPU)
    planned = budget.plan_budget(spec(long), CPU, None)
    limited, spared = budget.apply_budget(spec(long), planned, [], [MemoryUse(4 * GIB)])
    assert (limited.settings.ctx_limit, spared.ram < 4 * GIB) == (32768, True)
    crowded, all_of_it = budget.apply_budget(spec(long), planned, [], [MemoryUse(8 * GIB)])
    assert all_of_it == CPU
    assert (limited.settings.takes_turns, crowded.settings.takes_turns) == (False, True)


def test_a_model_that_could_never_fit_gets_no_budget(long):
    with pytest.raises(ModelError, match="too little memory for model"):
        budget.plan_budget(spec(long, ctx_size=1 << 24), CPU, None)
