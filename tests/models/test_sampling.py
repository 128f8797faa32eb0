"""Where a model's sampling comes from."""

import logging
from dataclasses import replace

import gguf
import pytest
from fastapi.testclient import TestClient

from proxy.api.app import create_app
from proxy.core.request import Message, Request, Sampling
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.drivers import ModelFile
from proxy.runtime.model import LoadedModel
from proxy.runtime.opening import load_model
from proxy.runtime.spec import fetch_spec
from tests.scripted import ScriptedDriver
from tests.tiny import write_model

HI = Request((Message("user", "hi"),))
OURS, THINKING, PLAIN = (0.8, 0.95, 40, 0.05), (0.6, 0.95, 20, 0), (0.7, 0.8, 20, 0)


def model_of(architecture, name, header=None, **settings):
    driver = ScriptedDriver("Hi")
    file, sampling = ModelFile(architecture=architecture), header or Sampling()
    driver.info = replace(driver.info, file=file, own_name=name, sampling=sampling)
    return LoadedModel(driver, ModelSettings(**settings))


def used(model, **fields):
    sampling = model.prepare(replace(HI, **fields)).request.sampling
    return sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p


@pytest.mark.parametrize(
    ("architecture", "name", "expected"),
    [
        ("qwen3", "Qwen3 4B Instruct Awq", THINKING),  # the default model
        ("qwen3", "Qwen3-4B-Instruct-2507", PLAIN),
        ("qwen3moe", "Qwen3 30B A3B Thinking 2507", THINKING),
        ("qwen3moe", "Qwen3-Coder-30B-A3B-Instruct", PLAIN),
        ("qwen35", "Qwen3.5-9B", THINKING),
        ("qwen35moe", "Qwen_Qwen3.6 35B A3B", (1, 0.95, 20, 0)),
        ("qwen2", "qwen2.5-coder-7b-instruct", PLAIN),
        ("qwen2", "DeepSeek R1 Distill Qwen 7B", (0.6, 0.95, 100, 0)),
        ("qwen3", "Deepseek-R1-0528-Qwen3-8B", (0.6, 0.95, 100, 0)),
        ("gpt-oss", "", (1, 1, 100, 0)),
        ("gemma3", "Gemma 3 4b It", (1, 0.95, 64, 0)),
        ("llama", "Meta Llama 3.1 8B Instruct", (0.6, 0.9, 100, 0)),
        ("llama", "Mistral-Small-3.2-24B-Instruct-2506", (0.15, 1, 100, 0)),
        ("llama", "Hermes 3 Llama 3.1 8B", OURS),
        ("llama", "Qwen3 4B", OURS),
        ("qwen3", "", OURS),
    ],
)
def test_a_family_is_known_by_its_header(architecture, name, expected):
    assert used(model_of(architecture, name)) == expected


@pytest.mark.parametrize("header", [None, Sampling(0.6, 0.95, 20)])
def test_the_values_follow_the_thinking_switch(header):
    model = model_of("qwen3", "Qwen3 4B", header)
    assert used(model, thinking=True) == THINKING
    assert used(model, thinking=False) == PLAIN
    assert used(model, template_kwargs={"enable_thinking": False}) == PLAIN
    quiet = model_of("qwen3", "Qwen3 4B", header, thinking=False)
    assert (used(quiet), used(quiet, thinking=True)) == (PLAIN, THINKING)
    assert quiet.card.sampling.temperature == 0.7


def test_values_that_someone_chose_beat_the_familys():
    tuned = model_of("qwen3", "Qwen3 4B Tuned", Sampling(temperature=0.3))
    assert used(tuned) == used(tuned, thinking=False) == (0.3, 0.95, 20, 0)
    flagged = model_of("qwen3", "Qwen3 4B", sampling=Sampling(top_p=0.5))
    assert used(flagged, thinking=False, sampling=Sampling(top_k=3)) == (0.7, 0.5, 3, 0)


def test_the_log_and_props_give_each_value_with_its_source(tmp_path, monkeypatch, caplog):
    def add(writer, template, add=gguf.GGUFWriter.add_chat_template):
        add(writer, template)
        writer.add_name("Llama 3.2 1B Instruct")
        writer.add_float32("general.sampling.min_p", 7)

    monkeypatch.setattr(gguf.GGUFWriter, "add_chat_template", add)
    path = write_model(tmp_path / "m.gguf", temperature=0.3)
    settings = ModelSettings(ctx_size=256, cache_dir=tmp_path, threads=1, sampling=Sampling(seed=1))
    caplog.set_level(logging.INFO, "proxy")
    with load_model(fetch_spec(str(path), settings)) as model:
        app = create_app(model, ServerSettings())
        props = TestClient(app, base_url="http://localhost").get("/props").json()
    params = props["default_generation_settings"]["params"]
    assert [params[name] for name in ("temperature", "top_p", "top_k", "min_p")] == [
        0.3,
        0.9,
        100,
        0,
    ]
    assert props["toolcall_proxy"]["sampling_sources"]["temperature"] == "the model's file"
    assert (
        "sampling seed 1 (flags); temperature 0.3 (the model's file); top_p 0.9 (recommended for "
        "Llama 3); min_p 0.0 (left off by the publisher); top_k 100"
    ) in caplog.text
