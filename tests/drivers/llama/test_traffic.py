"""Seeded traffic with shared prefixes and cancellations, in a context that is too small for it.

`TRAFFIC_SEEDS=100 pytest tests/drivers/llama/test_traffic.py` is the long form.
"""

import os
import random

import pytest

from tests.drivers.llama.rig import FAKES, on, text
from tests.tiny import KINDS

SEEDS = int(os.environ.get("TRAFFIC_SEEDS", "0"))


def run_traffic(new_rig, seed, folder, requests):
    rng = random.Random(seed)
    parallel, size = rng.choice([1, 3, 3, 4, 8]), rng.choice([512, 768, 1024])
    sequences = parallel + rng.choice([0, 0, 1, 4])
    memory = rng.choice([0, 4000, 1 << 20, 1 << 26])
    rig = new_rig(
        parallel=parallel,
        drafting="full",
        size=size,
        sequences=sequences,
        batch_size=rng.choice([128, 128, 512, 4096]),
        max_outputs=rng.choice([sequences, 32]),
        memory=memory,
        disk=rng.choice([folder, None]),
    )
    known, asked = [text(0, size // 2), text(0, size // 2), text(1, 40)], []
    for number in range(requests):
        base, count = rng.choice(known), rng.choice([1, 5, 20, 20, 150])
        start = base[: rng.choice([len(base), len(base), rng.randint(1, len(base))])]
        ending = text(number + 2, rng.randint(1, 60)) if rng.random() < 0.8 else []
        asked.append(rig.start((start + ending)[: size - count], count))
        for _ in range(rng.choice([0, 0, 2, 25])):
            rig.scheduler.step()
        earlier = rng.choice(asked).generation
        known.append(earlier.tokens.tolist())
        rng.choice(asked[-4:]).generation.cancelled |= rng.random() < 0.2
        rig.rest()
        assert rig.store.ram_bytes <= memory
    rig.finish()
    rig.check_nothing_leaks()
    for running in asked:
        rig.check(running)


@on(*FAKES)
@pytest.mark.parametrize("seed", range(SEEDS or 6))
def test_any_traffic_gives_the_cold_answers_and_leaks_nothing(new_rig, seed, tmp_path):
    run_traffic(new_rig, seed, tmp_path, 60)


@on(*KINDS)
@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_traffic_on_real_weights_gives_the_cold_answers_and_leaks_nothing(new_rig, seed, tmp_path):
    run_traffic(new_rig, seed, tmp_path, 24 if SEEDS else 14)
