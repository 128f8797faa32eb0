import json
import re
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import pytest
from cachetools import cached

from proxy.drivers.llama import binding
from proxy.drivers.llama.fit.shape import GIB

SMALL_CARD = ("--gpu-memory", 8, "--ram", 32)
LAYERED = ("--expert-cache", "off")
COSTS = defaultdict(dict)


@pytest.fixture(autouse=True)
def each_layout_is_measured_once(monkeypatch):
    """The commands try the same layouts of the same files, and llama.cpp is slow to lay one out."""
    measure_model = binding.measure_model

    @contextmanager
    def remembering(path, *arguments, **options):
        with measure_model(path, *arguments, **options) as shape:
            yield replace(shape, context_cost=cached(COSTS[path])(shape.context_cost))

    monkeypatch.setattr(binding, "measure_model", remembering)


def test_json_has_the_plan_and_what_a_smaller_cache_would_gain(command, files):
    status, said = command("fit", files["Qwen3-30B-A3B"], *SMALL_CARD, "--json", *LAYERED)
    plan = json.loads(said)
    assert (status, plan["context"], plan["layers"], plan["gpu_layers"]) == (0, 32768, 48, 48)
    assert plan["gpu_bytes"] == sum(
        plan["gpus"][0][part] for part in ("weights", "state", "buffers")
    )
    assert 19 * GIB < plan["gpu_bytes"] + plan["ram_bytes"] < 22 * GIB
    assert plan["alternatives"]["--cache-type q8_0"]["cpu_moe_layers"] < plan["cpu_moe_layers"]


def test_the_text_says_what_was_chosen_and_why(command, files):
    said = command("fit", files["gpt-oss-20b"], "--gpu-memory", "12", "--ram", "15.5", *LAYERED)[1]
    assert "context  32768 tokens" in said
    assert re.search(r"why +the experts of \d layers stay in RAM", said)
    assert "--cache-type q8_0 would give" in said
    assert "device   CPU" in command("fit", files["gpt-oss-20b"], "--gpu-memory", 0, "--ram", 32)[1]


def test_a_draft_model_is_counted_and_a_refusal_names_it(command, files):
    model, draft = files["Qwen3-30B-A3B"], ("--draft-model", files["Qwen3-8B"])
    card = ("--gpu-memory", 16, "--ram", 32, *LAYERED, "--json")
    alone, both = (json.loads(command("fit", model, *card, *flags)[1]) for flags in ((), draft))
    assert (alone["draft_bytes"], round(both["draft_bytes"] / GIB)) == (0, 5)
    assert both["cpu_moe_layers"] > alone["cpu_moe_layers"] + 10
    assert "drafts   Qwen3-8B.gguf takes 4." in command("fit", model, *card[:-1], *draft)[1]
    status, said = command("fit", model, "--gpu-memory", 0, "--ram", 19, *draft)
    assert (status, "no --draft-model" in said) == (1, True)


def test_the_text_says_what_snapshots_take(command, files):
    def said(*flags):
        return command("fit", files["Qwen3.5-9B"], "--ram", 32, "--gpu-memory", *flags)[1]

    assert "rollback snapshots take 1.2 GiB (3 for each sequence)" in said(12)
    assert "no rollback snapshots" in said(6)
    assert "snapshots" not in said(12, "--no-draft")


@pytest.mark.parametrize(
    ("machine", "flags"),
    [
        (("--gpu-memory", 0, "--ram", 8), ("--ctx-size", 40000)),
        (("--gpu-memory", 4, "--ram", 32), ("--gpu-layers", 99)),
        (SMALL_CARD, ("--gpu-layers", 36, "--ctx-size", 32768)),
    ],
)
def test_each_flag_that_a_refusal_names_does_fit(command, files, machine, flags):
    status, said = command("fit", files["Qwen3-8B"], *machine, *flags)
    remedies = re.findall(r"(--[a-z-]+) (\w+)", said)
    assert (status, "too little memory" in said, said.count("\n")) == (1, True, 0)
    assert remedies
    for remedy in remedies:
        assert command("fit", files["Qwen3-8B"], *machine, *flags, *remedy)[0] == 0


def test_the_ram_that_a_refusal_names_does_fit(command, files):
    said = command("fit", files["Gemma 4 31B"], "--gpu-memory", 8, "--ram", 8)[1]
    more = float(re.search(r"([\d.]+) GiB more RAM, or a smaller model", said)[1])
    said = command("fit", files["Gemma 4 31B"], "--gpu-memory", 8, "--ram", 8.1 + more)[1]
    assert "context  32768 tokens" in said


@pytest.mark.parametrize(
    "flags",
    [
        ("--ram", "16GB"),
        ("--ram", "1,2"),
        ("--ram", "nan"),
        ("--gpu-memory", "-8"),
        ("--gpu-memory", "8", "--tensor-split", "0,1"),
    ],
)
def test_a_bad_size_is_refused_by_name(command, tiny, flags):
    status, said = command("fit", tiny, *flags)
    assert (status, flags[-2] in said) == (1, True)
