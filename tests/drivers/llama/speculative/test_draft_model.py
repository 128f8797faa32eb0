"""Drafts from a second model or an MTP head. Their cost is tested on a simulated clock."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.drivers import Job, Piece
from proxy.drivers.llama import binding
from proxy.drivers.llama.loading import load_engine
from proxy.drivers.llama.speculative import draft_model
from proxy.drivers.llama.speculative.draft_model import LEAD_IN, DraftContext, DraftModel
from tests.drivers.llama.fake import WORDS, FakeBackend
from tests.drivers.llama.headed import write_headed
from tests.drivers.llama.rig import FAKES, on, text
from tests.tiny import KINDS, write_model

TOKENS = len(WORDS.pieces)
ALPHABET = list(b"abcdefghijklmnopqrstuvwxyz")


@pytest.fixture(autouse=True)
def no_prompt_lookup(monkeypatch):
    monkeypatch.setattr(
        "proxy.drivers.llama.speculative.text.Drafter._look_up", lambda *_, **__: None
    )


def attach(rig, backend, *, head=False, tokens=TOKENS):
    if head:
        rig.backend.keep_hidden_states()
    context = DraftContext(backend, tokens, rig.backend if head else None)
    context.calibrate(0)
    rig.batches.clear()
    rig.scheduler.proposers.append(DraftModel(context, rig.costs))


@on(*KINDS, "delta-net")
def test_a_draft_model_of_any_kind_changes_no_token(new_rig, caplog):
    rig = new_rig(drafting="full")
    with closing(binding.Context(rig.model, 1024, 1, 1)) as backend:
        attach(rig, backend, tokens=123)  # as far as the letters, so it drafts no stop token
        asked = [rig.start(text(0, 200), 30), rig.start(text(1, 20), 5)]
        rig.finish()
    for running in asked:
        rig.check(running)
    assert sum(feed.outputs > 1 for batch in rig.batches for feed in batch) > 2
    assert not caplog.text


@on(*FAKES)
@pytest.mark.parametrize("can_truncate", [True, False])
def test_a_draft_model_that_equals_the_model_is_always_right(new_rig, can_truncate):
    rig = new_rig(drafting="full")
    attach(rig, FakeBackend(2048, 1, can_truncate))
    for seed in range(2):
        assert rig.ask(text(seed, 60), 1 + 4 * 14).passes == 1 + 4


def test_a_draft_model_reads_only_the_end_and_starts_again_when_it_is_full(new_rig, caplog):
    rig, backend = new_rig(drafting="full"), FakeBackend(600, 1)
    attach(rig, backend)
    rig.ask(text(0, 2000), 400)
    assert LEAD_IN <= backend.length(0) <= 600
    assert not caplog.text


def test_a_draft_model_never_sees_a_token_that_it_lacks(new_rig):
    rig, backend = new_rig(drafting="full"), FakeBackend(2048, 1)
    attach(rig, backend, tokens=256)
    rig.ask([257, *text(0, 30)], 20)
    assert max(token for _, token in backend.cells[0]) < 256


def test_a_draft_model_that_fails_is_dropped_and_fails_no_request(new_rig, caplog):
    rig, backend = new_rig(drafting="full"), FakeBackend(2048, 1)
    attach(rig, backend)
    backend.size, backend.decode = 2048, lambda feeds: 1 / 0
    assert [rig.ask(text(seed, 30), 20).passes for seed in range(2)] == [20, 20]
    assert caplog.text.count("the draft model failed") == 1


@on("delta-net")
def test_a_head_changes_no_token(new_rig, caplog):
    rig = new_rig(drafting="full")
    with closing(binding.Context(rig.model, 1024, 1, 1, head=True)) as backend:
        attach(rig, backend, head=True)
        first = rig.ask(text(0, 100), 30)
        rig.ask(text(0, 100) + first.tokens + text(1, 9), 30)
        rig.ask(text(0, 100), 30)
    assert sum(feed.outputs > 1 for batch in rig.batches for feed in batch) > 40
    assert not caplog.text


def recite(path, folder, draft_file=None, **flags):
    """What a loaded engine makes of "a", and the passes that it takes."""

    async def ask():
        job = Job(ALPHABET[:1], Sampling(temperature=0), 46)
        return [
            o async for outputs in engine.generate(job) for o in outputs if isinstance(o, Piece)
        ]

    settings = ModelSettings(512, 1, 0, cache_dir=folder, cache_disk=0, **flags)
    with closing(load_engine(path, "model", settings, draft_file)) as engine:
        engine.scheduler.drafting = "full" if settings.draft else "off"
        pieces = asyncio.run(ask())
    assert [piece.token for piece in pieces] == (ALPHABET * 2)[1:47]
    return pieces[-1].passes


@pytest.mark.parametrize("head", ["head-reads-state", "head-reads-token"])
def test_a_models_own_head_is_found_and_gets_the_right_inputs(tmp_path, head):
    assert recite(write_headed(tmp_path / "model.gguf", head), tmp_path) == 1 + 3


def test_without_drafts_a_head_is_not_even_laid_out(tmp_path, monkeypatch):
    monkeypatch.delattr("proxy.drivers.llama.binding.measuring._own_head")
    assert (
        recite(write_headed(tmp_path / "m.gguf", "head-reads-state"), tmp_path, draft=False) == 46
    )


def test_a_head_or_a_model_in_a_file_of_its_own_drafts(tmp_path):
    kind = "head-reads-state"
    bare = write_headed(tmp_path / "bare.gguf", kind, head=False)
    assert recite(bare, tmp_path) == 46
    assert recite(bare, tmp_path, write_headed(tmp_path / "mtp.gguf", kind, trunk=False)) == 1 + 3
    assert recite(bare, tmp_path, bare) == 1 + 3
    assert recite(bare, tmp_path, write_model(tmp_path / "unrelated.gguf")) > 30


class Machine:
    """A rig and a draft model whose passes move a simulated clock. A plain pass takes one second.

    `token` is what a further token adds to a pass, and `share` is the draft model's size.
    """

    def __init__(self, rig, monkeypatch, token, share):
        self.rig, self.now, self.draft_tokens, self.right = rig, 0.0, 0, True
        monkeypatch.setattr(draft_model, "perf_counter", lambda: self.now)
        clock = SimpleNamespace(perf_counter=lambda: self.now)
        monkeypatch.setattr("proxy.drivers.llama.scheduler.time", clock)
        rig.costs.set_ratios({1: 1, 16: 1 + 15 * token})
        backend = FakeBackend(2048, 1)
        decode, draft = rig.backend.decode, backend.decode

        def timed(feeds):
            self.now += 1 + token * (len(feeds[0].tokens) - 1)
            return decode(feeds)

        def timed_draft(feeds):
            self.now += share * (1 + token * (len(feeds[0].tokens) - 1))
            self.draft_tokens += len(feeds[0].tokens)
            return [[row if self.right else -row for row in rows] for rows in draft(feeds)]

        rig.backend.decode, backend.decode = timed, timed_draft
        attach(rig, backend)
        self.draft_tokens = 0

    def speedup(self, seeds, prompt=40, count=200):
        """Of decoding, against one pass for each token."""
        seconds = 0.0
        for seed in seeds:
            before, running = self.draft_tokens, self.rig.start(text(seed, prompt), count)
            while not running.pieces:
                self.rig.scheduler.step()
            assert self.draft_tokens == before  # nothing held up the first token
            start = self.now
            self.rig.finish()
            self.rig.check(running)
            seconds += self.now - start
        return len(seeds) * (count - 1) / seconds


GPU, CPU = (0.02, 0.1), (0.4, 0.08)


@pytest.fixture
def machine(new_rig, monkeypatch):
    return lambda speeds: Machine(new_rig(drafting="measured"), monkeypatch, *speeds)


@pytest.mark.parametrize(("speeds", "least"), [(GPU, 3), (CPU, 1.3)])
def test_a_good_draft_model_proves_itself_and_is_used(machine, speeds, least):
    simulated = machine(speeds)
    assert simulated.speedup(range(1)) > 1.1
    assert simulated.speedup(range(1, 4)) > least


@pytest.mark.parametrize("speeds", [GPU, CPU])
@pytest.mark.parametrize(("prompt", "count"), [(40, 150), (600, 60), (40, 20)])
def test_a_useless_draft_model_costs_only_its_allowance(machine, speeds, prompt, count):
    simulated = machine(speeds)
    simulated.right = False
    assert simulated.speedup(range(5), prompt, count) > 0.97
    assert simulated.speedup(range(5, 10), prompt, count) > 0.98


def test_a_draft_model_that_could_never_pay_reads_nothing(machine):
    simulated = machine((0.6, 0.3))
    assert simulated.speedup(range(4)) == pytest.approx(1)
    assert simulated.draft_tokens == 0


def test_a_draft_model_is_put_aside_when_it_stops_being_right_and_taken_up_again(machine):
    simulated = machine(GPU)
    assert simulated.speedup(range(3)) > 2
    simulated.right = False
    assert simulated.speedup(range(3, 6)) > 0.9
    assert simulated.speedup(range(6, 9)) > 0.98
    simulated.right = True
    assert simulated.speedup(range(9, 15)) > 1.5
