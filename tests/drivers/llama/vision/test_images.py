"""Images in the engine, on tiny weights of each kind of state. `SeeingRig.check` has the reference."""

import os
import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import pytest

from proxy.core.errors import ImageError, ModelError
from proxy.core.settings import ModelSettings
from proxy.drivers import Prefetch
from proxy.drivers.llama import binding
from proxy.drivers.llama.cache.prefetch import Prefetcher
from proxy.drivers.llama.speculative.draft_model import DraftContext, DraftModel
from proxy.drivers.llama.vision.image_tokens import chunks_in
from proxy.runtime.opening import load_model
from proxy.runtime.spec import fetch_spec
from tests.api.conversations import File, send
from tests.drivers.llama.rig import AtOnce, on
from tests.drivers.llama.seeing import BATCH_SIZE, SeeingRig
from tests.serving import owners_client
from tests.tiny import write_model
from tests.tiny_vision import SEEING, noise, write_projector, write_seeing_model

SEEDS = int(os.environ.get("TRAFFIC_SEEDS", "0"))
OPENING = "<|im_start|>system\nYou describe pictures.<|im_end|><|im_start|>user\n"
QUESTION = "What is this?<|im_end|><|im_start|>assistant\n"
AGAIN = "<|im_end|><|im_start|>user\nAre you sure?<|im_end|><|im_start|>assistant\n"


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def load(kind):
            path, projector = write_seeing_model(tmp_path_factory.mktemp("seeing"), kind, window=96)
            return stack.enter_context(closing(binding.Model(path, 0, with_head=True))), projector

        yield load


@pytest.fixture
def new_rig(kind, seeing_model):
    """Unless a test says otherwise, no encoding is kept, so only the prompt cache can spare one."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            closing(SeeingRig(*seeing_model(kind), **{"encoded": 0} | options))
        )


def chunks(image):
    return len(chunks_in(image.tokens))


def embeddings_evaluated(rig):
    return sum(len(feed.tokens) for batch in rig.batches for feed in batch if feed.image)


@on(*SEEING)
def test_the_logits_are_those_of_libmtmds_own_evaluation(new_rig):
    rig = new_rig()
    wide, tall = rig.image(0, 200, 80), rig.image(1, 24, 56)
    rig.ask([OPENING, wide, "and", tall, wide, QUESTION], 6)
    rig.check_nothing_leaks()


@on("attention", "sliding-window", "m-rope")
def test_an_image_of_any_shape_is_seen(new_rig):
    rig = new_rig()
    for long, short in [(1, 1), (32, 1), (33, 1), (64, 1), (200, 1), (600, 3)]:
        for width, height in [(long, short), (short, long)]:
            rig.ask([OPENING, rig.image(0, width, height), QUESTION], 1)


@on("m-rope", "m-rope-hybrid")
def test_under_m_rope_an_image_takes_the_positions_of_its_longer_side(new_rig):
    rig = new_rig()
    running = rig.ask([OPENING, rig.image(0, 200, 80), QUESTION], 1)
    assert embeddings_evaluated(rig) == 25 * 10 > BATCH_SIZE
    assert rig.backend.length(0) == len(running.generation.job.tokens) - 25 * 10 + 25


@on("sliding-window")
def test_a_large_image_without_causal_attention_is_scaled_to_one_pass(new_rig):
    rig = new_rig()
    rig.ask([OPENING, rig.image(0, 400, 400), QUESTION])
    (feed,) = (feed for batch in rig.batches for feed in batch if feed.image)
    assert not feed.image.causal and BATCH_SIZE // 2 < len(feed.tokens) <= BATCH_SIZE


@on(*SEEING)
@pytest.mark.parametrize("tier", ["context", "ram", "disk"])
def test_the_next_turn_evaluates_only_its_new_tokens(new_rig, tier, tmp_path):
    options = {"sequences": 1, "disk": tmp_path if tier == "disk" else None}
    rig = new_rig(**options)
    parts = [OPENING, rig.image(0), QUESTION]
    parts.append(rig.ask(parts).tokens)
    if tier == "ram":
        rig.ask(["Something else entirely."])
    elif tier == "disk":
        rig.cache.close()
        rig = new_rig(**options)
    encodings = rig.projector.encodings
    assert rig.ask([*parts, AGAIN]).cached == len(rig.tokens(parts)) - 1
    assert rig.projector.encodings == encodings


@on(*SEEING)
def test_two_images_of_one_size_share_only_the_text_before_them(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path, encoded=1 << 24)
    first, second = rig.image(0), rig.image(1)
    before = len(rig.tokens([OPENING])) + chunks_in(first.tokens)[0].start
    one = rig.ask([OPENING, first, QUESTION])
    rig.cache.close()
    for asked in (rig, new_rig(disk=tmp_path)):
        other = asked.ask([OPENING, second, QUESTION])
        assert other.cached <= before
        assert other.pieces[0].alternatives != one.pieces[0].alternatives


@on("attention")
def test_a_state_on_disk_is_not_taken_for_that_of_another_projector(new_rig, tmp_path):
    for key in ("one", "other"):
        rig = new_rig(disk=tmp_path, projector_key=key)
        image = rig.image(0)
        rig.ask([OPENING, image, QUESTION])
        rig.cache.close()
        assert rig.projector.encodings == chunks(image)


@on(*SEEING)
def test_another_question_about_an_image_does_not_evaluate_it_again(new_rig):
    rig = new_rig()
    image = rig.image(0)
    for question in (QUESTION, "Count the dots. " + QUESTION):
        rig.ask([OPENING, image, question])
    assert embeddings_evaluated(rig) == sum(token < 0 for token in image.tokens)


@on(*SEEING)
def test_an_image_after_other_text_is_evaluated_but_not_encoded_again(new_rig):
    rig = new_rig(encoded=1 << 24)
    image = rig.image(0)
    for opening in (OPENING, "Today is Monday. " + OPENING):
        rig.ask([opening, image, QUESTION])
    assert rig.projector.encodings == chunks(image)


@on(*SEEING)
def test_requests_that_arrive_together_encode_their_image_once(new_rig):
    rig = new_rig(parallel=3)
    image = rig.image(0)
    asked = [rig.start([OPENING, image, f"{number}. {QUESTION}"]) for number in range(3)]
    rig.finish()
    for running in asked:
        rig.check(running)
    assert rig.projector.encodings == chunks(image)


@on("attention", "m-rope", "m-rope-hybrid")
def test_a_request_that_was_cancelled_within_an_image_is_taken_up_there(new_rig):
    rig = new_rig(encoded=1 << 24)
    image = rig.image(0, 200, 80)
    running = rig.start([OPENING, image, QUESTION])
    while not embeddings_evaluated(rig):
        rig.scheduler.step()
    running.generation.cancelled = True
    rig.finish()
    total = sum(token < 0 for token in image.tokens)
    assert embeddings_evaluated(rig) < total
    rig.ask([OPENING, image, QUESTION])
    assert embeddings_evaluated(rig) == total


@on("attention", "m-rope-hybrid")
def test_another_stream_gets_a_token_between_any_two_encodings_or_passes_of_an_image(new_rig):
    rig = new_rig()
    stream = rig.start([OPENING, QUESTION], 100)
    while not stream.tokens:
        rig.scheduler.step()
    seeing = rig.start(["Look: ", rig.image(0, 200, 80), rig.image(1), QUESTION], 1)
    while not seeing.tokens:
        before = (len(stream.generation.tokens), rig.projector.encodings, len(rig.batches))
        rig.scheduler.step()
        passes = sum(bool(batch[0].image) for batch in rig.batches[before[2] :])
        work = rig.projector.encodings - before[1] + passes
        assert len(stream.generation.tokens) > before[0] and work <= 1
        if work:  # the client has its token before the engine turns to the image
            assert not stream.generation.outputs
    rig.finish()
    rig.check(stream)
    rig.check(seeing)


@on(*SEEING)
@pytest.mark.parametrize("snapshots", [0, 3])
def test_drafts_that_are_rejected_after_an_image_change_nothing(new_rig, snapshots, monkeypatch):
    monkeypatch.setattr(
        "proxy.drivers.llama.speculative.text.Drafter._look_up", lambda *_, **__: None
    )
    rig = new_rig(drafting="full", snapshots=snapshots)
    head = rig.model.head_layers > 0
    with closing(binding.Context(rig.model, 1024, 1, 1, head=head)) as backend:
        if head:
            rig.backend.keep_hidden_states()
        context = DraftContext(backend, 123, rig.backend if head else None)
        context.calibrate(0)
        rig.scheduler.proposers.append(DraftModel(context, rig.costs))
        rig.ask([OPENING, rig.image(0), QUESTION], 20)
    assert any(feed.outputs > 1 for batch in rig.batches for feed in batch)
    rig.check_nothing_leaks()


@on(*SEEING)
def test_going_back_into_an_answer_leaves_the_image_as_it_is(new_rig):
    rig = new_rig()
    image = rig.image(0)
    parts = [OPENING, image, QUESTION]
    answer = rig.ask(parts, 20).tokens
    assert rig.ask([*parts, answer[:5], "!"]).cached >= len(rig.tokens(parts))
    assert rig.projector.encodings == chunks(image)


@on(*SEEING)
def test_a_prompt_with_an_image_is_prefetched(new_rig):
    rig = new_rig(encoded=1 << 24)
    image = rig.image(0)
    first = [OPENING, "Some reasoning that will be dropped.", image, QUESTION]
    following = [OPENING, image, QUESTION, "An answer."]
    prompt, answer = rig.tokens(first), rig.ask(first).tokens
    prefetcher = Prefetcher(
        rig.backend, rig.cache, rig.costs, rig.words.stops, AtOnce(), rig.vision
    )
    prefetcher.add(Prefetch(prompt + answer, len(prompt), True, lambda: rig.job(following, 0)))
    while prefetcher.step():
        pass
    assert rig.ask([*following, AGAIN]).cached == len(rig.tokens(following))
    assert rig.projector.encodings == chunks(image)


@on("attention")
def test_an_image_that_cannot_be_encoded_fails_only_its_own_request(new_rig):
    rig = new_rig()
    broken = rig.start([OPENING, replace(rig.image(0), data=b"no image"), QUESTION])
    sound = rig.start([OPENING, rig.image(1), QUESTION])
    rig.finish()
    assert isinstance(broken.error, ImageError)
    rig.check(sound)
    rig.check_nothing_leaks()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"kind": "tiled"}, "needs a token that the model does not have"), ({"width": 32}, "n_embd")],
)
def test_the_projector_of_another_model_is_refused(tmp_path, options, cause):
    path = write_model(tmp_path / "tiny.gguf")
    projector = write_projector(tmp_path / "mmproj.gguf", **options)
    with closing(binding.Model(path, 0)) as model, pytest.raises(ModelError, match=cause):
        binding.Projector(projector, model, 1, 512)


@on(*SEEING)
@pytest.mark.parametrize("seed", range(SEEDS or 1))
def test_any_traffic_in_a_small_context_gives_the_cold_answers(new_rig, seed, tmp_path):
    rng = random.Random(seed)
    rig = new_rig(
        parallel=3,
        drafting="full",
        size=1024,
        sequences=rng.choice([3, 4]),
        memory=rng.choice([1 << 26, 1 << 20, 0]),
        disk=rng.choice([tmp_path, None]),
        encoded=rng.choice([0, 1 << 24]),
    )
    images = [rig.image(0), rig.image(1), rig.image(2, 160, 80)]
    known, asked = [[OPENING]], []
    for number in range(24 if SEEDS else 10):
        base = rng.choice(known)
        parts = [*base[: rng.randint(1, len(base))], rng.choice(images), f"{number % 3} {QUESTION}"]
        if len(rig.tokens(parts)) > 800:
            continue
        asked.append(rig.start(parts, rng.choice([1, 5, 40])))
        for _ in range(rng.choice([0, 2, 5, 25])):
            rig.scheduler.step()
        earlier = rng.choice(asked)
        known.append([*earlier.parts, earlier.tokens])
        rng.choice(asked[-4:]).generation.cancelled |= rng.random() < 0.2
        rig.rest()
    rig.finish()
    for running in asked:
        rig.check(running)
    assert any(running.cached > len(OPENING) for running in asked if running.outputs)


@on("attention", "sliding-window", "m-rope")
def test_most_projectors_do_not_number_images(new_rig):
    assert not new_rig().projector.numbers_images


def test_a_projector_that_numbers_images_is_given_each_ones_number(tmp_path, monkeypatch):
    def decode(context, feeds, original=binding.Context.decode):
        numbers.extend(int(feed.image.positions[1:-1, 3].max()) for feed in feeds if feed.image)
        return original(context, feeds)

    numbers, shot = [], File(noise(0))
    write_model(model := tmp_path / "tiny.gguf", m_rope=True)
    projector = write_projector(tmp_path / "mmproj.gguf", "numbering")
    settings = ModelSettings(ctx_size=2048, threads=1, cache_dir=tmp_path, mmproj=str(projector))
    with load_model(fetch_spec(str(model), replace(settings, max_tokens=1))) as loaded:
        monkeypatch.setattr(binding.Context, "decode", decode)
        turns = [("user", shot, shot), ("assistant", "Twins."), ("user", shot)]
        assert send(owners_client(loaded), "chat", *turns).status_code == 200
    assert list(dict.fromkeys(numbers)) == [0, 1, 2]
