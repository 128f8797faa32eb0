"""On every architecture of llama.cpp, reused state gives the logits of a cold run.

`make test-architectures` has llama.cpp's own tests generate a tiny model of each, and runs this.
"""

import os
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.drivers import Job
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.binding.library import listen_to_log
from proxy.drivers.llama.fit.shape import MIB, ContextLayout
from tests.drivers.llama.fake import WORDS
from tests.drivers.llama.rig import Rig, Running

pytestmark = pytest.mark.architectures
FOLDER = os.environ.get("ARCHITECTURES_DIR")
FILES = sorted(Path(FOLDER).glob("*.gguf")) if FOLDER else []
ROUNDING = 5e-7
"""The logits of a few of these models hardly depend on earlier tokens, so the last bit would count."""


def words(seed, size):
    return [*map(int, np.random.default_rng(seed).integers(3, 120, size))]


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def path(request):
    return request.param


@pytest.fixture
def model(path):
    try:
        model = binding.Model(path)
    except ModelError as error:
        pytest.skip(str(error))
    with closing(model):
        try:
            binding.Context(model, 256, 1, 1).close()
        except ModelError as error:
            pytest.skip(str(error))
        yield model


def cold(model, prompt):
    """Its passes end where the engine's did, since a few architectures depend on that alone."""
    ends = [end for end in (70, 100, 120, 150, 155, 160) if end < len(prompt)]
    with closing(binding.Context(model, 512, 1, 1)) as context:
        for start, end in pairwise([0, *ends, len(prompt)]):
            ((logits,),) = context.decode([Feed(0, start, prompt[start:end], 1)])
        return logits.copy()


def test_a_next_turn_a_branch_a_rewind_and_a_restore_equal_a_cold_run(model, tmp_path):
    system, first, second = words(0, 70), words(1, 50), words(2, 30)
    errors = {}

    def check(name, rig, prompt, cached):
        """The error is a share of what other tokens in the reused part would change."""
        job = Job(prompt, Sampling(temperature=0), 1, branch_points={70, 100})
        running = Running(job, banned=range(len(WORDS.pieces), model.tokens))
        running.generation.checkpoint_positions = {70, 100}
        rig.scheduler.waiting.append(running.generation)
        rig.finish()
        assert (running.error, running.cached) == (None, cached), name
        logits = next(s.logits[1] for s in rig.cache.slots if s.tokens.tolist() == prompt)
        expected, other = cold(model, prompt), cold(model, words(9, cached) + prompt[cached:])
        if cached:
            error = max(np.linalg.norm(logits - expected) - ROUNDING, 0)
            errors[name] = error / np.linalg.norm(other - expected)

    with ExitStack() as stack:

        def start():
            options = {"size": 512, "sequences": 3, "snapshots": 0, "span_size": 24}
            return stack.enter_context(closing(Rig(model, disk=tmp_path, **options)))

        rig = start()
        check("cold", rig, system + first, 0)
        rig.rest()
        check("next turn", rig, system + first + second, 120)
        check("branch", rig, system + words(3, 5), 70)
        check("rewind", rig, system + first[:30] + words(4, 5), 100)
        check("after the branches", rig, system + first + second + words(5, 5), 150)
        history = system + first + second + words(5, 5)
        while rig.cache.evict():
            pass
        check("from RAM", rig, history + words(6, 5), 155)
        rig.cache.close(short_ones=True)
        check("from disk", (rig := start()), history + words(6, 5) + words(7, 5), 160)
        check("branch from disk", rig, system + words(8, 5), 70)
    assert {name: error for name, error in errors.items() if not error < 0.01} == {}


def test_the_plan_counts_all_state(path, model):
    layout, log = ContextLayout(32768, 4, 512, "f16"), []
    with binding.measure_model(path, "model") as shape:
        planned = sum(shape.context_cost(layout).state)
    with listen_to_log(log.append):
        binding.open_context(model, layout, 1).close()
    buffers = (line for line in log if "buffer size" in line and line.endswith("MiB"))
    state = (
        line for line in buffers if not any(w in line for w in ("compute", "output", "rotation"))
    )
    allocated = sum(float(line.split()[-2]) for line in state) * MIB
    assert planned == pytest.approx(allocated, rel=0.002, abs=0.05 * MIB)
