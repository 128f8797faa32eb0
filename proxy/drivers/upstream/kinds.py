"""How each kind of server names the fields of a request and of a streamed event."""

from dataclasses import dataclass, field
from typing import Any

from proxy.core.errors import RequestError
from proxy.core.events import FinishReason
from proxy.core.request import Sampling
from proxy.drivers import Job

Json = dict[str, Any]

_SEED_MODULUS = 2**31 - 1
"""It brings any seed into the range of a 32-bit integer, which every server accepts."""


@dataclass(slots=True)
class Delta:
    """What one streamed event says, whichever kind of server sent it."""

    text: str = ""
    finish: FinishReason | None = None
    counted: tuple[int, int] | None = None
    """How many tokens of the prompt were cached, and how many were generated."""


@dataclass(frozen=True)
class ServerKind:
    """One kind of server. This class speaks OpenAI's Completions API, as vLLM and SGLang do."""

    name: str
    owner: str
    """What its model list gives as `owned_by`."""
    path: str
    """Its route for raw completions."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Its names for the fields of `Sampling`, where they differ from ours."""

    def tokenize_fields(self, text: str, *, with_bos: bool) -> Json:
        return {"prompt": text, "add_special_tokens": with_bos}

    def completion_fields(self, job: Job, markers: list[str]) -> Json:
        """The fields of a completion request, apart from the model, the prompt and `stream`.

        `markers` are the control tokens that must stay in the text. llama-server needs that list,
        whereas these servers are told to keep them all.
        """
        body = {
            "max_tokens": job.max_tokens,
            "skip_special_tokens": False,
            "stop_token_ids": sorted(job.stops),
            "stream_options": {"include_usage": True},
        }
        sampling = self._sampling_fields(job.sampling)
        sampling.pop("repeat_last_n", None)
        if sampling.get("top_k") == 0:
            sampling["top_k"] = -1  # their way to say "no limit"
        if job.cache_salt:
            body["cache_salt"] = job.cache_salt
        if self.name != "sglang":
            body |= {"add_special_tokens": False, "spaces_between_special_tokens": False}
        return body | sampling

    def parse_event(self, data: Json, stops: frozenset[int]) -> Delta:
        choice, usage = (data.get("choices") or [{}])[0], data.get("usage")
        reason = choice.get("finish_reason")
        if reason not in (None, "stop", "length"):
            raise ValueError(f"it ended the answer with {reason!r}")
        delta = Delta(choice.get("text") or "", reason)
        if usage:
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            delta.counted = (cached, usage["completion_tokens"])
        return delta

    def _sampling_fields(self, sampling: Sampling) -> Json:
        given = {self.renamed.get(k, k): v for k, v in vars(sampling).items() if v is not None}
        return given | ({} if sampling.seed is None else {"seed": sampling.seed % _SEED_MODULUS})


class _LlamaServer(ServerKind):
    """llama-server's own `/completion` route."""

    def tokenize_fields(self, text: str, *, with_bos: bool) -> Json:
        return {"content": text, "add_special": with_bos, "parse_special": True}

    def completion_fields(self, job: Job, markers: list[str]) -> Json:
        if job.cache_salt:
            why = "in front of llama-server, which shares its prompt cache among all clients"
            raise RequestError(f"cache_salt is not supported {why}", "cache_salt")
        body = {"n_predict": job.max_tokens, "preserved_tokens": markers, "cache_prompt": True}
        sampling = self._sampling_fields(job.sampling)
        if job.sampling.logit_bias:
            sampling["logit_bias"] = list(job.sampling.logit_bias.items())
        return body | sampling

    def parse_event(self, data: Json, stops: frozenset[int]) -> Delta:
        if not data.get("stop"):
            # The request names no stop tokens, so the format's own are recognised here.
            stopped = not stops.isdisjoint(data.get("tokens") or ())
            return Delta(finish="stop") if stopped else Delta(data["content"])
        cached = (data.get("timings") or {}).get("cache_n") or 0
        finish: FinishReason = "length" if data.get("stop_type") == "limit" else "stop"
        return Delta(data.get("content") or "", finish, (cached, data["tokens_predicted"]))


_OPENAI_NAMES = {"repeat_penalty": "repetition_penalty"}
KINDS = {
    kind.name: kind
    for kind in (
        _LlamaServer("llama-server", "llamacpp", "/completion"),
        ServerKind("vllm", "vllm", "/v1/completions", _OPENAI_NAMES),
        ServerKind("sglang", "sglang", "/v1/completions", _OPENAI_NAMES),
    )
}
