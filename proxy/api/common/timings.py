"""llama-server's additions to OpenAI's protocols: `timings` and `prompt_progress`."""

from proxy.api.http.bodies import LenientModel
from proxy.api.http.failures import Json
from proxy.turn.events import Finished, PrefillProgress, Timed


class TimingFields(LenientModel):
    return_progress: bool | None = None
    timings_per_token: bool | None = None


def timings(timed: Timed | Finished) -> Json:
    """The first token comes from the prefill's last pass, so it does not count in the decode's rate."""
    usage, durations = timed.usage, timed.durations
    prompt, predicted = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "timings": {"cache_n": usage.cached_tokens}
        | _phase("prompt", prompt, prompt, durations.prefill)
        | _phase("predicted", predicted, max(predicted - 1, 0), durations.decode)
    }


def prompt_progress(progress: PrefillProgress) -> Json:
    counts = {"total": progress.total, "cache": progress.cached, "processed": progress.processed}
    return {"prompt_progress": counts | {"time_ms": round(progress.seconds * 1000)}}


def _phase(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / timed_tokens if timed_tokens else 0.0,
        f"{name}_per_second": timed_tokens / seconds if seconds else 0.0,
    }
