"""What real agents' runs wait for, on real templates and a model that computes nothing."""

import re
from contextlib import ExitStack, closing

import numpy as np
import pytest
from fastapi.testclient import TestClient

from proxy.api.app import create_app
from proxy.bench.replay.recording import RESTART, read_run
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.drivers import ModelInfo
from proxy.drivers.llama.cache.disk import DiskStore
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.runtime.model import LoadedModel
from tests.common import FAMILIES, ROOT, TEMPLATES, needs_templates
from tests.drivers.llama.fake import FakeBackend
from tests.drivers.llama.rig import make_caching_pay
from tests.scripted import vocabulary
from tests.serving import eventually

FEW_TOKENS = 100
"""As many as a short message takes, with a token for almost every byte."""


class CountingBackend(FakeBackend):
    """It keeps no state, so that long prompts cost nothing. The model always writes "x"."""

    def __init__(self, words, can_truncate):
        super().__init__(1 << 17, 8, can_truncate, batch_size=512)
        self._logits = np.eye(1, len(words.pieces), ord("x"), np.float32)[0]

    def decode(self, feeds):
        return [[self._logits] * feed.outputs for feed in feeds]

    def save_cells(self, sequence, positions):
        return self.buffer(0)

    def load_cells(self, sequence, state, positions):
        return True


def replay(client, template, folder, *, can_truncate, **settings):
    """For each request: what was recorded, its prompt's tokens, and those that it waited for."""
    source, family = (TEMPLATES / template).read_text(), FAMILIES[template]
    words = vocabulary(re.findall(r'<\|[\w"]+\|?>|<\w+\|>', source), family["stop"])
    settings = ModelSettings(format=family["family"], constrain=False, max_tokens=1, **settings)

    def start():
        backend = CountingBackend(words, can_truncate)
        info = ModelInfo("none", "CPU", backend.size, words, source, Sampling(temperature=0))
        options = EngineOptions(drafting="off", disk=DiskStore(folder, "key", 1 << 30))
        engine = stack.enter_context(closing(Engine(backend, info, Costs(), options)))
        make_caching_pay(engine)
        app = create_app(LoadedModel(engine, settings), ServerSettings())
        return engine, TestClient(app, base_url="http://localhost")

    rows = []
    with ExitStack() as stack:
        (engine, http), counted = start(), 0
        for recorded in read_run(ROOT / "tests" / "agent-runs" / f"{client}.jsonl"):
            if recorded.follows_user:
                eventually(lambda engine=engine: not engine.prefetch_progress()[1])
            if recorded.begins_phase and recorded.phase == RESTART:
                stack.close()
                (engine, http), counted = start(), 0
            limit = "max_output_tokens" if "input" in recorded.body else "max_tokens"
            assert http.post(recorded.path, json=recorded.body | {limit: 1}).status_code == 200
            totals = re.findall(
                r"_(?:prompt|cached)_tokens_total (\d.*)", http.get("/metrics").text
            )
            prompt, cached = np.array(totals, float) - counted
            counted = np.array(totals, float)
            rows.append((recorded, prompt, prompt - cached))
    return rows


@needs_templates
@pytest.mark.parametrize(
    ("client", "template", "can_truncate", "stable_prefix"),
    [
        ("opencode", "Qwen-Qwen3-0.6B.jinja", True, True),
        ("opencode", "Qwen3.5-4B.jinja", False, False),
        ("claude-code", "openai-gpt-oss-120b.jinja", False, True),
        ("claude-code", "Qwen3.5-4B.jinja", False, False),
        ("codex", "google-gemma-4-31B-it.jinja", False, False),
    ],
)
def test_a_person_waits_for_little_more_than_what_is_new(
    client, template, can_truncate, stable_prefix, tmp_path
):
    rows = replay(
        client, template, tmp_path, can_truncate=can_truncate, stable_prefix=stable_prefix
    )
    for phase in ("second-task", "after-restart"):
        assert next(waited for each, _, waited in rows if each.phase == phase) < FEW_TOKENS
    _, prompt, waited = [row for row in rows if row[0].phase == "other-folder"][-1]
    assert waited <= prompt * 0.2


@needs_templates
def test_kept_reasoning_needs_no_reading_ahead_although_the_client_drops_it(tmp_path):
    settings = {"keep_reasoning": True, "read_ahead": False}
    rows = replay("claude-code", "Qwen3.5-4B.jinja", tmp_path, can_truncate=False, **settings)
    for phase in ("second-task", "after-restart", "next-day"):
        assert next(waited for each, _, waited in rows if each.phase == phase) < 2 * FEW_TOKENS


@needs_templates
def test_a_reminder_costs_only_its_own_tokens(tmp_path):
    rows = replay("claude-code-reminders", "Qwen3.5-4B.jinja", tmp_path, can_truncate=False)
    assert sum(waited for *_, waited in rows) < rows[-1][1] + FEW_TOKENS
