"""What the bodies of Ollama's routes share: `model`, `keep_alive` and `options`."""

import math
import re
from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import model_validator

from proxy.api.common.fields import SamplingFields, Skips, Stop, Stops
from proxy.api.http.bodies import LenientModel, refuse
from proxy.core.events import Repair
from proxy.core.request import Request

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(f"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(f"[-+]?(?:(?P<bare>{_NUMBER})|(?:{_PART.pattern})+)")
_LONGEST_TEXT = 100
FOR_EVER = 2**63 / 1e9
"""The seconds of Go's longest duration, about 292 years, which Ollama uses for "no limit"."""


def keep_alive_seconds(value: object) -> float | None:
    """None if nothing is asked for. A negative duration is infinite."""
    if value is None or value == "":
        return None
    seconds = _parsed(value) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        refuse(
            "keep_alive",
            'must be a number of seconds or a duration such as "5m" or "1h30m", or -1 for ever',
        )
    return float(seconds) if 0 <= seconds < FOR_EVER else math.inf


def _parsed(text: str) -> float | None:
    """A number without a unit counts as seconds, since settings forms send "-1" and "300"."""
    if len(text) > _LONGEST_TEXT or not (match := _DURATION.fullmatch(text)):
        return None
    if match["bare"]:
        return float(text)
    seconds = math.fsum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    return -seconds if text.startswith("-") else seconds


_WITHOUT_EFFECT = frozenset(
    (
        # These say where and how fast a model runs, which the flags of `serve` decide here.
        *("numa", "num_batch", "num_gpu", "main_gpu", "low_vram", "f16_kv", "logits_all"),
        *("vocab_only", "use_mmap", "use_mlock", "embedding_only", "num_thread"),
        "draft_num_predict",
        # These say how to cut a prompt or to tune Mirostat, and we do neither.
        *("num_keep", "mirostat_tau", "mirostat_eta"),
    )
)
_NEUTRAL = {"mirostat": 0, "tfs_z": 1, "typical_p": 1, "penalize_newline": True}
"""The samplers that we lack, each with the value that turns it off.

Other values are reported and not refused, since Ollama too accepts those that it has dropped.
"""
_MAX_NAMES_SHOWN = 300


class OllamaOptions(SamplingFields):
    num_predict: int | None = None
    num_ctx: int | None = None
    stop: Stop | Stops | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, data: Any) -> Any:
        """Settings forms send null or an empty text for whatever the user has left alone."""
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value not in (None, "")}

    def base_request(self) -> Request:
        """A `num_predict` of -1, -2 or 0 sets no limit but the context's and the server's."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Request(
            sampling=self.sampling(),
            stop=tuple(filter(None, stops)),
            max_tokens=max(self.num_predict or 0, 0) or None,
        )

    def report(self, skips: Skips, context_size: int | None) -> None:
        """A smaller `num_ctx` would only make Ollama cut the prompt, so it needs no report."""
        extra = self.model_extra or {}
        if context_size and (self.num_ctx or 0) > context_size:
            why = f"the model is served with a context of {context_size} tokens"
            skips.field("options.num_ctx", f"{why}; see --ctx-size")
        for name, neutral in _NEUTRAL.items():
            if extra.get(name, neutral) != neutral:
                skips.field(f"options.{name}", "this server has no such sampler")
        unknown = (name for name in extra if name not in _WITHOUT_EFFECT and name not in _NEUTRAL)
        _report_unknown(skips, (f"options.{name}" for name in unknown))


class OllamaBody(LenientModel):
    """The fields of every request that runs a model."""

    INPUT: ClassVar[str]
    """The field that holds the model's input. A request in which it is empty only loads the model."""

    model: str | None = None
    options: OllamaOptions | None = None
    keep_alive: Any = None

    @property
    def only_loads(self) -> bool:
        return not getattr(self, self.INPUT)

    @property
    def keep_alive_seconds(self) -> float | None:
        return keep_alive_seconds(self.keep_alive)

    def reports_without_input(self, context_size: int | None) -> Iterable[Repair]:
        """Check a request that only loads its model, and give its reports."""
        return self.skips(context_size).repairs

    def skips(self, context_size: int | None) -> Skips:
        """Begin the request's reports with those of these fields."""
        skips = Skips()
        if self.keep_alive_seconds == 0 and self.only_loads:
            # A server that can unload does so, and asks for no reports.
            why = "the model runs in the server's own process, and stays loaded"
            skips.field("keep_alive", f"{why}; start the server with --idle-unload to change that")
        if self.options:
            self.options.report(skips, context_size)
        extra = self.model_extra or {}
        _report_unknown(skips, (name for name in extra if extra[name] not in (None, "", [], {})))
        return skips


def _report_unknown(skips: Skips, names: Iterable[str]) -> None:
    """They share one report, since a client can send any number of them."""
    if listed := ", ".join(names):
        skips.field(listed[:_MAX_NAMES_SHOWN], "this server knows no such field in that place")
