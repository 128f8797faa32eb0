"""llama-server's `timings` and `prompt_progress`."""

import pytest

from proxy.drivers import JobProgress, Started
from tests.serving import HELLO, Served, frames

BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello, and good morning."},
    "/v1/responses": {"input": HELLO},
}
each_route = pytest.mark.parametrize("path", BODIES)


def prefilling(script="One two"):
    """A server whose driver finds 4 tokens cached, and prefills the rest in two chunks."""
    served = Served(script)
    generate = served.driver.generate

    async def in_chunks(job):
        async for outputs in generate(job):
            if isinstance(outputs[0], Started):
                yield [Started(4, 4)]
                outputs = [JobProgress(None), JobProgress(9)]
            yield outputs

    served.driver.generate = in_chunks
    return served


def stream(served, path, **fields):
    return frames(served.post(path, json=BODIES[path] | {"stream": True} | fields))


@each_route
def test_timings_come_with_the_answer_and_at_the_end_of_its_stream(path):
    served = prefilling()
    whole = served.post(path, json=BODIES[path]).json()
    *earlier, last = stream(served, path)
    assert not any("timings" in each or "prompt_progress" in each for each in earlier)
    prompt = len(served.driver.jobs[0].tokens)
    for timings in (whole["timings"], last["timings"]):
        counts = [timings[f"{name}_n"] for name in ("cache", "prompt", "predicted")]
        assert counts == [4, prompt - 4, whole["usage"]["total_tokens"] - prompt]
        for name, tokens in (("prompt", counts[1]), ("predicted", counts[2] - 1)):
            milliseconds = timings[f"{name}_ms"]
            assert timings[f"{name}_per_second"] == pytest.approx(1000 * tokens / milliseconds)
            assert timings[f"{name}_per_token_ms"] == pytest.approx(milliseconds / tokens)


@each_route
def test_progress_is_reported_before_the_first_text(path):
    served = prefilling("X")
    events = stream(served, path, return_progress=True)
    places = [at for at, event in enumerate(events) if "prompt_progress" in event]
    total = len(served.driver.jobs[0].tokens)
    progress = [events[at]["prompt_progress"] for at in places]
    assert [(p["total"], p["cache"], p["processed"]) for p in progress] == [
        (total, 4, done) for done in (4, 9, total)
    ]
    assert places[-1] < next(at for at, event in enumerate(events) if "'X'" in str(event))


@each_route
def test_timings_per_token_count_up(path):
    events = stream(prefilling(), path, timings_per_token=True)
    counts = [event["timings"]["predicted_n"] for event in events if "timings" in event]
    assert counts == sorted(counts) and len(set(counts)) > 4


def test_the_chunk_with_the_usage_has_the_timings_too():
    *_, last = stream(prefilling(), "/v1/chat/completions", stream_options={"include_usage": True})
    assert last["timings"]["predicted_n"] == last["usage"]["completion_tokens"]


def test_warming_the_cache_reports_its_progress():
    fields = {"return_progress": True, "prompt_cache_options": {"prewarm": True}}
    events = stream(prefilling(), "/v1/responses", **fields)
    assert sum("prompt_progress" in event for event in events) == 3
    assert (events[-1]["timings"]["predicted_n"], events[-1]["timings"]["prompt_ms"] > 0) == (
        0,
        True,
    )
