"""From a GGUF file to a running embedder."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path

from proxy.core.errors import ModelError, is_out_of_memory
from proxy.core.settings import ModelSettings
from proxy.drivers.embedding import Embedder, EmbeddingInfo
from proxy.drivers.llama import binding
from proxy.drivers.llama.embedding.engine import EmbeddingEngine, PassLimits
from proxy.drivers.llama.embedding.plan import EmbeddingPlan, candidate_plans
from proxy.drivers.llama.embedding.pooling import embeds
from proxy.drivers.llama.embedding.report import refusal
from proxy.drivers.llama.embedding.tokenizer import EmbeddingTokenizer
from proxy.drivers.llama.fit.fitting import this_machine
from proxy.drivers.llama.fit.shape import Machine

__all__ = [
    "Embedder",
    "EmbeddingInfo",
    "fitting_plans",
    "is_embedding_model",
    "load_embedder",
    "plan_embedder",
]

_log = logging.getLogger(__name__)


def is_embedding_model(path: Path) -> bool:
    """Judged by the header alone. An unreadable file gives False, so that its load reports the cause.

    A reranker, or an encoder without pooling, gives True, and planning it says why it is refused.
    """
    try:
        with binding.open_header(path) as header:
            return embeds(header.metadata)
    except ModelError:
        return False


def plan_embedder(
    path: Path, name: str, settings: ModelSettings, machine: Machine
) -> EmbeddingInfo | None:
    """What `load_embedder` would load on this machine, or None if it does not fit."""
    plans = candidate_plans(path, name, settings, machine)
    return next((plan.info for plan in plans if plan.fits(machine)), None)


def fitting_plans(
    path: Path, name: str, settings: ModelSettings, machine: Machine
) -> list[EmbeddingPlan]:
    """The plans that fit, with the best first. If there is none, the error says what is short."""
    plans = candidate_plans(path, name, settings, machine)
    if not (fitting := [plan for plan in plans if plan.fits(machine)]):
        raise refusal(plans[-1], machine)
    return fitting


def load_embedder(
    path: Path, name: str, settings: ModelSettings, machine: Machine | None = None
) -> Embedder:
    fitting = fitting_plans(path, name, settings, machine or this_machine(settings))
    for plan in fitting[:-1]:
        try:
            return _load(path, plan)
        except ModelError as error:
            if not is_out_of_memory(error):
                raise
            _log.warning("%s; trying again on the CPU", error)
    return _load(path, fitting[-1])


def _load(path: Path, plan: EmbeddingPlan) -> Embedder:
    """Nothing here runs the model, so the calling thread gets no team of OpenMP workers."""
    devices = binding.Devices({plan.gpu.index: 1} if plan.gpu else {})
    with ExitStack() as stack:
        model = binding.Model(path, -1 if plan.gpu else 0, devices, embedding=True)
        stack.enter_context(closing(model))
        tokenizer = EmbeddingTokenizer(model)
        if plan.info.context_size <= tokenizer.special_count:
            raise ModelError(
                f"a context of {plan.info.context_size} tokens leaves {plan.info.name} no room for "
                "a text; raise --ctx-size"
            )
        context = binding.EmbeddingContext(model, plan.layout, plan.threads)
        stack.enter_context(closing(context))
        limits = PassLimits(plan.pass_tokens, plan.layout.sequences)
        return EmbeddingEngine(
            context, tokenizer.tokenize, plan.info, limits, stack.pop_all().close
        )
