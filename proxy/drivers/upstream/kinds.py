"""How each kind of server spells a request and a streamed chunk."""

from dataclasses import dataclass, field
from typing import Any

from proxy.core.events import FinishReason
from proxy.core.request import Sampling
from proxy.drivers import Job

Json = dict[str, Any]


@dataclass(slots=True)
class Chunk:
    text: str = ""
    finish: FinishReason | None = None
    counted: tuple[int, int] | None = None
    """The cached and the generated tokens."""


@dataclass(frozen=True)
class Kind:
    name: str
    owner: str
    """What its model list gives as `owned_by`."""
    path: str
    renamed: dict[str, str] = field(default_factory=dict)

    def tokenizing(self, text: str, *, with_bos: bool) -> Json:
        return {"prompt": text, "add_special_tokens": with_bos}

    def completing(self, job: Job, markers: list[str]) -> Json:
        """`markers` are the control tokens that must stay in the text."""
        body = {
            "max_tokens": job.max_tokens,
            "skip_special_tokens": False,
            "stop_token_ids": sorted(job.stops),
            "stream_options": {"include_usage": True},
        }
        sampling = self._sampling(job.sampling)
        sampling.pop("repeat_last_n", None)
        if sampling.get("top_k") == 0:
            sampling["top_k"] = -1
        if self.name == "sglang":
            return body | sampling | ({"ebnf": job.grammar} if job.grammar else {})
        body |= {"add_special_tokens": False, "spaces_between_special_tokens": False}
        return (
            body
            | sampling
            | ({"structured_outputs": {"grammar": job.grammar}} if job.grammar else {})
        )

    def chunk(self, data: Json, stops: frozenset[int]) -> Chunk:
        choice, usage = (data.get("choices") or [{}])[0], data.get("usage")
        reason = choice.get("finish_reason")
        if reason not in (None, "stop", "length"):
            raise ValueError(f"it ended the answer with {reason!r}")
        chunk = Chunk(choice.get("text") or "", reason)
        if usage:
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            chunk.counted = (cached, usage["completion_tokens"])
        return chunk

    def _sampling(self, sampling: Sampling) -> Json:
        said = {self.renamed.get(k, k): v for k, v in vars(sampling).items() if v is not None}
        return said | ({} if sampling.seed is None else {"seed": sampling.seed % (2**31 - 1)})


class _LlamaServer(Kind):
    def tokenizing(self, text: str, *, with_bos: bool) -> Json:
        return {"content": text, "add_special": with_bos, "parse_special": True}

    def completing(self, job: Job, markers: list[str]) -> Json:
        body = {"n_predict": job.max_tokens, "preserved_tokens": markers, "cache_prompt": True}
        sampling = self._sampling(job.sampling)
        if job.sampling.logit_bias:
            sampling["logit_bias"] = list(job.sampling.logit_bias.items())
        return body | sampling | ({"grammar": job.grammar} if job.grammar else {})

    def chunk(self, data: Json, stops: frozenset[int]) -> Chunk:
        if not data.get("stop"):
            stopped = not stops.isdisjoint(data.get("tokens") or ())
            return Chunk(finish="stop") if stopped else Chunk(data["content"])
        cached = (data.get("timings") or {}).get("cache_n") or 0
        finish: FinishReason = "length" if data.get("stop_type") == "limit" else "stop"
        return Chunk(data.get("content") or "", finish, (cached, data["tokens_predicted"]))


_OPENAI_NAMES = {"repeat_penalty": "repetition_penalty"}
KINDS = {
    kind.name: kind
    for kind in (
        _LlamaServer("llama-server", "llamacpp", "/completion"),
        Kind("vllm", "vllm", "/v1/completions", _OPENAI_NAMES),
        Kind("sglang", "sglang", "/v1/completions", _OPENAI_NAMES),
    )
}
