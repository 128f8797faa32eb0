"""What a Modelfile gave one of Ollama's models, which Ollama stores as layers beside the weights."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, TypeAdapter, ValidationError

from proxy.core.errors import ModelError
from proxy.core.recommendations import from_values
from proxy.core.request import Message, Sampling
from proxy.core.settings import ModelSettings

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_SMALLEST_CONTEXT, _LARGEST_CONTEXT = 32, 1 << 24


class _Parameters(BaseModel, extra="allow"):
    stop: Annotated[
        list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v or [])
    ] = []
    num_ctx: int | None = None
    num_predict: int | None = None
    mirostat: int = 0
    typical_p: float = 1
    tfs_z: float = 1


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str = ""


@dataclass(frozen=True)
class Modelfile:
    """The settings that Ollama has stored with a model. Any other model has an empty one."""

    system: str | None = None
    messages: tuple[Message, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    context_size: int | None = None
    max_tokens: int | None = None

    def fill(self, settings: ModelSettings, weights: Path) -> ModelSettings:
        """Give `settings` with these values wherever they have none."""
        return replace(
            settings,
            system=self.system if settings.system is None else settings.system,
            examples=settings.examples or self.messages,
            stored_sampling=settings.stored_sampling.with_defaults(self.sampling),
            stop=settings.stop or self.stop,
            ctx_size=settings.ctx_size or self._context_for(weights),
            max_tokens=settings.max_tokens or self.max_tokens,
        )

    def _context_for(self, weights: Path) -> int | None:
        """As in Ollama, a model gets no more than it was trained on."""
        if not self.context_size:
            return None
        from proxy.drivers.llama.binding import open_header

        trained = 0
        with suppress(ModelError, ValueError), open_header(weights) as header:  # the load says why
            architecture = header.metadata("general.architecture")
            trained = int(header.metadata(f"{architecture}.context_length") or 0)
        return max(min(self.context_size, trained or _LARGEST_CONTEXT), _SMALLEST_CONTEXT)


def read_modelfile(blobs: Callable[[str], list[Path]]) -> Modelfile:
    """`blobs` gives the files of the layers of one kind. Of several, the last counts."""

    def read(kind: str, parse: Callable[[bytes], _T], absent: _T) -> _T:
        if not (paths := blobs(kind)):
            return absent
        try:
            return parse(paths[-1].read_bytes())
        except OSError as error:
            raise ModelError(
                f"cannot read its {kind} layer {paths[-1]}: {error.strerror}"
            ) from None
        except ValidationError:
            raise ModelError(
                f"its {kind} layer {paths[-1]} is damaged; pull or create the model again"
            ) from None

    system = read("system", lambda data: data.decode("utf-8-sig", "replace"), "")
    messages = read("messages", TypeAdapter(list[_Message]).validate_json, list[_Message]())
    parameters = read("params", _Parameters.model_validate_json, _Parameters())
    lacking = parameters.model_dump(
        include={"mirostat", "typical_p", "tfs_z"}, exclude_defaults=True
    )
    if lacking:
        _log.warning("this server has no sampler for Ollama's %s", " or ".join(lacking))
    return Modelfile(
        system.replace("\r\n", "\n") or None,
        tuple(Message(each.role, each.content.replace("\r\n", "\n")) for each in messages),
        from_values(parameters.model_extra or {}),
        tuple(filter(None, parameters.stop)),
        _positive(parameters.num_ctx),
        _positive(parameters.num_predict),
    )


def _positive(number: int | None) -> int | None:
    """Ollama writes 0 or less for "no limit"."""
    return number if number and number > 0 else None
